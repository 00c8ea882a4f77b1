"""Rows in the order of their confidence, for the metrics that need no bins.

Estimates come from the exact levels, one for each distinct confidence. Replicates come from fine
cells, which are runs of levels.
"""

import functools
from typing import NamedTuple

import numpy as np
from torch import Tensor

from calsweep.grouping.bootstrap import Floats, Sample

_FEWEST_CUTS, _MOST_CUTS = 32, 512  # of equal width, and as many of equal mass


class BinTotals(NamedTuple):
    """Weighted sums in each bin. Each is [B], or has a leading axis of replicates or buckets."""

    weight: Floats
    confidence: Floats
    outcome: Floats

    @property
    def residual(self) -> Floats:
        return self.confidence - self.outcome


class Ranked(NamedTuple):
    confidence: Floats  # ascending
    outcome: Floats
    weight: Floats


class Levels:
    def __init__(self, sample: Sample, confidence: Tensor, outcome: Tensor) -> None:
        self.sample, self.columns = sample, (confidence, outcome)

    @functools.cached_property
    def ranked(self) -> Ranked:
        confidence, outcome = (column.cpu().numpy() for column in self.columns)
        if (weights := self.sample.host_weights) is not None:
            order = np.argsort(confidence)
            return Ranked(confidence[order], outcome[order].astype(float), weights[order])
        # Floats from 0 up sort as their bits do, and sorting values is faster than sorting rows.
        packed = np.sort(confidence.view(np.uint64) << 1 | outcome)
        return Ranked((packed >> 1).view(float), (packed & 1).astype(float), np.ones(len(packed)))

    @functools.cached_property
    def _levels(self) -> tuple[Floats, BinTotals]:
        confidence, outcome, weight = self.ranked
        firsts = np.flatnonzero(np.diff(confidence, prepend=-1))
        values, weights = confidence[firsts], np.add.reduceat(weight, firsts)
        return values, BinTotals(
            weights, weights * values, np.add.reduceat(weight * outcome, firsts)
        )

    @property
    def values(self) -> Floats:
        """The distinct confidences, ascending."""
        return self._levels[0]

    @property
    def exact(self) -> BinTotals:
        return self._levels[1]

    @functools.cached_property
    def _cells(self) -> tuple[BinTotals, BinTotals]:
        """They are finer than smooth ECE's bandwidth and isotonic steps, which go as n^(−1/3)."""
        values, sample = self.values, self.sample
        count = np.clip(round(4 * sample.rows ** (1 / 3)), _FEWEST_CUTS, _MOST_CUTS)
        count = max(2, min(count, sample.bootstrap.most_cells // 2))
        shares, reached = np.arange(1, count) / count, self.exact.weight.cumsum()
        lasts = np.union1d(
            reached.searchsorted(shares * reached[-1]), values.searchsorted(shares) - 1
        )
        lasts = np.arange(len(values)) if len(values) <= count else lasts
        sums = sample.sum(self.columns, values[lasts[(lasts >= 0) & (lasts < len(values) - 1)]])
        replicates = np.ascontiguousarray(sums.resample().transpose(0, 2, 1))
        return BinTotals(*sums.by_bucket.sum(axis=-1)), BinTotals(*replicates)

    @property
    def cells(self) -> BinTotals:
        return self._cells[0]

    @property
    def replicates(self) -> BinTotals:
        return self._cells[1]
