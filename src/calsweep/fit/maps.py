"""From a batch and fitted parameters to calibrated logits, for scoring and for `calsweep apply`.

A curve sets the probability of one class: the top one, or class 1 under `target: positive`. The
other classes share the rest as they did before.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from calsweep.errors import InputError
from calsweep.fit.curves import CURVES, Parameters, Stated
from calsweep.kernels.interface import working_dtype
from calsweep.kinds import InputKind
from calsweep.lazy import Tensor, torch
from calsweep.read.columns import Codes, rows_by_code
from calsweep.transfer import send


class Calibrated(NamedTuple):
    logits: Tensor  # [n, K]
    # From a curve: the class that it speaks of, which need not be the largest any more.
    chosen: Tensor | None = None  # [n]
    confidence: Tensor | None = None  # [n] float64
    log_odds: Tensor | None = None  # of that confidence


class Uncalibrated:
    """A batch as calibrators see it. `confidence` is c as it is scored uncalibrated."""

    def __init__(
        self, kind: InputKind, prepared: Tensor, lengths: Tensor | None, confidence: Tensor
    ) -> None:
        logits = kind.logits(prepared)
        self.logits, self._lengths = logits.to(working_dtype(logits.dtype)), lengths
        self.kind, self.prepared, self._confidence = kind, prepared, confidence
        self._parts: tuple[Tensor, Stated, Tensor] | None = None

    def split(self) -> tuple[Tensor, Stated, Tensor]:
        """The chosen class [n, 1], what is stated of it, and the logs of the others' shares."""
        if self._parts is None:
            prepared, logits = self.prepared, self.logits
            top = prepared.argmax(1) if prepared.ndim == 2 else (prepared > 0.5).long()
            chosen = (torch.ones_like(top) if self.kind.positive else top)[:, None]
            others = logits.scatter(1, chosen, -math.inf)
            total = others.logsumexp(1, keepdim=True)
            log_odds = (logits.gather(1, chosen).double() - total)[:, 0]
            others = others - total
            if (is_certain := total.isneginf()).any():
                others = torch.where(is_certain, self._even_shares(chosen), others)
            stated = Stated(self._confidence.cpu().numpy(), log_odds.cpu().numpy())
            self._parts = chosen, stated, others
        return self._parts

    def _even_shares(self, chosen: Tensor) -> Tensor:
        places = torch.arange(self.logits.shape[1], device=chosen.device)
        is_other = places != chosen
        if self._lengths is not None:
            is_other &= places < self._lengths[:, None]
        return (is_other / is_other.sum(1, keepdim=True).clamp(min=1)).to(self.logits.dtype).log()


def calibrate(
    name: str, fits: Sequence[Parameters | None], groups: Codes, batch: Uncalibrated
) -> Calibrated:
    """Row i under fits[groups[i]]. Rows with no fit are left as they are."""
    present, codes = np.unique(groups, return_inverse=True)
    used = [fits[group] for group in present]
    if name not in CURVES:
        return Calibrated(_affine(used, codes, batch.logits))
    chosen, stated, others = batch.split()
    mapped = np.array(stated)
    for parameters, rows in zip(used, rows_by_code(codes, len(used)), strict=True):
        if parameters is not None:
            mapped[:, rows] = CURVES[name].apply(parameters, Stated(*mapped[:, rows]))
    confidence, log_odds = send(mapped, others.device)
    for_it, against = (
        torch.nn.functional.logsigmoid(side * log_odds[:, None]).to(others.dtype)
        for side in (1, -1)
    )
    logits = (others + against).scatter_(1, chosen, for_it)
    return Calibrated(logits, chosen[:, 0], confidence, log_odds)


def _affine(fits: Sequence[Parameters | None], codes: np.ndarray, logits: Tensor) -> Tensor:
    classes = logits.shape[1]
    table = np.zeros((2, len(fits), classes))
    for place, fit in enumerate(fits):
        if fit is None or "temperature" in fit:
            table[0, place] = 1 / fit["temperature"] if fit else 1
        elif classes > len(fit["scale"]):
            raise InputError(
                f"Vector scaling was fitted on {len(fit['scale']):,} classes, and cannot take a "
                f"row of {classes:,}. Fit it on rows like these, or use another calibrator."
            )
        else:
            table[:, place] = fit["scale"][:classes], fit["bias"][:classes]
    scale, bias = send(table, logits.device).to(logits.dtype)
    if len(fits) > 1:
        rows = send(codes, logits.device)
        scale, bias = scale[rows], bias[rows]
    return torch.addcmul(bias, logits, scale).masked_fill_(logits.isneginf(), -math.inf)
