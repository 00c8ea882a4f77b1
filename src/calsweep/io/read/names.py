"""A column's values as text: readable names for slices, and the value that a setting spells."""

import contextlib
import json
from collections.abc import Collection

import numpy as np
import polars as pl
import pyarrow as pa

from calsweep.io.read.columns import texts

_PERIOD = "pandas.period"
# pandas has renamed its frequencies over time.
_UNITS = {"A": "Y", "H": "h", "T": "m", "min": "m", "S": "s", "L": "ms", "U": "us", "N": "ns"}
_DAYS = "MON", "TUE", "WED", "THU", "FRI", "SAT", "SUN"


def frequency_of(field: pa.Field) -> str | None:
    """The frequency of a pandas period column. Arrow knows the type only once pandas is loaded."""
    kind = field.type.value_type if pa.types.is_dictionary(field.type) else field.type
    if getattr(kind, "extension_name", None) == _PERIOD:
        return str(kind.freq)
    marks = field.metadata or {}
    is_period = marks.get(b"ARROW:extension:name") == _PERIOD.encode()
    return json.loads(marks[b"ARROW:extension:metadata"])["freq"] if is_period else None


def readable(values: pa.Array, frequency: str | None) -> list[str | None]:
    if pa.types.is_duration(values.type):
        return pl.Series(values).dt.to_string("polars").to_list()
    if frequency:
        return [None if n is None else _period(n, frequency) for n in values.to_pylist()]
    return list(texts(values).to_pylist())


def _period(ordinal: int, frequency: str) -> str:
    """Name a period as pandas prints it, but for a T before the time."""
    unit, _, anchor = frequency.lstrip("0123456789").partition("-")
    if unit == "Q":
        return f"{1970 + ordinal // 4}Q{ordinal % 4 + 1}"
    if unit == "W":
        # Week 0 ends on the first such day from 1969-12-28 on.
        last = np.datetime64("1969-12-28") + 7 * ordinal + (_DAYS.index(anchor or "SUN") + 1) % 7
        return f"{last - 6}/{last}"
    if unit == "B":
        return str(np.busday_offset(np.datetime64(0, "D"), ordinal))
    return str(np.datetime64(ordinal, _UNITS.get(unit, unit)))  # type: ignore[call-overload]


def spelling(value: str, present: Collection[str | None]) -> str | None:
    """Find `value` among the values present, as it is or as another spelling of its number."""
    if value in present:
        return value
    return min((text for text in present if text and is_same_number(text, value)), default=None)


def is_same_number(first: str, second: str) -> bool:
    with contextlib.suppress(ValueError):
        return float(first) == float(second)
    return False
