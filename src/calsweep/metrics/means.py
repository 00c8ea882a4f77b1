"""Metrics that are weighted means over rows."""

from collections.abc import Callable

from calsweep.bootstrap import Floats
from calsweep.metrics.estimate import (
    BEYOND_SEEN,
    Interval,
    Metric,
    lower_quantile,
    upper_quantile,
    with_phantom,
)
from calsweep.tally import Means, Totals


def _mean_of(
    total: Callable[[Totals], Floats], extremes: Callable[[Means], Interval]
) -> Metric[Means]:
    """`extremes` gives the least and the most that a row can score: one phantom for each end."""

    def value(totals: Totals) -> Floats:
        return total(totals) / totals.weight

    def interval(means: Means) -> Interval:
        replicates, weight, sample = value(means.replicates), means.replicates.weight, means.sample
        low, high = (with_phantom(replicates, weight, worst, sample) for worst in extremes(means))
        return lower_quantile(low, sample), upper_quantile(high, sample)

    return Metric(Means, value, interval)


ACCURACY = _mean_of(lambda totals: totals.correct, lambda _: (0, 1))
CONFIDENCE = _mean_of(lambda totals: totals.confidence, lambda _: (0, 1))
GAP = _mean_of(lambda totals: totals.confidence - totals.outcome, lambda _: (-1, 1))
NLL = _mean_of(lambda totals: totals.nll, lambda means: (0, BEYOND_SEEN * means.worst_nll))
BRIER = _mean_of(lambda totals: totals.brier, lambda means: (0, means.worst_brier))
