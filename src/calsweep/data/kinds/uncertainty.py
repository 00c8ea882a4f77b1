"""A score of any range, where higher is less sure. Only a curve makes it a probability."""

import math
from typing import ClassVar

from calsweep.core.errors import FIX_OR_DROP
from calsweep.core.lazy import Tensor, torch
from calsweep.core.needs import CONFIDENCE, Offer
from calsweep.data.kinds.confidence import OF_OUTCOMES, Confidence
from calsweep.kernels.rows import Predictions


class Uncertainty(Confidence):
    """Minus the score stands for the log-odds. Uncalibrated, rows are scored as `Outcomes` are."""

    name = role = "uncertainty"
    settings: ClassVar[tuple[str, ...]] = OF_OUTCOMES
    has_confidence, has_only_order = False, True

    def why_not(self, offer: Offer) -> str:
        if offer != CONFIDENCE:
            return super().why_not(offer)
        return (
            f"column {self.columns[0]!r} is a score that only the calibrators platt and isotonic "
            "make a probability. For a study, `calsweep apply` writes that."
        )

    def prepare(self, values: Tensor, lengths: Tensor | None = None) -> Tensor:
        return values.double().neg().masked_fill_(values.isinf(), math.nan)

    def predictions(self, values: Tensor, lengths: Tensor | None = None) -> Predictions:
        return super().predictions(self.prepare(values).mul_(0).add_(0.5))

    def log_odds(self, prepared: Tensor, betas: Tensor, which: int) -> Tensor:
        return prepared

    def split(self, prepared: Tensor, lengths: Tensor | None) -> tuple[Tensor, Tensor, Tensor]:
        return torch.ones_like(prepared, dtype=torch.int64)[:, None], prepared, prepared

    def _complaint(self, row: Tensor) -> str:
        return f"the score is infinite. {FIX_OR_DROP}"
