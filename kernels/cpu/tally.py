"""Bin search, and float64 sums by cell and bucket.

Rows pass through in blocks, widened to float64 while in cache, so one compiled loop serves every
mix of column types. Plain bins, the commonest, have a loop of their own with no copy. Threads take
ranges of rows and keep their own sums, where those are small beside the rows.
"""

from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from calsweep.kernels.cpu.launch import Array, as_array, in_parallel, inlined, kernel
from calsweep.kernels.interface import Summands, Tallies, check_indices, check_summands

_BLOCK = 16_384
_SLOTS = 1024  # equal parts of [0, 1] that narrow the search; a power of two, so scaling is exact


def tally(summands: Summands, buckets: Tensor, bucket_count: int) -> Tallies:
    check_summands(summands, buckets)
    check_indices(buckets, bucket_count, "buckets")
    row_buckets, rows = as_array(buckets), len(buckets)
    shape = len(summands.cuts) + 1, bucket_count, len(summands.columns) + 1

    is_weighted = summands.weights is not None

    kinds = [(column.dtype, column.is_contiguous()) for column in summands.columns]
    is_bins = not is_weighted and kinds == [(torch.float64, True), (torch.bool, True)]

    def work(start: int, stop: int) -> tuple[Array, Array]:
        sums, counts = np.zeros(shape), np.zeros(shape[0], np.int64)
        if is_bins:
            confidence, outcome = (column[start:stop] for column in _as_arrays(summands))
            _tally_bins(
                confidence, outcome, row_buckets[start:], *_cuts_and_slots(summands.cuts), sums
            )
        else:
            for first, cells, values in blocks(summands, start, stop):
                _tally(cells, row_buckets[first:], values, is_weighted, sums, counts)
        return sums, counts

    (sums, counts), *others = in_parallel(work, rows, 8, most_parts=rows // (shape[0] * shape[1]))
    for more_sums, more_counts in others:
        sums += more_sums
        counts += more_counts
    by_column = np.empty((shape[2], *shape[:2]))  # numpy's huge pages are cheaper to touch
    torch.from_numpy(by_column).copy_(torch.from_numpy(sums).permute(2, 0, 1))
    counts = counts if is_weighted else by_column[0].sum(axis=1).astype(np.int64)
    return Tallies(torch.from_numpy(by_column), torch.from_numpy(counts))


def _as_arrays(summands: Summands) -> list[Array]:
    """With truths as bytes, which numpy widens several times as fast."""
    return [(c.view(torch.uint8) if c.dtype == torch.bool else c).numpy() for c in summands.columns]


def find_cells(positions: Array, cuts: Array) -> Array:
    """For each position, the number of cuts below it."""
    cells = np.empty(len(positions), np.uint32)
    _find_cells(np.ascontiguousarray(positions, float), *_cuts_and_slots(cuts), cells)
    return cells


def _cuts_and_slots(ascending: Tensor | Array) -> tuple[Array, Array]:
    """The cuts, and how many of them lie below each slot."""
    cuts = as_array(torch.as_tensor(ascending), torch.float64)
    cuts_below = np.searchsorted(cuts, np.arange(_SLOTS + 1) / _SLOTS)
    cuts_below[0], cuts_below[-1] = 0, len(cuts)
    return cuts, cuts_below


def blocks(summands: Summands, start: int, stop: int) -> Iterator[tuple[int, Array, Array]]:
    """Each block's first row, its rows' cells, and its weights above its columns."""
    columns, (cuts, cuts_below) = _as_arrays(summands), _cuts_and_slots(summands.cuts)
    size = min(_BLOCK, stop - start)
    cells, values = np.zeros(size, np.uint32), np.ones((len(columns) + 1, size))
    for first in range(start, stop, _BLOCK):
        size = min(_BLOCK, stop - first)
        if summands.weights is not None:
            values[0, :size] = summands.weights.numpy()[first : first + size]
        for index, column in enumerate(columns, 1):
            values[index, :size] = column[first : first + size]
        if len(cuts):
            _find_cells(values[1], cuts, cuts_below, cells[:size])
        yield first, cells[:size], values


@inlined
def _cell_of(position: float, cuts: Array, cuts_below: Array) -> np.uint64:
    slot = np.uint64(min(position * _SLOTS, _SLOTS - 1.0) if position > 0 else 0.0)
    low, high = cuts_below[slot], cuts_below[slot + np.uint64(1)]
    while low < high:
        middle = (low + high) >> 1
        above = cuts[middle] < position
        low, high = (middle + 1 if above else low), (high if above else middle)
    return np.uint64(low)


@kernel
def _find_cells(positions: Array, cuts: Array, cuts_below: Array, cells: Array) -> None:
    for row in range(len(cells)):
        cells[row] = _cell_of(positions[row], cuts, cuts_below)


@kernel
def _tally_bins(
    confidence: Array, outcome: Array, buckets: Array, cuts: Array, cuts_below: Array, sums: Array
) -> None:
    for row in range(len(confidence)):
        cell, bucket = _cell_of(confidence[row], cuts, cuts_below), np.uint64(buckets[row])
        sums[cell, bucket, 0] += 1
        sums[cell, bucket, 1] += confidence[row]
        sums[cell, bucket, 2] += outcome[row]


@kernel
def _tally(
    cells: Array, buckets: Array, values: Array, is_weighted: bool, sums: Array, counts: Array
) -> None:
    _, bucket_count, columns = sums.shape
    flat = sums.reshape(-1)
    for row in range(len(cells)):
        cell, weight = cells[row], values[0, row]
        at = np.uint64((cell * bucket_count + buckets[row]) * columns)
        if is_weighted:
            counts[cell] += 1
        flat[at] += weight
        # Bins have two columns, and for so few a loop costs more than the sums.
        if columns == 3:
            flat[at + np.uint64(1)] += weight * values[1, row]
            flat[at + np.uint64(2)] += weight * values[2, row]
        else:
            for column in range(1, columns):
                flat[at + np.uint64(column)] += weight * values[np.uint64(column), row]
