"""Checks for a join by position. Nothing later could show that rows are out of step."""

import itertools
import re
from collections.abc import Sequence

import numpy as np
import pyarrow as pa

from calsweep.core.errors import InputError
from calsweep.core.settings import USUAL_IDS, Config
from calsweep.data.join.key import shared_columns
from calsweep.data.join.labels_file import LabelsFile
from calsweep.data.keys.units import identify
from calsweep.io.read.columns import texts_by_row
from calsweep.io.read.source import Source
from calsweep.io.read.uses import PREDICTIONS, ColumnUses

_LIKE_AN_ID = re.compile(r"(?i:(^.?|[\W_])(id|idx|key|uuid))$|[a-z]I[dD]$")
_COMPARED_ROWS = 1000  # of a column that no setting uses


def check(stored: Source, labels: LabelsFile, config: Config) -> None:
    _require_one_length(stored, labels, config)
    shared, uses = shared_columns(stored, labels, config), ColumnUses.by(config)
    shared = [name for name in shared if uses.use_of(name) not in PREDICTIONS]
    sides = stored, labels.source
    ids = [_likely_ids(names, config) for names in (stored.names, labels.names)]
    is_settled = "data.id" in config.origins.given and set(config.data.id or ()) <= {*labels.names}
    if is_settled or not all(ids):
        ids = [[], []]
    ours, theirs = (side.whole([*shared, *own]) for side, own in zip(sides, ids, strict=True))
    for name in shared:
        rows = stored.rows if uses.use_of(name) else _COMPARED_ROWS
        if (row := _first_difference(ours, name, theirs, name, rows)) is not None:
            raise InputError(
                f"{stored.name}: with no id, its rows go by position with those of {labels.name}, "
                f"but the column {name!r} differs in row {row} (counting from 0). If it names the "
                f"rows, set data.id={name}. Or put both in one order, or rename it in one."
            )
    pairs = list(itertools.product(*ids))
    if pairs and all(_differ(ours, one, theirs, other) for one, other in pairs):
        raise InputError(
            f"{stored.name} has the column {pairs[0][0]!r}, and {labels.name} has {pairs[0][1]!r}. "
            "If both name the rows, give them one name, and set data.id to it. If the rows are in "
            "the same order, set data.id=null."
        )


def _require_one_length(stored: Source, labels: LabelsFile, config: Config) -> None:
    if stored.rows == labels.rows:
        return
    way_out = "Give both a column of ids, and set data.id to it."
    if shared := shared_columns(stored, labels, config):
        way_out = f"If the column {shared[0]!r} names the rows, set data.id={shared[0]}."
    elif abs(stored.rows - labels.rows) == 1 and (stored.is_untyped or labels.source.is_untyped):
        way_out += " Or if a file of text lacks its header, add that."
    raise InputError(
        f"{stored.name} and {labels.name} share no id, so their rows go by position, but the "
        f"lengths disagree: {stored.rows:,} and {labels.rows:,}. {way_out}"
    )


def _likely_ids(names: Sequence[str], config: Config) -> list[str]:
    known = {*USUAL_IDS, *(config.data.id or ())}
    others = [name for name in names if name != config.data.label]
    return [name for name in others if name in known or _LIKE_AN_ID.search(name)]


def _differ(ours: Source, name: str, theirs: Source, other: str) -> bool:
    return _first_difference(ours, name, theirs, other, _COMPARED_ROWS) is not None


def _first_difference(ours: Source, name: str, theirs: Source, other: str, rows: int) -> int | None:
    """Compare the first rows of two columns. Only integers and text are spelled reliably alike."""
    sides = (ours, name), (theirs, other)
    kinds = [source.type_of(column) for source, column in sides]
    if not all(pa.types.is_integer(kind) or kind == pa.string() for kind in kinds):
        return None
    as_text = pa.string() in kinds
    values = [np.empty(min(rows, ours.rows), np.int64) for _ in sides]
    for (source, column), numbers in zip(sides, values, strict=True):
        for batch in itertools.chain(*source.scan([column])):
            if batch.start >= rows:
                break
            part = batch.keys[column][: rows - batch.start]
            numbers[batch.start :][: len(part)] = identify(texts_by_row(part) if as_text else part)
    differences = np.flatnonzero(values[0] != values[1])
    return int(differences[0]) if len(differences) else None
