"""Signs that valid predictions are of another kind than they are read as.

Each takes some of one model's rows, and says what they look like, or gives None. An untrained
model's logits are small and alike, and so must pass.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from calsweep.core.arrays import Floats
from calsweep.kernels.rows import MOST_ROUNDING

FEWEST_ROWS = 30  # below which chance could make them look misread
_AS_PROBABILITIES = "Name those with data.probs, or pass them as `probs`"


class Misreading(NamedTuple):
    sign: str  # follows the column's name
    way_out: str


Suspicion = Callable[[Floats], Misreading | None]


def of_probabilities(rows: Floats) -> Misreading | None:
    filled = np.where(np.isfinite(rows), rows, 0)
    if (filled < 0).any() or (np.abs(filled.sum(axis=1) - 1) >= MOST_ROUNDING).any():
        return None
    return Misreading("sums to 1 in every row, as probabilities do", _AS_PROBABILITIES)


def of_the_likeliest(rows: Floats) -> Misreading | None:
    """Suspect sorted rows, unless each class simply keeps to a range of its own."""
    before, after = rows[:, :-1], rows[:, 1:]
    if rows.shape[1] < 3 or (after > before).any() or (rows == rows[0]).all():
        return None
    with np.errstate(over="ignore"):
        mass = np.exp(rows).sum(axis=1)
    are_logprobs = mass.max() < 1 + MOST_ROUNDING and mass.min() < 1 - MOST_ROUNDING
    overlap = (np.fmax.reduce(after) > np.fmin.reduce(before)).all()
    if not (are_logprobs or overlap):
        return None
    return Misreading(
        "is sorted in every row, like a model's likeliest tokens, and would overstate the "
        "confidence as all of its classes",
        "Give each token with its logprob, in data.top_logprobs",
    )


def are_plainly_logits(some: Floats) -> bool:
    """Whether a few classes of a single row clear all rows of both of those suspicions."""
    return bool((np.isfinite(some) & (some < 0)).any() and (some[1:] > some[:-1]).any())


def of_a_logprob(values: Floats) -> Misreading | None:
    """Suspect values up to 0. A rare event's log-odds are negative too, but seldom near 0."""
    if not (-0.05 < values.max() <= 0 and np.median(values) > -1.5 and values.min() < -0.3):
        return None
    way_out = "For the logarithm of a confidence, use data.logprob and data.correct"
    return Misreading("has values up to 0 and none above, as log-probabilities do", way_out)


def of_a_probability(values: Floats) -> Misreading | None:
    """Suspect values within [0, 1] that cover much of it, or crowd against one of its ends."""
    low, high = values.min(), values.max()
    is_crowded = min(low, 1 - high) < (high - low) / 20
    if low < 0 or high > 1 or not (is_crowded or high - low > 0.35):
        return None
    return Misreading("lies between 0 and 1, as probabilities do", _AS_PROBABILITIES)
