"""The one way through a source: summarise each batch, and add the summaries up.

Batches are added in order within their partition, and partitions in order too. So the result, and
the error if there is one, are the same for any number of threads.
"""

import dataclasses
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Generic, TypeVar, cast

from calsweep.core.lazy import torch

Item = TypeVar("Item")
Part = TypeVar("Part")


def added(total: Any, part: Part) -> Part:
    """The sum of two summaries. It may change or reuse both.

    None is the empty summary. Dicts and dataclasses add member by member, and the rest by `+=`.
    """
    if total is None or part is None:
        return cast(Part, part if total is None else total)
    if isinstance(total, dict) or dataclasses.is_dataclass(total):
        ours, theirs = (side if isinstance(side, dict) else vars(side) for side in (total, part))
        for name, member in theirs.items():
            ours[name] = added(ours.get(name), member)
    else:
        total += part
    return cast(Part, total)


def fold(
    partitions: Sequence[Iterator[Item]],
    summarise: Callable[[Item], Part | None],
    workers: int = 1,
    enter_worker: Callable[[], None] = lambda: None,
) -> Part | None:
    """The sum of `summarise` over the batches of all partitions, or None if there are none."""
    runs = [_Run(batches, summarise) for batches in partitions]
    total = None
    if workers == 1:
        for run in runs:
            run.work()
            total = added(total, run.result())
        return total

    def enter() -> None:
        torch.set_num_threads(1)  # the workers fill the cores, so kernels must not branch out
        enter_worker()

    threads, window = torch.get_num_threads(), 2 * workers
    # Workers with no partition left to start join in on the last ones.
    queue = [[run] for run in runs[:-1]] + [runs[-1:] + runs[-workers:] * (workers - 1)]
    pool = ThreadPoolExecutor(workers, initializer=enter)
    try:
        for index in range(-window, len(runs)):
            if index + window < len(queue):
                for run in queue[index + window]:
                    pool.submit(run.work)
            if index >= 0:
                total = added(total, runs[index].result())
    finally:  # also after an error, Ctrl-C or a scheduler's signal
        for run in runs:
            run.is_over = True
        pool.shutdown(cancel_futures=True)
        torch.set_num_threads(threads)  # what workers set is also the default of later threads
    return total


class _Run(Generic[Item, Part]):
    """One partition's sum. Threads that share it take turns at reading, and again at adding."""

    def __init__(self, batches: Iterator[Item], summarise: Callable[[Item], Part | None]) -> None:
        self._batches, self._summarise = batches, summarise
        self._reading, self._adding = threading.Lock(), threading.Condition()
        self._read = self._added = 0
        self._total: Part | None = None
        self._error: Exception | None = None
        self._done = threading.Event()
        self.is_over = False

    def work(self) -> None:
        while True:
            batch, part, error = None, None, None
            with self._reading:
                if self.is_over:
                    return
                turn, self._read = self._read, self._read + 1
                try:
                    batch = next(self._batches, None)
                except Exception as raised:
                    error = raised
                self.is_over |= batch is None
            try:
                part = None if batch is None else self._summarise(batch)
            except Exception as raised:
                error = raised
            self._add_in_turn(turn, part, error, is_last=batch is None)

    def _add_in_turn(
        self, turn: int, part: Part | None, error: Exception | None, is_last: bool
    ) -> None:
        with self._adding:
            self._adding.wait_for(lambda: self._added == turn)
            try:
                self._total = added(self._total, part)
            except Exception as raised:
                error = raised
            self._error = self._error or error
            if self._error or is_last:
                self.is_over = True
                self._done.set()
            self._added += 1
            self._adding.notify_all()

    def result(self) -> Part | None:
        """Wait for the sum, and hand it over."""
        self._done.wait()
        if self._error:
            raise self._error
        total, self._total = self._total, None
        return total
