"""`data.fractional`: a row with the outcome f counts as f of a success and 1 − f of a failure."""

from __future__ import annotations

from calsweep.batches import Batch
from calsweep.kernels.interface import Derivatives
from calsweep.lazy import Tensor, torch
from calsweep.summary.rows import Scored
from calsweep.transfer import send


def both_labels(batch: Batch) -> tuple[Tensor, Tensor]:
    return torch.zeros_like(batch.labels), torch.ones_like(batch.labels)


def share_of(batch: Batch) -> Tensor:
    assert batch.keys.share is not None
    return send(batch.keys.share, batch.labels.device)


def mixed_scores(share: Tensor, failure: Scored, success: Scored) -> Scored:
    outcome, correct, nll = (
        _mixed(share, getattr(failure, name), getattr(success, name))
        for name in ("outcome", "correct", "nll")
    )
    return Scored(success.confidence, outcome, correct, nll, (success.confidence - outcome) ** 2)


def mixed_derivatives(
    batch: Batch, betas: Tensor, groups: Tensor, weights: Tensor | None
) -> Derivatives:
    share, whole = share_of(batch), 1 if weights is None else weights
    failure, success = (
        batch.kind.derivatives(batch.prepared, labels, betas, groups, part * whole)
        for labels, part in zip(both_labels(batch), (1 - share, share), strict=True)
    )
    return Derivatives(
        failure.sums + success.sums,
        _mixed(share, failure.slope, success.slope),
        _mixed(share, failure.curvature, success.curvature),
        (failure.used | (share == 1)) & (success.used | (share == 0)),
        success.invalid,
    )


def _mixed(share: Tensor, failure: Tensor, success: Tensor) -> Tensor:
    """A side with no share adds nothing, even if it is infinite."""
    of_failure = torch.where(share < 1, (1 - share) * failure, 0)
    return of_failure + torch.where(share > 0, share * success, 0)
