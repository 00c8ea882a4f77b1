"""The third stage: from predictions to a few numbers a row and calibrator.

Every kind of input arrives at `Rows`, so nothing later knows where they came from.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from calsweep.config.schema import Config
from calsweep.errors import InputError, counted
from calsweep.fit.temperature import TemperatureFits, fold_groups
from calsweep.kernels.interface import Scores, working_dtype
from calsweep.monitor import Monitor
from calsweep.read.dataset import Dataset
from calsweep.read.keys import Keys
from calsweep.read.predictions import Batch, Predictions


class Calibrator(NamedTuple):
    name: str
    fixed_t: float | None = None

    @property
    def is_identity(self) -> bool:
        return self.name == "none" or self.fixed_t == 1


class Scored(NamedTuple):
    """Rows under one calibrator."""

    confidence: Tensor
    outcome: Tensor
    correct: Tensor
    nll: Tensor
    brier: Tensor


@dataclass(frozen=True)
class Rows:
    keys: Keys
    scored: dict[Calibrator, Scored]
    # Given a number of equal-width bins, see Form.edge_images. It holds for uncalibrated rows.
    stored_edges: Callable[[int], Tensor]
    worst_brier: float
    dropped: int


def score_rows(
    dataset: Dataset, fits: TemperatureFits | None, config: Config, monitor: Monitor
) -> Rows:
    predictions, keys, _ = dataset.to_evaluate
    form, device = predictions.form, predictions.device
    calibrators = [Calibrator(name) for name in config.calibrators if name != "fixed"]
    calibrators += [Calibrator("fixed", fixed) for fixed in config.temperatures]

    # Columns of scores: the uncalibrated one first, then one for each other calibrator.
    others = [calibrator for calibrator in calibrators if not calibrator.is_identity]
    fitted = fits.betas_by_group() if fits else np.ones(dataset.models.size)
    betas = [
        np.full_like(fitted, 1 / other.fixed_t) if other.fixed_t else fitted for other in others
    ]
    table = torch.from_numpy(np.stack([np.ones_like(fitted), *betas], axis=1)).to(device)
    scaled_table = table[:, 1:].contiguous()
    groups = torch.from_numpy(fold_groups(keys, dataset)).to(device)
    scores = _allocate(1 + len(others), len(keys), predictions)

    def visit(batch: Batch) -> tuple[None, Tensor]:
        at, prepared, labels = batch
        if form.scores_stored:
            first = form.stored_scores(prepared, labels)
            if others:
                _put(scores, 1, at, form.scaled_scores(prepared, labels, scaled_table, groups[at]))
        else:
            first = form.scaled_scores(prepared, labels, table, groups[at])
        _put(scores, 0, at, first)
        scores.correct[at] = first.correct
        return None, first.invalid

    _, dropped = predictions.scan(keys, visit, monitor, "score")
    predictions.stream.release()
    if predictions.classes:
        _check_classes(dataset)
    if dropped.all():
        raise InputError(
            f"{predictions.source.name}: no rows are left to evaluate, as all {len(keys):,} are "
            "invalid. Run with data.invalid=error to see why."
        )
    if dropped.any():
        kept = torch.from_numpy(~dropped).to(device)
        keys, scores = keys.where(~dropped), Scores(*(column[..., kept] for column in scores))
    if config.data.clip is not None:
        scores.nll.clamp_(max=-math.log(config.data.clip))

    layout = predictions.layout
    outcome = torch.from_numpy(keys.label == 1).to(device) if layout.positive else scores.correct
    correct = outcome if layout.role == "confidence" else scores.correct
    columns = [
        Scored(c, outcome, correct, nll, brier) for c, nll, brier in zip(*scores[:3], strict=True)
    ]
    scored = {
        each: columns[0 if each.is_identity else 1 + others.index(each)] for each in calibrators
    }
    if "nll" in config.metrics:
        _warn_of_infinite_nll(columns[0].nll, monitor)
    return Rows(
        keys,
        scored,
        lambda bins: form.edge_images(bins, predictions.stored_dtype),
        worst_brier=2 if layout.is_vector else 1,
        dropped=int(dropped.sum()),
    )


def _allocate(columns: int, rows: int, predictions: Predictions) -> Scores:
    device, dtype = predictions.device, working_dtype(predictions.stored_dtype)
    confidence = torch.empty((columns, rows), dtype=torch.float64, device=device)
    nll, brier = torch.empty((2, columns, rows), dtype=dtype, device=device)
    correct, invalid = torch.empty((2, rows), dtype=torch.bool, device=device)
    return Scores(confidence, nll, brier, correct, invalid)


def _put(scores: Scores, first_column: int, at: slice, batch: Scores) -> None:
    for whole, part in zip(scores[:3], batch[:3], strict=True):
        whole[first_column : first_column + len(part), at] = part


def _check_classes(dataset: Dataset) -> None:
    evaluated = dataset.to_evaluate.predictions
    evaluated.check_classes()
    fitted = dataset.to_fit.predictions if dataset.to_fit else evaluated
    if fitted.classes != evaluated.classes and not (fitted.is_ragged or evaluated.is_ragged):
        raise InputError(
            f"{fitted.source.name}: column {fitted.layout.columns[0]!r} has {fitted.classes:,} "
            f"classes, but {evaluated.source.name} has {evaluated.classes:,}. Point split.fit_path "
            "at predictions of the same model."
        )


def _warn_of_infinite_nll(nll: Tensor, monitor: Monitor) -> None:
    if nll.max().isinf():
        monitor.warn(
            f"NLL is infinite and has no interval: in {counted(int(nll.isinf().sum()), 'row')} the "
            "label has probability 0. Set data.clip, as in data.clip=1e-12, for a finite figure."
        )
