"""One task of a Slurm array: some jobs in a row, and a folder through which it reports."""

import contextlib
import os
import pickle
import shutil
import time
from collections.abc import Collection, Sequence
from pathlib import Path

from calsweep.core.errors import JobError
from calsweep.core.ranks import ALONE, Ranks
from calsweep.data.inputs import Reuse
from calsweep.io.results.folder import Folder
from calsweep.sweep.cluster.group import Group, RankLostError, Seat, end_process
from calsweep.sweep.jobs.attempt import Outcome, attempt, record_failure
from calsweep.sweep.jobs.plan import Job

_ORDERS, _BEGAN, _GAVE_UP = "orders", "began", "gave-up"
_PROGRESS, _LOSS = "progress", "loss"
_SEAT = "SLURM_PROCID", "SLURM_NTASKS", "SLURM_LOCALID"
_SECONDS_BETWEEN_PROGRESS, _SECONDS_TO_REPORT = 2, 15


class Task:
    def __init__(self, path: Path) -> None:
        self.path, self._progress_due = path, 0.0

    @classmethod
    def create(cls, path: Path, jobs: Sequence[Job], folder: Folder) -> "Task":
        """Jobs are stored with their configs resolved, so later edits to YAML do not reach them."""
        path.mkdir(parents=True)
        (path / _ORDERS).write_bytes(pickle.dumps((jobs, folder, os.getcwd())))
        return cls(path)

    def run(self) -> None:
        """Run on the node. After a requeue it resumes at the first job with no outcome."""
        jobs, folder, working_folder = pickle.loads((self.path / _ORDERS).read_bytes())
        os.chdir(working_folder)  # cluster.setup may have left it
        if (jobs[0].config.cluster.ranks or 1) == 1:
            return self._lead(jobs, folder, ALONE)
        rank, size, local_rank = (int(os.environ[name]) for name in _SEAT)
        seat = Seat(rank, size, local_rank, len(os.environ["SLURM_GTIDS"].split(",")))
        store = self.path / f"store-{os.environ.get('SLURM_RESTART_COUNT', 0)}"
        group = Group.through_file(store, seat, jobs[0].config.cluster.rank_timeout_s)
        if not seat.rank:
            (self.path / _LOSS).unlink(missing_ok=True)  # from before a requeue
            self._lead(jobs, folder, group)
            group.close()
        else:
            try:
                group.follow()
            except RankLostError as error:
                if error.reporter == seat.rank:
                    self._leave(_LOSS, str(error).encode())
                else:  # srun ends all ranks with the first, which must be the one that reports
                    time.sleep(_SECONDS_TO_REPORT)
        return end_process(1) if group.is_broken else None

    def _lead(self, jobs: Sequence[Job], folder: Folder, ranks: Ranks) -> None:
        from submitit.core.utils import UncompletedJobError

        self._leave(_BEGAN)
        reuse = Reuse(ranks)
        for place, job in enumerate([job for job in jobs if not (self.path / job.id).exists()]):
            outcome = attempt(job, folder, self._leave_progress, reuse)
            # submitit raises this, wherever the task is, when it will requeue it no more.
            is_late = isinstance(outcome.error, UncompletedJobError)
            if not is_late:
                self._report(outcome.portable(), folder)
            elif place == 0:  # it had all the time to itself
                late = JobError("It ran out of time in every try. Raise cluster.timeout_min.")
                self._report(outcome._replace(error=late), folder)
            if is_late or ranks.is_broken:
                self._leave(_GAVE_UP)
                return

    def _leave_progress(self, task: str, share: float) -> None:
        if (now := time.monotonic()) > self._progress_due:
            self._progress_due = now + _SECONDS_BETWEEN_PROGRESS
            self._leave(_PROGRESS, f"{task}, {share:.0%}".encode())

    def _left(self, name: str) -> str:
        with contextlib.suppress(OSError):
            return (self.path / name).read_text()
        return ""

    @property
    def progress(self) -> str:
        """The progress of the current job."""
        return self._left(_PROGRESS)

    @property
    def loss(self) -> str:
        """Another rank's report of why rank 0 was lost."""
        return self._left(_LOSS)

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
        """The outcomes that have been reported for these jobs."""
        with contextlib.suppress(OSError):
            os.utime(self.path)  # or NFS may answer from its cache
        names = [name for name in os.listdir(self.path) if name in jobs]
        return [pickle.loads((self.path / name).read_bytes()) for name in names]

    @property
    def began(self) -> bool:
        return (self.path / _BEGAN).exists()

    @property
    def gave_up(self) -> bool:
        """Whether it stopped itself, after running out of time or losing a rank."""
        return (self.path / _GAVE_UP).exists()

    def remove(self) -> None:
        shutil.rmtree(self.path, ignore_errors=True)
