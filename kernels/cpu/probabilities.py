"""Probabilities: whether they are valid, their scores as they are stated, and their logarithms."""

import math
from typing import NamedTuple

import numpy as np

from calsweep.kernels.cpu.elementary import log1p, log_probability
from calsweep.kernels.cpu.keys import Block
from calsweep.kernels.cpu.lanes import (
    WIDTH,
    Lanes,
    any_true,
    as_int32,
    convert,
    float_max,
    float_sum,
    full,
    int_min,
    lane,
    lane_numbers,
    load,
    load_first,
    multiply_add,
    store,
    where,
)
from calsweep.kernels.cpu.launch import Array, inlined, shared
from calsweep.kernels.rows import MOST_ROUNDING, RANGE_SLACK

_BFLOAT16_EPS = 2.0**-7


class Reading(NamedTuple):
    """As in `Predictions`."""

    positive: bool
    least_log: float
    is_checked: bool
    sum_slack: float


class Stated(NamedTuple):
    """Of a block's rows."""

    confidence: Array
    nll: Array
    brier: Array
    top: Array  # the first of the likeliest classes


@inlined
def _clamped(stored: Lanes) -> Lanes:
    return where(stored > 1.0, 1.0, where(stored > 0.0, stored, 0.0))


@inlined
def _is_outside(stored: Lanes) -> Lanes:
    return (stored < -RANGE_SLACK) | (stored > 1 + RANGE_SLACK)


@inlined
def _at_least(logs: Lanes, least: float) -> Lanes:
    return where(logs < least, least, logs)


@shared
def read_binary(
    values: Array, reading: Reading, block: Block, stated: Stated, logits: Array
) -> None:
    for first in range(0, len(values), WIDTH):
        stored = load_first(values, first, len(values) - first, 0.5)
        chance, is_one = _clamped(stored), load(block.labels, first) == 1
        of_zero = where(chance < 1.0, log1p(0.0 - chance), -math.inf)
        of_one, exact = log_probability(chance), convert(chance, stated.confidence)
        if not reading.positive:
            exact = where(exact < 0.5, 1.0 - exact, exact)
        miss = where(is_one, chance - 1.0, chance)
        store(stated.confidence, first, exact, WIDTH)
        store(stated.nll, first, 0.0 - where(is_one, of_one, of_zero), WIDTH)
        store(stated.brier, first, miss * miss, WIDTH)
        store(stated.top, first, as_int32(chance > 0.5), WIDTH)

        is_bad = _is_outside(stored) | (stored != stored)
        if any_true(is_bad):
            for at in range(WIDTH):
                block.invalid[first + at] |= lane(is_bad, at)
        of_zero = _at_least(of_zero, reading.least_log)
        of_one = _at_least(of_one, reading.least_log)
        for at in range(WIDTH):
            logits[first + at, 0], logits[first + at, 1] = lane(of_zero, at), lane(of_one, at)


@shared
def read_vectors(
    values: Array, reading: Reading, block: Block, stated: Stated, logits: Array, wants_logits: bool
) -> None:
    for row in range(len(values)):
        label = block.labels[row]
        top, total, squares, is_bad = _read_row(values, row, label, reading, stated.confidence)
        off = abs(total - 1)
        if not (reading.is_checked or is_bad or off <= reading.sum_slack):
            is_bad = not _was_rounded(values[row], off)
        block.invalid[row] |= is_bad
        of_label = min(max(values[row, label], 0), 1)
        stated.confidence[row] = min(max(values[row, 1 if reading.positive else top], 0), 1)
        stated.nll[row], stated.top[row] = of_label, top
        stated.brier[row] = squares + (1 - of_label) ** 2
    for first in range(0, len(values), WIDTH):
        store(stated.nll, first, 0.0 - log_probability(load(stated.nll, first)), WIDTH)
    for first in range(0, values.size if wants_logits else 0, WIDTH):
        stored = load_first(values, first, values.size - first, 1.0)
        logs = _at_least(log_probability(_clamped(stored)), reading.least_log)
        # Padding is no class, so it is not raised to the least.
        store(logits, first, where(stored == -math.inf, stored, logs), values.size - first)


@inlined
def _read_row(
    values: Array, row: int, label: int, reading: Reading, wide: Array
) -> tuple[int, float, float, bool]:
    """The top class, the sum, Σ p² but for the label's, and whether any value is bad."""
    classes, numbers = values.shape[1], lane_numbers()
    best, best_first = full(values, -1.0), full(numbers, 0)
    total = squares = full(wide, 0.0)
    has_nan = is_outside = best != best
    for first in range(0, classes, WIDTH):
        stored = load_first(values, row * classes + first, classes - first, 0.0)
        has_nan, is_outside = has_nan | (stored != stored), is_outside | _is_outside(stored)
        chance = _clamped(stored)
        higher = chance > best
        best, best_first = where(higher, chance, best), where(higher, first, best_first)
        other = convert(where(numbers == label - first, 0.0, chance), wide)
        total, squares = total + convert(stored, wide), multiply_add(other, other, squares)
    top = int_min(where(best == float_max(best), best_first + numbers, classes))
    is_bad = any_true(has_nan if reading.is_checked else has_nan | is_outside)
    return top, float_sum(total), float_sum(squares), is_bad


@shared
def _was_rounded(row: Array, off: float) -> bool:
    """Whether rounding to bfloat16 or in print explains that a row sums this far from 1."""
    for steps in (100, 1000, 10_000):
        was_printed = off <= min(len(row) / steps / 2, MOST_ROUNDING) + 1e-6
        for value in row:
            scaled = np.float64(value) * steps
            was_printed &= abs(scaled - np.rint(scaled)) < 1e-3
        if was_printed:
            return True
    was_bfloat16 = off <= _BFLOAT16_EPS
    for value in row:
        single = np.float32(value)
        was_bfloat16 &= single == value and not single.view(np.uint32) & 0xFFFF
    return was_bfloat16
