"""Ranks that add up their summaries through gloo, along a binomial tree.

A failure travels as a summary does, so every rank learns of it at the same step, and all can go on
to the next job. A rank that dies or hangs cannot say so: `watch.py` finds it, and all must end.
"""

from __future__ import annotations

import contextlib
import datetime
import math
import os
import pickle
import socket
import sys
import threading
from collections.abc import Callable
from concurrent.futures import Future, wait
from pathlib import Path
from typing import Any, NamedTuple, NoReturn, cast

from calsweep import machine
from calsweep.cluster.watch import Loss, Watch
from calsweep.errors import JobError
from calsweep.fold import added
from calsweep.inputs import Reuse
from calsweep.jobs.attempt import compute, portable
from calsweep.jobs.plan import Job
from calsweep.lazy import dist, torch
from calsweep.monitor import Monitor, Progress
from calsweep.ranks import Part, Ranks

GRACE_SECONDS = 5  # that ranks go on after a failure, in which one may find an earlier bad row

_FOR_EVER = datetime.timedelta(days=365)  # the watch ends a wait, and gloo must not


class Seat(NamedTuple):
    """One rank's place among the others."""

    rank: int
    size: int
    local_rank: int
    local_size: int


class RankLostError(JobError):
    def __init__(self, loss: Loss) -> None:
        super().__init__(loss.cause)
        self.reporter = loss.reporter


class _CancelledError(Exception):
    """Another rank has failed."""


class _Message(NamedTuple):
    step: str
    part: Any = None
    error: Exception | None = None
    order: float = math.inf  # of several errors, the least is reported


class Group(Ranks):
    def __init__(self, store: dist.Store, seat: Seat, timeout: float) -> None:
        """It waits for all ranks. It leaves torch.distributed's own default group alone."""
        self.rank, self.size, self.local_rank, local_size = seat
        self.bytes_sent = self._jobs = 0
        self._agreed: Exception | None = None
        os.environ.setdefault(machine.SHARE_VARIABLE, str(local_size))
        if local_size == self.size:
            os.environ["GLOO_SOCKET_IFNAME"] = "lo"
        patience = datetime.timedelta(seconds=max(timeout, 60))  # start-up takes its time
        try:
            store.set_timeout(patience)
            self.watch = Watch(dist.PrefixStore("watch", store), self.rank, self.size, timeout)
            meeting = dist.PrefixStore("gloo", store)
            self._gloo = dist.ProcessGroupGloo(meeting, self.rank, self.size, patience)
            self._gloo.barrier().wait()
        except RuntimeError as error:
            raise JobError(
                f"Rank {self.rank} could not meet the others ({str(error).splitlines()[0]}). If "
                "they start slowly, raise cluster.rank_timeout_s. Between hosts, set "
                "GLOO_SOCKET_IFNAME to the interface that joins them."
            ) from None
        self.watch.start()

    @classmethod
    def through_file(cls, path: Path, seat: Seat, timeout: float) -> Group:
        """For ranks that share a folder. torch's other store would listen on every interface."""
        return cls(dist.FileStore(str(path), -1), seat, timeout)

    def total(self, part: Part | None, step: str, *, everywhere: bool = True) -> Part:
        return cast(Part, self._exchange(_Message(step, part), everywhere))

    def advancing(self) -> contextlib.AbstractContextManager[None]:
        return self.watch.advancing()

    def advance(self) -> None:
        self.watch.advance()
        if self.is_broken or self.watch.seconds_since_failure(self._jobs) > GRACE_SECONDS:
            raise _CancelledError

    def progress(self, shown: Progress | None) -> Progress:
        self.watch.shown = shown
        return self.watch.report

    def together(self, work: Callable[[], Part]) -> Part:
        def agreed() -> Part:
            try:
                result = work()
            except Exception as error:
                if error is not self._agreed and not self.is_broken:
                    self.watch.fail(self._jobs)
                    self._exchange(self._failure("", error))
                raise
            self.total(None, "the end of a job")
            return result

        self._jobs += 1
        return self._guarded(agreed)

    def follow(self) -> int:
        """On ranks but the first: take part in its jobs. Gives the status that it ends with."""
        reuse = Reuse(self)
        while True:
            job = self._guarded(lambda: cast(Job | int, self.total(None, "the next job")))
            if isinstance(job, int):
                self._guarded(lambda: self.total(None, "the end"))
                self.watch.stop()
                return job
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
        """In a thread that can be left behind, as one that waits for a dead rank must be."""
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

    def _exchange(self, message: _Message, everywhere: bool = True) -> Any:
        lowest_bit = self.rank & -self.rank or self.size
        powers = (1 << power for power in range(self.size.bit_length()))
        children = [self.rank + p for p in powers if p < lowest_bit and self.rank + p < self.size]
        for child in children:
            message = self._joined(message, pickle.loads(self._receive(child)))
        if self.rank:
            self._send(self._packed(message), self.rank - lowest_bit)
            answer = self._receive(self.rank - lowest_bit)
        else:
            answer = self._packed(message if everywhere else message._replace(part=None))
        for child in reversed(children):
            self._send(answer, child)
        _, part, self._agreed, _ = pickle.loads(answer) if self.rank else message
        if self._agreed:
            raise self._agreed
        return part

    def _joined(self, ours: _Message, theirs: _Message) -> _Message:
        if failed := [message for message in (ours, theirs) if message.error]:
            return min(failed, key=lambda message: message.order)
        try:
            if ours.step != theirs.step:
                raise JobError(
                    f"The ranks are at different steps: {ours.step}, and {theirs.step}. They need "
                    "the same files, versions and kind of processor."
                )
            return _Message(ours.step, added(ours.part, theirs.part))
        except Exception as error:
            return self._failure(ours.step, error)

    def _failure(self, step: str, error: Exception) -> _Message:
        if isinstance(error, _CancelledError):
            return _Message(step, None, JobError("Another rank has failed."))
        seen = f" (Seen by rank {self.rank}, on {socket.gethostname()}.)" * bool(self.rank)
        return _Message(step, None, portable(error, seen), getattr(error, "row", -1))

    def _packed(self, message: _Message) -> bytearray:
        return bytearray(pickle.dumps(message, pickle.HIGHEST_PROTOCOL))

    def _send(self, content: bytearray, peer: int) -> None:
        self._transfer(self._gloo.send, torch.tensor([len(content)]), peer)
        self._transfer(self._gloo.send, torch.frombuffer(content, dtype=torch.uint8), peer)
        self.bytes_sent += len(content)

    def _receive(self, peer: int) -> bytearray:
        self._transfer(self._gloo.recv, size := torch.tensor([0]), peer)
        content = bytearray(int(size))
        self._transfer(self._gloo.recv, torch.frombuffer(content, dtype=torch.uint8), peer)
        return content

    def _transfer(self, operation: Callable[..., Any], tensor: torch.Tensor, peer: int) -> None:
        try:
            operation([tensor], peer, 0).wait(_FOR_EVER)
        except RuntimeError:
            self.watch.doubt(f"Rank {self.rank} lost its connection to rank {peer}.")
            threading.Event().wait()  # the watch will name the cause, and end the process


def end_process(status: int) -> NoReturn:
    """After a rank was lost. A normal exit would wait for the threads that were left behind."""
    for stream in sys.stdout, sys.stderr:
        with contextlib.suppress(OSError):
            stream.flush()
    os._exit(status)
