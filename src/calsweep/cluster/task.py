"""One task of a Slurm array: some jobs in a row, and a folder through which it reports."""

import contextlib
import os
import pickle
import shutil
from collections.abc import Collection, Sequence
from pathlib import Path

from calsweep.errors import JobError
from calsweep.inputs import Reuse
from calsweep.jobs.attempt import Outcome, attempt, record_failure
from calsweep.jobs.plan import Job
from calsweep.monitor import Monitor
from calsweep.results.folder import Folder

_ORDERS, _BEGAN, _GAVE_UP = "orders", "began", "gave-up"


class Task:
    def __init__(self, path: Path) -> None:
        self.path = path

    @classmethod
    def create(cls, path: Path, jobs: Sequence[Job], folder: Folder) -> "Task":
        """Jobs are stored with their configs resolved, so later edits to YAML do not reach them."""
        path.mkdir(parents=True)
        (path / _ORDERS).write_bytes(pickle.dumps((jobs, folder, os.getcwd())))
        return cls(path)

    def run(self) -> None:
        """On the node. After a requeue it starts here again, and goes on where it stopped."""
        from submitit.core.utils import UncompletedJobError

        jobs, folder, working_folder = pickle.loads((self.path / _ORDERS).read_bytes())
        os.chdir(working_folder)  # cluster.setup may have left it
        self._leave(_BEGAN)
        reuse = Reuse()
        for place, job in enumerate([job for job in jobs if not (self.path / job.id).exists()]):
            outcome = attempt(job, folder, Monitor(), reuse)
            # submitit raises this, wherever the task is, when it will requeue it no more.
            if isinstance(outcome.error, UncompletedJobError):
                if place == 0:  # it had all the time to itself
                    late = JobError("It ran out of time in every try. Raise cluster.timeout_min.")
                    self._report(outcome._replace(error=late), folder)
                self._leave(_GAVE_UP)
                return
            self._report(outcome.portable(), folder)

    def _report(self, outcome: Outcome, folder: Folder) -> None:
        print(f"{outcome.job.title!r}: {outcome.status}", outcome.error or "", flush=True)
        if outcome.error:  # the sweep may no longer be there to do it
            record_failure(outcome, folder)
        self._leave(outcome.job.id, pickle.dumps(outcome))

    def _leave(self, name: str, content: bytes = b"") -> None:
        with contextlib.suppress(OSError):  # a full disk: the sweep then looks at the results
            aside = self.path / f".{name}"
            aside.write_bytes(content)
            aside.replace(self.path / name)

    def outcomes(self, jobs: Collection[str]) -> list[Outcome]:
        """Those of these jobs that have been reported."""
        with contextlib.suppress(OSError):
            os.utime(self.path)  # or NFS may answer from its cache
        names = [name for name in os.listdir(self.path) if name in jobs]
        return [pickle.loads((self.path / name).read_bytes()) for name in names]

    @property
    def began(self) -> bool:
        return (self.path / _BEGAN).exists()

    @property
    def gave_up(self) -> bool:
        """Whether it ended of its own accord, for lack of time."""
        return (self.path / _GAVE_UP).exists()

    def remove(self) -> None:
        shutil.rmtree(self.path, ignore_errors=True)
