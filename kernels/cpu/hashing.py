"""Hashes fixed by their specification, so that buckets, folds and draws never change.

Integers go through the finaliser of SplitMix64 (Steele, Lea and Flood 2014), text through 64-bit
FNV-1a first.
"""

import numpy as np

from calsweep.kernels.cpu.launch import Array, inlined, kernel

_GOLDEN = np.uint64(0x9E3779B97F4A7C15)


@inlined
def _mix(value: np.uint64) -> np.uint64:
    value = (value ^ (value >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    value = (value ^ (value >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return value ^ (value >> np.uint64(31))


@inlined
def seeded_hash(key: int, seed: int) -> np.uint64:
    return _mix(_mix(np.uint64(seed) + _GOLDEN) + np.uint64(key) * _GOLDEN)


@inlined
def part_of(key: int, seed: int, count: int) -> np.uint64:
    """One of 0..count − 1."""
    return ((seeded_hash(key, seed) >> np.uint64(32)) * np.uint64(count)) >> np.uint64(32)


@kernel
def hash_into(keys: Array, seed: int, count: int) -> Array:
    """For each key, one of 0..count − 1."""
    parts = np.empty(len(keys), np.int32)
    for row in range(len(keys)):
        parts[row] = part_of(keys[row], seed, count)
    return parts


@kernel
def hash_pairs(first: Array, second: Array) -> Array:
    keys = np.empty(len(first), np.int64)
    for row in range(len(first)):
        keys[row] = seeded_hash(second[row], first[row])
    return keys


@kernel
def hash_texts(data: Array, offsets: Array) -> Array:
    """A key for each run of bytes between two offsets."""
    keys = np.empty(len(offsets) - 1, np.int64)
    for row in range(len(keys)):
        state = np.uint64(0xCBF29CE484222325)
        for index in range(offsets[row], offsets[row + 1]):
            state = (state ^ np.uint64(data[index])) * np.uint64(0x100000001B3)
        keys[row] = state
    return keys
