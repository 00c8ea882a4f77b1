"""ECE, RMSCE and MCE, with intervals that cover near zero. docs/methods.md has the formulas.

With N the total weight and S_b a bin's weighted sum of c − y, δ_b = S_b/N. Totals have the bins on
their last axis, and an empty bin adds nothing to any figure.
"""

import functools
import math

import numpy as np

from calsweep.core.arrays import Floats
from calsweep.stats.metrics.estimate import (
    COUNTED_OUTCOMES,
    Draws,
    Metric,
    excess_of_sum,
    signs,
    stretch,
    weighted_sum,
    with_phantom,
)
from calsweep.stats.metrics.within_bins import (
    clopper_pearson,
    effective_rows,
    may_be_thin,
    spread_of,
)
from calsweep.stats.statistics.bins import Bins, BinTotals
from calsweep.stats.statistics.sample import Sample


def deltas(totals: BinTotals) -> Floats:
    return np.asarray(totals.residual / totals.weight.sum(axis=-1, keepdims=True))


def _gaps(totals: BinTotals) -> Floats:
    return totals.mean(totals.residual)


def ece(totals: BinTotals) -> Floats:
    """Expected calibration error: Σ share_b·|gap_b| (Naeini, Cooper and Hauskrecht 2015)."""
    return np.asarray(np.abs(totals.residual).sum(axis=-1) / totals.weight.sum(axis=-1))


def rmsce(totals: BinTotals) -> Floats:
    """Root mean square calibration error: √(Σ share_b·gap_b²)."""
    return np.asarray(np.sqrt((deltas(totals) * _gaps(totals)).sum(axis=-1)))


def mce(totals: BinTotals) -> Floats:
    """Maximum calibration error: max |gap_b| (Naeini, Cooper and Hauskrecht 2015)."""
    return np.asarray(np.abs(_gaps(totals)).max(axis=-1))


def _noise_floor(bins: Bins, per: Floats, only_thin: bool) -> Floats:
    """Draw normal noise [R, ..., B] that tops each S_b/per up to a calibrated model's variance."""
    scale = np.zeros(bins.counts.shape)
    chosen = may_be_thin(bins) if only_thin else np.arange(len(bins.numbers))
    if len(chosen):
        spread = spread_of(bins, chosen)
        confidence = bins.observed.mean(bins.observed.confidence)[..., chosen]
        variance = np.maximum(0, spread.weight * confidence * (1 - confidence) - spread.residual)
        scale[..., chosen] = np.sqrt(variance * spread.thin if only_thin else variance)
    # A slice's k-th filled bin gets the k-th draws, whichever slices are measured beside it.
    noise = bins.sample.bootstrap.normals(len(bins.numbers))[bins.is_filled.cumsum(axis=-1) - 1]
    noise *= (scale / per)[..., None]
    return np.asarray(np.moveaxis(noise, -1, 0))


def _ece_draws(bins: Bins, _: Floats) -> Draws:
    replicates, weight = bins.residual_replicates
    replicates /= weight[..., None]
    noise = _noise_floor(bins, bins.sample.weight[..., None], only_thin=True)
    return draws_of_ece(deltas(bins.observed), replicates, weight, noise, bins.sample)


def draws_of_ece(
    delta: Floats,
    replicates: Floats,
    weight: Floats,
    noise: Floats,
    sample: Sample,
    worst: float = 1,
) -> Draws:
    """Make the draws [R, ...] of ECE's interval (docs/methods.md, "The interval of each metric").

    Noise pushes every |δ_b| up, so plain percentiles would miss an ECE near 0. The upper draws are
    Σ sign(δ_b)·δ′_b, with the signs as observed and a phantom whose error is `worst`. The lower
    ones are ECE minus what the errors δ′_b − δ_b may have added to it, with `noise` in sparse bins.
    It writes over the `replicates` [R, ..., B].
    """
    high = with_phantom(weighted_sum(replicates, signs(delta)), weight, worst, sample)
    plain = np.abs(replicates).sum(axis=-1)
    errors = np.subtract(replicates, delta, out=replicates)
    if not sample.is_plain:
        errors *= stretch(sample)
    errors += noise
    low = np.abs(delta).sum(axis=-1) - excess_of_sum(delta, errors)
    if not sample.is_plain:  # the stretch allows for a usual unit, and this for a heavy one
        beyond = np.maximum(0, sample.guard.weight - sample.unit_weight)
        phantom = np.multiply.outer(beyond, sample.bootstrap.phantom).T
        low = (low * sample.weight - phantom) / (sample.weight + phantom)
    return Draws(plain, low, high)


def _rmsce_draws(bins: Bins, _: Floats) -> Draws:
    """Make the draws of RMSCE's interval (docs/methods.md, "The interval of each metric")."""
    sample, observed, replicates = bins.sample, bins.observed, bins.replicates
    plain, weight = rmsce(replicates), replicates.weight.sum(axis=-1)
    # RMSCE is the norm of these terms. The noise is divided by the observed weights, as a
    # replicate's can be nearly zero.
    noise = _noise_floor(bins, np.where(bins.is_filled, observed.weight, 1), only_thin=False)
    terms = np.sqrt(observed.weight / sample.weight[..., None]) * _gaps(observed)
    roots = np.sqrt(replicates.weight.clip(min=0) / weight[..., None])
    resampled = roots * (_gaps(replicates) + noise)
    square = np.square(terms).sum(axis=-1)
    excess = stretch(sample)[..., 0] * (np.square(2 * terms - resampled).sum(axis=-1) - square)
    high = with_phantom(plain**2, weight, 1, sample)
    return Draws(plain, np.sqrt(np.maximum(0, square - excess)), np.sqrt(high))


def debiased_rmsce(totals: BinTotals, rows: Floats) -> Floats:
    """RMSCE without what noise adds to each bin's square (Kumar, Liang and Ma 2019)."""
    accuracy = totals.mean(totals.outcome)
    has_pair = rows > 1 + 1e-9
    squares = _gaps(totals) ** 2 - accuracy * (1 - accuracy) / np.where(has_pair, rows - 1, 1)
    mean = (totals.weight * squares * has_pair).sum(axis=-1) / totals.weight.sum(axis=-1)
    return np.where(has_pair.any(axis=-1), np.sqrt(np.maximum(0, mean)), np.nan)


def _debiased_by_unit(bins: Bins) -> Floats:
    """Debias RMSCE by products of different buckets' residuals, as a unit's rows share noise."""
    cells, totals = bins.by_bucket(np.arange(len(bins.numbers))), bins.observed
    pairs = totals.weight**2 - np.square(cells.weight).sum(axis=0)
    has_pair = pairs > 1e-9 * totals.weight**2
    products = totals.residual**2 - np.square(cells.residual).sum(axis=0)
    squares = products / np.where(has_pair, pairs, np.inf)
    mean = (totals.weight * squares).sum(axis=-1) / totals.weight.sum(axis=-1)
    return np.where(has_pair.any(axis=-1), np.sqrt(np.maximum(0, mean)), np.nan)


def _debiased(bins: Bins) -> Floats:
    by_row = debiased_rmsce(bins.observed, bins.effective_counts)
    has_groups = bins.sample.units < bins.sample.rows
    is_grouped = bins.sample.bootstrap.clustered and np.any(has_groups)
    return np.where(has_groups, _debiased_by_unit(bins), by_row) if is_grouped else by_row


def _debiased_draws(bins: Bins, value: Floats) -> Draws:
    """Make its draws with RMSCE's interval, as it estimates the same thing."""
    plain = debiased_rmsce(bins.replicates, bins.effective_counts)
    return _rmsce_draws(bins, value)._replace(plain=plain)


def _mce_draws(bins: Bins, _: Floats) -> Draws:
    """Bound MCE by each bin's Clopper–Pearson limits, of which nothing cancels in a difference."""
    totals, spread, chance = bins.observed, spread_of(bins), bins.sample.bootstrap.tail
    confidence, accuracy = totals.mean(totals.confidence), totals.mean(totals.outcome)
    rows, filled = effective_rows(bins, spread, spread.residual), bins.is_filled
    # Bonferroni's correction for the lower limit. The upper need hold only for the worst bin.
    low, high = clopper_pearson(accuracy, rows, chance / filled.sum(axis=-1, keepdims=True))
    least = np.maximum(confidence - high, low - confidence).max(axis=-1, where=filled, initial=0)
    low, high = clopper_pearson(accuracy, rows, chance)
    most = np.maximum(confidence - low, high - confidence).max(axis=-1, where=filled, initial=0)
    plain = mce(bins.replicates)
    return Draws(plain, np.full_like(plain, least), np.full_like(plain, most))


# A metric of bins that is 0 for a calibrated model.
_error = functools.partial(Metric, Bins, better="lower", of_calibration=True)

ECE = _error(lambda bins: ece(bins.observed), _ece_draws, is_ece=True, fixes_signs=True)
RMSCE = _error(lambda bins: rmsce(bins.observed), _rmsce_draws, exposure=lambda _: math.sqrt)
# One missing row could fill a bin of its own.
MCE = _error(lambda bins: mce(bins.observed), _mce_draws, exposure=lambda _: math.ceil)
DEBIASED_RMSCE = _error(
    _debiased, _debiased_draws, exposure=lambda _: math.sqrt, needs=COUNTED_OUTCOMES
)
