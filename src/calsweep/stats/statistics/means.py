"""Sums over whole slices."""

import functools
from collections.abc import Iterable
from typing import NamedTuple, Self

import numpy as np

from calsweep.core.arrays import Floats
from calsweep.stats.plan import Plan
from calsweep.stats.statistics.sample import replicates_first
from calsweep.stats.statistics.statistic import Statistic
from calsweep.stats.statistics.view import SliceView
from calsweep.stats.summary.rows import Calibrator
from calsweep.stats.summary.sums import Summed


class Totals(NamedTuple):
    """Weighted sums."""

    weight: Floats
    confidence: Floats
    outcome: Floats
    correct: Floats
    nll: Floats
    brier: Floats


class Means(Statistic):
    """What the metrics without bins are computed from."""

    def __init__(self, part: SliceView, calibrator: Calibrator) -> None:
        self.sample, self.worst_brier = part.sample, part.plan.kind.worst_brier
        self._part, self._calibrator = part, calibrator
        self._tally = part.tally("means", calibrator)
        self.observed = Totals(*self._tally.totals[..., 0])

    @classmethod
    def sums(cls, plan: Plan, calibrator: Calibrator) -> dict[str, Summed]:
        return {"means": Summed(Totals._fields[1:])}

    @classmethod
    def views(cls, part: SliceView, calibrator: Calibrator) -> Iterable[Self]:
        return []

    @classmethod
    def joint_views(cls, part: SliceView, calibrator: Calibrator) -> Iterable[Self]:
        return [cls(part, calibrator)]

    @classmethod
    def is_joint(cls, plan: Plan) -> bool:
        return True

    @functools.cached_property
    def replicates(self) -> Totals:
        return Totals(*replicates_first(self._tally.resample()[..., 0, :]))

    @property
    def worst_nll(self) -> Floats:
        """The larger of the worst row's NLL, and what the mean row would score if it were wrong."""
        mean = self.observed.nll / self.observed.weight
        if_wrong = -np.log(np.maximum(-np.expm1(-mean), np.finfo(float).eps))
        return np.asarray(np.maximum(self._part.worst_nll(self._calibrator), if_wrong))
