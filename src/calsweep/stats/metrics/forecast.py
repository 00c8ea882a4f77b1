"""The metrics of a forecast of a number. docs/forecasts.md defines them.

F(τ) is the share of the rows whose PIT is at most τ. For a calibrated forecast, it is τ.
"""

from __future__ import annotations

import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple, Self

import numpy as np

from calsweep.core import needs
from calsweep.core.arrays import Floats, Mask
from calsweep.core.needs import Offer
from calsweep.data.kinds.forecasts import (
    LEAST_LEVEL,
    Forecast,
    below,
    pairs_in,
    tied,
    width,
    within,
)
from calsweep.stats.metrics import by_cell
from calsweep.stats.metrics.binned import draws_of_ece
from calsweep.stats.metrics.estimate import (
    BEYOND_SEEN,
    Draws,
    Metric,
    MetricValue,
    draws_of_mean,
    signs,
    with_phantom,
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
_FEWEST_TO_KEEP_SIGNS = 150  # effective units
_POSITIVE, _ROUNDING = (0, math.inf), 1e-9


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

    def _least_level(self) -> Floats:
        return self.mean(LEAST_LEVEL) if LEAST_LEVEL in self.terms else np.zeros(())

    def coverage(self) -> Floats:
        is_known = _tells_coverage(self._least_level(), self.param)
        return np.where(is_known, self.mean(within(self.param)), np.nan)

    def mean_width(self) -> Floats:
        """Give the mean width. It is undefined where too few samples reach the interval's ends."""
        is_known = self._least_level() < (1 - self.param) / 2 + _ROUNDING
        return np.where(is_known, self.mean(width(self.param)), np.nan)


def _tells_coverage(least_level: Floats, level: float) -> Mask:
    """Whether there are so many samples that an outcome beyond them all is at most half inside."""
    return least_level < 1 - level + _ROUNDING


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


class Shares(NamedTuple):
    """Shares of outcomes that should be `ideal` [B], as matrices [B, terms] on a `Pits`' terms.

    Where outcomes equal a quantile, a share may be anything from the `least` to the `most`.
    """

    ideal: Floats
    least: Floats
    most: Floats

    def nearest(self, terms: Floats) -> Floats:
        """From terms [..., terms], give each share [..., B] that is nearest to its ideal."""
        return np.asarray(np.clip(self.ideal, terms @ self.least.T, terms @ self.most.T))


class Pits(Statistic):
    """F at each of the forecast's levels. Of quantiles, the shares that are tied follow."""

    name = "pit"
    param: float

    def __init__(self, part: SliceView, calibrator: Calibrator) -> None:
        self.sample, self._kind = part.sample, _kind(part.plan)
        self.levels, self._terms = np.array(self._kind.levels), _terms_of(self._kind)
        cells = len(self.levels) + 1 if self._kind.has_one_pit else 1
        self.tally = part.tally(self.name, calibrator, cells)

    @classmethod
    def columns(cls, plan: Plan) -> tuple[str, ...]:
        return ("pit",) if _kind(plan).has_one_pit else _terms_of(_kind(plan))

    @classmethod
    def cells_in(cls, plan: Plan, calibrator: Calibrator) -> Cells:
        return Cells(np.array(_kind(plan).levels)) if _kind(plan).has_one_pit else Cells()

    def _means(self, sums: Floats) -> tuple[Floats, Floats]:
        """From sums [1 + columns, cells, ...], give the terms [..., terms] and the weight [...]."""
        if self._kind.has_one_pit:
            reached = sums[0].cumsum(axis=0)
            return (reached[:-1] / reached[-1]).T, reached[-1]
        return (sums[1:, 0] / sums[0, 0]).T, sums[0, 0]

    @functools.cached_property
    def observed(self) -> Floats:
        return self._means(self.tally.totals)[0]

    @functools.cached_property
    def replicates(self) -> tuple[Floats, Floats]:
        return self._means(self.tally.resample(slice(1 if self._kind.has_one_pit else None)))

    def _pick(self, names: Iterable[str]) -> Floats:
        """Give the matrix that picks these terms. One that the forecast lacks is 0."""
        return np.asarray(np.array(list(names))[:, None] == np.array(self._terms), float)

    def below_quantiles(self) -> Shares:
        most = self._pick(map(below, self._kind.levels))
        return Shares(self.levels, most - self._pick(map(tied, self._kind.levels)), most)

    def within_intervals(self) -> Shares:
        lows, highs = zip(*pairs_in(self._kind.levels).items(), strict=True)
        between = self._pick(map(below, highs)) - self._pick(map(below, lows))
        least = between - self._pick(map(tied, highs)) + self._pick(map(tied, lows, highs))
        return Shares(np.subtract(highs, lows), least, between + self._pick(map(tied, lows)))


def _terms_of(kind: Forecast) -> tuple[str, ...]:
    ties = [*map(tied, kind.levels), *itertools.starmap(tied, pairs_in(kind.levels).items())]
    return *map(below, kind.levels), *(ties if needs.QUANTILES in kind.offers else ())


def _error(shares_in: Callable[[Pits], Shares], offer: Offer) -> Metric[Pits]:
    """Make the mean of |share − its ideal|."""

    def draws(pits: Pits, _: float) -> Draws:
        shares, (terms, weight), sample = shares_in(pits), pits.replicates, pits.sample
        ideal, count, levels = shares.ideal, len(shares.ideal), len(pits.levels)
        observed, replicates = shares.nearest(pits.observed), shares.nearest(terms)
        # As for ECE, a share with few rows on one side gets the noise of a calibrated forecast.
        units = sample.effective_units
        is_thin = np.minimum(observed, 1 - observed) * units < FEWEST_UNITS
        lacking = (ideal * (1 - ideal) / units - replicates.var(axis=0)).clip(min=0)
        noise = sample.bootstrap.normals(count).T * np.sqrt(lacking * is_thin)
        # The phantom's PIT lies where it adds the most.
        of_one_row = shares.most[:, :levels] @ np.tri(levels, levels + 1) - ideal[:, None]
        worst = max(float((signs(observed - ideal) @ of_one_row).max()) / count, 0)
        delta, replicates = (observed - ideal) / count, (replicates - ideal) / count
        # Where ties explain all of a share's distance, its error has no sign to keep.
        is_explained = (delta == 0) & ((shares.most - shares.least) @ pits.observed > 0)
        replicates = np.where(is_explained, np.abs(replicates), replicates)
        found = draws_of_ece(delta, replicates, weight, noise / count, sample, worst)
        if units >= _FEWEST_TO_KEEP_SIGNS:
            return found
        # The shares' errors move together, so wrong signs would make them seem to cancel.
        return found._replace(high=with_phantom(found.plain, weight, worst, sample))

    def value(pits: Pits) -> Floats:
        shares = shares_in(pits)
        return np.asarray(np.abs(shares.nearest(pits.observed) - shares.ideal).mean())

    traits: dict[str, Any] = {"of_calibration": True, "fixes_signs": True}
    return Metric(Pits, value, draws, needs=(offer,), better="lower", **traits)


class Level(Pits):
    """The same sums, with a view for each level."""

    def __init__(self, part: SliceView, calibrator: Calibrator) -> None:
        super().__init__(part, calibrator)
        self._shares = self.below_quantiles()

    @classmethod
    def views(cls, part: SliceView, calibrator: Calibrator) -> Iterator[Self]:
        pits = cls(part, calibrator)
        if part.bootstrap.resamples:
            _ = pits.replicates  # once for all views
        return pits.at_each(pits.levels.tolist())

    def _share_in(self, terms: Floats) -> Floats:
        at = self.levels == self.param
        return Shares(*(side[at] for side in self._shares)).nearest(terms)[..., 0]

    def share(self) -> Floats:
        return self._share_in(self.observed)

    def draws(self, _: float) -> Draws:
        terms, weight = self.replicates
        return draws_of_mean(self._share_in(terms), weight, (0, 1), self.sample)


class BySpread(Statistic):
    """The main interval's coverage, with a view for each range of its width."""

    name = "by spread"
    coverage: MetricValue

    @classmethod
    def columns(cls, plan: Plan) -> tuple[str, ...]:
        kind = _kind(plan)
        of_samples = [LEAST_LEVEL] if LEAST_LEVEL in kind.scores else []
        return width(kind.main_interval), within(kind.main_interval), *of_samples

    @classmethod
    def cells_in(cls, plan: Plan, calibrator: Calibrator) -> Cells:
        return Cells(_SPREAD_CUTS)

    def __init__(self, part: SliceView, param: float, coverage: MetricValue) -> None:
        self.sample, self.param, self.coverage = part.sample, param, coverage

    @classmethod
    def views(cls, part: SliceView, calibrator: Calibrator) -> Iterator[Self]:
        """Merge the cells into ranges of about equal weight. `param` is a range's mean width."""
        totals = part.tally(cls.name, calibrator, len(_SPREAD_CUTS) + 1).totals
        weights = totals[0]
        if not _tells_coverage(totals[3:].sum() / weights.sum(), _kind(part.plan).main_interval):
            return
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
    "quantile_error": _error(Pits.below_quantiles, needs.FORECAST),
    "coverage_error": _error(Pits.within_intervals, needs.INTERVALS),
    "interval_coverage": Metric(
        Interval,
        Interval.coverage,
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
