"""A column of dates, timestamps, Unix times or text, as times on one clock."""

import contextlib
import datetime
import functools
import re

import dateutil.parser
import numpy as np
import polars as pl
import pyarrow as pa
import pyarrow.compute as pc

from calsweep.core.arrays import Floats
from calsweep.core.calendar import Times
from calsweep.io.read.columns import encode, floats
from calsweep.io.read.types import is_number

# What a date has, and a number has not.
A_DATE = (
    r"(?i)\d{4}-\d\d|\b\d{1,4}[/.-]\d\d?[/.-]\d|\b(jan|feb|mar|apr|may|ju[nl]|aug|sep|oct|nov|dec)"
)

_NAT = np.datetime64("NaT", "us")
# A date in numbers whose year comes last, perhaps after the name of its day.
_YEAR_LAST = r"^\s*(?:[A-Za-z]+,?\s+)?(\d\d?)[/. -]+(\d\d?)[/. -]+(\d{4}|\d\d)"
# Taking the clock off leaves few distinct dates, which are slow to read.
_WITH_CLOCK = r"""(?x)^(?P<date>.*?\d)
    (?: (?: T(?P<iso_hour>\d\d):? | [\s_:,]+ (?:at\s+)? (?P<hour>\d\d?): )
        (?P<minute>\d\d)? (?: :?(?P<second>\d\d(?:[.,]\d+)?) )?
        \s* (?i: (?P<half>[ap])\.?m\.? )?
        \s* (?P<utc>Z|UTC|GMT)?
        \s* (?: (?P<sign>[+-]) (?P<hours>\d\d?) :? (?P<minutes>\d\d)?
            \s* (?:[(\[].*[)\]]|[A-Z]+)? )?
        (?P<year>\s+\d{4})?
    )?$"""
_BARE_HOUR = r"^(\d{4}-\d\d-\d\d \d\d)($|[Z+-])"
# From 2001 to 2033, so that the size of a number tells its unit, and that it is not 2026030112.
_UNIX_SECONDS = 1e9, 2e9


def is_time(kind: pa.DataType) -> bool:
    return bool(pa.types.is_timestamp(kind) or pa.types.is_date(kind))


def read_times(column: pa.Array, zone: str, day_first: bool) -> Times:
    """Read a column on the clock of a zone, with NaT for null and for what is no time."""
    if is_time(column.type):
        return _of_arrow(column, zone)
    if is_number(column.type):
        return _of_numbers(floats(column), zone)
    codes, words = encode(column)
    for kind in pa.timestamp("us"), pa.timestamp("us", "UTC"):  # ISO forms, 30 times as fast
        with contextlib.suppress(pa.ArrowInvalid):
            return _of_arrow(words.cast(kind), zone).take(codes)
    return _of_words(pl.Series(words).str.strip_chars(), zone, day_first).take(codes)


def orders_of_day_and_month(column: pa.Array) -> dict[str, list[str]]:
    """Find a date of each kind: with its `day` first, its `month` first, or `either`.

    26/03/01 could also begin with its year.
    """
    words = pl.Series(encode(column).values, dtype=pl.String)
    words = words.filter(words.str.contains(_YEAR_LAST))
    first, second, year = words.str.extract_groups(_YEAR_LAST).struct.unnest().cast(pl.Int32)
    is_day_first = (first > 12) & (second <= 12) & (year > 99)
    is_month_first = (first <= 12) & (second > 12)
    kinds = {"day": is_day_first, "month": is_month_first}
    kinds["either"] = ~is_day_first & (second <= 12) & ((first != second) | (year <= 99))
    return {name: [words.filter(rows)[0]] for name, rows in kinds.items() if rows.any()}


def _of_arrow(column: pa.Array, zone: str) -> Times:
    if getattr(column.type, "tz", None) and zone != "UTC":
        column = pc.local_timestamp(column.cast(pa.timestamp(column.type.unit, zone)))
    return np.asarray(column.to_numpy(zero_copy_only=False), "M8[us]")


def _from_utc(times: Times, zone: str) -> Times:
    return _of_arrow(pa.array(times, pa.timestamp("us", "UTC")), zone)


def _of_numbers(numbers: Floats, zone: str) -> Times:
    """Read Unix times in s, ms, µs or ns, and digits such as 20260301 or 202603011230."""
    times: Times = np.full(len(numbers), _NAT)
    for per_second in 1, 1e3, 1e6, 1e9:
        seconds = numbers / per_second
        fits = (seconds >= _UNIX_SECONDS[0]) & (seconds < _UNIX_SECONDS[1])
        times[fits] = (numbers[fits] * (1e6 / per_second)).astype(np.int64).view("M8[us]")
    times = _from_utc(times, zone).copy()
    for digits in 8, 10, 12, 14:
        year = numbers / 10 ** (digits - 4)
        fits = (year >= (1900 if digits == 8 else 2000)) & (year < 2100)
        padded = pl.Series(numbers[fits] * 10 ** (14 - digits)).cast(pl.Int64).cast(pl.String)
        times[fits] = padded.str.to_datetime(
            "%Y%m%d%H%M%S", time_unit="us", strict=False
        ).to_numpy()
    return times


def _of_words(words: pl.Series, zone: str, day_first: bool) -> Times:
    def number(*names: str) -> pl.Expr:
        return pl.coalesce(names).str.replace(",", ".").cast(pl.Float64).fill_null(0)

    hour, minute, second = number("hour", "iso_hour"), number("minute"), number("second")
    is_valid = (hour < 24) & (minute < 60) & (second < 61)
    afternoon = 12 * (pl.col("half").str.to_lowercase() == "p")
    hour = pl.coalesce(hour % 12 + afternoon, hour)
    ahead = pl.concat_str("sign", pl.lit("60")).cast(pl.Int64).fill_null(0)
    ahead *= 60 * number("hours") + number("minutes")
    seconds = 3600 * hour + 60 * minute + second.clip(0, 59.999999) - ahead
    with_minutes = words.str.replace(_BARE_HOUR, "${1}:00${2}")
    parts = with_minutes.str.extract_groups(_WITH_CLOCK).struct.unnest()
    dates, clocks, has_zone = parts.select(
        pl.when(is_valid).then(pl.concat_str("date", "year", ignore_nulls=True)),
        clock=(1e6 * seconds).floor().cast(pl.Int64),
        has_zone=pl.coalesce("utc", "sign").is_not_null(),
    )
    codes, distinct = encode(dates.to_arrow())
    days = np.array([_date(word or "", day_first) for word in distinct.to_pylist()], "M8[us]")
    times = days.take(codes) + clocks.to_numpy().view("m8[us]")
    times = np.where(has_zone, _from_utc(times, zone), times)
    numbers = words.cast(pl.Float64, strict=False)
    return np.where(numbers.is_null(), times, _of_numbers(numbers.to_numpy(), zone))


@functools.lru_cache(1 << 14)
def _date(word: str, day_first: bool) -> datetime.datetime | None:
    """Read a date that has at least a year and a month, and no clock."""
    try:
        if found := re.fullmatch(_YEAR_LAST, word):  # dateutil would swap a month of 13 unasked
            order = "%d %m" if day_first else "%m %d"
            year = "%Y" if len(found[3]) == 4 else "%y"
            return datetime.datetime.strptime(" ".join(found.groups()), f"{order} {year}")
        defaults = datetime.datetime(2000, 1, 1), datetime.datetime(2004, 3, 1, 1)
        one, other = (
            dateutil.parser.parse(word, default=default, ignoretz=True) for default in defaults
        )
    except (ValueError, OverflowError):
        return None
    return one if one.date() == other.date() and one != other else None
