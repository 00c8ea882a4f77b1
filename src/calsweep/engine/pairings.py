"""Each slice's figures beside those of the baseline and of the reference slice."""

from calsweep.core.monitor import Monitor
from calsweep.engine.compare.baseline import Baseline, Comparer, References, Values
from calsweep.engine.compare.margins import Margins
from calsweep.engine.measurements import Measurements
from calsweep.gate.rules import has_margins
from calsweep.stats.figures import Figures
from calsweep.stats.statistics.view import SliceView, SummaryView


class Pairings:
    def __init__(
        self,
        summary: SummaryView,
        values: Values,
        measured: Measurements,
        baseline: Baseline | None,
        monitor: Monitor,
    ) -> None:
        """`baseline` is the one in another source."""
        plan, self._measured = summary.plan, measured
        self._comparer = self._references = self._margins = None
        if baseline or plan.compares_within:
            self._comparer = Comparer(summary, values, baseline, monitor)
        if plan.compare.reference:
            self._references = References(summary, values, monitor)
        if has_margins(measured.checks.rules):
            self._margins = Margins(summary, self._comparer, measured.checks)

    def __bool__(self) -> bool:
        return bool(self._comparer or self._references or self._margins)

    def add(self, part: SliceView, figures: Figures) -> None:
        """Add a slice's differences to the tables, and its margins to the gate's checks."""
        measured, calibrator = self._measured, figures.calibrator
        paired = self._comparer.pair(part, calibrator, figures.values) if self._comparer else None
        if paired:
            ours = figures._replace(values=paired.ours, sample=paired.sample)
            measured.add_differences(ours, paired.theirs, "model", paired.baseline, paired.lacking)
            measured.cautions.see_difference(paired.sample, paired.ours, paired.theirs)
        if self._references:
            for where, theirs in self._references.of(part, calibrator):
                measured.add_differences(figures, theirs, "slice", where.value)
        if self._margins:
            measured.checks.add(self._margins.of(part, figures, paired))
