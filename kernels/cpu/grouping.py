"""Grouping rows on the host: by small codes, or by units of any value."""

import numpy as np

from calsweep.kernels.cpu.hashing import seeded_hash
from calsweep.kernels.cpu.launch import Array, kernel


def order_by_code(codes: Array, size: int) -> tuple[Array, Array]:
    """The rows in a stable order of their codes, and where each code begins and the last ends."""
    codes = np.require(codes, np.int32, ["C", "W"])
    if len(codes) and codes.view(np.uint32).max() >= size:
        raise ValueError(f"codes must lie in 0..{size - 1}")
    order, bounds = np.empty(len(codes), np.intp), np.zeros(size + 2, np.intp)
    _counting_sort(codes, order, bounds)
    return order, bounds[:-1]


@kernel
def _counting_sort(codes: Array, order: Array, bounds: Array) -> None:
    for code in codes:
        bounds[np.uint64(code + 2)] += 1
    for at in range(2, len(bounds)):
        bounds[at] += bounds[at - 1]
    for row in range(len(codes)):  # each code's start moves up to its end
        place = np.uint64(codes[row] + 1)
        order[np.uint64(bounds[place])] = row
        bounds[place] += 1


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
