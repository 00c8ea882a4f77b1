"""A calibrator's ECE against that of `none`, with a sharper bound from each bin's likely sign.

For any signs t chosen without the outcomes, Σ t·δ is at most ECE = Σ|δ|, and has no upward bias. It
is close to ECE if the signs are right. They come from a Platt curve that is cross-fitted over the
buckets, and so needs only the sums that the job has.
"""

from collections.abc import Sequence

import numpy as np

from calsweep.calibrate.calibrators import Calibrators
from calsweep.core.arrays import Floats
from calsweep.core.lazy import scipy
from calsweep.data.keys.slices import Slice
from calsweep.stats.metrics import METRICS
from calsweep.stats.metrics.estimate import (
    MetricKey,
    MetricValues,
    quantile,
    weighted_sum,
    with_phantom,
)
from calsweep.stats.statistics.bins import Bins, BinTotals, equal_width_bins
from calsweep.stats.statistics.view import SliceView
from calsweep.stats.summary.rows import NONE, Calibrator

_FOLDS, _STEPS, _SUREST = 5, 8, 1e-4


class UncalibratedSide:
    """The side of compare.calibrator in each comparison, for one slice or several."""

    def __init__(
        self,
        part: SliceView,
        calibrators: Sequence[Calibrator],
        fits: Calibrators | None,
        curves: dict[int, Floats],
    ) -> None:
        self._part, self._fits = part, fits
        self._curves = curves  # each model's Platt curves, kept for all of its slices
        self._lows: dict[MetricKey, Floats] = {}
        is_wanted = part.bootstrap.resamples and "ece" in part.plan.metrics
        is_wanted = is_wanted and part.plan.compare.calibrator == NONE.name
        self._is_wanted = is_wanted and not all(one.is_identity for one in calibrators)

    def see(self, calibrator: Calibrator, bins: Bins) -> None:
        """Work out the sharper low draws of ECE from the bins of `none`."""
        if calibrator != NONE or not self._is_wanted:
            return
        confidence = bins.observed.mean(bins.observed.confidence)
        (residuals, weight), bootstrap = bins.residual_replicates, bins.sample.bootstrap
        if bootstrap.is_exact:  # its replicates are not by bucket, so the scaling's signs stand in
            signed = weighted_sum(residuals, self._lowered_by_scaling(confidence))
        else:
            by_bucket = _by_bucket(bins)
            signs = np.sign(confidence - _chance(self._curves_for(bins, by_bucket), confidence))
            of_bucket = np.take_along_axis(signs, _folds(bins)[..., None], axis=0)
            signed = bins.resample((of_bucket * by_bucket.residual).sum(axis=-1))
        signed = signed / weight
        key = MetricKey("ece", *bins.binning[:2])
        self._lows[key] = with_phantom(signed, weight, -1, bins.sample)

    def against(self, ours: MetricValues, plain: MetricValues) -> MetricValues:
        """Give its values, and for `none` the low draws of ECE that bound the difference best."""
        values = {
            key: value
            for key, value in plain.items()
            if key.metric in self._part.plan.metrics or key.metric in METRICS
        }
        share = 1 - self._part.bootstrap.tail
        for key, low in self._lows.items():
            if key not in values:
                continue
            draws, new = values[key].draws, ours[key].draws
            if draws and new:
                is_closer = quantile(new.high - low, share) < quantile(new.high - draws.low, share)
                closer = draws._replace(low=np.where(is_closer, low, draws.low))
                values[key] = values[key]._replace(draws=closer)
        return values

    def _lowered_by_scaling(self, confidence: Floats) -> Floats:
        """1 where the fitted temperature lowers a confidence, and −1 where it raises it."""
        kind, fits = self._part.plan.kind, self._fits
        flattened = 1 - fits.temperature.betas[self._part.models, :1] if fits else 0
        is_top = kind.has_classes and kind.target == "top"
        side = np.ones_like(confidence) if is_top else confidence - 0.5
        return np.asarray(np.sign(flattened * side))

    def _curves_for(self, bins: Bins, by_bucket: BinTotals) -> Floats:
        """Fit the curves, [folds, ..., 2]. A slice has its whole model's, from more rows."""
        part = self._part
        if part.slice.is_whole or not part.plan.widths(NONE):
            return _fit_platt(bins, by_bucket)
        for model in set(part.models.ravel().tolist()) - self._curves.keys():
            whole = next(equal_width_bins(part.summary.of(Slice(model, code=model)), NONE))
            self._curves[model] = _fit_platt(whole, _by_bucket(whole))
        curves = [self._curves[model] for model in part.models.ravel().tolist()]
        return np.stack(curves, axis=1).reshape(_FOLDS, *part.models.shape, 2)


def _by_bucket(bins: Bins) -> BinTotals:
    return bins.by_bucket(np.arange(len(bins.numbers)))


def _folds(bins: Bins) -> np.ndarray:
    """The fold of each bucket, [G, ...]."""
    shape = *bins.counts.shape[:-1], bins.buckets.shape[-1]
    return np.broadcast_to(bins.buckets, shape).T % _FOLDS


def _log_odds(confidence: Floats) -> Floats:
    return np.asarray(scipy.special.logit(confidence.clip(_SUREST, 1 - _SUREST)))


def _chance(curves: Floats, confidence: Floats) -> Floats:
    intercept, slope = curves[..., :1], curves[..., 1:]
    return np.asarray(scipy.special.expit(intercept + slope * _log_odds(confidence)))


def _fit_platt(bins: Bins, by_bucket: BinTotals) -> Floats:
    """The intercept and the slope [folds, ..., 2], each fitted to the bins without one fold."""
    is_other = (_folds(bins)[..., None] != np.arange(_FOLDS)).astype(float)
    sums = (np.einsum("g...f,g...b->f...b", is_other, one, optimize=True) for one in by_bucket)
    others = BinTotals(*sums)
    confidence, outcome = others.mean(others.confidence), others.mean(others.outcome)
    total = others.weight.sum(axis=-1, keepdims=True)
    shares = others.weight / np.maximum(total, np.finfo(float).tiny)
    features = np.stack([np.ones_like(confidence), _log_odds(confidence)], axis=-1)
    curves = np.zeros((*confidence.shape[:-1], 2))
    for _ in range(_STEPS):
        chance = _chance(curves, confidence)
        gradient = np.einsum("...b,...bi->...i", shares * (chance - outcome), features)
        spread = shares * chance * (1 - chance)
        curvature = np.einsum("...b,...bi,...bj->...ij", spread, features, features)
        curves -= np.linalg.solve(curvature + _SUREST**2 * np.eye(2), gradient[..., None])[..., 0]
    return curves
