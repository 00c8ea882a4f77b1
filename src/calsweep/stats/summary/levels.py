"""Levels: integers that put rows in the order of their log-odds, and merge by dropping low bits.

The bits of a float are a piecewise-linear logarithm of it. So the bits of min(c, 1 − c), counted
from those of a half and signed, rise with the log-odds and give c back exactly. Near 0 and 1, where
c has lost its digits, the bits of the log-odds themselves take over.
"""

import bisect
import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import numpy.typing as npt
import polars as pl

from calsweep.core.arrays import Floats, Indices
from calsweep.core.lazy import cpu
from calsweep.data.keys.counts import Grouped

Level = npt.NDArray[np.int64]

FEWEST_LEVELS = 1 << 18  # that a slice may keep, however small the budget
_PROMISED = 1e-4

_TINY = 2.0**-30  # 1 − c has as many digits here as a float32 logit gives it
_LEAST_ODDS, _GREATEST_ODDS = -math.log(_TINY), 1e30


def _bits(values: Any) -> Level:
    return np.asarray(values, np.float64).view(np.int64)


_HALF = int(_bits(0.5))
EXTREME = _HALF - int(_bits(_TINY)) + 1  # the least level that comes from log-odds


def level_of(confidence: Floats, log_odds: Callable[[Indices], Floats] | None = None) -> Level:
    """Turn confidences into levels. `log_odds` gives some rows', of either sign, if more exact."""
    level, has_extremes = cpu.to_levels(confidence, _HALF, _TINY)
    if has_extremes:
        rows = np.flatnonzero(np.minimum(confidence, 1 - confidence) < _TINY)
        lesser = np.minimum(confidence[rows], 1 - confidence[rows])
        with np.errstate(divide="ignore"):
            odds = np.abs(log_odds(rows)) if log_odds else -np.log(np.abs(lesser))
        size = EXTREME + _bits(odds.clip(_LEAST_ODDS, _GREATEST_ODDS)) - _bits(_LEAST_ODDS)
        level[rows] = np.where(confidence[rows] < 0.5, -size, size)
    return level


def level_of_score(score: Floats) -> Level:
    """Turn scores of any range into levels that keep their order, and stand for no confidence."""
    size = _bits(np.abs(score)) >> 2  # a level leaves room for an outcome beside it
    return np.asarray(np.where(score < 0, -size, size))


def confidence_of(level: Level) -> Floats:
    confidence, has_extremes = cpu.from_levels(level, _HALF, EXTREME)
    if has_extremes:
        rows = np.flatnonzero((level >= EXTREME) | (level <= -EXTREME))
        odds = np.exp(-(np.abs(level[rows]) - EXTREME + _bits(_LEAST_ODDS)).view(np.float64))
        confidence[rows] = np.where(level[rows] < 0, odds, 1 / (1 + odds))
    return confidence


def log_odds_of(level: Level) -> Floats:
    size = np.abs(level)
    lesser = (_HALF - np.minimum(size, EXTREME)).view(np.float64)
    beyond = (size - EXTREME + _bits(_LEAST_ODDS)).view(np.float64)
    odds = np.where(size >= EXTREME, beyond, np.log1p(-lesser) - np.log(lesser))
    return np.asarray(np.copysign(np.where(odds < _GREATEST_ODDS, odds, np.inf), level))


def rounded(level: Level, bits: Any) -> Level:
    """Drop low bits, away from 0. So c and 1 − c stay symmetric, and rounding is idempotent."""
    size = (np.abs(level) + ((1 << bits) - 1)) >> bits << bits
    return np.asarray(np.where(level < 0, -size, size))


class Histogram(Grouped):
    """Sums by group, level and further keys, with no more than `most` levels in a group.

    A group drops as few bits as it must. That depends on its rows, and not on their order.
    """

    fewest_pending = FEWEST_LEVELS  # its rows are wide, and a job has several

    def __init__(self, rows: pl.DataFrame, keys: Sequence[str], groups: int, most: int) -> None:
        """Take rows with the columns group and level. All but those and the keys are summed."""
        self.keys, self.most, self._bits = keys, most, np.zeros(groups, np.int64)
        if "lowest" not in rows.columns:
            rows = rows.with_columns(lowest="level", highest="level")
        super().__init__(rows, ["group", "level", *keys], lowest="min", highest="max")

    def __iadd__(self, other: Self) -> Self:
        np.maximum(self._bits, other._bits, out=self._bits)
        self.most = min(self.most, other.most)
        return super().__iadd__(other)

    def stored(self) -> pl.DataFrame:
        """Return its rows, with the bits that each group has dropped."""
        rows = self.frame()
        return rows.with_columns(bits=self._bits.take(rows["group"].to_numpy()))

    @classmethod
    def restored(cls, stored: pl.DataFrame, keys: Sequence[str], groups: int, most: int) -> Self:
        histogram = cls(stored.drop("bits"), keys, groups, most)
        histogram._bits[stored["group"].to_numpy()] = stored["bits"].to_numpy()
        return histogram

    @functools.cached_property
    def _by_group(self) -> dict[tuple[int], pl.DataFrame]:
        groups, self._frames = self.frame().partition_by("group", as_dict=True), []
        return groups

    def of_group(self, group: int) -> pl.DataFrame:
        """Return one group's rows. This consumes the histogram, so only this works afterwards."""
        return self._by_group[group,]

    def largest_merged_share(self) -> float:
        """Find the largest share of a group's weight in one merged level; 0 if none was merged."""
        is_merged = pl.min("lowest") != pl.max("highest")
        levels = self.frame().group_by("group", "level").agg(pl.sum("weight"), is_merged=is_merged)
        shares = pl.col("weight") * pl.col("is_merged") / pl.sum("weight").over("group")
        return float(levels.select(shares.max()).item() or 0)

    def _merge(self, rows: pl.DataFrame) -> pl.DataFrame:
        rows = self._rounded(rows)
        large = rows.group_by("group").agg(pl.col("level").unique())
        large = large.filter(pl.col("level").list.len() > self.most)
        for group, levels in zip(large["group"], large["level"], strict=True):
            self._bits[group] = _fewest_bits(np.sort(levels.to_numpy()), self.most)
        return super()._merge(self._rounded(rows))

    def _rounded(self, rows: pl.DataFrame) -> pl.DataFrame:
        bits = self._bits.take(rows["group"].to_numpy())
        return rows.with_columns(level=rounded(rows["level"].to_numpy(), bits))


def merged_warning(figures: str, share: float) -> str:
    """Word the error of merging: no row has moved further in order than a merged level's share."""
    is_within = share <= _PROMISED
    error = f"are within {_PROMISED:g}" if is_within else f"may be off by about {share:.1g}"
    return (
        f"{figures} {error}, and not exact: close confidences were merged to fit the memory "
        "budget. For exact values, run again with a larger memory_gb and resume=false."
    )


def _fewest_bits(ascending: Level, most: int) -> int:
    def is_enough(bits: int) -> bool:
        return bool(np.count_nonzero(np.diff(rounded(ascending, bits))) < most)

    return bisect.bisect_left(range(62), True, key=is_enough)


@dataclass
class MergedLevels:
    """The levels that are kept instead of the rows, when those exceed the memory budget."""

    fine: Histogram  # by fold, outcome and being right: for the estimates
    coarse: Histogram  # by fold and bucket: for the replicates
