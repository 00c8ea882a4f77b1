"""One job, from its source to its tables."""

import datetime
import functools
import hashlib
import importlib.metadata
import json
import platform
from typing import Any

from calsweep import machine
from calsweep.config import keys
from calsweep.config.schema import Config
from calsweep.errors import counted
from calsweep.fit.temperature import TemperatureFits, fit_temperatures
from calsweep.measure import measure, plan_slices
from calsweep.monitor import Monitor
from calsweep.read.dataset import Dataset, open_dataset
from calsweep.read.source import Source
from calsweep.results.tables import JobTables
from calsweep.score import Rows, score_rows

_LIBRARIES = ("calsweep", "torch", "numba", "numpy", "pyarrow", "polars", "scipy", "hydra-core")


def run_job(
    source: Source, fit_source: Source | None, config: Config, monitor: Monitor
) -> JobTables:
    begun = _beginning(config)
    with monitor.stage("read"):
        device = machine.choose_device(config.device)
        dataset = open_dataset(source, fit_source, config, device, monitor)
        slices = plan_slices(dataset, config)
    with monitor.stage("fit"):
        fits = fit_temperatures(dataset, config, monitor)
    with monitor.stage("score"):
        rows = score_rows(dataset, fits, config, monitor)
    with monitor.stage("measure"):
        tables = measure(dataset, fits, rows, slices, config, monitor)
    tables.jobs.add(status="done", **begun, **_account(dataset, fits, rows, monitor))
    return tables


def failed_job(config: Config, error: str) -> JobTables:
    tables = JobTables({})
    tables.jobs.add(status="failed", error=error, warnings=[], **_beginning(config))
    return tables


def _beginning(config: Config) -> dict[str, Any]:
    now = datetime.datetime.now(datetime.UTC)
    return {"config": json.dumps(keys.as_dict(config)), "versions": _versions(), "started": now}


@functools.cache
def _versions() -> str:
    versions = {name: importlib.metadata.version(name) for name in _LIBRARIES}
    return json.dumps({"python": platform.python_version(), **versions})


def _account(
    dataset: Dataset, fits: TemperatureFits | None, rows: Rows, monitor: Monitor
) -> dict[str, Any]:
    """What the job read, and what became of each row."""
    predictions, evaluated, dropped = dataset.to_evaluate
    source, layout, used = predictions.source, predictions.layout, len(evaluated) + dropped
    dropped += rows.dropped
    fingerprints = [source.fingerprint]
    if fits and dataset.to_fit and dataset.method == "column":
        used, dropped = used + len(fits.keys), dropped + fits.dropped
    if fits and dataset.to_fit and dataset.method == "path":
        fit_source = dataset.to_fit.predictions.source
        fingerprints.append(fit_source.fingerprint)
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
        "fingerprint": source.fingerprint
        and hashlib.sha256(str(fingerprints).encode()).hexdigest()[:32],
        "input_kind": layout.kind,
        "target": layout.target,
        "classes": None if layout.role == "confidence" else predictions.classes,
        "rows_read": source.rows,
        "rows_ignored": source.rows - used,
        "rows_dropped": dropped,
        "rows_fitted": int(fits.rows[fits.fitted, 0].sum()) if fits else 0,
        "rows_evaluated": len(rows.keys),
        "device": str(predictions.device),
        **{f"seconds_{stage}": seconds for stage, seconds in monitor.seconds.items()},
    }
