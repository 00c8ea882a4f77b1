"""Sums of one value in given cells, such as turns or conditions."""

import functools

import numpy as np
import numpy.typing as npt
import torch
from torch import Tensor

from calsweep.grouping.bootstrap import Floats, Sample


class Cells:
    """Arrays have the cells that hold rows on their last axis, after replicates if any."""

    def __init__(self, sample: Sample, codes: Tensor, count: int, values: Tensor) -> None:
        # Cells are found fastest between 0 and 1.
        places, cuts = codes.to(torch.float32) / count, np.arange(0.5, count - 1) / count
        self.sample, self._sums = (
            sample,
            sample.sum([places, values], cuts.astype(float)),
        )
        self.filled = np.flatnonzero(self._sums.counts)
        self.rows = self._sums.counts[self.filled]
        self._weights, _, totals = self._sums.by_bucket[:, self.filled]
        self.weight: Floats = self._weights.sum(axis=-1)
        self.mean: Floats = totals.sum(axis=-1) / self.weight

    @functools.cached_property
    def unit_weight(self) -> Floats:
        if self.sample.is_plain:
            return np.ones(len(self.filled))
        return weight_of_a_unit(self._weights, self.rows, self.sample)

    @functools.cached_property
    def replicates(self) -> tuple[Floats, Floats]:
        """Of the weight and of the mean."""
        weight, total = self._sums.resample(slice(0, 3, 2))[:, self.filled].transpose(0, 2, 1)
        return weight, total / weight


def weight_of_a_unit(by_bucket: Floats, rows: npt.ArrayLike, sample: Sample) -> Floats:
    """As a sample's `unit_weight`, for the part of each unit that is among some of its rows."""
    weight = by_bucket.sum(axis=-1)
    squares = np.square(by_bucket).sum(axis=-1) / weight
    by_chance = weight / sample.bootstrap.buckets
    return np.asarray(np.maximum(squares - by_chance, weight / rows))
