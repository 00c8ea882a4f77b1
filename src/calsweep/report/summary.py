"""The short tables that end a run in the terminal."""

import polars as pl
from rich.text import Text

from calsweep.io.results.layout import Entries, TextTable, first_that_fits, pivot, stacked, styled
from calsweep.io.results.schema import model_keys
from calsweep.io.results.text import (
    calibrator_name,
    figure,
    identifying_keys,
    key_texts,
    metric_name,
    slice_name,
    summarise,
)
from calsweep.stats.judged.metrics import OF_THE_JUDGE
from calsweep.studies import STUDIES

_HIGHLIGHTS = [*OF_THE_JUDGE, *(name for study in STUDIES.values() for name in study.highlights)]
# Of differences. A proper score tells close models apart best.
_PREFERRED = "ece", "brier", "crps", "wis", "coverage_error", "nll"


def summary_lines(
    metrics: pl.DataFrame, comparisons: pl.DataFrame, levels: set[float], width: int
) -> list[Text]:
    """Draw the metrics and their differences. `levels` are those of the jobs' intervals."""
    lines = summarise(metrics, width, _HIGHLIGHTS) + _differences(comparisons, width)
    lines += stacked(_drift(comparisons), reference_table(comparisons))
    if metrics["ci_low"].is_not_null().any():
        level = f"{min(levels) * 100:g}% " if len(levels) == 1 else ""
        lines.append(styled(f"In brackets: {level}intervals.", "faint"))
    return lines


def _differences(comparisons: pl.DataFrame, width: int) -> list[Text]:
    """Draw each model against the baseline, or else a single model's calibrators against theirs."""
    keys = model_keys(comparisons.columns)
    is_bare = pl.col("ci_low").is_null() & (pl.col("compared") == "model")
    judged = comparisons.filter(
        pl.col("verdict").is_not_null() | is_bare, pl.col("compared") != "slice"
    )
    shown, caption = judged.filter(compared="model"), "Difference from the baseline"
    if shown.is_empty():
        shown = judged.filter(pl.col("calibrator") != "fixed")
        if shown.is_empty() or shown.n_unique(["job", *keys]) > 1:
            return []
        other = shown["baseline"][0]
        caption, keys = f"Difference from {'uncalibrated' if other == 'none' else other}", []
    else:
        keys = identifying_keys(shown, keys) or ["source"]
        if shown["baseline"].n_unique() == 1 and len(shown["baseline"][0]) < width // 2:
            caption += f", {shown['baseline'][0]}"
    alike = ["job", *keys, "calibrator", "fixed_t", "metric"]
    firsts = shown.unique(alike, keep="first", maintain_order=True)

    def table(most: int) -> TextTable:
        entries: Entries = {}
        for row in _of_preferred(firsts, _PREFERRED, most).iter_rows(named=True):
            label = *key_texts(row, keys), calibrator_name(row)
            cell = figure(row, sign="+")._replace(remark=f" {row['verdict'] or ''}".rstrip())
            entries.setdefault(label, {})[metric_name(row)] = cell
        return pivot(caption, [*keys, "calibrator"], entries, stored="comparisons")

    return first_that_fits([[table(2)], [table(1)]], width)


def _of_preferred(rows: pl.DataFrame, preferred: tuple[str, ...], most: int) -> pl.DataFrame:
    """Keep the rows of the first few preferred metrics, or else of the first few there are."""
    present = rows["metric"].unique(maintain_order=True).to_list()
    metrics = [name for name in preferred if name in present] or present
    return rows.filter(pl.col("metric").is_in(metrics[:most]))


def reference_table(comparisons: pl.DataFrame) -> TextTable:
    """Tabulate each slice minus the one of compare.reference, under the first calibrator."""
    keys = model_keys(comparisons.columns) or identifying_keys(comparisons, [])
    shown = comparisons.filter(compared="slice")
    shown = shown.filter(pl.col("calibrator") == pl.first("calibrator"))
    entries: Entries = {}
    for row in _of_preferred(shown, ("gap", *_PREFERRED), 2).iter_rows(named=True):
        label = *key_texts(row, keys), slice_name(row), *key_texts(row, ["baseline"])
        entries.setdefault(label, {}).setdefault(metric_name(row), figure(row, sign="+"))
    labels = [*keys, "slice", "reference"]
    return pivot("Difference from the reference", labels, entries, stored="comparisons")


def _drift(comparisons: pl.DataFrame) -> TextTable:
    """Tabulate each model's gap by turn minus the baseline's. Neither sign is the better one."""
    keys = model_keys(comparisons.columns) or ["source"]
    is_of_drift = pl.col("metric").is_in(["turn_gap", "drift_slope"])
    entries: Entries = {}
    for row in comparisons.filter(is_of_drift, compared="model").iter_rows(named=True):
        label = *key_texts(row, keys), metric_name(row)
        entries.setdefault(label, {"value": figure(row, sign="+")})
    return pivot("Drift, minus the baseline's", [*keys, "metric"], entries, stored="comparisons")
