"""One figure against one rule, with the rows that are missing at their worst."""

import math
from typing import NamedTuple

import numpy as np

from calsweep.core.needs import Traits
from calsweep.gate.looks import Looks
from calsweep.gate.rules import WORSE_BY, Rule
from calsweep.stats.bootstrap import Bootstrap
from calsweep.stats.metrics.estimate import Draws, Estimate, Interval, MetricValue, quantile

RESOLVING = 10  # replicates that must lie beyond a quantile for it to be estimated
# With the rows at which the interval's end just meets the bound, half of all samples would settle
# it if the guess were right, and a third do. This factor allows for both: see
# bench/simulations/settling.py.
_SAFETY = 3


class Check(NamedTuple):
    """A figure against a rule. Its excess is how far it is beyond the bound, floor or ceiling."""

    rule: Rule
    rows: int
    is_signed: bool
    estimate: Estimate  # of the absolute value, if the metric has a sign
    # The lower limits that the replicates give for the excess: their median, and a far quantile.
    median: float = math.nan
    far: float = math.nan
    far_chance: float = math.nan
    # The share of the way to the worst excess that missing rows could move it, and that excess.
    pull: float = 0
    worst: float = math.inf
    looks: Looks | None = None  # if its interval holds over many

    @classmethod
    def of(
        cls,
        rule: Rule,
        value: MetricValue,
        traits: Traits,
        rows: int,
        bootstrap: Bootstrap,
        looks: Looks | None = None,
    ) -> "Check":
        """Reduce a figure to what its verdict needs. For `worse_by`, it is how much worse."""
        estimate = value.estimate(bootstrap.level)
        is_signed = traits.is_signed and value.draws is not None and rule.side != WORSE_BY
        if looks and not traits.is_flag:
            down, up = looks.to_fail(1), looks.to_pass()
            lower_end_passes = rule.side == "min"
            is_mirrored = is_signed and estimate.value < 0  # by the absolute value, below
            if lower_end_passes != is_mirrored:
                down, up = up, down
            estimate = stretched(estimate, down, up, value.bounds)
        if is_signed and not math.isnan(estimate.value):
            _, low, high, stderr = estimate
            value = absolute(value)
            estimate = Estimate(value.value, max(0, low, -high), max(high, -low), stderr)
        if (draws := value.draws) is None:
            return cls(rule, rows, is_signed, estimate)
        lows = rule.bound - draws.high if rule.side == "min" else draws.low - rule.bound
        chance = min(0.25, max(bootstrap.tail, RESOLVING / len(lows)))
        median, far = (float(quantile(lows, share)) for share in (0.5, chance))
        return cls(rule, rows, is_signed, estimate, median, far, chance, looks=looks)

    def allowing_for(self, pull: float, worst: float) -> "Check":
        """Move the end that decides a pass this share of the way to the worst value."""
        name = "ci_low" if self.rule.side == "min" else "ci_high"
        end = {name: pulled(getattr(self.estimate, name), pull, worst)}
        estimate = self.estimate._replace(**end)
        return self._replace(estimate=estimate, pull=pull, worst=self.excess(worst))

    @property
    def fails_at_worst(self) -> bool:
        """Whether the missing rows alone could make it fail, where noise could not."""
        return self.pull > 0 and pulled(self.limits[0], self.pull, self.worst) > 0

    def excess(self, value: float) -> float:
        return self.rule.bound - value if self.rule.side == "min" else value - self.rule.bound

    def at_excess(self, excess: float) -> float:
        return self.rule.bound + (-excess if self.rule.side == "min" else excess)

    @property
    def limits(self) -> tuple[float, float]:
        """The least and the greatest excess. An infinite NLL has no interval, and is certain."""
        value, low, high, _ = self.estimate
        if math.isnan(low):
            return (self.excess(value),) * 2 if math.isinf(value) else (-math.inf, math.inf)
        least, greatest = sorted(map(self.excess, (low, high)))
        return least, greatest

    @property
    def is_resampled(self) -> bool:
        """Whether its limits come from replicates. MCE's are computed for the level directly."""
        return self.median > self.far

    def least_excess(self, chance: float) -> float:
        """Extrapolate a lower limit with the error rate `chance`, beyond the replicates' reach.

        Sums of exponential draws are log-concave, so their tails are exponential at the heaviest.
        """
        reach = max(1, math.log(2 * chance) / math.log(2 * self.far_chance))
        return min(self.limits[0], self.median - reach * (self.median - self.far))

    def least_excess_over_looks(self, family: int) -> float:
        """Stretch its lower limit further, for a family of this many checks."""
        assert self.looks
        excess, further = self.excess(self.estimate.value), self.looks.to_fail(family)
        if excess == self.limits[0]:
            return excess
        return excess - (excess - self.limits[0]) * further / self.looks.to_fail(1)

    def rows_to_settle(self, least_excess: float) -> int | None:
        """Estimate the rows that would give a verdict in 80% or more of such cases.

        The interval narrows as 1/√n around a guess of the excess, which lies below an estimate
        that is biased upwards. More rows make up for none that are missing.
        """
        if math.isnan(self.median) or math.isnan(self.estimate.value):
            return None
        if self.looks and self.looks.has_few_periods:  # more rows in these would not help
            return None
        rows, guess = self.rows, max(self.median, self.limits[0])
        guess = self.excess(self.estimate.value) if self.is_signed else guess
        end = least_excess
        if guess < 0:
            guess, end = pulled(guess, self.pull, self.worst), self.limits[1]
            if guess >= 0:
                return None
        if abs(guess) < 1e-6 or math.isinf(end):
            return None
        return max(rows + 1, int(float(f"{_SAFETY * rows * (1 - end / guess) ** 2:.2g}")))


def stretched(estimate: Estimate, down: float, up: float, bounds: Interval) -> Estimate:
    """Move each end of an interval away from the value by a factor, as far as the bounds allow."""
    value, low, high, _ = estimate
    if low < value:
        estimate = estimate._replace(ci_low=max(bounds[0], value - down * float(value - low)))
    if high > value:
        estimate = estimate._replace(ci_high=min(bounds[1], value + up * float(high - value)))
    return estimate


def absolute(signed: MetricValue) -> MetricValue:
    if (draws := signed.draws) is not None:
        nearest = (draws.low if signed.value >= 0 else -draws.high).clip(min=0)
        draws = Draws(np.abs(draws.plain), nearest, np.maximum(draws.high, -draws.low))
    bounds = 0, signed.bounds[1]
    return MetricValue(abs(signed.value), draws, bounds, signed.rows, exposure=signed.exposure)


def pull_of(missing: float, value: MetricValue, scored: int) -> float:
    """Return the share of the way to a bound that a `missing` share of rows could move a figure.

    If it is of only some of the `scored` rows, all the missing ones may belong among those.
    """
    if missing and value.rows and value.rows < scored:
        missing /= missing + (1 - missing) * value.rows / scored
    return min(1, value.exposure(missing))


def worst_ratio(missing: float, expected: float, check: Check) -> tuple[float, float]:
    """Return the pull and the worst value for the mean outcome over the mean confidence.

    Missing rows may all be events at a confidence of 0, or none at a confidence of 1.
    """
    known = (1 - missing) * expected
    if check.rule.side == "min":
        return missing / (known + missing), 0
    return missing, check.estimate.ci_high + 1 / known if known else math.inf


def worst_difference(traits: Traits, difference: MetricValue) -> float:
    """Return the furthest that missing rows could take a difference.

    Except in a mean, a row can also cancel the other rows' error on the other side.
    """
    return difference.bounds[1] * (1 if traits.is_mean else 2)


def pulled(end: float, pull: float, worst: float) -> float:
    return end if not pull else worst if pull == 1 else (1 - pull) * end + pull * worst
