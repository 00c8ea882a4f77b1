"""Simulated classifiers whose true calibration is known."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import numpy.typing as npt
import pyarrow as pa
from scipy.special import softmax

from calsweep.stats.metrics import METRICS
from calsweep.stats.metrics.forecast import FORECAST_METRICS
from common import population

Floats = npt.NDArray[np.float64]

BINS = population.BINS
OF_ONE_LABEL = [
    name for name in METRICS if name not in ("macro_ece", "mutual_information", *FORECAST_METRICS)
]
WITH_INTERVALS = [name for name in OF_ONE_LABEL if METRICS[name].draws]
_POPULATION = 2_000_000
_SHARED = 0.7  # the share of a row's logits and luck that it has from its cluster


class Model(NamedTuple):
    """Labels follow softmax(z) with z normal, and the model reports z times its temperature."""

    classes: int
    spread: float
    temperature: float


MODELS = {
    "calibrated": Model(10, 3.0, 1.0),
    "nearly calibrated": Model(10, 3.0, 1.1),
    "overconfident": Model(10, 3.0, 2.0),
    "underconfident": Model(10, 3.0, 0.5),
    "95% right, calibrated": Model(4, 16.0, 1.0),
    "95% right, overconfident": Model(4, 16.0, 2.5),
}


class Design(NamedTuple):
    weights: Callable[[np.random.Generator, int], Floats] | None = None
    units: Callable[[int], npt.NDArray[np.int64]] | None = None  # each row's cluster


def _lognormal(rng: np.random.Generator, rows: int) -> Floats:
    return rng.lognormal(size=rows)


def _small_clusters(rows: int) -> npt.NDArray[np.int64]:
    return np.arange(rows).repeat(np.resize([1, 3, 5, 7, 9], rows))[:rows]


DESIGNS = {
    "plain": Design(),
    "weights": Design(_lognormal),
    "5% heavy": Design(lambda rng, rows: np.where(rng.random(rows) < 0.05, 20.0, 1.0)),
    "clusters": Design(None, _small_clusters),
    "10 clusters": Design(None, lambda rows: np.arange(rows) % 10),
    "both": Design(_lognormal, _small_clusters),
}


def draw(model: Model, design: str, rows: int, trials: int, rng: np.random.Generator) -> pa.Table:
    """Independent samples of `rows` rows, told apart by the column `trial`."""
    shape = trials * rows, model.classes
    normal, luck = rng.standard_normal(shape), rng.gumbel(size=shape)
    columns: dict[str, Any] = {"trial": np.arange(trials).repeat(rows)}
    weights, units = DESIGNS[design]
    if units:
        columns["unit"] = unit = np.tile(units(rows), trials) + columns["trial"] * rows
        normal = _SHARED**0.5 * rng.standard_normal(shape)[unit] + (1 - _SHARED) ** 0.5 * normal
        luck = np.where(rng.random((shape[0], 1)) < _SHARED, rng.gumbel(size=shape)[unit], luck)
    if weights:
        columns["weight"] = weights(rng, shape[0])
    true_logits = model.spread * normal
    reported = (true_logits * model.temperature).astype(np.float32)
    columns["logits"] = pa.FixedSizeListArray.from_arrays(reported.ravel(), model.classes)
    return pa.table({**columns, "label": (true_logits + luck).argmax(axis=1)})


def overrides(design: str) -> list[str]:
    weights, units = DESIGNS[design]
    settings = ["data.by=trial", f"binning.bins={BINS}"]
    if weights:
        settings.append("data.weight=weight")
    if units:
        settings.append("data.id=unit")
    return settings


@functools.cache
def truth(model: Model) -> dict[str, float]:
    """Each metric of the model as it is."""
    shape = _POPULATION, model.classes
    logits = model.spread * np.random.default_rng(0).standard_normal(shape)
    true, stated = (softmax(logits * scale, axis=1) for scale in (1, model.temperature))
    found = population.metrics(true, stated, stated.argmax(axis=1), stated.max(axis=1), 1e-300)
    return found | {"temperature": model.temperature}
