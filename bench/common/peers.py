"""The headline job as it is done without calsweep: polars, scikit-learn, torchmetrics and scipy."""

import time
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np
import polars as pl
import torch
from scipy.stats import bootstrap
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.calibration import CalibratedClassifierCV
from sklearn.frozen import FrozenEstimator
from torchmetrics.functional.classification import (
    binary_calibration_error,
    multiclass_calibration_error,
)

BINS, RESAMPLES = 15, 1000


class Answer(NamedTuple):
    temperature: float
    eces: list[float]  # before and after scaling
    stderrs: list[float]
    seconds: dict[str, float]


class _StoredLogits(ClassifierMixin, BaseEstimator):  # type: ignore[misc]
    def fit(self, logits: np.ndarray, _: np.ndarray) -> Self:
        self.classes_ = np.arange(logits.shape[1])
        return self

    def decision_function(self, logits: np.ndarray) -> np.ndarray:
        return logits

    def predict(self, logits: np.ndarray) -> np.ndarray:
        return logits.argmax(axis=1)


def ece(logits: torch.Tensor, labels: torch.Tensor) -> float:
    return float(
        multiclass_calibration_error(logits, labels, logits.shape[1], BINS, validate_args=False)
    )


def _ece_of_rows(confidence: np.ndarray, correct: np.ndarray) -> float:
    rows = torch.from_numpy(confidence), torch.from_numpy(correct)
    return float(binary_calibration_error(*rows, BINS, validate_args=False))


def headline(path: Path, resamples: int) -> Answer:
    """Run the job, with intervals for ECE alone, whose time is scaled up to RESAMPLES."""
    clock = [time.perf_counter()]
    frame = pl.read_parquet(path)
    (fit_logits, fit_labels), (logits, labels) = (
        (part["logits"].to_numpy(writable=True), part["label"].to_numpy(writable=True))
        for part in (frame.filter(split="val"), frame.filter(split="test"))
    )
    clock.append(time.perf_counter())

    model = FrozenEstimator(_StoredLogits().fit(fit_logits, fit_labels))
    one_pass = [(np.arange(0), np.arange(len(fit_labels)))]
    scaler = CalibratedClassifierCV(model, method="temperature", cv=one_pass).fit(
        fit_logits, fit_labels
    )
    beta = float(scaler.calibrated_classifiers_[0].calibrators[0].beta_)
    clock.append(time.perf_counter())

    rows = []
    for scale in 1.0, beta:
        confidence, top = (torch.from_numpy(logits) * scale).softmax(dim=1).max(dim=1)
        rows.append((confidence.numpy(), top.numpy() == labels))
    eces = [_ece_of_rows(*each) for each in rows]
    clock.append(time.perf_counter())

    options = {"paired": True, "vectorized": False, "method": "percentile", "batch": 1, "rng": 0}
    stderrs = [
        bootstrap(each, _ece_of_rows, n_resamples=resamples, **options).standard_error
        for each in rows
    ]
    clock.append(time.perf_counter())

    seconds = dict(
        zip(("polars", "scikit-learn", "torchmetrics", "scipy"), np.diff(clock), strict=True)
    )
    seconds["scipy"] *= RESAMPLES / resamples
    return Answer(1 / beta, eces, stderrs, seconds)
