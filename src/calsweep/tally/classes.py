"""Sums of p − y in every bin of every class, from the few large probabilities of each row."""

import functools
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import numpy.typing as npt
import torch

from calsweep.grouping.binning import Binning
from calsweep.grouping.bootstrap import Floats, Sample
from calsweep.grouping.slices import Slice
from calsweep.score.by_class import ByClass


class SomeCells(NamedTuple):
    """Means over rows: sums over the sample's weight."""

    residual: Floats  # [C]
    variance: Floats  # [C] of p(1 − p), which a calibrated model's outcomes would have
    replicates: Floats  # [R, C] of the residual


class _Entries(NamedTuple):
    row: npt.NDArray[np.integer]  # within the sample
    cell: npt.NDArray[np.intp]
    residual: Floats
    variance: Floats
    cells: int


class ClassBins:
    """Cell k is the first bin of class k, which has all its pooled probabilities. Others follow."""

    def __init__(self, sample: Sample, by_class: ByClass, where: Slice, binning: Binning) -> None:
        self.sample, self.binning, self.classes = sample, binning, by_class.classes
        self._by_class, self._where = by_class, where
        self._pooled = by_class.pooled[where.name] / sample.weight

    @functools.cached_property
    def _entries(self) -> _Entries:
        row, classes, probability, is_label = self._by_class.entries(self._where)
        bins = (self.binning.cuts + self._by_class.edge_slack).searchsorted(probability)
        cell = bins * self.classes + classes
        occurs = np.bincount(cell, minlength=self.classes) > 0
        occurs[: self.classes] = True
        weights = self.sample.host_weights
        share = (1 if weights is None else weights[row]) / self.sample.weight
        terms = share * (probability - is_label), share * probability * (1 - probability)
        return _Entries(row, (occurs.cumsum() - 1)[cell], *terms, int(occurs.sum()))

    def _total(self, terms: Floats) -> Floats:
        sums = np.bincount(self._entries.cell, terms, self._entries.cells).astype(float)
        sums[: self.classes] += self._pooled
        return sums

    @functools.cached_property
    def residuals(self) -> Floats:
        return self._total(self._entries.residual)

    def resampled(self) -> tuple[Floats, Iterator[SomeCells]]:
        """Each replicate's weight, and the cells in runs, as all of them may not fit in memory.

        A replicate's pooled probability is split among the classes as the observed one is.
        """
        sample, entries, step = self.sample, self._entries, self.sample.bootstrap.most_cells
        buckets, count = sample.host_buckets, len(sample.bucket_keys)

        def resample(sums: Floats) -> Floats:
            on_device = torch.from_numpy(sums).to(sample.bootstrap.device)
            return sample.bootstrap.resample(on_device, sample.bucket_keys)

        row_weights = np.ones(sample.rows) if sample.host_weights is None else sample.host_weights
        terms = row_weights, row_weights * self._by_class.rest[self._where.members]
        by_bucket = np.stack([np.bincount(buckets, each, count) for each in terms], dtype=float)
        weight, rest = resample(by_bucket) / sample.weight
        pooled = np.zeros(entries.cells)
        pooled[: self.classes] = self._pooled / (self._pooled.sum() or 1)
        variances = self._total(entries.variance)

        def runs() -> Iterator[SomeCells]:
            for first in range(0, entries.cells, step):
                run, size = slice(first, first + step), min(step, entries.cells - first)
                own = entries.cell // step == first // step
                places = (entries.cell[own] - first) * count + buckets[entries.row[own]]
                sums = np.bincount(places, entries.residual[own], size * count).astype(float)
                replicates = resample(sums.reshape(size, count)) + pooled[run, None] * rest
                yield SomeCells(self.residuals[run], variances[run], (replicates / weight).T)

        return weight * sample.weight, runs()
