"""A calibrator's ECE against that of `none`, with a sharper bound from how it moved each bin.

For any signs t chosen without the outcomes, Σ t·δ is at most ECE = Σ|δ|, and has no upward bias. It
is close to ECE if the calibrator moved the bins the right way.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from calsweep.fit.calibrators import Calibrators
from calsweep.fit.curves import CURVES, Stated
from calsweep.fit.maps import on_device
from calsweep.keys import Floats
from calsweep.lazy import torch
from calsweep.metrics import METRICS
from calsweep.metrics.estimate import MetricKey, MetricValues, quantile, weighted_sum, with_phantom
from calsweep.summary.rows import NONE, Calibrator
from calsweep.tally.bins import Bins
from calsweep.tally.view import SliceView

# Cross-fitted, these follow each bin's own outcomes. Temperature's signs then stand in for theirs.
_FLEXIBLE = "beta", "isotonic", "histogram"


class UncalibratedSide:
    """The side of `none` in each comparison, for one slice or several."""

    def __init__(
        self, part: SliceView, calibrators: Sequence[Calibrator], fits: Calibrators | None
    ) -> None:
        self._part, self._fits = part, fits
        is_wanted = part.bootstrap.resamples and "ece" in part.plan.config.metrics
        self._calibrators = [one for one in calibrators if is_wanted and not one.is_identity]
        self._lows: dict[Calibrator, dict[MetricKey, Floats]] = {one: {} for one in calibrators}

    def see(self, calibrator: Calibrator, bins: Bins) -> None:
        if calibrator != NONE or not self._calibrators:
            return
        (sums, weight), key = bins.residual_replicates, MetricKey("ece", *bins.binning[:2])
        confidence = bins.observed.mean(bins.observed.confidence)
        for other in self._calibrators:
            signed = weighted_sum(sums, np.sign(self._lowered(other, confidence))) / weight
            self._lows[other][key] = with_phantom(signed, weight, -1, bins.sample)

    def against(
        self, calibrator: Calibrator, ours: MetricValues, plain: MetricValues
    ) -> MetricValues:
        """The values of `none`. ECE has whichever low draws bound the difference more closely."""
        values = {key: value for key, value in plain.items() if key.metric in METRICS}
        share = 1 - self._part.bootstrap.tail
        for key, low in self._lows[calibrator].items():
            if key in values and (draws := values[key].draws) and (new := ours[key].draws):
                is_closer = quantile(new.high - low, share) < quantile(new.high - draws.low, share)
                closer = draws._replace(low=np.where(is_closer, low, draws.low))
                values[key] = values[key]._replace(draws=closer)
        return values

    def _lowered(self, calibrator: Calibrator, confidence: Floats) -> Floats:
        """Above 0 where it lowers a confidence [..., bins]."""
        plan, name, models = self._part.plan, calibrator.name, self._part.models
        if name in CURVES and not (plan.fold_names and name in _FLEXIBLE):
            by_slice = zip(
                models.ravel().tolist(), confidence.reshape(models.size, -1), strict=True
            )
            moved = [self._curve(name, model, stated) for model, stated in by_slice]
            return confidence - np.reshape(moved, confidence.shape)
        if self._fits and calibrator.is_fitted:
            flattened = 1 - self._fits.temperature.betas[models, :1]
        else:
            flattened = np.array([(calibrator.fixed_t or 1) - 1])
        is_top = plan.kind.has_classes and plan.kind.target == "top"
        return np.asarray(flattened * (np.ones_like(confidence) if is_top else confidence - 0.5))

    def _curve(self, name: str, model: int, confidence: Floats) -> Floats:
        assert self._fits
        fit = on_device(self._fits.by_name[name][model, 0].parameters, torch.device("cpu"))
        stated = Stated.from_confidence(torch.from_numpy(confidence.clip(0, 1)))
        return CURVES[name].apply(fit, stated).confidence.numpy()
