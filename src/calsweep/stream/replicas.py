"""Finding the ranks that hold the very same rows, as under tensor parallelism."""

from __future__ import annotations

import hashlib
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import polars as pl

from calsweep.core.arrays import Floats
from calsweep.core.lazy import torch
from calsweep.core.ranks import Ranks
from calsweep.engine.partial import Partial
from calsweep.io.read.chunks import in_type
from calsweep.stream.state import State

_FIRST_ROWS, _BYTES_AT_ONCE = 256, 16 << 20
_ROUNDING = 1e-11  # of sums over the same rows in other parts, as a share of their terms' sizes


class _Mark(NamedTuple):
    """What ranks with the same rows have in common."""

    digest: str
    sums: Floats  # [2, ...]: some sums of their terms, and those of the terms' sizes

    def is_like(self, other: _Mark) -> bool:
        if self.digest != other.digest or self.sums.shape != other.sums.shape:
            return False
        return bool((np.abs(self.sums[0] - other.sums[0]) <= _ROUNDING * self.sums[1]).all())


def originals(state: State, rows: Sequence[int], ranks: Ranks) -> list[int]:
    """Find for each rank the first that has its rows. All ranks must call it.

    `rows` counts each rank's. Either all that have any hold them as a summary, or none does.
    """
    firsts = [rows.index(count) if count else rank for rank, count in enumerate(rows)]
    # Ranks with other rows differ in their first few, and need not look at the rest.
    for most in _FIRST_ROWS, max(rows):
        if len(set(firsts)) == len(firsts):
            break
        ours = None
        if firsts.count(firsts[ranks.rank]) > 1:
            ours = _of_summary(state.partial) if state.partial else _of_rows(state, most)
        marks = ranks.total([ours], "the marks of the ranks' rows")
        found: list[int] = []
        for rank, mark in enumerate(marks):
            for first in dict.fromkeys(found):
                theirs = marks[first]
                if firsts[first] == firsts[rank] and mark and theirs and mark.is_like(theirs):
                    found.append(first)
                    break
            else:
                found.append(rank)
        firsts = found
    return firsts


def _of_rows(state: State, most: int) -> _Mark:
    """Hash the first rows, column by column, wherever their chunks end."""
    assert state.layout
    digests = []
    for name in state.layout.columns:
        digest, left, kind = hashlib.sha256(), most, state.layout.type_of(name)
        for chunk in state.chunks:
            column, count = chunk.columns[name], min(left, chunk.rows)
            step = max(1, _BYTES_AT_ONCE * len(column) // max(1, column.nbytes))
            for start in range(0, count, step):
                some = column[start : min(start + step, count)]
                if name == chunk.role and isinstance(some, torch.Tensor):
                    digest.update(some.cpu().contiguous().view(torch.uint8).numpy().data)
                else:
                    digest.update(pl.Series(in_type(name, some, kind)).hash().to_numpy().data)
            left -= count
        digests.append(digest.hexdigest())
    return _Mark(" ".join(digests), np.zeros((2, 0)))


def _of_summary(partial: Partial) -> _Mark:
    """Hash the slices and counts, and weigh each sum by its place, so that order matters."""
    slices = [pl.DataFrame(table).hash_rows().to_numpy() for table in partial.slices]
    by_role = partial.counts[:-1]  # the last depends on where the parts were cut
    digest = hashlib.sha256(b"".join(array.tobytes() for array in (by_role, *slices)))
    totals = []
    for part in partial.summary.slicings.values():
        for _, sums in sorted(part.sums.items(), key=lambda item: repr(item[0])):
            group, cell, bucket, terms = sums.all_entries()
            terms = np.nan_to_num(terms, nan=0, posinf=0, neginf=0)
            slots = (cell * sums.groups + group) * sums.buckets + bucket
            totals.append([terms @ np.cos(slots), np.abs(terms).sum(axis=1)])
    return _Mark(digest.hexdigest(), np.concatenate([np.zeros((2, 0)), *totals], axis=1))
