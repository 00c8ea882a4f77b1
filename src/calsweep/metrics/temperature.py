"""The fitted temperature's interval, from each row's derivatives and with no further pass."""

import numpy as np
import torch
from torch import Tensor

from calsweep import limits
from calsweep.config.schema import Config
from calsweep.fit.calibrators import Calibrators
from calsweep.grouping.bootstrap import Bootstrap, Floats, Sample
from calsweep.grouping.slices import each_slice
from calsweep.metrics.estimate import BEYOND_SEEN, Draws, MetricValue, phantom_weight


def read_temperatures(fits: Calibrators | None, config: Config) -> dict[int, MetricValue]:
    """For each model. It uses up the rows' derivatives, whose memory the scores then get."""
    if fits is None:
        return {}
    found, derivatives = fits.temperature, fits.temperature.derivatives.copy()
    found.derivatives.clear()
    if "temperature" not in config.calibrators:
        return {}
    betas, device = found.betas[:, 0], derivatives[0].device
    readings = {
        model: MetricValue(1 / betas[model]) for model in np.flatnonzero(found.fitted).tolist()
    }
    keys, bootstrap = found.keys.where(found.used), Bootstrap.of(config, device)
    if not found.used.all():
        derivatives = [each[torch.from_numpy(found.used).to(device)] for each in derivatives]
    for each in each_slice(keys, len(betas), []):
        if bootstrap.resamples and found.determined[model := each.model]:
            (slope, curvature), sample = each.take(derivatives), each.sample(keys, bootstrap)
            readings[model] = _with_draws(betas[model], sample, slope, curvature, found.skew[model])
    return {model: own._replace(rows=int(found.rows[model, 0])) for model, own in readings.items()}


def _with_draws(
    beta: float, sample: Sample, slope: Tensor, curvature: Tensor, skew: float
) -> MetricValue:
    """Each replicate's T is one step from the fit towards the root of its own slope.

    The phantom is one more unit that pulls harder than any row does, one way or the other.
    """
    sums = sample.sum([slope, curvature])
    weight, total_slope, total_curvature = sums.by_bucket[:, 0].sum(axis=-1)
    weights, slopes, _ = sums.resample()[:, 0]
    # The derivatives were taken a hair's breadth from the minimum, so their mean is taken out.
    pull = (slopes - weights * total_slope / weight) / total_curvature
    phantom = BEYOND_SEEN * phantom_weight(sample) / total_curvature

    def temperatures(pulls: Floats) -> Floats:
        return np.clip(
            _stretch(pulls, skew) / beta, limits.LOWEST_TEMPERATURE, limits.HIGHEST_TEMPERATURE
        )

    low, high = (temperatures(pull + phantom * float(end)) for end in (slope.min(), slope.max()))
    return MetricValue(1 / beta, Draws(temperatures(pull), low, high))


def _stretch(pull: Floats, skew: float) -> Floats:
    """T*/T where the slope, moved by `pull`, is zero again.

    The slope is taken to be a power of β with the observed second and third derivatives, which
    is exact both for small logits, where it is linear, and for large ones.
    """
    power = 1 + skew if abs(1 + skew) > 1e-6 else 1e-6
    with np.errstate(divide="ignore", over="ignore"):
        return np.asarray(np.maximum(1 - power * pull, 0) ** (-1 / power))
