"""The ECE of a perfectly calibrated model with these confidences, and a test against it.

Bins are independent given the confidences, so each has its own null distribution of Σ w(c − y).
"""

import functools
import math
from collections.abc import Iterable
from typing import NamedTuple, Self

import numpy as np

from calsweep.core.arrays import Floats
from calsweep.core.needs import Keep
from calsweep.core.seeds import Purpose, seed_for
from calsweep.stats.binning import Binning
from calsweep.stats.metrics.estimate import COUNTED_OUTCOMES, Metric
from calsweep.stats.statistics.levels import Levels
from calsweep.stats.statistics.statistic import Statistic
from calsweep.stats.statistics.view import SliceView
from calsweep.stats.summary.rows import Calibrator

_DRAWS = 1999
_NORMAL_FROM = 100  # a bin's variance, in squares of its heaviest row's weight
_RARE = 0.01
_SIMULATED_ROWS = 128
_ROUNDING = 1e-9


class _NullDistribution(NamedTuple):
    """The null distribution of a sum's absolute value."""

    mean: float
    draws: Floats


class BinnedRows(Statistic):
    """One slice's rows in the bins of a binning, whose cuts are levels."""

    keep = Keep.ROWS

    def __init__(self, levels: Levels, binning: Binning) -> None:
        self.sample, self.binning, rows = levels.sample, binning, levels.ranked
        self.has_repeats = bool(self.sample.units < self.sample.rows)  # units of several rows
        bounds = np.unique(rows.level.searchsorted(binning.cuts, "right"))
        columns = rows.confidence, rows.outcome, rows.weight / self.sample.weight
        by_bin = zip(*(np.split(column, bounds) for column in columns), strict=True)
        self._bins = [columns for columns in by_bin if len(columns[0])]

    @classmethod
    def views(cls, part: SliceView, calibrator: Calibrator) -> Iterable[Self]:
        levels = Levels.of(part, calibrator)
        binnings = levels.binnings(part.plan.widths(calibrator), part.plan.mass_counts)
        return (cls(levels, binning) for binning in binnings)

    @property
    def ece(self) -> float:
        return float(sum(abs(share @ (c - y)) for c, y, share in self._bins))

    @functools.cached_property
    def under_calibration(self) -> _NullDistribution:
        rng = np.random.default_rng(seed_for(Purpose.OUTCOMES, self.sample.bootstrap.seed))
        means, draws = zip(*(_residual(c, share, rng) for c, _, share in self._bins), strict=True)
        return _NullDistribution(sum(means), np.sum(draws, axis=0))


def _residual(confidence: Floats, weight: Floats, rng: np.random.Generator) -> _NullDistribution:
    """Find the null distribution of one bin's |Σ w(c − y)|: normal, exact or simulated."""
    variance = float(weight**2 @ (confidence * (1 - confidence)))
    if variance > _NORMAL_FROM * weight.max() ** 2:
        draws = np.abs(rng.normal(0, math.sqrt(variance), _DRAWS))
        return _NullDistribution(math.sqrt(2 * variance / math.pi), draws)
    if np.ptp(weight) <= _ROUNDING * weight[0]:
        residuals, chances = _poisson_binomial(confidence)
        sizes = weight[0] * np.abs(residuals)
        places = chances.cumsum().searchsorted(rng.random(_DRAWS) * chances.sum())
        return _NullDistribution(float(sizes @ chances), sizes[places.clip(max=len(sizes) - 1)])
    draws = np.abs(_simulated(confidence, weight, rng))
    return _NullDistribution(float(draws.mean()), draws)


def _poisson_binomial(confidence: Floats) -> tuple[Floats, Floats]:
    """Find the likely values of Σ(y − c) and their exact chances, from the generating function."""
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
    """Simulate Σ w(y − c): the rows that vary most one by one, the rest as Poisson or normal."""
    variance = weight**2 * confidence * (1 - confidence)
    order = np.lexsort((confidence, weight, -variance))
    first, rest = order[:_SIMULATED_ROWS], order[_SIMULATED_ROWS:]
    outcomes = rng.random((_DRAWS, len(first))) < confidence[first]
    draws = (outcomes - confidence[first]) @ weight[first]
    surprise = np.minimum(confidence, 1 - confidence)[rest]
    is_rare = (surprise < _RARE) & (surprise[surprise < _RARE].sum() < _NORMAL_FROM)
    if rate := surprise[is_rare].sum():
        jumps = np.where(confidence > 0.5, -weight, weight)[rest[is_rare]]
        owners = np.arange(_DRAWS).repeat(rng.poisson(rate, _DRAWS))
        drawn = rng.choice(jumps, len(owners), p=surprise[is_rare] / rate)
        draws += np.bincount(owners, drawn, _DRAWS) - jumps @ surprise[is_rare]
    return np.asarray(draws + rng.normal(0, math.sqrt(variance[rest[~is_rare]].sum()), _DRAWS))


def _floor(bins: BinnedRows) -> float:
    return math.nan if bins.has_repeats else bins.under_calibration.mean


def _p_value(bins: BinnedRows) -> float:
    if bins.has_repeats:
        return math.nan
    as_large = bins.under_calibration.draws >= bins.ece * (1 - _ROUNDING) - 1e-15
    return float(1 + as_large.sum()) / (1 + _DRAWS)


ECE_FLOOR = Metric(BinnedRows, _floor, None, needs=COUNTED_OUTCOMES)
CALIBRATION_P = Metric(BinnedRows, _p_value, None, needs=COUNTED_OUTCOMES)
