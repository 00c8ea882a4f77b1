"""One task of a Slurm array: some jobs in a row, and a folder through which it reports."""

import contextlib
import os
import pickle
import time
from collections.abc import Sequence
from pathlib import Path

from calsweep.core.errors import JobError
from calsweep.core.ranks import ALONE, Ranks
from calsweep.engine.inputs import Reuse
from calsweep.io.results.folder import Folder
from calsweep.sweep.cluster.group import Group, RankLostError, Seat, end_process
from calsweep.sweep.jobs.attempt import Outcome, attempt, record_failure
from calsweep.sweep.jobs.plan import Job

# The files in a task's folder, besides one for each job's outcome.
_ORDERS = "orders"
BEGAN = "began"
GAVE_UP = "gave-up"  # it stopped itself, after running out of time or losing a rank
PROGRESS = "progress"  # of the current job
LOSS = "loss"  # another rank's report of why rank 0 was lost

_SEAT = "SLURM_PROCID", "SLURM_NTASKS", "SLURM_LOCALID"
_SECONDS_BETWEEN_PROGRESS, _SECONDS_TO_REPORT = 2, 15


class Task:
    def __init__(self, path: Path) -> None:
        self.path, self._progress_due = path, 0.0
        self.waiting: dict[str, Job] = {}  # in the sweep: its unreported jobs by id, in order

    @classmethod
    def create(cls, path: Path, jobs: Sequence[Job], folder: Folder) -> "Task":
        """Store the jobs with their configs resolved, so later edits to YAML do not reach them."""
        path.mkdir(parents=True)
        (path / _ORDERS).write_bytes(pickle.dumps((jobs, folder, os.getcwd())))
        task = cls(path)
        task.waiting = {job.id: job for job in jobs}
        return task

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
            (self.path / LOSS).unlink(missing_ok=True)  # from before a requeue
            self._lead(jobs, folder, group)
            group.close()
        else:
            try:
                group.follow([job.config.row_metrics for job in jobs])
            except RankLostError as error:
                if error.reporter == seat.rank:
                    self._leave(LOSS, str(error).encode())
                else:  # srun ends all ranks with the first, which must be the one that reports
                    time.sleep(_SECONDS_TO_REPORT)
        return end_process(1) if group.is_broken else None

    def _lead(self, jobs: Sequence[Job], folder: Folder, ranks: Ranks) -> None:
        from submitit.core.utils import UncompletedJobError

        self._leave(BEGAN)
        reuse = Reuse(ranks)
        for place, job in enumerate([job for job in jobs if not self.has(job.id)]):
            outcome = attempt(job, folder, self._leave_progress, reuse)
            # submitit raises this, wherever the task is, when it will requeue it no more.
            is_late = isinstance(outcome.error, UncompletedJobError)
            if not is_late:
                self._report(outcome.portable(), folder)
            elif place == 0:  # it had all the time to itself
                late = JobError("It ran out of time in every try. Raise cluster.timeout_min.")
                self._report(outcome._replace(error=late), folder)
            if is_late or ranks.is_broken:
                self._leave(GAVE_UP)
                return

    def _leave_progress(self, task: str, share: float) -> None:
        if (now := time.monotonic()) > self._progress_due:
            self._progress_due = now + _SECONDS_BETWEEN_PROGRESS
            self._leave(PROGRESS, f"{task}, {share:.0%}".encode())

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

    def has(self, name: str) -> bool:
        return (self.path / name).exists()

    def read(self, name: str) -> str:
        """The text that the task has left under this name, if any."""
        with contextlib.suppress(OSError):
            return (self.path / name).read_text()
        return ""

    def outcomes(self) -> list[Outcome]:
        """The outcomes that have been reported for the waiting jobs."""
        with contextlib.suppress(OSError):
            os.utime(self.path)  # or NFS may answer from its cache
        names = [name for name in os.listdir(self.path) if name in self.waiting]
        return [pickle.loads((self.path / name).read_bytes()) for name in names]
