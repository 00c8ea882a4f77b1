"""Where a job's intervals are known to be too narrow, or wider than its user may want."""

from collections.abc import Iterator

import numpy as np

from calsweep.core.errors import counted
from calsweep.core.lazy import scipy
from calsweep.stats.metrics.estimate import MetricKey, MetricValue, MetricValues
from calsweep.stats.metrics.forecast import CROSSED
from calsweep.stats.plan import Plan
from calsweep.stats.statistics.sample import Sample
from calsweep.stats.statistics.view import SliceView

MOSTLY_PHANTOM = (
    "Some intervals owe most of their width to the phantom: one more unit (a sequence, or a value "
    "of data.id) with the worst outcome. bootstrap.guard=row gives the usual intervals, which are "
    "too narrow if a rare unit can be wrong throughout."
)

_MEANS = {MetricKey(name) for name in ("accuracy", "gap", "nll", "brier")}
_FEWEST_IN_TAIL = 5  # replicates beyond each end of an interval
_ROWS_A_UNIT = 1.5  # below which a phantom of one row is hardly lighter


class Cautions:
    """Watches a job's intervals. Its warnings do not depend on the order of slices or threads."""

    def __init__(self, plan: Plan) -> None:
        self._bootstrap = plan.bootstrap
        self._may_guard_rows = self._bootstrap.clustered and not self._bootstrap.guards_rows
        self._is_mostly_phantom = False
        self._crossed: dict[int, int] = {}  # by the first of some models

    def see(self, part: SliceView, values: MetricValues) -> None:
        if (crossed := values.get(MetricKey(CROSSED))) and part.slice.is_whole:
            self._crossed[part.slice.model] = int(np.sum(crossed.value))
        if not self._bootstrap.resamples:
            return
        for key in values.keys() & _MEANS:
            self._see_width(part.sample, values[key])

    def see_difference(self, sample: Sample, ours: MetricValues, theirs: MetricValues) -> None:
        for key in ours.keys() & theirs.keys() & _MEANS:
            self._see_width(sample, ours[key].minus(theirs[key]))

    def _see_width(self, sample: Sample, value: MetricValue) -> None:
        if not self._may_guard_rows or self._is_mostly_phantom:
            return
        has_rows = sample.unit_weight > _ROWS_A_UNIT * sample.row_weight
        if np.any(has_rows):
            _, low, high, stderr = value.estimate(self._bootstrap.level)
            usual = -2 * scipy.special.ndtri(self._bootstrap.tail) * stderr
            if np.any(has_rows & (high - low > 2 * usual)):
                self._is_mostly_phantom = True

    def warnings(self) -> Iterator[str]:
        if crossed := sum(self._crossed.values()):
            yield f"The quantiles cross in {counted(crossed, 'forecast')}, and have been sorted."
        bootstrap = self._bootstrap
        if 0 < bootstrap.resamples * bootstrap.tail < _FEWEST_IN_TAIL - 1e-9:
            yield (
                f"{bootstrap.resamples:,} resamples are too few to place the ends of intervals at "
                f"the level {bootstrap.level:g}. Raise bootstrap.resamples."
            )

    def notes(self) -> list[str]:
        return [MOSTLY_PHANTOM] if self._is_mostly_phantom else []
