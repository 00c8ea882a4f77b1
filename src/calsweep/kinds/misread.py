"""Heuristics for valid predictions that look like another kind of input.

Each takes the `Sign`s that the score kernel has counted over a whole source. It returns None, or
the rest of a warning that starts with the column's name.
"""

import numpy as np
import numpy.typing as npt

from calsweep.kernels.rows import Sign

Signs = npt.NDArray[np.int64]


def as_every_class(signs: Signs, classes: int) -> str | None:
    if classes < 3 or signs[Sign.RISING]:
        return None
    return (
        "is sorted in every row, like a model's likeliest tokens, but is read as all of its "
        "classes. That overstates the confidence. Give each token with its logprob, in "
        "data.top_logprobs."
    )


def as_logits(signs: Signs) -> str | None:
    if signs[Sign.IMPROBABLE]:
        return None
    return "sums to 1 in every row, but is read as logits. For probabilities, use data.probs."


def as_log_odds(signs: Signs) -> str | None:
    """Flag log-probabilities or probabilities. A rare event's logits seldom come near 0."""
    if not signs[Sign.RISING] and signs[Sign.NEAR_ZERO] and signs[Sign.MOSTLY_HIGH] > 0:
        return (
            "has values up to 0 and none above, as log-probabilities do, but is read as log-odds. "
            "For the logarithm of a confidence, use data.logprob and data.correct."
        )
    if not signs[Sign.IMPROBABLE]:
        return "lies between 0 and 1, but is read as log-odds. For a probability, use data.probs."
    return None
