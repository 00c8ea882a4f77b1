"""The share of each label, which is all that a model without inputs can know."""

import functools
from typing import ClassVar

import numpy as np

from calsweep.core.arrays import Floats, Indices
from calsweep.data.keys import Keys
from calsweep.data.keys.batch import BatchKeys
from calsweep.stats.plan import Plan
from calsweep.stats.statistics.means import Means
from calsweep.stats.statistics.statistic import Statistic
from calsweep.stats.statistics.view import SliceView
from calsweep.stats.summary.rows import Calibrator
from calsweep.stats.summary.sums import Summed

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


class Labels(Statistic):
    """Of the classes that the Brier score counts: for a confidence, being right and wrong."""

    name: ClassVar = "labels"

    def __init__(self, part: SliceView, calibrator: Calibrator) -> None:
        self.sample, self.means = part.sample, Means(part, calibrator)
        if self.name not in part.cache:  # all calibrators share them
            part.cache[self.name] = Shares(part, self.name)
        self.shares: Shares = part.cache[self.name]

    @classmethod
    def sums(cls, plan: Plan, calibrator: Calibrator) -> dict[str, Summed]:
        by_label = Summed((), codes=lambda keys: keys.label, code_count=plan.kind.classes)
        return {cls.name: by_label._replace(is_shared=True)}


class TrueLabels(Labels):
    """Of the true classes, which a confidence has in a column of their own."""

    name: ClassVar = "true labels"

    @classmethod
    def sums(cls, plan: Plan, calibrator: Calibrator) -> dict[str, Summed]:
        if (truths := plan.evaluated.census.truths) is None:
            return super().sums(plan, calibrator)
        known = truths.frame()["truth"].sort().to_numpy()

        def codes(keys: Keys | BatchKeys) -> Indices:
            return known.searchsorted(np.asarray(keys.truth))

        return {cls.name: Summed((), codes=codes, code_count=len(known), is_shared=True)}
