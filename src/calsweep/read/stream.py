"""Passes over a source: decoded in parallel, worked on at once, and kept if there is room."""

import threading
from collections.abc import Callable, Generator
from concurrent.futures import ThreadPoolExecutor
from typing import Generic, TypeVar

import numpy as np
import numpy.typing as npt
import torch

from calsweep.read.feed import Feed
from calsweep.read.source import Block, Piece

Result = TypeVar("Result")
Cursor = Generator[Block, None, None]


class Stream:
    def __init__(self, pieces: list[Piece], feed: Feed, cache_bytes: int) -> None:
        self.pieces, self._feed = pieces, feed
        self._cached: dict[int, list[Block]] = {}
        self._room = cache_bytes
        self._lock = threading.Lock()

    def scan(
        self, rows: npt.NDArray[np.int32], visit: Callable[[Block], Result], *, again: bool
    ) -> list[Result]:
        """Visit the blocks of every piece that holds one of the ascending rows, from any thread.

        Results come back in the blocks' order. `again` says that another pass will follow.
        """
        cursors, size, cached = [], 0, 0
        for piece, last_row in self._holding(rows):
            cursors.append((piece.start, self._blocks(piece, last_row, again)))
            size += piece.size
            cached += piece.size * (piece.start in self._cached)
        return _Pass(cursors, visit).run(self._feed.workers(size, cached), self._feed.enter_worker)

    def can_keep(self, rows: npt.NDArray[np.int32]) -> bool:
        return sum(piece.size for piece, _ in self._holding(rows)) <= self._room

    def _holding(self, rows: npt.NDArray[np.int32]) -> list[tuple[Piece, int]]:
        """The pieces that hold any of the rows, each with its last."""
        bounds = np.array([(piece.start, piece.stop) for piece in self.pieces], np.int32)
        spans = zip(self.pieces, rows.searchsorted(bounds), strict=True)
        return [(piece, int(rows[stop - 1])) for piece, (first, stop) in spans if first < stop]

    def release(self) -> None:
        self._cached.clear()

    def _blocks(self, piece: Piece, last_row: int, keep: bool) -> Cursor:
        if piece.start in self._cached:
            yield from self._cached[piece.start] if keep else self._cached.pop(piece.start)
        elif keep and self._reserve(piece.size):
            yield from self._decode_and_keep(piece)
        else:
            for block in self._feed.decode(piece):
                if block.start > last_row:
                    return
                yield block

    def _decode_and_keep(self, piece: Piece) -> Cursor:
        kept: list[Block] | None = []
        reserved, size = piece.size, 0
        for block in self._feed.decode(piece):
            size += block.values.nbytes
            if kept is not None and size > reserved:  # padding is not in the estimate
                if self._reserve(size - reserved):
                    reserved = size
                else:
                    self._reserve(-reserved)
                    kept = None
            if kept is not None:
                kept.append(block)
            yield block
        if kept is not None:
            self._cached[piece.start] = kept

    def _reserve(self, size: int) -> bool:
        with self._lock:
            fits = size <= self._room
            self._room -= size if fits else 0
            return fits


class _Pass(Generic[Result]):
    """Each worker takes the earliest free cursor, decodes a block, frees the cursor, and visits.

    With many pieces each worker so has one to itself. With a single huge row group they take
    turns, and one decodes ahead while the others compute.
    """

    def __init__(self, cursors: list[tuple[int, Cursor]], visit: Callable[[Block], Result]) -> None:
        self._free = cursors[::-1]  # each with the row it has reached, the earliest last
        self._busy = 0
        self._visit = visit
        self._results: dict[int, Result] = {}
        self._errors: dict[int, BaseException] = {}
        self._changed = threading.Condition()

    def run(self, workers: int, enter: Callable[[], None]) -> list[Result]:
        if workers == 1:
            self._work()
        else:
            self._work_in_threads(workers, enter)
        if self._errors:
            raise self._errors[min(self._errors)]
        return [self._results[start] for start in sorted(self._results)]

    def _work_in_threads(self, workers: int, enter: Callable[[], None]) -> None:
        threads = torch.get_num_threads()
        try:
            with ThreadPoolExecutor(workers, initializer=enter) as pool:
                try:
                    for future in [pool.submit(self._work) for _ in range(workers)]:
                        future.result()
                except BaseException as interrupt:  # Ctrl-C, or a scheduler's signal
                    self._fail(-1, interrupt)
        finally:
            torch.set_num_threads(threads)  # what workers set is also the default of later threads

    def _work(self) -> None:
        while taken := self._take():
            row, cursor = taken
            block = None
            try:
                try:
                    block = next(cursor, None)
                finally:
                    self._give_back(cursor, block)
                if block is not None:
                    self._results[block.start] = self._visit(block)
            except Exception as error:
                self._fail(row, error)

    def _take(self) -> tuple[int, Cursor] | None:
        with self._changed:
            self._changed.wait_for(lambda: self._has_work() or not self._busy)
            if not self._has_work():
                return None
            self._busy += 1
            return self._free.pop()

    def _has_work(self) -> bool:
        # Rows before an error are still read, so that the same fault is reported on every run.
        return bool(self._free) and (not self._errors or self._free[-1][0] < min(self._errors))

    def _give_back(self, cursor: Cursor, block: Block | None) -> None:
        with self._changed:
            self._busy -= 1
            if block is not None:
                self._free.append((block.start + len(block.values), cursor))
                self._free.sort(key=lambda free: -free[0])
            self._changed.notify_all()

    def _fail(self, row: int, error: BaseException) -> None:
        with self._changed:
            self._errors[row] = error
            self._changed.notify_all()
