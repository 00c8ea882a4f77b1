"""The short table of results that ends a run."""

import os
from collections.abc import Iterator, Sequence
from typing import Any

import polars as pl
from rich import box
from rich.table import Table
from rich.text import Text

from calsweep.slices import WHOLE

_MOST_ROWS = 24
_MOST_COLUMNS = 3  # calibrators side by side
_HEADLINES = ("ece", "rmsce", "mce", "brier", "nll")

Row = dict[str, Any]


def printable(text: str) -> str:
    """Users' text, with anything that a terminal would obey written out instead."""
    return "".join(each if each.isprintable() else ascii(each)[1:-1] for each in text)


def summarise(metrics: pl.DataFrame, level: float) -> Iterator[Table | Text]:
    """One model gets every metric. Several models or slices get the headline metric each."""
    keys = metrics.columns[2 : metrics.columns.index("calibrator")]
    whole = metrics.filter(pl.col("slice_by") == WHOLE, pl.col("slice") == WHOLE)
    is_single = whole.n_unique(["job", *keys]) == 1
    is_narrow = metrics.n_unique(["calibrator", "fixed_t"]) <= _MOST_COLUMNS
    if is_single and is_narrow:
        yield from _every_metric(whole)
    if not (is_single and is_narrow) or len(whole) < len(metrics):
        yield from _headline(metrics, keys, is_narrow)
    if metrics["ci_low"].is_not_null().any():
        yield Text(f"In brackets: {level * 100:g}% intervals.", "dim")


def _every_metric(whole: pl.DataFrame) -> Iterator[Table | Text]:
    cells: dict[tuple[str, ...], dict[str, Text]] = {}
    for row in whole.iter_rows(named=True):
        cells.setdefault((_metric_name(row),), {})[_calibrator_name(row)] = _figure(row)
    yield from _table(f"{whole['n'][0]:,} rows evaluated", ["metric"], cells)


def _headline(metrics: pl.DataFrame, keys: list[str], is_narrow: bool) -> Iterator[Table | Text]:
    names = metrics["metric"].unique(maintain_order=True).to_list()
    name = next((name for name in _HEADLINES if name in names), names[0])
    binning = metrics.filter(pl.col("metric") == name).row(0, named=True)
    is_headline = (pl.col("metric") == name) & pl.all_horizontal(
        pl.col(column).eq_missing(binning[column]) for column in ("scheme", "bins")
    )
    shown = metrics.filter(is_headline | pl.col("metric").is_in(["accuracy", "temperature"]))
    if metrics.n_unique(["job", *keys]) > _MOST_ROWS // 2:
        shown = shown.filter(pl.col("slice_by") == WHOLE)
    if shown.n_unique(["source", *keys]) > (shown.n_unique(keys) if keys else 1):
        keys = ["source", *keys]
    is_sliced = (shown["slice_by"] != WHOLE).any()
    root = os.path.dirname(os.path.commonprefix(shown["source"].unique().to_list()))

    models: dict[tuple[str, ...], dict[tuple[str, ...], dict[str, Text]]] = {}
    for row in shown.iter_rows(named=True):
        row["source"] = row["source"].removeprefix(f"{root}/") if root else row["source"]
        model = tuple(str(row[key]) for key in keys)
        rest = [
            WHOLE if row["slice_by"] == WHOLE else f"{row['slice_by']}={row['slice']}"
        ] * is_sliced
        rest += [] if is_narrow else [_calibrator_name(row)]
        cells = models.setdefault(model, {}).setdefault((*model, *rest), {})
        if row["metric"] == name:
            cells[_calibrator_name(row) if is_narrow else name] = _figure(row)
        elif row["metric"] == "accuracy":
            cells["acc"] = Text(f"{row['value']:.3f}")
        else:
            cells["T"] = Text(f"{row['value']:.3g}")
    labels = [*keys, *["slice"] * is_sliced, *["calibrator"] * (not is_narrow)]
    rows = {label: cells for model in models.values() for label, cells in model.items()}
    yield from _table(_metric_name(binning), labels, rows)


def _table(
    title: str, labels: Sequence[str], rows: dict[tuple[str, ...], dict[str, Text]]
) -> Iterator[Table | Text]:
    columns = list(dict.fromkeys(column for cells in rows.values() for column in cells))
    table = Table(
        box=box.SIMPLE_HEAD,
        title=Text(title, "bold"),
        title_justify="left",
        pad_edge=False,
        collapse_padding=True,
        show_edge=False,
    )
    for heading in labels:
        table.add_column(Text(printable(heading)), overflow="fold")
    for column in columns:
        table.add_column(column, no_wrap=True)
    # With many rows, the last ones are kept too: the temperature comes last.
    shown = (
        list(rows)
        if len(rows) <= _MOST_ROWS
        else [*list(rows)[: _MOST_ROWS - 2], None, list(rows)[-1]]
    )
    for label in shown:
        if label is None:
            table.add_row(Text(f"({len(rows) - _MOST_ROWS + 1:,} more)", "dim"))
        else:
            table.add_row(
                *(Text(printable(part)) for part in label),
                *(rows[label].get(c, "") for c in columns),
            )
    yield table
    yield Text()


def _metric_name(row: Row) -> str:
    return f"{row['metric']} ({row['bins']} {row['scheme']})" if row["bins"] else str(row["metric"])


def _calibrator_name(row: Row) -> str:
    return f"T={row['fixed_t']:g}" if row["fixed_t"] else str(row["calibrator"])


def _figure(row: Row) -> Text:
    if row["ci_low"] is None:
        return Text(f"{row['value']:.4f}")
    return Text.assemble(
        f"{row['value']:.4f}", (f" [{row['ci_low']:.4f}, {row['ci_high']:.4f}]", "dim")
    )
