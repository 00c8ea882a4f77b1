"""From a summary to result rows: every slice × calibrator × binning × metric."""

import functools
import itertools
import json
from collections.abc import Iterator, Sequence

from calsweep.bootstrap import Bootstrap
from calsweep.compare.baseline import Baseline, Comparer
from calsweep.fit.calibrators import Calibrators
from calsweep.fold import fold
from calsweep.gate.findings import Findings
from calsweep.gate.verdicts import Gate
from calsweep.keys.slices import Slice
from calsweep.lazy import torch
from calsweep.metrics import METRICS, compute
from calsweep.metrics.estimate import MetricKey, MetricValues
from calsweep.metrics.temperature import temperatures
from calsweep.monitor import Monitor
from calsweep.plan import Plan
from calsweep.results.tables import JobTables
from calsweep.studies import STUDIES
from calsweep.summary.rows import NONE, Calibrator
from calsweep.tally.view import SliceView, SummaryView

_FEWEST_IN_TAIL = 5  # replicates beyond each end of an interval
_REPLICATES_AT_ONCE = 1 << 20  # slices × bins × resamples, so that they stay in the CPU's cache
_BETTER = {name: metric.better for name, metric in METRICS.items()} | {
    name: better for study in STUDIES.values() for name, better in study.compared.items()
}


class Measurer:
    """The metrics and studies of one summary."""

    def __init__(self, summary: SummaryView, monitor: Monitor) -> None:
        self.summary, names = summary, summary.plan.config.studies
        self.studies = [study(summary, monitor) for name, study in STUDIES.items() if name in names]
        self._replaced = {name for study in self.studies for name in study.replaces}

    def metrics(self, where: Slice) -> compute.Metrics:
        every = compute.metrics_of(self.summary.plan, where.is_whole)
        return {name: metric for name, metric in every.items() if name not in self._replaced}

    def values(self, part: SliceView, calibrator: Calibrator) -> MetricValues:
        return compute.of_slice(part, calibrator, self.metrics(part.slice), self.studies)

    def recompute(
        self, calibrator: Calibrator, where: Slice, name: str, bootstrap: Bootstrap
    ) -> MetricValues:
        """One metric alone, for the gate."""
        metrics = {name: METRICS[name]} if name in self.metrics(where) else {}
        owners = [study for study in self.studies if name in study.metrics]
        return compute.of_slice(self.summary.of(where, bootstrap), calibrator, metrics, owners)


def measure(
    summary: SummaryView, fits: Calibrators | None, baseline: Baseline | None, monitor: Monitor
) -> JobTables:
    """`baseline` is the one in another source, if there is one."""
    plan, measurer = summary.plan, Measurer(summary, monitor)
    studies, bootstrap, comparer = measurer.studies, plan.bootstrap, None
    if baseline or plan.compares_within:
        comparer = Comparer(summary, measurer.values, baseline, monitor)
    tables = JobTables(dict(zip(plan.config.data.by, plan.models.values, strict=True)))
    alarms = [alarm for study in studies for alarm in study.alarms()]
    gate = Gate(plan, alarms, [metric for study in studies for metric in study.joint])
    findings = Findings(tables, gate, bootstrap.level, _BETTER)
    if 0 < bootstrap.resamples * (1 - bootstrap.level) / 2 < _FEWEST_IN_TAIL - 1e-9:
        monitor.warn(
            f"{bootstrap.resamples:,} resamples are too few to place the ends of intervals at the "
            f"level {bootstrap.level:g}. Raise bootstrap.resamples."
        )
    advance = monitor.task("measure", sum(map(len, plan.slicings)))

    def add(run: list[Slice]) -> None:
        _add_run(findings, measurer, comparer, run)
        advance(len(run))

    # Tables are sorted at the end, so runs that share no state can be measured in any order.
    runs = list(_runs(summary))
    has_others = compute.has_others(plan, compute.metrics_of(plan, False))
    is_serial = plan.keeps.rows or studies or has_others or plan.device.type != "cpu"
    fold([iter(runs)], add, 1 if is_serial or len(runs) < 4 else torch.get_num_threads())
    _note_empty_slices(summary, gate, monitor)
    if fits:
        _add_calibrators(findings, fits, plan)
    for study in studies:
        study.conclude(findings)
    gate.write(tables.gates, plan.source.name)
    return tables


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


def _add_run(
    findings: Findings, measurer: Measurer, comparer: Comparer | None, run: Sequence[Slice]
) -> None:
    summary, metrics = measurer.summary, measurer.metrics(run[0])
    calibrators = sorted(summary.calibrators_of(run[0].model), key=lambda one: one != NONE)

    def add(part: SliceView, values_of: compute.Computation) -> dict[Calibrator, MetricValues]:
        by_calibrator: dict[Calibrator, MetricValues] = {}
        for rank, calibrator in enumerate(calibrators):
            on_bins = functools.partial(findings.add_bins, part.where, calibrator, rank)
            values = values_of(
                part, calibrator, metrics, on_bins if summary.plan.kind.has_confidence else None
            )
            if not values:
                continue
            by_calibrator[calibrator] = values
            again = functools.partial(measurer.recompute, calibrator)
            findings.add(part.where, calibrator, values, part.sample, again, rank=rank)
            if calibrator != NONE and NONE in by_calibrator:
                plain = {key: v for key, v in by_calibrator[NONE].items() if key.metric in METRICS}
                against = {"compared": "calibrator", "baseline": NONE.name, "n": part.sample.rows}
                findings.add_differences(part.where, calibrator, rank, values, plain, **against)
        return by_calibrator

    def with_studies(
        part: SliceView, calibrator: Calibrator, metrics: compute.Metrics, on_bins: compute.OnBins
    ) -> MetricValues:
        values = compute.of_one_slice(part, calibrator, metrics, on_bins)
        for study in measurer.studies:
            values |= study.compute(part, calibrator)
        return values

    together = summary.of(run if len(run) > 1 else run[0])
    shared = add(together, compute.of_many_slices)
    if not (measurer.studies or comparer or compute.has_others(summary.plan, metrics)):
        return
    for at, where in enumerate(run):
        part = summary.of(where) if len(run) > 1 else together
        others = add(part, with_studies)
        for rank, calibrator in enumerate(calibrators):
            values = shared.get(calibrator, {})
            values = (
                {key: value.at(at) for key, value in values.items()} if len(run) > 1 else values
            )
            values = values | others.get(calibrator, {})
            for study in measurer.studies:
                study.note(part, calibrator, values)
            if comparer and (paired := comparer.pair(part, calibrator, values)):
                against = {"compared": "model", "baseline": paired.baseline, "n": paired.rows}
                findings.add_differences(
                    where, calibrator, rank, paired.ours, paired.theirs, **against
                )


def _note_empty_slices(summary: SummaryView, gate: Gate, monitor: Monitor) -> None:
    plan = summary.plan
    for whole in itertools.filterfalse(summary.rows_in, plan.slicings[0].slices):
        monitor.warn(f"No rows{plan.models.describe(whole.model)} are left to evaluate.")
    for slicing in plan.slicings[1:]:
        was_due = plan.evaluated.census.slices[slicing.number].counts > 0
        for where in itertools.filterfalse(summary.rows_in, slicing.slices):
            # The judges' items with no label are there to be voted on.
            if was_due[where.code] or "judges" not in plan.config.studies:
                gate.lose(where)


def _add_calibrators(findings: Findings, fits: Calibrators, plan: Plan) -> None:
    assert plan.fitted is not None
    for model, value in (
        temperatures(fits.temperature, plan) if "temperature" in fits.by_name else ()
    ):
        values = {MetricKey("temperature"): value}
        findings.add(Slice(model), Calibrator("temperature"), values, always_binds=True)
    split = plan.config.split
    fitted_on = {"path": plan.fitted.reader.source.name, "column": f"{split.column}={split.fit}"}
    for name, by_model in fits.by_name.items():
        for (model, column), fit in by_model.items():
            findings.tables.calibrators.add(
                model=model,
                calibrator=name,
                fitted_on=fitted_on.get(plan.method, "other folds" if column else "all rows"),
                held_out_fold=plan.fold_names[column - 1] if column else None,
                n=fit.rows,
                parameters=json.dumps(fit.parameters),
                converged=fit.converged,
                at_bound=fit.at_bound,
            )
