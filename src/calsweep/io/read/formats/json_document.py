"""JSON whose rows are in one document: an array, or an object keyed by id or by column."""

import json
from collections.abc import Iterable
from typing import Any

from calsweep.io.read.uses import ColumnUses

Row = dict[str, Any]


def as_lines(rows: Iterable[object]) -> bytes:
    return "".join(f"{json.dumps(row)}\n" for row in rows).encode()


def is_whole_line(line: bytes) -> bool:
    try:
        json.loads(line)
    except (ValueError, RecursionError):
        return False
    return True


def keyed_rows(text: bytes, uses: ColumnUses, file: str) -> list[Row] | None:
    """Make a row of each member of an object, with its key as the id. None for any other text.

    Members that are no objects are the file's only other column, as are an array's.
    """
    members: list[tuple[str, Any]] = []

    def noting_members(pairs: list[tuple[str, Any]]) -> Row:
        nonlocal members  # the outermost come last. A dict would hide a key that occurs twice
        members = pairs
        return dict(pairs)

    try:
        document = json.loads(text, object_pairs_hook=noting_members)
    except (ValueError, RecursionError):
        return None
    if isinstance(document, list) and all(map(_is_cell, document)):
        name = uses.name_of_only_column(file)
        return [{name: value} for value in document]
    if not isinstance(document, dict):
        return None
    if uses.matches(list(document)):
        return _of_columns(document, uses)
    values = [value for _, value in members if value is not None]
    if values and all(isinstance(value, dict) for value in values):
        name = "id" if any(uses.id in value for value in values) else uses.id
        return [{name: key} | (value or {}) for key, value in members]
    if values and all(map(_is_cell, values)):
        name = uses.name_of_only_column(file)
        return [{uses.id: key, name: value} for key, value in members]
    return None


def _of_columns(document: Row, uses: ColumnUses) -> list[Row] | None:
    """Make rows of columns that are lists, or objects as pandas writes. None for a single row."""
    columns = list(document.values())
    if uses.flags or len(columns) < 2:
        return None
    names = list(document)
    if all(isinstance(one, dict) for one in columns):
        if any(one.keys() != columns[0].keys() for one in columns):
            return None
        index = list(columns[0])  # named as in the CSV that pandas would write
        names, columns = ["column_1", *names], [index, *([c[k] for k in index] for c in columns)]
    if not all(isinstance(c, list) and len(c) == len(columns[0]) for c in columns):
        return None
    return [dict(zip(names, row, strict=True)) for row in zip(*columns, strict=True)]


def _is_cell(value: object) -> bool:
    first = value[0] if isinstance(value, list) and value else value
    return not isinstance(first, dict)
