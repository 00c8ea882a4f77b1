"""Match a sample that `calsweep audit` drew, by the number that it gave each row."""

from typing import Any

import numpy as np
import polars as pl

from calsweep.core.settings import SOURCE_ROW, Config
from calsweep.data.join.by_id import Matched
from calsweep.data.join.key import Key
from calsweep.data.join.labels_file import LabelsFile
from calsweep.io.read import types
from calsweep.io.read.columns import Groups, floats
from calsweep.io.read.source import Source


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
    key = Key([], [], stored, labels)
    repeats: Any = (places >= 0).view(np.int8)
    return Matched(key, places, repeats, [], Groups([]), np.empty(0, np.intp), labels.rows, False)
