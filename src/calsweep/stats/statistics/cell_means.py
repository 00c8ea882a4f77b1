"""The mean of one value in given cells, such as turns or conditions."""

import functools
import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from calsweep.core.arrays import Floats
from calsweep.stats.statistics.guard import Guard, is_mixed
from calsweep.stats.statistics.sample import RowSample, Sample, Tally, weight_of_a_unit


class CellMeans:
    """Of one slice. Its arrays have only the cells that hold rows."""

    def __init__(
        self,
        sample: Sample,
        tally: Tally,
        value: Callable[[Floats], Floats] = operator.itemgetter(1),
    ) -> None:
        """`value` picks its sums from the tally's, or combines them."""
        self.sample, self._tally, self._value = sample, tally, value
        self.filled = np.flatnonzero(tally.counts)
        self.rows, totals = tally.counts[self.filled], tally.totals[:, self.filled]
        self.weight: Floats = totals[0]
        self.mean: Floats = value(totals) / self.weight

    @classmethod
    def of(cls, sample: RowSample, codes: Any, count: int, values: Any) -> "CellMeans":
        return cls(sample, sample.sum([values], codes, count))

    @functools.cached_property
    def unit_weight(self) -> Floats:
        if self.sample.is_plain:
            return np.ones(len(self.filled))
        return weight_of_a_unit(self._tally.by_bucket[0, self.filled], self.rows, self.sample)

    def guard(self, least: float, most: float) -> Guard:
        """For means with these bounds."""
        sums = self._tally.by_bucket[:, self.filled]
        mixed = self.sample.is_mixed and is_mixed(sums[0], self._value(sums), least, most)
        return self.sample.guard_of(self.weight, self.unit_weight, mixed)

    @functools.cached_property
    def replicates(self) -> tuple[Floats, Floats]:
        """Replicates [R, cells] of the weight and of the mean."""
        sums = self._tally.resample()[:, self.filled]
        return sums[0].T, (self._value(sums) / sums[0]).T
