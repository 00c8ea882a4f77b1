"""ECE, RMSCE and MCE, with intervals that cover near zero. docs/intervals.md has the reasons.

With N the total weight and S_b a bin's weighted sum of c − y, δ_b = S_b/N. Totals have the bins
on their last axis.
"""

import numpy as np

from calsweep.bootstrap import Floats
from calsweep.metrics.estimate import (
    Interval,
    Metric,
    few_units_stretch,
    tail,
    upper_quantile,
    with_phantom,
)
from calsweep.metrics.within_bins import clopper_pearson, effective_rows, spread_of
from calsweep.tally import Bins, BinTotals

_CLEAR_SIGN = 2.5  # standard errors from zero, beyond which a bin's sign is taken as known


def _deltas(totals: BinTotals) -> Floats:
    return np.asarray(totals.residual / totals.weight.sum(axis=-1, keepdims=True))


def _gaps(totals: BinTotals) -> Floats:
    """Each bin's mean of c − y. A bin can round to no weight beside far heavier ones."""
    return totals.residual / np.where(totals.weight > 0, totals.weight, np.inf)


def ece(totals: BinTotals) -> Floats:
    """Σ share_b·|gap_b| (Naeini, Cooper and Hauskrecht 2015)."""
    return np.asarray(np.abs(totals.residual).sum(axis=-1) / totals.weight.sum(axis=-1))


def rmsce(totals: BinTotals) -> Floats:
    """√(Σ share_b·gap_b²)."""
    return np.asarray(np.sqrt((_deltas(totals) * _gaps(totals)).sum(axis=-1)))


def mce(totals: BinTotals) -> Floats:
    """max |gap_b| over the bins that have rows."""
    return np.asarray(np.abs(_gaps(totals)).max(axis=-1))


def _unseen_noise(bins: Bins, only_thin: bool) -> Floats:
    """Noise [R, B] in S_b: what a calibrated model would have, beyond what the sample shows."""
    spread, confidence = spread_of(bins), bins.observed.confidence / bins.observed.weight
    variance = np.maximum(0, spread.weight * confidence * (1 - confidence) - spread.residual)
    scale = np.sqrt(variance * spread.thin if only_thin else variance)
    return np.asarray(bins.sample.bootstrap.normals(len(scale)) * scale)


def _stretch(bins: Bins) -> float:
    """For the lower ends, which have no phantom. Of m units, replicates show (m − 1)/(m + 1) of
    the variance. Few plain rows need no such help, as their bins are thin."""
    if bins.sample.is_plain:
        return 1
    units = max(2, bins.observed.weight.sum() / bins.sample.unit_weight)
    return float(few_units_stretch(units, bins.sample) * np.sqrt((units + 1) / (units - 1)))


def _ece_interval(bins: Bins) -> Interval:
    sample, delta, starred = bins.sample, _deltas(bins.observed), _deltas(bins.replicates)
    sign = np.where(delta < 0, -1.0, 1.0)
    weight = bins.replicates.weight.sum(axis=-1)
    high = upper_quantile(with_phantom((starred * sign).sum(axis=-1), weight, 1, sample), sample)

    # Noise adds to ECE in every bin whose sign is in doubt, so there it counts in absolute value.
    noise = _unseen_noise(bins, only_thin=True) / bins.observed.weight.sum()
    error = _stretch(bins) * (starred - delta) + noise
    clear = np.abs(delta) > _CLEAR_SIGN * error.std(axis=0)
    excess = np.where(clear, sign * error, np.abs(error)).sum(axis=-1)
    return max(0, float(ece(bins.observed)) - upper_quantile(excess, sample)), high


def _rmsce_interval(bins: Bins) -> Interval:
    sample, replicates = bins.sample, bins.replicates
    weight = replicates.weight.sum(axis=-1)
    high = upper_quantile(with_phantom(rmsce(replicates) ** 2, weight, 1, sample), sample)

    # The noise is set against the observed weights, as a replicate's can be all but zero.
    noise = _unseen_noise(bins, only_thin=False) / bins.observed.weight
    noisy = (replicates.weight * (_gaps(replicates) + noise) ** 2).sum(axis=-1) / weight
    square = float(rmsce(bins.observed)) ** 2
    excess = _stretch(bins) * upper_quantile(noisy - square, sample)
    return max(0, square - excess) ** 0.5, high**0.5


def _mce_interval(bins: Bins) -> Interval:
    totals, spread, chance = bins.observed, spread_of(bins), tail(bins.sample)
    confidence, accuracy = totals.confidence / totals.weight, totals.outcome / totals.weight
    rows = effective_rows(bins, spread, spread.residual)
    # The lower limit fails if any bin's does, the upper only if the worst bin's does.
    low, high = clopper_pearson(accuracy, rows, chance / len(rows))
    least = np.maximum(confidence - high, low - confidence).max()
    low, high = clopper_pearson(accuracy, rows, chance)
    return max(0, float(least)), float(np.maximum(confidence - low, high - confidence).max())


ECE = Metric(Bins, ece, _ece_interval)
RMSCE = Metric(Bins, rmsce, _rmsce_interval)
MCE = Metric(Bins, mce, _mce_interval)
