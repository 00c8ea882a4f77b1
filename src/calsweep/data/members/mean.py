"""The mean of members' probabilities, in the form that a single member has."""

from __future__ import annotations

import dataclasses

from calsweep.core.lazy import Tensor, torch
from calsweep.core.settings import Data
from calsweep.data.kinds import InputKind
from calsweep.data.kinds.logits import BinaryLogit, Logits
from calsweep.data.kinds.probabilities import BinaryProbability, Probabilities
from calsweep.io.read.source import Source
from calsweep.kernels.members import of_logits, or_the_first_invalid
from calsweep.kernels.rows import working_dtype

INFORMATION = "mutual information of the members"  # a loop keeps this column beside their mean


def kind_of_a_member(
    source: Source, role: str, columns: list[str], data: Data, is_vector: bool
) -> InputKind:
    data = dataclasses.replace(data, classes=None)
    kinds = {"logits": (BinaryLogit, Logits), "probs": (BinaryProbability, Probabilities)}
    return kinds[role][is_vector and not data.multilabel](source, columns, data)


def mean_of(members: Tensor, kind: InputKind) -> tuple[Tensor, Tensor]:
    """Average members [n, M, K], or binary ones [n, M], which `kind` reads one by one.

    It gives the mean in the working precision, and its mutual information [n]. Under
    data.multilabel each class is a binary score, and that has the mean's shape.
    """
    if members.ndim == 3 and not kind.is_vector:
        rows, count, classes = members.shape
        mean, information = mean_of(members.transpose(1, 2).reshape(-1, count), kind)
        return mean.view(rows, classes), information.view(rows, classes)
    prepared = kind.prepare(members.flatten(0, 1))
    if kind.stores_logits:
        mean, information = of_logits(prepared.reshape(*members.shape[:2], -1))
        return mean if kind.is_vector else mean[:, 1] - mean[:, 0], information

    # Not through logarithms, which would move a share of votes off a bin's edge.
    every = kind.probabilities(prepared).reshape(*members.shape[:2], -1)
    stored = members if kind.is_vector else members[..., None]
    dtype = working_dtype(members.dtype)
    total = (every if kind.is_vector else stored).sum(1, dtype=torch.float64)
    divisor = torch.full((), members.shape[1], dtype=torch.float64, device=members.device)
    if kind.is_vector:  # members that were rounded in print give a mean that is not
        sums = total.sum(1, keepdim=True)
        is_off = (sums / divisor - 1).abs() > 4 * torch.finfo(dtype).eps
        divisor = torch.where(is_off, sums, divisor)
    mean = or_the_first_invalid((total / divisor).to(dtype), stored, every.amax(2).isnan())
    return mean if kind.is_vector else mean[:, 0], of_logits(every.log())[1]
