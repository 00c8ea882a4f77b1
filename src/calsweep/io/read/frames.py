"""Dicts, and frames of pandas, polars or Arrow, among the arguments of a call, as columns."""

from collections.abc import Mapping
from typing import Any

import polars as pl
import pyarrow as pa

from calsweep.core.errors import InputError, listing
from calsweep.core.settings import Data


def columns_of(data: Any) -> dict[str, Any]:
    if data is None or isinstance(data, Mapping):
        columns = {str(name): values for name, values in (data or {}).items()}
        for outer in [name for name, values in columns.items() if isinstance(values, dict)]:
            inner = columns_of(columns.pop(outer))
            columns = {f"{outer}.{name}": values for name, values in inner.items()} | columns
        return columns
    table = data.to_arrow() if isinstance(data, pl.DataFrame) else pa.table(data)
    return {name: table[name] for name in table.column_names}


def index_of(frame: Any) -> dict[str, Any]:
    """Give the named parts of a pandas frame's index, such as its ids."""
    names = filter(None, frame.index.names) if hasattr(frame, "iloc") else ()
    return {str(name): pa.array(frame.index.get_level_values(name)) for name in names}


def require_one_order(role: str, frame: Any, labels: Any) -> None:
    """Refuse pandas objects that index the same rows in two orders. Rows go by position."""
    if not (hasattr(frame, "iloc") and hasattr(labels, "iloc")) or frame.index.equals(labels.index):
        return
    if frame.index.symmetric_difference(labels.index).empty:
        raise InputError(
            f"{role} and labels have the same index in two orders. To pair rows by it, pass "
            f"labels.loc[{role}.index]. To pair them by position, pass labels.to_numpy()."
        )


def only_column(name: str, values: Any) -> Any:
    if not hasattr(values, "columns"):
        return values
    if len(values.columns) != 1:
        raise InputError(
            f"{name} is a frame of {len(values.columns):,} columns. Pass one of them, or an array "
            "whose columns are in the order of the predictions'."
        )
    return values[values.columns[0]]


def class_columns(role: str, frame: Any, settings: Data) -> dict[str, Any]:
    """Name a frame's columns after the argument, as `probs.cat`, which keeps their classes."""
    columns = columns_of(frame.reset_index(drop=True) if hasattr(frame, "iloc") else frame)
    if len(columns) == 1:
        ((name, values),) = columns.items()
        is_unnamed = role == "confidence" or name in (role, "0", "column_0")
        return {role if is_unnamed else f"{role}.{name}": values}
    if role == "confidence":
        raise InputError(f"confidence has the columns {listing(columns)}. Pass one of them.")
    floats = [name for name, values in columns.items() if pa.types.is_floating(values.type)]
    others = [name for name in columns if name not in (floats or columns) or name == settings.label]
    if others:
        raise InputError(
            f"{role} has a column for each class, but {listing(others)} may be something else. "
            "Pass other columns in data=, and cast those of classes to floats."
        )
    return {f"{role}.{name}": values for name, values in columns.items()}
