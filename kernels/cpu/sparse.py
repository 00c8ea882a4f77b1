"""Sums with few entries: finding their cells, adding them, and resampling without their zeros.

Summaries live on the host, so these have no CUDA twins.
"""

import numpy as np

from calsweep.kernels.cpu.launch import Array, kernel
from calsweep.kernels.cpu.tally import add_column

_UNROLLED = 4  # entries that share one read and write of their replicates


def add_at(table: Array, slots: Array, terms: Array) -> None:
    """Add terms [V, n] to the rows `slots` [n] of a table [slots, V]."""
    if terms.shape != (table.shape[1], len(slots)):
        raise ValueError("terms need a row for each column of the table, and an entry a slot")
    if len(slots) and not 0 <= slots.min() <= slots.max() < len(table):
        raise ValueError(f"slots must lie in 0..{len(table) - 1}")
    slots, terms = np.ascontiguousarray(slots, np.int64), np.ascontiguousarray(terms, float)
    if table.flags.c_contiguous:
        _add_at(table, slots, terms)
    else:  # by column, as `tally` gives it
        for column, term in zip(table.T, terms, strict=True):
            add_column(slots, term, column)


def weigh(sums: Array, keys: Array, draws: Array) -> Array:
    """Replicates [S, C, R] of sums [S, C, G], where bucket g of s has the draws[keys[s, g]]."""
    if keys.shape != sums.shape[::2] or not 0 <= keys.min() <= keys.max() < len(draws):
        raise ValueError("sums need one key a bucket, and each key its draws")
    replicates = np.zeros((*sums.shape[:2], draws.shape[1]))
    _weigh(np.ascontiguousarray(sums), np.ascontiguousarray(keys, np.int64), draws, replicates)
    return replicates


def count_below(cuts: Array, values: Array) -> Array:
    """numpy's searchsorted for integers, several times as fast on values in no order."""
    counts = np.zeros(len(values), np.int64)
    _count_below(np.array(cuts, np.int64), np.require(values, np.int64, ["C", "W"]), counts)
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
def _weigh(sums: Array, keys: Array, draws: Array, replicates: Array) -> None:
    groups, cells, buckets = sums.shape
    terms, rows = np.zeros(buckets + _UNROLLED), np.zeros(buckets + _UNROLLED, np.int64)
    for group in range(groups):
        for cell in range(cells):
            count, is_repeat, total = 0, cell > 0, replicates[group, cell]
            for bucket in range(buckets):
                terms[count], rows[count] = sums[group, cell, bucket], keys[group, bucket]
                is_repeat &= terms[count] == sums[group, cell - 1, bucket]
                count += terms[count] != 0
            if is_repeat:  # as being right mostly is, of the outcome
                for r in range(len(total)):
                    total[r] = replicates[group, cell - 1, r]
                continue
            for padding in range(count, count + _UNROLLED):
                terms[padding] = 0
            for at in range(0, count, _UNROLLED):
                a, b, c, d = terms[at], terms[at + 1], terms[at + 2], terms[at + 3]
                of_a, of_b = draws[rows[at]], draws[rows[at + 1]]
                of_c, of_d = draws[rows[at + 2]], draws[rows[at + 3]]
                for r in range(len(total)):
                    total[r] += (a * of_a[r] + b * of_b[r]) + (c * of_c[r] + d * of_d[r])
