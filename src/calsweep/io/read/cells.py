"""Cells of text that hold an object: as JSON, or as Python prints it, which pandas writes."""

import ast
import contextlib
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
    """A cell of the wrong shape. Its arguments are the row in the batch, and the complaint."""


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
    text = (text or "").strip()
    if text in _NONE:
        return None
    if fenced := _FENCED.fullmatch(text):
        text = fenced[1].strip()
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
        values = fields.setdefault(path, [])
        if value is not None:
            values.append(value)
        if isinstance(value, dict):
            for key, inner in value.items():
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
    """Take the field at `path` out of each cell. A bad one raises, or is null if `drops`."""
    values = []
    for row, value in enumerate(objects_in(cells, drops)):
        value = value_at(value, *path)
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
        value = dict(value or ()) if is_map else value_at(value, *path)
        if not isinstance(value, dict):
            continue
        if new := set(map(str, value)).difference(known):
            complaint = f"the field {min(new)!r} is in none of the first rows."
            raise ShapeError(row, f"{complaint} Give every row all classes.")
    return cells


def value_at(nested: Any, *keys: str) -> Any:
    """Follow keys into nested dicts, whose numbers match as text. None if a key is missing."""
    for key in keys:
        if not isinstance(nested, dict):
            return None
        nested = nested[key] if key in nested else {str(k): v for k, v in nested.items()}.get(key)
    return nested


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
