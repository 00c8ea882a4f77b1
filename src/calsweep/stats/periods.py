"""The sums of each slice in each period of data.time, under the study `monitor`.

A year of days has too many slices for the job's buckets, so a period's units are hashed into fewer.
"""

from __future__ import annotations

import functools
from collections.abc import Iterator
from typing import Any

import numpy as np

from calsweep.core.arrays import Codes, Floats, Indices, take
from calsweep.core.calendar import Ordinals
from calsweep.core.lazy import cpu
from calsweep.data.keys import BatchKeys
from calsweep.data.keys.counts import Largest
from calsweep.data.keys.slices import Slice, Slicing, joined
from calsweep.data.keys.times import Calendar
from calsweep.data.plan import DataPlan
from calsweep.stats.bootstrap import Bootstrap
from calsweep.stats.summary import Sizes, SlicingSummary, Summary, powers
from calsweep.stats.summary.sums import Entries, Sums

BUCKETS = 64


class Periods:
    """The periods that have rows. Slice s in the p-th of P periods has the code s·P + p."""

    def __init__(self, plan: DataPlan, calendar: Calendar, bootstrap: Bootstrap) -> None:
        self._plan, self.column, self.length = plan, calendar.times.name, calendar.period
        self.ordinals: Ordinals = np.array(sorted(plan.evaluated.census.periods), np.int32)
        self.is_judged = calendar.is_judged(self.ordinals)
        self.bootstrap = bootstrap.with_buckets(BUCKETS)  # for the figures of one period
        self.as_units = bootstrap.of_periods()  # for those of all, if periods differ by chance

    def __len__(self) -> int:
        return len(self.ordinals)

    @functools.cached_property
    def slicings(self) -> list[Slicing]:
        """Each of the job's slicings, crossed with the periods."""
        names = self.length.names(self.ordinals)
        return [_Crossed(slicing, self.column, names) for slicing in self._plan.slicings]

    def of(self, where: Slice) -> list[Slice]:
        """List a slice of the job in each period."""
        first = (where.code if where.slicing else where.model) * len(self)
        return self.slicings[where.slicing].slices[first : first + len(self)]

    def places(self, keys: BatchKeys) -> Codes:
        """Number each row's period from 0. One with no figures gets any number that is in range."""
        assert keys.period is not None
        if self.ordinals[-1] - self.ordinals[0] == len(self) - 1:
            return np.asarray((keys.period - self.ordinals[0]).clip(0, len(self) - 1))
        return cpu.count_below(self.ordinals[:-1], keys.period)

    def codes(self, keys: BatchKeys, slicing: int) -> Codes:
        return keys.slice_codes(slicing) * np.int32(len(self)) + self.places(keys)

    def of_models(self, sliced: SlicingSummary) -> SlicingSummary:
        """Add up the slices of the first slicing by columns, which gives the whole models'."""
        models = np.array([where.model for where in self._plan.slicings[1].slices])
        codes = (models[:, None] * len(self) + np.arange(len(self))).ravel()
        size = self._plan.models.size * len(self)
        whole = _merged_sizes(sliced, codes, size)
        whole.sums = {key: sums.regrouped(codes, size) for key, sums in sliced.sums.items()}
        return whole

    def weights_in(self, by_period: Summary, slicing: int) -> Floats:
        """Give the weight [slices, periods] that is judged."""
        return np.asarray(
            by_period.slicings[slicing].sizes.weight.reshape(-1, len(self)) * self.is_judged
        )

    def resampled_whole(self, by_period: Summary) -> Summary:
        """Sum the judged periods into the job's own slices, with a bucket for each period."""
        summary = Summary()
        for number, part in by_period.slicings.items():
            size = len(self._plan.slicings[number])
            codes = np.where(self.is_judged, np.arange(size)[:, None], -1).ravel()
            whole, count = _merged_sizes(part, codes, size), self.as_units.buckets
            for key, sums in part.sums.items():
                group, cell, _, terms = sums.by_cell()
                (code, place), is_judged = np.divmod(group, len(self)), codes[group] >= 0
                bucket = self.ordinals[place].astype(np.int64) % count
                entries = Entries(*take((code, cell, bucket), is_judged), terms[:, is_judged])
                whole.sums[key] = Sums.of_entries(entries, size, count)
            whole.sizes.closed = np.sum(powers(self.weights_in(by_period, number)), axis=-1)
            summary.slicings[number] = whole
        return summary


class _Crossed(Slicing):
    """A slicing's slices in each period."""

    def __init__(self, slicing: Slicing, column: str, periods: list[str]) -> None:
        self.number, self.columns = slicing.number, [column, *slicing.columns]
        self.by = str(joined(self.columns))
        self.slices = list(self._slices(slicing, periods))

    def _slices(self, slicing: Slicing, periods: list[str]) -> Iterator[Slice]:
        for where in slicing.slices:
            parts = slicing.names[where.code] if slicing.number else ()
            for code, period in enumerate(periods, where.code * len(periods)):
                yield Slice(where.model, self.by, joined([period, *parts]), self.number, code)


def _merged_sizes(part: SlicingSummary, codes: Indices, size: int) -> SlicingSummary:
    """Add all of slice i but its sums to slice codes[i] of `size`, or leave it out for −1."""
    kept, sizes = codes >= 0, part.sizes

    def summed(of_slices: Any) -> Floats:
        return np.bincount(codes[kept], of_slices[kept], size).astype(float)

    rows = summed(sizes.rows).astype(np.int64)
    merged = SlicingSummary(Sizes(rows, summed(sizes.weight), summed(sizes.squares), None))
    for calibrator, worst in part.worst_nll.items():
        merged.worst_nll[calibrator] = Largest(np.full(size, -np.inf))
        np.maximum.at(merged.worst_nll[calibrator].values, codes[kept], worst.values[kept])
    return merged
