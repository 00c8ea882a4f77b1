"""Simulated classifiers whose true calibration is known."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import numpy.typing as npt
import pyarrow as pa
from scipy.special import log_softmax, softmax

Floats = npt.NDArray[np.float64]

BINS = 15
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
    chosen = ["data.weight=weight"] * bool(weights) + ["data.id=unit"] * bool(units)
    return ["data.by=trial", f"binning.bins={BINS}", *chosen]


@functools.cache
def truth(model: Model) -> dict[str, float]:
    """Each metric in the population, with labels averaged out. "ece mass" has equal-mass bins."""
    true_logits = model.spread * np.random.default_rng(0).standard_normal(
        (_POPULATION, model.classes)
    )
    true, logs = softmax(true_logits, axis=1), log_softmax(true_logits * model.temperature, axis=1)
    reported = np.exp(logs)
    confidence, right = reported.max(axis=1), true.max(axis=1)
    values = {
        "accuracy": right.mean(),
        "confidence": confidence.mean(),
        "gap": (confidence - right).mean(),
        "nll": -(true * logs).sum(axis=1).mean(),
        "brier": ((reported * (reported - 2 * true)).sum(axis=1) + 1).mean(),
        "temperature": model.temperature,
    }
    inner = np.arange(1, BINS) / BINS
    for scheme, edges in {"width": inner, "mass": np.quantile(confidence, inner)}.items():
        bins = edges.searchsorted(confidence)
        counts = np.bincount(bins)
        means = [
            np.bincount(bins, column) / np.maximum(counts, 1) for column in (confidence, right)
        ]
        share, gap = counts / _POPULATION, np.abs(means[0] - means[1])
        values[f"ece {scheme}"] = share @ gap
        values[f"rmsce {scheme}"] = (share @ gap**2) ** 0.5
        values[f"mce {scheme}"] = gap.max()
        values |= {f"bin {index} {scheme}": means[1][index] for index in np.flatnonzero(counts)}
    return {name: float(value) for name, value in values.items()}
