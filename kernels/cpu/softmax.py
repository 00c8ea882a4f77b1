"""The two passes over a tile of WIDTH rows that score and temperature share.

Both give lanes with one row each. Narrow rows are transposed into `columns` first, so that a
lane follows a row throughout; wide rows are spread over the lanes one at a time, then reduced.
"""

from typing import NamedTuple

import numpy as np

from calsweep.kernels.cpu.elementary import clamp_exponent, exp2
from calsweep.kernels.cpu.lanes import (
    WIDTH,
    Lanes,
    any_true,
    float_max,
    float_sum,
    full,
    gather,
    gather_four,
    int_min,
    lane,
    lane_numbers,
    load,
    load_first,
    multiply_add,
    prefetch,
    store,
    where,
)
from calsweep.kernels.cpu.launch import Array, inlined
from calsweep.kernels.rows import MOST_LOGPROB, UNLISTED

NARROW = 160  # the most classes for which transposing is the faster way
SPAN = 64 * WIDTH  # classes summed in the working precision before float64 takes over


class Tile(NamedTuple):
    start: int
    rows: int
    peak: Lanes  # the largest logit
    top: Lanes  # the first class that has it
    label: Lanes
    margin: Lanes  # the label's logit less the peak
    group: Lanes
    valid: Lanes


class Moments(NamedTuple):
    """Sums over all classes but the top one, of e = 2^x with x = rate·(logit − peak)."""

    e: Lanes
    ee: Lanes
    ex: Lanes
    exx: Lanes
    exxx: Lanes
    exxxx: Lanes


@inlined
def open_tile(
    logits: Array, labels: Array, groups: Array, start: int, stop: int, columns: Array
) -> Tile:
    rows, classes = min(WIDTH, stop - start), logits.shape[1]
    # Lanes past the last row look at the first, and are never stored.
    row_steps = where(lane_numbers() < rows, lane_numbers(), 0) * classes
    if classes <= NARROW:
        peak, top, has_nan = _narrow_peaks(logits, start, row_steps, columns)
    else:
        peak, top, has_nan = _wide_peaks(logits, start, rows)
    label, group = load_first(labels, start, rows, 0), load_first(groups, start, rows, 0)
    of_label = gather(logits, start * classes, row_steps + label)
    if_unlisted = where(peak * peak < MOST_LOGPROB**2, -np.inf, of_label)
    margin = where(of_label > UNLISTED, of_label, if_unlisted) - peak
    valid = where(has_nan, np.nan, peak - peak) == 0.0
    return Tile(start, rows, peak, top, label, margin, group, valid)


@inlined
def flag_invalid(tile: Tile, invalid: Array) -> None:
    if any_true(~tile.valid):
        for row in range(tile.rows):
            invalid[tile.start + row] |= not lane(tile.valid, row)


@inlined
def _narrow_peaks(
    logits: Array, start: int, row_steps: Lanes, columns: Array
) -> tuple[Lanes, Lanes, Lanes]:
    classes = logits.shape[1]
    if classes < 4:
        for index in range(classes):
            store(columns, index * WIDTH, gather(logits, start * classes + index, row_steps), WIDTH)
    else:
        for step in range(0, classes, 4):
            first = min(step, classes - 4)  # the last four may overlap
            a, b, c, d = gather_four(logits, start * classes + first, row_steps)
            store(columns, first * WIDTH, a, WIDTH)
            store(columns, (first + 1) * WIDTH, b, WIDTH)
            store(columns, (first + 2) * WIDTH, c, WIDTH)
            store(columns, (first + 3) * WIDTH, d, WIDTH)
    # A sum of what is not above 0 is NaN only if a term is, and is cheaper to keep than a mask.
    peak, top, witness = full(logits, -np.inf), full(row_steps, 0), full(logits, 0.0)
    for index in range(classes):
        values = load(columns, index * WIDTH)
        higher = values > peak
        peak, top = where(higher, values, peak), where(higher, index, top)
        witness = witness + where(values > 0.0, 0.0, values)
    return peak, top, witness != witness


@inlined
def load_classes(logits: Array, row: int, first: int) -> Lanes:
    classes = logits.shape[1]
    if first + WIDTH <= classes:
        return load(logits, row * classes + first)
    return load_first(logits, row * classes + first, classes - first, -np.inf)


@inlined
def _wide_peaks(logits: Array, start: int, rows: int) -> tuple[Lanes, Lanes, Lanes]:
    classes, numbers = logits.shape[1], lane_numbers()
    peaks, tops = full(logits, 0.0), full(numbers, 0)
    for row in range(rows):
        best, best_first = full(logits, -np.inf), full(numbers, 0)
        has_nan = best != best
        for first in range(0, classes, WIDTH):
            values = load_classes(logits, start + row, first)
            higher = values > best
            best, best_first = where(higher, values, best), where(higher, first, best_first)
            has_nan = has_nan | (values != values)
        peak = float_max(best)
        top = int_min(where(best == peak, best_first + numbers, classes))
        peaks = where(numbers == row, np.nan if any_true(has_nan) else peak, peaks)
        tops = where(numbers == row, top, tops)
    return peaks, tops, peaks != peaks


@inlined
def _add_term(sums: Moments, x: Lanes, counts: Lanes, cutoff: float) -> Moments:
    counts = counts & (x > cutoff)
    x = clamp_exponent(x)
    e = where(counts, exp2(x), 0.0)
    ex = e * x
    exx = ex * x
    exxx = exx * x
    return Moments(
        sums.e + e,
        multiply_add(e, e, sums.ee),
        sums.ex + ex,
        sums.exx + exx,
        sums.exxx + exxx,
        multiply_add(exxx, x, sums.exxxx),
    )


@inlined
def moments(logits: Array, tile: Tile, columns: Array, rate: Lanes, cutoff: float) -> Moments:
    """Terms with x at or below the cutoff are left out; others are at least 2^least_exponent."""
    zero, numbers = full(logits, 0.0), lane_numbers()
    sums = Moments(zero, zero, zero, zero, zero, zero)
    if logits.shape[1] <= NARROW:
        for index in range(logits.shape[1]):
            prefetch(logits, (tile.start + WIDTH) * logits.shape[1] + index * WIDTH)
            x = (load(columns, index * WIDTH) - tile.peak) * rate
            sums = _add_term(sums, x, tile.top != index, cutoff)
        return sums
    for row in range(tile.rows):
        e, ee, ex, exx, exxx, exxxx = _wide_moments(logits, tile, row, lane(rate, row), cutoff)
        here = numbers == row
        sums = Moments(
            where(here, e, sums.e),
            where(here, ee, sums.ee),
            where(here, ex, sums.ex),
            where(here, exx, sums.exx),
            where(here, exxx, sums.exxx),
            where(here, exxxx, sums.exxxx),
        )
    return sums


@inlined
def _wide_moments(
    logits: Array, tile: Tile, row: int, rate: float, cutoff: float
) -> tuple[float, float, float, float, float, float]:
    classes, zero = logits.shape[1], full(logits, 0.0)
    peak, top_less_lane = lane(tile.peak, row), lane(tile.top, row) - lane_numbers()
    e = ee = ex = exx = exxx = exxxx = 0.0
    for span in range(0, classes, SPAN):
        sums = Moments(zero, zero, zero, zero, zero, zero)
        for first in range(span, min(span + SPAN, classes), WIDTH):
            # The next tile comes from memory while this one, which is in cache, is worked on.
            prefetch(logits, (tile.start + WIDTH + row) * classes + first)
            x = (load_classes(logits, tile.start + row, first) - peak) * rate
            sums = _add_term(sums, x, top_less_lane != first, cutoff)
        e += float_sum(sums.e)
        ee += float_sum(sums.ee)
        ex += float_sum(sums.ex)
        exx += float_sum(sums.exx)
        exxx += float_sum(sums.exxx)
        exxxx += float_sum(sums.exxxx)
    return e, ee, ex, exx, exxx, exxxx
