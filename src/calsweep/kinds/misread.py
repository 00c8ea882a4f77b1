"""Heuristics for valid predictions that look like another kind of input.

Each returns None, or the rest of a warning that starts with the column's name.
"""

from calsweep.lazy import Tensor

_GLANCE = 8, 32  # rows and classes checked first, which nearly always decide it


def as_every_class(values: Tensor) -> str | None:
    if values.ndim < 2 or values.shape[1] < 3:
        return None
    if any((part[:, 1:] > part[:, :-1]).any() for part in _in_turn(values)):
        return None
    return (
        "is sorted in every row, like a model's likeliest tokens, but is read as all of its "
        "classes. That overstates the confidence. Give each token with its logprob, in "
        "data.top_logprobs."
    )


def as_logits(values: Tensor) -> str | None:
    if values.ndim < 2 or any((part < 0).any() for part in _in_turn(values)):
        return None
    if not ((values.float().sum(1) - 1).abs() < 0.03).all():
        return None
    return "sums to 1 in every row, but is read as logits. For probabilities, use data.probs."


def as_log_odds(values: Tensor) -> str | None:
    """Flag log-probabilities or probabilities. A rare event's logits seldom come near 0."""
    if -0.05 < (largest := values.max()) <= 0 and values.float().median() > -1.5:
        return (
            "has values up to 0 and none above, as log-probabilities do, but is read as log-odds. "
            "For the logarithm of a confidence, use data.logprob and data.correct."
        )
    if largest <= 1 and values.min() >= 0:
        return "lies between 0 and 1, but is read as log-odds. For a probability, use data.probs."
    return None


def _in_turn(values: Tensor) -> tuple[Tensor, Tensor]:
    return values[: _GLANCE[0], : _GLANCE[1]], values
