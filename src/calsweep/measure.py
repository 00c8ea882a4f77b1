"""The sweep inside a job: every slice × calibrator × binning × metric, into result rows."""

import json
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from calsweep import binning, limits
from calsweep.bootstrap import Bootstrap, Sample
from calsweep.config.schema import Config
from calsweep.fit.temperature import TemperatureFits
from calsweep.metrics import METRICS
from calsweep.metrics.estimate import Estimate
from calsweep.metrics.temperature import estimate_temperature
from calsweep.metrics.within_bins import accuracy_limits
from calsweep.monitor import Monitor
from calsweep.read.dataset import Dataset
from calsweep.read.keys import Keys
from calsweep.results.tables import JobTables
from calsweep.score import Rows, Scored
from calsweep.slices import WHOLE, Slice, count_slices, each_slice
from calsweep.tally import Bins, Means, tally_bins

_FEWEST_IN_TAIL = 5  # replicates beyond each end of an interval


def plan_slices(dataset: Dataset, config: Config) -> int:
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
    dataset: Dataset,
    fits: TemperatureFits | None,
    rows: Rows,
    slices: int,
    config: Config,
    monitor: Monitor,
) -> JobTables:
    bootstrap = Bootstrap(
        config.bootstrap, bool(config.data.id), dataset.to_evaluate.predictions.device
    )
    tables = JobTables(dict(zip(config.data.by, dataset.models.values, strict=True)))
    if 0 < bootstrap.resamples * (1 - bootstrap.level) / 2 < _FEWEST_IN_TAIL - 1e-9:
        monitor.warn(
            f"{bootstrap.resamples:,} resamples are too few to place the ends of intervals at the "
            f"level {bootstrap.level:g}. Raise bootstrap.resamples."
        )
    widths = {
        is_identity: binning.equal_width(config.binning, edges)
        for is_identity, edges in ((True, rows.stored_edges), (False, binning.exact_edges))
    }
    advance, unseen = monitor.task("measure", slices), set(range(dataset.models.size))
    for each in each_slice(rows.keys, dataset.models.size, config.slices):
        sample = _sample(bootstrap, rows.keys, each)
        for calibrator, everywhere in rows.scored.items():
            if calibrator.name == "temperature" and not (fits and fits.fitted[each.model]):
                continue
            scored = Scored(*_take(everywhere, each))
            masses = binning.equal_mass(config.binning, scored.confidence, sample.weights)
            where = {"model": each.model, "slice_by": each.by, "slice": each.value}
            where |= {"calibrator": calibrator.name, "fixed_t": calibrator.fixed_t}
            _add_metrics(tables, Means(sample, scored, rows.worst_brier), config, where)
            for bins in tally_bins(sample, scored, widths[calibrator.is_identity] + masses):
                binned = where | {"scheme": bins.binning.scheme, "bins": bins.binning.bins}
                _add_metrics(tables, bins, config, binned)
                _add_bins(tables, bins, binned)
        unseen.discard(each.model)
        advance(1)
    for model in sorted(unseen):
        monitor.warn(f"No rows{dataset.of_model(model)} are left to evaluate.")
    if fits:
        _add_temperatures(tables, fits, bootstrap)
        _add_calibrators(tables, fits, dataset, config)
    return tables


def _sample(bootstrap: Bootstrap, keys: Keys, each: Slice) -> Sample:
    chosen = slice(None) if each.rows is None else each.rows
    return Sample(
        bootstrap, keys.unit[chosen], None if keys.weight is None else keys.weight[chosen]
    )


def _take(columns: Sequence[Tensor], each: Slice) -> Sequence[Tensor]:
    if each.rows is None:
        return columns
    rows = torch.from_numpy(each.rows).to(columns[0].device)
    return [column.index_select(0, rows) for column in columns]


def _add_metrics(
    tables: JobTables, tally: Means | Bins, config: Config, where: dict[str, Any]
) -> None:
    for name in config.metrics:
        if name in METRICS and isinstance(tally, METRICS[name].tally):
            estimate = METRICS[name].estimate(tally)
            tables.metrics.add(**where, metric=name, n=tally.sample.rows, **estimate._asdict())


def _add_bins(tables: JobTables, bins: Bins, where: dict[str, Any]) -> None:
    totals, (_, count, edges, _) = bins.observed, bins.binning
    columns = np.full((6, count), np.nan)  # NaN is written as null
    columns[:2] = 0
    columns[:4, bins.filled] = bins.counts, totals.weight, *(totals[1:] / totals.weight)
    if bins.sample.bootstrap.resamples:
        columns[4:, bins.filled] = accuracy_limits(bins)
    names = "n", "weight", "confidence", "accuracy", "ci_low", "ci_high"
    place = {"bin": np.arange(count), "low": edges[:-1], "high": edges[1:]}
    tables.bins.add(**where, **place, **dict(zip(names, columns, strict=True)))


def _add_temperatures(tables: JobTables, fits: TemperatureFits, bootstrap: Bootstrap) -> None:
    keys, used = fits.keys.where(fits.used), torch.from_numpy(fits.used).to(bootstrap.device)
    derivatives = [d if fits.used.all() else d[used] for d in (fits.slope, fits.curvature)]
    estimates = {
        model: Estimate(1 / fits.betas[model, 0]) for model in np.flatnonzero(fits.fitted).tolist()
    }
    for each in each_slice(keys, len(fits.betas), []):
        if bootstrap.resamples and fits.determined[each.model]:
            slope, curvature = _take(derivatives, each)
            beta, skew = fits.betas[each.model, 0], fits.skew[each.model]
            estimates[each.model] = estimate_temperature(
                beta, _sample(bootstrap, keys, each), slope, curvature, skew
            )
    where = {
        "calibrator": "temperature",
        "slice_by": WHOLE,
        "slice": WHOLE,
        "metric": "temperature",
    }
    for model, estimate in estimates.items():
        tables.metrics.add(model=model, **where, n=fits.rows[model, 0], **estimate._asdict())


def _add_calibrators(
    tables: JobTables, fits: TemperatureFits, dataset: Dataset, config: Config
) -> None:
    assert dataset.to_fit is not None
    split = config.split
    fitted_on = {
        "path": dataset.to_fit.predictions.source.name,
        "column": f"{split.column}={split.fit}",
    }
    for model in np.flatnonzero(fits.fitted).tolist():
        for column, fold in enumerate([None, *dataset.fold_names]):
            if not fits.in_use[model, column]:
                continue
            tables.calibrators.add(
                model=model,
                calibrator="temperature",
                fitted_on=fitted_on.get(dataset.method, "other folds" if column else "all rows"),
                held_out_fold=fold,
                n=fits.rows[model, column],
                parameters=json.dumps({"temperature": 1 / fits.betas[model, column]}),
                converged=fits.converged[model, column],
                at_bound=fits.at_bound[model, column],
            )
