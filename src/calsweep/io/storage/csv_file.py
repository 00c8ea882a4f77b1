"""Write tables as one CSV file, for people to fill in."""

import json
from collections.abc import Iterable

import pyarrow as pa
import pyarrow.csv

from calsweep.core.errors import InputError
from calsweep.io.storage.location import Location
from calsweep.io.storage.table_file import atomic_write


def is_csv(target: Location) -> bool:
    return target.path.lower().endswith(".csv")


def write_csv(target: Location, tables: Iterable[pa.Table]) -> None:
    """Write these tables atomically, under one header. Lists and objects become JSON."""
    with atomic_write(target) as aside, aside.create() as stream:
        for number, table in enumerate(tables):
            named = zip(table.column_names, table.columns, strict=True)
            columns = [_as_cells(target, name, column) for name, column in named]
            options = pyarrow.csv.WriteOptions(include_header=number == 0)
            pyarrow.csv.write_csv(pa.table(columns, names=table.column_names), stream, options)


def _as_cells(target: Location, name: str, column: pa.ChunkedArray) -> pa.ChunkedArray:
    """Keep numbers as they are, which leaves them unquoted, and make all else text."""
    if pa.types.is_integer(column.type) or column.type in (pa.float32(), pa.float64()):
        return column
    if column.type.num_fields:
        cells = [
            None if value is None else json.dumps(value, ensure_ascii=False, default=str)
            for value in column.to_pylist()
        ]
        return pa.chunked_array([cells], pa.string())
    try:
        return column.cast(pa.string())
    except (pa.ArrowInvalid, pa.ArrowNotImplementedError):
        raise InputError(
            f"{target}: CSV cannot hold the column {name!r}, of the type {column.type}. Name the "
            "file .parquet."
        ) from None
