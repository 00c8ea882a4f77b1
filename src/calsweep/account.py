"""A job's row of the table `jobs`: how it was set up, and what became of each row."""

import datetime
import json
from typing import Any

import torch

from calsweep import machine
from calsweep.config import record
from calsweep.config.schema import Config
from calsweep.errors import counted
from calsweep.results.tables import JobTables
from calsweep.studies.study import Context


def now() -> datetime.datetime:
    return datetime.datetime.now(datetime.UTC)


def done_job(config: Config, context: Context) -> dict[str, Any]:
    """`config` is as it was given, before it was fitted to the source."""
    return {"status": "done", **_settings(config, context.rows.layout.chosen), **_counts(context)}


def failed_job(config: Config, error: str) -> JobTables:
    tables = JobTables({})
    tables.jobs.add(status="failed", error=error, warnings=[], started=now(), **_settings(config))
    return tables


def _settings(config: Config, role: str | None = None) -> dict[str, Any]:
    return {
        "config": record.recorded_config(config, role),
        "versions": json.dumps(machine.versions()),
    }


def _counts(context: Context) -> dict[str, Any]:
    dataset, rows, monitor = context.dataset, context.rows, context.monitor
    fits = context.fits.temperature if context.fits else None
    predictions, evaluated, dropped = dataset.to_evaluate
    source, layout, used = predictions.source, predictions.layout, len(evaluated) + dropped
    dropped += rows.dropped
    if fits and dataset.to_fit and dataset.method == "column":
        used, dropped = used + len(fits.keys), dropped + fits.dropped
    if fits and dataset.to_fit and dataset.method == "path":
        fit_source = dataset.to_fit.predictions.source
        if in_fit_source := dataset.to_fit.dropped + fits.dropped:
            monitor.warn(f"Dropped {counted(in_fit_source, 'invalid row')} of {fit_source.name}.")
        if fit_source.fingerprint == source.fingerprint:
            monitor.warn(
                "split.fit_path is the evaluated source, so calibrated figures flatter it."
            )
    if dropped:
        monitor.warn(f"Dropped {counted(dropped, 'invalid row')} of {source.rows:,}.")
    return {
        "warnings": monitor.warnings,
        "input_kind": layout.kind,
        "target": layout.target,
        "classes": None if layout.role == "confidence" else predictions.classes,
        "rows_read": source.rows,
        "rows_ignored": source.rows - used,
        "rows_dropped": dropped,
        "rows_fitted": int(fits.rows[fits.fitted, 0].sum()) if fits else 0,
        "rows_evaluated": len(rows.keys),
        "device": str(predictions.device),
        "threads": torch.get_num_threads(),
        **{f"seconds_{stage}": seconds for stage, seconds in monitor.seconds.items()},
    }
