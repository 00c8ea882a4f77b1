"""Sums in the bins of one or many binnings."""

import functools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import numpy.typing as npt

from calsweep.grouping.binning import Binning, shared_cuts
from calsweep.grouping.bootstrap import Floats, Sample, Sums
from calsweep.tally.levels import BinTotals, Levels


@dataclass(frozen=True)
class Bins:
    """What the metrics of one binning are computed from. Empty bins are left out."""

    levels: Levels
    binning: Binning
    filled: npt.NDArray[np.intp]  # the numbers of the bins that have rows
    _cells: "_Cells"
    _bounds: tuple[npt.NDArray[np.intp], npt.NDArray[np.intp]]  # each bin's first and stop cell

    @property
    def sample(self) -> Sample:
        return self.levels.sample

    def _between(self, running: Floats) -> Floats:
        first, stop = self._bounds
        return running[..., stop, :] - running[..., first, :]

    @functools.cached_property
    def counts(self) -> Floats:
        return self._between(self._cells.counts)[:, 0]

    @functools.cached_property
    def effective_counts(self) -> Floats:
        """(Σw)²/Σw²: how many plain rows would give as steady a mean."""
        if self.sample.weights is None:
            return self.counts
        firsts = (self.counts.cumsum() - self.counts).astype(np.intp)
        shares = self.levels.ranked.weight / self.observed.weight.repeat(
            self.counts.astype(np.intp)
        )
        return np.asarray(1 / np.add.reduceat(shares**2, firsts))

    def by_bucket(self, chosen: npt.NDArray[np.intp]) -> BinTotals:
        """Of these bins alone. Few are asked for, as a rule, so they are added up afresh."""
        cells, (first, stop) = self._cells.sums.by_bucket, self._bounds
        if len(chosen) == cells.shape[1]:  # each bin is one cell
            return BinTotals(*cells.transpose(0, 2, 1))
        parts = [cells[:, first[each] : stop[each]].sum(axis=1) for each in chosen]
        return BinTotals(*np.stack(parts).transpose(1, 2, 0))

    @functools.cached_property
    def observed(self) -> BinTotals:
        return BinTotals(*self._cells.totals(*self._bounds))

    @functools.cached_property
    def replicates(self) -> BinTotals:
        return BinTotals(*self._between(self._cells.replicates).transpose(0, 2, 1))

    @property
    def residual_replicates(self) -> tuple[Floats, Floats]:
        """[R, B] of the sums of c − y, and [R] of the whole weight: a third of the work."""
        residuals, weight = self._cells.residual_replicates
        return self._between(residuals).T, weight


class _Cells:
    """Running sums over the cells between all cuts, so that any bin is one subtraction."""

    def __init__(self, sums: Sums, sample: Sample) -> None:
        self.sums, self._sample = sums, sample
        self._totals = sums.by_bucket.sum(axis=-1)
        self.counts = _running(sums.counts[:, None])

    @functools.cached_property
    def residual_replicates(self) -> tuple[Floats, Floats]:
        if self._sample.bootstrap.is_exact:
            weight, confidence, outcome = self.replicates
            return confidence - outcome, weight[-1]
        weight, confidence, outcome = self.sums.by_bucket
        wanted = np.empty((len(weight) + 1, weight.shape[1]))
        np.subtract(confidence, outcome, out=wanted[:-1])
        weight.sum(axis=0, out=wanted[-1])
        found = self._sample.resample(wanted)
        return _running(found[:-1]), found[-1]

    @functools.cached_property
    def replicates(self) -> Floats:
        return _running(self.sums.resample())

    def totals(self, first: npt.NDArray[np.intp], stop: npt.NDArray[np.intp]) -> Floats:
        """Added up afresh, as a difference would lose a light bin's digits beside heavy ones."""
        return np.add.reduceat(self._totals[:, : stop[-1]], first, axis=1)


def _running(cells: npt.NDArray[np.generic]) -> Floats:
    running = np.zeros((*cells.shape[:-2], cells.shape[-2] + 1, cells.shape[-1]))
    for cell in range(cells.shape[-2]):  # several times as fast as cumsum along this axis
        np.add(running[..., cell, :], cells[..., cell, :], out=running[..., cell + 1, :])
    return running


def tally_bins(levels: Levels, binnings: Sequence[Binning]) -> Iterator[Bins]:
    """Tally and resample once on the union of the cuts, as far as memory allows."""
    for cuts, run in shared_cuts(binnings, levels.sample.bootstrap.most_cells):
        cells = _Cells(levels.sample.sum(levels.columns, cuts), levels.sample)
        for binning in run:
            bounds = np.concatenate([[0], cuts.searchsorted(binning.cuts) + 1, [len(cuts) + 1]])
            filled = np.flatnonzero(np.diff(cells.counts[bounds, 0]))
            yield Bins(levels, binning, filled, cells, (bounds[filled], bounds[filled + 1]))
