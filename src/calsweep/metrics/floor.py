"""The ECE of a perfectly calibrated model with these confidences, and a test against it.

Bins are independent given the confidences, so the chance of each one's Σ w(c − y) is found apart.
"""

import math
from typing import NamedTuple

import numpy as np

from calsweep.grouping.bootstrap import Floats
from calsweep.metrics.binned import ece
from calsweep.metrics.estimate import Metric
from calsweep.seeds import Purpose, seed_for
from calsweep.tally.bins import Bins

_DRAWS = 1999
_NORMAL_FROM = 100  # a bin's variance, in squares of its heaviest row's weight
_RARE = 0.01
_SIMULATED_ROWS = 128
_ROUNDING = 1e-9


class _Chance(NamedTuple):
    """Of the absolute value of a sum."""

    mean: float
    draws: Floats


def _under_calibration(bins: Bins) -> _Chance:
    confidence, _, weight = bins.levels.ranked
    rng = np.random.default_rng(seed_for(Purpose.OUTCOMES, bins.sample.bootstrap.seed))
    stops = bins.counts.cumsum().astype(np.intp)[:-1]
    each_bin = zip(
        np.split(confidence, stops), np.split(weight / bins.sample.weight, stops), strict=True
    )
    found = [_residual(*rows, rng) for rows in each_bin]
    return _Chance(sum(each.mean for each in found), np.sum([each.draws for each in found], axis=0))


def _residual(confidence: Floats, weight: Floats, rng: np.random.Generator) -> _Chance:
    variance = float(weight**2 @ (confidence * (1 - confidence)))
    if variance > _NORMAL_FROM * weight.max() ** 2:
        draws = np.abs(rng.normal(0, math.sqrt(variance), _DRAWS))
        return _Chance(math.sqrt(2 * variance / math.pi), draws)
    if np.ptp(weight) <= _ROUNDING * weight[0]:
        residuals, chances = _poisson_binomial(confidence)
        sizes = weight[0] * np.abs(residuals)
        places = chances.cumsum().searchsorted(rng.random(_DRAWS) * chances.sum())
        return _Chance(float(sizes @ chances), sizes[places.clip(max=len(sizes) - 1)])
    draws = np.abs(_simulated(confidence, weight, rng))
    return _Chance(float(draws.mean()), draws)


def _poisson_binomial(confidence: Floats) -> tuple[Floats, Floats]:
    """The likely values of Σ(y − c) and their exact chances, from the generating function."""
    surprise, is_likely = np.minimum(confidence, 1 - confidence), confidence > 0.5
    size = 16 + int(14 * math.sqrt(surprise @ (1 - surprise)))
    mean = float(surprise @ np.where(is_likely, -1, 1))
    turns = np.exp(-2j * np.pi * np.arange(size) / size)
    product = np.ones(size, complex)
    for chances, step in (surprise[~is_likely], turns - 1), (surprise[is_likely], turns.conj() - 1):
        rare = chances[chances < _RARE]  # there may be millions, so their logarithms are a series
        product *= np.exp(-sum((rare**k).sum() * (-step) ** k / k for k in range(1, 7)))
        product *= (1 + np.outer(chances[chances >= _RARE], step)).prod(axis=0)
    counts = round(mean) - size // 2 + np.arange(size)
    return counts.astype(float) - mean, np.fft.ifft(product).real[counts % size].clip(min=0)


def _simulated(confidence: Floats, weight: Floats, rng: np.random.Generator) -> Floats:
    """The rows that vary most are drawn one by one. The rest are Poisson or normal noise."""
    variance = weight**2 * confidence * (1 - confidence)
    order = np.lexsort((confidence, weight, -variance))
    first, rest = order[:_SIMULATED_ROWS], order[_SIMULATED_ROWS:]
    draws = ((rng.random((_DRAWS, len(first))) < confidence[first]) - confidence[first]) @ weight[
        first
    ]
    surprise = np.minimum(confidence, 1 - confidence)[rest]
    is_rare = (surprise < _RARE) & (surprise[surprise < _RARE].sum() < _NORMAL_FROM)
    if rate := surprise[is_rare].sum():
        jumps = np.where(confidence > 0.5, -weight, weight)[rest[is_rare]]
        owners = np.arange(_DRAWS).repeat(rng.poisson(rate, _DRAWS))
        drawn = rng.choice(jumps, len(owners), p=surprise[is_rare] / rate)
        draws += np.bincount(owners, drawn, _DRAWS) - jumps @ surprise[is_rare]
    return np.asarray(draws + rng.normal(0, math.sqrt(variance[rest[~is_rare]].sum()), _DRAWS))


def _floor(bins: Bins) -> float:
    return math.nan if bins.sample.has_repeats else _under_calibration(bins).mean


def _p_value(bins: Bins) -> float:
    if bins.sample.has_repeats:
        return math.nan
    as_large = _under_calibration(bins).draws >= ece(bins.observed) * (1 - _ROUNDING) - 1e-15
    return float(1 + as_large.sum()) / (1 + _DRAWS)


ECE_FLOOR = Metric(Bins, _floor, None, None)
CALIBRATION_P = Metric(Bins, _p_value, None, None)
