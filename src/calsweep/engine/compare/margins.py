"""What rules with `worse_by` judge: how much worse each slice is than the baseline's."""

import functools

import numpy as np

from calsweep.core.errors import InputError
from calsweep.data.keys.slices import Slice
from calsweep.engine.compare.baseline import Comparer, Comparison
from calsweep.gate.check import absolute
from calsweep.gate.checks import Checks
from calsweep.gate.rules import WORSE_BY
from calsweep.stats.bootstrap import Bootstrap
from calsweep.stats.figures import Figures
from calsweep.stats.metrics.estimate import CLEAR, Draws, MetricValue, MetricValues
from calsweep.stats.metrics.ratios import UNDEFINED
from calsweep.stats.statistics.view import SliceView, SummaryView
from calsweep.stats.summary.rows import Calibrator


class Margins:
    """Gives the figures for `worse_by`. With no comparer, the job's own source is the baseline."""

    def __init__(self, summary: SummaryView, comparer: Comparer | None, checks: Checks) -> None:
        self._summary, self._comparer, self._checks = summary, comparer, checks
        if comparer and {where.model for where in summary.slices()} <= comparer.baseline_models:
            raise InputError(
                f"{summary.plan.source.name}: a rule has {WORSE_BY}, but there is no model besides "
                "compare.baseline to be judged."
            )
        if comparer:
            for where in comparer.absent_slices(summary.slices()):
                checks.add_missing_slice(where)

    def of(self, part: SliceView, figures: Figures, paired: Comparison | None) -> Figures:
        """Say how much worse a slice's figures are than the baseline's, whose own get 0."""
        values = figures.values
        keys = [key for key in values if self._checks.covers(key, WORSE_BY)]
        if self._comparer is None or part.slice.model in self._comparer.baseline_models:
            zero = MetricValue(0.0, Draws(*np.zeros((3, part.bootstrap.resamples))))
            worse = {key: zero._replace(rows=values[key].rows) for key in keys}
        else:
            worse = dict.fromkeys(keys, UNDEFINED)
            worse |= self._worsening(paired.ours, paired.theirs) if paired else {}
        names = {key.metric for key in worse}
        return figures._replace(
            values=worse,
            sample=paired.sample if paired else part.sample,
            again=functools.partial(self._again, figures.calibrator),
            unpaired={name: min(1, sum(paired.lacking(name))) if paired else 0 for name in names},
        )

    def _again(
        self, calibrator: Calibrator, where: Slice, metric: str, bootstrap: Bootstrap
    ) -> MetricValues:
        assert self._comparer
        part = self._summary.of(where, bootstrap)
        return self._worsening(*self._comparer.pair_again(part, calibrator, metric))

    def _worsening(self, ours: MetricValues, theirs: MetricValues) -> MetricValues:
        keys = (key for key in ours if key in theirs and self._checks.covers(key, WORSE_BY))
        return {key: self._worse(ours[key], theirs[key], key.metric) for key in keys}

    def _worse(self, ours: MetricValue, theirs: MetricValue, metric: str) -> MetricValue:
        traits = self._summary.plan.traits_of(metric)
        if traits.better == "zero":
            difference = _further_from_zero(ours, theirs)
        else:
            first, second = (theirs, ours) if traits.better == "higher" else (ours, theirs)
            difference = first.paired_with(second, traits)
        return difference._replace(rows=ours.rows)


def _further_from_zero(ours: MetricValue, theirs: MetricValue) -> MetricValue:
    """|ours| − |theirs|. Noise inflates an absolute value whose sign is unclear, so that end falls
    back on the bound |ours − theirs|."""
    sizes, apart = absolute(ours).minus(absolute(theirs)), absolute(ours.minus(theirs)).draws
    if not (sizes.draws and apart and ours.draws and theirs.draws):
        return sizes
    plain, low, high = sizes.draws
    low = low if abs(ours.value) > CLEAR * ours.draws.plain.std() else -apart.high
    high = high if abs(theirs.value) > CLEAR * theirs.draws.plain.std() else apart.high
    return sizes._replace(draws=Draws(plain, low, high))
