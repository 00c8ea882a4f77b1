"""Sums over whole slices."""

import functools
from typing import ClassVar, NamedTuple

import numpy as np

from calsweep.core.arrays import Floats
from calsweep.stats.summary import Need
from calsweep.stats.summary.rows import Calibrator
from calsweep.stats.summary.sums import Summed
from calsweep.stats.tally.sample import replicates_first
from calsweep.stats.tally.view import SliceView


class Totals(NamedTuple):
    """Weighted sums."""

    weight: Floats
    confidence: Floats
    outcome: Floats
    correct: Floats
    nll: Floats
    brier: Floats


class Means:
    """What the metrics without bins are computed from."""

    need: ClassVar = Need.SUMS
    SUMMED: ClassVar = Summed(Totals._fields[1:])

    def __init__(self, part: SliceView, calibrator: Calibrator) -> None:
        self.sample, self.worst_brier = part.sample, part.plan.kind.worst_brier
        self._part, self._calibrator = part, calibrator
        self._tally = part.tally("means", calibrator)
        self.observed = Totals(*self._tally.totals[..., 0])

    @functools.cached_property
    def replicates(self) -> Totals:
        return Totals(*replicates_first(self._tally.resample()[..., 0, :]))

    @property
    def worst_nll(self) -> Floats:
        """The larger of the worst row's NLL, and what the mean row would score if it were wrong."""
        mean = self.observed.nll / self.observed.weight
        if_wrong = -np.log(np.maximum(-np.expm1(-mean), np.finfo(float).eps))
        return np.asarray(np.maximum(self._part.worst_nll(self._calibrator), if_wrong))
