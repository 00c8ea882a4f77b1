"""One slice's rows in the order of their confidence.

Estimates come from its levels. Replicates come from fine cells, which are runs of levels.
"""

import functools
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import polars as pl

from calsweep.core.arrays import Floats, Indices, Mask, take
from calsweep.core.lazy import cpu
from calsweep.core.needs import Keep
from calsweep.data.keys.pairs import run_starts
from calsweep.io.read.columns import count_codes
from calsweep.stats.binning import Ascending, Binning, first_to_reach
from calsweep.stats.statistics.bins import Bins, BinTotals, tally_bins
from calsweep.stats.statistics.merging import merged_levels
from calsweep.stats.statistics.sample import (
    RowSample,
    Sample,
    Tally,
    is_mixed,
    replicates_first,
    weight_of_a_unit,
)
from calsweep.stats.statistics.statistic import Statistic
from calsweep.stats.statistics.view import SliceView
from calsweep.stats.summary.levels import Level, confidence_of, level_of
from calsweep.stats.summary.rows import Calibrator

_FEWEST_CUTS, _MOST_CUTS = 32, 512  # of equal width, and as many of equal mass
_CLEARLY_POSITIVE = 20  # standard errors


@dataclass(frozen=True)
class Points:
    """Rows, or the weighted means of rows that were merged."""

    level: Level
    confidence: Floats
    outcome: Any
    correct: Any
    weight: Any  # None if they weigh the same
    fold: Any = None
    # Only of merged rows.
    count: Any = None
    squares: Any = None  # the sum of their squared weights
    bucket: Any = None


class Levels(Statistic):
    """A slice's distinct confidences in order, with their sums."""

    keep = Keep.LEVELS
    of_batch = merged_levels

    def __init__(self, sample: Sample, points: Points, by_bucket: Points | None = None) -> None:
        """Take the points. Merged rows come twice: as fine levels, and coarser `by_bucket`."""
        self.sample, self.points, self._by_bucket = sample, points, by_bucket

    @classmethod
    def of(cls, part: SliceView, calibrator: Calibrator) -> "Levels":
        """Return the levels of c, against the outcome y. Cached, so rows are sorted once."""
        key = "levels", calibrator.scored_as
        if key not in part.cache:
            if part.plan.keeps.merged:
                part.cache[key] = Levels(part.sample, *_merged_points(part, calibrator))
            else:
                keys, scored = part.rows.keys, part.scored(calibrator)
                columns = scored.level, scored.confidence, scored.outcome, scored.correct
                part.cache[key] = Levels(part.row_sample, Points(*columns, keys.weight, keys.fold))
        return part.cache[key]  # type: ignore[no-any-return]

    @classmethod
    def views(cls, part: SliceView, calibrator: Calibrator) -> Iterable["Levels"]:
        return [cls.of(part, calibrator)]

    @classmethod
    def of_values(cls, sample: RowSample, values: Floats) -> "Levels":
        """Make the levels of any values [n] from 0 to 1, with no outcome."""
        never = np.zeros(len(values), np.bool_)
        return Levels(sample, Points(level_of(values), values, never, never, sample.weights))

    @classmethod
    def like(cls, other: "Levels", change: Callable[[Points], Points] | None = None) -> Self:
        """Make levels of the same rows, with their points changed."""
        points, by_bucket = other.points, other._by_bucket
        if change:
            return cls(other.sample, change(points), by_bucket and change(by_bucket))
        same = cls(other.sample, points, by_bucket)
        same.__dict__ = other.__dict__  # so that they share their cached properties
        return same

    def from_level(self, least: Any) -> "Levels":
        """Keep the rows whose level is at least `least`."""
        part = self._from_level(least)
        if self.sample.bootstrap.guards_rows:
            weights, _, outcomes = part.tally_at(np.empty(0, np.int64)).by_bucket[:3, 0]
            part.sample.is_mixed = is_mixed(weights, outcomes)
        return part

    def _from_level(self, least: Any) -> "Levels":
        points, sample = take(self.points, self.points.level >= least), self.sample
        if isinstance(sample, RowSample):
            return Levels(sample.part(self.points.level >= least), points)
        assert self._by_bucket
        coarse = take(self._by_bucket, self._by_bucket.level >= least)
        rows, weight, squares = points.count.sum(), points.weight.sum(), points.squares.sum()
        weights = weight, squares
        if sample.bootstrap.clustered:
            spread = count_codes(coarse.bucket, sample.bootstrap.buckets, coarse.weight)
            by_bucket = spread + (weight - spread.sum()) / len(spread)
            squares = weight * weight_of_a_unit(by_bucket, rows, sample)
        cubes = squares**2 / weight * (sample.heavy_weight / sample.unit_weight)
        units = weight**2 / squares, squares, cubes
        part = Sample(sample.bootstrap, rows, weights, units, sample.is_weighted)
        return Levels(part, points, coarse)

    @property
    def is_plain(self) -> bool:
        """Whether a level and one bit say all of a row."""
        return self.points.weight is None and self.points.outcome.dtype.kind != "f"

    @functools.cached_property
    def packed(self) -> Level:
        """2·level + outcome, ascending. Sorting values is several times as fast as sorting rows."""
        packed = self.points.level << 1
        packed |= self.points.outcome
        cpu.sort(packed)
        return packed

    @functools.cached_property
    def ranked(self) -> Points:
        """Its points, ascending."""
        if self.is_plain:
            level = self.packed >> 1
            return Points(level, confidence_of(level), self.packed & 1, None, np.ones(len(level)))
        points = self.points
        weights = np.ones(len(points.level)) if points.weight is None else points.weight
        return take(replace(points, weight=weights), np.argsort(points.level))

    @functools.cached_property
    def _levels(self) -> tuple[Level, BinTotals]:
        if self.is_plain:
            distinct, counts, ones = cpu.count_runs(self.packed)
            self.values = confidence_of(distinct)
            return distinct, BinTotals(counts, counts * self.values, ones)
        ranked = self.ranked
        firsts = run_starts(ranked.level)
        terms = ranked.weight, ranked.weight * ranked.confidence, ranked.weight * ranked.outcome
        return ranked.level[firsts], BinTotals(*(np.add.reduceat(term, firsts) for term in terms))

    @property
    def distinct(self) -> Level:
        return self._levels[0]

    @property
    def exact(self) -> BinTotals:
        """The sums at each distinct level."""
        return self._levels[1]

    @functools.cached_property
    def values(self) -> Floats:
        """The confidence at each distinct level."""
        return confidence_of(self.distinct)

    def tally_at(self, cuts: Level) -> Tally:
        """Sum c, y and, for weighted rows, the weight again, in the cells (cut, next cut]."""
        points, cells, sample = self.points, len(cuts) + 1, self.sample
        codes = cpu.count_below(cuts, points.level)
        if isinstance(sample, RowSample):
            columns = [points.confidence, points.outcome]
            if sample.is_weighted:
                columns.append(sample.weights)
            return sample.sum(columns, codes, cells)
        coarse = self._by_bucket
        assert coarse
        # The coarse levels give the spread between buckets, and the fine ones the totals.
        buckets, totals = sample.bootstrap.buckets, _sums(points, codes, cells)[..., None]
        slots = cpu.count_below(cuts, coarse.level) * buckets + coarse.bucket

        def by_slot(side: Mask) -> Floats:
            sums = _sums(take(coarse, side), slots[side], cells * buckets)
            return sums.reshape(-1, cells, buckets)

        given = by_slot(coarse.weight > 0)
        centred = given + by_slot(coarse.weight < 0)  # the means that `_merged_points` adds
        # Only where no replicate could then give the cell a negative weight.
        is_large = totals[0] > _CLEARLY_POSITIVE * np.linalg.norm(centred[0], axis=1, keepdims=True)
        spread = np.where(is_large, centred, given)
        shares = np.where(is_large | ~given[0].any(axis=1, keepdims=True), 1, given[0])
        shares /= shares.sum(axis=1, keepdims=True)
        by_bucket = spread + (totals - spread.sum(axis=-1, keepdims=True)) * shares
        counts = np.bincount(codes, points.count, cells).astype(np.int64)
        return Tally(by_bucket * (counts > 0)[:, None], counts, sample.bootstrap, None)

    def _equal_mass(self, bins: int) -> Binning:
        """Cut so that bin k ends at the least confidence with k/bins of the weight up to it."""
        rows = self._ascending
        edges = confidence_of(rows.level_at(np.arange(1, bins) * (rows.total / bins)))
        # Its edges are confidences, so levels that round to the same one stay together.
        cuts = rows.levels(self._count_up_to(edges) - 1)
        return Binning("mass", bins, np.concatenate([[0], edges, [1]]), cuts)

    def _count_up_to(self, bounds: Floats) -> Indices:
        """Count the points whose confidence is not above each bound, by bisection."""
        rows, counts = self._ascending, np.zeros(len(bounds), np.intp)
        for bit in reversed(range(len(rows).bit_length())):
            more = np.minimum(counts + (1 << bit), len(rows))
            counts = np.where(confidence_of(rows.levels(more - 1)) <= bounds, more, counts)
        return counts

    @functools.cached_property
    def _ascending(self) -> Ascending:
        if self.is_plain:
            return Ascending(self.packed, None, low_bits=1)
        return Ascending(self.ranked.level, self.ranked.weight)

    def binnings(self, widths: list[Binning], masses: list[int]) -> list[Binning]:
        """Return these binnings, with their cuts as levels."""
        as_levels = [width._replace(cuts=level_of(width.cuts)) for width in widths]
        return as_levels + list(map(self._equal_mass, masses))

    def bins(self, widths: list[Binning], masses: list[int]) -> Iterator[Bins]:
        return tally_bins(self.sample, self.binnings(widths, masses), self.tally_at)

    @functools.cached_property
    def _cells(self) -> Tally:
        """Sums in cells finer than smooth ECE's bandwidth and isotonic steps, both ~n^(−1/3)."""
        rows, sample = self._ascending, self.sample
        count = np.clip(round(4 * sample.rows ** (1 / 3)), _FEWEST_CUTS, _MOST_CUTS)
        count = max(2, min(count, sample.bootstrap.most_cells // 2))
        some = rows.levels(np.arange(0, len(rows), max(1, len(rows) // (4 * count))))
        if len(np.unique(some)) <= count and len(self.distinct) <= count:
            return self.tally_at(self.distinct[:-1])
        shares = np.arange(1, count) / count
        below = self._count_up_to(np.nextafter(shares, 0))
        of_mass = rows.level_at(shares * rows.total, slack=0)
        cuts = np.union1d(of_mass, rows.levels(below[below > 0] - 1))
        return self.tally_at(cuts[cuts < rows.levels(len(rows) - 1)])

    @property
    def cells(self) -> BinTotals:
        return BinTotals(*self._cells.totals[:3])

    @functools.cached_property
    def outcome_replicates(self) -> BinTotals:
        """`replicates` without the confidence, which rank metrics do not need."""
        replicates = replicates_first(self._cells.resample(slice(0, 3, 2)))
        weight, outcome = np.ascontiguousarray(replicates)
        return BinTotals(weight, np.full_like(weight[..., :1], np.nan), outcome)

    @functools.cached_property
    def replicates(self) -> BinTotals:
        confidence = np.ascontiguousarray(replicates_first(self._cells.resample(slice(1, 2)))[0])
        return self.outcome_replicates._replace(confidence=confidence)


def _sums(points: Points, codes: Any, size: int) -> Floats:
    squares = np.zeros(len(codes)) if points.squares is None else points.squares
    terms = points.weight, points.weight * points.confidence, points.weight * points.outcome
    return np.array([np.bincount(codes, term, size) for term in (*terms, squares)], float)


def _merged_points(part: SliceView, calibrator: Calibrator) -> tuple[Points, Points]:
    """Return the fine and coarse levels. A cut through a coarse level does not split its buckets.

    That divides the noise as the rows would be divided. But it also divides the buckets' mean, an
    error that does not shrink with more rows. To cancel it, a level that fills every bucket is
    repeated as its mean, with a negative weight.
    """
    merged, sums = part.stored.levels[calibrator.scored_as], ["confidence", "outcome", "correct"]
    fine = merged.fine.of_group(part.slice.code).sort("fold", "level")
    coarse = merged.coarse.of_group(part.slice.code).sort("fold", "level", "bucket")
    reached = fine["weight"].to_numpy().cumsum(dtype=np.longdouble)[:-1]
    weights = coarse["weight"].to_numpy()
    middles = weights.cumsum(dtype=np.longdouble) - weights / 2
    coarse = coarse.with_columns(placed=fine["level"].gather(first_to_reach(reached, middles)))
    is_full = pl.len().over("fold", "level") == part.bootstrap.buckets
    means = coarse.filter(is_full).with_columns(-pl.mean("weight", *sums).over("fold", "level"))
    coarse = pl.concat([coarse, means]).with_columns(level="placed").drop("placed")

    def points(frame: pl.DataFrame, summed: list[str]) -> Points:
        frame = frame.drop("group", "lowest", "highest")
        frame = frame.with_columns(pl.col(summed) / pl.col("weight"))
        return Points(**{column.name: column.to_numpy(writable=True) for column in frame})

    return points(fine, ["confidence"]), points(coarse, sums)
