"""Every calibrator of a job, for each model: on all its fit rows, and without each fold."""

from __future__ import annotations

import collections
import itertools
from dataclasses import dataclass, replace

import numpy as np
import polars as pl

from calsweep.calibrate import fit_rows
from calsweep.calibrate.curves import CHOICE, CURVES, Fit, Fits, Parameters
from calsweep.calibrate.maps import on_device
from calsweep.calibrate.matrix import MATRICES, fit_matrices
from calsweep.calibrate.sigma import fit_scales
from calsweep.calibrate.temperature import TemperatureFits, fit_temperatures
from calsweep.calibrate.vector import fit_vectors
from calsweep.core.lazy import torch
from calsweep.core.monitor import Monitor
from calsweep.core.needs import CONFIDENCE, EVERY_CLASS, ORDER, SIGMA, WHOLE_OUTCOMES, Offer
from calsweep.data.passes import Passes
from calsweep.stats.plan import Plan
from calsweep.stats.summary.rows import BEST, Calibrator

# What each calibrator needs of the input.
CALIBRATORS: dict[str, tuple[Offer, ...]] = {
    "none": (),
    "temperature": (CONFIDENCE,),
    "fixed": (CONFIDENCE,),
    "vector": (CONFIDENCE, WHOLE_OUTCOMES, EVERY_CLASS),
    "matrix": (CONFIDENCE, WHOLE_OUTCOMES, EVERY_CLASS),
    "dirichlet": (CONFIDENCE, WHOLE_OUTCOMES, EVERY_CLASS),
    "platt": (ORDER,),
    "beta": (CONFIDENCE,),
    "isotonic": (ORDER,),
    "histogram": (CONFIDENCE,),
    "best": (ORDER,),
    "sigma": (SIGMA,),
}


@dataclass(frozen=True)
class Calibrators:
    temperature: TemperatureFits  # always fitted, as its passes also screen the fit rows
    by_name: dict[str, Fits]

    def by_group(self, name: str, device: torch.device) -> list[Parameters | None]:
        """Give the parameters that score each group of rows: never of a fit that saw it."""
        return [fit and on_device(fit.parameters, device) for fit in self._of_groups(name)]

    def _of_groups(self, name: str) -> list[Fit | None]:
        models, columns = self.temperature.betas.shape
        wanted = range(1, columns) if columns > 1 else [0]
        return list(map(self.by_name[name].get, itertools.product(range(models), wanted)))

    def choices(self) -> tuple[list[Calibrator], Calibrators]:
        """Give what `best` has chosen for each group, and its fits under those calibrators' names.

        `none` is then a temperature of 1.
        """
        betas = np.ones_like(self.temperature.betas)
        by_name: dict[str, Fits] = collections.defaultdict(dict)
        for place, fit in self.by_name[BEST.name].items():
            by_name[_applied_as(fit)][place] = fit
            betas[place] = 1 / fit.parameters.get("temperature", 1)
        chosen = [Calibrator(_applied_as(fit)) for fit in self._of_groups(BEST.name)]
        return chosen, Calibrators(replace(self.temperature, betas=betas), by_name)


def _applied_as(fit: Fit | None) -> str:
    choice: str = fit.parameters[CHOICE] if fit else "none"
    return "temperature" if choice == "none" else choice


def fit_each(plan: Plan, passes: Passes, monitor: Monitor) -> Calibrators:
    """Fit the plan's calibrators on the rows of `passes`, but for `best`."""
    names = [one.name for one in plan.calibrators if one.is_fitted and one != BEST]
    if names == ["sigma"]:  # which has no other beside it
        scales = fit_scales(plan, passes, monitor)
        return Calibrators(scales, {"sigma": _as_fits(scales, "scale")})
    temperature = fit_temperatures(plan, passes, monitor)
    fits: dict[str, Fits] = {}
    if "vector" in names:
        fits["vector"] = fit_vectors(plan, passes, temperature, monitor)
    fits |= {n: fit_matrices(n, plan, passes, temperature) for n in names if n in MATRICES}
    curves = [name for name in names if name in CURVES]
    gridded = [n for n in curves if CURVES[n].is_smooth and fit_rows.suits_a_grid(plan, passes)]
    if gridded:
        fits |= _fit_curves(gridded, fit_rows.on_a_grid(plan, passes), temperature, plan)
    if others := [name for name in curves if name not in gridded]:
        fits |= _fit_curves(others, fit_rows.by_row(plan, passes, monitor), temperature, plan)
    for name in fits:
        warn_of_fits(name, fits[name], plan, monitor)
    fits["temperature"] = _as_fits(temperature, "temperature")
    return Calibrators(temperature, {name: fits[name] for name in names})


def _as_fits(fits: TemperatureFits, parameter: str) -> Fits:
    def fit(*at: int) -> Fit:
        converged, at_bound = bool(fits.converged[at]), bool(fits.at_bound[at])
        return Fit({parameter: 1 / fits.betas[at]}, int(fits.rows[at]), converged, at_bound)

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


def warn_of_fits(name: str, fits: Fits, plan: Plan, monitor: Monitor) -> None:
    why = "as its fit rows are all alike or can be told apart without error"
    at_bound = [(model, fit) for (model, _), fit in fits.items() if fit.at_bound]
    certain = [model for model, fit in at_bound if fit.parameters.get("temperature", 0) <= 1]
    flat = [model for model, fit in at_bound if fit.parameters.get("temperature", 0) > 1]
    unsettled = [model for (model, _), fit in fits.items() if not fit.converged]
    findings = {
        f"{'rests on its penalty' if name in MATRICES else 'goes to certainty'}, {why}": certain,
        "gives every class the same chance, as the logits tell nothing of the labels": flat,
        "did not converge": unsettled,
    }
    for finding, models in findings.items():
        for model in dict.fromkeys(models):
            if plan.evaluated.reader.gives_no_confidence[model]:
                continue
            monitor.warn(f"The calibrator {name}{plan.models.describe(model)} {finding}.")
