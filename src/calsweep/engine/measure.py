"""From a summary to figures: every slice × calibrator × binning × metric, and the studies'."""

import functools
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import cast

from calsweep.calibrate.calibrators import Calibrators
from calsweep.calibrate.interval import temperatures
from calsweep.core.arrays import Floats
from calsweep.core.fold import fold
from calsweep.core.lazy import torch
from calsweep.core.monitor import Monitor
from calsweep.core.needs import CONFIDENCE
from calsweep.data.keys.slices import Slice
from calsweep.engine.compare.baseline import Baseline
from calsweep.engine.compare.uncalibrated import UncalibratedSide
from calsweep.engine.job_tables import add_account, add_calibrators
from calsweep.engine.measurements import Measurements
from calsweep.engine.pairings import Pairings
from calsweep.gate.checks import Checks
from calsweep.gate.rules import Rule, Ruling
from calsweep.stats.bootstrap import Bootstrap
from calsweep.stats.figures import Figures
from calsweep.stats.judged.diagram import corrected_diagram, labelled_bins
from calsweep.stats.judged.strata import JudgedBins, Strata
from calsweep.stats.metrics import compute
from calsweep.stats.metrics.attempts import ACCURACY_OF_ATTEMPTS, Attempts
from calsweep.stats.metrics.estimate import MetricKey, MetricValue, MetricValues
from calsweep.stats.metrics.ratios import UNDEFINED
from calsweep.stats.metrics.within_bins import DIAGRAM, diagram_of
from calsweep.stats.plan import Plan
from calsweep.stats.statistics.bins import Bins
from calsweep.stats.statistics.statistic import Statistic
from calsweep.stats.statistics.view import SliceView, SummaryView
from calsweep.stats.summary.rows import NONE, Calibrator
from calsweep.studies import STUDIES
from calsweep.studies.study import Measured, Study


class Measurer:
    """The metrics and studies of one summary."""

    def __init__(self, summary: SummaryView, monitor: Monitor) -> None:
        self.summary = summary
        self.studies = [STUDIES[name](summary, monitor) for name in summary.plan.studies]

    def values(self, part: SliceView, calibrator: Calibrator, only: str | None) -> MetricValues:
        """Compute a slice's values. Given `only`, skip what does not give that metric."""
        metrics = part.plan.metrics_of(part.slice, calibrator)
        metrics = {name: metrics[name] for name in metrics if only in (None, name)}
        return compute.of_slice(part, calibrator, metrics) | self.of_studies(part, calibrator, only)

    def of_studies(self, part: SliceView, calibrator: Calibrator, only: str | None) -> MetricValues:
        values: MetricValues = {}
        for study in self.studies:
            if only is None or only in study.metrics:
                values |= study.compute(part, calibrator)
        return compute.trusted(self.summary, part.slice.model, values)

    def again(
        self, calibrator: Calibrator, where: Slice, name: str, bootstrap: Bootstrap
    ) -> MetricValues:
        """Compute one metric under another bootstrap."""
        return self.values(self.summary.of(where, bootstrap), calibrator, name)


def measure(
    measurer: Measurer, fits: Calibrators | None, baseline: Baseline | None, monitor: Monitor
) -> Measurements:
    """Measure all slices and studies. `baseline` is the one in another source."""
    summary, studies = measurer.summary, measurer.studies
    plan = summary.plan
    measured = Measurements(plan, Checks(summary))
    slices = _Slices(measurer, measured, fits, baseline, monitor)
    advance = monitor.task("measure", sum(map(len, plan.slicings)))

    def add(run: list[Slice]) -> None:
        slices.add_run(run)
        advance(len(run))

    # Tables are sorted at the end, so runs that share no state can be measured in any order.
    runs = list(summary.runs())
    shares_state = plan.keeps.rows or plan.compare.reference or plan.gate.is_pooled
    is_joint = not (shares_state or studies) and _are_joint(plan.metrics, plan)
    is_serial = not is_joint or plan.device.type != "cpu" or len(runs) < 4
    fold([iter(runs)], add, 1 if is_serial else torch.get_num_threads())

    of_the_rest = _of_unlabelled_slices if plan.has_judge else _of_empty_slices
    for result in *_of_biased_models(summary, monitor), *of_the_rest(summary, monitor):
        measured.add(result)
    if summary.may_hide_errors and any(rule.is_ece_ceiling for rule in plan.gate.rules):
        for whole in plan.slicings[0].slices:
            measured.add(Ruling(whole, Rule("log_odds_bins", "min", 1), "inconclusive"))
    add_account(summary, studies, measured.tables)
    if fits:
        for figures in _temperatures(fits, summary):
            measured.add(figures)
        add_calibrators(measured.tables, fits, summary, studies)
    for study in studies:
        if study.view:
            _add_own_slices(study, measured, baseline, monitor)
        for result in study.conclude():
            measured.add(result)
    return measured


def _diagram(plan: Plan) -> type[Statistic]:
    """Give the statistic behind the table `bins`."""
    return JudgedBins if plan.has_judge else Bins


def _are_joint(metrics: compute.Metrics, plan: Plan) -> bool:
    """Whether all of these metrics, and the bins, can be computed for many slices at once."""
    return all(one.is_joint(plan) for one in compute.statistics_of(metrics, _diagram(plan)))


class _Slices:
    """Measures runs of slices, and compares them with their baselines."""

    def __init__(
        self,
        measurer: Measurer,
        measured: Measurements,
        fits: Calibrators | None,
        baseline: Baseline | None,
        monitor: Monitor,
    ) -> None:
        summary = measurer.summary
        self._measurer, self._measured, self._fits = measurer, measured, fits
        self._curves: dict[int, Floats] = {}  # see UncalibratedSide
        self._pairs = Pairings(summary, measurer.values, measured, baseline, monitor)

    def add_run(self, run: Sequence[Slice]) -> None:
        """Measure what is joint for all these slices at once, and then the rest one by one."""
        summary, studies = self._measurer.summary, self._measurer.studies
        calibrators = sorted(summary.calibrators_of(run[0].model), key=lambda one: one != NONE)
        together = summary.of(run if len(run) > 1 else run[0])
        joint = self._add(together, calibrators, joint=True)
        for values in joint.values():
            self._measured.cautions.see(together, values)
        self._add_units(together, calibrators)
        plan = summary.plan
        is_joint = _are_joint(plan.whole_metrics if run[0].is_whole else plan.metrics, plan)
        if is_joint and not (studies or self._pairs):
            return
        for at, where in enumerate(run):
            part = summary.of(where) if len(run) > 1 else together
            own = self._add(part, calibrators, joint=False)
            for place, calibrator in enumerate(calibrators):
                values = joint[calibrator]
                if len(run) > 1:
                    values = {key: value.at(at) for key, value in values.items()}
                values = values | own[calibrator]
                for study in studies:
                    study.note(part, calibrator, values)
                self._pairs.add(part, Figures(where, calibrator, values, part.sample, place=place))

    def _add(
        self, part: SliceView, calibrators: Sequence[Calibrator], *, joint: bool
    ) -> dict[Calibrator, MetricValues]:
        """Add the values and bins under each calibrator, and their differences."""
        measured, plan = self._measured, part.plan
        uncalibrated = UncalibratedSide(part, calibrators, self._fits, self._curves)
        by_calibrator: dict[Calibrator, MetricValues] = {}
        reference = next((c for c in calibrators if c.name == plan.compare.calibrator), NONE)
        for place, calibrator in sorted(enumerate(calibrators), key=lambda at: at[1] != reference):
            values = by_calibrator[calibrator] = {}
            metrics = plan.metrics_of(part.slice, calibrator)
            has_bins = CONFIDENCE not in plan.lacks(part.slice.model, calibrator)
            diagram = _diagram(plan) if has_bins else None
            views = compute.by_view(part, calibrator, metrics, joint=joint, diagram=diagram)
            for statistic, view, of_view in views:
                values |= of_view
                if statistic is diagram:
                    self._add_diagram(part, calibrator, place, view, of_view)
                if statistic is diagram and not plan.has_judge:
                    uncalibrated.see(calibrator, cast(Bins, view))
            if not joint:
                values |= self._measurer.of_studies(part, calibrator, None)
            if not values:
                continue
            again = functools.partial(self._measurer.again, calibrator)
            figures = Figures(part.where, calibrator, values, part.sample, again, place)
            measured.add(figures)
            if calibrator != reference and by_calibrator.get(reference):
                theirs = uncalibrated.against(values, by_calibrator[reference])
                measured.add_differences(figures, theirs, "calibrator", reference.name)
        return by_calibrator

    def _add_diagram(
        self,
        part: SliceView,
        calibrator: Calibrator,
        place: int,
        view: Statistic,
        values: MetricValues,
    ) -> None:
        """Add one binning to the table `bins`, and to the gate's pools."""
        assert isinstance(view, Bins | Strata)
        assert view.binning
        figures = diagram_of(view) if isinstance(view, Bins) else corrected_diagram(view)
        if part.slice.model in part.summary.biased:
            figures[DIAGRAM.index("accuracy") :] = math.nan
        elif part.plan.gate.is_pooled:
            bins = view if isinstance(view, Bins) else labelled_bins(part, calibrator, view.binning)
            self._measured.checks.pools.add(part, calibrator, bins, values)
        self._measured.add_bins(part.where, calibrator, place, view.binning, figures)

    def _add_units(self, part: SliceView, calibrators: Sequence[Calibrator]) -> None:
        """Add the counts of units, so that the gate's `rows_needed` can be stated in units."""
        if part.bootstrap.clustered and part.plan.gate.is_set and calibrators:
            units = {MetricKey("units"): MetricValue(part.sample.units)}
            last = len(calibrators)
            self._measured.add(Figures(part.where, calibrators[0], units, part.sample, place=last))


def _add_own_slices(
    study: Study, measured: Measurements, baseline: Baseline | None, monitor: Monitor
) -> None:
    """Measure and compare the slices of a study's own view."""
    view = study.view
    assert view

    def values(part: SliceView, calibrator: Calibrator, _: str | None = None) -> MetricValues:
        return study.compute(part, calibrator)

    def again(calibrator: Calibrator, where: Slice, _: str, strict: Bootstrap) -> MetricValues:
        return values(view.of(where, strict), calibrator)

    theirs = type(study)(baseline.summary, Monitor()).view if baseline else None
    pairs = Pairings(view, values, measured, Baseline(theirs, values) if theirs else None, monitor)
    for where in view.slices():
        part = view.of(where)
        for calibrator in view.calibrators_of(where.model):
            remeasure = functools.partial(again, calibrator)
            figures = Figures(where, calibrator, values(part, calibrator), part.sample, remeasure)
            measured.add(figures)
            pairs.add(part, figures)


def _of_empty_slices(summary: SummaryView, monitor: Monitor) -> Iterator[Figures]:
    """Yield the accuracy of slices with no scored row, whose rows abstained or went unanswered."""
    plan = summary.plan
    for whole in itertools.filterfalse(summary.rows_in, plan.slicings[0].slices):
        monitor.warn(f"No rows{plan.models.describe(whole.model)} are left to evaluate.")
    if not (plan.has_attempts and "accuracy" in plan.metrics):
        return
    for where in itertools.filterfalse(summary.rows_in, summary.blanks):
        for calibrator in summary.calibrators_of(where.model):
            attempts = Attempts(summary.of(where), calibrator)
            values = {MetricKey("accuracy"): ACCURACY_OF_ATTEMPTS.compute(attempts)}
            yield Figures(where, calibrator, values, attempts.sample)


def _of_biased_models(summary: SummaryView, monitor: Monitor) -> Iterator[Measured]:
    """Warn of true labels that are no random draw, and hold up their models' gates."""
    plan = summary.plan
    for model, sign in summary.biased.items():
        way_out = (
            "Check the propensities"
            if plan.evaluated.reader.propensity
            else "Give each its chance in a column `propensity`"
        )
        if plan.evaluated.census.left_unlabelled:
            way_out = "Label the whole sample"
        monitor.warn(
            f"The true labels{plan.models.describe(model)} are no random draw: {sign}. So what "
            f"rests on them is null, and no gate passes. {way_out}, or label rows that "
            "`calsweep audit` draws."
        )
        if plan.gate.is_set:
            yield Ruling(Slice(model), Rule("random_labels", "min", 1), "inconclusive")


def _of_unlabelled_slices(summary: SummaryView, monitor: Monitor) -> Iterator[Measured]:
    """Yield null figures for the slices in which a judge's rows have no true label."""
    plan = summary.plan
    wholes = itertools.filterfalse(summary.rows_in, plan.slicings[0].slices)
    for where in *wholes, *(one for one in summary.account.empty_slices() if one.slicing):
        if where.is_whole:
            monitor.warn(f"No row{plan.models.describe(where.model)} has a true label.")
        for place, calibrator in enumerate(summary.calibrators_of(where.model)):
            metrics = plan.metrics_of(where, calibrator)
            keys = [MetricKey(name) for name in ("accuracy", "gap") if name in metrics]
            if "ece" in metrics:
                keys += (MetricKey("ece", *width[:2]) for width in plan.widths(calibrator))
            values = dict.fromkeys(keys, UNDEFINED) | {MetricKey("true_labels"): MetricValue(0)}
            yield Figures(where, calibrator, values, place=place)


def _temperatures(fits: Calibrators, summary: SummaryView) -> Iterator[Figures]:
    if "temperature" in fits.by_name:
        for model, value in temperatures(fits.temperature, summary.plan):
            if summary.plan.evaluated.reader.gives_no_confidence[model]:
                continue
            values = compute.trusted(summary, model, {MetricKey("temperature"): value})
            yield Figures(Slice(model), Calibrator("temperature"), values, always_binds=True)
