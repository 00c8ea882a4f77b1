"""Bin search, and float64 sums by cell and bucket.

Each row's slot is found once. Columns are then summed one at a time and in their own type, so a
column's table stays in cache. Threads take ranges of rows and keep their own sums, where those are
small beside the rows.
"""

import numpy as np
import torch
from torch import Tensor

from calsweep.kernels.cpu.launch import Array, as_array, in_parallel, inlined, kernel
from calsweep.kernels.interface import Summands, Tallies, check_indices, check_summands

_BLOCK_ROWS = 1 << 17  # whose slots stay in cache
_GRID = 1024  # equal parts of [0, 1] that narrow the search; a power of two, so scaling is exact


def tally(summands: Summands, buckets: Tensor, bucket_count: int) -> Tallies:
    check_summands(summands, buckets)
    check_indices(buckets, bucket_count, "buckets")
    columns, cells = list(map(_as_summand, summands.columns)), len(summands.cuts) + 1
    weights = None if summands.weights is None else as_array(summands.weights, torch.float64)
    row_buckets, cuts = as_array(buckets), as_array(summands.cuts, torch.float64)
    if cells * bucket_count >= 2**31:
        raise ValueError("cells × buckets must fit in int32")

    def work(start: int, stop: int) -> tuple[Array, Array]:
        sums = np.zeros((1 + len(columns), cells * bucket_count))
        counts = sums[0] if weights is None else np.zeros(sums.shape[1])
        for first in range(start, stop, _BLOCK_ROWS):
            rows = slice(first, min(first + _BLOCK_ROWS, stop))
            slots, terms = row_buckets[rows], [column[rows] for column in columns]
            if cells > 1:
                slots = find_cells(terms[0], cuts) * np.int32(bucket_count) + slots
            _count(slots, counts)
            if weights is not None:
                add_column(slots, weights[rows], sums[0])
                terms = [weights[rows] * term for term in terms]
            for table, term in zip(sums[1:], terms, strict=True):
                add_column(slots, term, table)
        return sums, counts.reshape(cells, -1).sum(axis=1).astype(np.int64)

    most_parts = len(buckets) // (cells * bucket_count)
    (sums, counts), *others = in_parallel(work, len(buckets), 8, most_parts)
    for more_sums, more_counts in others:
        sums += more_sums
        counts += more_counts
    return Tallies(
        torch.from_numpy(sums.reshape(-1, cells, bucket_count)), torch.from_numpy(counts)
    )


def _as_summand(column: Tensor) -> Array:
    """In one of three types, so that few variants are compiled."""
    if column.dtype == torch.bool:
        return as_array(column).view(np.uint8)
    return as_array(column, torch.float32 if column.dtype == torch.float32 else torch.float64)


def find_cells(positions: Array, cuts: Array) -> Array:
    """For each position, the number of cuts below it, as int32."""
    cuts_below = np.searchsorted(cuts, np.arange(_GRID + 1) / _GRID)
    cuts_below[0], cuts_below[-1] = 0, len(cuts)
    cells = np.empty(len(positions), np.int32)
    find = _search_cells if np.diff(cuts_below).max() > 1 else _pick_cells
    find(np.ascontiguousarray(positions, float), np.append(cuts, np.inf), cuts_below, cells)
    return cells


@inlined
def _part_of(position: float) -> np.uint32:
    """NaN is in the first."""
    scaled = position * _GRID if position > 0 else 0.0
    return np.uint32(np.int32(scaled if scaled < _GRID - 1 else _GRID - 1.0))


@kernel
def _pick_cells(positions: Array, cuts: Array, cuts_below: Array, cells: Array) -> None:
    """With no branch, where no part of the grid has two cuts. The last cut is infinite."""
    for row in range(len(cells)):
        low = np.uint32(cuts_below[_part_of(positions[row])])
        cells[row] = low + np.uint32(cuts[low] < positions[row])


@kernel
def _search_cells(positions: Array, cuts: Array, cuts_below: Array, cells: Array) -> None:
    for row in range(len(cells)):
        position, part = positions[row], _part_of(positions[row])
        low, high = cuts_below[part], cuts_below[part + np.uint32(1)]
        while low < high:
            middle = (low + high) >> 1
            above = cuts[middle] < position
            low, high = (middle + 1 if above else low), (high if above else middle)
        cells[row] = low


@kernel
def _count(slots: Array, table: Array) -> None:
    for row in range(len(slots)):
        table[np.uint64(slots[row])] += 1


@kernel
def add_column(slots: Array, terms: Array, table: Array) -> None:
    """The caller has checked the slots."""
    for row in range(len(slots)):
        table[np.uint64(slots[row])] += terms[row]
