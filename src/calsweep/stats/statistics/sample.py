"""Rows that are resampled together, and their sums by cell and bucket."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import numpy.typing as npt
import polars as pl

from calsweep.core.arrays import Codes, Floats, Indices, Units
from calsweep.core.lazy import cpu, torch
from calsweep.kernels.interface import Summands
from calsweep.stats.bootstrap import Bootstrap
from calsweep.stats.summary import Sizes, powers
from calsweep.stats.summary.sums import Entries, Sums

FEWEST_UNITS = 5  # with the rarer outcome, for the observed variance to be believed
_ROUNDING = 1e-9
# Which slices of a slicing: one, or several that are measured at once.
Which = int | slice


class Guard(NamedTuple):
    """What keeps an interval wide enough. For several slices or cells, each member is an array."""

    weight: Any  # of the phantom
    stretch: Any = None  # of the replicates' spread, which makes up for a phantom of one row

    def widened(self, replicates: Floats) -> Floats:
        if self.stretch is None:
            return replicates
        centre = replicates.mean(axis=0)
        return np.asarray(centre + self.stretch * (replicates - centre))

    def with_phantom(self, mean: Floats, weight: Floats, worst: Any, phantom: Floats) -> Floats:
        """Add a unit of the weight `phantom` and the value `worst` to replicates of a mean.

        Resampling sees no variance where no error was observed. The phantom stands for what the
        sample may have missed. For a proportion of plain rows it gives the Clopper–Pearson limits.
        """
        return np.asarray((self.widened(mean) * weight + worst * phantom) / (weight + phantom))


def is_mixed(weights: Floats, totals: Floats, least: float = 0, most: float = 1) -> Any:
    """Whether enough buckets (the last axis) have a mean above `least`, and below `most`."""
    slack = _ROUNDING * weights
    above, below = totals > least * weights + slack, totals < most * weights - slack
    return np.minimum(above.sum(axis=-1), below.sum(axis=-1)) >= FEWEST_UNITS


@dataclass(frozen=True)
class Tally:
    """Weighted sums. The first axis has the weight, and then each column."""

    by_bucket: Floats  # [1 + V, ..., C, G], perhaps without the empty buckets
    counts: npt.NDArray[np.int64]  # [..., C]
    bootstrap: Bootstrap
    buckets: Indices | None  # [..., G], unless they are all there
    by_unit: Callable[[], Floats] | None = None  # the replicates of the exact bootstrap

    @functools.cached_property
    def totals(self) -> Floats:
        return np.asarray(self.by_bucket.sum(axis=-1))

    def resample(self, terms: slice = slice(None)) -> Floats:
        """Draw replicates [terms, ..., C, R]."""
        if self.by_unit:
            return self.by_unit()[terms]
        return self.bootstrap.resample(self.by_bucket[terms], self.buckets)


class Sample:
    """The sizes of one slice, or of several: then each of them is an array."""

    is_mixed: Any = False  # whether enough units are known to have each outcome

    def __init__(
        self, bootstrap: Bootstrap, rows: Any, weights: Any, units: Any, weighted: bool
    ) -> None:
        """Take the weights' sum and sum of squares, and `units` as in `Sizes.unit_sizes`."""
        self.bootstrap, self.rows, self.is_weighted = bootstrap, rows, weighted
        self.weight, self._squares = weights
        self._unit_sizes = units

    @property
    def is_plain(self) -> bool:
        """Whether rows are independent and weigh the same."""
        return not (self.is_weighted or self.bootstrap.clustered)

    @property
    def units(self) -> Any:
        return self._unit_sizes[0]

    @property
    def unit_weight(self) -> Any:
        """ΣW²/ΣW over the units' total weights. `weight` over it is the effective sample size."""
        return self._unit_sizes[1] / self.weight

    @property
    def heavy_weight(self) -> Any:
        """ΣW³/ΣW², which the heaviest units decide. It stands for one that was not drawn."""
        _, squares, cubes = self._unit_sizes
        return np.clip(cubes / squares, self.unit_weight, np.sqrt(squares))  # cubes may overflow

    @property
    def effective_units(self) -> Any:
        return self.weight / self.unit_weight

    @property
    def row_weight(self) -> Any:
        """Σw²/Σw over the rows' weights."""
        return self._squares / self.weight

    @functools.cached_property
    def guard(self) -> Guard:
        return self.guard_of(self.weight, self.unit_weight, self.is_mixed)

    def guard_of(self, weight: Any, unit_weight: Any, is_mixed: Any) -> Guard:
        """Make the guard for a subset of its rows, given that subset's total and unit weights."""
        heavy = unit_weight * (self.heavy_weight / self.unit_weight)
        heavy = np.minimum(heavy, np.maximum(weight, unit_weight))
        if not self.bootstrap.guards_rows:
            return Guard(heavy)
        phantom = np.where(is_mixed, np.minimum(self.row_weight, unit_weight), heavy)
        return Guard(phantom, np.where(is_mixed, self.bootstrap.stretch(weight / unit_weight), 1))

    def tally_of(
        self, sums: Sums, which: Which, merge: Callable[[Any], Any] | None, cells: int
    ) -> Tally:
        """Tally its part of a summary's sums in this many cells. `merge` renumbers those stored."""
        first, stop = (which, which + 1) if isinstance(which, int) else (which.start, which.stop)
        groups = range(first, stop)
        table, buckets = None if merge else sums.table(groups), None
        if table is None or table.shape[2] != cells:
            entries = sums.entries(groups)
            entries = entries._replace(cell=merge(entries.cell)) if merge else entries
            table, buckets = _tabulate(entries, len(groups), cells, sums.buckets)
        if isinstance(which, int):
            table, buckets = table[:, 0], None if buckets is None else buckets[0]
        table = np.ascontiguousarray(table)
        counts = table[-1 if self.is_weighted else 0].sum(axis=-1).astype(np.int64)
        return Tally(table[:-1] if self.is_weighted else table, counts, self.bootstrap, buckets)


def _tabulate(
    entries: Entries, groups: int, cells: int, count: int
) -> tuple[Floats, Indices | None]:
    """Make the table [V, groups, cells, G] and its buckets [groups, G], less the empty if many."""
    group, cell, bucket, terms = entries
    is_filled, buckets = np.zeros((groups, count), np.bool_), None
    is_filled[group, bucket] = True
    width = max(1, int(is_filled.sum(axis=1).max()))
    if width < count // 2:
        places = is_filled.cumsum(axis=1)[group, bucket] - 1
        buckets = np.zeros((groups, width), np.intp)
        buckets[group, places] = bucket
        bucket, count = places, width
    table = np.zeros((groups * cells * count, len(terms)))
    cpu.add_at(table, (group * cells + cell) * count + bucket, terms)
    return table.T.reshape(-1, groups, cells, count), buckets


class SlicingSizes:
    """The sizes of a slicing's samples."""

    def __init__(self, sizes: Sizes, is_weighted: bool) -> None:
        self._sizes, self._is_weighted = sizes, is_weighted
        units, self.squares, self._cubes = sizes.unit_sizes()
        self._units = units.astype(np.int64)

    def sample(self, which: Which, bootstrap: Bootstrap) -> Sample:
        sizes = self._sizes
        weights = sizes.weight[which], sizes.squares[which]
        units = self._units[which], self.squares[which], self._cubes[which]
        return Sample(bootstrap, sizes.rows[which], weights, units, self._is_weighted)


class RowSample(Sample):
    """A sample whose rows are in memory, so that any column can be summed."""

    def __init__(self, bootstrap: Bootstrap, units: Units, weights: Floats | None) -> None:
        self.bootstrap, self.rows, self.is_weighted = bootstrap, len(units), weights is not None
        self.weight = np.float64(self.rows if weights is None else weights.sum())
        self.row_units, self.weights = units, weights

    @classmethod
    def of(cls, frame: pl.DataFrame, bootstrap: Bootstrap) -> "RowSample":
        """Make it from a frame's columns unit and weight."""
        return cls(bootstrap, *(frame[name].to_numpy(writable=True) for name in ("unit", "weight")))

    def part(self, chosen: Any) -> "RowSample":
        weights = None if self.weights is None else self.weights[chosen]
        return RowSample(self.bootstrap, self.row_units[chosen], weights)

    @functools.cached_property
    def _squares(self) -> float:
        return self.rows if self.weights is None else float(self.weights @ self.weights)

    @functools.cached_property
    def _unit_sizes(self) -> tuple[int, float, float]:
        totals = self.weights
        if self.bootstrap.clustered and totals is None:  # sorting is several times as fast
            ascending = np.sort(self.row_units)
            lasts = np.flatnonzero(ascending[1:] != ascending[:-1])
            totals = np.diff(lasts, prepend=-1, append=self.rows - 1).astype(float)
        elif self.bootstrap.clustered:
            rows = pl.DataFrame({"unit": self.row_units, "weight": totals})
            totals = rows.group_by("unit").agg(pl.sum("weight"))["weight"].sort().to_numpy()
        if totals is None:
            return self.rows, self.rows, self.rows
        _, squares, cubes = powers(totals)
        with np.errstate(over="ignore"):
            return len(totals), squares.sum(), cubes.sum()

    @functools.cached_property
    def _buckets(self) -> tuple[Codes, Indices | None]:
        """Each row's place among the buckets, which for a small sample are those that it fills."""
        buckets = self.bootstrap.buckets_of(self.row_units)
        if self.rows >= self.bootstrap.buckets // 2:
            return buckets, None
        filled, places = np.unique(buckets, return_inverse=True)
        return places.astype(np.int32), filled.astype(np.intp)

    def sum(self, columns: Sequence[Any], codes: Any = None, cells: int = 1) -> Tally:
        """Sum the columns, in the cells that `codes` number from 0."""
        (places, buckets), bootstrap = self._buckets, self.bootstrap
        count = bootstrap.buckets if buckets is None else len(buckets)

        def by_unit() -> Floats:
            tensors = [torch.from_numpy(np.require(column, requirements="W")) for column in columns]
            weights = None if self.weights is None else torch.from_numpy(self.weights)
            if codes is None:
                plain = Summands(tensors, weights, torch.empty(0, dtype=torch.float64))
                return bootstrap.resample_rows(plain, self.row_units)
            # The kernel finds cells by a first column.
            position, cuts = (torch.from_numpy(x / cells) for x in (codes, np.arange(cells - 1)))
            summands = Summands([position, *tensors], weights, cuts)
            return np.delete(bootstrap.resample_rows(summands, self.row_units), 1, axis=0)

        slots = places
        if codes is not None:
            slots = codes.astype(np.int32, copy=False) * count
            slots += places
        sums = cpu.sum_by_slot(list(columns), self.weights, slots, cells * count)
        if self.is_weighted and codes is not None:
            counts = np.bincount(codes, minlength=cells)
        elif cells > 1:
            counts = sums[0].reshape(cells, count).sum(axis=1).astype(np.int64)
        else:
            counts = np.array([self.rows])
        exact = by_unit if bootstrap.is_exact else None
        return Tally(sums.reshape(-1, cells, count), counts, bootstrap, buckets, exact)


def replicates_first(replicates: Floats) -> Floats:
    """View [V, ..., R] as [V, R, ...]. Replicates stay next to each other in memory."""
    return np.moveaxis(replicates, -1, 1)


def weight_of_a_unit(by_bucket: Floats, rows: npt.ArrayLike, sample: Sample) -> Floats:
    """Estimate `Sample.unit_weight` for a subset of the rows, from its weights by bucket."""
    weight = by_bucket.sum(axis=-1)
    squares = np.square(by_bucket).sum(axis=-1) / weight
    by_chance = weight / sample.bootstrap.buckets
    return np.asarray(np.maximum(squares - by_chance, weight / rows))
