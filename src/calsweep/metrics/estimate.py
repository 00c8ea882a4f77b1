"""A number with its interval, and the arithmetic that all intervals share."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Generic, Literal, NamedTuple, Protocol, TypeVar

import numpy as np
import numpy.typing as npt
from scipy import special

from calsweep.grouping.bootstrap import Floats, Sample


class _OfSample(Protocol):
    @property
    def sample(self) -> Sample: ...


Tally = TypeVar("Tally", bound=_OfSample)
Interval = tuple[float, float]
Better = Literal["lower", "higher"] | None

_ROUNDING = 1e-12
# Where a row's value has no bound, the phantom goes this far beyond the worst that was seen.
BEYOND_SEEN = 1.5
_CLEAR = 2.5  # standard errors, beyond which a sign or a rank is taken as known


class Estimate(NamedTuple):
    value: float | None
    ci_low: float | None = None
    ci_high: float | None = None
    stderr: float | None = None


class Draws(NamedTuple):
    """Replicates [R] of a figure. An interval ends at a quantile of `low` and one of `high`.

    All three move with the replicate's own error, so what two figures share cancels between them.
    """

    plain: Floats
    low: Floats
    high: Floats


class MetricValue(NamedTuple):
    value: float  # NaN where it is undefined
    draws: Draws | None = None
    bounds: Interval = (-math.inf, math.inf)
    rows: int | None = None  # if not all of its sample's
    is_trivial: bool = False  # true by definition, so nothing for a gate to judge

    @property
    def is_signed(self) -> bool:
        return self.draws is not None and self.bounds[0] == -self.bounds[1]

    def minus(self, other: "MetricValue") -> "MetricValue":
        """The paired difference: its low end is this one's low less the other's high."""
        ours, theirs, (least, most) = self.draws, other.draws, self.bounds
        paired = None
        if ours is not None and theirs is not None:
            paired = Draws(
                ours.plain - theirs.plain, ours.low - theirs.high, ours.high - theirs.low
            )
        return MetricValue(self.value - other.value, paired, (least - most, most - least))

    def estimate(self, level: float) -> Estimate:
        value, (least, most) = self.value, self.bounds
        if self.draws is None:
            return Estimate(None if math.isnan(value) else value)
        low, high = (
            -_upper_quantile(-self.draws.low, level),
            _upper_quantile(self.draws.high, level),
        )
        # Replicates that never vary, as with a single unit, say nothing of the error.
        spread = float(self.draws.plain.std(ddof=1))
        stderr = spread if spread > _ROUNDING * max(1, abs(value)) else None
        return Estimate(value, min(max(least, low), value), max(min(high, most), value), stderr)


class MetricKey(NamedTuple):
    metric: str
    scheme: str | None = None
    bins: int | None = None
    param: float | None = None


MetricValues = dict[MetricKey, MetricValue]


@dataclass(frozen=True)
class Metric(Generic[Tally]):
    tally: type[Tally]
    value: Callable[[Tally], float | Floats]
    draws: Callable[[Tally, float], Draws] | None  # given the value; None if it has no interval
    better: Better
    bounds: Interval = (0, 1)

    def read(self, tally: Tally) -> MetricValue:
        value = float(self.value(tally))
        if self.draws is None or not tally.sample.bootstrap.resamples or not math.isfinite(value):
            return MetricValue(value)
        return MetricValue(value, self.draws(tally, value), self.bounds)


def _upper_quantile(replicates: Floats, level: float) -> float:
    """The (R + 1)(1 + level)/2-th smallest replicate, interpolated."""
    place = min((len(replicates) + 1) * (1 + level) / 2, len(replicates)) - 1
    below = int(place)
    above = min(below + 1, len(replicates) - 1)
    ordered = np.partition(replicates, [below, above])
    return float(ordered[below] + (place - below) * (ordered[above] - ordered[below]))


def tail(sample: Sample) -> float:
    """The chance of a miss that each end of an interval may have."""
    return (1 - sample.bootstrap.level) / 2


def few_units_stretch(units: npt.ArrayLike, sample: Sample) -> Floats:
    """Student's t over the normal quantile: a variance from few units is itself uncertain."""
    freedom = np.maximum(np.asarray(units) - 1, 1)
    return np.asarray(special.stdtrit(freedom, tail(sample)) / special.ndtri(tail(sample)))


def stretch(sample: Sample) -> float:
    """For the errors behind a lower end. Of m units, replicates show (m − 1)/(m + 1) of the
    variance. Few plain rows need no such help, as noise or a phantom is added for them."""
    if sample.is_plain:
        return 1
    units = max(2, sample.effective_units)
    return float(few_units_stretch(units, sample) * np.sqrt((units + 1) / (units - 1)))


def phantom_weight(sample: Sample) -> Floats:
    return sample.unit_weight * sample.bootstrap.phantom


def with_phantom(mean: Floats, weight: Floats, worst: float, sample: Sample) -> Floats:
    """Replicates of a mean once one more unit, of the value `worst`, has joined each.

    Resampling sees no variance where no error was observed. The phantom stands for what the
    sample may have missed. For a proportion of plain rows it gives the Clopper–Pearson limits.
    """
    phantom = phantom_weight(sample)
    return (mean * weight + worst * phantom) / (weight + phantom)


def signs(terms: Floats) -> Floats:
    return np.where(terms < 0, -1.0, 1.0)


def excess_of_sum(terms: Floats, errors: Floats) -> Floats:
    """How much errors [R, B] may have added to Σ|terms|. Where a sign is in doubt, any does."""
    clear = np.abs(terms) > _CLEAR * errors.std(axis=0)
    return np.asarray(np.where(clear, -signs(terms) * errors, np.abs(errors)).sum(axis=-1))


def excess_of_largest(terms: Floats, errors: Floats) -> Floats:
    """How much errors [R, B] may have added to max(terms). Any term near it may be the largest."""
    behind = np.maximum(0, terms.max() - terms - _CLEAR * errors.std(axis=0).max())
    return np.asarray((-errors - behind).max(axis=-1))
