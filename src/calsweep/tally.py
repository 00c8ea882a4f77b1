"""The fourth stage: from the rows of a sample to the sums that metrics are functions of."""

import functools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import numpy.typing as npt

from calsweep.binning import Binning, shared_cuts
from calsweep.bootstrap import Floats, Sample, Sums
from calsweep.score import Scored

_CELL_DRAWS = 1 << 22  # cells × buckets or replicates, held at once for each column


class Totals(NamedTuple):
    """Weighted sums over a sample. Each is a number, or [R] for replicates."""

    weight: Floats
    confidence: Floats
    outcome: Floats
    correct: Floats
    nll: Floats
    brier: Floats


class BinTotals(NamedTuple):
    """Weighted sums in each bin. Each is [B], or has a leading axis of replicates or buckets."""

    weight: Floats
    confidence: Floats
    outcome: Floats

    @property
    def residual(self) -> Floats:
        return self.confidence - self.outcome


class Means:
    """What the metrics without bins are computed from."""

    def __init__(self, sample: Sample, scored: Scored, worst_brier: float) -> None:
        self.sample, self.worst_brier = sample, worst_brier
        self._nll, self._sums = scored.nll, sample.sum(scored)
        self.observed = Totals(*self._sums.by_bucket[:, 0].sum(axis=-1))

    @functools.cached_property
    def replicates(self) -> Totals:
        return Totals(*self._sums.resample()[:, 0])

    @property
    def worst_nll(self) -> float:
        """The worst NLL that was seen, or if that is less, the mean row's had it been wrong."""
        mean = float(self.observed.nll / self.observed.weight)
        if_wrong = -math.log(max(-math.expm1(-mean), np.finfo(float).eps))
        return max(float(self._nll.max()), if_wrong)


@dataclass(frozen=True)
class Bins:
    """What the metrics of one binning are computed from. Empty bins are left out."""

    sample: Sample
    binning: Binning
    filled: npt.NDArray[np.intp]  # the numbers of the bins that have rows
    _cells: "_Cells"
    _bounds: tuple[npt.NDArray[np.intp], npt.NDArray[np.intp]]  # each bin's first and stop cell

    def _between(self, running: Floats) -> Floats:
        first, stop = self._bounds
        return running[..., stop, :] - running[..., first, :]

    @functools.cached_property
    def counts(self) -> Floats:
        return self._between(self._cells.counts)[:, 0]

    @functools.cached_property
    def by_bucket(self) -> BinTotals:
        return BinTotals(*self._between(self._cells.by_bucket).transpose(0, 2, 1))

    @functools.cached_property
    def observed(self) -> BinTotals:
        return BinTotals(*self._cells.totals(*self._bounds))

    @functools.cached_property
    def replicates(self) -> BinTotals:
        return BinTotals(*self._between(self._cells.replicates).transpose(0, 2, 1))


class _Cells:
    """Running sums over the cells between all cuts, so that any bin is one subtraction."""

    def __init__(self, sums: Sums) -> None:
        self._sums = sums
        self._totals = sums.by_bucket.sum(axis=-1)
        self.counts = _running(sums.counts[:, None])

    @functools.cached_property
    def by_bucket(self) -> Floats:
        return _running(self._sums.by_bucket)

    @functools.cached_property
    def replicates(self) -> Floats:
        return _running(self._sums.resample())

    def totals(self, first: npt.NDArray[np.intp], stop: npt.NDArray[np.intp]) -> Floats:
        """Added up afresh, as a difference would lose a light bin's digits beside heavy ones."""
        return np.add.reduceat(self._totals[:, : stop[-1]], first, axis=1)


def _running(cells: npt.NDArray[np.generic]) -> Floats:
    running = np.zeros((*cells.shape[:-2], cells.shape[-2] + 1, cells.shape[-1]))
    for cell in range(cells.shape[-2]):  # several times as fast as cumsum along this axis
        np.add(running[..., cell, :], cells[..., cell, :], out=running[..., cell + 1, :])
    return running


def tally_bins(sample: Sample, scored: Scored, binnings: Sequence[Binning]) -> Iterator[Bins]:
    """Tally and resample once on the union of the cuts, as far as memory allows."""
    most_cells = _CELL_DRAWS // max(sample.bootstrap.buckets, sample.bootstrap.resamples)
    for cuts, run in shared_cuts(binnings, most_cells):
        cells = _Cells(sample.sum([scored.confidence, scored.outcome], cuts))
        for binning in run:
            bounds = np.concatenate([[0], cuts.searchsorted(binning.cuts) + 1, [len(cuts) + 1]])
            filled = np.flatnonzero(np.diff(cells.counts[bounds, 0]))
            yield Bins(sample, binning, filled, cells, (bounds[filled], bounds[filled + 1]))
