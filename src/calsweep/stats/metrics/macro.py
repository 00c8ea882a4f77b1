"""The mean over the classes of a multi-label model, each of which is a slice."""

import collections
from collections.abc import Iterator

from calsweep.data.kinds.multilabel import CLASS
from calsweep.stats.binning import Binning
from calsweep.stats.metrics.binned import ECE
from calsweep.stats.metrics.estimate import Draws, Metric, MetricValue
from calsweep.stats.metrics.ratios import average
from calsweep.stats.statistics.bins import Bins
from calsweep.stats.statistics.sample import Sample
from calsweep.stats.statistics.statistic import Statistic
from calsweep.stats.statistics.view import SliceView
from calsweep.stats.summary.rows import Calibrator


class ClassEces(Statistic):
    """The ECEs of a whole model's classes, under one binning."""

    def __init__(self, sample: Sample, binning: Binning, eces: list[MetricValue]) -> None:
        self.sample, self.binning, self.mean = sample, binning, average(eces)

    @classmethod
    def views(cls, part: SliceView, calibrator: Calibrator) -> Iterator["ClassEces"]:
        if not part.slice.is_whole or part.has_other_rows:
            return
        summary = part.summary
        (slicing,) = (one for one in part.plan.slicings if one.columns == [CLASS])
        binnings, eces = {}, collections.defaultdict(list)
        for where in slicing.slices:
            if where.model == part.slice.model and summary.rows_in(where):
                own = summary.of(where, part.bootstrap)
                for bins in *Bins.joint_views(own, calibrator), *Bins.views(own, calibrator):
                    binnings[bins.binning[:2]] = bins.binning
                    eces[bins.binning[:2]].append(ECE.compute(bins))
        yield from (cls(part.sample, binnings[key], eces[key]) for key in binnings)


def _mean(eces: ClassEces) -> float:
    return float(eces.mean.value)


def _draws(eces: ClassEces, _: float) -> Draws:
    assert eces.mean.draws
    return eces.mean.draws


MACRO_ECE = Metric(
    ClassEces, _mean, _draws, better="lower", of_calibration=True, is_ece=True, fixes_signs=True
)
