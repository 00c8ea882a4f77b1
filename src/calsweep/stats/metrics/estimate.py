"""A number with its interval, and the arithmetic that all intervals share."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Generic, NamedTuple, TypeVar

import numpy as np

from calsweep.core.arrays import Floats
from calsweep.core.needs import CONFIDENCE, WHOLE_OUTCOMES, Offer, Traits
from calsweep.stats.statistics.sample import Sample
from calsweep.stats.statistics.statistic import Statistic

View = TypeVar("View", bound=Statistic)
Interval = tuple[float, float]
Exposure = Callable[[float], float]
_ROUNDING = 1e-12
_TAIL = 0.025  # where two sets of draws are compared, to see which reaches further
# Where a row's value has no bound, the phantom goes this far beyond the worst that was seen.
BEYOND_SEEN = 1.5
# For the metrics that take a variance, a likelihood or a count from the outcomes.
COUNTED_OUTCOMES = CONFIDENCE, WHOLE_OUTCOMES
CLEAR = 2.5  # standard errors, beyond which a sign or a rank is taken as known


class Estimate(NamedTuple):
    """A value with its interval. NaN is null. For several slices, each member is an array."""

    value: Any
    ci_low: Any = math.nan
    ci_high: Any = math.nan
    stderr: Any = math.nan


class Draws(NamedTuple):
    """Replicates [R, ...] of a figure. An interval ends at a quantile of `low` and one of `high`.

    All three move with the replicate's own error, so what two figures share cancels between them.
    """

    plain: Floats
    low: Floats
    high: Floats


class MetricValue(NamedTuple):
    value: Any  # NaN where it is undefined; an array for several slices at once
    draws: Draws | None = None
    bounds: Interval = (-math.inf, math.inf)
    rows: Any = None  # if not all of its sample's
    is_trivial: bool = False  # true by definition, so nothing for a gate to judge
    # Given the share of its rows that is missing: how far those could move it towards a bound.
    exposure: Exposure = float
    expected: Any = None  # if it is the mean outcome over the mean confidence: the latter
    estimated: Estimate | None = None  # in place of draws that are no longer needed

    @np.errstate(invalid="ignore")
    def minus(self, other: "MetricValue") -> "MetricValue":
        """Take the paired difference: its low end is this one's low minus the other's high."""
        ours, theirs, paired = self.draws, other.draws, None
        if ours is not None and theirs is not None:
            low, high = ours.low - theirs.high, ours.high - theirs.low
            paired = Draws(ours.plain - theirs.plain, low, high)
        least, most = self.bounds
        bounds = least - most, most - least
        return MetricValue(self.value - other.value, paired, bounds, exposure=self.exposure)

    def exposed(self, times: float = 1, beside: float = 0) -> "MetricValue":
        """Make missing rows move it `times` as far, and have it lack the share `beside` too."""
        own = self.exposure
        return self._replace(exposure=lambda share: own(times * (share + beside - share * beside)))

    def paired_with(self, other: "MetricValue", traits: Traits) -> "MetricValue":
        """Take the paired difference, as `minus` does, allowing for signs that may be wrong.

        ECE's upper draws fix each bin's sign. If a heavy bin's sign is wrong, its error seems to
        cancel against the other side's, where in truth the two add up. The plain replicates show
        that, so each end reaches at least as far as they do, once they are centred on the estimate.
        See "Differences" in docs/methods.md.
        """
        difference = self.minus(other)
        if difference.draws is None or not traits.fixes_signs:
            return difference
        plain, low, high = difference.draws
        centred = plain - quantile(plain, 0.5) + difference.value
        low = np.where(quantile(centred, _TAIL) < quantile(low, _TAIL), centred, low)
        high = np.where(quantile(centred, 1 - _TAIL) > quantile(high, 1 - _TAIL), centred, high)
        return difference._replace(draws=Draws(plain, low, high))

    def at(self, index: int) -> "MetricValue":
        """Pick the value of one slice among several."""
        value, draws = float(self.value[index]), None
        if self.draws and math.isfinite(value):
            draws = Draws(*(side[:, index] for side in self.draws))
        expected = None if self.expected is None else float(self.expected[index])
        return MetricValue(value, draws, self.bounds, exposure=self.exposure, expected=expected)

    def without_draws(self, level: float) -> "MetricValue":
        """Keep only its interval at this level."""
        return self._replace(draws=None, estimated=self.estimate(level))

    def widened(self, factor: float) -> "MetricValue":
        """Move the draws behind both ends of its interval further from the value."""
        if self.draws is None:
            return self
        plain, *ends = self.draws
        with np.errstate(invalid="ignore"):
            low, high = (self.value + factor * (end - self.value) for end in ends)
        return self._replace(draws=Draws(plain, low, high))

    @np.errstate(invalid="ignore")
    def estimate(self, level: float) -> Estimate:
        """Take the percentile interval of the draws, within the bounds and around the value."""
        if self.draws is None:
            return self.estimated or Estimate(self.value)
        value, (least, most) = self.value, self.bounds
        low = quantile(self.draws.low, (1 - level) / 2)
        high = quantile(self.draws.high, (1 + level) / 2)
        # Replicates that never vary, as with a single unit, say nothing of the error.
        spread = self.draws.plain.std(axis=0, ddof=1)
        stderr = np.where(spread > _ROUNDING * np.maximum(1, np.abs(value)), spread, np.nan)
        ends = np.minimum(np.maximum(least, low), value), np.maximum(np.minimum(high, most), value)
        return Estimate(value, *np.where(np.isfinite(value), [*ends, stderr], np.nan))


class MetricKey(NamedTuple):
    metric: str
    scheme: str | None = None
    bins: int | None = None
    param: float | None = None


MetricValues = dict[MetricKey, MetricValue]


@dataclass(frozen=True)
class Metric(Traits, Generic[View]):
    """A function of one statistic, with the draws behind its interval."""

    statistic: type[View]
    value: Callable[[View], float | Floats]
    draws: Callable[[View, Any], Draws] | None  # given the value; None if it has no interval
    bounds: Interval = (0, 1)  # the least and the greatest that it can be
    exposure: Callable[[View], Exposure] = lambda _: float
    needs: tuple[Offer, ...] = (CONFIDENCE,)
    is_compared: bool = field(default=True, kw_only=True)

    def compute(self, view: View) -> MetricValue:
        """Compute its value, with draws if it has an interval and the value is finite."""
        value = np.asarray(self.value(view), float)[()]
        is_finite = np.isfinite(value)
        if self.draws is None or not view.sample.bootstrap.resamples or not is_finite.any():
            return MetricValue(value)
        with np.errstate(all=None if is_finite.all() else "ignore"):
            draws = self.draws(view, value)
        return MetricValue(value, draws, self.bounds, exposure=self.exposure(view))


def quantile(replicates: Floats, share: float) -> Any:
    """The (R + 1)·share-th smallest replicate, interpolated."""
    last = len(replicates) - 1
    below = int(place := min(max((last + 2) * share - 1, 0), last))
    parted = np.partition(replicates.T, above := min(below + 1, last))
    low = parted[..., : below + 1].max(axis=-1)
    return low + (place - below) * (parted[..., above] - low)


def stretch(sample: Sample) -> Floats:
    """Return the small-sample factor for the errors [R, ..., cells] behind a lower end.

    It is 1 for independent, unweighted rows, which get noise or a phantom instead.
    """
    if sample.is_plain:
        return np.ones(1)
    return sample.bootstrap.stretch(sample.effective_units)[..., None]


def phantom_weight(sample: Sample) -> Floats:
    """Return the weight [R, ...] of the worst-case unit that joins each replicate."""
    return np.asarray(np.multiply.outer(sample.guard.weight, sample.bootstrap.phantom).T)


def with_phantom(mean: Floats, weight: Floats, worst: Any, sample: Sample) -> Floats:
    """Add the phantom, with the value `worst`, to replicates [R, ...] of a mean and its weight."""
    return sample.guard.with_phantom(mean, weight, worst, phantom_weight(sample))


def draws_of_mean(mean: Floats, weight: Floats, ends: tuple[Any, Any], sample: Sample) -> Draws:
    """Make a mean's draws from its replicates, with the phantom at each of `ends` in turn."""
    return Draws(mean, *(with_phantom(mean, weight, end, sample) for end in ends))


def signs(terms: Floats) -> Floats:
    return np.where(terms < 0, -1.0, 1.0)


def excess_of_sum(terms: Floats, errors: Floats) -> Floats:
    """Return the upward bias that errors [R, ..., B] may give Σ|terms|. If a term's sign is
    unclear, its error counts in either direction."""
    is_clear = np.abs(terms) > CLEAR * errors.std(axis=0)
    of_clear = weighted_sum(errors, -signs(terms) * is_clear)
    return of_clear + weighted_sum(np.abs(errors), ~is_clear)


def weighted_sum(replicates: Floats, weights: Any) -> Floats:
    """Sum replicates [R, ..., B] over their last axis, with weights [..., B]."""
    by_bin = np.moveaxis(replicates, 0, -1)
    return np.asarray((np.asarray(weights, float)[..., None, :] @ by_bin)[..., 0, :].T)


def excess_of_largest(terms: Floats, errors: Floats) -> Floats:
    """Return what errors [R, B] may have added to max(terms). Any term near it may be the top."""
    behind = np.maximum(0, terms.max() - terms - CLEAR * errors.std(axis=0).max())
    return np.asarray((-errors - behind).max(axis=-1))
