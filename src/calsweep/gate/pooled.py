"""An upper limit for the mean of many slices' ECE, each of which may be too small to be judged.

A cell is a bin of a slice. Its gap is too noisy to bound, but products of residuals from different
units estimate its square without bias, and their sum over many cells is close to a noncentral χ².
"The pooled gate" in docs/methods.md has the formulas.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from calsweep.core.arrays import Floats
from calsweep.core.lazy import scipy
from calsweep.data.keys.slices import Slice
from calsweep.gate.looks import Looks
from calsweep.gate.rules import POOLED_ECE, Rule
from calsweep.stats.bootstrap import Bootstrap
from calsweep.stats.metrics.estimate import Estimate, MetricKey, MetricValue, MetricValues, quantile
from calsweep.stats.statistics.bins import Bins
from calsweep.stats.statistics.view import SliceView
from calsweep.stats.summary.rows import Calibrator

_FEWEST_UNITS = 1000  # effective sample size, for the χ² approximation to hold
_HALVINGS, _ROUNDING = 30, 1e-9


class Cells(NamedTuple):
    """The sums of each cell [C]. Squares are summed over buckets, which stand for units."""

    weight: Floats
    confidence: Floats  # the mean
    residual: Floats  # S
    weight_squares: Floats
    residual_squares: Floats  # Q


class Pooled(NamedTuple):
    where: Slice  # names the slicing
    calibrator: Calibrator
    key: MetricKey
    rule: Rule
    rows: int
    estimate: Estimate


class Pools:
    """The pools that a job's ceilings on ECE need."""

    def __init__(
        self, rules: Sequence[Rule], looks_of: Callable[[int, Calibrator, MetricKey], Looks | None]
    ) -> None:
        """`looks_of` takes a model."""
        self._looks_of = looks_of
        self._rules = [rule for rule in rules if rule.is_ece_ceiling]
        self._pools: dict[tuple[Slice, Calibrator, MetricKey], Pool] = {}

    def add(
        self, part: SliceView, calibrator: Calibrator, bins: Bins, values: MetricValues
    ) -> None:
        by = part.slice.by
        is_pooled = not part.slice.is_whole and by not in part.plan.slicings_by_truth
        if not (is_pooled and self._rules_on(by) and part.bootstrap.resamples):
            return
        binning, models = bins.binning[:2], np.atleast_1d(part.models)
        for model in np.unique(models).tolist():
            name = Slice(model, by), calibrator, MetricKey(POOLED_ECE, *binning)
            if name not in self._pools:
                whole = part.summary.of(Slice(model, code=model)).sample
                self._pools[name] = Pool(part.bootstrap, whole.effective_units)
            self._pools[name].add(bins, values[MetricKey("ece", *binning)], models == model)

    def drain(self) -> Iterator[Pooled]:
        pools, self._pools = self._pools, {}
        for name, pool in pools.items():
            looks = self._looks_of(name[0].model, *name[1:])
            for rule in self._rules_on(name[0].by):
                estimate = pool.estimate(rule.bound, looks.to_pass() if looks else 1)
                yield Pooled(*name, rule, pool.rows, estimate)

    def _rules_on(self, by: str) -> list[Rule]:
        return [rule for rule in self._rules if rule.slices is None or by in rule.slices]


class Pool:
    """The slices of one model and slicing, under one calibrator and binning."""

    def __init__(self, bootstrap: Bootstrap, effective_units: float) -> None:
        self._bootstrap, self._effective_units, self.rows = bootstrap, effective_units, 0
        self._cells: list[Cells] = []
        self._by_bucket = np.zeros((2, bootstrap.buckets))  # weights and residuals
        self._total, self._highs = 0.0, np.zeros(bootstrap.resamples)

    def add(self, bins: Bins, ece: MetricValue, which: Any) -> None:
        """Add the slices that `which` picks from those that were measured at once."""
        sample, filled = bins.sample, np.atleast_2d(bins.is_filled)[which]
        cells = bins.by_bucket(np.arange(len(bins.numbers)))
        shape = len(cells.weight), -1, len(bins.numbers)
        columns = cells.weight, cells.confidence, cells.residual
        weight, confidence, residual = (sums.reshape(shape)[:, which] for sums in columns)
        terms = weight, confidence, residual, weight**2, residual**2
        totals = Cells(*(term.sum(axis=0)[filled] for term in terms))
        self._cells.append(totals._replace(confidence=totals.confidence / totals.weight))
        buckets = np.broadcast_to(bins.buckets, (np.size(sample.rows), len(weight)))[which].T
        for total, sums in zip(self._by_bucket, (weight, residual), strict=True):
            total += np.bincount(buckets.ravel(), sums.sum(axis=-1).ravel(), len(total))

        assert ece.draws
        weights = np.atleast_1d(sample.weight)[which]
        self.rows += int(np.atleast_1d(sample.rows)[which].sum())
        self._total += np.atleast_1d(ece.value)[which] @ weights
        self._highs += ece.draws.high.reshape(len(self._highs), -1)[:, which] @ weights

    def estimate(self, bound: float, stretch: float = 1) -> Estimate:
        """Take the lower of two upper limits: from the slices' replicates, and from the χ² test.

        The bisection tests `bound` first, so the limit always agrees with the test at `bound`.
        Both limits are `stretch` times as many standard errors away as for one look.
        """
        cells = Cells(*map(np.concatenate, zip(*self._cells, strict=True)))
        weight, tail = cells.weight.sum(), self._bootstrap.tail
        value, high = self._total / weight, quantile(self._highs, 1 - tail) / weight
        value, high = float(value), float(max(value, high))
        if stretch > 1:
            high = min(1, value + stretch * (high - value)) if high > value else high
            tail = float(scipy.special.ndtr(stretch * scipy.special.ndtri(tail)))
        if self._effective_units >= _FEWEST_UNITS and tail:
            test = _Test(cells, self._design_effect(cells))
            high = min(high, test.least_bound(tail, bound))
            value = min(value, high, test.least_bound(0.5, bound))
        return Estimate(value, 0, high)

    def _design_effect(self, cells: Cells) -> float:
        """Return how much units that reach into several cells add to the variance of their sum."""
        weights, residuals = self._by_bucket
        if not (self._bootstrap.clustered and cells.residual_squares.any()):
            return 1
        together = np.square(residuals - weights * residuals.sum() / weights.sum()).sum()
        return float(max(1, together / cells.residual_squares.sum()))


class _Test:
    """The noncentral χ² test on the cells' debiased squared gaps."""

    def __init__(self, cells: Cells, design_effect: float) -> None:
        pairs = cells.weight**2 - cells.weight_squares
        has_pair = pairs > _ROUNDING * cells.weight**2
        self._weight, self._lone = cells.weight.sum(), np.abs(cells.residual[~has_pair]).sum()
        self._cells = cells = Cells(*(column[has_pair] for column in cells))
        self._design_effect = design_effect
        squared_gaps = (cells.residual**2 - cells.residual_squares) / pairs[has_pair]
        self._terms = squared_gaps * cells.weight**2 / cells.weight_squares

    def shows(self, bound: float, chance: float) -> bool:
        """Whether the test shows the mean ECE to be at most `bound`, at the error rate `chance`."""
        cells, count = self._cells, len(self._terms)
        room = bound * self._weight - self._lone
        if not count or room <= 0:
            return False
        rarer = np.minimum(np.minimum(cells.confidence, 1 - cells.confidence) + bound, 0.5)
        variance = rarer * (1 - rarer)
        shift = room**2 / (cells.weight_squares @ variance)
        short = (shift - (self._terms / variance).sum()) / math.sqrt(self._design_effect)
        is_clear = short > -2 * scipy.special.ndtri(chance) * math.sqrt(shift)
        return bool(is_clear and _chi_squared_cdf(count + shift - short, count, shift) <= chance)

    def least_bound(self, chance: float, first: float) -> float:
        low, high, tried = 0.0, 1.0, first
        for _ in range(_HALVINGS):
            low, high = (low, tried) if self.shows(tried, chance) else (tried, high)
            tried = (low + high) / 2
        return high


def _chi_squared_cdf(value: float, freedom: int, shift: float) -> float:
    if shift > 1e5:  # where it is normal, and scipy's series is slow
        spread = math.sqrt(2 * freedom + 4 * shift)
        return float(scipy.special.ndtr((value - freedom - shift) / spread))
    return float(scipy.special.chndtr(max(value, 0), freedom, shift))
