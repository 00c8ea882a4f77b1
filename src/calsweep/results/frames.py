"""Results as users get them."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import polars as pl
import pyarrow as pa

from calsweep.results import schema


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Results:
    """The result tables as polars frames. `path` is their folder or its URI, if there is one."""

    metrics: pl.DataFrame
    bins: pl.DataFrame
    calibrators: pl.DataFrame
    comparisons: pl.DataFrame
    gates: pl.DataFrame
    conversations: pl.DataFrame
    panel: pl.DataFrame
    jobs: pl.DataFrame
    path: Path | str | None

    def __repr__(self) -> str:
        sizes = (
            f"{name}: {len(frame):,} rows" for name, frame in vars(self).items() if name != "path"
        )
        return f"<Results{f' in {self.path}' if self.path else ''} ({', '.join(sizes)})>"


def as_results(tables: Mapping[str, pa.Table], path: Path | str | None) -> Results:
    keys = schema.keys_of(tables["jobs"].schema)
    empty = {name: schema.table_schema(name, keys).empty_table() for name in schema.STUDY_TABLES}
    frames = {name: pl.DataFrame(table) for name, table in {**empty, **tables}.items()}
    return Results(**frames, path=path)
