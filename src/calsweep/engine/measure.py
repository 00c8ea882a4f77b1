"""From a summary to result rows: every slice × calibrator × binning × metric."""

import functools
import itertools
import json
from collections.abc import Iterator, Sequence

from calsweep.calibrate.calibrators import Calibrators
from calsweep.calibrate.curves import Fit
from calsweep.calibrate.interval import temperatures
from calsweep.core.arrays import Floats
from calsweep.core.fold import fold
from calsweep.core.lazy import torch
from calsweep.core.monitor import Monitor
from calsweep.data.keys.slices import Slice
from calsweep.data.kinds.class_columns import follow_the_file
from calsweep.engine.account_table import add_account
from calsweep.engine.findings import Findings
from calsweep.gate.compare.baseline import Baseline, Comparer
from calsweep.gate.compare.reference import References
from calsweep.gate.compare.uncalibrated import UncalibratedSide
from calsweep.gate.margins import Margins
from calsweep.gate.rules import rules_of
from calsweep.gate.verdicts import Catalogue, Gate
from calsweep.io.results.tables import JobTables
from calsweep.stats.bootstrap import Bootstrap
from calsweep.stats.metrics import compute
from calsweep.stats.metrics.attempts import ACCURACY_OF_ATTEMPTS
from calsweep.stats.metrics.cautions import Cautions
from calsweep.stats.metrics.estimate import MetricKey, MetricValue, MetricValues
from calsweep.stats.plan import Plan
from calsweep.stats.summary.rows import NONE, Calibrator
from calsweep.stats.tally.attempts import Attempts
from calsweep.stats.tally.bins import Bins
from calsweep.stats.tally.view import SliceView, SummaryView
from calsweep.studies import CALIBRATION, COMPARED, STUDIES, fates_counted
from calsweep.studies.study import Study

_REPLICATES_AT_ONCE = 1 << 20  # slices × bins × resamples, so that they stay in the CPU's cache


class Measurer:
    """The metrics and studies of one summary."""

    def __init__(self, summary: SummaryView, monitor: Monitor) -> None:
        self.summary, names = summary, summary.plan.config.studies
        self.studies = [study(summary, monitor) for name, study in STUDIES.items() if name in names]

    def metrics(self, where: Slice) -> compute.Metrics:
        return compute.metrics_of(self.summary.plan, where.is_whole)

    def values(self, part: SliceView, calibrator: Calibrator, only: str | None) -> MetricValues:
        """Given `only`, it skips the metrics and studies that do not give that metric."""
        metrics = {name: m for name, m in self.metrics(part.slice).items() if only in (None, name)}
        studies = [study for study in self.studies if only is None or only in study.metrics]
        shared = compute.of_many_slices(part, calibrator, metrics)
        return shared | _with_studies(studies, part, calibrator, metrics)

    def recompute(
        self, calibrator: Calibrator, where: Slice, name: str, bootstrap: Bootstrap
    ) -> MetricValues:
        """One metric alone, for the gate."""
        return self.values(self.summary.of(where, bootstrap), calibrator, name)


def _with_studies(
    studies: Sequence[Study],
    part: SliceView,
    calibrator: Calibrator,
    metrics: compute.Metrics,
    on_bins: compute.OnBins = None,
) -> MetricValues:
    """All that is measured slice by slice."""
    values = compute.of_one_slice(part, calibrator, metrics, on_bins)
    for study in studies:
        values |= study.compute(part, calibrator)
    return values


def measure(
    summary: SummaryView,
    fits: Calibrators | None,
    baseline: Baseline | None,
    monitor: Monitor,
    if_credited: Gate | None = None,
) -> tuple[JobTables, Gate]:
    """`baseline` is the one in another source. `if_credited` has the verdicts with hand-offs."""
    plan, measurer = summary.plan, Measurer(summary, monitor)
    studies, comparer = measurer.studies, None
    if baseline or plan.compares_within:
        comparer = Comparer(summary, measurer.values, baseline, fates_counted, monitor)
    references = None
    if plan.config.compare.reference:
        references = References(summary, measurer.values, monitor)
    tables = JobTables(dict(zip(plan.config.data.by, plan.models.values, strict=True)))
    alarms = [alarm for study in studies for alarm in study.alarms()]
    rules, joint = rules_of(plan.config.gate), [name for study in studies for name in study.joint]
    for study in studies:
        rules = list(dict.fromkeys(study.judged_by(rules)))
    gate = Gate(summary, rules, alarms, Catalogue(COMPARED, joint, CALIBRATION, fates_counted))
    findings = Findings(tables, gate, plan.bootstrap.level, COMPARED)
    recorder = _Recorder(measurer, findings, comparer, references, fits)
    advance = monitor.task("measure", sum(map(len, plan.slicings)))

    def add(run: list[Slice]) -> None:
        recorder.add_run(run)
        advance(len(run))

    # Tables are sorted at the end, so runs that share no state can be measured in any order.
    runs = list(_runs(summary))
    has_others = compute.has_others(plan, compute.metrics_of(plan, False))
    is_serial = plan.keeps.rows or studies or references or has_others or gate.is_pooled
    is_serial = is_serial or plan.device.type != "cpu" or len(runs) < 4
    fold([iter(runs)], add, 1 if is_serial else torch.get_num_threads())
    _add_empty_slices(measurer, findings, monitor)
    add_account(summary, studies, tables)
    if fits:
        _add_calibrators(findings, fits, plan, studies)
    for study in studies:
        study.conclude(findings)
    if if_credited and gate.doubt_where_unlike(if_credited):
        monitor.warn(
            "Some abstentions have a successful outcome, and the gate depends on what that means. "
            "If handing off was the right action, set abstention.credit_handoffs=true. If only the "
            "answer withheld was right, set it to false."
        )
    gate.write(tables.gates, plan.source.name)
    monitor.warn(*recorder.cautions.warnings(), *gate.warnings())
    monitor.notes += recorder.cautions.notes()
    return tables, gate


def _runs(summary: SummaryView) -> Iterator[list[Slice]]:
    """Consecutive slices of a slicing that have the same calibrators."""
    bootstrap, bins = summary.plan.bootstrap, sum(summary.plan.config.binning.bins)
    most = max(1, _REPLICATES_AT_ONCE // (max(bins, 16) * max(bootstrap.resamples, 256)))

    def alike(numbered: tuple[int, Slice]) -> object:
        number, where = numbered
        return where.slicing, where.code - number, where.code // most, summary.fitted[where.model]

    for _, run in itertools.groupby(enumerate(summary.slices()), alike):
        slices = [where for _, where in run]
        yield from ([one] for one in slices) if bootstrap.is_exact else [slices]


class _Recorder:
    """Measures runs of slices, and hands each figure to all that use it."""

    def __init__(
        self,
        measurer: Measurer,
        findings: Findings,
        comparer: Comparer | None,
        references: References | None,
        fits: Calibrators | None,
    ) -> None:
        self._references, self._curves = references, dict[int, Floats]()
        self._measurer, self._findings, self._comparer = measurer, findings, comparer
        self._summary, self._fits, self._gate = measurer.summary, fits, findings.gate
        self.cautions, self._margins = Cautions(self._summary.plan), None
        if self._gate.has_margins:
            self._margins = Margins(self._summary, comparer, findings, COMPARED)

    def add_run(self, run: Sequence[Slice]) -> None:
        summary, studies = self._summary, self._measurer.studies
        calibrators = sorted(summary.calibrators_of(run[0].model), key=lambda one: one != NONE)
        together = summary.of(run if len(run) > 1 else run[0])
        shared = self._add(together, calibrators, compute.of_many_slices)
        for values in shared.values():
            self.cautions.see(together, values)
        self._add_units(together, calibrators)
        has_others = compute.has_others(summary.plan, self._measurer.metrics(run[0]))
        if not (studies or self._comparer or self._references or self._margins or has_others):
            return
        for at, where in enumerate(run):
            part = summary.of(where) if len(run) > 1 else together
            others = self._add(part, calibrators, functools.partial(_with_studies, studies))
            for rank, calibrator in enumerate(calibrators):
                values = shared.get(calibrator, {})
                if len(run) > 1:
                    values = {key: value.at(at) for key, value in values.items()}
                values = values | others.get(calibrator, {})
                for study in studies:
                    study.note(part, calibrator, values)
                self._gate.advice.note(where, calibrator, values)
                self._compare(part, calibrator, rank, values)

    def _add(
        self, part: SliceView, calibrators: Sequence[Calibrator], values_of: compute.Computation
    ) -> dict[Calibrator, MetricValues]:
        findings, metrics = self._findings, self._measurer.metrics(part.slice)
        plain = UncalibratedSide(part, calibrators, self._fits, self._curves)

        def on_bins(calibrator: Calibrator, rank: int, bins: Bins, values: MetricValues) -> None:
            findings.add_bins(part.where, calibrator, rank, bins)
            plain.see(calibrator, bins)
            self._gate.pools.add(part, calibrator, bins, values)

        by_calibrator: dict[Calibrator, MetricValues] = {}
        for rank, calibrator in enumerate(calibrators):
            sees = functools.partial(on_bins, calibrator, rank)
            values = values_of(
                part, calibrator, metrics, sees if part.plan.kind.has_confidence else None
            )
            if not values:
                continue
            by_calibrator[calibrator] = values
            again = functools.partial(self._measurer.recompute, calibrator)
            findings.add(part.where, calibrator, values, part.sample, again, rank=rank)
            if calibrator != NONE and NONE in by_calibrator:
                theirs = plain.against(values, by_calibrator[NONE])
                against = {"compared": "calibrator", "baseline": NONE.name, "n": part.sample.rows}
                findings.add_differences(part.where, calibrator, rank, values, theirs, **against)
        return by_calibrator

    def _add_units(self, part: SliceView, calibrators: Sequence[Calibrator]) -> None:
        """Counts of units, so that the gate's `rows_needed` can be stated in units."""
        if part.bootstrap.clustered and part.plan.config.is_gated() and calibrators:
            units = {MetricKey("units"): MetricValue(part.sample.units)}
            self._findings.add(
                part.where, calibrators[0], units, part.sample, rank=len(calibrators)
            )

    def _compare(
        self, part: SliceView, calibrator: Calibrator, rank: int, values: MetricValues
    ) -> None:
        paired = self._comparer.pair(part, calibrator, values) if self._comparer else None
        if paired:
            against = {"compared": "model", "baseline": paired.baseline, "n": paired.sample.rows}
            self._findings.add_differences(
                part.slice, calibrator, rank, paired.ours, paired.theirs, paired.lacking, **against
            )
            self.cautions.see_difference(paired.sample, paired.ours, paired.theirs)
        for where, theirs in self._references.of(part, calibrator) if self._references else ():
            against = {"compared": "slice", "baseline": where.value, "n": part.sample.rows}
            self._findings.add_differences(part.slice, calibrator, rank, values, theirs, **against)
        if self._margins:
            self._margins.check(part, calibrator, rank, values, paired)


def _add_empty_slices(measurer: Measurer, findings: Findings, monitor: Monitor) -> None:
    """Slices with no scored row. One whose rows abstained or went unanswered has an accuracy."""
    summary, plan = measurer.summary, measurer.summary.plan
    for whole in itertools.filterfalse(summary.rows_in, plan.slicings[0].slices):
        monitor.warn(f"No rows{plan.models.describe(whole.model)} are left to evaluate.")
    for where in summary.account.empty_slices():
        findings.gate.note_empty_slice(where)
    if not (plan.has_attempts and "accuracy" in plan.config.metrics):
        return
    for where in itertools.filterfalse(summary.rows_in, summary.blanks):
        for calibrator in summary.calibrators_of(where.model):
            attempts = Attempts(summary.of(where), calibrator)
            values = {MetricKey("accuracy"): ACCURACY_OF_ATTEMPTS.compute(attempts)}
            findings.add(where, calibrator, values, attempts.sample)


def _add_calibrators(
    findings: Findings, fits: Calibrators, plan: Plan, studies: Sequence[Study]
) -> None:
    assert plan.fitted is not None
    for model, value in (
        temperatures(fits.temperature, plan) if "temperature" in fits.by_name else ()
    ):
        values = {MetricKey("temperature"): value}
        findings.add(Slice(model), Calibrator("temperature"), values, always_binds=True)
    split = plan.config.split
    fitted_on = {"path": plan.fitted.reader.source.name, "column": f"{split.column}={split.fit}"}
    every = {(name, *at): fit for name, some in fits.by_name.items() for at, fit in some.items()}
    for key, more in (item for study in studies for item in study.stored().items()):
        if fits.temperature.in_use[key[1:]]:  # `none` has a row only for these
            fit = every.get(key, Fit({}, int(fits.temperature.valid[key[1:]])))
            every[key] = fit._replace(parameters=fit.parameters | more)
    named = getattr(plan.config.data, str(plan.kind.role), None)
    is_in_file_order = isinstance(named, list) and follow_the_file(named, plan.source_columns)
    classes = {"columns": plan.source_columns} if is_in_file_order else {}
    for (name, model, column), fit in every.items():
        findings.tables.calibrators.add(
            model=model,
            calibrator=name,
            fitted_on=fitted_on.get(plan.method, "other folds" if column else "all rows"),
            held_out_fold=plan.fold_names[column - 1] if column else None,
            n=fit.rows,
            parameters=json.dumps(classes | fit.parameters),
            converged=fit.converged,
            at_bound=fit.at_bound,
        )
