"""One job, from its source to its tables."""

import dataclasses

import pyarrow as pa

from calsweep import account, devices
from calsweep.compare.baseline import Baseline, Comparer
from calsweep.config import narrow
from calsweep.config.schema import Config
from calsweep.fit.calibrators import fit_calibrators
from calsweep.kernels.check import require_sound
from calsweep.measure import check_size, measure
from calsweep.metrics.gauge import Gauge
from calsweep.metrics.temperature import read_temperatures
from calsweep.monitor import Monitor
from calsweep.read.dataset import Dataset, open_dataset
from calsweep.read.inputs import Inputs
from calsweep.read.layout import find_layout
from calsweep.read.opening import forget_parsed
from calsweep.read.unanswered import as_answered
from calsweep.results.tables import JobTables
from calsweep.score import score_rows
from calsweep.studies import STUDIES
from calsweep.studies.study import Context, Study

_MANY_ROWS = 5_000_000


@devices.torch_as_it_starts()
@devices.within_the_given_cores()
def run_job(inputs: Inputs, config: Config, monitor: Monitor) -> JobTables:
    started = account.now()
    context, studies, gauge = _up_to_scores(inputs, config, monitor)
    with monitor.stage("measure"):
        tables = measure(context, studies, gauge, _comparer(inputs, gauge, config, monitor))
    row = account.done_job(config, context)
    tables.jobs.add(started=started, fingerprint=inputs.fingerprint, **row)
    return tables


def _up_to_scores(
    inputs: Inputs, config: Config, monitor: Monitor
) -> tuple[Context, list[Study], Gauge]:
    """The stages that a baseline goes through too."""
    with monitor.stage("read"):
        dataset, config = _read(inputs, config, monitor)
        slices = check_size(dataset, config)
    with monitor.stage("fit"):
        fits = fit_calibrators(dataset, config, monitor)
        temperatures = read_temperatures(fits, config)
    with monitor.stage("score"):
        rows = score_rows(dataset, fits, config, monitor)
        context = Context(dataset, fits, rows, config, monitor, slices, temperatures)
        studies = [study(context) for name, study in STUDIES.items() if name in config.studies]
    return context, studies, Gauge(rows, config, dataset.to_evaluate.predictions.device, studies)


def _read(inputs: Inputs, config: Config, monitor: Monitor) -> tuple[Dataset, Config]:
    """The key columns, and the config as far as the source allows it."""
    source = inputs.source
    device = devices.choose_device(config.device, source.resident)
    layout = as_answered(source, find_layout(source, config), config)
    config = narrow.to_columns(config, source, layout, monitor)
    fit_source = inputs.fit_source if config.fits_any() else None
    dataset = open_dataset(source, fit_source, layout, config, device, monitor)
    _vet_device(dataset, config, monitor)
    if source.rows > _MANY_ROWS:  # Arrow would keep what the key columns took
        pa.default_memory_pool().release_unused()
    return dataset, narrow.to_rows(config, dataset.to_evaluate, monitor)


def _vet_device(dataset: Dataset, config: Config, monitor: Monitor) -> None:
    for predictions, _, _ in filter(None, (dataset.to_evaluate, dataset.to_fit)):
        if predictions.device.type == "cuda":
            require_sound(predictions.device, predictions.stored_dtype, predictions.layout.classes)
    if config.device == "auto" and devices.overlooked_gpu():
        monitor.warn(f"Ran on the CPU: {devices.why_no_gpu()}. Or set device=cpu.")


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
        found = _baseline[key] = Baseline(_up_to_scores(other, config, Monitor())[-1], config)
    return Comparer(gauge, found, config, monitor)
