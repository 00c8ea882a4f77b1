"""Every calibrator of a job, for each model: on all its fit rows, and without each fold."""

from __future__ import annotations

import itertools
from dataclasses import dataclass

import numpy as np
import polars as pl

from calsweep.calibrate import fit_rows
from calsweep.calibrate.curves import CURVES, Fit, Fits, Parameters
from calsweep.calibrate.maps import on_device
from calsweep.calibrate.temperature import TemperatureFits, fit_temperatures
from calsweep.calibrate.vector import fit_vectors
from calsweep.core.lazy import torch
from calsweep.core.monitor import Monitor
from calsweep.core.needs import CONFIDENCE, EVERY_CLASS, ORDER, WHOLE_OUTCOMES, Offer
from calsweep.data.passes import Passes
from calsweep.stats.plan import Plan

# What each calibrator needs of the input.
CALIBRATORS: dict[str, tuple[Offer, ...]] = {
    "none": (),
    "temperature": (CONFIDENCE,),
    "fixed": (CONFIDENCE,),
    "vector": (CONFIDENCE, WHOLE_OUTCOMES, EVERY_CLASS),
    "platt": (ORDER,),
    "beta": (CONFIDENCE,),
    "isotonic": (ORDER,),
    "histogram": (CONFIDENCE,),
}


@dataclass(frozen=True)
class Calibrators:
    temperature: TemperatureFits  # always fitted, as its passes also screen the fit rows
    by_name: dict[str, Fits]

    def by_group(self, name: str, device: torch.device) -> list[Parameters | None]:
        """Give the parameters that score each group of rows: never of a fit that saw it."""
        models, columns = self.temperature.betas.shape
        wanted = range(1, columns) if columns > 1 else [0]
        fits = map(self.by_name[name].get, itertools.product(range(models), wanted))
        return [on_device(fit.parameters, device) if fit else None for fit in fits]


def fit_calibrators(plan: Plan, passes: Passes, monitor: Monitor) -> Calibrators:
    """Fit all of the plan's calibrators on the rows of `passes`."""
    names = [calibrator.name for calibrator in plan.calibrators if calibrator.is_fitted]
    temperature = fit_temperatures(plan, passes, monitor)
    fits: dict[str, Fits] = {}
    if "vector" in names:
        fits["vector"] = fit_vectors(plan, passes, temperature, monitor)
    curves = [name for name in names if name in CURVES]
    gridded = [n for n in curves if CURVES[n].is_smooth and fit_rows.suits_a_grid(plan, passes)]
    if gridded:
        fits |= _fit_curves(gridded, fit_rows.on_a_grid(plan, passes), temperature, plan)
    if others := [name for name in curves if name not in gridded]:
        fits |= _fit_curves(others, fit_rows.by_row(plan, passes, monitor), temperature, plan)
    for name in fits:
        _warn(name, fits[name], plan, monitor)
    fits["temperature"] = _as_fits(temperature)
    return Calibrators(temperature, {name: fits[name] for name in names})


def _as_fits(fits: TemperatureFits) -> Fits:
    def fit(*at: int) -> Fit:
        converged, at_bound = bool(fits.converged[at]), bool(fits.at_bound[at])
        return Fit({"temperature": 1 / fits.betas[at]}, int(fits.rows[at]), converged, at_bound)

    return {(model, i): fit(model, i) for model, i in np.argwhere(fits.in_use).tolist()}


def _fit_curves(
    names: list[str], stated: pl.DataFrame, temperature: TemperatureFits, plan: Plan
) -> dict[str, Fits]:
    fits: dict[str, Fits] = {name: {} for name in names}
    by_model = stated.partition_by("group", as_dict=True)
    for model, column in np.argwhere(temperature.in_use).tolist():
        rows = by_model[model,].filter(pl.col("fold") != column - 1)
        numbers = rows.select("confidence", "log_odds", "outcome", "weight").cast(pl.Float64)
        confidence, log_odds, outcome, weight = (each.to_numpy() for each in numbers)
        count = int(rows["count"].sum())
        for name in names:
            fit = CURVES[name].fit(confidence, log_odds, outcome, weight, plan.histogram)
            at_bound = fit.at_bound or not np.ptp(outcome)
            fits[name][model, column] = fit._replace(rows=count, at_bound=at_bound)
    return fits


def _warn(name: str, fits: Fits, plan: Plan, monitor: Monitor) -> None:
    why = "as its fit rows are all alike or can be told apart without error"
    certain = [model for (model, _), fit in fits.items() if fit.at_bound]
    unsettled = [model for (model, _), fit in fits.items() if not fit.converged]
    findings = {f"goes to certainty, {why}": certain, "did not converge": unsettled}
    for finding, models in findings.items():
        for model in dict.fromkeys(models):
            if plan.evaluated.reader.gives_no_confidence[model]:
                continue
            monitor.warn(f"The calibrator {name}{plan.models.describe(model)} {finding}.")
