"""Cells of text that hold an object: as JSON, or as Python prints it, which pandas writes."""

import ast
import contextlib
import functools
import json
import re
from collections.abc import Collection, Iterator, Sequence
from typing import Any

import pyarrow as pa

from calsweep.core.errors import FIX_OR_DROP

Path = tuple[str, ...]

SAMPLE_ROWS = 1000  # rows that are sampled to find the objects' fields and types
_UNREADABLE = ValueError, SyntaxError, TypeError, RecursionError, MemoryError
_NONE = {"", "NA", "NaN", "nan", "NULL"}
_FENCED = re.compile(r"```\w*(.*)```", re.DOTALL)  # as models wrap their replies
# What numpy prints and Python cannot read back: its scalars and arrays, -inf, and items by line.
_OF_NUMPY = (
    (re.compile(r"(?:np\.\w+|array)\((\[[^]]*\]|[^()]*?)(?:,\s*dtype=\w+)?\)"), r"\1"),
    (re.compile(r"(?<=: )-inf\b"), "-1e999"),
    (re.compile(r"\}\n +\{"), "}, {"),
)


class ShapeError(Exception):
    """Its arguments are the row within the batch, and the complaint."""


def objects_in(cells: pa.Array, drops: bool = False) -> Iterator[Any]:
    """Decode each cell. A bad one raises, or is None if `drops`."""
    for row, text in enumerate(cells.to_pylist()):
        try:
            yield _decoded(text)
        except _UNREADABLE:
            if not drops:
                raise ShapeError(row, f"{text!r:.60} is not JSON. {FIX_OR_DROP}") from None
            yield None


def _decoded(text: str | None) -> Any:
    if text is None or (text := text.strip()) in _NONE:
        return None
    text = match[1].strip() if (match := _FENCED.fullmatch(text)) else text
    try:
        return json.loads(text)
    except ValueError:
        for printed, plain in _OF_NUMPY:
            text = printed.sub(plain, text)
        return ast.literal_eval(text)


def fields_in(sample: pa.Array) -> dict[Path, list[Any]]:
    """Every path into the objects among these cells, with the values that it leads to."""
    fields: dict[Path, list[Any]] = {}

    def visit(value: Any, path: Path) -> None:
        fields.setdefault(path, []).extend([value] * (value is not None))
        for key, inner in value.items() if isinstance(value, dict) else ():
            visit(inner, (*path, str(key)))

    for text in sample.to_pylist():
        with contextlib.suppress(*_UNREADABLE):  # reported when the rows are read
            visit(_decoded(text), ())
    return {path: values for path, values in fields.items() if path}


def type_for(values: Sequence[Any], is_number: bool) -> pa.DataType:
    """The Arrow type for these values. Objects and mixed types stay text."""
    kinds = set(map(type, values))
    if kinds == {list}:
        items = [item for value in values for item in value if item is not None]
        return pa.list_(type_for(items, is_number))
    if kinds == {bool}:
        return pa.bool_()
    if kinds == {int} and not is_number and max(map(abs, values)) < 2**63:
        return pa.int64()
    is_float = kinds <= {int, float, str} if is_number else float in kinds and kinds <= {int, float}
    return pa.float64() if is_float else pa.string()


def field_of(path: Path, kind: pa.DataType, drops: bool, cells: pa.Array) -> pa.Array:
    values = []
    for row, value in enumerate(objects_in(cells, drops)):
        value = functools.reduce(_member, path, value)
        try:
            values.append(_converted(value, kind))
        except (TypeError, ValueError, OverflowError):
            if not drops:
                complaint = f"{value!r:.60} is not {kind}, as in the first rows. {FIX_OR_DROP}"
                raise ShapeError(row, complaint) from None
            values.append(None)
    return pa.array(values, kind)


def with_only(known: Collection[str], path: Path, cells: pa.Array) -> pa.Array:
    """Refuse a field at `path` that is not in `known`, as a pattern would silently miss it."""
    is_map = pa.types.is_map(cells.type)
    for row, value in enumerate(cells.to_pylist() if is_map else objects_in(cells, True)):
        value = dict(value or ()) if is_map else functools.reduce(_member, path, value)
        for key in set(map(str, value if isinstance(value, dict) else ())) - set(known):
            complaint = (
                f"the field {key!r} is in none of the first rows. Give every row all classes."
            )
            raise ShapeError(row, complaint)
    return cells


def value_at(nested: Any, *keys: str) -> Any:
    """Follow keys into nested dicts. None if one is missing."""
    for key in keys:
        nested = nested.get(key) if isinstance(nested, dict) else None
    return nested


def _member(value: Any, key: str) -> Any:
    """A dict's entry, where keys that are numbers match as text."""
    if not isinstance(value, dict):
        return None
    return value[key] if key in value else {str(k): v for k, v in value.items()}.get(key)


def _converted(value: Any, kind: pa.DataType) -> Any:
    if value is None:
        return None
    if kind == pa.string():
        return value if isinstance(value, str) else json.dumps(value)
    if kind == pa.float64():
        return float(value)
    if kind.num_fields and isinstance(value, list):
        return [_converted(item, kind.value_type) for item in value]
    if kind == pa.bool_() and value in (0, 1):
        return bool(value)
    if kind == pa.int64() and value == int(value) and abs(value) < 2**63:
        return int(value)
    raise ValueError
