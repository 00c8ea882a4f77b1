"""Means of any values over a sample, with intervals, and means of such means."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from calsweep.stats.metrics.estimate import Draws, Interval, MetricValue
from calsweep.stats.statistics.sample import RowSample, is_mixed, weight_of_a_unit

UNDEFINED = MetricValue(math.nan, rows=0)


def mean_of(
    sample: RowSample, values: Any, bounds: Interval = (0, 1), among: Any = None
) -> MetricValue:
    """Take the weighted mean of values [n]. `among` picks its rows, or weighs them further.

    Each end of the interval has a phantom at a bound, as heavy as a unit is among those rows.
    """
    values = np.asarray(values, float)
    counts = np.ones_like(values) if among is None else np.asarray(among, float)
    if not (rows := np.count_nonzero(counts)):
        return UNDEFINED
    sums = sample.sum([counts, np.where(counts > 0, counts * values, 0)])
    _, weights, totals = sums.by_bucket[:, 0]
    value = min(max(float(totals.sum() / weights.sum()), bounds[0]), bounds[1])
    if not sample.bootstrap.resamples:
        return MetricValue(value, None, bounds, int(rows))
    if among is None:
        unit = sample.unit_weight
    elif sample.is_plain:
        unit = float(np.square(counts).sum() / counts.sum())
    else:
        unit = float(weight_of_a_unit(weights, rows, sample))
    guard = sample.guard_of(weights.sum(), unit, is_mixed(weights, totals, *bounds))
    weight, total = sums.resample(slice(1, 3))[:, 0]
    plain, phantom = total / weight, guard.weight * sample.bootstrap.phantom
    ends = (guard.with_phantom(plain, weight, end, phantom) for end in bounds)
    return MetricValue(value, Draws(plain, *ends), bounds, int(rows))


def average(parts: Sequence[MetricValue]) -> MetricValue:
    """Average the defined parts, which must share their bounds and their bootstrap."""
    if not (known := [part for part in parts if not math.isnan(part.value)]):
        return UNDEFINED
    draws_of = [part.draws for part in known if part.draws is not None]
    draws = Draws(*np.mean(draws_of, axis=0)) if len(draws_of) == len(known) else None
    rows = max(part.rows or 0 for part in known)
    return MetricValue(float(np.mean([part.value for part in known])), draws, known[0].bounds, rows)


def complement(value: MetricValue) -> MetricValue:
    """Take 1 minus a value that lies between 0 and 1."""
    draws = value.draws
    mirrored = draws and Draws(1 - draws.plain, 1 - draws.high, 1 - draws.low)
    return value._replace(value=1 - value.value, draws=mirrored)
