"""The mean of (c − y)² as miscalibration − discrimination + uncertainty.

Isotonic regression gives the best that recalibrating c could do (Dimitriadis, Gneiting and Jordan
2021). Miscalibration is what that gains on c, and discrimination what it gains on the base rate.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from calsweep.core.arrays import Floats
from calsweep.core.lazy import scipy
from calsweep.stats.metrics.estimate import COUNTED_OUTCOMES, Draws, Metric, stretch, with_phantom
from calsweep.stats.metrics.means import Means
from calsweep.stats.statistics.bins import BinTotals
from calsweep.stats.statistics.levels import Levels

# Replicates show only part of what an isotonic fit gains from noise alone.
_OVERFIT = 2


def _isotonic(totals: BinTotals) -> Floats:
    """Fit isotonic regression to all replicates at once, offset so that no two of them pool."""
    rates = np.atleast_2d(totals.outcome / totals.weight)
    lifts = 2.0 * np.arange(len(rates))[:, None]
    fit = scipy.optimize.isotonic_regression((rates + lifts).ravel(), weights=totals.weight.ravel())
    return np.asarray((fit.x.reshape(rates.shape) - lifts).reshape(totals.weight.shape))


def _gain(totals: BinTotals, worse: Floats, better: Floats) -> Floats:
    """Return the fall in the mean of (forecast − y)², from the worse forecast to the better."""
    gains = (worse - better) * (totals.weight * (worse + better) - 2 * totals.outcome)
    return np.asarray(gains.sum(axis=-1) / totals.weight.sum(axis=-1))


def _stated(totals: BinTotals) -> Floats:
    return totals.confidence / totals.weight


def _base_rate(totals: BinTotals) -> Floats:
    return np.asarray(totals.outcome.sum(-1, keepdims=True) / totals.weight.sum(-1, keepdims=True))


def _isotonic_gain(forecast: Callable[[BinTotals], Floats], **traits: Any) -> Metric[Levels]:
    """Make the metric of what isotonic regression gains on a forecast."""

    def value(levels: Levels) -> float:
        return max(0, float(_gain(levels.exact, forecast(levels.exact), _isotonic(levels.exact))))

    def draws(levels: Levels, exact: float) -> Draws:
        cells, replicates, sample = levels.cells, levels.replicates, levels.sample
        fit, stated = _isotonic(cells), forecast(replicates)
        coarse = _gain(cells, forecast(cells), fit)
        held = _gain(replicates, stated, fit)
        refitted = _gain(replicates, stated, _isotonic(replicates))
        low = coarse + stretch(sample) * (held - coarse - _OVERFIT * (refitted - held))
        weight, shift = replicates.weight.sum(axis=-1), exact - coarse
        ends = with_phantom(low, weight, -1, sample), with_phantom(held + shift, weight, 1, sample)
        return Draws(refitted + shift, *ends)

    return Metric(Levels, value, draws, **traits)


def _variance(rate: Floats) -> Floats:
    return np.maximum(0, rate * (1 - rate))


def _uncertainty(means: Means) -> Floats:
    return _variance(means.observed.outcome / means.observed.weight)


def _uncertainty_draws(means: Means, value: float) -> Draws:
    """Transform the base rate's draws. The upper end follows the tangent, to reach the peak."""
    rate, weight = means.observed.outcome / means.observed.weight, means.replicates.weight
    plain = means.replicates.outcome / weight
    ends = np.array([with_phantom(plain, weight, end, means.sample) for end in (0, 1)])
    tangents = value + (1 - 2 * rate) * (ends - rate)
    return Draws(_variance(plain), _variance(ends).min(axis=0), tangents.max(axis=0))


MISCALIBRATION = _isotonic_gain(_stated, better="lower", of_calibration=True)
DISCRIMINATION = _isotonic_gain(_base_rate, better="higher")
UNCERTAINTY = Metric(Means, _uncertainty, _uncertainty_draws, (0, 0.25), needs=COUNTED_OUTCOMES)
