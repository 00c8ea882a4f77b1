"""The ranks of a sweep, which take their jobs from rank 0.

`watch.py` detects a rank that dies or hangs, and then all ranks exit.
"""

from __future__ import annotations

import contextlib
import datetime
import functools
import os
import sys
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future, wait
from pathlib import Path
from typing import NamedTuple, NoReturn, cast

from calsweep.core import machine
from calsweep.core.errors import JobError
from calsweep.core.fold import Part
from calsweep.core.lazy import dist
from calsweep.core.monitor import Monitor, Progress
from calsweep.core.tree import CancelledError, Tree, meet
from calsweep.engine.inputs import Reuse
from calsweep.sweep.cluster.watch import Loss, Watch
from calsweep.sweep.jobs.attempt import compute
from calsweep.sweep.jobs.plan import Job

GRACE_SECONDS = 5  # ranks keep reading after a failure, in case one has an earlier bad row

_FOR_EVER = datetime.timedelta(days=365)  # the watch handles timeouts, and gloo must not


class Seat(NamedTuple):
    """A process's global and local rank, and the sizes of both groups."""

    rank: int
    size: int
    local_rank: int
    local_size: int


class RankLostError(JobError):
    def __init__(self, loss: Loss) -> None:
        super().__init__(loss.cause)
        self.reporter = loss.reporter


class Group(Tree):
    def __init__(
        self, store: dist.Store, seat: Seat, timeout: float, logins: Sequence[str] = ()
    ) -> None:
        """Wait until all ranks have joined. torch.distributed's default group is not touched."""
        self.rank, self.size, self.local_rank, local_size = seat
        self._jobs = 0
        os.environ.setdefault(machine.SHARE_VARIABLE, str(local_size))
        if local_size == self.size:
            os.environ["GLOO_SOCKET_IFNAME"] = "lo"
        patience = datetime.timedelta(seconds=max(timeout, 60))  # start-up takes its time
        try:
            store.set_timeout(patience)
            store = meet(store, self.rank, self.size, patience)
            self.watch = Watch(dist.PrefixStore("watch", store), self.rank, self.size, timeout)
            gloo = dist.ProcessGroupGloo(store, self.rank, self.size, patience)
            super().__init__(gloo, _FOR_EVER, logins)
            self._gloo.barrier().wait()
        except RuntimeError as error:
            raise JobError(
                f"Rank {self.rank} could not meet the others ({str(error).splitlines()[0]}). If "
                "they start slowly, raise cluster.rank_timeout_s. Between hosts, set "
                "GLOO_SOCKET_IFNAME to the interface that joins them."
            ) from None
        self.watch.start()

    @classmethod
    def through_file(
        cls, path: Path, seat: Seat, timeout: float, logins: Sequence[str] = ()
    ) -> Group:
        """Join through a shared file. torch's other store would listen on every interface."""
        return cls(dist.FileStore(str(path), -1), seat, timeout, logins)

    def advancing(self) -> contextlib.AbstractContextManager[None]:
        return self.watch.advancing()

    def advance(self) -> None:
        self.watch.advance()
        if self.is_broken or self.watch.seconds_since_failure(self._jobs) > GRACE_SECONDS:
            raise CancelledError

    def progress(self, shown: Progress | None) -> Progress:
        self.watch.shown = shown
        return self.watch.report

    def together(self, work: Callable[[], Part]) -> Part:
        self._jobs += 1
        return self._guarded(functools.partial(super().together, work))

    def _fail(self, error: Exception) -> None:
        self.watch.fail(self._jobs)
        super()._fail(error)

    def follow(self, row_metrics: Sequence[object] = ()) -> int:
        """Run the jobs that rank 0 sends, and return its exit status.

        No message may name code, so a job's `row_metrics` must be among those of this launch.
        """
        reuse = Reuse(self)
        while True:
            job = self._guarded(lambda: cast(Job | int, self.total(None, "the next job")))
            if isinstance(job, int):
                self._guarded(lambda: self.total(None, "the end"))
                self.watch.stop()
                return job
            if job.config.row_metrics and job.config.row_metrics not in row_metrics:
                job = job._replace(refusal=f"Rank {self.rank} was started with other row_metrics.")
            try:
                compute(job, None, Monitor(self.progress(None)), reuse)
            except Exception:  # it is the first rank's to report
                if self.is_broken:
                    raise

    def begin(self, job: object) -> None:
        self._guarded(lambda: self.total(job, "the next job"))

    def close(self, status: int = 0) -> None:
        if not self.is_broken:
            with contextlib.suppress(RankLostError):
                self.begin(status)
                self._guarded(lambda: self.total(None, "the end"))
            self.watch.stop()

    def _guarded(self, work: Callable[[], Part]) -> Part:
        """Run in a daemon thread, which is abandoned if it waits for a dead rank."""
        done: Future[Part] = Future()

        def run() -> None:
            try:
                done.set_result(work())
            except BaseException as error:
                done.set_exception(error)

        try:
            threading.Thread(target=run, daemon=True).start()
            while not wait([done], timeout=0.05).done:
                if loss := self.watch.loss:
                    raise RankLostError(loss)
        except BaseException:  # a signal too
            self.is_broken = True
            raise
        return done.result()

    def _lose(self, reason: str) -> None:
        self.watch.doubt(f"Rank {self.rank} lost its connection to another.")
        threading.Event().wait()  # the watch will name the cause, and end the process


def end_process(status: int) -> NoReturn:
    """Exit at once after a rank is lost. A normal exit would wait for abandoned threads."""
    for stream in sys.stdout, sys.stderr:
        with contextlib.suppress(OSError):
            stream.flush()
    os._exit(status)
