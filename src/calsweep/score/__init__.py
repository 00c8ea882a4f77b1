"""The third stage: from predictions to a few numbers a row and calibrator.

Every kind of input arrives at `Rows`, so nothing later reads predictions.
"""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from calsweep import devices
from calsweep.config.schema import Config
from calsweep.errors import InputError, counted
from calsweep.fit.calibrators import Calibrators
from calsweep.fit.maps import Uncalibrated, calibrate
from calsweep.fit.temperature import fold_groups
from calsweep.grouping.slices import each_slice
from calsweep.kernels.interface import Scores, working_dtype
from calsweep.monitor import Monitor
from calsweep.read.coded import Groups
from calsweep.read.dataset import Dataset
from calsweep.read.keys import Keys
from calsweep.read.layout import Layout
from calsweep.read.predictions import Batch
from calsweep.read.screen import Mask
from calsweep.score.by_class import ByClass, Collector, Grouping

_STEPS = 10_000


class Calibrator(NamedTuple):
    name: str
    fixed_t: float | None = None

    @property
    def is_identity(self) -> bool:
        return self.name == "none" or self.fixed_t == 1

    @property
    def is_fitted(self) -> bool:
        return self.name not in ("none", "fixed")


NONE = Calibrator("none")


class Scored(NamedTuple):
    """Rows under one calibrator."""

    confidence: Tensor
    outcome: Tensor
    correct: Tensor
    nll: Tensor
    brier: Tensor

    @property
    def residual(self) -> Tensor:
        return self.confidence - self.outcome.double()


@dataclass(frozen=True)
class Rows:
    source: str
    layout: Layout
    models: Groups
    keys: Keys
    scored: dict[Calibrator, Scored]
    uncalibrated: Tensor  # the confidence, even if `none` was not asked for
    correct_as_stated: Tensor
    by_class: dict[Calibrator, ByClass]  # only for classwise ECE
    # Given a number of equal-width bins, see InputKind.edge_images. It holds for uncalibrated rows.
    stored_edges: Callable[[int], Tensor]
    fitted: Mask  # [models]; one with too few units has no fitted calibrator
    dropped: int

    def calibrators_of(self, model: int) -> list[Calibrator]:
        return [c for c in self.scored if self.fitted[model] or not c.is_fitted]

    def least_that_meets(self, threshold: float, calibrator: Calibrator) -> float:
        """A threshold with four decimals is met by what was stored as that number."""
        step = round(threshold * _STEPS)
        if not (calibrator.is_identity and step / _STEPS == threshold and 0 < step < _STEPS):
            return threshold
        return min(threshold, float(self._stored_steps[step - 1]))

    @functools.cached_property
    def _stored_steps(self) -> Tensor:
        return self.stored_edges(_STEPS).min(dim=0).values


class _Scorer:
    """Columns of scores: the uncalibrated one, the temperatures, which share a kernel, the rest."""

    def __init__(self, dataset: Dataset, fits: Calibrators | None, config: Config) -> None:
        predictions, keys, _ = dataset.to_evaluate
        self._form, device = predictions.form, predictions.device
        self.asked = [Calibrator(name) for name in config.calibrators if name != "fixed"]
        self.asked += [Calibrator("fixed", fixed) for fixed in config.temperatures]
        others = [calibrator for calibrator in self.asked if not calibrator.is_identity]
        self._cooled = [each for each in others if each.name in ("temperature", "fixed")]
        self._mapped = {
            each: fits.by_group(each.name) for each in others if fits and each not in self._cooled
        }
        self.columns = [NONE, *self._cooled, *self._mapped]

        fitted = fits.temperature.betas_by_group() if fits else np.ones(dataset.models.size)
        betas = [np.full_like(fitted, 1 / c.fixed_t) if c.fixed_t else fitted for c in self._cooled]
        self._betas = torch.from_numpy(np.stack([np.ones_like(fitted), *betas], axis=1)).to(device)
        self._groups_at = functools.partial(fold_groups, keys, dataset)

        shape, dtype = (len(self.columns), len(keys)), working_dtype(predictions.stored_dtype)
        self.confidence = devices.empty(shape, torch.float64, device)
        self.nll, self.brier = devices.empty((2, *shape), dtype, device)
        self.correct = devices.empty((1 + len(self._mapped), len(keys)), torch.bool, device)
        self.collectors: dict[Calibrator, Collector] = {}
        if "classwise_ece" in config.metrics:
            grouping = Grouping(
                keys, [*each_slice(keys, dataset.models.size, config.slices)], device
            )
            wanted = {NONE if each.is_identity else each for each in self.asked}
            is_vector = predictions.layout.is_vector
            self.collectors = {each: Collector(grouping, config, is_vector) for each in wanted}

    def visit(self, batch: Batch) -> tuple[None, Tensor]:
        (at, prepared, labels, lengths), form = batch, self._form
        groups = torch.from_numpy(self._groups_at(at)).to(labels.device)
        if form.scores_stored:
            plain = form.stored_scores(prepared, labels)
            if self._cooled:
                betas = self._betas[:, 1:].contiguous()
                self._put(1, at, form.scaled_scores(prepared, labels, betas, groups))
        else:
            plain = form.scaled_scores(prepared, labels, self._betas, groups)
        self._put(0, at, plain)
        self.correct[0, at] = plain.correct
        if self._mapped or self.collectors:
            self._visit_each_class(
                batch, groups, plain, Uncalibrated(form, prepared, lengths, plain.confidence[0])
            )
        return None, plain.invalid

    def _visit_each_class(
        self, batch: Batch, groups: Tensor, plain: Scores, seen: Uncalibrated
    ) -> None:
        at, prepared, labels, _ = batch

        def collect(calibrator: Calibrator, probabilities: Tensor) -> None:
            self.collectors[calibrator].add(at, probabilities, labels, plain.invalid)

        if NONE in self.collectors:
            collect(NONE, self._form.probabilities(prepared))
        for column, calibrator in enumerate(self._cooled if self.collectors else [], 1):
            betas = self._betas[groups, column, None].to(seen.logits.dtype)
            collect(calibrator, (seen.logits * betas).softmax(1))
        for place, (calibrator, fits) in enumerate(self._mapped.items(), 1):
            logits, chosen, confidence = calibrate(calibrator.name, fits, self._groups_at(at), seen)
            scores = self._form.scores_of(logits, labels)
            if confidence is not None:
                correct = scores.correct if self._form.layout.positive else plain.correct
                scores = scores._replace(confidence=confidence[None], correct=correct)
            self._put(len(self._cooled) + place, at, scores)
            self.correct[place, at] = scores.correct
            if self.collectors:
                probabilities = logits.softmax(1)
                if chosen is not None and confidence is not None:  # it may lie on an edge
                    probabilities = probabilities.double().scatter_(
                        1, chosen[:, None], confidence[:, None]
                    )
                collect(calibrator, probabilities)

    def _put(self, first_column: int, at: slice, batch: Scores) -> None:
        for whole, part in zip((self.confidence, self.nll, self.brier), batch[:3], strict=True):
            whole[first_column : first_column + len(part), at] = part

    def scored(self, keys: Keys, dropped: Mask) -> list[Scored]:
        """For each column, the rows of these keys, which are those that were not dropped."""
        layout, device = self._form.layout, self.correct.device
        kept = torch.from_numpy(~dropped).to(device) if dropped.any() else slice(None)
        *numbers, right = (
            each[:, kept] for each in (self.confidence, self.nll, self.brier, self.correct)
        )
        is_one = torch.from_numpy(keys.label == 1).to(device) if layout.positive else None
        columns = []
        for column, (confidence, nll, brier) in enumerate(zip(*numbers, strict=True)):
            correct = right[max(0, column - len(self._cooled))]
            outcome = correct if is_one is None else is_one
            correct = outcome if layout.role == "confidence" else correct
            columns.append(Scored(confidence, outcome, correct, nll, brier))
        return columns


def score_rows(
    dataset: Dataset, fits: Calibrators | None, config: Config, monitor: Monitor
) -> Rows:
    predictions, keys, _ = dataset.to_evaluate
    scorer = _Scorer(dataset, fits, config)
    _, dropped = predictions.scan(keys, scorer.visit, monitor, "score")
    predictions.stream.release()
    if predictions.classes:
        _check_classes(dataset)
    if dropped.all():
        raise InputError(
            f"{predictions.source.name}: no rows are left to evaluate, as all {len(keys):,} are "
            "invalid. Run with data.invalid=error to see why."
        )
    if config.data.clip is not None:
        scorer.nll.clamp_(max=-math.log(config.data.clip))

    keys = keys.where(~dropped)
    columns = dict(zip(scorer.columns, scorer.scored(keys, dropped), strict=True))
    by_class = {each: collector.finish(dropped) for each, collector in scorer.collectors.items()}
    stands_for = {each: NONE if each.is_identity else each for each in scorer.asked}
    if "nll" in config.metrics:
        _warn_of_infinite_nll(columns, monitor)
    form, dtype = predictions.form, predictions.stored_dtype
    return Rows(
        predictions.source.name,
        predictions.layout,
        dataset.models,
        keys,
        {each: columns[column] for each, column in stands_for.items()},
        columns[NONE].confidence,
        columns[NONE].correct,
        {each: by_class[column] for each, column in stands_for.items() if by_class},
        lambda bins: form.edge_images(bins, dtype),
        fits.temperature.fitted if fits else np.zeros(dataset.models.size, np.bool_),
        int(dropped.sum()),
    )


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


def _warn_of_infinite_nll(columns: dict[Calibrator, Scored], monitor: Monitor) -> None:
    said: set[int] = set()
    for calibrator, scored in columns.items():
        if scored.nll.max().isinf() and (rows := int(scored.nll.isinf().sum())) not in said:
            said.add(rows)
            under = "" if calibrator == NONE else f" under {calibrator.name}"
            monitor.warn(
                f"NLL{under} is infinite and has no interval: in {counted(rows, 'row')} the label "
                "has probability 0. Set data.clip, as in data.clip=1e-12, for a finite figure."
            )
