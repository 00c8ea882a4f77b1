"""The metrics of a forecast of a number. docs/forecasts.md defines them.

F(τ) is the share of the rows whose PIT is at most τ. For a calibrated forecast, it is τ.
"""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Callable, Iterator
from typing import Any, Self

import numpy as np

from calsweep.core import needs
from calsweep.core.arrays import Floats
from calsweep.core.needs import Offer
from calsweep.data.kinds.forecasts import Forecast, below, pairs_in, width, within
from calsweep.stats.metrics import by_cell
from calsweep.stats.metrics.binned import draws_of_ece
from calsweep.stats.metrics.estimate import (
    BEYOND_SEEN,
    Draws,
    Metric,
    MetricValue,
    draws_of_mean,
    signs,
)
from calsweep.stats.plan import Plan
from calsweep.stats.statistics.sample import FEWEST_UNITS, replicates_first
from calsweep.stats.statistics.statistic import JointStatistic, Statistic
from calsweep.stats.statistics.view import SliceView
from calsweep.stats.summary.rows import Calibrator
from calsweep.stats.summary.sums import Cells

CROSSED = "crossed_rows"
_SPREAD_CUTS = 2 ** (np.arange(-72, 108) / 3)  # a third of a doubling apart
_SPREAD_GROUPS, _FEWEST_IN_A_GROUP = 8, 50
_POSITIVE = 0, math.inf


def _kind(plan: Plan) -> Forecast:
    assert isinstance(plan.kind, Forecast)
    return plan.kind


class RowScores(JointStatistic):
    """The sums of each score, and of each central interval's coverage and width."""

    name = "forecast scores"

    def __init__(self, part: SliceView, calibrator: Calibrator) -> None:
        super().__init__(part, calibrator)
        self.terms = {name: term for term, name in enumerate(self.columns(part.plan), 1)}

    @classmethod
    def columns(cls, plan: Plan) -> tuple[str, ...]:
        kind = _kind(plan)
        return *kind.scores, *map(within, kind.intervals), *map(width, kind.intervals)

    def total(self, column: str) -> Floats:
        return np.asarray(self.tally.totals[self.terms[column], ..., 0])

    def mean(self, column: str) -> Floats:
        return np.asarray(self.total(column) / self.tally.totals[0, ..., 0])

    def draws(self, column: str, bounds: tuple[float, float]) -> Draws:
        """Make a mean's draws. Where it has no bound, the phantom lies beyond the rows seen."""
        term, mean = self.terms[column], self.mean(column)
        pair = slice(0, term + 1, term)
        weights, totals = self.tally.by_bucket[pair, ..., 0, :]
        # As if one unit had made all of a bucket's distance from the mean.
        lightest = np.minimum(weights, np.asarray(self.sample.unit_weight)[..., None])
        distances = (totals - mean[..., None] * weights) / np.where(weights > 0, lightest, 1)
        least, most = bounds
        low = least if least > -math.inf else mean + BEYOND_SEEN * distances.min(axis=-1)
        high = mean + BEYOND_SEEN * distances.max(axis=-1)
        high = most if most < math.inf else high + (BEYOND_SEEN - 1) * mean * (least == 0)
        weight, total = replicates_first(self.tally.resample(pair)[..., 0, :])
        return draws_of_mean(total / weight, weight, (low, high), self.sample)


class Interval(RowScores):
    """The same sums, with a view for each central interval."""

    param: float

    @classmethod
    def joint_views(cls, part: SliceView, calibrator: Calibrator) -> Iterator[Self]:
        return cls(part, calibrator).at_each(_kind(part.plan).intervals)

    def mean_width(self) -> Floats:
        """Give the mean width. It is undefined where too few samples reach the interval's ends."""
        least = self.mean("least level") if "least level" in self.terms else 0
        return np.where(least < (1 - self.param) / 2 + 1e-9, self.mean(width(self.param)), np.nan)


def _score(column: str, offer: Offer, bounds: tuple[float, float] = _POSITIVE) -> Metric[RowScores]:
    return Metric(
        RowScores,
        lambda view: view.mean(column),
        lambda view, _: view.draws(column, bounds),
        bounds,
        needs=(offer,),
        better="lower",
        is_mean=True,
    )


def _root(column: str, offer: Offer, **traits: Any) -> Metric[RowScores]:
    return Metric(
        RowScores,
        lambda view: np.sqrt(view.mean(column)),
        lambda view, _: Draws(*np.sqrt(np.clip(view.draws(column, _POSITIVE), 0, None))),
        _POSITIVE,
        needs=(offer,),
        **traits,
    )


class Pits(Statistic):
    """F at each of the forecast's levels."""

    name = "pit"
    param: float

    def __init__(self, part: SliceView, calibrator: Calibrator) -> None:
        self.sample, self._kind = part.sample, _kind(part.plan)
        self.levels = np.array(self._kind.levels)
        cells = len(self.levels) + 1 if self._kind.has_one_pit else 1
        self.tally = part.tally(self.name, calibrator, cells)

    @classmethod
    def columns(cls, plan: Plan) -> tuple[str, ...]:
        kind = _kind(plan)
        return ("pit",) if kind.has_one_pit else tuple(map(below, kind.levels))

    @classmethod
    def cells_in(cls, plan: Plan, calibrator: Calibrator) -> Cells:
        return Cells(np.array(_kind(plan).levels)) if _kind(plan).has_one_pit else Cells()

    def _shares(self, sums: Floats) -> tuple[Floats, Floats]:
        """From sums [terms, cells, ...], give F [levels, ...] and the weight [...]."""
        if self._kind.has_one_pit:
            reached = sums[0].cumsum(axis=0)
            return reached[:-1] / reached[-1], reached[-1]
        return sums[1:, 0] / sums[0, 0], sums[0, 0]

    @functools.cached_property
    def observed(self) -> Floats:
        return self._shares(self.tally.totals)[0]

    @functools.cached_property
    def replicates(self) -> tuple[Floats, Floats]:
        return self._shares(self.tally.resample(slice(1 if self._kind.has_one_pit else None)))

    def of_intervals(self) -> Floats:
        """Give the matrix [intervals, levels] that turns F into the central intervals' coverage."""
        low, high = np.array(list(pairs_in(self._kind.levels).items())).T[..., None]
        return np.asarray((self.levels == high).astype(float) - (self.levels == low))


def _error(terms: Callable[[Pits], Floats], offer: Offer) -> Metric[Pits]:
    """Make the mean of |share − its ideal| over shares that are `terms` [B, levels] times F."""

    def draws(pits: Pits, _: float) -> Draws:
        matrix, (shares, weight), sample = terms(pits), pits.replicates, pits.sample
        ideal, observed, count = matrix @ pits.levels, matrix @ pits.observed, len(matrix)
        replicates = np.einsum("bl,lr->rb", matrix, shares)
        # As for ECE, a share with few rows on one side gets the noise of a calibrated forecast.
        units = sample.effective_units
        is_thin = np.minimum(observed, 1 - observed) * units < FEWEST_UNITS
        lacking = (ideal * (1 - ideal) / units - replicates.var(axis=0)).clip(min=0)
        noise = sample.bootstrap.normals(count).T * np.sqrt(lacking * is_thin)
        # The phantom's PIT lies where it adds the most.
        of_one_row = matrix @ np.tri(len(pits.levels), len(pits.levels) + 1) - ideal[:, None]
        worst = max(float((signs(observed - ideal) @ of_one_row).max()) / count, 0)
        delta, replicates = (observed - ideal) / count, (replicates - ideal) / count
        return draws_of_ece(delta, replicates, weight, noise / count, sample, worst)

    def value(pits: Pits) -> Floats:
        return np.asarray(np.abs(terms(pits) @ (pits.observed - pits.levels)).mean())

    traits: dict[str, Any] = {"of_calibration": True, "fixes_signs": True}
    return Metric(Pits, value, draws, needs=(offer,), better="lower", **traits)


class Level(Pits):
    """The same sums, with a view for each level."""

    @classmethod
    def views(cls, part: SliceView, calibrator: Calibrator) -> Iterator[Self]:
        pits = cls(part, calibrator)
        if part.bootstrap.resamples:
            _ = pits.replicates  # once for all views
        return pits.at_each(pits.levels.tolist())

    def share(self) -> float:
        return float(self.observed[self.levels.searchsorted(self.param)])

    def draws(self, _: float) -> Draws:
        shares, weight = self.replicates
        own = shares[self.levels.searchsorted(self.param)]
        return draws_of_mean(own, weight, (0, 1), self.sample)


class BySpread(Statistic):
    """The main interval's coverage, with a view for each range of its width."""

    name = "by spread"
    coverage: MetricValue

    @classmethod
    def columns(cls, plan: Plan) -> tuple[str, ...]:
        return width(_kind(plan).main_interval), within(_kind(plan).main_interval)

    @classmethod
    def cells_in(cls, plan: Plan, calibrator: Calibrator) -> Cells:
        return Cells(_SPREAD_CUTS)

    def __init__(self, part: SliceView, param: float, coverage: MetricValue) -> None:
        self.sample, self.param, self.coverage = part.sample, param, coverage

    @classmethod
    def views(cls, part: SliceView, calibrator: Calibrator) -> Iterator[Self]:
        """Merge the cells into ranges of about equal weight. `param` is a range's mean width."""
        weights = part.tally(cls.name, calibrator, len(_SPREAD_CUTS) + 1).totals[0]
        count = np.clip(part.sample.rows // _FEWEST_IN_A_GROUP, 1, _SPREAD_GROUPS)
        middles = (weights.cumsum() - weights / 2) / weights.sum()
        groups = (middles * count).astype(np.int32).clip(max=count - 1)
        tally = part.tally(cls.name, calibrator, count, groups.take)
        covered = by_cell.CellMeans(part.sample, tally, lambda sums: sums[2])
        for group, coverage in by_cell.means(covered, (0, 1)).items():
            mean_width = tally.totals[1, group] / tally.totals[0, group]
            yield cls(part, float(f"{mean_width:.6g}"), coverage)


class _Given(Metric[BySpread]):
    def compute(self, view: BySpread) -> MetricValue:
        return view.coverage


_SHARE: dict[str, Any] = {"of_calibration": True, "is_mean": True}
_SHOWN: dict[str, Any] = {"is_gated": False, "is_compared": False}

NLL = _score("log score", needs.SIGMA, (-math.inf, math.inf))
FORECAST_METRICS: dict[str, Metric[Any]] = {
    "mae": _score("absolute error", needs.MEDIAN),
    "rmse": _root("squared error", needs.DISTRIBUTION, better="lower"),
    "crps": _score("crps", needs.DISTRIBUTION),
    "fair_crps": _score("fair crps", needs.SAMPLES),
    "wis": dataclasses.replace(
        _score("wis", needs.QUANTILES), needs=(needs.QUANTILES, needs.INTERVALS)
    ),
    "sigma_scale": _root("squared z", needs.SIGMA, of_calibration=True),
    "quantile_error": _error(lambda pits: np.eye(len(pits.levels)), needs.FORECAST),
    "coverage_error": _error(Pits.of_intervals, needs.INTERVALS),
    "interval_coverage": Metric(
        Interval,
        lambda view: view.mean(within(view.param)),
        lambda view, _: view.draws(within(view.param), (0, 1)),
        needs=(needs.INTERVALS,),
        **_SHARE,
    ),
    "interval_width": Metric(
        Interval,
        Interval.mean_width,
        lambda view, _: view.draws(width(view.param), _POSITIVE),
        _POSITIVE,
        needs=(needs.INTERVALS,),
        is_mean=True,
    ),
    "quantile_coverage": Metric(
        Level, Level.share, Level.draws, needs=(needs.FORECAST,), is_compared=False, **_SHARE
    ),
    "spread_coverage": _Given(
        BySpread, lambda view: view.coverage.value, None, needs=(needs.INTERVALS,), **_SHOWN
    ),
    CROSSED: Metric(
        RowScores,
        lambda view: view.total("crossed").round(),
        None,
        needs=(needs.QUANTILES,),
        **_SHOWN,
    ),
}
