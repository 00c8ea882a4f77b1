"""Calibration errors that leave no choice of bins to the user."""

import functools

import numpy as np

from calsweep.core import limits
from calsweep.core.arrays import Floats
from calsweep.core.lazy import scipy
from calsweep.stats import binning
from calsweep.stats.metrics.binned import deltas, ece
from calsweep.stats.metrics.estimate import (
    Draws,
    Metric,
    excess_of_largest,
    excess_of_sum,
    signs,
    stretch,
    with_phantom,
)
from calsweep.stats.statistics.bins import BinTotals
from calsweep.stats.statistics.levels import Levels

_GRID = 8192  # steps from 0 to 1, which keep smooth ECE within 1e-4
_LEAST_BANDWIDTH = 1e-5
_ROUNDING = 1e-10


def _phantom_ends(levels: Levels, plain: Floats, low: Floats, high: Floats) -> Draws:
    weight, sample = levels.replicates.weight.sum(axis=-1), levels.sample
    low, high = with_phantom(low, weight, -1, sample), with_phantom(high, weight, 1, sample)
    return Draws(plain, low, high)


def ks(totals: BinTotals) -> Floats:
    """Kolmogorov–Smirnov error: max |running sum of (c − y)/N| by c (Gupta and others 2021)."""
    return np.asarray(np.abs(deltas(totals).cumsum(axis=-1)).max(axis=-1))


def _ks_draws(levels: Levels, value: float) -> Draws:
    running = deltas(levels.cells).cumsum(axis=-1)
    replicates = deltas(levels.replicates).cumsum(axis=-1)
    errors = stretch(levels.sample) * (replicates - running)
    excess = excess_of_largest(np.hstack([running, -running]), np.hstack([errors, -errors]))
    coarse = np.abs(running).max()
    plain = np.abs(replicates).max(axis=-1) + value - coarse
    return _phantom_ends(levels, plain, coarse - excess, plain)


def smooth_ece(levels: Levels) -> float:
    """∫|residuals smoothed by a reflected Gaussian|, at the bandwidth that equals the result
    (Błasiok and Nakkiran 2023). That kernel only damps each cosine of the residuals."""
    places, residuals = levels.values * _GRID, deltas(levels.exact)
    below = np.minimum(places.astype(np.intp), _GRID - 1)
    masses = np.bincount(below, residuals * (below + 1 - places), _GRID + 1)
    masses += np.bincount(below + 1, residuals * (places - below), _GRID + 1)
    masses[[0, -1]] *= 2  # the ends have half a step each
    cosines, waves = scipy.fft.dct(masses, 1), np.pi * np.arange(_GRID + 1)

    def error(bandwidth: float) -> float:
        damping = np.exp(-np.minimum((waves * bandwidth) ** 2 / 2, 100))
        return float(np.trapezoid(np.abs(scipy.fft.idct(cosines * damping, 1))))

    if (finest := error(_LEAST_BANDWIDTH)) <= _LEAST_BANDWIDTH:
        return finest
    fixed_point = scipy.optimize.brentq(lambda s: error(s) - s, _LEAST_BANDWIDTH, 2, xtol=1e-12)
    return min(1, float(fixed_point))


def _smooth_draws(levels: Levels, value: float) -> Draws:
    """Make draws as for ECE, at the bandwidth that was found. The error falls as the bandwidth
    grows, so an interval that holds there also holds the fixed point."""
    bandwidth, cells = max(value, _LEAST_BANDWIDTH), levels.cells
    edges = np.linspace(0, 1, int(np.clip(3 / bandwidth, 16, 1024)) + 1)
    centres = (cells.confidence / cells.weight)[:, None]
    reach = int(2.5 * bandwidth) + 1
    images = (2 * turn + side * centres for turn in range(-reach, reach + 1) for side in (1, -1))
    spread = np.diff(sum(scipy.special.ndtr((edges - image) / bandwidth) for image in images))
    terms, replicates = deltas(cells) @ spread, deltas(levels.replicates) @ spread
    shift = value - np.abs(terms).sum()
    low = value - excess_of_sum(terms, stretch(levels.sample) * (replicates - terms))
    plain = np.abs(replicates).sum(axis=-1) + shift
    return _phantom_ends(levels, plain, low, replicates @ signs(terms) + shift)


def sweep_ece(levels: Levels) -> Floats:
    """Equal-mass ECE with the most bins at which accuracy rises (Roelofs and others 2022)."""

    def rises(totals: BinTotals) -> bool:
        return bool((np.diff(totals.outcome / totals.weight) > -_ROUNDING).all())

    if rises(levels.exact):  # then they do for every count
        return ece(levels.exact)
    running = np.cumsum(np.pad(levels.exact, ((0, 0), (1, 0))), axis=1, dtype=np.longdouble)
    last = np.diff(running[:, [0, -1]])
    for bins in range(2, limits.BINS + 1):
        stops = np.unique([0, *binning.mass_stops(running[0, 1:], bins) + 1, len(levels.distinct)])
        sums = np.diff(running[:, stops])
        if not rises(BinTotals(*sums[:, sums[0] > 0])):
            break
        last = sums
    return ece(BinTotals(*last))


_error = functools.partial(Metric, Levels, better="lower", of_calibration=True)

KS = _error(lambda levels: ks(levels.exact), _ks_draws)
SMOOTH_ECE = _error(smooth_ece, _smooth_draws, is_ece=True, fixes_signs=True)
SWEEP_ECE = _error(sweep_ece, None, is_ece=True)
