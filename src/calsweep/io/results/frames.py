"""Results as users get them."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import polars as pl
import pyarrow as pa

from calsweep.core.errors import InputError
from calsweep.io.results import schema, text
from calsweep.io.results.layout import as_html
from calsweep.io.results.tables import job_id

_WIDTH = 100


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Results:
    """The result tables as polars frames. Printing it shows the main metrics.

    Attributes:
        metrics: One row for each value of a metric, with its interval.
        bins: One row for each bin of a reliability diagram.
        calibrators: One row for each fit, with its parameters.
        comparisons: Paired differences between calibrators, models and slices.
        gates: One row for each check, with its verdict.
        account: What became of the rows that were due, where there is a gate or some had no score.
        confident_errors: The rows in which each model was surest, and wrong.
        conversations: The long streaks that the study `drift` found.
        panel: The answers of the study `judges`.
        jobs: One row for each job, with its config, warnings and times.
        path: Their folder or its URI, if there is one.
    """

    metrics: pl.DataFrame
    bins: pl.DataFrame
    calibrators: pl.DataFrame
    comparisons: pl.DataFrame
    gates: pl.DataFrame
    account: pl.DataFrame
    confident_errors: pl.DataFrame
    conversations: pl.DataFrame
    panel: pl.DataFrame
    jobs: pl.DataFrame
    path: Path | str | None

    def __repr__(self) -> str:
        frames = {name: frame for name, frame in vars(self).items() if name != "path"}
        sizes = ", ".join(f"{name}: {len(frame):,} rows" for name, frame in frames.items())
        return f"<Results{f' in {self.path}' if self.path else ''} ({sizes})>"

    def __str__(self) -> str:
        if self.metrics.is_empty():
            return repr(self)
        return "\n".join(line.plain for line in text.summarise(self.metrics, _WIDTH)).rstrip()

    def _repr_pretty_(self, printer: Any, _cycle: bool) -> None:
        """Show the main metrics in IPython."""
        printer.text(str(self))

    def _repr_html_(self) -> str | None:
        """Show the main metrics as tables in a notebook."""
        return "".join(map(as_html, text.main_tables(self.metrics))) if len(self.metrics) else None

    def to_dict(self, *, intervals: bool = False) -> dict[str, float]:
        """Every value of `metrics`, for a tracker. One that is undefined is NaN.

        A name is `[KEY/VALUE/]...[SLICE_BY/SLICE/][CALIBRATOR/]METRIC`, as in `ece`, `temperature`,
        `temperature/ece` and `language/de/temperature/ece`.

        Args:
            intervals: Add the ends of each interval, as `ece/low` and `ece/high`.
        """
        values = {}
        keys = text.identifying_keys(self.metrics, schema.model_keys(self.metrics.columns))
        first_binning: dict[str, tuple[str, int]] = {}
        for row in self.metrics.iter_rows(named=True):
            parts = [text.key_text(part) for key in keys for part in (key, row[key])]
            if not row["slice_by"] == row["slice"] == schema.WHOLE:
                parts += row["slice_by"], text.key_text(row["slice"])
            if row["calibrator"] not in ("none", row["metric"]):
                parts.append(f"fixed_{row['fixed_t']}" if row["fixed_t"] else row["calibrator"])
            name = "/".join([*parts, row["metric"]])
            name += "" if row["param"] is None else f"_{row['param']:.12g}"
            binning = row["scheme"], row["bins"]
            if row["bins"] and first_binning.setdefault(row["job"], binning) != binning:
                name += "_{}_{}".format(*binning)
            columns = {name: "value"}
            # An undefined value has no interval, but a tracker's names should not come and go.
            if intervals and (row["ci_low"] is not None or row["value"] is None):
                columns |= {f"{name}/low": "ci_low", f"{name}/high": "ci_high"}
            for name, column in columns.items():
                if name in values:
                    raise InputError(
                        f"Two values have the name {name!r}. Read them from `metrics`."
                    )
                values[name] = math.nan if row[column] is None else row[column]
        return values


def as_results(tables: Mapping[str, pa.Table], path: Path | str | None) -> Results:
    """Turn Arrow tables into Results, with an empty frame for each study table they lack."""
    keys = schema.keys_of(tables["jobs"].schema)
    empty = {name: schema.table_schema(name, keys).empty_table() for name in schema.STUDY_TABLES}
    frames = {name: pl.DataFrame(table) for name, table in {**empty, **tables}.items()}
    return Results(**frames, path=path)


def joined(several: Sequence[Results]) -> Results:
    """Join the results of several folders, under all of their key columns."""
    keys = list(dict.fromkeys(name for one in several for name in _keys_of(one)))
    ids = [job for one in several for job in one.jobs["job"].unique()]
    label = schema.key_names([*keys, "folder"])[-1] if len(set(ids)) < len(ids) else None
    kinds = {
        key: _common_type([one.jobs[key] for one in several if key in _keys_of(one)])
        for key in keys
    }

    def keyed(results: Results, name: str) -> pl.DataFrame:
        frame: pl.DataFrame = getattr(results, name)
        columns = {
            key: (pl.col(key) if key in frame.columns else pl.lit(None)).cast(kinds[key])
            for key in keys
        }
        if label:
            folder = str(results.path)
            new_ids = {job: job_id(folder, {"job": job}) for job in results.jobs["job"]}
            frame = frame.with_columns(pl.col("job").replace(new_ids))
            columns[label] = pl.lit(folder)
        return frame.with_columns(**columns).select(
            *schema.LEADING, *columns, *schema.ALL_TABLES[name]
        )

    frames = {name: pl.concat(keyed(one, name) for one in several) for name in schema.ALL_TABLES}
    return Results(**frames, path=None)


def _common_type(columns: list[pl.Series]) -> pl.DataType:
    """Choose the type of a key column: its own, the wider of numbers, or else text."""
    kinds = {column.dtype for column in columns}
    if all(kind.is_numeric() for kind in kinds):
        return pl.concat(
            (one.to_frame().clear() for one in columns), how="vertical_relaxed"
        ).dtypes[0]
    return kinds.pop() if len(kinds) == 1 else pl.String()


def _keys_of(results: Results) -> list[str]:
    return schema.model_keys(results.jobs.columns, "status")
