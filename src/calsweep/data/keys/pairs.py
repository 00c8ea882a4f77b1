"""Finding the rows that share a unit and a code, such as a slice, within a budget of memory.

Rows are dealt into parts by a hash of their unit, and each part is then worked on in cache. If the
parts outgrow the budget, the later ones are dropped, and left for another pass over the keys.
"""

import functools
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, Self, TypeVar

import numpy as np

from calsweep.core.arrays import Codes, Indices, Units, concatenate, map_arrays, take
from calsweep.core.fold import added, fold
from calsweep.core.lazy import cpu, torch
from calsweep.core.ranks import Ranks
from calsweep.io.read.columns import order_by_code

Result = TypeVar("Result")

_PARTS = 256
_LEAST_ROOM = 16 << 20  # bytes: less would only multiply the passes
_BYTES_AT_ONCE, _BYTES_FOR_A_THREAD = 1 << 19, 1 << 22


class Paired(NamedTuple):
    unit: Units
    code: Codes | None  # None if there is only one
    value: Any  # an array, or None for ones

    def firsts(self) -> Indices:
        """Find for each row the first that has its unit and code."""
        return cpu.first_alike(self.unit, self.code)


class Pairs:
    """The rows of some batches, in as many of the wanted parts as fit the room."""

    def __init__(self, rows: Paired, parts: range, room: int) -> None:
        part = cpu.hash_into(rows.unit, 0, _PARTS)
        if len(parts) < _PARTS:
            rows, part = take((rows, part), (part >= parts.start) & (part < parts.stop))
        order, bounds = order_by_code(part - parts.start, len(parts))
        self.parts, self._pieces = parts, [(take(rows, order), bounds)]
        row_bytes = sum(column.itemsize for column in rows if column is not None)
        self._bytes, self._room = np.diff(bounds) * row_bytes, max(room, _LEAST_ROOM)

    @property
    def nbytes(self) -> int:
        return int(self._bytes.sum())

    @property
    def parts_that_fit(self) -> int:
        """How many parts like these would fit the room, with a margin."""
        return max(1, int(0.9 * self._room * len(self.parts) / max(1, self.nbytes)))

    def __iadd__(self, other: Self) -> Self:
        count = min(len(self.parts), len(other.parts))
        sizes = self._bytes[:count] + other._bytes[:count]
        if sizes.sum() > self._room:  # to half, so that trimming stays rare
            count = max(1, int(sizes.cumsum().searchsorted(self._room // 2)))
        for side in self, other:
            side.trim(count)
        self._pieces += other._pieces
        self._bytes = sizes[:count]
        return self

    def trim(self, count: int) -> None:
        """Keep only the first parts."""
        if count < len(self.parts):
            self.parts, self._bytes = self.parts[:count], self._bytes[:count]
            for number, (rows, bounds) in enumerate(self._pieces):
                kept = map_arrays(np.copy, take(rows, slice(bounds[count])))
                self._pieces[number] = kept, bounds[: count + 1]

    def summed(self, of_part: Callable[[Paired], Result], earlier: Result | None) -> Result | None:
        """Add `of_part` of each part to `earlier`, in order."""

        def work(at: int) -> list[Result]:
            pieces = [take(rows, slice(*bounds[at : at + 2])) for rows, bounds in self._pieces]
            return [of_part(_joined(pieces))]

        if len(self.parts) == _PARTS and self.nbytes < _BYTES_AT_ONCE:
            return of_part(_joined([rows for rows, _ in self._pieces]))
        workers = min(torch.get_num_threads(), 1 + self.nbytes // _BYTES_FOR_A_THREAD)
        for result in fold([iter(np.flatnonzero(self._bytes).tolist())], work, workers) or []:
            earlier = added(earlier, result)
        return earlier


def _joined(pieces: list[Paired]) -> Paired:
    if any(piece.value is not None for piece in pieces):
        pieces = [p._replace(value=np.ones(len(p.unit))) if p.value is None else p for p in pieces]
    return concatenate(pieces)


def sum_over_units(
    collect: Callable[[range], Mapping[int, Pairs] | None],
    of_part: Callable[[int, Paired], Result],
    ranks: Ranks,
) -> dict[int, Result]:
    """Add up `of_part` over all parts, for each name that `collect` gives pairs under.

    `collect` makes one pass for the given parts. Only the first rank needs its pairs, and gets the
    sums.
    """
    totals: dict[int, Any] = {}

    def one_pass(parts: range) -> tuple[int, int]:
        """Add these parts. Say where the next pass begins, and how many parts it should try."""
        every = collect(parts) or {}
        done = min((len(pairs.parts) for pairs in every.values()), default=len(parts))
        for name, pairs in every.items():
            pairs.trim(done)
            totals[name] = pairs.summed(functools.partial(of_part, name), totals.get(name))
        return parts.start + done, min((p.parts_that_fit for p in every.values()), default=_PARTS)

    start, count = 0, _PARTS
    while start < _PARTS:
        reached = one_pass(range(start, min(start + count, _PARTS)))
        start, count = ranks.least(reached, "the units that are counted")
    return totals


def run_starts(*columns: Any) -> Indices:
    """Find the rows that differ from the one before in any of the columns that are not None."""
    differs = np.zeros(len(columns[0]), np.bool_)
    differs[:1] = True
    for column in columns:
        if column is not None:
            differs[1:] |= column[1:] != column[:-1]
    return np.flatnonzero(differs)
