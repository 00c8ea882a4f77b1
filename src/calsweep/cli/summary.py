"""The short tables that end a run."""

import polars as pl
from rich.text import Text

from calsweep.core.messages import printable
from calsweep.io.results import text
from calsweep.io.results.schema import model_keys
from calsweep.io.results.text import (
    Cells,
    Style,
    calibrator_name,
    figure,
    identifying_keys,
    key_text,
    metric_name,
    slice_name,
    table,
)
from calsweep.studies import STUDIES

_HIGHLIGHTS = [name for study in STUDIES.values() for name in study.highlights]
_STYLE = Style(side_by_side=False, digits=4)
_PREFERRED = ("ece", "brier", "nll")  # of differences; Brier tells close models apart best


def summarise(metrics: pl.DataFrame, width: int) -> list[Text]:
    return text.summarise(metrics, width, _HIGHLIGHTS)


def summarise_differences(comparisons: pl.DataFrame, width: int) -> list[Text]:
    """Each model against the baseline, or else a single model's calibrators against none."""
    keys = model_keys(comparisons.columns)
    judged = comparisons.filter(pl.col("verdict").is_not_null(), pl.col("compared") != "slice")
    shown, title = judged.filter(compared="model"), "Difference from the baseline"
    if shown.is_empty():
        shown = judged.filter(pl.col("calibrator") != "fixed")
        title = "Difference from uncalibrated"
        if shown.is_empty() or shown.n_unique(["job", *keys]) > 1:
            return []
        keys = []
    else:
        keys = identifying_keys(shown, keys) or ["source"]
        if shown["baseline"].n_unique() == 1 and len(shown["baseline"][0]) < width // 2:
            title += f", {printable(shown['baseline'][0])}"
    present = shown["metric"].unique(maintain_order=True).to_list()
    metrics = [name for name in _PREFERRED if name in present] or present
    for count in 2, 1:
        cells: Cells = {}
        chosen = shown.filter(pl.col("metric").is_in(metrics[:count]))
        firsts = chosen.unique(
            ["job", *keys, "calibrator", "fixed_t", "metric"], keep="first", maintain_order=True
        )
        for row in firsts.iter_rows(named=True):
            label = (*(key_text(row[key]) for key in keys), calibrator_name(row))
            cell = Text.assemble(figure(row, _STYLE, "+"), f" {row['verdict']}")
            cells.setdefault(label, {})[metric_name(row)] = cell
        lines = list(table(title, [*keys, "calibrator"], cells))
        if all(line.cell_len <= width for line in lines):
            break
    return lines


def summarise_slices(comparisons: pl.DataFrame) -> list[Text]:
    """Each slice minus the one of compare.reference, under the first calibrator."""
    keys = model_keys(comparisons.columns) or identifying_keys(comparisons, [])
    shown = comparisons.filter(compared="slice")
    shown = shown.filter(pl.col("calibrator") == pl.first("calibrator"))
    present = shown["metric"].unique(maintain_order=True).to_list()
    metrics = ([name for name in ("gap", *_PREFERRED) if name in present] or present)[:2]
    cells: Cells = {}
    for row in shown.filter(pl.col("metric").is_in(metrics)).iter_rows(named=True):
        label = *(key_text(row[key]) for key in keys), slice_name(row), key_text(row["baseline"])
        cells.setdefault(label, {}).setdefault(metric_name(row), figure(row, _STYLE, "+"))
    title = "Difference from the reference"
    return list(table(title, [*keys, "slice", "reference"], cells)) if cells else []


def summarise_drift(comparisons: pl.DataFrame) -> list[Text]:
    """Each model's gap by turn minus the baseline's. Neither sign is better, so no verdict."""
    keys = model_keys(comparisons.columns) or ["source"]
    shown = comparisons.filter(
        pl.col("metric").is_in(["turn_gap", "drift_slope"]), compared="model"
    )
    cells: Cells = {}
    for row in shown.iter_rows(named=True):
        label = *(key_text(row[key]) for key in keys), metric_name(row)
        cells.setdefault(label, {"value": figure(row, _STYLE, "+")})
    return list(table("Drift, minus the baseline's", [*keys, "metric"], cells)) if cells else []
