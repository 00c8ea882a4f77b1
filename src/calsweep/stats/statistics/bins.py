"""Sums in the bins of one or many binnings."""

import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from calsweep.core.arrays import Floats, Indices
from calsweep.stats.binning import Binning, Cuts, all_cuts, shared_cuts
from calsweep.stats.plan import Plan
from calsweep.stats.statistics.sample import Sample, Tally, replicates_first
from calsweep.stats.statistics.statistic import Statistic
from calsweep.stats.statistics.view import SliceView
from calsweep.stats.summary.rows import Calibrator
from calsweep.stats.summary.sums import Cells


class BinTotals(NamedTuple):
    """Weighted sums in each bin."""

    weight: Floats
    confidence: Floats
    outcome: Floats

    @property
    def residual(self) -> Floats:
        return self.confidence - self.outcome

    def mean(self, total: Floats) -> Floats:
        """Divide by each bin's weight. A bin that is empty, or rounds to no weight, gets 0."""
        return total / np.where(self.weight > 0, self.weight, np.inf)


class Bins(Statistic):
    """What the metrics of one binning are computed from. Bins that no slice fills are left out."""

    name = "bins"
    binning: Binning

    def __init__(self, sample: Sample, binning: Binning, cells: "_SharedCells") -> None:
        self.sample, self.binning, self._cells = sample, binning, cells
        inner = cells.cuts.searchsorted(binning.cuts) + 1
        bounds = np.concatenate([[0], inner, [len(cells.cuts) + 1]])
        self.numbers = np.flatnonzero(np.diff(cells.rows_before[bounds]))
        self._first, self._stop = bounds[self.numbers], bounds[self.numbers + 1]
        self._is_one_cell = bool((self._stop - self._first == 1).all())
        self.counts = self._added(cells.tally.counts)
        self.is_filled = self.counts > 0
        self._totals = self._added(cells.tally.totals)
        self.observed: BinTotals = BinTotals(*self._totals[:3])

    @classmethod
    def columns(cls, plan: Plan) -> tuple[str, ...]:
        return "confidence", "outcome", "weight"

    @classmethod
    def cells_in(cls, plan: Plan, calibrator: Calibrator) -> Cells | None:
        """Sum once for all equal-width binnings, on the union of their cuts."""
        widths = plan.widths(calibrator)
        return Cells(all_cuts(widths)) if widths else None

    @classmethod
    def views(cls, part: SliceView, calibrator: Calibrator) -> Iterable["Bins"]:
        """Give the equal-mass binnings, whose edges differ from slice to slice."""
        from calsweep.stats.statistics.levels import Levels  # which gives bins in its turn

        masses = part.plan.mass_counts
        return Levels.of(part, calibrator).bins([], masses) if masses else []

    @classmethod
    def joint_views(cls, part: SliceView, calibrator: Calibrator) -> Iterable["Bins"]:
        return equal_width_bins(part, calibrator)

    @classmethod
    def is_joint(cls, plan: Plan) -> bool:
        return not plan.mass_counts

    def _added(self, by_cell: np.ndarray) -> np.ndarray:
        """Sum each bin's cells. Subtracting running sums would lose a light bin's digits."""
        return np.add.reduceat(by_cell[..., : self._stop[-1]], self._first, axis=-1)

    def _by_bin(self, name: str) -> Floats:
        """Sum the cells' replicates of that name by bin: [..., B, R]."""
        if self._is_one_cell:
            cells: Floats = getattr(self._cells, name)
            return cells[..., self._first, :]
        running = self._cells.running(name)
        return running[..., self._stop, :] - running[..., self._first, :]

    @property
    def effective_counts(self) -> Floats:
        """Each bin's effective sample size, (Σw)²/Σw²."""
        if not self.sample.is_weighted:
            return self.counts
        row_weight = self.observed.mean(self._totals[3])
        return self.observed.weight / np.where(self.is_filled, row_weight, 1)

    @property
    def buckets(self) -> Indices:
        """The buckets [..., G] that `by_bucket` has."""
        listed = self._cells.tally.buckets
        return np.arange(self.sample.bootstrap.buckets) if listed is None else listed

    def by_bucket(self, chosen: Indices) -> BinTotals:
        """Return the sums [G, ..., B] of the chosen bins. Not cached, as few are asked for."""
        cells = self._cells.tally.by_bucket[:3]
        if self._is_one_cell:
            return BinTotals(*replicates_first(cells[..., self._first[chosen], :]))
        parts = [cells[..., self._first[b] : self._stop[b], :].sum(axis=-2) for b in chosen]
        return BinTotals(*replicates_first(np.stack(parts, axis=-2)))

    def resample(self, by_bucket: Floats) -> Floats:
        """Draw replicates [R, ...] of the sum of some other terms [G, ...] of its buckets."""
        tally, sums = self._cells.tally, np.moveaxis(by_bucket, 0, -1)[..., None, :]
        replicates = tally.bootstrap.resample(np.ascontiguousarray(sums), tally.buckets)
        return np.moveaxis(replicates[..., 0, :], -1, 0)

    @functools.cached_property
    def replicates(self) -> BinTotals:
        return BinTotals(*replicates_first(self._by_bin("replicates")))

    @property
    def residual_replicates(self) -> tuple[Floats, Floats]:
        """Replicates of each bin's Σ(c − y) [R, ..., B] and of all weight: a third of the work."""
        residuals, weight = self._by_bin("residuals"), self._cells.residuals_and_weight[..., -1, :]
        return np.moveaxis(residuals, -1, 0), np.moveaxis(weight, -1, 0)


class _SharedCells:
    """The cells between all cuts of some binnings, which are resampled once for them all."""

    def __init__(self, tally: Tally, cuts: Cuts) -> None:
        self.tally, self.cuts = tally, cuts
        self._running: dict[str, Floats] = {}
        counts = tally.counts.reshape(-1, len(cuts) + 1).sum(axis=0)
        self.rows_before = np.append(0, counts.cumsum())

    @functools.cached_property
    def replicates(self) -> Floats:
        return self.tally.resample(slice(3))

    @functools.cached_property
    def residuals_and_weight(self) -> Floats:
        """Replicates [..., C + 1, R] of each cell's Σ(c − y), and last of the whole weight."""
        tally = self.tally
        weight, confidence, outcome = self.replicates if tally.by_unit else tally.by_bucket[:3]
        sums = np.empty((*weight.shape[:-2], weight.shape[-2] + 1, weight.shape[-1]))
        np.subtract(confidence, outcome, out=sums[..., :-1, :])
        weight.sum(axis=-2, out=sums[..., -1, :])
        return sums if tally.by_unit else tally.bootstrap.resample(sums, tally.buckets)

    @property
    def residuals(self) -> Floats:
        return self.residuals_and_weight[..., :-1, :]

    def running(self, name: str) -> Floats:
        """Return running sums over the cells, so that any bin is one subtraction."""
        if name not in self._running:
            cells = getattr(self, name)
            sums = np.zeros((*cells.shape[:-2], cells.shape[-2] + 1, cells.shape[-1]))
            for cell in range(cells.shape[-2]):  # several times as fast as cumsum along this axis
                np.add(sums[..., cell, :], cells[..., cell, :], out=sums[..., cell + 1, :])
            self._running[name] = sums
        return self._running[name]


def tally_bins(
    sample: Sample, binnings: Sequence[Binning], tally: Callable[[Cuts], Tally]
) -> Iterator[Bins]:
    """Tally and resample once on the union of the cuts, as far as memory allows."""
    if not binnings:
        return
    for cuts, run in shared_cuts(binnings, sample.bootstrap.most_cells):
        cells = _SharedCells(tally(cuts), cuts)
        yield from (Bins(sample, binning, cells) for binning in run)


def equal_width_bins(part: SliceView, calibrator: Calibrator) -> Iterator[Bins]:
    tally = functools.partial(width_tally, part, calibrator)
    return tally_bins(part.sample, part.plan.widths(calibrator), tally)


def width_tally(part: SliceView, calibrator: Calibrator, cuts: Cuts) -> Tally:
    """Tally the rows between some of the cuts of the equal-width binnings."""
    stored = part.plan.keeps.cells["bins", calibrator.scored_as].cuts
    assert stored is not None
    merged = np.append(0, cuts.searchsorted(stored, "right"))
    merge = merged.take if len(cuts) < len(stored) else None
    return part.tally("bins", calibrator, len(cuts) + 1, merge)
