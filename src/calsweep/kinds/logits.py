"""Logits or log-probabilities: a vector a row, or one binary logit."""

import math

from calsweep.errors import MEND_OR_DROP
from calsweep.kernels.interface import Scores, working_dtype
from calsweep.kinds.kind import RANKED, VECTOR, InputKind, is_ranked
from calsweep.lazy import Tensor, torch
from calsweep.read.tokens import NOT_LISTED


class Logits(InputKind):
    name = role = "logits"
    settings = *InputKind.settings, "absent"
    demand, misreading = VECTOR, RANKED
    is_vector = stores_logits = True

    def prepare(self, values: Tensor, lengths: Tensor | None = None) -> Tensor:
        masks = self.data.absent == "mask"
        return values.masked_fill(~(values > NOT_LISTED), -math.inf) if masks else values

    def looks_misread(self, values: Tensor) -> bool:
        return is_ranked(values)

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
        return f"every logit is -inf, so no class is possible. {MEND_OR_DROP}"


class BinaryLogit(Logits):
    name = "binary_logits"
    settings, is_vector = InputKind.settings, False
    misreading = (
        "has values up to 0 and none above, as log-probabilities do, but is read as log-odds. "
        "For the logarithm of a confidence, use data.logprob and data.correct."
    )

    def looks_misread(self, values: Tensor) -> bool:
        """A rare event's logits are below 0 too, but seldom come so near it."""
        return bool(-0.05 < values.max() <= 0 and values.float().median() > -1.5)

    def prepare(self, values: Tensor, lengths: Tensor | None = None) -> Tensor:
        return torch.stack([torch.zeros_like(values), values], 1)
