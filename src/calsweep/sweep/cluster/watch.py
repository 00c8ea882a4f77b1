"""Heartbeats through torch.distributed's store, which detect a dead or hung rank.

Rank 0 reads every heartbeat and the others read only rank 0's, so traffic is linear in ranks.
"""

from __future__ import annotations

import contextlib
import json
import math
import socket
import threading
import time
from collections.abc import Iterator
from typing import NamedTuple

from calsweep.core.errors import counted
from calsweep.core.lazy import dist
from calsweep.core.monitor import Progress

_LOST, _DOUBT, _FAILED = _NOTICES = "lost", "doubt", "failed"
_BEATS_A_SECOND = 100  # over all ranks
_SHORTEST_PAUSE = 0.25
_BEATS_IN_DOUBT = 8  # heartbeats that a rank may miss after a fault is reported


class _Beat(NamedTuple):
    number: int
    host: str
    idle: float  # seconds without progress, while progress is expected
    task: str
    share: float  # of the whole job's task, that this rank has done


class Loss(NamedTuple):
    cause: str
    reporter: int  # the rank that is to tell the user


class Watch:
    def __init__(self, store: dist.Store, rank: int, size: int, timeout: float) -> None:
        self._store, self._rank, self._timeout = store, rank, timeout
        self._pause = min(max(_SHORTEST_PAUSE, size / _BEATS_A_SECOND), timeout / 10)
        self._watched = [0] if rank else list(range(1, size))
        self._beat = _Beat(0, socket.gethostname(), 0, "", 0)
        self._heard: dict[int, tuple[_Beat, float]] = {}  # the last of each, and when it came
        self._to_post: dict[str, str] = {}
        self._advanced = self._doubted = self._looked = self._asked = math.inf
        self._loss: Loss | None = None
        self._failed: tuple[str, float] = "", math.inf
        self._stopped = threading.Event()
        self._thread = threading.Thread(target=self._run, daemon=True)
        self.shown: Progress | None = None
        if rank == 0:
            for notice in _NOTICES:
                store.set(notice, "")
        store.set(str(rank), json.dumps(self._beat))

    def start(self) -> None:
        """Start the heartbeat. Every rank must have created its `Watch` by now."""
        self._thread.start()

    def stop(self) -> None:
        self._stopped.set()
        self._thread.join(self._timeout)

    @property
    def loss(self) -> Loss | None:
        """The lost rank, if any. Poll it often, as it also detects a blocked store."""
        now = time.monotonic()
        if now - self._asked > self._timeout / 2:  # this process was itself held up
            self._looked = now
        self._asked = now
        is_blocked = now - self._looked > self._timeout + self._pause
        return self._loss or (self._without_store() if is_blocked else None)

    def doubt(self, cause: str) -> None:
        """End the job with this cause, unless a rank turns out to have gone silent."""
        self._to_post[_DOUBT] = cause

    def fail(self, job: int) -> None:
        self._to_post[_FAILED] = str(job)

    def seconds_since_failure(self, job: int) -> float:
        failed, when = self._failed
        return time.monotonic() - when if failed == str(job) else -math.inf

    def report(self, task: str, share: float) -> None:
        self._beat = self._beat._replace(task=task, share=share)

    @contextlib.contextmanager
    def advancing(self) -> Iterator[None]:
        self._advanced = time.monotonic()
        try:
            yield
        finally:
            self._advanced = math.inf

    def advance(self) -> None:
        self._advanced = max(self._advanced, time.monotonic())

    def _run(self) -> None:
        number = 0
        while not (self._loss or self._stopped.is_set()):
            number, self._looked = number + 1, time.monotonic()
            idle = max(0, self._looked - self._advanced)
            try:
                self._look(self._beat._replace(number=number, idle=idle))
            except RuntimeError:  # torch's errors of the store and the network
                self._loss = self._without_store()
            self._stopped.wait(self._pause)

    def _look(self, ours: _Beat) -> None:
        self._store.set(str(self._rank), json.dumps(ours))
        while self._to_post:
            self._store.set(*self._to_post.popitem())
        keys = [*_NOTICES, *map(str, self._watched)]
        lost, doubt, failed, *beats = (value.decode() for value in self._store.multi_get(keys))
        now = time.monotonic()
        for rank, beat in zip(self._watched, (_Beat(*json.loads(b)) for b in beats), strict=True):
            if rank not in self._heard or beat.number != self._heard[rank][0].number:
                self._heard[rank] = beat, now
        if failed != self._failed[0]:
            self._failed = failed, now
        self._doubted = min(self._doubted, now if doubt else math.inf)
        if not lost and (loss := self._diagnosis(ours, doubt, now)):
            lost = self._store.compare_set(_LOST, "", json.dumps(loss)).decode()
        if lost:
            self._loss = Loss(*json.loads(lost))
        elif self.shown and ours.task:
            everyone = [ours, *(beat for beat, _ in self._heard.values())]
            self.shown(ours.task, sum(beat.share for beat in everyone if beat.task == ours.task))

    def _diagnosis(self, ours: _Beat, doubt: str, now: float) -> Loss | None:
        in_doubt = _BEATS_IN_DOUBT * self._pause
        is_due = now - self._doubted > in_doubt + 2 * self._pause
        for rank, (beat, when) in {self._rank: (ours, now), **self._heard}.items():
            if now - when > (in_doubt if is_due else self._timeout):
                fate = "stopped answering. It has died or hangs, or its host cannot be reached"
                return Loss(f"Rank {rank}, on {beat.host}, {fate}.", reporter=int(rank == 0))
            if beat.idle > self._timeout:
                fate = f"has read nothing for {counted(round(beat.idle), 'second')}"
                advice = "If its storage is that slow, raise cluster.rank_timeout_s."
                return Loss(f"Rank {rank}, on {beat.host}, {fate}. {advice}", reporter=0)
        return Loss(doubt, reporter=0) if is_due and not self._rank else None

    def _without_store(self) -> Loss:
        """The loss of the store. Ranks cannot agree without it, so both 0 and 1 report it."""
        cause = "The ranks' store has stopped answering. A rank or a host may have died, or hang."
        return Loss(cause, reporter=min(self._rank, 1))
