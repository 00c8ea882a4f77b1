"""What stored predictions mean: how each kind is checked, scored as it is, and made logits."""

import math
from abc import ABC, abstractmethod

import torch
from torch import Tensor

from calsweep import kernels
from calsweep.config.schema import Data
from calsweep.errors import MEND_OR_DROP
from calsweep.kernels.interface import Scores, working_dtype
from calsweep.read.layout import Layout

_RANGE_SLACK = 1e-4  # stored probabilities of 1.00001 are common
_SUM_SLACK, _MOST_ROUNDING = 1e-3, 0.03


class InputKind(ABC):
    def __init__(self, layout: Layout, data: Data) -> None:
        self.layout, self.data = layout, data

    @abstractmethod
    def prepare(self, values: Tensor, lengths: Tensor | None = None) -> Tensor:
        """The values as the other methods take them, with NaN in any row that is out of range."""

    @abstractmethod
    def logits(self, prepared: Tensor) -> Tensor:
        """What a calibrator sees, [n, K]."""

    @property
    @abstractmethod
    def scores_stored(self) -> bool:
        """Whether the uncalibrated scores are `stored_scores`, not those of `logits` at T = 1."""

    @abstractmethod
    def stored_scores(self, prepared: Tensor, labels: Tensor) -> Scores: ...

    @abstractmethod
    def probabilities(self, prepared: Tensor) -> Tensor:
        """Of every class, uncalibrated, [n, K]."""

    @abstractmethod
    def complaint(self, row: Tensor) -> str:
        """What is wrong with an invalid row that holds no NaN, and the way out."""

    def explain(self, row: Tensor) -> str:
        if row.isnan().any():
            return f"the prediction holds NaN or null. {MEND_OR_DROP}"
        if row.isposinf().any():
            return f"the prediction holds +inf. {MEND_OR_DROP}"
        return self.complaint(row.double())

    def scaled_scores(
        self, prepared: Tensor, labels: Tensor, betas: Tensor, groups: Tensor
    ) -> Scores:
        logits = self.logits(prepared)
        return self._on_target(
            kernels.for_device(logits.device).score(logits, labels, betas, groups), labels
        )

    def scores_of(self, logits: Tensor, labels: Tensor) -> Scores:
        """Of logits as they are."""
        one = torch.ones((1, 1), dtype=torch.float64, device=logits.device)
        scores = kernels.for_device(one.device).score(logits, labels, one, torch.zeros_like(labels))
        return self._on_target(scores, labels)

    def _on_target(self, scores: Scores, labels: Tensor) -> Scores:
        """The kernel speaks of the top class of a vector, and the input may ask for otherwise."""
        if self.layout.positive:
            top_is_one = scores.correct == (labels == 1)
            positive = torch.where(top_is_one, scores.confidence, 1 - scores.confidence)
            scores = scores._replace(confidence=positive)
        return scores if self.layout.is_vector else scores._replace(brier=scores.brier / 2)

    def edge_images(self, bins: int, stored: torch.dtype) -> Tensor:
        """The confidences [ways, bins − 1] of stored values that lie on the inner edges k/bins."""
        return torch.arange(1, bins, dtype=torch.float64)[None] / bins


class Logits(InputKind):
    def prepare(self, values: Tensor, lengths: Tensor | None = None) -> Tensor:
        return (
            values if self.layout.is_vector else torch.stack([torch.zeros_like(values), values], 1)
        )

    def logits(self, prepared: Tensor) -> Tensor:
        if self.data.clip is None:
            return prepared
        logs = prepared.to(working_dtype(prepared.dtype)).log_softmax(1)
        return torch.where(logs.isneginf(), logs, logs.clamp(min=math.log(self.data.clip)))

    @property
    def scores_stored(self) -> bool:
        return self.data.clip is not None

    def stored_scores(self, prepared: Tensor, labels: Tensor) -> Scores:
        return self.scores_of(prepared, labels)

    def probabilities(self, prepared: Tensor) -> Tensor:
        return prepared.softmax(1, dtype=working_dtype(prepared.dtype))

    def complaint(self, row: Tensor) -> str:
        return f"every logit is -inf, so no class is possible. {MEND_OR_DROP}"


class Probabilities(InputKind):
    """Vectors. They never go through softmax uncalibrated, which would move them off an edge."""

    scores_stored = True

    def prepare(self, values: Tensor, lengths: Tensor | None = None) -> Tensor:
        if lengths is not None:
            padding = torch.arange(values.shape[1], device=values.device) >= lengths[:, None]
            return self.prepare(values.masked_fill(padding, 0)).masked_fill_(padding, -math.inf)
        probabilities = values.to(working_dtype(values.dtype))
        total = probabilities.sum(1, keepdim=True)
        valid = probabilities.amin(1, keepdim=True) >= -_RANGE_SLACK
        if self.data.normalize:
            valid &= (total > 0) & total.isfinite()
            # A row that sums to 1 but for rounding is left as it is, and so stays on any edge.
            is_whole = (total - 1).abs() <= 4 * torch.finfo(total.dtype).eps
            probabilities = probabilities / total.masked_fill(is_whole, 1)
        else:
            valid &= _sums_to_one(values, (total - 1).abs())
            valid &= probabilities.amax(1, keepdim=True) <= 1 + _RANGE_SLACK
        return probabilities.clamp(0, 1).masked_fill_(~valid, math.nan)

    def logits(self, prepared: Tensor) -> Tensor:
        logs = prepared.clamp(min=self.data.clip or 0).log_()
        # Padding is no class, so it is not raised to the clip.
        return logs.masked_fill_(prepared.isneginf(), -math.inf) if self.data.clip else logs

    def stored_scores(self, prepared: Tensor, labels: Tensor) -> Scores:
        largest, top = prepared.max(1)
        at_label = labels.long()[:, None]
        of_label = prepared.gather(1, at_label)
        brier = prepared.clamp(min=0).scatter_(1, at_label, of_label - 1).square_().sum(1)
        confidence = prepared[:, 1] if self.layout.positive else largest
        nll = 0 - of_label.log().T
        return Scores(confidence.double()[None], nll, brier[None], top == labels, largest.isnan())

    def probabilities(self, prepared: Tensor) -> Tensor:
        return prepared.clamp(min=0)

    def complaint(self, row: Tensor) -> str:
        as_logits = (
            f"data.logits={self.layout.columns[0]}"
            if len(self.layout.columns) == 1
            else "data.logits"
        )
        low, high, total = float(row.min()), float(row.max()), float(row.sum())
        if low < -_RANGE_SLACK or (high > 1 + _RANGE_SLACK and not self.data.normalize):
            return (
                f"the probability {low if low < -_RANGE_SLACK else high:.6g} is outside [0, 1]. "
                f"For logits or log-probabilities use {as_logits}, and for counts or percentages "
                "data.normalize=true."
            )
        if self.data.normalize or total == 0:
            return f"the probabilities sum to {total:.6g}. {MEND_OR_DROP}"
        return (
            f"the probabilities sum to {total:.6g}, not 1. Set data.normalize=true to divide each "
            "row by its sum."
        )

    def edge_images(self, bins: int, stored: torch.dtype) -> Tensor:
        precision = working_dtype(stored) if self.data.normalize else stored
        return super().edge_images(bins, stored).to(precision).double()


class Probability(InputKind):
    """One number a row: P(class 1), or a confidence, whose class 1 is being right."""

    scores_stored = True

    def prepare(self, values: Tensor, lengths: Tensor | None = None) -> Tensor:
        if self.data.scale:
            low, high = self.data.scale
            values = (values.double() - low) / (high - low)
        values = values.to(working_dtype(values.dtype))
        outside = (values < -_RANGE_SLACK) | (values > 1 + _RANGE_SLACK)
        return values.clamp(0, 1).masked_fill_(outside, math.nan)

    def logits(self, prepared: Tensor) -> Tensor:
        logs = torch.stack([prepared.neg().log1p_(), prepared.log()], 1)
        return logs if self.data.clip is None else logs.clamp_(min=math.log(self.data.clip))

    def stored_scores(self, prepared: Tensor, labels: Tensor) -> Scores:
        is_one, exact = labels == 1, prepared.double()
        confidence = exact if self.layout.positive else torch.maximum(exact, 1 - exact)
        nll = 0 - torch.where(is_one, prepared.log(), prepared.neg().log1p_())
        brier = (prepared - is_one.to(prepared.dtype)).square_()
        correct = (prepared > 0.5) == is_one
        return Scores(confidence[None], nll[None], brier[None], correct, prepared.isnan())

    def probabilities(self, prepared: Tensor) -> Tensor:
        return torch.stack([1 - prepared.double(), prepared.double()], 1)

    def complaint(self, row: Tensor) -> str:
        value = float(row)
        if self.data.scale:
            return f"{value:.6g} is outside data.scale={self.data.scale}. {MEND_OR_DROP}"
        return (
            f"{value:.6g} is outside [0, 1]. For percentages or ratings, set data.scale, as in "
            f"'data.scale=[0,100]'; for a binary logit, use data.logits={self.layout.columns[0]}."
        )

    def edge_images(self, bins: int, stored: torch.dtype) -> Tensor:
        low, high = self.data.scale or (0, 1)
        steps = torch.arange(1, bins, dtype=torch.float64)
        images = self.prepare(((low * (bins - steps) + high * steps) / bins).to(stored)).double()
        return images[None] if self.layout.positive else torch.stack([images, 1 - images.flip(0)])


def _sums_to_one(values: Tensor, off: Tensor) -> Tensor:
    """Whether rounding explains how far each row's sum is off."""
    rounding, classes = torch.finfo(values.dtype), values.shape[1]
    # Each of a vocabulary's tiniest float16 probabilities is rounded to a fixed step.
    explained = off <= _SUM_SLACK + rounding.eps * (1 + classes * rounding.smallest_normal / 2)
    if explained.all():
        return explained
    # Rows may have been rounded more coarsely before they were stored: to bfloat16, or in print.
    exact = values.double()
    was_bfloat16 = (exact.bfloat16().double() == exact).all(1, keepdim=True)
    explained |= was_bfloat16 & (off <= torch.finfo(torch.bfloat16).eps)
    for steps in 100, 1000, 10_000:
        was_printed = ((exact * steps - (exact * steps).round()).abs() < 1e-3).all(1, keepdim=True)
        explained |= was_printed & (off <= min(classes / steps / 2, _MOST_ROUNDING) + 1e-6)
    return explained


def form_of(layout: Layout, data: Data) -> InputKind:
    if layout.role == "logits":
        return Logits(layout, data)
    return Probabilities(layout, data) if layout.is_vector else Probability(layout, data)
