"""Sums with few entries: finding their cells, adding them, and resampling without their zeros.

Summaries live on the host, so these have no CUDA twins.
"""

import numpy as np

from calsweep.kernels.cpu.lanes import WIDTH, convert, full, load, multiply_add, store
from calsweep.kernels.cpu.launch import Array, in_parallel, kernel

_BLOCK = 2 * WIDTH  # replicates that are summed in registers


def add_at(table: Array, slots: Array, terms: Array) -> None:
    """Add terms [V, n] to the rows `slots` [n] of a table [slots, V]."""
    if terms.shape != (table.shape[1], len(slots)):
        raise ValueError("terms need a row for each column of the table, and an entry a slot")
    if len(slots) and not 0 <= slots.min() <= slots.max() < len(table):
        raise ValueError(f"slots must lie in 0..{len(table) - 1}")
    if not table.flags.c_contiguous:
        raise ValueError("the table must be contiguous")
    terms = terms if terms.flags.f_contiguous else np.ascontiguousarray(terms)  # either is fast
    _add_at(table, np.ascontiguousarray(slots, np.int64), terms.astype(float, copy=False))


def in_blocks(draws: Array) -> Array:
    """Draws [keys, R] as `weigh` takes them: [blocks, keys, some replicates], in their float32."""
    padded = np.pad(draws.astype(np.float32), ((0, 0), (0, -draws.shape[1] % _BLOCK)))
    return np.ascontiguousarray(padded.reshape(len(draws), -1, _BLOCK).swapaxes(0, 1))


def weigh(sums: Array, keys: Array, draws: Array, resamples: int) -> Array:
    """Replicates [S, C, R] of sums [S, C, G], where bucket g of s has the draws of keys[s, g]."""
    if keys.shape != sums.shape[::2] or not 0 <= keys.min() <= keys.max() < draws.shape[1]:
        raise ValueError("sums need one key a bucket, and each key its draws")
    if draws.shape[::2] != (-(-resamples // _BLOCK), _BLOCK):
        raise ValueError("draws must be those of `in_blocks`")
    size, replicates = np.count_nonzero(sums) + 1, np.empty((*sums.shape[:2], resamples))
    entries = np.empty(size), np.empty(size, np.int64), np.zeros(sums[..., 0].size + 1, np.int64)
    _list_entries(np.ascontiguousarray(sums), np.ascontiguousarray(keys, np.int64), *entries)
    _weigh(*entries, draws, replicates)
    return replicates


def count_below(cuts: Array, values: Array) -> Array:
    """numpy's searchsorted for integers, several times as fast on values in no order."""
    counts, cuts = np.zeros(len(values), np.int32), np.array(cuts, np.int64)
    values = np.require(values, np.int64, ["C", "W"])

    def work(start: int, stop: int) -> None:
        _count_below(cuts, values[start:stop], counts[start:stop])

    in_parallel(work, len(values), len(cuts).bit_length())
    return counts


@kernel
def _count_below(cuts: Array, values: Array, counts: Array) -> None:
    """All values take each step together, so no step waits for the one before."""
    for first in range(0, len(values), 256):
        below, block, left = counts[first : first + 256], values[first : first + 256], len(cuts)
        while left:
            half = (left + 1) // 2
            for row in range(len(block)):
                below[row] += half * (cuts[np.uint64(below[row] + half - 1)] < block[row])
            left -= half


@kernel
def _add_at(table: Array, slots: Array, terms: Array) -> None:
    for row in range(len(slots)):
        slot = np.uint64(slots[row])
        for column in range(len(terms)):
            table[slot, column] += terms[column, row]


@kernel
def _list_entries(sums: Array, keys: Array, terms: Array, rows: Array, bounds: Array) -> None:
    """The sums that are not 0, their keys, and where each cell's begin. It writes one more."""
    (groups, cells, buckets), stop = sums.shape, 0
    for group in range(groups):
        for cell in range(cells):
            for bucket in range(buckets):
                terms[stop], rows[stop] = sums[group, cell, bucket], keys[group, bucket]
                stop += terms[stop] != 0
            bounds[group * cells + cell + 1] = stop


@kernel
def _weigh(terms: Array, rows: Array, bounds: Array, draws: Array, replicates: Array) -> None:
    """All draws would not fit in cache, but a block of them does, and serves every cell."""
    count = replicates.shape[2]
    for block in range(len(draws)):
        first = block * _BLOCK
        for cell in range(len(bounds) - 1):
            low = high = full(replicates, 0.0)
            for entry in range(bounds[cell], bounds[cell + 1]):
                term, row = terms[np.uint64(entry)], rows[np.uint64(entry)]
                at = (block * draws.shape[1] + row) * _BLOCK
                low = multiply_add(convert(load(draws, at), replicates), term, low)
                high = multiply_add(convert(load(draws, at + WIDTH), replicates), term, high)
            store(replicates, cell * count + first, low, count - first)
            store(replicates, cell * count + first + WIDTH, high, count - first - WIDTH)
