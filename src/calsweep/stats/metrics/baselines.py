"""What knowing only the class frequencies would score."""

import functools
import math
from typing import ClassVar

import numpy as np

from calsweep.core.arrays import Floats, Indices
from calsweep.core.needs import TRUE_CLASS
from calsweep.data.keys import BatchKeys, Keys
from calsweep.stats.metrics.estimate import (
    COUNTED_OUTCOMES,
    Draws,
    Metric,
    excess_of_largest,
    stretch,
    with_phantom,
)
from calsweep.stats.metrics.means import Means
from calsweep.stats.plan import Plan
from calsweep.stats.statistics.statistic import Statistic
from calsweep.stats.statistics.view import SliceView
from calsweep.stats.summary.rows import Calibrator
from calsweep.stats.summary.sums import Cells

_MOST_RESAMPLED = 256  # the commonest classes; rarer ones move no metric here


class Shares:
    def __init__(self, part: SliceView, name: str) -> None:
        self._part, self._name = part, name
        self._labels, weights = part.weights_by_cell(name)
        self._order = np.argsort(-weights, kind="stable")
        self.observed: Floats = weights[self._order] / weights.sum()  # the commonest first

    @functools.cached_property
    def replicates(self) -> Floats:
        """Replicates [R, classes] of the commonest classes' shares."""
        kept = min(len(self._order), _MOST_RESAMPLED, self._part.bootstrap.most_cells - 1)
        places = np.minimum(np.argsort(self._order), kept)
        tally = self._part.tally(
            self._name, None, kept + 1, lambda labels: places[self._labels.searchsorted(labels)]
        )
        weights = tally.resample(slice(1))[0].T
        return np.asarray(weights[:, :kept] / weights.sum(axis=-1, keepdims=True))


class Labels(Statistic):
    """The shares of the classes that the Brier score counts: for a confidence, right and wrong."""

    name: ClassVar[str] = "labels"
    is_shared = True

    def __init__(self, part: SliceView, calibrator: Calibrator) -> None:
        self.sample, self.means = part.sample, Means(part, calibrator)
        if self.name not in part.cache:  # all calibrators share them
            part.cache[self.name] = Shares(part, self.name)
        self.shares: Shares = part.cache[self.name]

    @classmethod
    def cells_in(cls, plan: Plan, calibrator: Calibrator) -> Cells:
        return Cells(codes=lambda keys: keys.label, code_count=plan.kind.classes)


class TrueLabels(Labels):
    """The shares of the true classes, which a confidence has in a column of their own."""

    name = "true labels"

    @classmethod
    def cells_in(cls, plan: Plan, calibrator: Calibrator) -> Cells:
        if (known := plan.evaluated.reader.true_classes) is None:
            return super().cells_in(plan, calibrator)

        def codes(keys: Keys | BatchKeys) -> Indices:
            return known.searchsorted(np.asarray(keys.truth))

        return Cells(codes=codes, code_count=len(known))


def _majority_share(labels: Labels) -> float:
    return float(labels.shares.observed[0])


def _majority_draws(labels: Labels, value: float) -> Draws:
    shares, sample, weight = labels.shares, labels.sample, labels.means.replicates.weight
    observed, plain = shares.observed[: shares.replicates.shape[1]], shares.replicates.max(axis=-1)
    # Rare classes' errors lean upwards, so they count whichever way they go.
    errors = -stretch(sample) * np.abs(shares.replicates - observed)
    low = with_phantom(value - excess_of_largest(observed, errors), weight, 0, sample)
    return Draws(plain, low, with_phantom(plain, weight, 1, sample))


def _reference(labels: Labels) -> float:
    """Return the Brier score of predicting the class frequencies, halved for a scalar score."""
    shares = labels.shares.observed
    return float((shares * (1 - shares)).sum()) * labels.means.worst_brier / 2


def _skill(labels: Labels) -> float:
    """Brier skill score: 1 − Brier / the Brier score of the class frequencies."""
    reference, totals = _reference(labels), labels.means.observed
    return 1 - float(totals.brier / totals.weight) / reference if reference > 0 else math.nan


def _skill_draws(labels: Labels, _: float) -> Draws:
    shares, sample, worst = labels.shares, labels.sample, labels.means.worst_brier
    weight, replicates = labels.means.replicates.weight, shares.replicates
    brier = labels.means.replicates.brier / weight
    observed = shares.observed[: replicates.shape[1]]
    change = (observed**2 - replicates**2).sum(axis=-1) * worst / 2
    reference = np.maximum(_reference(labels) + change, np.finfo(float).eps)
    # The phantom is wrong where the frequencies are right, or the other way about.
    joined = functools.partial(with_phantom, weight=weight, sample=sample)
    low = 1 - joined(brier, worst=worst) / joined(reference, worst=0)
    high = 1 - joined(brier, worst=0) / joined(reference, worst=worst)
    return Draws(1 - brier / reference, low, high)


MAJORITY_ACCURACY = Metric(
    TrueLabels, _majority_share, _majority_draws, needs=(*COUNTED_OUTCOMES, TRUE_CLASS)
)
BRIER_SKILL = Metric(
    Labels, _skill, _skill_draws, bounds=(-math.inf, 1), needs=COUNTED_OUTCOMES, better="higher"
)
