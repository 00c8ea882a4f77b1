"""Sums of one value in given cells, such as turns or conditions."""

import functools

import numpy as np
import torch
from torch import Tensor

from calsweep.bootstrap import Floats, Sample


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
        """As a sample's, for the part of each unit that is in the cell, from its buckets."""
        if self.sample.is_plain:
            return np.ones(len(self.filled))
        squares = np.square(self._weights).sum(axis=-1) / self.weight
        by_chance = self.weight / self.sample.bootstrap.buckets
        return np.asarray(np.maximum(squares - by_chance, self.weight / self.rows))

    @functools.cached_property
    def replicates(self) -> tuple[Floats, Floats]:
        """Of the weight and of the mean."""
        weight, total = self._sums.resample(slice(0, 3, 2))[:, self.filled].transpose(0, 2, 1)
        return weight, total / weight
