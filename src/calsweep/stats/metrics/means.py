"""Metrics that are weighted means over rows."""

import math
from collections.abc import Callable
from typing import Any

from calsweep.core.arrays import Floats
from calsweep.stats.metrics.estimate import (
    BEYOND_SEEN,
    Better,
    Draws,
    Interval,
    Metric,
    draws_of_mean,
)
from calsweep.stats.tally.means import Means, Totals


def _mean_of(
    total: Callable[[Totals], Floats],
    better: Better,
    bounds: Interval,
    worst: Callable[[Means], Any] | None = None,
) -> Metric[Means]:
    """The phantom takes each bound in turn, or `worst` in place of the upper one."""

    def mean(totals: Totals) -> Floats:
        return total(totals) / totals.weight

    def draws(means: Means, _: float) -> Draws:
        ends = bounds[0], worst(means) if worst else bounds[1]
        return draws_of_mean(mean(means.replicates), means.replicates.weight, ends, means.sample)

    return Metric(Means, lambda means: mean(means.observed), draws, better, bounds)


ACCURACY = _mean_of(lambda totals: totals.correct, "higher", (0, 1))
CONFIDENCE = _mean_of(lambda totals: totals.confidence, None, (0, 1))
GAP = _mean_of(lambda totals: totals.confidence - totals.outcome, None, (-1, 1))
NLL = _mean_of(
    lambda totals: totals.nll, "lower", (0, math.inf), lambda means: BEYOND_SEEN * means.worst_nll
)
BRIER = _mean_of(lambda totals: totals.brier, "lower", (0, 2), lambda means: means.worst_brier)
