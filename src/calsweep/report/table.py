"""`calsweep.table`: figures as a paper prints them."""

import statistics
from collections.abc import Mapping, Sequence
from typing import Any

import polars as pl

from calsweep.core.errors import InputError, listing, require
from calsweep.io.results.text import key_text
from calsweep.report.averages import require_one_config, warn_of_uneven
from calsweep.report.view import IS_WHOLE, as_list, chosen, require_columns
from calsweep.report.words import figure

_SETTINGS = "scheme", "bins", "param"  # which change what a metric means
_CALIBRATION_ERRORS = "ece", "quantile_error"


def default_metric(metrics: pl.DataFrame) -> str:
    """Choose the calibration error that these results have: a classifier's, or a forecast's."""
    present = metrics["metric"].unique(maintain_order=True).to_list()
    for name in _CALIBRATION_ERRORS:
        if name in present:
            return name
    raise InputError(f"These results have no ece. Set metric to one of {listing(present)}.")


def tabulate(
    metrics: pl.DataFrame,
    jobs: pl.DataFrame,
    rows: Any,
    columns: Any,
    over: Any,
    digits: int,
    where: Mapping[str, Any],
) -> pl.DataFrame:
    """Pivot the metrics into a frame of text. `where` chooses rows, and names the metrics too."""
    rows, columns, over = (as_list(names or ()) for names in (rows, columns, over))
    where = {name: as_list(values) for name, values in where.items()}
    require(isinstance(digits, int) and digits >= 0, "digits", "be 0 or more")
    dimensions = metrics.columns[: metrics.columns.index("n")]
    if "metric" not in (*rows, *columns) and (not columns or len(where["metric"]) > 1):
        columns.append("metric")
    named = [*rows, *columns, *over]
    if sliced := {*named, *where} & set(metrics["slice_by"]) - set(dimensions):
        raise InputError(f"{min(sliced)!r} is sliced by, so its values are in the column 'slice'.")
    require_columns([*named, *where], dimensions)
    require(len(set(named)) == len(named), "rows, columns and over", "name different columns")
    figures = _selected(metrics, named, where)
    cell = [*rows, *columns]
    for name in reversed(dimensions[2:]):
        if name not in named:
            _require_one(figures, name, ["metric"] if name in _SETTINGS else cell)
    if figures.select(named).is_duplicated().any():
        for name in dimensions[1::-1]:  # the source, and then the job
            _require_one(figures, name, named)

    if over:
        require_one_config(figures, jobs, cell, over)
    cells = {
        key: _cell(own, bool(over), digits)
        for key, own in figures.group_by(cell, maintain_order=True)
    }
    warn_of_uneven(figures.group_by(cell).len("size ")["size "], over)
    table = _in_order(figures, rows).to_dict() if rows else {}
    labels = list(zip(*table.values(), strict=True)) or [()]
    headings = _in_order(figures, columns).rows() if columns else [()]
    for key in headings:
        name = ", ".join(map(key_text, key)) or "value"
        require(name not in table, f"The column {name!r}", "have a name of its own")
        table[name] = pl.Series([cells.get(label + key) for label in labels], dtype=pl.String)
    return pl.DataFrame(table)


def _selected(metrics: pl.DataFrame, named: list[str], where: Mapping[str, Any]) -> pl.DataFrame:
    """Keep the rows to show: by default those of the whole, and of the uncalibrated model."""
    for name, values in where.items():
        known = metrics[name].unique(maintain_order=True).to_list()
        if absent := [value for value in values if value not in known]:
            raise InputError(f"No results have {name}={absent[0]!r}. They have {listing(known)}.")
    # Choosing a binning must not drop the metrics that have none.
    optional = {name: [*where[name], None] for name in _SETTINGS if name in where}
    figures, mentioned = chosen(metrics, {**where, **optional}), {*named, *where}
    if not {"slice", "slice_by"} & mentioned:
        figures = figures.filter(IS_WHOLE)
    if not {"calibrator", "fixed_t"} & mentioned:
        is_plain = pl.col("calibrator") == "none"
        figures = figures.filter(is_plain | ~is_plain.any().over("metric"))
    if lost := set(where["metric"]) - set(figures["metric"]):
        raise InputError(f"No value of {min(lost)} is left. Check its slice and its calibrator.")
    order = pl.col("metric").replace_strict(where["metric"], range(len(where["metric"])))
    return figures.sort(order, maintain_order=True)


def _require_one(figures: pl.DataFrame, name: str, within: list[str]) -> None:
    """Refuse to mix values of a column that the caller did not name."""
    mixed = figures.filter(pl.n_unique(name).over(within) > 1)
    if len(mixed):
        values = mixed[name].unique(maintain_order=True).to_list()
        raise InputError(
            f"These results differ in {name!r}: {listing(values, 5)}. Choose one, as with "
            f"{name}={values[0]!r}, or name it in rows, columns or over."
        )


def _cell(figures: pl.DataFrame, is_averaged: bool, digits: int) -> str | None:
    """Write a figure, or the mean and spread of several; None if any of them is undefined."""
    if figures["value"].has_nulls():
        return None
    if not is_averaged:
        return figure(figures.row(0, named=True), digits)
    values = figures["value"].to_list()
    if figures["value"].is_infinite().any():
        return "infinite"
    mean = f"{statistics.fmean(values):.{digits}f}"
    return f"{mean} ± {statistics.stdev(values):.{digits}f}" if len(values) > 1 else mean


def _in_order(figures: pl.DataFrame, names: Sequence[str]) -> pl.DataFrame:
    """Return these columns' distinct values: numbers rising, and others as they first come."""
    distinct = figures.select(names).unique(maintain_order=True)
    first = pl.int_range(pl.len())
    places = distinct.select(first.alias("at "), *names).select(
        pl.col(name) if distinct[name].dtype.is_numeric() else pl.min("at ").over(name).alias(name)
        for name in names
    )
    return distinct.sort(places.get_columns())
