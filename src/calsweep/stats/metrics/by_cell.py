"""A value's mean in each cell, and its trend over cells that have an order."""

import functools
import math
import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from calsweep.core.arrays import Floats
from calsweep.stats.metrics.estimate import Draws, Interval, MetricValue, phantom_weight, stretch
from calsweep.stats.statistics.sample import (
    Guard,
    RowSample,
    Sample,
    Tally,
    is_mixed,
    weight_of_a_unit,
)


class CellMeans:
    """A value's mean in each cell of one slice. Its arrays have only the cells that hold rows."""

    def __init__(
        self,
        sample: Sample,
        tally: Tally,
        value: Callable[[Floats], Floats] = operator.itemgetter(1),
    ) -> None:
        """Take the means from a tally, of whose sums `value` picks one or combines several."""
        self.sample, self._tally, self._value = sample, tally, value
        self.filled = np.flatnonzero(tally.counts)
        self.rows, totals = tally.counts[self.filled], tally.totals[:, self.filled]
        self.weight: Floats = totals[0]
        self.mean: Floats = value(totals) / self.weight

    @classmethod
    def of(cls, sample: RowSample, codes: Any, count: int, values: Any) -> "CellMeans":
        return cls(sample, sample.sum([values], codes, count))

    @functools.cached_property
    def unit_weight(self) -> Floats:
        if self.sample.is_plain:
            return np.ones(len(self.filled))
        return weight_of_a_unit(self._tally.by_bucket[0, self.filled], self.rows, self.sample)

    def guard(self, least: float, most: float) -> Guard:
        """Make each cell's guard, for means with these bounds."""
        sums = self._tally.by_bucket[:, self.filled]
        mixed = self.sample.is_mixed and is_mixed(sums[0], self._value(sums), least, most)
        return self.sample.guard_of(self.weight, self.unit_weight, mixed)

    @functools.cached_property
    def replicates(self) -> tuple[Floats, Floats]:
        """Replicates [R, cells] of the weight and of the mean."""
        sums = self._tally.resample()[:, self.filled]
        return sums[0].T, (self._value(sums) / sums[0]).T


def mean_draws(cells: CellMeans, ends: Interval | tuple[Floats, Floats], guard: Guard) -> Draws:
    """Make the means' draws [R, cells], with a phantom in each cell at one end or the other."""
    weight, plain = cells.replicates
    phantom = cells.sample.bootstrap.phantom[:, None] * guard.weight
    return Draws(plain, *(guard.with_phantom(plain, weight, end, phantom) for end in ends))


def means(cells: CellMeans, bounds: Interval) -> dict[int, MetricValue]:
    """Return each cell's mean with its draws, by the codes of the cells that hold rows."""
    is_resampled = cells.sample.bootstrap.resamples
    draws = mean_draws(cells, bounds, cells.guard(*bounds)) if is_resampled else None
    values = {}
    for at, code in enumerate(cells.filled.tolist()):
        mean = min(max(float(cells.mean[at]), bounds[0]), bounds[1])
        own = draws and Draws(*(side[:, at] for side in draws))
        values[code] = MetricValue(mean, own, bounds, int(cells.rows[at]))
    return values


def trend(cells: CellMeans, levels: Floats, order: int) -> MetricValue:
    """Estimate the order-th derivative of the polynomial of that order that fits the rows best.

    `levels` has the level of each code. The phantom is spread over the cells as the rows are, and
    has in each the outcome that pulls the trend furthest.
    """
    if len(cells.filled) <= order:
        return MetricValue(math.nan)
    levels, sample = levels[cells.filled], cells.sample
    centred = levels - np.average(levels, weights=cells.weight)
    powers = np.vander(centred / np.ptp(levels), order + 1)
    scale = math.factorial(order) / np.ptp(levels) ** order

    shares = cells.weight / cells.weight.sum()
    solve = np.linalg.pinv(powers * np.sqrt(shares)[:, None]) * np.sqrt(shares)
    pull = scale * solve[0]  # what each cell's mean is multiplied by
    value = float(pull @ cells.mean)
    if not sample.bootstrap.resamples:
        return MetricValue(value)
    # One step from the fit towards each replicate's own.
    weight, mean = cells.replicates
    errors = (mean - powers @ solve @ cells.mean) * weight / cells.weight
    plain = value + errors @ pull * cells.weight.sum() / weight.sum(axis=-1)
    phantom = phantom_weight(sample)
    furthest = phantom / (phantom + weight.sum(axis=-1)) * (np.abs(pull).sum() / 2)
    stretched = value + stretch(sample) * (plain - value)
    return MetricValue(value, Draws(plain, stretched - furthest, stretched + furthest))
