"""The share of each label, which is all that a model without inputs can know."""

import functools
from typing import ClassVar

import numpy as np

from calsweep.core.arrays import Floats
from calsweep.stats.plan import Plan
from calsweep.stats.summary import Need
from calsweep.stats.summary.rows import Calibrator
from calsweep.stats.summary.sums import Summed
from calsweep.stats.tally.means import Means
from calsweep.stats.tally.view import SliceView

_MOST_RESAMPLED = 256  # the commonest classes; rarer ones move no metric here


class Shares:
    def __init__(self, part: SliceView, name: str) -> None:
        self._part, self._name = part, name
        self._labels, weights = part.weights_by_cell(name)
        self._order = np.argsort(-weights, kind="stable")
        self.observed: Floats = weights[self._order] / weights.sum()  # the commonest first

    @functools.cached_property
    def replicates(self) -> Floats:
        """[R, the first few classes]."""
        kept = min(len(self._order), _MOST_RESAMPLED, self._part.bootstrap.most_cells - 1)
        places = np.minimum(np.argsort(self._order), kept)
        tally = self._part.tally(
            self._name, None, kept + 1, lambda labels: places[self._labels.searchsorted(labels)]
        )
        weights = tally.resample(slice(1))[0].T
        return np.asarray(weights[:, :kept] / weights.sum(axis=-1, keepdims=True))


class Labels:
    """Of the classes that the Brier score counts: for a confidence, being right and wrong."""

    need: ClassVar = Need.SUMS
    name: ClassVar = "labels"

    def __init__(self, part: SliceView, calibrator: Calibrator) -> None:
        self.sample, self.means = part.sample, Means(part, calibrator)
        if self.name not in part.cache:  # all calibrators share them
            part.cache[self.name] = Shares(part, self.name)
        self.shares: Shares = part.cache[self.name]

    @staticmethod
    def summed(plan: Plan) -> Summed:
        return Summed((), codes=lambda keys: keys.label, code_count=plan.kind.classes)


class TrueLabels(Labels):
    """Of the true classes, which a confidence has in a column of their own."""

    name: ClassVar = "true labels"

    @staticmethod
    def summed(plan: Plan) -> Summed:
        if (truths := plan.evaluated.census.truths) is None:
            return Labels.summed(plan)
        known = truths.frame()["truth"].sort().to_numpy()
        return Summed((), None, lambda keys: known.searchsorted(np.asarray(keys.truth)), len(known))
