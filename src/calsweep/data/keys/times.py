"""The times of a key column: how they are read, cut into ranges, and parted into periods."""

import datetime

import numpy as np
import polars as pl
import pyarrow as pa

from calsweep.core import limits
from calsweep.core.arrays import Floats, Mask
from calsweep.core.calendar import Length, Ordinals, Schedule, Times, in_iso_form
from calsweep.core.errors import OR_DROP, InputError
from calsweep.core.settings import Data
from calsweep.data.keys.counts import Grouped
from calsweep.data.keys.slices import Ranges
from calsweep.data.kinds.labels import RowFilter
from calsweep.io.read.columns import encode, missing
from calsweep.io.read.names import readable
from calsweep.io.read.source import RawBatch, Source
from calsweep.io.read.times import is_time, orders_of_day_and_month, read_times
from calsweep.io.read.types import is_number

_DAY, _INSTANT = Length(1, "D"), np.timedelta64(1, "us")
_EVER = -(2**31), 2**31 - 1
_STRAY = 0.2  # of a usual day's rows
_SLACK = 0.1  # of monitor.settle, by which the newest day may stop early and count as whole


class TimeColumn:
    def __init__(self, source: Source, name: str, key: str, data: Data) -> None:
        """Take the column that the setting `key` names. All ranks must call it."""
        self.source, self.name, self.zone = source, name, data.time_zone
        kind, self._frequency = source.require(name, key), source.frequency_of(name)
        if not (is_time(kind) or is_number(kind) or kind in (pa.string(), pa.null())):
            raise source.wrong_type(name, key, "a date or a timestamp")
        self.is_typed = is_time(kind)
        self._day_first = bool(data.day_first)
        if data.day_first is None and kind == pa.string():
            self._day_first = self._has_day_first()

    def _has_day_first(self) -> bool:
        """Settle the order of day and month by the dates that can be read in only one way."""
        source, name = self.source, self.name
        seen = source.fold_columns(
            f"the dates of {name}", [name], lambda batch: orders_of_day_and_month(batch.keys[name])
        )
        seen, where = seen or {}, f"{source.name}, column {name!r}"
        if "day" in seen and "month" in seen:
            raise InputError(
                f"{where}: {seen['day'][0]!r} has its day first, and {seen['month'][0]!r} its "
                "month. Write all dates alike, best as in 2026-03-14."
            )
        if list(seen) == ["either"] and not source.is_part:  # whose later rows may tell
            raise InputError(
                f"{where}: day and month are ambiguous in {seen['either'][0]!r}. Set "
                "data.day_first=true if the day comes first, or false if the month does."
            )
        return "day" in seen

    def read(self, column: pa.Array) -> Times:
        if self._frequency:  # of pandas' periods, which are named by their start
            codes, values = encode(column)
            names = (name and name.partition("/")[0] for name in readable(values, self._frequency))
            column = pa.array(names, pa.string()).take(codes)
        return read_times(column, self.zone, self._day_first)

    def checked(self, column: pa.Array, rows: RowFilter) -> Times:
        """Read the column, and reject the rows with a value that is no time."""
        times = self.read(column)

        def complaint(row: int) -> str:
            return (
                f"{column[row].as_py()!r} is no date or time that can be read. Write it as in "
                "2026-03-14, or 2026-03-14T09:30+01:00."
            )

        if not self.is_typed:
            rows.reject(np.isnat(times) & ~missing(column), self.name, complaint, way_out=OR_DROP)
        return times

    def of_setting(self, text: object) -> np.datetime64:
        """Read a setting in ISO form on the column's clock."""
        return np.datetime64(read_times(pa.array([in_iso_form(text)]), self.zone, False)[0])

    def periods_in(self, length: Length) -> pl.DataFrame:
        """List each `period` that any row of the source is in, with its `rows` and `last` time."""

        def of_batch(batch: RawBatch) -> Grouped:
            times = self.read(batch.keys[self.name])
            times = times[~np.isnat(times)]
            rows = pl.DataFrame({"period": length.ordinals(times), "last": times})
            periods = rows.group_by("period").agg(pl.max("last"), rows=pl.len().cast(pl.Int64))
            return Grouped(periods, ["period"], last="max")

        found = self.source.fold_columns(f"the periods of {self.name}", [self.name], of_batch)
        return found.frame().sort("period")

    def as_numbers(self, column: pa.Array) -> Floats:
        """Read the times as microseconds, which a float holds exactly for centuries."""
        times = self.read(column)
        return np.where(np.isnat(times), np.nan, times.view(np.int64))

    def ranges(self, bins: str | list[str]) -> Ranges:
        """Cut at these edges, or wherever a period of this length begins."""
        if isinstance(bins, list):
            return self.ranges_at(np.array(list(map(self.of_setting, bins))))
        length = Length.read(bins, f"slice_bins.{self.name}")
        present = self.periods_in(length)["period"].to_numpy()
        what = f"{self.source.name}, column {self.name!r}: ranges"
        limits.enforce(len(present), limits.SLICE_BINS, what, "Use longer ones.")
        return self.ranges_at(length.starts(np.union1d(present, present + 1)))

    def ranges_at(self, edges: Times) -> Ranges:
        names = np.datetime_as_string(edges, "auto").tolist()
        return Ranges(edges.astype("M8[us]").view(np.int64), names, self.as_numbers)


def roundest(below: float, first: float) -> np.datetime64:
    """Find the time with the fewest digits that is above `below` and up to `first`, in µs."""
    time = np.datetime64(int(first), "us")
    rounded = (time.astype(f"M8[{unit}]").astype("M8[us]") for unit in ("D", "m", "s", "us"))
    return np.datetime64(next(edge for edge in rounded if edge.astype(np.int64) > below))


def count_periods(ordinals: Ordinals) -> dict[int, int]:
    """Count the rows of each period that has any."""
    if not len(ordinals):
        return {}
    first, last = int(ordinals.min()), int(ordinals.max())
    if first == last:
        return {first: len(ordinals)}
    if last - first <= len(ordinals):
        counts = np.bincount(ordinals - first)
        present, counts = first + np.flatnonzero(counts), counts[counts > 0]
    else:
        present, counts = np.unique(ordinals, return_counts=True)
    return dict(zip(present.tolist(), counts.tolist(), strict=True))


class Calendar:
    """The periods of data.time. Those from `first` up to `stop` are judged."""

    def __init__(self, times: TimeColumn, schedule: Schedule) -> None:
        self.times, self.period = times, schedule.period
        self.first, self.stop = _EVER
        self.last_settled: int | None = None  # the last judged period with any prediction
        if schedule.since:  # a period that it falls within may have bad rows
            self.first = self._period_of(times.of_setting(schedule.since) - _INSTANT) + 1
        if schedule.settle.count:
            step = min(self.period, _DAY, key=lambda length: length.days)
            if len(steps := times.periods_in(step)):
                end = self._end_of_the_log(steps, step, schedule.settle)
                self.stop = times.source.ranks.least(
                    self._period_of(schedule.settle.before(end)), "the last period"
                )
                periods = self.period.ordinals(steps["last"].to_numpy())
                self.last_settled = max(periods[self.is_judged(periods)].tolist(), default=None)

    def _period_of(self, time: np.datetime64) -> int:
        return int(self.period.ordinals(np.array([time], "M8[us]"))[0])

    def _end_of_the_log(self, steps: pl.DataFrame, step: Length, settle: Length) -> np.datetime64:
        """Find the time up to which the log reaches, from its days or shorter periods.

        That is the end of the newest one, unless it stops earlier than the others do. A few rows
        far ahead, or any in the future, would make every label look settled, and do not count.
        """
        now = self.times.of_setting(datetime.datetime.now(datetime.UTC).isoformat())
        lasts, rows = steps["last"].to_numpy(), steps["rows"].to_numpy()
        is_apart = settle.before(lasts[1:]) > lasts[:-1]
        are_few = rows[::-1].cumsum()[::-1][1:] < _STRAY * np.median(rows)
        strays = np.flatnonzero(is_apart & (are_few | (_DAY.before(lasts[1:]) > now)))
        lasts = lasts[: strays[0] + 1] if len(strays) else lasts
        ends = step.starts(step.ordinals(lasts) + 1)
        unused = (ends - lasts) / _INSTANT
        early = _INSTANT * round(unused[-1] - np.median(unused))
        end = ends[-1] - early if early > _SLACK * (now - settle.before(now)) else ends[-1]
        return np.datetime64(min(end, now) if lasts[-1] <= now else end)

    def sole_period(self, rows: range) -> int | None:
        """Give the period of all of a partition's rows, if a file's footer or its path tells it."""
        ends = self.times.source.bounds(self.times.name, rows)
        may_turn_back = self.times.zone != "UTC" and self.period.days < 1  # the clock, in autumn
        if ends is None or may_turn_back or not (self.times.is_typed or ends[0] == ends[1]):
            return None
        times = self.times.read(ends)
        first, last = self.period.ordinals(times)
        return int(first) if first == last and not np.isnat(times).any() else None

    def is_judged(self, ordinals: Ordinals) -> Mask:
        return (ordinals >= self.first) & (ordinals < self.stop)

    @property
    def judges_all(self) -> bool:
        return (self.first, self.stop) == _EVER
