"""Metrics that are weighted means over rows."""

import math
from collections.abc import Callable
from operator import attrgetter
from typing import Any

from calsweep.core.arrays import Floats
from calsweep.core.needs import OUTCOME, Fate
from calsweep.stats.metrics.estimate import BEYOND_SEEN, Draws, Interval, Metric, draws_of_mean
from calsweep.stats.statistics.means import Means, Totals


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
NLL = _mean_of(
    attrgetter("nll"),
    bounds=(0, math.inf),
    worst=lambda means: BEYOND_SEEN * means.worst_nll,
    better="lower",
    is_mean=True,
)
BRIER = _mean_of(
    attrgetter("brier"),
    bounds=(0, 2),
    worst=attrgetter("worst_brier"),
    better="lower",
    is_mean=True,
)
