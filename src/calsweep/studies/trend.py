"""The slope of the gap within conversations (fixed effects), which attrition cannot fake.

Its error comes from a jackknife over conversations. docs/methods.md has the formulas.
"""

import functools
import math
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from calsweep.core.arrays import Floats, Mask
from calsweep.core.lazy import scipy
from calsweep.stats.metrics.estimate import Draws, MetricValue, quantile
from calsweep.stats.statistics.sample import FEWEST_UNITS, RowSample

_ROUNDING = 1e-9


class Turns(NamedTuple):
    """Rows of conversations."""

    sample: RowSample
    turn: Floats
    confidence: Floats
    outcome: Floats

    def part(self, chosen: Mask) -> "Turns":
        return Turns(self.sample.part(chosen), *(column[chosen] for column in self[1:]))


class Trend:
    def __init__(self, turns: Turns, among: int = 1) -> None:
        """Fit the slope. `among` is the number of tests for Bonferroni's correction."""
        sample, self._turns, self._among = turns.sample, turns, among
        coded = pa.array(sample.row_units).dictionary_encode()
        self._conversation = coded.indices.to_numpy()
        self._units = coded.dictionary.to_numpy().copy()
        self._weights = np.ones(sample.rows) if sample.weights is None else sample.weights
        self._bootstrap, self._residual = sample.bootstrap, turns.confidence - turns.outcome
        self._sizes, self._turn = self._sums(1), turns.turn - turns.turn.min()
        self._centred = self._turn - (self._sums(self._turn) / self._sizes)[self._conversation]
        self._centred[np.abs(self._centred) < _ROUNDING * self._turn.max()] = 0
        self._sxx = self._sums(self._centred**2)
        products = self._sums(self._centred * self._residual)
        self.slope = products.sum() / self._sxx.sum() if self._sxx.any() else math.nan
        self._scores = products - self.slope * self._sxx
        self.has_error = bool(np.count_nonzero(self._sxx) > 1)

    def value(self) -> MetricValue:
        """Give the slope, with jackknife limits and bootstrap errors that pair across models."""
        bootstrap, slope = self._bootstrap, float(self.slope)
        if not (self.has_error and bootstrap.resamples):
            return MetricValue(slope)
        sums = RowSample(bootstrap, self._units, None).sum([self._scores, self._sxx])
        scores, squares = sums.resample(slice(1, 3))[:, 0]
        errors = scores / squares
        scale = self._t_quantile * _length(self._jackknife) / -scipy.special.ndtri(bootstrap.tail)
        scaled = errors * (scale / errors.std() if errors.std() else 0)
        low = slope - self._margin + scaled - quantile(scaled, bootstrap.tail)
        high = slope + self._margin + scaled - quantile(scaled, 1 - bootstrap.tail)
        return MetricValue(slope, Draws(slope + errors, low, high))

    @property
    def direction(self) -> int:
        """The sign of the slope, or 0 if noise could have made it."""
        return int(np.sign(self.slope)) if self.has_error and abs(self.slope) > self._margin else 0

    @property
    def moves_away_from_zero(self) -> bool:
        """Whether the gap moves, and at mid-range is clearly on the side that it moves to."""
        if not self.direction:
            return False
        sizes, totals = self._sizes, self._sums(self._residual)
        weight, ahead = sizes.sum(), self._turn.max() / 2 - np.average(self._turn, 0, self._weights)
        mean = totals.sum() / weight
        errors = (totals - sizes * mean) / (weight - sizes) + ahead * self._jackknife
        error = max(_length(errors), self._least_spread * _length(sizes) / weight)
        return bool(self.direction * (mean + self.slope * ahead) > self._t_quantile * error)

    @functools.cached_property
    def holds_without_last_turns(self) -> bool:
        """Whether it holds without last turns: ending on an outcome can alone make a slope."""
        lasts = np.zeros(len(self._units))
        np.maximum.at(lasts, self._conversation, self._turn)
        if lasts.min() == lasts.max():
            return True
        earlier = self._turns.part(self._turn < lasts[self._conversation])
        return Trend(earlier).direction == self.direction

    def _sums(self, values: Floats | float) -> Floats:
        return np.asarray(np.bincount(self._conversation, self._weights * values), float)

    @functools.cached_property
    def _jackknife(self) -> Floats:
        rest = self._sxx.sum() - self._sxx
        return np.asarray(self._scores / np.maximum(rest, _ROUNDING * self._sxx.sum()))

    @functools.cached_property
    def _t_quantile(self) -> float:
        freedom = max(1, self._sxx.sum() ** 2 / (self._sxx @ self._sxx) - 1)
        return float(-scipy.special.stdtrit(freedom, self._bootstrap.tail / self._among))

    @functools.cached_property
    def _margin(self) -> float:
        least = self._least_spread * _length(self._weights * self._centred) / self._sxx.sum()
        return float(self._t_quantile * max(_length(self._jackknife), least))

    @functools.cached_property
    def _least_spread(self) -> float:
        """A floor on an outcome's standard deviation, where too few show how outcomes vary.

        If each conversation has one outcome, enough of each kind show that it does not.
        """
        shares = self._sums(self._turns.outcome) / self._sizes
        wrong = np.count_nonzero(shares <= _ROUNDING)
        right = np.count_nonzero(shares >= 1 - _ROUNDING)
        if (len(shares) - wrong - right or min(wrong, right)) >= FEWEST_UNITS:
            return 0
        confidence = float(np.average(self._turns.confidence, 0, self._weights))
        return math.sqrt(min(0.25, confidence * (1 - confidence) + 1 / len(self._units)))


def _length(vector: Floats) -> float:
    return float(np.linalg.norm(vector))
