"""Logits or log-probabilities: a vector a row, or one binary logit."""

import math

from calsweep.core.errors import FIX_OR_DROP
from calsweep.core.lazy import Tensor, torch
from calsweep.data.kinds import misread
from calsweep.data.kinds.kind import VECTOR, InputKind
from calsweep.io.read.tokens import NOT_LISTED
from calsweep.kernels.rows import (
    Derivatives,
    Predictions,
    RowKeys,
    Scores,
    is_unlisted,
    working_dtype,
)


class Logits(InputKind):
    name = role = "logits"
    settings = *InputKind.settings, "absent"
    demand = VECTOR
    is_vector = stores_logits = True
    suspicions: tuple[misread.Suspicion, ...] = misread.of_probabilities, misread.of_the_likeliest

    def prepare(self, values: Tensor, lengths: Tensor | None = None) -> Tensor:
        masks = self.data.absent == "mask"
        return values.masked_fill(~(values > NOT_LISTED), -math.inf) if masks else values

    def logits(self, prepared: Tensor) -> Tensor:
        if self.data.clip is None:
            return prepared.masked_fill(is_unlisted(prepared, prepared.amax(1, True)), -math.inf)
        logs = prepared.to(working_dtype(prepared.dtype)).log_softmax(1)
        return torch.where(logs.isneginf(), logs, logs.clamp(min=self._least_log))

    def probabilities(self, prepared: Tensor) -> Tensor:
        return prepared.softmax(1, dtype=working_dtype(prepared.dtype))

    def predictions(self, values: Tensor, lengths: Tensor | None = None) -> Predictions:
        return self._as_logits(self.prepare(values))

    @property
    def is_fused(self) -> bool:
        return self.data.clip is None  # otherwise temperatures see other logits than are stored

    def score(self, predictions: Predictions, keys: RowKeys, betas: Tensor) -> Scores:
        if self.data.clip is None or betas.shape[1] == 1:
            return super().score(predictions, keys, betas)
        stated = super().score(predictions, keys, betas[:, :1])
        return self._with_scaled(stated, self._clipped(predictions), keys, betas)

    def differentiate(self, predictions: Predictions, keys: RowKeys, betas: Tensor) -> Derivatives:
        if self.data.clip is not None:
            predictions = self._as_logits(self._clipped(predictions))
        return super().differentiate(predictions, keys, betas)

    def _clipped(self, predictions: Predictions) -> Tensor:
        return self.logits(self.prepare(predictions.values))

    def _complaint(self, row: Tensor) -> str:
        return f"every logit is -inf, so no class is possible. {FIX_OR_DROP}"


class BinaryLogit(Logits):
    name = "binary_logits"
    settings, is_vector = (*InputKind.settings, "fractional"), False
    suspicions = misread.of_a_logprob, misread.of_a_probability

    def predictions(self, values: Tensor, lengths: Tensor | None = None) -> Predictions:
        return self._as_logits(values)

    def prepare(self, values: Tensor, lengths: Tensor | None = None) -> Tensor:
        return torch.stack([torch.zeros_like(values), values], 1)
