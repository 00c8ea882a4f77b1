"""What rules with `worse_by` judge: how much worse each slice is than the baseline's."""

import functools
from collections.abc import Mapping

import numpy as np

from calsweep.core.errors import InputError
from calsweep.data.keys.slices import Slice
from calsweep.engine.findings import Findings
from calsweep.gate.check import absolute
from calsweep.gate.compare.baseline import Comparer, Paired
from calsweep.gate.rules import WORSE_BY
from calsweep.stats.bootstrap import Bootstrap
from calsweep.stats.metrics.estimate import CLEAR, Better, Draws, MetricValue, MetricValues
from calsweep.stats.metrics.ratios import UNDEFINED
from calsweep.stats.summary.rows import Calibrator
from calsweep.stats.tally.view import SliceView, SummaryView


class Margins:
    def __init__(
        self,
        summary: SummaryView,
        comparer: Comparer | None,
        findings: Findings,
        better: Mapping[str, Better],
    ) -> None:
        """With no comparer, the job's own source is the baseline."""
        self._summary, self._comparer, self._findings = summary, comparer, findings
        self._better, self._gate = better, findings.gate
        if comparer and {where.model for where in summary.slices()} <= comparer.baseline_models:
            raise InputError(
                f"{summary.plan.source.name}: a rule has {WORSE_BY}, but there is no model besides "
                "compare.baseline to be judged."
            )
        for where in comparer.absent_slices(summary.slices()) if comparer else ():
            self._gate.note_missing_slice(where)

    def check(
        self,
        part: SliceView,
        calibrator: Calibrator,
        rank: int,
        values: MetricValues,
        paired: Paired | None,
    ) -> None:
        where, keys = part.slice, [key for key in values if self._gate.covers(key, WORSE_BY)]
        if self._comparer is None or where.model in self._comparer.baseline_models:
            level = MetricValue(0.0, Draws(*np.zeros((3, part.bootstrap.resamples))))
            worse = {key: level._replace(rows=values[key].rows) for key in keys}
        else:
            worse = dict.fromkeys(keys, UNDEFINED)
            worse |= self._worsening(paired.ours, paired.theirs) if paired else {}

        def unpaired(metric: str) -> float:
            return min(1, sum(paired.lacking(metric))) if paired else 0

        sample = paired.sample if paired else part.sample
        again = functools.partial(self._recompute, calibrator)
        self._findings.add_worsening(where, calibrator, rank, worse, sample, again, unpaired)

    def _recompute(
        self, calibrator: Calibrator, where: Slice, metric: str, bootstrap: Bootstrap
    ) -> MetricValues:
        assert self._comparer
        part = self._summary.of(where, bootstrap)
        return self._worsening(*self._comparer.pair_again(part, calibrator, metric))

    def _worsening(self, ours: MetricValues, theirs: MetricValues) -> MetricValues:
        keys = (key for key in ours if key in theirs and self._gate.covers(key, WORSE_BY))
        return {key: self._worse(ours[key], theirs[key], key.metric) for key in keys}

    def _worse(self, ours: MetricValue, theirs: MetricValue, metric: str) -> MetricValue:
        """A metric with no better direction has a sign, and is better the nearer it is to 0."""
        if (better := self._better[metric]) is None:
            difference = _further_from_zero(ours, theirs)
        else:
            first, second = (theirs, ours) if better == "higher" else (ours, theirs)
            difference = first.paired_with(second, metric)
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
