"""The mean of an ensemble's members, on any device."""

from __future__ import annotations

import math

from calsweep.core.lazy import Tensor, cpu, torch
from calsweep.kernels.rows import working_dtype


def of_logits(logits: Tensor) -> tuple[Tensor, Tensor]:
    """From logits [n, M, K], give the logarithm of the members' mean probabilities [n, K], and
    the mutual information [n] in float64: the members' mean divergence from that mean.

    A row with an invalid member gets the first such member's logits, which can be explained.
    """
    if logits.device.type == "cpu" and not is_traced():
        return cpu.average(logits)
    logits = logits.to(working_dtype(logits.dtype))
    logs = logits.log_softmax(2)
    mean = logs.logsumexp(1) - math.log(logits.shape[1])
    terms = (logs.exp() * (logs - mean[:, None])).masked_fill_(logs.isneginf(), 0)
    information = terms.sum(2, dtype=torch.float64).mean(1).clamp_(min=0)
    return or_the_first_invalid(mean, logits, ~logits.amax(2).isfinite()), information


def or_the_first_invalid(mean: Tensor, members: Tensor, is_invalid: Tensor) -> Tensor:
    """Replace a row of `mean` [n, K] by one of its `members` [n, M, K], if any `is_invalid`."""
    has_any, first = is_invalid.max(1, keepdim=True)
    chosen = members.gather(1, first[:, :, None].expand(-1, 1, members.shape[2]))[:, 0]
    return torch.where(has_any, chosen.to(mean.dtype), mean)


def is_traced() -> bool:
    """Whether torch is recording this call, which then can neither branch nor leave torch."""
    return bool(torch.compiler.is_compiling() or torch.jit.is_tracing())  # type: ignore[attr-defined, no-untyped-call]
