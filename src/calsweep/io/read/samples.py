"""Convert a reply's lists, in any stored layout: its sampled answers, or its tokens' logprobs."""

import contextlib
import re
from collections.abc import Callable, Iterator
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from calsweep.core.errors import FIX_OR_DROP
from calsweep.io.read import types
from calsweep.io.read.cells import ShapeError, objects_in
from calsweep.io.read.columns import spelled, text_of

ANSWER_LISTS, LOGPROB_LISTS = pa.large_list(pa.large_string()), pa.large_list(pa.float64())

# An item of a printed list, with any space that parts it from the next.
_ITEM = re.compile(r"""('(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*"|[\w.+-]+|})(\s+(?=['"{\w.+-]))?""")
_IN_PYTHON = {"nan": "None", "-inf": "-1e999"}


def as_answer_lists(column: pa.Array, drops: bool) -> pa.Array:
    """Convert a column to `ANSWER_LISTS`. A cell that is no list raises, or is null if `drops`."""
    kind = types.plain(column.type)
    if types.is_vector(kind) and not kind.value_type.num_fields:
        return _with_items(column, spelled(column.flatten()))
    return pa.array(_lists(column, _answer, "answers", drops), ANSWER_LISTS)


def as_logprob_lists(column: pa.Array, drops: bool) -> pa.Array:
    """Convert a column to `LOGPROB_LISTS`. An item may be an API's entry, with a `logprob`."""
    kind = types.plain(column.type)
    if types.is_vector(kind):
        items = column.flatten()
        if "logprob" in getattr(kind.value_type, "names", ()):
            items = pc.struct_field(items, "logprob")
        with contextlib.suppress(pa.ArrowException):  # the slow way names the row
            return _with_items(column, items.cast(pa.float64()))
    return pa.array(_lists(column, _logprob, "logprobs", drops), LOGPROB_LISTS)


def _with_items(lists: pa.Array, items: pa.Array) -> pa.Array:
    lengths = pc.list_value_length(lists).fill_null(0).cast(pa.int64())
    offsets = pa.concat_arrays([pa.array([0]), pc.cumulative_sum(lengths)])
    return pa.LargeListArray.from_arrays(offsets, items, mask=lists.is_null())


def _lists(
    column: pa.Array, read: Callable[[Any], Any], what: str, drops: bool
) -> Iterator[list[Any] | None]:
    cells = column.to_pylist()
    if types.plain(column.type) == pa.string():
        parted = [_ITEM.sub(_parted, cell) if cell and "[" in cell else cell for cell in cells]
        cells = objects_in(pa.array(parted, pa.large_string()), drops)
    for row, cell in enumerate(cells):
        items = None
        if isinstance(cell, list | tuple):
            with contextlib.suppress(TypeError, ValueError, KeyError):
                items = list(map(read, cell))
        if items is None and cell is not None and not drops:
            fault = f"{column[row].as_py()!r:.60} is no whole, flat list of {what}."
            raise ShapeError(row, f"{fault} {FIX_OR_DROP}")
        yield items


def _parted(item: re.Match[str]) -> str:
    """Add the comma that numpy leaves out. Python would join ['a' 'b'] into one word."""
    return _IN_PYTHON.get(item[1], item[1]) + ("," if item[2] else "")


def _answer(item: Any) -> str | None:
    if not isinstance(item, str | int | float | None):
        raise TypeError
    return None if item is None else text_of(item)


def _logprob(item: Any) -> float | None:
    value = item["logprob"] if isinstance(item, dict) else item
    return None if value is None else float(value)
