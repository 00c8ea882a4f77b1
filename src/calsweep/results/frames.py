"""Results as users get them."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import polars as pl
import pyarrow as pa


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Results:
    """The result tables as polars frames. `path` is their folder or its URI, if there is one."""

    metrics: pl.DataFrame
    bins: pl.DataFrame
    calibrators: pl.DataFrame
    comparisons: pl.DataFrame
    jobs: pl.DataFrame
    path: Path | str | None

    def __repr__(self) -> str:
        sizes = (
            f"{name}: {len(frame):,} rows" for name, frame in vars(self).items() if name != "path"
        )
        return f"<Results{f' in {self.path}' if self.path else ''} ({', '.join(sizes)})>"


def as_results(tables: Mapping[str, pa.Table], path: Path | str | None) -> Results:
    return Results(**{name: pl.DataFrame(table) for name, table in tables.items()}, path=path)
