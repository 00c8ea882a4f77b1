"""Which rows calibrators are fitted on, and which are evaluated."""

from typing import Literal

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from calsweep.config.schema import Config
from calsweep.errors import InputError, listing
from calsweep.monitor import Monitor
from calsweep.read.coded import encode, group, texts
from calsweep.read.layout import require_column
from calsweep.read.screen import Mask
from calsweep.read.source import Source

Method = Literal["path", "column", "folds", "whole"]


def choose_method(source: Source, config: Config, monitor: Monitor) -> Method:
    """The first way that applies. "whole" evaluates every row and fits on none."""
    split, fits = config.split, config.fits_any()
    if split.column and "split.column" in config.changed and not split.fit_path:
        require_column(source, split.column, "split.column")
    has_column = split.column in source.names
    if split.fit_path:
        if has_column:
            monitor.warn(
                f"split.fit_path comes before the column {split.column!r}, so every row of both "
                "sources is used. Set split.column=null if that is what you mean."
            )
        return "path"
    if has_column:
        if fits and {"split.fold_column", "split.folds"} & config.changed:
            monitor.warn(
                f"The column {split.column!r} comes before folds, so there is no cross-fitting. "
                "Set split.column=null to cross-fit."
            )
        return "column"
    for key in sorted({"split.fit", "split.eval"} & config.changed):
        raise InputError(
            f"{source.name}: {key} is set, but there is no column {split.column!r}. The columns "
            f"are {listing(source.names)}. Set split.column to one of them."
        )
    return "folds" if fits else "whole"


def split_by_column(column: pa.ChunkedArray, source: Source, config: Config) -> tuple[Mask, Mask]:
    """The rows to fit on, none if nothing is fitted, and the rows to evaluate."""
    coded = encode(column)
    words = texts(coded.values)

    def rows_with(value: str, key: str) -> Mask:
        wanted = value.lower() if pa.types.is_boolean(column.type) else value
        rows: Mask = coded.codes == pc.index(words, wanted).as_py()
        if not rows.any():
            present = texts(group([coded]).values[0]).to_pylist()
            raise InputError(
                f"{source.name}, column {config.split.column!r}: no row has the value {value!r}. "
                f"Its values are {listing(present)}. Set {key} to one of them, or "
                "split.column=null to use every row."
            )
        return rows

    fits = config.fits_any()
    to_fit = rows_with(config.split.fit, "split.fit") if fits else np.zeros(len(column), np.bool_)
    return to_fit, rows_with(config.split.eval, "split.eval")
