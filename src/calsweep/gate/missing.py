"""Missing rows at their worst: how far they could move a figure or a difference."""

from calsweep.core.needs import Traits
from calsweep.stats.metrics.estimate import MetricValue


def pull_of(missing: float, value: MetricValue, scored: int) -> float:
    """The share of the way to a bound that they could move a figure, given their share of the rows.

    If it is of only some of the `scored` rows, all the missing ones may belong among those.
    """
    if missing and value.rows and value.rows < scored:
        missing /= missing + (1 - missing) * value.rows / scored
    return min(1, value.exposure(missing))


def worst_difference(traits: Traits, difference: MetricValue) -> float:
    """The furthest that missing rows could take a difference.

    Except in a mean, a row can also cancel the other rows' error on the other side.
    """
    return difference.bounds[1] * (1 if traits.is_mean else 2)


def pulled(end: float, pull: float, worst: float) -> float:
    return end if not pull else worst if pull == 1 else (1 - pull) * end + pull * worst
