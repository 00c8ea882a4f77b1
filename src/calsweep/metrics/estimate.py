"""A number with its interval, and the arithmetic that all intervals share."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Generic, NamedTuple, TypeVar

import numpy as np
import numpy.typing as npt
from scipy import special

from calsweep.bootstrap import Floats, Sample
from calsweep.tally import Bins, Means

Tally = TypeVar("Tally", Means, Bins)
Interval = tuple[float, float]

_ROUNDING = 1e-12
# Where a row's value has no bound, the phantom goes this far beyond the worst that was seen.
BEYOND_SEEN = 1.5


class Estimate(NamedTuple):
    value: float
    ci_low: float | None = None
    ci_high: float | None = None
    stderr: float | None = None


@dataclass(frozen=True)
class Metric(Generic[Tally]):
    tally: type[Tally]
    value: Callable[[Any], Floats]  # of the tally's totals, with or without a replicate axis
    interval: Callable[[Tally], Interval]

    def estimate(self, tally: Tally) -> Estimate:
        value = float(self.value(tally.observed))
        if not tally.sample.bootstrap.resamples or np.isinf(value):
            return Estimate(value)
        return with_interval(value, self.interval(tally), self.value(tally.replicates))


def with_interval(value: float, interval: Interval, replicates: Floats) -> Estimate:
    # Replicates that never vary, as with a single unit, say nothing of the error.
    spread = float(replicates.std(ddof=1))
    stderr = spread if spread > _ROUNDING * max(1, abs(value)) else None
    return Estimate(value, min(interval[0], value), max(interval[1], value), stderr)


def tail(sample: Sample) -> float:
    """The chance of a miss that each end of an interval may have."""
    return (1 - sample.bootstrap.level) / 2


def few_units_stretch(units: npt.ArrayLike, sample: Sample) -> Floats:
    """Student's t over the normal quantile: a variance from few units is itself uncertain."""
    freedom = np.maximum(np.asarray(units) - 1, 1)
    return np.asarray(special.stdtrit(freedom, tail(sample)) / special.ndtri(tail(sample)))


def upper_quantile(replicates: Floats, sample: Sample) -> float:
    """The (R + 1)(1 − tail)-th smallest replicate, interpolated."""
    place = min((len(replicates) + 1) * (1 - tail(sample)), len(replicates)) - 1
    below = int(place)
    above = min(below + 1, len(replicates) - 1)
    ordered = np.partition(replicates, [below, above])
    return float(ordered[below] + (place - below) * (ordered[above] - ordered[below]))


def lower_quantile(replicates: Floats, sample: Sample) -> float:
    return -upper_quantile(-replicates, sample)


def with_phantom(mean: Floats, weight: Floats, worst: float, sample: Sample) -> Floats:
    """Replicates of a mean once one more unit, of the value `worst`, has joined each.

    Resampling sees no variance where no error was observed. The phantom stands for what the
    sample may have missed. For a proportion of plain rows it gives the Clopper–Pearson limits.
    """
    phantom = sample.unit_weight * sample.bootstrap.phantom
    return (mean * weight + worst * phantom) / (weight + phantom)
