"""A test of whether something happens as often at every level of confidence."""

import math

import numpy as np

from calsweep.core.arrays import Floats, Mask, Units
from calsweep.core.lazy import cpu, scipy

_MOST_GROUPS, _FEWEST_EXPECTED, _BUCKETS = 10, 10, 1 << 16


def independence_p(
    happens: Mask, confidence: Floats, units: Units, weights: Floats | None
) -> float:
    """Pearson's χ² over groups of equal size, scaled to the variance that units and weights give it
    (Rao and Scott 1981). NaN if it always or never happens, or if confidence hardly varies."""
    rarer = len(np.unique(units[happens])), len(np.unique(units[~happens]))
    groups = _groups(confidence, min(_MOST_GROUPS, max(2, min(rarer) // _FEWEST_EXPECTED)))
    if not min(rarer) or (count := int(groups.max()) + 1) < 2:
        return math.nan
    weights = np.ones(len(units)) if weights is None else weights / weights.mean()
    rate, sizes = np.average(happens, weights=weights), np.bincount(groups, weights)
    terms = weights * (happens - rate)
    cells = cpu.hash_into(units, 0, _BUCKETS) * count + groups
    sums = np.bincount(cells, terms, _BUCKETS * count).reshape(_BUCKETS, count)
    shares = sizes / sizes.sum()
    centred = (sums - sums.sum(axis=1, keepdims=True) * shares) / np.sqrt(sizes)
    covariance = centred.T @ centred
    # A group in which it never happened shows no variance, so that of independent rows is a floor.
    squares = np.bincount(groups, weights**2) * rate * (1 - rate)
    floor = (squares * (1 - 2 * shares) + squares.sum() * shares**2) / sizes
    np.fill_diagonal(covariance, np.maximum(covariance.diagonal(), floor))
    mean, half_variance = covariance.trace(), np.square(covariance).sum()
    statistic = np.square(centred.sum(axis=0)).sum()
    return float(scipy.special.chdtrc(mean**2 / half_variance, statistic * mean / half_variance))


def _groups(confidence: Floats, most: int) -> np.ndarray:
    """Ties stay together, and a group that they leave small joins its neighbour."""
    levels, counts = np.unique(confidence, return_counts=True)
    reached, fewest = counts.cumsum(), len(confidence) / most / 4
    crossing = reached.searchsorted(np.arange(1, most) * len(confidence) / most)
    cuts, taken = [], 0
    for last in np.unique(np.append(crossing, crossing[counts[crossing] > fewest] - 1).clip(min=0)):
        if min(reached[last] - taken, reached[-1] - reached[last]) >= fewest:
            cuts.append(levels[last])
            taken = reached[last]
    return np.searchsorted(cuts, confidence)
