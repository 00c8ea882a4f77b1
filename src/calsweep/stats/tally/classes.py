"""Sums of p − y in every bin of every class, from the few large probabilities of each row."""

from collections.abc import Iterator
from typing import ClassVar, NamedTuple

import numpy as np

from calsweep.core.arrays import Floats
from calsweep.stats.binning import Binning, all_cuts
from calsweep.stats.summary import Need
from calsweep.stats.summary.rows import Calibrator
from calsweep.stats.tally.view import SliceView


class SomeCells(NamedTuple):
    """Means over rows: sums over the sample's weight."""

    residual: Floats  # [C]
    variance: Floats  # [C] of p(1 − p), which a calibrated model's outcomes would have
    replicates: Floats  # [R, C] of the residual


class ClassBins:
    """Cell k is the first bin of class k, which has all its pooled probabilities. Others follow."""

    need: ClassVar = Need.SUMS

    def __init__(self, part: SliceView, calibrator: Calibrator, binning: Binning) -> None:
        self.sample, self.binning = part.sample, binning
        group = range(part.slice.code, part.slice.code + 1)
        large, pooled, self._rest = (
            part.sums(name, calibrator) for name in ("large", "pooled", "rest")
        )
        self.classes, self._group, weight = pooled.cells, group, self.sample.weight
        _, of_class, _, (sums,) = pooled.entries(group)
        self._pooled = np.bincount(of_class, sums, self.classes) / weight

        stored = all_cuts(part.plan.widths(calibrator))
        _, cells, self._buckets, terms = large.entries(group)
        of_class, between = np.divmod(cells, len(stored) + 1)
        cells = (
            np.append(0, binning.cuts.searchsorted(stored, "right"))[between] * self.classes
            + of_class
        )
        occurs = np.bincount(cells, minlength=self.classes) > 0
        occurs[: self.classes] = True
        self._cells, self._count = (occurs.cumsum() - 1)[cells], int(occurs.sum())
        self._residual, self._variance = terms / weight
        self.residuals = self._total(self._residual)

    def _total(self, terms: Floats) -> Floats:
        sums = np.bincount(self._cells, terms, self._count).astype(float)
        sums[: self.classes] += self._pooled
        return sums

    def resampled(self) -> tuple[Floats, Iterator[SomeCells]]:
        """Each replicate's weight, and the cells in runs, as all of them may not fit in memory.

        A replicate's pooled probability is split among the classes as the observed one is.
        """
        bootstrap, (_, _, of_row, terms) = self.sample.bootstrap, self._rest.entries(self._group)
        filled, step = np.unique(of_row), bootstrap.most_cells
        listed = filled if len(filled) < bootstrap.buckets // 2 else None
        places = (
            np.arange(bootstrap.buckets)
            if listed is None
            else filled.searchsorted(np.arange(bootstrap.buckets))
        )
        count = bootstrap.buckets if listed is None else len(filled)

        by_bucket = np.array([np.bincount(places[of_row], term, count) for term in terms], float)
        weight, rest = bootstrap.resample(by_bucket, listed) / self.sample.weight
        pooled = np.zeros(self._count)
        pooled[: self.classes] = self._pooled / (self._pooled.sum() or 1)
        variances = self._total(self._variance)

        def runs() -> Iterator[SomeCells]:
            for first in range(0, self._count, step):
                run, size = slice(first, first + step), min(step, self._count - first)
                chosen = self._cells // step == first // step
                slots = (self._cells[chosen] - first) * count + places[self._buckets[chosen]]
                sums = np.bincount(slots, self._residual[chosen], size * count).astype(float)
                replicates = (
                    bootstrap.resample(sums.reshape(size, count), listed) + pooled[run, None] * rest
                )
                yield SomeCells(self.residuals[run], variances[run], (replicates / weight).T)

        return weight * self.sample.weight, runs()
