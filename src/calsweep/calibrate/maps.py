"""From predictions and fitted parameters to calibrated logits, for scoring and for serving.

A curve sets the probability of one class: the top one, or class 1 under `target: positive`. The
other classes share the rest as they did before.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from calsweep.calibrate.curves import CHOICE, CURVES, HELD_OUT, Parameters, Stated
from calsweep.calibrate.matrix import MATRICES, apply_matrix
from calsweep.calibrate.prediction_sets import THRESHOLDS
from calsweep.core.arrays import Codes, send
from calsweep.core.errors import InputError
from calsweep.core.lazy import Tensor, torch
from calsweep.data.kinds import InputKind
from calsweep.io.read.columns import rows_by_code
from calsweep.kernels.interface import expit
from calsweep.kernels.rows import working_dtype


class Calibrated(NamedTuple):
    logits: Tensor  # [n, K]
    # From a curve: the class that it calibrates, which need not be the largest any more.
    chosen: Tensor | None = None  # [n]
    confidence: Tensor | None = None  # [n] float64
    log_odds: Tensor | None = None  # of that confidence


class Uncalibrated:
    """A batch as calibrators see it."""

    def __init__(
        self, kind: InputKind, prepared: Tensor, lengths: Tensor | None, confidence: Tensor | None
    ) -> None:
        """`confidence` is c as it is scored uncalibrated. By default it follows from the logits."""
        self.kind, self.prepared = kind, prepared
        self._lengths, self._confidence = lengths, confidence
        self._parts: tuple[Tensor, Stated, Tensor] | None = None

    def split(self) -> tuple[Tensor, Stated, Tensor]:
        """Split as `InputKind.split` does, with the confidence beside its log-odds."""
        if self._parts is None:
            chosen, log_odds, others = self.kind.split(self.prepared, self._lengths)
            confidence = expit(log_odds) if self._confidence is None else self._confidence
            if not self.kind.has_confidence:  # a score stands for both
                confidence = log_odds
            self._parts = chosen, Stated(confidence, log_odds), others
        return self._parts


def on_device(parameters: Parameters, device: torch.device) -> Parameters:
    """Make the parameters' lists of numbers float64 tensors, as `calibrate` takes them."""
    return {
        name: send(np.array(value, float), device) if isinstance(value, list) else value
        for name, value in parameters.items()
        if name not in ("columns", THRESHOLDS, CHOICE, HELD_OUT)
    }


def calibrate(
    name: str, fits: Sequence[Parameters | None], groups: Codes | None, batch: Uncalibrated
) -> Calibrated:
    """Calibrate row i with fits[groups[i]], or every row with the only fit. Rows with no fit stay
    as they are. With no groups it is all torch, with no branch on values, so it can be exported."""
    if name not in CURVES:
        logits = batch.kind.logits(batch.prepared)
        affine = functools.partial(apply_matrix, name) if name in MATRICES else _affine
        return Calibrated(_by_group(affine, fits, groups, logits.to(working_dtype(logits.dtype))))

    def curve(parameters: Parameters, stated: Tensor) -> Tensor:
        return torch.stack(CURVES[name].apply(parameters, Stated(*stated.unbind(1))), 1)

    chosen, stated, others = batch.split()
    if CURVES[name].is_smooth and groups is not None and len(fits) > 1 and None not in fits:
        confidence, log_odds = CURVES[name].apply(
            _of_each_row(fits, groups, stated.log_odds), stated
        )
    else:
        confidence, log_odds = _by_group(curve, fits, groups, torch.stack(stated, 1)).T.contiguous()
    logits = batch.kind.join(chosen, log_odds, others)
    return Calibrated(logits, chosen[:, 0], confidence, log_odds)


def picked(which: Tensor, *options: Tensor) -> Tensor:
    """Take row i from options[which[i]]."""
    result, which = options[0], which.view((-1, 1)[: options[0].ndim])
    for number, option in enumerate(options[1:], 1):
        result = torch.where(which == number, option, result)
    return result


def _of_each_row(fits: Sequence[Any], groups: Codes, like: Tensor) -> Parameters:
    """Give each row [n] its group's parameters, which is faster than parting the rows."""
    rows = send(groups, like.device)
    by_group = {name: np.array([fit[name] for fit in fits]) for name in fits[0]}
    return {name: send(own, like.device).index_select(0, rows) for name, own in by_group.items()}


def _by_group(
    function: Callable[[Parameters, Tensor], Tensor],
    fits: Sequence[Parameters | None],
    groups: Codes | None,
    values: Tensor,
) -> Tensor:
    def under(fit: Parameters | None, rows: Tensor) -> Tensor:
        return rows if fit is None else function(fit, rows)

    if groups is None or groups.min() == groups.max():
        return under(fits[0 if groups is None else groups[0]], values)
    present, codes = np.unique(groups, return_inverse=True)
    mapped = torch.empty_like(values)
    for group, members in zip(present, rows_by_code(codes, len(present)), strict=True):
        rows = send(members, values.device)
        mapped.index_copy_(0, rows, under(fits[group], values.index_select(0, rows)))
    return mapped


def _affine(parameters: Parameters, logits: Tensor) -> Tensor:
    if "temperature" in parameters:
        return logits * (1 / parameters["temperature"])  # type: ignore[no-any-return]
    classes = logits.shape[1]
    if classes > len(parameters["scale"]):
        raise InputError(
            f"Vector scaling was fitted on {len(parameters['scale']):,} classes, and cannot take a "
            f"row of {classes:,}. Fit it on rows like these, or use another calibrator."
        )
    scale, bias = (parameters[name][:classes].to(logits.dtype) for name in ("scale", "bias"))
    return torch.addcmul(bias, logits, scale).masked_fill_(logits.isneginf(), -math.inf)
