"""Grouping rows on the host: by hashing their units, or by sorting."""

import numpy as np
import torch

from calsweep.kernels.cpu.hashing import seeded_hash
from calsweep.kernels.cpu.launch import Array, in_parallel, kernel

_FEWEST_TO_SHARE = 1 << 18


def first_alike(units: Array, codes: Array | None) -> Array:
    """For each row, the first one that has the same int64 unit and int32 code."""
    codes = np.zeros(len(units), np.int32) if codes is None else codes
    if codes.shape != units.shape or len(units) >= 2**31:
        raise ValueError("units need one code each, and must be fewer than 2³¹")
    firsts, table = np.empty(len(units), np.intp), np.full(4 << len(units).bit_length(), -1, "i4")
    _first_alike(np.require(units, np.int64, ["C", "W"]), codes, table, firsts)
    return firsts


@kernel
def _first_alike(units: Array, codes: Array, table: Array, firsts: Array) -> None:
    """By open addressing. The table is a power of two long, and stays mostly empty."""
    mask = np.uint64(len(table) - 1)
    for row in range(len(units)):
        firsts[row] = seeded_hash(units[row], codes[row] + 1) & mask
    for row in range(len(units)):
        slot = np.uint64(firsts[row])
        while table[slot] >= 0:
            other = np.uint64(table[slot])
            if units[other] == units[row] and codes[other] == codes[row]:
                break
            slot = (slot + np.uint64(1)) & mask
        else:
            table[slot] = row
        firsts[row] = table[slot]


def sort(values: Array) -> None:
    """Sort in place, with threads: they share the halves that a partition makes."""
    runs = [values]
    while 2 * len(runs) <= torch.get_num_threads() and len(runs[0]) > _FEWEST_TO_SHARE:
        for run in runs:
            run.partition(len(run) // 2)
        runs = [half for run in runs for half in np.split(run, [len(run) // 2])]

    def work(first: int, stop: int) -> None:
        for run in runs[first:stop]:
            run.sort()

    in_parallel(work, len(runs), 16 * len(runs[0]))


def count_runs(packed: Array) -> tuple[Array, Array, Array]:
    """Of ascending int64 2·key + bit: the distinct keys, their counts, and those with the bit."""
    keys, counts, ones = np.empty(len(packed), np.int64), *np.empty((2, len(packed)))
    size = _count_runs(packed, keys, counts, ones)
    return keys[:size], counts[:size], ones[:size]


@kernel
def _count_runs(packed: Array, keys: Array, counts: Array, ones: Array) -> int:
    """With no branch on ties, which come at random."""
    size, key, count, set_bits = 0, 0, 0, 0
    for row in range(len(packed)):
        goes_on = (row > 0) & (packed[row] >> 1 == key)
        size, key = size + (not goes_on), packed[row] >> 1
        count, set_bits = count * goes_on + 1, set_bits * goes_on + (packed[row] & 1)
        last = np.uint64(size - 1)
        keys[last], counts[last], ones[last] = key, count, set_bits
    return size


@kernel
def count_ordered_pairs(packed: Array) -> tuple[float, int]:
    """Of ascending int64 2·key + bit: the pairs of a 0 and a 1 with a greater key, with ties as
    halves; and the ones."""
    twice, ones, below = 0.0, 0, 0
    for row in range(len(packed)):
        zeros, bit = row - ones, packed[row] & 1
        below = below if row and packed[row] >> 1 == packed[row - 1] >> 1 else zeros
        twice += bit * (below + zeros)
        ones += bit
    return twice / 2, ones
