"""Every calibrator of a job, for each model: on all its fit rows, and without each fold."""

from __future__ import annotations

import itertools
from dataclasses import dataclass

import numpy as np
import polars as pl

from calsweep.calibrate.curves import CURVES, Fit, Fits, Parameters
from calsweep.calibrate.maps import Uncalibrated, on_device
from calsweep.calibrate.temperature import TemperatureFits, fit_temperatures
from calsweep.calibrate.vector import fit_vectors
from calsweep.core.arrays import Floats
from calsweep.core.lazy import torch
from calsweep.core.monitor import Monitor
from calsweep.core.needs import CONFIDENCE, EVERY_CLASS, WHOLE_OUTCOMES, Offer
from calsweep.data.batch import Batch
from calsweep.data.passes import Passes
from calsweep.stats.plan import Plan
from calsweep.stats.summary import levels
from calsweep.stats.summary.levels import FEWEST_LEVELS
from calsweep.stats.summary.sums import on_host

# What each calibrator needs of the input.
CALIBRATORS: dict[str, tuple[Offer, ...]] = {
    "none": (),
    "temperature": (CONFIDENCE,),
    "fixed": (CONFIDENCE,),
    "vector": (CONFIDENCE, WHOLE_OUTCOMES, EVERY_CLASS),
    **dict.fromkeys(CURVES, (CONFIDENCE,)),
}

_CURVE_ROW_BYTES = 200  # at the peak of a fit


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
    if curves := [name for name in names if name in CURVES]:
        fits |= _fit_curves(curves, _stated_levels(plan, passes, monitor), temperature, plan)
    for name in fits:
        _warn(name, fits[name], plan, monitor)
    fits["temperature"] = _as_fits(temperature)
    return Calibrators(temperature, {name: fits[name] for name in names})


def _as_fits(fits: TemperatureFits) -> Fits:
    def fit(*at: int) -> Fit:
        converged, at_bound = bool(fits.converged[at]), bool(fits.at_bound[at])
        return Fit({"temperature": 1 / fits.betas[at]}, int(fits.rows[at]), converged, at_bound)

    return {(model, i): fit(model, i) for model, i in np.argwhere(fits.in_use).tolist()}


def _stated_levels(plan: Plan, passes: Passes, monitor: Monitor) -> pl.DataFrame:
    """Collect the fit rows as curves see them. Like ones are merged if all exceed the budget."""
    assert plan.fitted
    room = plan.budget_bytes // _CURVE_ROW_BYTES
    merges = plan.fitted.census.rows[plan.fit_role] > max(room, FEWEST_LEVELS)
    most = max(FEWEST_LEVELS, room // (8 * plan.models.size * plan.fold_count))

    def summarise(batch: Batch) -> list[pl.DataFrame] | levels.Histogram:
        scores, keys = batch.stated_scores(), batch.keys
        valid = batch.valid_rows(scores.invalid)
        uncalibrated = Uncalibrated(batch.kind, batch.prepared, batch.lengths, scores.confidence[0])
        chosen, stated, _ = uncalibrated.split()
        confidence, log_odds = map(on_host, stated)
        columns = {
            "group": keys.model,
            "fold": 0 if keys.fold is None else keys.fold,
            "outcome": on_host(chosen[:, 0] == batch.labels),
            "weight": 1.0 if keys.weight is None else keys.weight,
            "log_odds": log_odds,
        }
        rows = pl.DataFrame(columns).with_columns(count=pl.lit(1, pl.Int64))
        if merges:
            rows = rows.with_columns(level=levels.level_of(confidence, log_odds.__getitem__))
        else:
            rows = rows.with_columns(confidence=confidence)
        rows = rows.filter(valid)
        if keys.observed is not None:
            rows = _split_by_outcome(rows, np.abs(keys.observed - keys.label)[valid])
        if not merges:
            return [rows]
        rows = rows.with_columns(pl.col("log_odds") * pl.col("weight"))
        return levels.Histogram(rows, ["fold", "outcome"], plan.models.size, most)

    total = passes.fold([plan.fit_role], summarise, "fit curves", again=True)
    if isinstance(total, list):
        return pl.concat(total)
    if share := total.largest_merged_share():
        monitor.warn(levels.merged_warning("The fitted curves", share))
    merged = total.frame().with_columns(pl.col("log_odds") / pl.col("weight"))
    return merged.with_columns(confidence=levels.confidence_of(merged["level"].to_numpy()))


def _split_by_outcome(rows: pl.DataFrame, other: Floats) -> pl.DataFrame:
    """Split each row in two, with the share `other` of its weight on the opposite outcome."""
    weight = pl.col("weight")
    rest = rows.with_columns(weight * other, ~pl.col("outcome"), pl.col("count") * 0)
    return pl.concat([rows.with_columns(weight * (1 - other)), rest.filter(weight > 0)])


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
            monitor.warn(f"The calibrator {name}{plan.models.describe(model)} {finding}.")
