"""The fitted temperature's interval, from each row's derivatives and with no further pass."""

import numpy as np
from torch import Tensor

from calsweep import limits
from calsweep.bootstrap import Floats, Sample
from calsweep.metrics.estimate import BEYOND_SEEN, Draws, Reading, phantom_weight


def read_temperature(
    beta: float, sample: Sample, slope: Tensor, curvature: Tensor, skew: float
) -> Reading:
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
    return Reading(1 / beta, Draws(temperatures(pull), low, high))


def _stretch(pull: Floats, skew: float) -> Floats:
    """T*/T where the slope, moved by `pull`, is zero again.

    The slope is taken to be a power of β with the observed second and third derivatives, which
    is exact both for small logits, where it is linear, and for large ones.
    """
    power = 1 + skew if abs(1 + skew) > 1e-6 else 1e-6
    with np.errstate(divide="ignore", over="ignore"):
        return np.asarray(np.maximum(1 - power * pull, 0) ** (-1 / power))
