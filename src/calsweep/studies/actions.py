"""Each run's list of actions, as numbers."""

from typing import NamedTuple

import numpy as np
import numpy.typing as npt
import polars as pl
import pyarrow as pa
import pyarrow.compute as pc

from calsweep.core.arrays import Codes
from calsweep.core.errors import InputError
from calsweep.io.read import types
from calsweep.io.read.columns import encode
from calsweep.io.read.formats import NO_NUMBER
from calsweep.io.read.source import Source
from calsweep.stats.summary.rows import Rows

_ITEM = r'"(?:[^"\\]|\\.)*"' + r"|'(?:[^'\\]|\\.)*'" + r"|[^,\s][^,]*"


class Actions(NamedTuple):
    codes: Codes  # all rows' lists, end to end
    kinds: int
    bounds: npt.NDArray[np.int64]  # where each row's list begins, and the last one ends


def read_actions(rows: Rows, source: Source, name: str) -> Actions:
    """Read the column data.actions. A null list is an empty one."""
    kind = source.type_of(name)
    if kind == pa.null():
        return Actions(np.empty(0, np.int32), 0, np.zeros(len(rows) + 1, np.int64))
    if kind != pa.string() and (not types.is_vector(kind) or kind.value_type.num_fields):
        raise InputError(
            f"{source.name}: column {name!r} is {kind}, but data.actions needs a list of names or "
            "numbers in each row. Convert it, or set data.actions=null."
        )
    lists = rows.column(name)
    if kind == pa.string():
        lists = _from_text(rows, source, name)
    lengths = pc.list_value_length(lists).fill_null(0).to_numpy()
    codes, values = encode(pc.list_flatten(lists))
    return Actions(np.array(codes, np.int32), len(values), np.append(0, lengths.cumsum(dtype=int)))


def _from_text(rows: Rows, source: Source, name: str) -> pa.Array:
    """Parse lists that were written as text: ["a", "b"], ['a' 'b'] and [a, b] alike."""
    cells = pl.Series(rows.column(name)).str.strip_chars()
    cells = cells.set(cells.is_in(NO_NUMBER).fill_null(True), None)
    inner = cells.str.extract(r"(?s)^[\[(](.*)[\])]$")
    is_unfit = inner.str.contains(r"^\s*[\[{]|\s\.\.\.\s").fill_null(True) & cells.is_not_null()
    if is_unfit.any():
        row = is_unfit.arg_true()[0]
        demand = "data.actions needs a list such as [a, b], whole and flat"
        raise source.bad_row(name, rows.keys.row[row], f"{demand}, not {cells[row][:60]!r}.")
    inner = inner.str.replace_all(r"\s+", ",").zip_with(inner.str.contains(r"^[-\d\s]*$"), inner)
    item = pl.element().str.strip_chars().str.strip_chars("\"'")
    return inner.str.extract_all(_ITEM).list.eval(item).to_arrow()
