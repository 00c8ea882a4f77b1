"""JSON whose rows are in one document: an array of objects, or an object keyed by id."""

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

    Members that are no objects are the file's only other column.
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
    if not isinstance(document, dict) or uses.matches(list(document)):  # its keys are columns
        return None
    values = [value for _, value in members if value is not None]
    if values and all(isinstance(value, dict) for value in values):
        name = "id" if any(uses.id in value for value in values) else uses.id
        return [{name: key} | (value or {}) for key, value in members]
    if values and all(map(_is_cell, values)):
        name = uses.name_of_only_column(file)
        return [{uses.id: key, name: value} for key, value in members]
    return None


def _is_cell(value: object) -> bool:
    first = value[0] if isinstance(value, list) and value else value
    return not isinstance(first, dict)
