"""The sweep inside a job: every slice × calibrator × binning × metric, into result rows."""

import dataclasses
import functools
import json
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from calsweep import limits
from calsweep.compare.baseline import Comparer
from calsweep.config import schema
from calsweep.config.schema import Config
from calsweep.fit.calibrators import Calibrators
from calsweep.gate.findings import Findings
from calsweep.gate.verdicts import Gate, Subject
from calsweep.grouping.slices import Slice, SliceName, count_slices, each_slice
from calsweep.metrics import METRICS
from calsweep.metrics.estimate import Estimate, MetricKey, MetricValues
from calsweep.metrics.gauge import Gauge
from calsweep.metrics.within_bins import accuracy_limits
from calsweep.read.dataset import Dataset
from calsweep.read.keys import Keys
from calsweep.results.tables import JobTables
from calsweep.score import NONE, Calibrator
from calsweep.studies import STUDIES
from calsweep.studies.study import Context, Study
from calsweep.tally import Bins

_FEWEST_IN_TAIL = 5  # replicates beyond each end of an interval
_BETTER = {name: metric.better for name, metric in METRICS.items()} | {
    name: better for study in STUDIES.values() for name, better in study.compared.items()
}


def check_size(dataset: Dataset, config: Config) -> int:
    """How many slices there will be. Refuses too many before any prediction is read."""
    predictions, keys, _ = dataset.to_evaluate
    count = count_slices(keys, dataset.models.size, config.slices, predictions.source.name)
    calibrators = len(config.calibrators) + len(config.temperatures)
    limits.enforce(
        count * calibrators * len(config.binning.scheme) * sum(config.binning.bins),
        limits.RESULT_ROWS,
        f"{predictions.source.name}: rows of the table `bins`",
        "Use fewer slices, temperatures or bins.",
    )
    return count


def measure(
    context: Context, studies: Sequence[Study], gauge: Gauge, comparer: Comparer | None
) -> JobTables:
    dataset, fits, rows, config, monitor, slices, temperatures = context
    bootstrap, reread = gauge.bootstrap, _rereader(gauge, studies, config)
    tables = JobTables(dict(zip(config.data.by, dataset.models.values, strict=True)))
    alarms = [alarm for study in studies for alarm in study.alarms()]
    joint = [metric for study in studies for metric in study.joint]
    gate = Gate(config, dataset.models.size, alarms, joint)
    findings = Findings(tables, gate, bootstrap.level)
    if 0 < bootstrap.resamples * (1 - bootstrap.level) / 2 < _FEWEST_IN_TAIL - 1e-9:
        monitor.warn(
            f"{bootstrap.resamples:,} resamples are too few to place the ends of intervals at the "
            f"level {bootstrap.level:g}. Raise bootstrap.resamples."
        )
    advance, unseen = monitor.task("measure", slices), set(range(dataset.models.size))
    for each in each_slice(rows.keys, dataset.models.size, config.slices):
        _add_slice(findings, each, gauge, studies, comparer, reread)
        unseen.discard(each.model)
        advance(1)
    for model in sorted(unseen):
        monitor.warn(f"No rows{dataset.models.describe(model)} are left to evaluate.")
    if config.is_gated() and (rows.dropped or dataset.rejected or dataset.unscored):
        for each in _lost_slices(dataset, rows.keys, config):
            gate.lose(each)
    for model, reading in temperatures.items():
        found = {MetricKey("temperature"): reading}
        findings.add(Slice.whole(model), Calibrator("temperature"), found, always_binds=True)
    if fits:
        _add_calibrators(tables, fits, dataset, config)
    for study in studies:
        study.conclude(gauge.tallier, findings)
    gate.write(tables.gates, rows.source)
    return tables


def _lost_slices(dataset: Dataset, kept: Keys, config: Config) -> list[Slice]:
    def slices(keys: Keys | None) -> dict[SliceName, Slice]:
        found = each_slice(keys, dataset.models.size, config.slices) if keys else []
        return {each.name: each for each in found if not each.is_whole}

    before, after = slices(dataset.to_evaluate.keys) | slices(dataset.rejected), slices(kept)
    if "judges" not in config.studies:  # their items with no label are there to be voted on
        before |= slices(dataset.unscored)
    return [each for name, each in before.items() if name not in after]


def _rereader(
    gauge: Gauge, studies: Sequence[Study], config: Config
) -> Callable[..., MetricValues]:
    """The gate asks for the figures of one slice one after another, so the last ones are kept."""
    last: dict[str, MetricValues] = {}

    def reread(
        each: Slice, calibrator: Calibrator, metric: str, bootstrap: schema.Bootstrap
    ) -> MetricValues:
        if (key := repr((each.name, calibrator, metric, bootstrap))) not in last:
            narrowed = dataclasses.replace(config, metrics=[metric], bootstrap=bootstrap)
            owners = [study for study in studies if metric in study.metrics]
            last.clear()
            last[key] = Gauge(gauge.rows, narrowed, gauge.bootstrap.device, owners).read(
                each, calibrator
            )
        return last[key]

    return reread


def _add_slice(
    findings: Findings,
    each: Slice,
    gauge: Gauge,
    studies: Sequence[Study],
    comparer: Comparer | None,
    reread: Callable[..., MetricValues],
) -> None:
    (tables, _, level), size, uncalibrated = findings, each.size(gauge.rows.keys), None
    for calibrator in sorted(gauge.rows.calibrators_of(each.model), key=lambda one: one != NONE):
        where = Subject(each, calibrator).columns
        readings = gauge.read(each, calibrator, functools.partial(_add_bins, tables, where))
        for study in studies:
            study.note(gauge.tallier, each, calibrator, readings)
        again = functools.partial(reread, each, calibrator)
        findings.add(each, calibrator, readings, gauge.tallier.sample(each), again)
        if calibrator == NONE:
            uncalibrated = {each: one for each, one in readings.items() if each.metric in METRICS}
        elif uncalibrated is not None:
            against = {"compared": "calibrator", "baseline": NONE.name, "n": size}
            _add_differences(tables, where | against, readings, uncalibrated, level)
        if comparer and (paired := comparer.pair(each, calibrator, readings)):
            against = {"compared": "model", "baseline": paired.baseline, "n": paired.rows}
            _add_differences(tables, where | against, paired.ours, paired.theirs, level)


def _add_differences(
    tables: JobTables, where: dict[str, Any], ours: MetricValues, theirs: MetricValues, level: float
) -> None:
    for figure in (each for each in ours if each in theirs and each.metric in _BETTER):
        estimate, rows = ours[figure].minus(theirs[figure]).estimate(level), ours[figure].rows
        own = where if rows is None else where | {"n": rows}
        verdict = _verdict(estimate, _BETTER[figure.metric])
        tables.comparisons.add(**own, **figure._asdict(), **estimate._asdict(), verdict=verdict)


def _verdict(difference: Estimate, better: str | None) -> str | None:
    if better is None or difference.ci_low is None or difference.ci_high is None:
        return None
    if difference.ci_low <= 0 <= difference.ci_high:
        return "inconclusive"
    return "better" if (difference.ci_low > 0) == (better == "higher") else "worse"


def _add_bins(tables: JobTables, where: dict[str, Any], bins: Bins) -> None:
    totals, (scheme, count, edges, _) = bins.observed, bins.binning
    columns = np.full((6, count), np.nan)  # NaN is written as null
    columns[:2] = 0
    columns[:4, bins.filled] = bins.counts, totals.weight, *(totals[1:] / totals.weight)
    if bins.sample.bootstrap.resamples:
        columns[4:, bins.filled] = accuracy_limits(bins)
    names = "n", "weight", "confidence", "accuracy", "ci_low", "ci_high"
    place = {
        "scheme": scheme,
        "bins": count,
        "bin": np.arange(count),
        "low": edges[:-1],
        "high": edges[1:],
    }
    tables.bins.add(**where, **place, **dict(zip(names, columns, strict=True)))


def _add_calibrators(
    tables: JobTables, fits: Calibrators, dataset: Dataset, config: Config
) -> None:
    assert dataset.to_fit is not None
    split = config.split
    fitted_on = {
        "path": dataset.to_fit.predictions.source.name,
        "column": f"{split.column}={split.fit}",
    }
    for name, own in fits.by_name.items():
        for (model, column), fit in own.items():
            tables.calibrators.add(
                model=model,
                calibrator=name,
                fitted_on=fitted_on.get(dataset.method, "other folds" if column else "all rows"),
                held_out_fold=dataset.fold_names[column - 1] if column else None,
                n=fit.rows,
                parameters=json.dumps(fit.parameters),
                converged=fit.converged,
                at_bound=fit.at_bound,
            )
