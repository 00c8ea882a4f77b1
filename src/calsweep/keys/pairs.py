"""Finding the rows that share a unit and a code, such as a slice, within a budget of memory.

Rows are dealt into parts by a hash of their unit, and each part is then worked on in cache. If the
parts outgrow the budget, the later ones are dropped, and left for another pass over the keys.
"""

import functools
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, Self, TypeVar

import numpy as np

from calsweep.fold import added, fold
from calsweep.keys import Units, concatenate, map_arrays, take
from calsweep.lazy import cpu, torch
from calsweep.ranks import Ranks
from calsweep.read.columns import Codes, Indices

Result = TypeVar("Result")

_PARTS = 256
_LEAST_ROOM = 16 << 20  # bytes: less would only multiply the passes
_ROWS_AT_ONCE, _ROWS_FOR_A_THREAD = 1 << 16, 1 << 18


class Paired(NamedTuple):
    unit: Units
    code: Codes | None  # None if there is only one
    value: Any  # an array, or None

    def firsts(self) -> Indices:
        """For each row, the first that has its unit and code."""
        return cpu.first_alike(self.unit, self.code)


class Pairs:
    """The rows of some batches, in as many of the wanted parts as fit the room."""

    def __init__(self, rows: Paired, parts: range, room: int) -> None:
        order, bounds = cpu.order_by_code(cpu.hash_into(rows.unit, 0, _PARTS), _PARTS)
        bounds = bounds[parts.start : parts.stop + 1]
        kept = map_arrays(lambda column: column.take(order[bounds[0] : bounds[-1]]), rows)
        self.parts, self._pieces = parts, [(kept, bounds - bounds[0])]
        row_bytes = sum(column.itemsize for column in rows if column is not None)
        self._rows, self._most_rows = np.diff(bounds), max(room, _LEAST_ROOM) // row_bytes

    def __iadd__(self, other: Self) -> Self:
        count = min(len(self.parts), len(other.parts))
        rows = self._rows[:count] + other._rows[:count]
        if rows.sum() > self._most_rows:  # to half, so that trimming stays rare
            count = max(1, int(rows.cumsum().searchsorted(self._most_rows // 2)))
        for side in self, other:
            side.trim(count)
        self._pieces += other._pieces
        self._rows = rows[:count]
        return self

    def trim(self, count: int) -> None:
        """Keep only the first parts."""
        if count < len(self.parts):
            self.parts, self._rows = self.parts[:count], self._rows[:count]
            for number, (rows, bounds) in enumerate(self._pieces):
                kept = map_arrays(np.copy, take(rows, slice(bounds[count])))
                self._pieces[number] = kept, bounds[: count + 1]

    def summed(self, of_part: Callable[[Paired], Result], earlier: Result | None) -> Result | None:
        """`earlier` plus `of_part` of each part, in order."""

        def work(at: int) -> list[Result]:
            pieces = [take(rows, slice(*bounds[at : at + 2])) for rows, bounds in self._pieces]
            return [of_part(concatenate(pieces))]

        if len(self.parts) == _PARTS and self._rows.sum() < _ROWS_AT_ONCE:
            return of_part(concatenate([rows for rows, _ in self._pieces]))
        workers = min(torch.get_num_threads(), 1 + int(self._rows.sum()) // _ROWS_FOR_A_THREAD)
        for result in fold([iter(np.flatnonzero(self._rows).tolist())], work, workers) or []:
            earlier = added(earlier, result)
        return earlier


def sum_over_units(
    collect: Callable[[range], Mapping[int, Pairs] | None],
    of_part: Callable[[int, Paired], Result],
    ranks: Ranks,
) -> dict[int, Result]:
    """For each name that `collect` gives pairs under, the sum of `of_part` over all parts.

    `collect` makes one pass for the given parts. Only the first rank needs its pairs, and gets the
    sums.
    """
    totals: dict[int, Any] = {}
    start = 0
    while start < _PARTS:
        every = collect(range(start, _PARTS)) or {}
        stop = min((pairs.parts.stop for pairs in every.values()), default=_PARTS)
        for name, pairs in every.items():
            pairs.trim(stop - start)
            totals[name] = pairs.summed(functools.partial(of_part, name), totals.get(name))
        every, start = {}, ranks.least(stop, "the units that are counted")
    return totals


def run_starts(*columns: Any) -> Indices:
    """The rows that differ from the one before in any of the columns that are not None."""
    differs = np.zeros(len(columns[0]), np.bool_)
    differs[:1] = True
    for column in columns:
        if column is not None:
            differs[1:] |= column[1:] != column[:-1]
    return np.flatnonzero(differs)
