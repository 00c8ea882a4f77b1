"""`data.fractional`: a row with the outcome f counts as f of a success and 1 − f of a failure."""

from __future__ import annotations

from calsweep.core.lazy import Tensor, torch
from calsweep.data.batch import Batch
from calsweep.kernels.rows import Derivatives, RowKeys
from calsweep.stats.summary.rows import Scored


def both_labels(keys: RowKeys) -> tuple[RowKeys, RowKeys]:
    """The keys with every row a failure, and with every row a success."""
    failures = torch.zeros_like(keys.labels)
    return keys._replace(labels=failures), keys._replace(labels=failures + 1)


def mixed_scores(share: Tensor, failure: Scored, success: Scored) -> Scored:
    outcome, correct, nll = (
        _mixed(share, getattr(failure, name), getattr(success, name))
        for name in ("outcome", "correct", "nll")
    )
    return Scored(success.confidence, outcome, correct, nll, (success.confidence - outcome) ** 2)


def mixed_derivatives(batch: Batch, betas: Tensor) -> Derivatives:
    share = batch.send(batch.compact.observed)
    failure, success = (
        batch.kind.differentiate(batch.predictions, keys, betas)
        for keys in both_labels(batch.row_keys)
    )
    used = (failure.used | (share == 1)) & (success.used | (share == 0))
    return Derivatives(_mixed(share, failure.terms, success.terms) * used, used, success.invalid)


def _mixed(share: Tensor, failure: Tensor, success: Tensor) -> Tensor:
    """A side with no share adds nothing, even if it is infinite."""
    of_failure = torch.where(share < 1, (1 - share) * failure, 0)
    return of_failure + torch.where(share > 0, share * success, 0)
