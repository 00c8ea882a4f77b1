"""Metrics that are weighted means over rows."""

import functools
import math
from collections.abc import Callable
from operator import attrgetter
from typing import Any, NamedTuple

import numpy as np

from calsweep.core.arrays import Floats
from calsweep.core.needs import OUTCOME, Fate
from calsweep.stats.metrics.estimate import (
    BEYOND_SEEN,
    Draws,
    Interval,
    Metric,
    MetricValue,
    draws_of_mean,
)
from calsweep.stats.plan import Plan
from calsweep.stats.statistics.sample import replicates_first
from calsweep.stats.statistics.statistic import JointStatistic
from calsweep.stats.statistics.view import SliceView
from calsweep.stats.summary.rows import Calibrator


class Totals(NamedTuple):
    """The weighted sums of a slice's rows."""

    weight: Floats
    confidence: Floats
    outcome: Floats
    correct: Floats
    nll: Floats
    brier: Floats


class Means(JointStatistic):
    """What the metrics without bins are computed from."""

    name = "means"

    def __init__(self, part: SliceView, calibrator: Calibrator) -> None:
        super().__init__(part, calibrator)
        self.worst_brier = part.plan.kind.worst_brier
        self._part, self._calibrator = part, calibrator
        self.observed = Totals(*self.tally.totals[..., 0])

    @classmethod
    def columns(cls, plan: Plan) -> tuple[str, ...]:
        return Totals._fields[1:]

    @functools.cached_property
    def replicates(self) -> Totals:
        return Totals(*replicates_first(self.tally.resample()[..., 0, :]))

    @property
    def worst_nll(self) -> Floats:
        """The larger of the worst row's NLL, and what the mean row would score if it were wrong."""
        mean = self.observed.nll / self.observed.weight
        if_wrong = -np.log(np.maximum(-np.expm1(-mean), np.finfo(float).eps))
        return np.asarray(np.maximum(self._part.worst_nll(self._calibrator), if_wrong))


def _mean_of(
    total: Callable[[Totals], Floats],
    bounds: Interval,
    worst: Callable[[Means], Any] | None = None,
    **traits: Any,
) -> Metric[Means]:
    """Make the metric that is a total over the weight.

    The phantom takes each bound in turn, or `worst` in place of the upper one.
    """

    def mean(totals: Totals) -> Floats:
        return total(totals) / totals.weight

    def draws(means: Means, _: float) -> Draws:
        ends = bounds[0], worst(means) if worst else bounds[1]
        return draws_of_mean(mean(means.replicates), means.replicates.weight, ends, means.sample)

    return Metric(Means, lambda means: mean(means.observed), draws, bounds, **traits)


ACCURACY = _mean_of(
    attrgetter("correct"),
    bounds=(0, 1),
    needs=(OUTCOME,),
    better="higher",
    is_mean=True,
    counts=(Fate.UNANSWERED,),
)
MEAN_CONFIDENCE = _mean_of(attrgetter("confidence"), bounds=(0, 1), is_mean=True)
GAP = _mean_of(
    lambda totals: totals.confidence - totals.outcome,
    bounds=(-1, 1),
    better="zero",
    is_signed=True,
    of_calibration=True,
)

# The proper scores: the negative log-likelihood, and the Brier score (Brier 1950).
_loss = functools.partial(_mean_of, better="lower", is_mean=True)
NLL = _loss(
    attrgetter("nll"), bounds=(0, math.inf), worst=lambda means: BEYOND_SEEN * means.worst_nll
)
BRIER = _loss(attrgetter("brier"), bounds=(0, 2), worst=attrgetter("worst_brier"))


def _observed_over_expected(means: Means) -> Floats:
    totals = means.observed
    return np.asarray(totals.outcome / np.where(totals.confidence > 0, totals.confidence, np.nan))


def _ratio_draws(means: Means, _: Floats) -> Draws:
    """Divide the draws of the mean outcome by those of the mean confidence.

    For rare events among plain rows, these are the exact limits of a Poisson count.
    """
    weight, confidence, outcome = means.replicates[:3]
    ratio, expected = outcome / confidence, means.observed.confidence / means.observed.weight
    rate = draws_of_mean(ratio * expected, weight, (0, 1), means.sample)
    return Draws(ratio, rate.low / expected, rate.high / expected)


class _Ratio(Metric[Means]):
    def compute(self, view: Means) -> MetricValue:
        expected = view.observed.confidence / view.observed.weight
        return super().compute(view)._replace(expected=expected)


OBSERVED_EXPECTED = _Ratio(
    Means, _observed_over_expected, _ratio_draws, (0, math.inf), of_calibration=True
)
