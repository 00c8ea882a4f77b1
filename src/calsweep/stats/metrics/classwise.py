"""The mean over classes of one-against-rest ECE (Kull and others 2019)."""

import numpy as np

from calsweep.core.needs import EVERY_CLASS
from calsweep.stats.metrics.estimate import (
    COUNTED_OUTCOMES,
    Draws,
    Metric,
    excess_of_sum,
    signs,
    stretch,
    with_phantom,
)
from calsweep.stats.statistics.classes import ClassBins

_FEWEST_UNITS = 5  # with the rarer outcome in a cell, for its replicates to be trusted
_NORMALS = 512
# A cell of one row can be off by its standard deviation, and normal noise by 0.8 of it on average.
_LUMPINESS = 1.25


def _draws(bins: ClassBins, value: float) -> Draws:
    """As for ECE, over the bins of all classes. Sparse bins get normal noise as replicates."""
    sample = bins.sample
    unit, (weight, runs) = sample.unit_weight / sample.weight, bins.resampled()
    plain, excess, high = np.zeros((3, len(weight)))
    for residual, variance, starred in runs:
        errors = stretch(sample) * (starred - residual)
        seen = errors.var(axis=0)
        thin = np.flatnonzero(seen < _FEWEST_UNITS * unit**2)
        scale = _LUMPINESS * np.sqrt(np.maximum(seen, unit * variance)[thin])
        normals = sample.bootstrap.normals(min(len(residual), _NORMALS)).T
        errors[:, thin] = scale * normals[:, thin % _NORMALS]
        excess += excess_of_sum(residual, errors) / bins.classes
        plain += np.abs(starred).sum(axis=-1) / bins.classes
        high += starred @ signs(residual) / bins.classes
    return Draws(plain, value - excess, with_phantom(high, weight, 2 / bins.classes, sample))


CLASSWISE_ECE = Metric(
    ClassBins,
    lambda bins: np.abs(bins.residuals).sum() / bins.classes,
    _draws,
    needs=(*COUNTED_OUTCOMES, EVERY_CLASS),
    better="lower",
    of_calibration=True,
    fixes_signs=True,
)
