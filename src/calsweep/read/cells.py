"""Cells of text that hold an object: as JSON, or as Python prints it, which pandas writes."""

import ast
import contextlib
import json
from collections.abc import Iterator, Sequence
from typing import Any

import pyarrow as pa

Path = tuple[str, ...]

SAMPLE_ROWS = 1000  # that show which fields the objects have, and their types
_UNREADABLE = ValueError, SyntaxError, TypeError, RecursionError, MemoryError
_NONE = {"", "NA", "NaN", "nan", "NULL"}


class ShapeError(Exception):
    """Its arguments are the row within the batch, and the complaint."""


def objects_in(cells: pa.Array) -> Iterator[Any]:
    for row, text in enumerate(cells.to_pylist()):
        try:
            yield _decoded(text)
        except _UNREADABLE:
            shown = text if len(text) < 60 else f"{text[:57]}..."
            raise ShapeError(row, f"{shown!r} is not JSON. Mend the cell, or empty it.") from None


def _decoded(text: str | None) -> Any:
    if text is None or (text := text.strip()) in _NONE:
        return None
    try:
        return json.loads(text)
    except ValueError:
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
    """What holds these values. Objects, and mixtures, stay text."""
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


def field_of(path: Path, kind: pa.DataType, cells: pa.Array) -> pa.Array:
    values = []
    for row, value in enumerate(objects_in(cells)):
        for key in path:
            value = _member(value, key)
        try:
            values.append(_converted(value, kind))
        except (TypeError, ValueError, OverflowError):
            complaint = f"{value!r:.60} is not {kind}, as in the first rows. Write every row alike."
            raise ShapeError(row, complaint) from None
    return pa.array(values, kind)


def _member(value: Any, key: str) -> Any:
    """Python's keys may be numbers."""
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
