"""Logits that were reduced to a few numbers a row: sketches, or scores."""

import math
from collections.abc import Sequence
from typing import ClassVar

from calsweep.core.errors import FIX_OR_DROP, InputError
from calsweep.core.lazy import Tensor, interpolate, torch
from calsweep.core.needs import EVERY_CLASS, STORED_PREDICTIONS, Offer
from calsweep.core.settings import Data
from calsweep.data.kinds.kind import InputKind
from calsweep.data.kinds.logits import Logits
from calsweep.io.read.source import Source
from calsweep.io.read.written import SKETCH_VERSION
from calsweep.kernels.interface import SKETCH_BETAS
from calsweep.kernels.rows import Derivatives, Predictions, RowKeys, Scores

KEEP_THE_LOGITS = "sketch=False keeps the logits."


class Reduced(Logits):
    classes: int
    suspicions = ()

    def __init__(self, source: Source, columns: list[str], data: Data) -> None:
        super().__init__(source, columns, data)
        assert source.reduction
        self.classes = source.reduction.classes

    def classes_in(self, values: Tensor) -> int:
        return self.classes

    @property
    def offers(self) -> set[Offer]:
        return super().offers - {EVERY_CLASS, STORED_PREDICTIONS}

    def why_not(self, offer: Offer) -> str:
        return f"there are only sketches; {KEEP_THE_LOGITS}"

    @property
    def is_fused(self) -> bool:
        return False

    def _is_no_class(self, labels: Tensor) -> Tensor:
        return (labels < 0) | (labels >= self.classes)

    def explain(self, row: Tensor) -> str:
        return f"the logits held NaN or +inf, or nothing but -inf. {FIX_OR_DROP}"


class Sketches(Reduced):
    # The Brier score at β also needs 2β, so β can reach only half of the largest node.
    temperatures = 2 / SKETCH_BETAS[-1], 1 / SKETCH_BETAS[0]
    _range = f"{temperatures[0]:g} to {temperatures[1]:g}"
    beyond_temperatures = f"the range that sketches hold, {_range}. {KEEP_THE_LOGITS}"
    hashes_folds = False
    versions: ClassVar = {"sketch": str(SKETCH_VERSION)}

    def __init__(self, source: Source, columns: list[str], data: Data) -> None:
        super().__init__(source, columns, data)
        assert source.reduction
        is_set = {
            "clip": data.clip is not None,
            "absent": data.absent == "mask",
            "classes": data.classes,
            "target=positive": self.positive,
            "label": data.label != source.reduction.label,
        }
        if key := next(filter(is_set.get, is_set), None):
            fault = f"data.{key} does not apply to sketches"
            raise InputError(f"{source.name}: {fault}. {KEEP_THE_LOGITS}")

    def score(self, predictions: Predictions, keys: RowKeys, betas: Tensor) -> Scores:
        return self.score_logits(predictions.values, keys, betas)

    def score_logits(self, logits: Tensor, keys: RowKeys, betas: Tensor) -> Scores:
        return interpolate.score(logits, keys, betas, self._is_no_class(keys.labels))

    def differentiate(self, predictions: Predictions, keys: RowKeys, betas: Tensor) -> Derivatives:
        is_no_class = self._is_no_class(keys.labels)
        return interpolate.differentiate(predictions.values, keys, betas, is_no_class)

    def log_odds(self, prepared: Tensor, betas: Tensor, which: int) -> Tensor:
        return interpolate.log_odds(prepared, betas[:, which] if which else None)

    def top_class(self, prepared: Tensor) -> Tensor:
        return prepared[:, 0].masked_fill(prepared.isnan().any(1), -1).long()

    def split(self, prepared: Tensor, lengths: Tensor | None) -> tuple[Tensor, Tensor, Tensor]:
        top = prepared[:, :1].nan_to_num(0).long()
        return top, interpolate.log_odds(prepared), prepared

    def join(self, chosen: Tensor, log_odds: Tensor, others: Tensor) -> Tensor:
        return interpolate.with_log_odds(others, log_odds)

    def explain(self, row: Tensor) -> str:
        if row.isnan().any():
            return super().explain(row)
        return "the sketch is damaged, or was made with another label. Write it again."


class ScoredLogits(Reduced):
    """Precomputed scores, for a job that fits nothing.

    Column 0 is 1 if right, 0 if wrong and NaN if invalid. Then, for each β: confidence, NLL, Brier
    score and, if levels need it, log-odds.
    """

    _TERMS = 4

    @classmethod
    def width(cls, betas: int) -> int:
        return 1 + cls._TERMS * betas

    @classmethod
    def rows(
        cls, kind: InputKind, logits: Tensor, labels: Tensor, betas: Tensor, has_levels: bool
    ) -> Tensor:
        """Score logits of that kind at betas [1, M], into [n, width(M)]."""
        scores = kind.score(kind.predictions(logits), RowKeys(labels), betas)
        columns = [scores.correct.double().masked_fill_(scores.invalid, math.nan)]
        for which, confidence in enumerate(scores.confidence):
            log_odds = kind.log_odds(logits, betas, which) if has_levels else confidence
            columns += confidence, scores.nll[which], scores.brier[which], log_odds
        return torch.stack(columns, 1)

    @classmethod
    def rows_of_sketches(cls, by_beta: Sequence[Tensor], labels: Tensor) -> Tensor:
        """Make the same from a sketch of the logits times each β, which is exact at its own 1."""
        one = torch.ones((1, 1), dtype=torch.float64, device=labels.device)
        columns: list[Tensor] = []
        for sketches in by_beta:
            scores = interpolate.score(sketches, RowKeys(labels), one, labels < 0)
            if not columns:
                columns.append(scores.correct.double().masked_fill_(scores.invalid, math.nan))
            log_odds = interpolate.log_odds(sketches)
            columns += scores.confidence[0], scores.nll[0], scores.brier[0], log_odds
        return torch.stack(columns, 1)

    def score(self, predictions: Predictions, keys: RowKeys, betas: Tensor) -> Scores:
        stored, count = predictions.values, betas.shape[1]
        by_beta = stored[:, 1 : self.width(count)].reshape(len(stored), count, self._TERMS)
        confidence, nll, brier = by_beta[..., :3].permute(2, 1, 0).contiguous()
        correct, invalid = stored[:, 0] == 1, stored[:, 0].isnan() | self._is_no_class(keys.labels)
        return Scores(confidence, correct, correct, nll, brier, invalid)

    def log_odds(self, prepared: Tensor, betas: Tensor, which: int) -> Tensor:
        return prepared[:, self.width(which + 1) - 1]
