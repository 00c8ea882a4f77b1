"""One job, from its source to its tables."""

import contextlib
import dataclasses
import datetime
import json
from collections.abc import Iterator
from typing import Any

import pyarrow as pa
import torch

from calsweep import devices, machine, resume
from calsweep.compare.baseline import Baseline, Comparer
from calsweep.config import narrow
from calsweep.config.schema import Config
from calsweep.errors import counted
from calsweep.fit.calibrators import fit_calibrators
from calsweep.inputs import Inputs
from calsweep.kernels.check import require_sound
from calsweep.measure import measure, plan_slices
from calsweep.metrics.temperature import read_temperatures
from calsweep.monitor import Monitor
from calsweep.read.dataset import Dataset, open_dataset
from calsweep.read.layout import find_layout
from calsweep.read.opening import forget_parsed
from calsweep.read.unanswered import as_answered
from calsweep.readings import Gauge
from calsweep.results.tables import JobTables
from calsweep.score import score_rows
from calsweep.studies import STUDIES
from calsweep.studies.study import Context, Study

_MANY_ROWS = 5_000_000


@contextlib.contextmanager
def _torch_as_it_starts() -> Iterator[None]:
    """A caller's modes belong to its own thread, and worker threads would not share them."""
    on_host = torch.get_default_device().type == "cpu"
    with torch.inference_mode(False), contextlib.nullcontext() if on_host else torch.device("cpu"):
        yield


@contextlib.contextmanager
def _within_the_given_cores() -> Iterator[None]:
    """torch and Arrow count the node's cores, whatever Slurm or a container allows."""
    pools = (torch.get_num_threads(), torch.set_num_threads), (pa.cpu_count(), pa.set_cpu_count)
    with contextlib.ExitStack() as afterwards:
        for threads, set_threads in pools:
            if threads > (cores := machine.cores()):
                set_threads(cores)
                afterwards.callback(set_threads, threads)
        yield


@_torch_as_it_starts()
@_within_the_given_cores()
def run_job(inputs: Inputs, config: Config, monitor: Monitor) -> JobTables:
    started = _now()
    context, studies, gauge = _score(inputs, config, monitor)
    with monitor.stage("measure"):
        tables = measure(context, studies, gauge, _comparer(inputs, gauge, config, monitor))
    tables.jobs.add(
        status="done",
        started=started,
        fingerprint=inputs.fingerprint,
        **_settings(config, gauge.rows.layout.chosen),
        **_account(context),
    )
    return tables


def _score(inputs: Inputs, config: Config, monitor: Monitor) -> tuple[Context, list[Study], Gauge]:
    source = inputs.source
    with monitor.stage("read"):
        device = devices.choose_device(config.device, source.resident)
        layout = as_answered(source, find_layout(source, config), config)
        config = narrow.to_columns(config, source, layout, monitor)
        fit_source = inputs.fit_source if config.fits_any() else None
        dataset = open_dataset(source, fit_source, layout, config, device, monitor)
        config = narrow.to_rows(config, dataset.to_evaluate, monitor)
        slices = plan_slices(dataset, config)
        _vet_device(dataset, config, monitor)
        if source.rows > _MANY_ROWS:  # Arrow would keep what the key columns took
            pa.default_memory_pool().release_unused()
    with monitor.stage("fit"):
        fits = fit_calibrators(dataset, config, monitor)
        temperatures = read_temperatures(fits, config)
    with monitor.stage("score"):
        rows = score_rows(dataset, fits, config, monitor)
        context = Context(dataset, fits, rows, config, monitor, slices, temperatures)
        studies = [study(context) for name, study in STUDIES.items() if name in config.studies]
    return context, studies, Gauge(rows, config, device, studies)


# A sweep's jobs mostly share their baseline, so the last one stays for the next.
_baseline: dict[object, Baseline] = {}


def forget_inputs() -> None:
    """Let go of what was kept from one job for the next."""
    _baseline.clear()
    forget_parsed()


def _comparer(inputs: Inputs, gauge: Gauge, config: Config, monitor: Monitor) -> Comparer | None:
    if config.compare.baseline is None or inputs.is_baseline:
        return None
    if (other := inputs.baseline) is None:
        return Comparer(gauge, None, config, monitor)
    settings = dataclasses.replace(config, data=dataclasses.replace(config.data, path=None))
    key = other.source.name, other.fingerprint, repr(settings)
    if (found := _baseline.get(key)) is None:
        _baseline.clear()
        found = _baseline[key] = Baseline(_score(other, config, Monitor())[-1], config)
    return Comparer(gauge, found, config, monitor)


def failed_job(config: Config, error: str) -> JobTables:
    tables = JobTables({})
    tables.jobs.add(status="failed", error=error, warnings=[], started=_now(), **_settings(config))
    return tables


def _vet_device(dataset: Dataset, config: Config, monitor: Monitor) -> None:
    for predictions, _, _ in filter(None, (dataset.to_evaluate, dataset.to_fit)):
        if predictions.device.type == "cuda":
            require_sound(predictions.device, predictions.stored_dtype, predictions.layout.classes)
    if config.device == "auto" and devices.overlooked_gpu():
        monitor.warn(f"Ran on the CPU: {devices.why_no_gpu()}. Or set device=cpu.")


def _now() -> datetime.datetime:
    return datetime.datetime.now(datetime.UTC)


def _settings(config: Config, role: str | None = None) -> dict[str, Any]:
    return {
        "config": resume.recorded_config(config, role),
        "versions": json.dumps(machine.versions()),
    }


def _account(context: Context) -> dict[str, Any]:
    """What the job read, and what became of each row."""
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
