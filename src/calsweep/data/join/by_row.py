"""Match a sample that `calsweep audit` drew, by the number that it gave each row."""

from typing import Any

import numpy as np
import polars as pl
import pyarrow as pa

from calsweep.core.settings import SOURCE_ROW, Config
from calsweep.data.join.by_id import Matched
from calsweep.data.join.key import Key, shared_columns
from calsweep.data.join.labels_file import LabelsFile
from calsweep.io.read import types
from calsweep.io.read.columns import Groups, decoded, floats
from calsweep.io.read.source import RawBatch, Source
from calsweep.io.read.uses import NUMERIC, PREDICTIONS, ColumnUses


def match(stored: Source, labels: LabelsFile, config: Config) -> Matched | None:
    """Match a judge's rows to the file's, or give None if that is no such sample."""
    if not config.needs.judged or SOURCE_ROW not in labels.names or SOURCE_ROW in stored.names:
        return None
    labels.source.require_plain(SOURCE_ROW, "data.labels_path")
    if not types.is_number(labels.type_of(SOURCE_ROW)):
        raise labels.source.wrong_type(SOURCE_ROW, "data.labels_path", "a row's number")
    rows = floats(labels.held(SOURCE_ROW))
    is_first = pl.Series(rows).is_first_distinct().to_numpy()
    is_bad = ~((rows >= 0) & (rows < stored.rows) & (rows == np.floor(rows)) & is_first)
    if is_bad.any():
        at = int(is_bad.argmax())
        fault = "is listed twice" if not is_first[at] else f"is no row of {stored.name}"
        raise labels.bad_row(
            SOURCE_ROW, at, f"{rows[at]:.15g} {fault}. Keep the numbers as `audit` wrote them."
        )
    places = np.full(stored.rows, -1, np.int32)
    places[rows.astype(np.int64)] = np.arange(labels.rows)
    _require_the_same_rows(stored, labels, places, config)
    key = Key([], [], stored, labels)
    repeats: Any = (places >= 0).view(np.int8)
    return Matched(key, places, repeats, [], Groups([]), np.empty(0, np.intp), labels.rows, False)


def _require_the_same_rows(
    stored: Source, labels: LabelsFile, places: np.ndarray, config: Config
) -> None:
    """Refuse a sample of another source, or of another order, by the names that both have."""
    uses = ColumnUses.by(config)
    names = [
        name
        for name in shared_columns(stored, labels, config)
        if uses.use_of(name) not in (None, *NUMERIC, *PREDICTIONS)
        and stored.type_if_any(name)
        == labels.type_of(name)
        in (pa.bool_(), pa.int64(), pa.string())
    ]

    def check(batch: RawBatch) -> None:
        rows = np.flatnonzero(places[batch.start : batch.start + batch.rows] >= 0)
        for name in names:
            ours = pl.Series(decoded(batch.keys[name].take(rows)))
            differs = ours.ne_missing(
                pl.Series(decoded(labels.take(name, places[rows + batch.start])))
            )
            if differs.any():
                row = batch.start + int(rows[differs.arg_true()[0]])
                raise labels.bad_row(
                    name,
                    places[row],
                    f"it differs from row {row} of {stored.name}, which {SOURCE_ROW!r} names. Run "
                    "the source that the sample was drawn from, in that order. Or to join by id, "
                    f"leave {SOURCE_ROW!r} out.",
                )

    if names:
        stored.fold_columns("the sample's rows", names, check)
