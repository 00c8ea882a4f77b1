"""Logits or log-probabilities: a vector a row, or one binary logit."""

import math

from calsweep.errors import FIX_OR_DROP
from calsweep.kernels.interface import Scores, working_dtype
from calsweep.kinds import misread
from calsweep.kinds.kind import VECTOR, InputKind
from calsweep.lazy import Tensor, torch
from calsweep.read.tokens import NOT_LISTED


class Logits(InputKind):
    name = role = "logits"
    settings = *InputKind.settings, "absent"
    demand = VECTOR
    is_vector = stores_logits = True

    def prepare(self, values: Tensor, lengths: Tensor | None = None) -> Tensor:
        masks = self.data.absent == "mask"
        return values.masked_fill(~(values > NOT_LISTED), -math.inf) if masks else values

    def misreading(self, values: Tensor) -> str | None:
        return misread.as_logits(values) or misread.as_every_class(values)

    def logits(self, prepared: Tensor) -> Tensor:
        if self.data.clip is None:
            return prepared
        logs = prepared.to(working_dtype(prepared.dtype)).log_softmax(1)
        return torch.where(logs.isneginf(), logs, logs.clamp(min=self._least_log))

    def probabilities(self, prepared: Tensor) -> Tensor:
        return prepared.softmax(1, dtype=working_dtype(prepared.dtype))

    def stored_scores(self, prepared: Tensor, labels: Tensor) -> Scores:
        return self.scores_of(prepared, labels)

    def scores(
        self, prepared: Tensor, labels: Tensor, betas: Tensor, groups: Tensor
    ) -> list[Scores]:
        if self.data.clip is None:  # one read of the logits then serves every temperature
            return self._scaled(prepared, labels, betas, groups)
        return super().scores(prepared, labels, betas, groups)

    def _complaint(self, row: Tensor) -> str:
        return f"every logit is -inf, so no class is possible. {FIX_OR_DROP}"


class BinaryLogit(Logits):
    name = "binary_logits"
    settings, is_vector = InputKind.settings, False

    def misreading(self, values: Tensor) -> str | None:
        return misread.as_log_odds(values)

    def prepare(self, values: Tensor, lengths: Tensor | None = None) -> Tensor:
        return torch.stack([torch.zeros_like(values), values], 1)
