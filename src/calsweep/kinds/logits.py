"""Logits or log-probabilities: a vector a row, or one binary logit."""

from calsweep.errors import MEND_OR_DROP
from calsweep.kernels.interface import Scores, working_dtype
from calsweep.kinds.kind import InputKind
from calsweep.lazy import Tensor, torch


class Logits(InputKind):
    name = role = "logits"
    is_vector = stores_logits = True

    def prepare(self, values: Tensor, lengths: Tensor | None = None) -> Tensor:
        return values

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
    is_vector = False

    def prepare(self, values: Tensor, lengths: Tensor | None = None) -> Tensor:
        return torch.stack([torch.zeros_like(values), values], 1)
