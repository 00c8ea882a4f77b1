"""Confidences to levels and back, in one pass. summary/levels.py defines them."""

import numpy as np

from calsweep.kernels.cpu.launch import Array, in_parallel, kernel


def to_levels(confidence: Array, half: int, tiny: float) -> tuple[Array, bool]:
    """Also whether any confidence is within `tiny` of 0 or 1. `half` has the bits of 0.5."""
    confidence = np.require(confidence, np.float64, ["C", "W"])
    levels = np.empty(len(confidence), np.int64)

    def work(start: int, stop: int) -> int:
        return _to_levels(confidence[start:stop], half, tiny, levels[start:stop])

    return levels, any(in_parallel(work, len(levels), 1))


def from_levels(levels: Array, half: int, extreme: int) -> tuple[Array, bool]:
    """Also whether any level is `extreme` or more in size. Its confidence is then undefined."""
    levels, confidence = np.require(levels, np.int64, ["C", "W"]), np.empty(len(levels))

    def work(start: int, stop: int) -> int:
        return _from_levels(levels[start:stop], half, extreme, confidence[start:stop])

    return confidence, any(in_parallel(work, len(levels), 1))


@kernel
def _to_levels(confidence: Array, half: int, tiny: float, levels: Array) -> int:
    extremes = 0
    for row in range(len(levels)):
        is_low = confidence[row] < 0.5
        lesser = confidence[row] if is_low else 1 - confidence[row]
        size = half - np.float64(lesser).view(np.int64)
        levels[row] = -size if is_low else size
        extremes += lesser < tiny
    return extremes


@kernel
def _from_levels(levels: Array, half: int, extreme: int, confidence: Array) -> int:
    extremes = 0
    for row in range(len(levels)):
        lesser = np.int64(half - abs(levels[row])).view(np.float64)
        confidence[row] = lesser if levels[row] < 0 else 1 - lesser
        extremes += abs(levels[row]) >= extreme
    return extremes
