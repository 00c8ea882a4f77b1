"""`data.fractional`: a row with the outcome f counts as f of a success and 1 − f of a failure."""

from __future__ import annotations

from calsweep.core.lazy import Tensor, torch
from calsweep.data.batch import Batch
from calsweep.kernels.rows import Derivatives, RowKeys
from calsweep.stats.summary.rows import Scored


def both_labels(keys: RowKeys) -> tuple[RowKeys, RowKeys]:
    """Give the keys with every row a failure, and with every row a success."""
    failures = torch.zeros_like(keys.labels)
    return keys._replace(labels=failures), keys._replace(labels=failures + 1)


def mixed_scores(share: Tensor, failure: Scored, success: Scored) -> Scored:
    outcome = _mixed(share, failure.outcome, success.outcome)
    correct = _mixed(share, failure.correct, success.correct)
    nll = _mixed(share, failure.nll, success.nll)
    return Scored(success.confidence, outcome, correct, nll, (success.confidence - outcome) ** 2)


def mixed_derivatives(batch: Batch, betas: Tensor) -> Derivatives:
    share = batch.send(batch.compact.observed)
    sides = both_labels(batch.row_keys)
    failure, success = (batch.kind.differentiate(batch.predictions, keys, betas) for keys in sides)
    used = (failure.used | (share == 1)) & (success.used | (share == 0))
    return Derivatives(_mixed(share, failure.terms, success.terms) * used, used, success.invalid)


def _mixed(share: Tensor, failure: Tensor, success: Tensor) -> Tensor:
    """Weigh the two sides by their shares. One with no share adds nothing, even if infinite."""
    of_failure = torch.where(share < 1, (1 - share) * failure, 0)
    return of_failure + torch.where(share > 0, share * success, 0)
