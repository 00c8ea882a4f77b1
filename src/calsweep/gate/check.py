"""One figure against one rule."""

import math
from typing import NamedTuple

import numpy as np

from calsweep.gate.rules import Rule
from calsweep.metrics.estimate import Draws, Estimate, MetricValue, quantile

RESOLVING = 10  # replicates beyond a quantile, for it to be read off them


class Check(NamedTuple):
    """Excesses are how far beyond the bound something is, so floors and ceilings are alike."""

    rule: Rule
    rows: int
    is_signed: bool
    estimate: Estimate  # of the absolute value, if the metric has a sign
    # The lower limits that the replicates give for the excess: their median, and a far quantile.
    median: float = math.nan
    far: float = math.nan
    far_chance: float = math.nan

    @classmethod
    def of(cls, rule: Rule, value: MetricValue, rows: int, level: float) -> "Check":
        estimate, draws = value.estimate(level), value.draws
        if value.is_signed and not math.isnan(estimate.value):
            estimate, draws = _absolute(estimate, draws)
        if draws is None:
            return cls(rule, rows, value.is_signed, estimate)
        lows = draws.low - rule.bound if rule.side == "max" else rule.bound - draws.high
        chance = min(0.25, max((1 - level) / 2, RESOLVING / len(lows)))
        median, far = (float(quantile(lows, share)) for share in (0.5, chance))
        return cls(rule, rows, value.is_signed, estimate, median, far, chance)

    def excess(self, value: float) -> float:
        return value - self.rule.bound if self.rule.side == "max" else self.rule.bound - value

    def at_excess(self, excess: float) -> float:
        return self.rule.bound + (excess if self.rule.side == "max" else -excess)

    @property
    def limits(self) -> tuple[float, float]:
        """The least and the greatest excess. An infinite NLL has no interval, and is certain."""
        value, low, high, _ = self.estimate
        if math.isnan(low):
            return (self.excess(math.inf),) * 2 if value == math.inf else (-math.inf, math.inf)
        least, greatest = sorted(map(self.excess, (low, high)))
        return least, greatest

    @property
    def is_resampled(self) -> bool:
        """Otherwise its limits are worked out for the level, as MCE's are."""
        return self.median > self.far

    def least_excess(self, chance: float) -> float:
        """A limit that misses with at most this chance, also beyond what the replicates resolve.

        Sums of exponential draws are log-concave, so their tails are exponential at the heaviest.
        """
        reach = max(1, math.log(2 * chance) / math.log(2 * self.far_chance))
        return min(self.limits[0], self.median - reach * (self.median - self.far))

    def rows_to_settle(self, least_excess: float) -> int | None:
        """If intervals narrow as 1/√n around the best guess, which is below a biased estimate."""
        if math.isnan(self.median) or math.isnan(self.estimate.value):
            return None
        rows, guess = self.rows, max(self.median, self.limits[0])
        guess = self.excess(self.estimate.value) if self.is_signed else guess
        end = self.limits[1] if guess < 0 else least_excess
        if abs(guess) < 1e-6:
            return None
        return max(rows + 1, int(float(f"{rows * (1 - end / guess) ** 2:.2g}")))


def _absolute(estimate: Estimate, draws: Draws | None) -> tuple[Estimate, Draws | None]:
    value, low, high, stderr = estimate
    if draws is None:
        return Estimate(abs(value)), None
    nearest = (draws.low if value >= 0 else -draws.high).clip(min=0)
    return (
        Estimate(abs(value), max(0, low, -high), max(high, -low), stderr),
        Draws(np.abs(draws.plain), nearest, np.maximum(draws.high, -draws.low)),
    )
