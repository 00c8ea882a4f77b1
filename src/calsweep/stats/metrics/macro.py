"""The mean over the classes of a multi-label model, each of which is a slice."""

import collections
from collections.abc import Iterator
from typing import ClassVar

from calsweep.data.kinds.multilabel import CLASS
from calsweep.stats.binning import Binning
from calsweep.stats.metrics.binned import ECE
from calsweep.stats.metrics.estimate import Draws, Metric, MetricValue
from calsweep.stats.metrics.ratios import average
from calsweep.stats.summary import Need
from calsweep.stats.summary.rows import Calibrator
from calsweep.stats.tally.bins import equal_width_bins
from calsweep.stats.tally.levels import Levels
from calsweep.stats.tally.sample import Sample
from calsweep.stats.tally.view import SliceView


class ClassEces:
    """Of a whole model, under one binning."""

    need: ClassVar = Need.SUMS

    def __init__(self, sample: Sample, binning: Binning, eces: list[MetricValue]) -> None:
        self.sample, self.binning, self.mean = sample, binning, average(eces)

    @classmethod
    def each(cls, part: SliceView, calibrator: Calibrator) -> Iterator["ClassEces"]:
        if not part.slice.is_whole or part.has_other_rows:
            return
        summary, masses = part.summary, part.plan.mass_counts
        (slicing,) = (one for one in part.plan.slicings if one.columns == [CLASS])
        binnings, eces = {}, collections.defaultdict(list)
        for where in slicing.slices:
            if where.model == part.slice.model and summary.rows_in(where):
                own = summary.of(where, part.bootstrap)
                by_mass = Levels.of(own, calibrator).bins([], masses) if masses else ()
                for bins in *equal_width_bins(own, calibrator), *by_mass:
                    binnings[bins.binning[:2]] = bins.binning
                    eces[bins.binning[:2]].append(ECE.compute(bins))
        yield from (cls(part.sample, binnings[key], eces[key]) for key in binnings)


def _draws(eces: ClassEces, _: float) -> Draws:
    assert eces.mean.draws
    return eces.mean.draws


MACRO_ECE = Metric(ClassEces, lambda eces: eces.mean.value, _draws, "lower")
