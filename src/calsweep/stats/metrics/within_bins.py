"""How much each bin's sums vary, and limits for its accuracy."""

from typing import Any, NamedTuple

import numpy as np
import numpy.typing as npt

from calsweep.core.arrays import Floats
from calsweep.core.lazy import scipy
from calsweep.stats.statistics.bins import Bins, BinTotals
from calsweep.stats.statistics.sample import FEWEST_UNITS

# The figures of a bin, as the table `bins` has them.
DIAGRAM = "n", "weight", "confidence", "accuracy", "ci_low", "ci_high"
_FEWEST_CLUSTERS = 20  # with the rarer outcome, for a cluster to count as more than a row
_SURELY_SPREAD = 64
_ROUNDING, _TINY = 1e-9, np.finfo(float).tiny


class Spread(NamedTuple):
    """How much each bin's sums vary [..., B], from the differences between buckets."""

    weight: Floats  # Q, which estimates the sum of its units' squared weights
    residual: Floats  # V, the variance of its sum of c − y, at a fixed weight
    outcome: Floats  # the same for its sum of y
    buckets: npt.NDArray[np.intp]  # how many hold any of its rows
    rarer: Floats  # the effective sample size of its rarer outcome

    @property
    def thin(self) -> npt.NDArray[np.bool_]:
        return self.rarer < FEWEST_UNITS


def may_be_thin(bins: Bins) -> npt.NDArray[np.intp]:
    """Find the bins that may be sparse. Enough plain rows of each outcome rule that out."""
    totals = bins.observed
    rarer = np.minimum(totals.outcome, totals.weight - totals.outcome)
    is_few = bins.is_filled & ((rarer < _SURELY_SPREAD) | (not bins.sample.is_plain))
    return np.flatnonzero(is_few.reshape(-1, len(bins.numbers)).any(axis=0))


def spread_of(bins: Bins, chosen: npt.NDArray[np.intp] | None = None) -> Spread:
    chosen = np.arange(len(bins.numbers)) if chosen is None else chosen
    cells = bins.by_bucket(chosen)
    totals = BinTotals(*(total[..., chosen] for total in bins.observed))

    def variance(part: Floats, total: Floats) -> Floats:
        return _sum_of_squares(part - cells.weight * totals.mean(total))

    right = (cells.outcome > 0).sum(axis=0)
    wrong = (cells.outcome < cells.weight * (1 - _ROUNDING)).sum(axis=0)
    rarer = np.minimum(right, wrong)
    squares = _sum_of_squares(cells.weight) - totals.weight**2 / bins.sample.bootstrap.buckets
    squares = np.maximum(squares, (_ROUNDING * totals.weight) ** 2)
    if not bins.sample.is_plain:  # cap the count by the effective sample size
        lesser = np.minimum(totals.outcome, totals.weight - totals.outcome)
        rarer = np.minimum(rarer, lesser * totals.weight / np.maximum(squares, _TINY))
    residual = variance(cells.residual, totals.residual)
    outcome = variance(cells.outcome, totals.outcome)
    return Spread(squares, residual, outcome, (cells.weight > 0).sum(axis=0), rarer)


def _sum_of_squares(by_bucket: Floats) -> Floats:
    return np.asarray(np.einsum("g...,g...->...", by_bucket, by_bucket))


@np.errstate(invalid="ignore")  # in empty bins
def effective_rows(bins: Bins, spread: Spread, variance: Floats) -> Floats:
    """Estimate the effective sample size of each bin's accuracy (Korn and Graubard 1998)."""
    weight, accuracy = bins.observed.weight, bins.observed.mean(bins.observed.outcome)
    tiny = (_ROUNDING * weight) ** 2
    by_variance = accuracy * (1 - accuracy) * weight**2 / np.maximum(variance, tiny)
    if bins.sample.is_plain:
        return np.where(spread.thin, bins.counts, np.minimum(by_variance, bins.counts))
    # The variance collapses when a bin's few heavy units happen to agree. So each unit counts as
    # no more than one row, unless there are clusters enough to show that they are worth more.
    units = weight**2 / spread.weight
    by_variance /= bins.sample.bootstrap.t_over_z(spread.buckets) ** 2
    rows = np.where(spread.thin, units, np.minimum(by_variance, units))
    if bins.sample.bootstrap.clustered:
        rows = np.where(spread.rarer < _FEWEST_CLUSTERS, rows, by_variance)
    return np.asarray(np.minimum(rows, bins.counts))


def clopper_pearson(accuracy: Floats, rows: Floats, chance: Any) -> tuple[Floats, Floats]:
    """Bound a proportion from each side, at the error rate `chance` (Clopper and Pearson 1934)."""
    right = np.clip(accuracy, 0, 1) * rows
    wrong = rows - right
    low = np.where(right > 0, scipy.special.betaincinv(right, wrong + 1, chance), 0)
    high = np.where(wrong > 0, scipy.special.betaincinv(right + 1, wrong, 1 - chance), 1)
    return low, high


def diagram_of(bins: Bins) -> Floats:
    """Give the `DIAGRAM` [6, ..., bins] of every bin, with NaN for what an empty one lacks."""
    totals = bins.observed
    means = [totals.mean(totals.confidence), totals.mean(totals.outcome)]
    means += _accuracy_limits(bins) if bins.sample.bootstrap.resamples else []
    figures = np.full((len(DIAGRAM), *bins.counts.shape[:-1], bins.binning.bins), np.nan)
    figures[:2] = 0
    figures[:2, ..., bins.numbers] = bins.counts, totals.weight
    figures[2 : 2 + len(means), ..., bins.numbers] = np.where(bins.is_filled, means, np.nan)
    return figures


def _accuracy_limits(bins: Bins) -> tuple[Floats, Floats]:
    rows = bins.counts
    if not bins.sample.is_plain:
        spread = spread_of(bins)
        rows = effective_rows(bins, spread, spread.outcome)
    accuracy = bins.observed.mean(bins.observed.outcome)
    return clopper_pearson(accuracy, rows, bins.sample.bootstrap.tail)
