"""`gate.looks=many`: how much wider an interval must be, to hold at every size of a growing sample.

The boundary is that of a normal mixture. "Many looks" in docs/methods.md has the formulas.
"""

import math
from typing import NamedTuple

from calsweep.core.lazy import scipy

# The sizes at which the boundary is tightest.
_TUNED_UNITS, _TUNED_PERIODS = 3000, 30
ENOUGH_PERIODS = 10  # for the spread between them to be about known
_FEWEST_PERIODS = 2 - 1e-9


class Looks(NamedTuple):
    """What one figure's factor depends on."""

    tail: float  # the one-sided error rate, over all looks
    units: float  # the effective sample size
    periods: float | None = None  # the same, of the periods of data.time, if there are any
    spread: float = 1  # its standard error if periods are resampled, over that if units are

    @property
    def has_few_periods(self) -> bool:
        return self.periods is not None and self.periods < ENOUGH_PERIODS

    def to_pass(self) -> float:
        """Give the factor for the end of the interval that decides a pass."""
        if self.periods is None or self.has_few_periods:
            return self.to_fail(1)
        t_over_z = -scipy.special.stdtrit(self.periods - 1, self.tail) / self._usual
        of_periods = self.spread * t_over_z * _boundary(self.periods, _TUNED_PERIODS, self.tail, 1)
        return max(_boundary(self.units, _TUNED_UNITS, self.tail, 1), of_periods) / self._usual

    def to_fail(self, family: int) -> float:
        """Give the factor for the other end, among this many checks."""
        errors = _boundary(self.units, _TUNED_UNITS, self.tail, family)
        if self.periods is not None and self.periods < _FEWEST_PERIODS:
            return math.inf
        if self.periods is not None:
            chance = scipy.special.ndtr(-_boundary(self.periods, _TUNED_PERIODS, self.tail, family))
            errors = max(errors, -self.spread * scipy.special.stdtrit(self.periods - 1, chance))
        return float(errors / self._usual)

    def chance_of_a_test(self, family: int) -> float:
        """Give the error rate that a test on the units may have at this one look."""
        errors = _boundary(self.units, _TUNED_UNITS, self.tail, family)
        return max(float(scipy.special.ndtr(-errors)), 1e-12)

    @property
    def _usual(self) -> float:
        return float(-scipy.special.ndtri(self.tail))


def _boundary(size: float, tuned: float, tail: float, family: int) -> float:
    """Give the limit, in standard errors, that a mean ever crosses with the chance tail/family."""
    logarithm = -math.log(2 * tail)
    mixed = tuned / (2 * logarithm + math.log1p(2 * logarithm)) / max(size, 1)
    return math.sqrt(2 * (1 + mixed) * math.log1p(math.sqrt(1 + 1 / mixed) * family / (2 * tail)))
