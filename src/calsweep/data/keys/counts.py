"""Mergeable summaries other than sums: maxima, distinct values, and rows grouped by key."""

import copy
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Self

import numpy as np
import polars as pl
import pyarrow as pa

from calsweep.core import machine
from calsweep.core.arrays import Mask
from calsweep.core.lazy import cpu
from calsweep.io.read.columns import Coded, Groups, encode, order_by_code

_MANY_ROWS = 1 << 18  # from which it is worth asking how much memory is free
_MERGES = {"sum": pl.sum, "min": pl.min, "max": pl.max}
_UNIT_PARTS = 32
_COPIES = 8  # of the rows, in the address space that a merge takes


class Largest:
    """Element-wise maxima, merged by `+=`."""

    def __init__(self, values: Any) -> None:
        self.values = values

    def __iadd__(self, other: Self) -> Self:
        self.values = np.maximum(self.values, other.values)
        return self


class Distinct:
    """The distinct combinations of values in some columns, with their counts."""

    def __init__(
        self,
        columns: Sequence[pa.Array | Coded],
        chosen: Mask | None = None,
        counts: Any = None,
        check: Callable[[int], None] | None = None,
    ) -> None:
        """Count the `chosen` rows, weighted by `counts`. `check` may reject the group count."""
        coded = list(map(encode, columns))
        if chosen is not None and not chosen.all():
            coded = [Coded(codes[chosen], values) for codes, values in coded]
            counts = None if counts is None else counts[chosen]
        self._check = check
        self._set(coded, counts)

    def _set(self, columns: Sequence[pa.Array | Coded], counts: Any) -> None:
        self.groups = Groups(columns)
        self.counts = np.bincount(self.groups.codes, counts, self.groups.size).astype(np.int64)
        self.groups.codes = np.arange(self.groups.size, dtype=np.int32)  # and not one for each row
        if self._check:
            self._check(self.groups.size)

    def __iadd__(self, other: Self) -> Self:
        ours, theirs = self.groups.values, other.groups.values
        if ours == theirs:
            self.counts += other.counts
        else:
            joined = [pa.concat_arrays(pair) for pair in zip(ours, theirs, strict=True)]
            self._set(joined, np.append(self.counts, other.counts))
        return self

    def __getstate__(self) -> dict[str, Any]:
        """Leave out the check, as ranks exchange no code. Their sum must be checked again."""
        return vars(self) | {"_check": None}


class Grouped:
    """A running group-by. Frames are buffered, and aggregated once enough rows are pending."""

    fewest_pending = 1 << 20  # rows, below which merging them would cost more than it frees

    def __init__(self, rows: pl.DataFrame, keys: Sequence[str], **merges: str) -> None:
        """The other columns are summed, unless `merges` gives one "min" or "max"."""
        self._frames, self._keys, self._merges = [rows], keys, merges
        self._merged, self._pending = 0, len(rows)

    def __iadd__(self, other: Self) -> Self:
        self._frames += other._frames
        self._pending += other._merged + other._pending
        if self._pending > max(self._merged, self.fewest_pending):
            self.frame()
        return self

    def __getstate__(self) -> dict[str, Any]:
        self.frame()  # so that less is sent
        return vars(self)

    def __deepcopy__(self, _: object) -> Self:
        """Share the frames, which nothing changes, and merge none of them."""
        twin = object.__new__(type(self))
        vars(twin).update({name: copy.copy(value) for name, value in dict(vars(self)).items()})
        return twin

    def frame(self) -> pl.DataFrame:
        if self._pending:
            rows = pl.concat(self._frames)
            is_large = len(rows) > _MANY_ROWS
            if is_large and _COPIES * rows.estimated_size() > machine.available_memory():
                raise MemoryError  # polars would abort the process
            self._frames = [self._merge(rows)]
            self._merged, self._pending = len(self._frames[0]), 0
        return self._frames[0]

    def _merge(self, rows: pl.DataFrame) -> pl.DataFrame:
        others = (name for name in rows.columns if name not in self._keys)
        merges = [_MERGES[self._merges.get(name, "sum")](name) for name in others]
        merged = rows.group_by(self._keys, maintain_order=True).agg(merges)
        return merged.select(rows.columns)


class ByUnit:
    """Sums for each `group` and `unit`, in parts by the unit's hash.

    Merging takes ten times the room of its rows, so it is done for one part at a time.
    """

    def __init__(self, rows: pl.DataFrame) -> None:
        parts = cpu.hash_into(rows["unit"].to_numpy(writable=True), 0, _UNIT_PARTS)
        order, bounds = order_by_code(parts, _UNIT_PARTS)
        rows, self._parts = rows[order], []
        for number, (start, stop) in enumerate(itertools.pairwise(bounds.tolist())):
            self._parts.append(Grouped(rows[start:stop], ["group", "unit"]))
            # Parts that came due together would all be held twice, by a loop's last two states.
            self._parts[-1].fewest_pending = (_UNIT_PARTS + number) << 10

    def __iadd__(self, other: Self) -> Self:
        for ours, theirs in zip(self._parts, other._parts, strict=True):
            ours += theirs
        return self

    def frames(self) -> Iterator[pl.DataFrame]:
        """Yield each part's sums."""
        return (part.frame() for part in self._parts)

    def frame(self) -> pl.DataFrame:
        return pl.concat(self.frames())
