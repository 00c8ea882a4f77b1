"""What knowing only the class frequencies would score."""

import math

import numpy as np

from calsweep.core.needs import TRUE_CLASS
from calsweep.stats.metrics.estimate import (
    COUNTED_OUTCOMES,
    Draws,
    Metric,
    excess_of_largest,
    stretch,
    with_phantom,
)
from calsweep.stats.statistics.labels import Labels, TrueLabels


def _majority_share(labels: Labels) -> float:
    return float(labels.shares.observed[0])


def _majority_draws(labels: Labels, value: float) -> Draws:
    shares, sample, weight = labels.shares, labels.sample, labels.means.replicates.weight
    observed, plain = shares.observed[: shares.replicates.shape[1]], shares.replicates.max(axis=-1)
    # Rare classes' errors lean upwards, so they count whichever way they go.
    low = value - excess_of_largest(
        observed, -stretch(sample) * np.abs(shares.replicates - observed)
    )
    return Draws(
        plain, with_phantom(low, weight, 0, sample), with_phantom(plain, weight, 1, sample)
    )


def _reference(labels: Labels) -> float:
    """The Brier score of predicting the class frequencies. Halved for a scalar score."""
    shares = labels.shares.observed
    return float((shares * (1 - shares)).sum()) * labels.means.worst_brier / 2


def _skill(labels: Labels) -> float:
    """1 − Brier / the Brier score of the class frequencies."""
    reference, totals = _reference(labels), labels.means.observed
    return 1 - float(totals.brier / totals.weight) / reference if reference > 0 else math.nan


def _skill_draws(labels: Labels, _: float) -> Draws:
    shares, sample, worst = labels.shares, labels.sample, labels.means.worst_brier
    weight, starred = labels.means.replicates.weight, shares.replicates
    brier, observed = labels.means.replicates.brier / weight, shares.observed[: starred.shape[1]]
    change = (observed**2 - starred**2).sum(axis=-1) * worst / 2
    reference = np.maximum(_reference(labels) + change, np.finfo(float).eps)
    # The phantom is wrong where the frequencies are right, or the other way about.
    low, high = (
        1
        - with_phantom(brier, weight, end, sample)
        / with_phantom(reference, weight, worst - end, sample)
        for end in (worst, 0)
    )
    return Draws(1 - brier / reference, low, high)


MAJORITY_ACCURACY = Metric(
    TrueLabels, _majority_share, _majority_draws, needs=(*COUNTED_OUTCOMES, TRUE_CLASS)
)
BRIER_SKILL = Metric(
    Labels, _skill, _skill_draws, bounds=(-math.inf, 1), needs=COUNTED_OUTCOMES, better="higher"
)
