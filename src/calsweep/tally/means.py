"""Sums over a whole sample."""

import functools
import math
from typing import NamedTuple

import numpy as np

from calsweep.grouping.bootstrap import Floats, Sample
from calsweep.score import Scored


class Totals(NamedTuple):
    """Weighted sums over a sample. Each is a number, or [R] for replicates."""

    weight: Floats
    confidence: Floats
    outcome: Floats
    correct: Floats
    nll: Floats
    brier: Floats


class Means:
    """What the metrics without bins are computed from."""

    def __init__(self, sample: Sample, scored: Scored, worst_brier: float) -> None:
        self.sample, self.worst_brier = sample, worst_brier
        self.scored, self._sums = scored, sample.sum(scored)
        self.observed = Totals(*self._sums.by_bucket[:, 0].sum(axis=-1))

    @functools.cached_property
    def replicates(self) -> Totals:
        return Totals(*self._sums.resample()[:, 0])

    @property
    def worst_nll(self) -> float:
        """The worst NLL that was seen, or if that is less, the mean row's had it been wrong."""
        mean = float(self.observed.nll / self.observed.weight)
        if_wrong = -math.log(max(-math.expm1(-mean), np.finfo(float).eps))
        return max(float(self.scored.nll.max()), if_wrong)
