"""Every calibrator of a job, for each model: on all its fit rows, and without each fold."""

from dataclasses import dataclass

import numpy as np
from torch import Tensor

from calsweep.config.schema import Config
from calsweep.fit.curves import CURVES, Fit, Parameters, Stated
from calsweep.fit.maps import Uncalibrated
from calsweep.fit.temperature import TemperatureFits, fit_temperatures, learns_from
from calsweep.fit.vector import fit_vectors
from calsweep.monitor import Monitor
from calsweep.read.coded import rows_by_code
from calsweep.read.dataset import Dataset
from calsweep.read.predictions import Batch

Fits = dict[tuple[int, int], Fit]  # by model, and by 0 for all rows or 1 + the fold left out


@dataclass(frozen=True)
class Calibrators:
    temperature: TemperatureFits  # always fitted, as its passes also screen the fit rows
    by_name: dict[str, Fits]

    def by_group(self, name: str) -> list[Parameters | None]:
        """What each group of evaluated rows is scored with: never a fit that saw it."""
        models, columns = self.temperature.betas.shape
        wanted = ((model, fit) for model in range(models) for fit in range(columns > 1, columns))
        return [
            found.parameters if (found := self.by_name[name].get(key)) else None for key in wanted
        ]


def fit_calibrators(dataset: Dataset, config: Config, monitor: Monitor) -> Calibrators | None:
    if (part := dataset.to_fit) is None:
        return None
    temperature = fit_temperatures(dataset, part, config, monitor)
    fits = {"temperature": _as_fits(temperature)}
    if "vector" in config.calibrators:
        fits["vector"] = fit_vectors(dataset, temperature, monitor)
    if curves := [name for name in config.calibrators if name in CURVES]:
        fits |= _fit_curves(curves, dataset, temperature, config, monitor)
    if part.predictions is not dataset.to_evaluate.predictions:
        part.predictions.stream.release()
    for name in [name for name in fits if name != "temperature"]:
        _warn(name, fits[name], dataset, monitor)
    return Calibrators(
        temperature, {name: fits[name] for name in config.calibrators if name in fits}
    )


def _as_fits(found: TemperatureFits) -> Fits:
    return {
        (at[0], at[1]): Fit(
            {"temperature": 1 / found.betas[at]},
            int(found.rows[at]),
            bool(found.converged[at]),
            bool(found.at_bound[at]),
        )
        for at in map(tuple, np.argwhere(found.in_use).tolist())
    }


def _fit_curves(
    names: list[str], dataset: Dataset, screened: TemperatureFits, config: Config, monitor: Monitor
) -> dict[str, Fits]:
    assert dataset.to_fit is not None
    predictions, keys, _ = dataset.to_fit
    form, columns = predictions.form, np.empty((3, len(keys)))

    def visit(batch: Batch) -> tuple[None, Tensor]:
        scores = form.stored_scores(batch.prepared, batch.labels)
        seen = Uncalibrated(form, batch.prepared, batch.lengths, scores.confidence[0])
        chosen, stated, _ = seen.split()
        columns[:, batch.at] = *stated, (chosen[:, 0] == batch.labels).cpu().numpy()
        return None, scores.invalid

    _, dropped = predictions.scan(keys, visit, monitor, "fit curves", again=True)
    weight = np.ones(len(keys)) if keys.weight is None else keys.weight
    learns = learns_from(keys, dataset) & ~dropped
    of_model = rows_by_code(keys.model, dataset.models.size)
    fits: dict[str, Fits] = {name: {} for name in names}
    for model, column in np.argwhere(screened.in_use).tolist():
        rows = of_model[model][learns[column, of_model[model]]]
        confidence, log_odds, outcome = columns[:, rows]
        for name in names:
            fit = CURVES[name].fit(Stated(confidence, log_odds), outcome, weight[rows], config)
            fits[name][model, column] = fit._replace(at_bound=fit.at_bound or not np.ptp(outcome))
    return fits


def _warn(name: str, fits: Fits, dataset: Dataset, monitor: Monitor) -> None:
    findings = {
        "goes to certainty, as its fit rows are all alike or can be told apart without error": [
            model for (model, _), fit in fits.items() if fit.at_bound
        ],
        "did not converge": [model for (model, _), fit in fits.items() if not fit.converged],
    }
    for finding, models in findings.items():
        for model in dict.fromkeys(models):
            monitor.warn(f"The calibrator {name}{dataset.models.describe(model)} {finding}.")
