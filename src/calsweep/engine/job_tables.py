"""The tables that describe a job, and not its figures: `jobs`, `account` and `calibrators`."""

import datetime
import json
from collections.abc import Sequence
from typing import Any

import numpy as np

from calsweep.calibrate.calibrators import Calibrators
from calsweep.calibrate.curves import Fit
from calsweep.config import record
from calsweep.core import machine
from calsweep.core.arrays import Floats
from calsweep.core.errors import counted, listing
from calsweep.core.monitor import Monitor
from calsweep.core.needs import Fate
from calsweep.core.settings import Config
from calsweep.data.keys import Role
from calsweep.data.keys.slices import Slice
from calsweep.data.kinds.class_columns import follow_the_file
from calsweep.data.passes import Passes
from calsweep.engine.unit_accuracy import accuracy_of_labelled
from calsweep.io.results.tables import JobTables
from calsweep.stats.account import DUE, Absent
from calsweep.stats.statistics.view import SummaryView
from calsweep.stats.summary import ALL
from calsweep.studies.study import Study


def now() -> datetime.datetime:
    return datetime.datetime.now(datetime.UTC)


def done_job(
    config: Config, summary: SummaryView, fits: Calibrators | None, passes: Passes, monitor: Monitor
) -> dict[str, Any]:
    """Make the row of a finished job. `config` is recorded as it was given, before any match."""
    plan, kind = summary.plan, summary.plan.kind
    has_hosts = len({site.host for site in plan.sites}) > 1
    devices = (f"{site.host}/{site.device}" if has_hosts else site.device for site in plan.sites)
    if config.origins.finds_id and plan.ids:
        _say_which_id(summary, monitor)
    decoder = {"decoder": ", ".join(sorted(passes.decoders))} if passes.decoders else {}
    formats = {name: version for one in plan.kinds for name, version in one.versions.items()}
    return {
        "status": "done",
        **_settings(config, kind.role, **decoder, **formats),
        **_counts(summary, fits, monitor),
        "warnings": monitor.warnings,
        "input_kind": kind.name,
        "target": kind.target,
        "classes": (passes.classes or kind.classes) if kind.has_classes else None,
        "device": ",".join(devices),
        "threads": sum(site.threads for site in plan.sites),
        **{f"seconds_{stage}": seconds for stage, seconds in monitor.seconds.items()},
    }


def failed_job(config: Config, error: str) -> JobTables:
    tables = JobTables({})
    tables.jobs.add(status="failed", error=error, warnings=[], started=now(), **_settings(config))
    return tables


def _say_which_id(summary: SummaryView, monitor: Monitor) -> None:
    """Name the column that data.id=auto found. Repeats widen the intervals, which may surprise."""
    ids, sizes = summary.plan.ids, summary.summary.graded.slicings[0].sizes
    examples = sizes.rows // summary.plan.source.rows_an_example
    said = f"data.id is taken to be {listing(ids)}"
    if (sizes.unit_sizes()[0] < examples).any():
        monitor.warn(
            f"{said}, as rows share its values. If they are independent, set data.id=null."
        )
    else:
        monitor.notes.append(f"{said}.")


def _settings(config: Config, role: str | None = None, **software: str) -> dict[str, Any]:
    versions = json.dumps(machine.versions() | software)
    return {"config": record.recorded_config(config, role), "versions": versions}


def _counts(summary: SummaryView, fits: Calibrators | None, monitor: Monitor) -> dict[str, int]:
    plan, temperature = summary.plan, fits and fits.temperature
    source, census = plan.source, plan.evaluated.census
    graded = census.rows[Role.EVALUATED] + (census.unlabelled if plan.has_judge else 0)
    dropped = census.rejected + summary.summary.graded.dropped
    if temperature and plan.method == "column":
        dropped += temperature.dropped
    if temperature and plan.fitted and plan.method == "path":
        fit_source = plan.fitted.reader.source
        if in_fit_source := plan.fitted.census.rejected + temperature.dropped:
            monitor.warn(f"Dropped {counted(in_fit_source, 'invalid row')} of {fit_source.name}.")
    if dropped:
        monitor.warn(f"Dropped {counted(dropped, 'invalid row')} of {source.rows:,}.")
    used = graded + census.rows[Role.FIT] + census.rejected
    return {
        "rows_read": source.rows,
        "rows_ignored": source.rows - used,
        "rows_dropped": dropped,
        "rows_fitted": temperature.rows[temperature.fitted, 0].sum() if temperature else 0,
        "rows_evaluated": graded - summary.summary.graded.dropped,
    }


def add_account(summary: SummaryView, studies: Sequence[Study], tables: JobTables) -> None:
    """Add the table `account`, if the job has a gate or any row was not scored."""
    plan, account = summary.plan, summary.account
    unlisted = plan.evaluated.census.unlisted
    if account.is_whole and not plan.gate.is_set and (unlisted is None or not unlisted.any()):
        return
    is_allowed_for = plan.needs.unlabelled and not plan.has_judge
    fates = [Fate.UNANSWERED, Fate.UNLABELLED] if is_allowed_for else [Fate.UNANSWERED]
    by_unit, is_by_unit = account.by_unit, plan.ids and plan.gate.is_set
    if is_by_unit and plan.needs.unlabelled and not (plan.is_fractional or plan.has_judge):
        stands_for = next((s.stands_for for s in studies if s.stands_for is not None), None)
        by_unit = accuracy_of_labelled(plan, summary.all_rows, stands_for)
        for whole in plan.slicings[0].slices:
            by_unit[0, whole.model] *= 1 - account.missing_of_its_own(whole, fates)
    own = (where for slicing in plan.slicings for where in slicing.slices)
    for where in [*own, *account.absent_slices()]:
        row = {f"rows_{fate}": rows for fate, rows in account.counts(where).items()}
        row["missing_share"] = account.missing(where, fates)
        if where.is_whole and unlisted is not None:  # they were not due
            row["rows_unlabelled"] += int(unlisted[where.model])
        if where.is_whole and is_by_unit:
            row |= _by_unit(summary, by_unit, where, row)
            if account.units is not None:
                row["units_due"] = account.units[where.model]
        tables.own("account").add(model=where.model, slice_by=where.by, slice=where.value, **row)


def _by_unit(
    summary: SummaryView, by_unit: Floats | None, whole: Slice, row: dict[str, Any]
) -> dict[str, Any]:
    """Count a model's units that were due, with its accuracy over them if not the plain one."""
    absent = summary.account.absences.get(whole.name, Absent())
    if by_unit is not None:
        accuracy, units = by_unit[:, whole.model]
        accuracy *= 1 - absent.share
        return {"units_due": units + absent.units, "accuracy_by_unit": accuracy}
    if summary.plan.evaluated.census.has_distinct_units:
        return {"units_due": row["rows_due"] - absent.rows + absent.units}
    rows = summary.all_rows.keys if summary.plan.keeps.rows else None
    if not rows:
        return {"units_due": summary.strata.get(ALL, summary).of(whole).sample.units + absent.units}
    is_due = (rows.model == whole.model) & rows.has_role(*DUE)
    return {"units_due": len(np.unique(rows.unit[is_due])) + absent.units}


def add_calibrators(
    tables: JobTables, fits: Calibrators, summary: SummaryView, studies: Sequence[Study]
) -> None:
    """Add a row for each fit, with what the studies store beside its parameters."""
    plan = summary.plan
    assert plan.fitted is not None
    split = plan.split
    fitted_on = {"path": plan.fitted.reader.source.name, "column": f"{split.column}={split.fit}"}
    every = {(name, *at): fit for name, some in fits.by_name.items() for at, fit in some.items()}
    for key, more in (item for study in studies for item in study.stored().items()):
        if fits.temperature.in_use[key[1:]]:  # `none` has a row only for these
            fit = every.get(key, Fit({}, int(fits.temperature.valid[key[1:]])))
            every[key] = fit._replace(parameters=fit.parameters | more)
    named = getattr(plan.kind.data, str(plan.kind.role), None)
    columns = list(plan.source.scores or plan.kind.columns)
    is_in_file_order = isinstance(named, list) and follow_the_file(named, columns)
    classes = {"columns": columns} if is_in_file_order else {}
    for (name, model, column), fit in every.items():
        if model in summary.biased or plan.evaluated.reader.gives_no_confidence[model]:
            continue  # it must not be applied
        tables.calibrators.add(
            model=model,
            calibrator=name,
            fitted_on=fitted_on.get(plan.method, "other folds" if column else "all rows"),
            held_out_fold=plan.fold_names[column - 1] if column else None,
            n=fit.rows,
            parameters=json.dumps(classes | fit.parameters),
            converged=fit.converged,
            at_bound=fit.at_bound,
        )
