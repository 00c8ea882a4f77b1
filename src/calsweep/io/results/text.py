"""The table `metrics` as printed results show it, and the short names of its rows."""

import itertools
import math
import os
from collections.abc import Iterator, Sequence
from typing import Any

import polars as pl
from rich.text import Text

from calsweep.core.errors import counted
from calsweep.core.messages import clipped
from calsweep.io.results.layout import (
    MOST_ROWS,
    Cell,
    Entries,
    TableRow,
    TextTable,
    first_that_fits,
    pivot,
    shortened,
    thinned,
)
from calsweep.io.results.periods import IS_OF_A_PERIOD, alarms_in, of_periods
from calsweep.io.results.schema import ALARM, DISCOVERED_GAP, JUDGED, WHOLE, model_keys

_MOST_COLUMNS = 3  # calibrators side by side
_HEADLINES = ("ece", "rmsce", "mce", "brier", "quantile_error", "crps", "wis", "nll")
_LONGEST_SERIES = 40  # of one metric, over turns, rounds or thresholds
_MOST_MODELS, _MOST_PLACES = 12, 60  # beyond both, the models' slices are left out
_USUAL = ["accuracy", "confidence", "gap", "ece", "nll", "brier", "temperature"]
_OF_FORECASTS = ["crps", "wis", "coverage_error"]
_BESIDE = ["accuracy", "temperature", "robustness", *_OF_FORECASTS]
_DETAILS = ["turn_reach", "units", "true_labels"]
_DETAILS += ["quantile_coverage", "spread_coverage", "crossed_rows"]
_IS_OF_A_BIN = (pl.col("metric") == "verified_share") & pl.col("param").is_not_null()
_IS_EARLY = pl.col("param") < pl.max("param").over("metric")
# Counts, and the points of curves that only plots show.
IS_DETAIL = pl.col("metric").is_in(_DETAILS) | _IS_OF_A_BIN
IS_DETAIL |= pl.col("metric").str.starts_with("learned_") & _IS_EARLY.fill_null(False)
_COUNTS = "tool_rank", "true_labels", "labels_saved", ALARM
_LAST_PERIODS = 7
_ROUNDING, _MOST_DIGITS = 1e-7, 5
_STATES = {(JUDGED, 0): Cell("not judged", "faint"), (ALARM, 1): Cell("alarm", "fail")}
_CORRECTED = "accuracy", "confidence", "gap", "ece"  # under data.judge
_BINS = {"width": "bins", "mass": "equal-mass bins", "logit": "log-odds bins"}
# How a metric's `param` is shown, unless it is as " at 0.1".
_PARAMS = {
    **dict.fromkeys(("pass_hat_k", "pass_at_k"), " (k={:g})"),
    **dict.fromkeys(("turn_gap", "turn_reach"), " (turn {:g})"),
    **dict.fromkeys(("lac_coverage", "lac_set_size", "aps_coverage", "aps_set_size"), " (α={:g})"),
}

Row = dict[str, Any]


def summarise(metrics: pl.DataFrame, width: int, highlights: Sequence[str] = ()) -> list[Text]:
    """Draw the main metrics in the first layout that fits the width, or else in the narrowest."""
    styles = itertools.product([True, False] if _has_few_calibrators(metrics) else [False], [4, 3])
    return first_that_fits((_tables(metrics, highlights, *style) for style in styles), width)


def main_tables(metrics: pl.DataFrame) -> list[TextTable]:
    """Tabulate the main metrics, where there is no width to fit."""
    tables = _tables(metrics, (), _has_few_calibrators(metrics), 4)
    return [table for table in tables if table.rows]


def _has_few_calibrators(metrics: pl.DataFrame) -> bool:
    return metrics.n_unique(["calibrator", "fixed_t"]) <= _MOST_COLUMNS


def _tables(
    metrics: pl.DataFrame, highlights: Sequence[str], side_by_side: bool, digits: int
) -> Iterator[TextTable]:
    """Yield every metric of one model, and the headline metric of several models or slices."""
    keys, found = model_keys(metrics.columns), metrics.filter(metric=DISCOVERED_GAP)
    periods = metrics.filter(IS_OF_A_PERIOD)
    metrics = metrics.filter(pl.col("metric") != DISCOVERED_GAP, ~IS_OF_A_PERIOD)
    whole = metrics.filter(slice_by=WHOLE, slice=WHOLE)
    has_all = side_by_side and whole.n_unique(["job", *keys]) == 1
    if has_all:
        yield _every_metric(whole, digits)
    if not has_all or len(whole) < len(metrics):
        yield _headline(metrics, keys, side_by_side, digits)
    if not has_all:
        yield _further(whole, highlights, digits)
    if len(found):
        yield _discovered(found, identifying_keys(found, keys), digits)
    if len(periods):
        yield from _over_time(periods, identifying_keys(periods, keys), digits)


def _every_metric(whole: pl.DataFrame, digits: int) -> TextTable:
    caption = f"Rows: {whole['n'][0]:,}"
    if len(labels := whole.filter(metric="true_labels")):
        whole = whole.sort(~pl.col("metric").is_in(_CORRECTED), maintain_order=True)
        caption = f"Rows: {max(whole['n']):,}, of which {labels['value'][0]:,.0f} have a true label"
    entries: Entries = {}
    for row in thinned(whole.filter(~IS_DETAIL), _LONGEST_SERIES).to_dicts():
        entries.setdefault((metric_name(row),), {})[calibrator_name(row)] = figure(row, digits)
    return pivot(caption, ["metric"], entries, len(entries))


def _discovered(found: pl.DataFrame, keys: list[str], digits: int) -> TextTable:
    entries: Entries = {}
    for row in found.to_dicts():
        label = *key_texts(row, keys), slice_name(row), f"{row['n']:,}"
        entries.setdefault(label, {calibrator_name(row): figure(row, digits, "+")})
    return pivot("Gaps of discovered slices, on held-out rows", [*keys, "slice", "rows"], entries)


def _over_time(metrics: pl.DataFrame, keys: list[str], digits: int) -> Iterator[TextTable]:
    """Tabulate the last periods and the alarms, under each job's first calibrator."""
    plain = {key: f"_{at}" for at, key in enumerate(model_keys(metrics.columns))}
    own = [plain.get(key, key) for key in keys]
    how = pl.struct("calibrator", "fixed_t")
    periods = of_periods(metrics.filter(how == how.first().over("job")).rename(plain))
    whole = periods.filter(pl.col("within").is_null())
    count = max(1, _LAST_PERIODS // whole.n_unique(["job", *plain.values()]))
    is_recent = pl.col("period").rank("dense", descending=True).over("job") <= count
    entries: Entries = {}
    recent = whole.filter(is_recent).sort("job", *plain.values(), "period", maintain_order=True)
    for row in recent.to_dicts():
        cells = entries.setdefault((*key_texts(row, own), row["period"], f"{row['n']:,}"), {})
        if row["metric"] in ("gap", "observed_expected", "ece"):
            cells.setdefault(row["metric"], figure(row, digits))
        elif (state := _STATES.get((row["metric"], row["value"]))) is not None:
            cells[""] = state
    first = whole.row(0, named=True)
    after = "" if first["calibrator"] == "none" else f", after {calibrator_name(first)}"
    caption = f"The last of {counted(whole['period'].n_unique(), 'period')}{after}"
    yield pivot(caption, [*keys, "period", "rows"], entries)
    entries = {}
    for row in alarms_in(periods).to_dicts():
        label = *key_texts(row, own), clipped(row["within"] or WHOLE), row["since"]
        entries[label] = {"until": row["until"] or "now", "raised on": row["raised"] or ""}
    yield pivot(f"Alarms{after}", [*keys, "slice", "off since about"], entries)


def _further(whole: pl.DataFrame, highlights: Sequence[str], digits: int) -> TextTable:
    """Tabulate all but the usual metrics, under each one's first calibrator and binning.

    What the studies highlight comes first. Of many models, each figure has the first few.
    """
    keys = identifying_keys(whole, model_keys(whole.columns))
    headline = next((name for name in _HEADLINES if name in whole["metric"]), "")
    shown = whole.filter(~pl.col("metric").is_in([*_USUAL, *_OF_FORECASTS, headline]), ~IS_DETAIL)
    shown = pl.concat([whole.filter(metric="true_labels"), thinned(shown)])
    last = len(highlights)
    place = pl.col("metric").replace_strict(highlights, range(last), default=last)
    figures: dict[tuple[str, float | None], dict[tuple[str, ...], TableRow]] = {}
    for row in shown.sort(place, maintain_order=True).iter_rows(named=True):
        model, own = key_texts(row, keys), figures.setdefault((row["metric"], row["param"]), {})
        own.setdefault(model, [metric_name(row), *model, figure(row, digits)])
    most = max(_MOST_MODELS, MOST_ROWS // max(1, len(figures)))
    rows = [row for own in figures.values() for row in shortened([*own.values()], most, 0)]
    return TextTable("Further figures", ["metric", *keys, "value"], rows, (), "metrics")


def _headline(metrics: pl.DataFrame, keys: list[str], side_by_side: bool, digits: int) -> TextTable:
    """Tabulate each job's best-known metric, under its first binning."""
    last = len(_HEADLINES)
    place = pl.col("metric").replace_strict(_HEADLINES, range(last), default=last)
    columns = map(pl.col, ("metric", "scheme", "bins"))
    as_best = [column.eq_missing(column.get(place.arg_min()).over("job")) for column in columns]
    shown = metrics.with_columns(pl.all_horizontal(as_best).alias(""))  # no key has this name
    shown = shown.filter(pl.col("") | pl.col("metric").is_in(_BESIDE))
    shown = shown.sort(~pl.col("metric").is_in(_OF_FORECASTS), maintain_order=True)
    places = shown.n_unique(["job", *keys, "slice_by", "slice"])
    is_crowded = _MOST_MODELS < shown.n_unique(["job", *keys]) < places and places > _MOST_PLACES
    if is_crowded:
        shown = shown.filter(slice_by=WHOLE)
    keys = identifying_keys(shown, keys)
    root = os.path.dirname(os.path.commonprefix(shown["source"].unique().to_list()))
    namers = {"slice": slice_name} if (shown["slice_by"] != WHOLE).any() else {}
    if not side_by_side:
        namers["calibrator"] = calibrator_name

    titles: dict[str, None] = {}
    models: dict[tuple[str, ...], Entries] = {}
    for row in shown.iter_rows(named=True):
        row["source"] = row["source"].removeprefix(f"{root}/") if root else row["source"]
        model = key_texts(row, keys)
        label = *model, *(name_of(row) for name_of in namers.values())
        cells = models.setdefault(model, {}).setdefault(label, {})
        if row[""]:
            titles[metric_name(row)] = None
            cells[calibrator_name(row) if side_by_side else "value"] = figure(row, digits)
        elif row["value"] is None:
            continue
        elif row["metric"] == "temperature":
            cells["T"] = f"{row['value']:.3g}"
        else:
            name = "acc" if row["metric"] == "accuracy" else metric_name(row)
            is_in_units = row["metric"] in ("crps", "wis")
            cells.setdefault(name, format(row["value"], ",.5g" if is_in_units else ".3f"))
    entries = {label: cells for own in models.values() for label, cells in own.items()}
    if namers.get("slice") and len(entries) > MOST_ROWS:  # no overall figure makes way for a slice
        entries = dict(sorted(entries.items(), key=lambda entry: entry[0][len(keys)] != WHOLE))
    caption = " or ".join(list(titles)[:3]) + (" ..." if len(titles) > 3 else "")
    caption += ", overall. The table `metrics` has the slices" if is_crowded else ""
    return pivot(caption, [*keys, *namers], entries)


def identifying_keys(frame: pl.DataFrame, keys: list[str]) -> list[str]:
    """Return the keys that identify a model: these, with `source` first if they are not enough."""
    alone = frame.n_unique(keys) if keys else 1
    return ["source", *keys] if frame.n_unique(["source", *keys]) > alone else keys


def key_text(value: object) -> str:
    return "null" if value is None else str(value)


def key_texts(row: Row, keys: list[str]) -> tuple[str, ...]:
    return tuple(clipped(key_text(row[key])) for key in keys)


def slice_name(row: Row) -> str:
    if row["metric"] == DISCOVERED_GAP:
        return clipped(row["slice"])
    if row["slice_by"] == WHOLE:
        return WHOLE
    return f"{row['slice_by']}={clipped(key_text(row['slice']))}"


def metric_name(row: Row) -> str:
    """Name a metric as a rule of the gate does, with its `param` and bins."""
    name = str(row["metric"])
    if row["param"] is not None:
        name += _PARAMS.get(row["metric"], " at {:g}").format(row["param"])
    if row["bins"]:
        name += f" ({row['bins']} {_BINS[row['scheme']]})"
    return name


def calibrator_name(row: Row) -> str:
    return f"T={row['fixed_t']:g}" if row["fixed_t"] else str(row["calibrator"])


def decimals(size: float, digits: int) -> int:
    """Count the decimals, from 1 to 7, that show this many digits of a size, as of a rare event."""
    is_shown = _ROUNDING < size < math.inf
    return min(max(1, digits - 1 - math.floor(math.log10(size))), 7) if is_shown else 1


def figure(row: Row, digits: int = 4, sign: str = "") -> Cell:
    """Write a row's value with its interval, as in "0.0420 [0.0391, 0.0466]"."""
    if row["value"] is None:
        return Cell("undefined", "faint")
    size = max(abs(row.get(name) or 0) for name in ("value", "ci_low", "ci_high"))
    width = 0 if row["ci_low"] is None else row["ci_high"] - row["ci_low"]
    digits = min(digits, decimals(size, _MOST_DIGITS)) if 1 < size < math.inf else digits
    digits = max(digits, decimals(size, 2), decimals(width, 1))
    form = ",.0f" if row.get("metric") in _COUNTS else f"{sign}.{digits}f"
    value, low, high = (format(row[name] or 0, form) for name in ("value", "ci_low", "ci_high"))
    has_interval = row["ci_low"] is not None and row.get("metric") != ALARM
    return Cell(value, interval=f" [{low}, {high}]" if has_interval else "")
