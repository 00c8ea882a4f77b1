"""Probabilities: a vector a row, or the one of class 1."""

import math

from calsweep.core.errors import FIX_OR_DROP
from calsweep.core.lazy import Tensor, torch
from calsweep.core.settings import Data
from calsweep.data.kinds import misread
from calsweep.data.kinds.kind import VECTOR, InputKind, exact_edges
from calsweep.io.read.source import Source
from calsweep.kernels.members import is_traced
from calsweep.kernels.rows import MOST_ROUNDING, RANGE_SLACK, Predictions, sum_slack, working_dtype

_FAR_ABOVE_ONE = 1.5  # a value beyond this is rather on another scale


class Probabilities(InputKind):
    """Probability vectors. Uncalibrated ones skip softmax, which would move them off bin edges."""

    name = role = "probs"
    settings = *InputKind.settings, "normalize", "absent"
    demand = VECTOR
    is_vector = True

    def __init__(self, source: Source, columns: list[str], data: Data) -> None:
        super().__init__(source, columns, data)
        self.suspicions = (misread.of_the_likeliest,) if data.normalize else ()

    def prepare(self, values: Tensor, lengths: Tensor | None = None) -> Tensor:
        if lengths is not None:
            padding = torch.arange(values.shape[1], device=values.device) >= lengths[:, None]
            return self.prepare(values.masked_fill(padding, 0)).masked_fill_(padding, -math.inf)
        if self.data.absent == "mask":
            values = values.masked_fill(values.isnan(), 0)
        probabilities = values.to(working_dtype(values.dtype))
        total, lowest = probabilities.sum(1, keepdim=True), probabilities.amin(1, keepdim=True)
        valid = lowest >= -RANGE_SLACK
        if self.data.normalize:
            valid &= (total > 0) & total.isfinite()
            # A row that sums to 1 but for rounding is left as it is, and so stays on any edge.
            is_whole = (total - 1).abs() <= 4 * torch.finfo(total.dtype).eps
            probabilities = probabilities / total.masked_fill(is_whole, 1)
        else:
            highest = probabilities.amax(1, keepdim=True)
            valid &= _sums_to_one(values, (total - 1).abs()) & (highest <= 1 + RANGE_SLACK)
            if _known_to_hold(valid & (lowest >= 0) & (highest <= 1)):
                return probabilities
        return probabilities.clamp(0, 1).masked_fill_(~valid, math.nan)

    def logits(self, prepared: Tensor) -> Tensor:
        logs = prepared.clamp(min=self.data.clip or 0).log_()
        # Padding is no class, so it is not raised to the clip.
        return logs.masked_fill_(prepared.isneginf(), -math.inf) if self.data.clip else logs

    def stated_confidence(self, prepared: Tensor) -> Tensor:
        return (prepared[:, 1] if self.positive else prepared.amax(1)).double()

    def predictions(self, values: Tensor, lengths: Tensor | None = None) -> Predictions:
        if is_checked := lengths is not None or self.data.normalize:
            values = self.prepare(values, lengths)
        elif self.data.absent == "mask":
            values = values.masked_fill(values.isnan(), 0)
        return Predictions(values, True, self.positive, True, self._least_log, is_checked)

    def probabilities(self, prepared: Tensor) -> Tensor:
        return prepared if self.classes else prepared.clamp(min=0)  # which fills the padding

    def _complaint(self, row: Tensor) -> str:
        as_logits = f"data.logits={self.columns[0]}" if len(self.columns) == 1 else "data.logits"
        low, high, total = float(row.min()), float(row.max()), float(row.sum())
        if low < -RANGE_SLACK or (high > 1 + RANGE_SLACK and not self.data.normalize):
            return (
                f"the probability {low if low < -RANGE_SLACK else high:.6g} is outside [0, 1]. "
                f"For logits or log-probabilities use {as_logits}, and for counts or percentages "
                "data.normalize=true."
            )
        if self.data.normalize or total == 0:
            return f"the probabilities sum to {total:.6g}. {FIX_OR_DROP}"
        return (
            f"the probabilities sum to {total:.6g}, not 1. If the row has every option, and only "
            "one can be right, set data.normalize=true to divide it by its sum. That would "
            "overstate the likeliest few of a vocabulary, which go in data.top_logprobs."
        )

    def rounded_edges(self, bins: int) -> Tensor:
        precision = working_dtype(self.dtype) if self.data.normalize else self.dtype
        return exact_edges(bins).to(precision).double()


class BinaryProbability(InputKind):
    name, role = "binary_probs", "probs"
    settings = *InputKind.settings, "scale", "fractional"
    ties_complements = True

    def prepare(self, values: Tensor, lengths: Tensor | None = None) -> Tensor:
        if self.data.scale:
            low, high = self.data.scale
            # CUDA divides by a Python number through its reciprocal, which moves 70/100 off 0.7.
            span = torch.full((), high - low, dtype=torch.float64, device=values.device)
            values = (values.double() - low) / span
        values = values.to(working_dtype(values.dtype))
        outside = (values < -RANGE_SLACK) | (values > 1 + RANGE_SLACK)
        return values.clamp(0, 1).masked_fill_(outside, math.nan)

    def logits(self, prepared: Tensor) -> Tensor:
        logs = torch.stack([prepared.neg().log1p_(), prepared.log()], 1)
        return logs if self.data.clip is None else logs.clamp_(min=self._least_log)

    def stated_confidence(self, prepared: Tensor) -> Tensor:
        exact = prepared.double()
        return exact if self.positive else torch.maximum(exact, 1 - exact)

    def predictions(self, values: Tensor, lengths: Tensor | None = None) -> Predictions:
        values = self.prepare(values) if self.data.scale else values
        return Predictions(values, True, self.positive, self.has_classes, self._least_log)

    def probabilities(self, prepared: Tensor) -> Tensor:
        return torch.stack([1 - prepared.double(), prepared.double()], 1)

    def _complaint(self, row: Tensor) -> str:
        value = float(row)
        if self.data.scale:
            return f"{value:.6g} is outside data.scale={self.data.scale}. {FIX_OR_DROP}"
        way_out = (
            "Set data.scale to the ends of its scale: 'data.scale=[0,100]' for percentages, or "
            "'data.scale=[1,5]' for such ratings. If higher is less sure, as with entropy, name "
            "the column with data.uncertainty."
        )
        if 1 < value < _FAR_ABOVE_ONE:
            way_out = (
                "If noise has pushed it above 1, clip the column where it is made. Set data.scale "
                "only if the whole column has another scale, such as [0,100]."
            )
        if value < 0:
            way_out = f"For the logarithm of a confidence, use data.logprob={self.columns[0]}"
            way_out += " and data.correct." if self.has_classes else "."
        if self.has_classes:
            way_out += f" For the log-odds of class 1, use data.logits={self.columns[0]}."
        return f"{value:.6g} is outside [0, 1]. {way_out}"

    def rounded_edges(self, bins: int) -> Tensor:
        low, high = self.data.scale or (0, 1)
        steps = torch.arange(1, bins, dtype=torch.float64)
        stored = ((low * (bins - steps) + high * steps) / bins).to(self.dtype)
        images = self.prepare(stored).double()
        return images[None] if self.positive else torch.stack([images, 1 - images.flip(0)])


def _known_to_hold(tests: Tensor) -> bool:
    """Whether all hold. False on a GPU, which would wait, and in a trace, which cannot branch."""
    return tests.device.type == "cpu" and not is_traced() and bool(tests.all())


def _sums_to_one(values: Tensor, off: Tensor) -> Tensor:
    """Whether rounding explains how far each row's sum is off."""
    classes = values.shape[1]
    explained = off <= sum_slack(values.dtype, classes)
    if _known_to_hold(explained):
        return explained
    # Rows may have been rounded more coarsely before they were stored: to bfloat16, or in print.
    exact = values.double()
    was_bfloat16 = (exact.bfloat16().double() == exact).all(1, keepdim=True)
    explained |= was_bfloat16 & (off <= torch.finfo(torch.bfloat16).eps)
    for steps in 100, 1000, 10_000:
        was_printed = ((exact * steps - (exact * steps).round()).abs() < 1e-3).all(1, keepdim=True)
        explained |= was_printed & (off <= min(classes / steps / 2, MOST_ROUNDING) + 1e-6)
    return explained
