"""The table `metrics` as a few lines of text."""

import os
import statistics
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import polars as pl
from rich.text import Text

from calsweep.core.messages import printable
from calsweep.io.results.schema import DISCOVERED_GAP, WHOLE, model_keys

_MOST_ROWS = 24
_LONG = 40  # characters
_MOST_COLUMNS = 3  # calibrators side by side
_HEADLINES = ("ece", "rmsce", "mce", "brier", "nll")
_MOST_FIGURES = 32  # of a single model
_BESIDE = ["accuracy", "temperature", "robustness"]
# How a metric's `param` is shown, by the first word of its name.
_PARAMS = {"pass": " (k={:g})", "turn": " (turn {:g})", "lac": " (α={:g})", "aps": " (α={:g})"}
_IS_DISCOVERED = pl.col("metric") == DISCOVERED_GAP

Row = dict[str, Any]
Cells = dict[tuple[str, ...], dict[str, Text]]  # by a row's labels, then by column


class Style(NamedTuple):
    side_by_side: bool
    digits: int


def summarise(metrics: pl.DataFrame, width: int, highlights: Sequence[str] = ()) -> list[Text]:
    """The first layout that fits the width, or else the narrowest. Nothing is cut or wrapped."""
    styles = [Style(False, 4), Style(False, 3)]
    if metrics.n_unique(["calibrator", "fixed_t"]) <= _MOST_COLUMNS:
        styles = [Style(True, 4), Style(True, 3), *styles]
    for style in styles:
        lines = list(_tables(metrics, style, highlights))
        if all(line.cell_len <= width for line in lines):
            break
    return lines


def _tables(metrics: pl.DataFrame, style: Style, highlights: Sequence[str]) -> Iterator[Text]:
    """One model gets every metric. Several models or slices get the headline metric each."""
    keys = model_keys(metrics.columns)
    found, metrics = (metrics.filter(side) for side in (_IS_DISCOVERED, ~_IS_DISCOVERED))
    whole = metrics.filter(slice_by=WHOLE, slice=WHOLE)
    has_all = style.side_by_side and whole.n_unique(["job", *keys]) == 1
    if has_all:
        cells: Cells = {}
        is_share = (pl.col("metric") == "verified_share") & pl.col("param").is_not_null()
        is_detail = is_share | pl.col("metric").is_in(["turn_reach", "units"])
        for row in whole.filter(~is_detail).iter_rows(named=True):
            cells.setdefault((metric_name(row),), {})[calibrator_name(row)] = figure(row, style)
        yield from table(f"Rows: {whole['n'][0]:,}", ["metric"], cells, _MOST_FIGURES)
    if not has_all or len(whole) < len(metrics):
        yield from _headline(metrics, keys, style)
    if highlights and not has_all:
        yield from _highlights(whole, keys, style, highlights)
    if len(found):
        yield from _discovered(found, identifying_keys(found, keys), style)


def identifying_keys(frame: pl.DataFrame, keys: list[str]) -> list[str]:
    """The keys that identify a model: these, with `source` first if they are not enough."""
    alone = frame.n_unique(keys) if keys else 1
    return ["source", *keys] if frame.n_unique(["source", *keys]) > alone else keys


def _discovered(found: pl.DataFrame, keys: list[str], style: Style) -> Iterator[Text]:
    cells: Cells = {}
    for row in found.iter_rows(named=True):
        label = *(key_text(row[key]) for key in keys), row["slice"], f"{row['n']:,}"
        cells.setdefault(label, {calibrator_name(row): figure(row, style, "+")})
    return table("Gaps of discovered slices, on held-out rows", [*keys, "slice", "rows"], cells)


def _highlights(
    whole: pl.DataFrame, keys: list[str], style: Style, names: Sequence[str]
) -> Iterator[Text]:
    """What the studies found, under each figure's first calibrator."""
    keys = identifying_keys(whole, keys)
    place = pl.col("metric").replace_strict(names, range(len(names)), default=None)
    shown = whole.filter(place.is_not_null()).sort(place, "param", maintain_order=True)
    cells: Cells = {}
    for row in shown.iter_rows(named=True):
        label = metric_name(row), *(key_text(row[key]) for key in keys)
        cells.setdefault(label, {"value": figure(row, style)})
    if cells:
        yield from table("Studies", ["metric", *keys], cells)


def _headline(metrics: pl.DataFrame, keys: list[str], style: Style) -> Iterator[Text]:
    # Each job shows its best-known metric, under its first binning.
    rank = pl.col("metric").replace_strict(
        _HEADLINES, range(len(_HEADLINES)), default=len(_HEADLINES)
    )
    is_headline = pl.all_horizontal(
        pl.col(name).eq_missing(pl.col(name).get(rank.arg_min()).over("job"))
        for name in ("metric", "scheme", "bins")
    )
    shown = metrics.with_columns(is_headline.alias("")).filter(
        pl.col("") | pl.col("metric").is_in(_BESIDE)
    )
    if metrics.n_unique(["job", *keys]) > _MOST_ROWS // 2:
        shown = shown.filter(slice_by=WHOLE)
    keys = identifying_keys(shown, keys)
    is_sliced = (shown["slice_by"] != WHOLE).any()
    root = os.path.dirname(os.path.commonprefix(shown["source"].unique().to_list()))

    titles: dict[str, None] = {}
    models: dict[tuple[str, ...], Cells] = {}
    for row in shown.iter_rows(named=True):
        row["source"] = row["source"].removeprefix(f"{root}/") if root else row["source"]
        model = tuple(key_text(row[key]) for key in keys)
        rest = [slice_name(row)] * is_sliced
        rest += [] if style.side_by_side else [calibrator_name(row)]
        cells = models.setdefault(model, {}).setdefault((*model, *rest), {})
        if row[""]:
            titles[metric_name(row)] = None
            cells[calibrator_name(row) if style.side_by_side else "value"] = figure(row, style)
        elif row["metric"] == "temperature":
            cells["T"] = Text(f"{row['value']:.3g}")
        elif row["value"] is not None:
            name = "acc" if row["metric"] == "accuracy" else metric_name(row)
            cells.setdefault(name, Text(f"{row['value']:.3f}"))
    labels = [*keys, *["slice"] * is_sliced, *["calibrator"] * (not style.side_by_side)]
    rows = {label: cells for model in models.values() for label, cells in model.items()}
    yield from table(" or ".join(list(titles)[:3]) + " ..." * (len(titles) > 3), labels, rows)


def table(
    title: str, labels: Sequence[str], rows: Cells, most_rows: int = _MOST_ROWS
) -> Iterator[Text]:
    columns = list(dict.fromkeys(column for cells in rows.values() for column in cells))
    left_out, shown = len(rows) - most_rows, list(rows)
    if left_out > 0:  # the last row stays, as the temperature comes last
        del shown[most_rows - 1 : -1]
    grid = [[Text(printable(name), "bold") for name in (*labels, *columns)]]
    for label in shown:
        figures = (rows[label].get(column, Text()) for column in columns)
        grid.append([*(Text(printable(part)) for part in label), *figures])
    widths = [_width([cell.cell_len for cell in column]) for column in zip(*grid, strict=True)]

    yield Text(title, "bold")
    for cells in grid:
        if cells is grid[-1] and left_out > 0:
            yield Text(f"({left_out:,} more)", "dim")
        for cell, width in zip(cells, widths, strict=True):
            cell.pad_right(max(0, width - cell.cell_len))
        line = Text("  ").join(cells)
        line.rstrip()
        yield line
    yield Text()


def _width(lengths: list[int]) -> int:
    """A column's width, ignoring outliers, which then shift only their own row."""
    most = max(_LONG, 1.5 * statistics.median_low(lengths[1:] or lengths))
    return max((length for length in lengths if length <= most), default=0)


def key_text(value: object) -> str:
    return "null" if value is None else str(value)


def slice_name(row: Row) -> str:
    if row["metric"] == DISCOVERED_GAP:
        return str(row["slice"])
    return WHOLE if row["slice_by"] == WHOLE else f"{row['slice_by']}={key_text(row['slice'])}"


def metric_name(row: Row) -> str:
    """As a rule of the gate names it, with its `param` and bins."""
    name = str(row["metric"])
    if row["param"] is not None:
        name += _PARAMS.get(name.partition("_")[0], " at {:g}").format(row["param"])
    if row["bins"]:
        name += f" ({row['bins']} {'equal-mass ' * (row['scheme'] == 'mass')}bins)"
    return name


def calibrator_name(row: Row) -> str:
    return f"T={row['fixed_t']:g}" if row["fixed_t"] else str(row["calibrator"])


def figure(row: Row, style: Style, sign: str = "") -> Text:
    if row["value"] is None:
        return Text("undefined", "dim")
    value, low, high = (
        f"{row[name] or 0:{sign}.{style.digits}f}" for name in ("value", "ci_low", "ci_high")
    )
    return (
        Text(value) if row["ci_low"] is None else Text.assemble(value, (f" [{low}, {high}]", "dim"))
    )
