"""Checks for a join by position. Nothing later could show that rows are out of step."""

import itertools

import numpy as np
import pyarrow as pa

from calsweep.core.arrays import Units
from calsweep.core.errors import InputError
from calsweep.core.settings import SOURCE_ROW, USUAL_IDS, Config
from calsweep.data.join.key import shared_columns
from calsweep.data.join.labels_file import LabelsFile
from calsweep.data.keys.units import identify
from calsweep.io.read.columns import texts_by_row
from calsweep.io.read.source import Source
from calsweep.io.read.uses import PREDICTIONS, ColumnUses

_FIRST_ROWS = 1000  # that are looked at, of a column that no setting uses
_IF_IN_ORDER = "If both are in the same order, drop that column, or set data.id=null."


def check(stored: Source, labels: LabelsFile, config: Config) -> None:
    _require_one_length(stored, labels, config)
    uses, data = ColumnUses.by(config), config.data
    shared = [
        n for n in shared_columns(stored, labels, config) if uses.use_of(n) not in PREDICTIONS
    ]
    is_vouched_for = not (data.id or config.origins.finds_id)  # by data.id=null

    def spare(names: list[str]) -> list[str]:
        others = (name for name in names if name not in (*shared, *stored.generated, labels.truth))
        unused = [n for n in others if uses.use_of(n) in (None, "id") or n in (data.id or ())]
        return [] if is_vouched_for else unused

    own, other = spare(stored.names), spare(labels.names)
    ours, theirs = stored.whole([*shared, *own]), labels.source.whole([*shared, *other])
    for name in shared:
        _require_alike(ours, theirs, name, stored.rows if uses.use_of(name) else _FIRST_ROWS)
    _refuse_other_ids(
        ours, _likely_ids(ours, own, config), theirs, _likely_ids(theirs, other, config)
    )


def _require_one_length(stored: Source, labels: LabelsFile, config: Config) -> None:
    if stored.rows == labels.rows:
        return
    way_out = "Give both a column of ids, and set data.id to it."
    if SOURCE_ROW in labels.names and not config.data.judge:
        way_out = "If it is a sample of true labels, name the judge's column with data.judge."
    elif shared := shared_columns(stored, labels, config):
        way_out = f"If the column {shared[0]!r} names the rows, set data.id={shared[0]}."
    elif stored.is_untyped or labels.source.is_untyped:
        way_out += (
            " Or check the text: a header that is missing or a number, and an empty line in a "
            "single column, each change the count."
        )
    raise InputError(
        f"{stored.name} and {labels.name} share no id, so their rows go by position, but the "
        f"lengths disagree: {stored.rows:,} and {labels.rows:,}. {way_out}"
    )


def _require_alike(ours: Source, theirs: Source, name: str, rows: int) -> None:
    if not (_is_comparable(ours, name) and _is_comparable(theirs, name)):
        return
    as_text = pa.string() in (ours.type_of(name), theirs.type_of(name))
    differs = _first_values(ours, name, rows, as_text) != _first_values(theirs, name, rows, as_text)
    if differs.any():
        raise InputError(
            f"{ours.name}: with no id, its rows go by position with those of {theirs.name}, but "
            f"the column {name!r} differs in row {differs.argmax()} (counting from 0). If it names "
            f"the rows, set data.id={name}. Or put both in one order, or rename it in one."
        )


def _likely_ids(source: Source, names: list[str], config: Config) -> dict[str, Units]:
    """Give the first values, hashed, of the columns that have an id's name or never repeat."""
    comparable = (name for name in names if _is_comparable(source, name))
    firsts = {name: _first_values(source, name, _FIRST_ROWS, as_text=True) for name in comparable}
    usual = set(USUAL_IDS) - set(config.data.id or ())
    return {n: some for n, some in firsts.items() if n in usual or _are_distinct(some)}


def _refuse_other_ids(
    ours: Source, own: dict[str, Units], theirs: Source, other: dict[str, Units]
) -> None:
    """Refuse ids that may be the same under two names, or that may be the other side's places."""
    agreeing = [(a, b) for a, b in itertools.product(own, other) if (own[a] == other[b]).all()]
    settled = {name for pair in agreeing for name in pair}
    left = [[name for name in side if name not in settled] for side in (own, other)]
    if all(left):
        raise InputError(
            f"{ours.name} has the column {left[0][0]!r}, and {theirs.name} has {left[1][0]!r}. If "
            f"both name the rows, give them one name, and set data.id to it. {_IF_IN_ORDER}"
        )
    for source, names in zip((ours, theirs), left, strict=True):
        for name in names:
            if not agreeing and _are_shuffled_places(source, name):
                raise InputError(
                    f"{source.name}: rows go by position, but its column {name!r} numbers them in "
                    "another order. If the other file follows those numbers, sort this one by "
                    f"them. {_IF_IN_ORDER}"
                )


def _are_shuffled_places(source: Source, name: str) -> bool:
    if not pa.types.is_integer(source.type_of(name)):
        return False
    values = _first_values(source, name, _FIRST_ROWS, as_text=False)
    are_places = 0 <= values.min() <= values.max() <= source.rows and _are_distinct(values)
    return bool(are_places and (np.diff(values) < 0).any())


def _are_distinct(values: Units) -> bool:
    return len(set(values)) == len(values)


def _is_comparable(source: Source, name: str) -> bool:
    """Whether a column has integers or text, which alone are spelled alike in every format."""
    kind = source.type_if_any(name)
    return kind is not None and (pa.types.is_integer(kind) or kind == pa.string())


def _first_values(source: Source, name: str, rows: int, as_text: bool) -> Units:
    values = np.empty(min(rows, source.rows), np.int64)
    for batch in itertools.chain(*source.scan([name])):
        part = batch.keys[name][: rows - batch.start]
        values[batch.start :][: len(part)] = identify(texts_by_row(part) if as_text else part)
        if batch.start + batch.rows >= rows:
            break
    return values
