"""How much each bin's sums vary, and limits for its accuracy."""

from typing import NamedTuple

import numpy as np
import numpy.typing as npt
from scipy import special

from calsweep.bootstrap import Floats
from calsweep.metrics.estimate import tail
from calsweep.tally import Bins

_FEWEST_BUCKETS = 5  # with the rarer outcome, for a bin's observed variance to be believed
_ROUNDING = 1e-9


class Spread(NamedTuple):
    """For each bin, from the differences between buckets."""

    weight: Floats  # Q, which estimates the sum of its units' squared weights
    residual: Floats  # V, the variance of its sum of c − y, at a fixed weight
    outcome: Floats  # the same for its sum of y
    buckets: npt.NDArray[np.intp]  # how many hold any of its rows
    thin: npt.NDArray[np.bool_]


def spread_of(bins: Bins) -> Spread:
    cells, totals = bins.by_bucket, bins.observed

    def variance(part: Floats, total: Floats) -> Floats:
        return _sum_of_squares(part - cells.weight * (total / totals.weight))

    right = (cells.outcome > 0).sum(axis=0)
    wrong = (cells.outcome < cells.weight * (1 - _ROUNDING)).sum(axis=0)
    return Spread(
        weight=_sum_of_squares(cells.weight) - totals.weight**2 / bins.sample.bootstrap.buckets,
        residual=variance(cells.residual, totals.residual),
        outcome=variance(cells.outcome, totals.outcome),
        buckets=(cells.weight > 0).sum(axis=0),
        thin=np.minimum(right, wrong) < _FEWEST_BUCKETS,
    )


def _sum_of_squares(by_bucket: Floats) -> Floats:
    return np.asarray(np.einsum("gb,gb->b", by_bucket, by_bucket))


def effective_rows(bins: Bins, spread: Spread, variance: Floats) -> Floats:
    """How many plain rows would make a bin's accuracy vary as much (Korn and Graubard 1998)."""
    weight, accuracy = bins.observed.weight, bins.observed.outcome / bins.observed.weight
    tiny = np.finfo(float).tiny + (_ROUNDING * weight) ** 2
    by_variance = accuracy * (1 - accuracy) * weight**2 / np.maximum(variance, tiny)
    if bins.sample.is_plain:
        return np.where(spread.thin, bins.counts, np.minimum(by_variance, bins.counts))
    # A variance from few buckets is itself uncertain; in a thin bin, units count as single rows.
    chance = tail(bins.sample)
    doubt = (
        special.ndtri(chance) / special.stdtrit(np.maximum(spread.buckets - 1, 1), chance)
    ) ** 2
    by_weight = weight**2 / np.maximum(spread.weight, tiny)
    return np.minimum(np.where(spread.thin, by_weight, by_variance * doubt), bins.counts)


def clopper_pearson(accuracy: Floats, rows: Floats, chance: float) -> tuple[Floats, Floats]:
    """Limits that each miss with at most this chance."""
    right = np.clip(accuracy, 0, 1) * rows
    wrong = rows - right
    low = np.where(right > 0, special.betaincinv(right, wrong + 1, chance), 0)
    high = np.where(wrong > 0, special.betaincinv(right + 1, wrong, 1 - chance), 1)
    return low, high


def accuracy_limits(bins: Bins) -> tuple[Floats, Floats]:
    rows = bins.counts
    if not bins.sample.is_plain:
        spread = spread_of(bins)
        rows = effective_rows(bins, spread, spread.outcome)
    return clopper_pearson(bins.observed.outcome / bins.observed.weight, rows, tail(bins.sample))
