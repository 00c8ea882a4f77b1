"""A report's tables of figures: by model, calibrator, metric and slice, and the surest errors."""

import polars as pl

from calsweep.io.results import text
from calsweep.io.results.layout import (
    MOST_ROWS,
    TableRow,
    TextTable,
    shortened,
    thinned,
    without_empty_columns,
)
from calsweep.report import words
from calsweep.report.remedies import PROPER_SCORES, by_proper_score, where_fitted
from calsweep.report.standings import OF_ABSTENTIONS, cut
from calsweep.report.view import HAS_HIGHEST_PARAM, View, unfixed
from calsweep.studies import HIGHER_IS_BETTER

_MOST_CALIBRATORS, _MOST_COLUMNS = 3, 6
_BESIDE = "crps", "wis", "coverage_error"
# The opening and the other tables give these.
_TOLD_ELSEWHERE = "accuracy", "confidence", "gap", "temperature"


def models_table(view: View) -> TextTable:
    """Tabulate each model's main figures. Of many calibrators, it has the first and the best."""
    figures = unfixed(view.of(view.headline)).filter(HAS_HIGHEST_PARAM)
    figures = view.in_sweep_order(figures) if view.sweep_key else figures
    every = list(
        dict.fromkeys([*figures["how"][:1], *by_proper_score(view, figures), *figures["how"]])
    )
    name = words.described(view.headline, figures["param"][0] if len(figures) else None)
    beside = f"{view.weighted}accuracy", f"{view.weighted}confidence", *_BESIDE
    columns = {
        words.spelled(metric): view.judged(view.of(metric))
        for metric in beside
        if metric != view.headline
    } | {name + words.after(how): figures.filter(how=how) for how in every[:_MOST_CALIBRATORS]}
    cells = {
        words.capitalised(title): {row["who"]: words.figure(row) for row in own.to_dicts()}
        for title, own in columns.items()
        if len(own)
    }
    models = figures["who"].unique(maintain_order=True)
    rows: list[TableRow] = [[who, *(own.get(who, "") for own in cells.values())] for who in models]
    notes = [f"In order of {name}, from the worst."] if len(rows) > 1 and not view.sweep_key else []
    if len(view.logged_abstentions()):
        notes.append(OF_ABSTENTIONS)
    shown = cut(rows)
    return TextTable(" ".join(notes), ["Model", *cells], shown, ["Model"], "metrics")


def calibrators_table(view: View, who: str) -> TextTable:
    """Tabulate what every calibrator that was tried does to one model, and where it was fitted."""
    names = list(dict.fromkeys([view.headline, *PROPER_SCORES]))
    own = view.of(*names).filter(pl.col("param").is_null(), who=who)
    fits = {fit["calibrator"]: fit for fit in view.fits().filter(who=who).to_dicts()}
    fitted = by_proper_score(view, own)
    temperatures = view.of("temperature").filter(who=who).drop_nulls("value")["value"]
    rows: list[TableRow] = []
    for how in [*own.filter(calibrator="none")["how"][:1], *fitted] if fitted else []:
        cells = {row["metric"]: words.figure(row) for row in own.filter(how=how).to_dicts()}
        place = where_fitted(fits[how]) if how in fits else ""
        place += ", and ran to a limit" if how in fits and fits[how]["at_bound"] else ""
        name = words.capitalised(words.method(how))
        name += f", T = {temperatures[0]:.3g}" if how == "temperature" and len(temperatures) else ""
        rows.append([name, *(cells.get(metric, "") for metric in names), place])
    caption = f"The calibrators of {who}" if len(view.worst_first) > 1 else "The calibrators"
    if len(fitted) > 1 and (score := next((n for n in PROPER_SCORES if n in own["metric"]), None)):
        caption += f", by {words.spelled(score)}, and with any infinite NLL last"
    header = ["Calibrator", *map(words.title, names), "Fitted on"]
    return without_empty_columns(TextTable(f"{caption}.", header, rows, ["Fitted on"]))


def metrics_table(view: View, told: list[str]) -> TextTable:
    """Tabulate every overall figure but those that are `told`, for as many models as fit."""
    is_told = pl.col("metric").is_in([*told, *_TOLD_ELSEWHERE])
    figures = view.judged(view.of()).filter(~is_told, ~text.IS_DETAIL)
    distinct = figures.unique(["metric", "param"], keep="first", maintain_order=True)
    first_place = pl.int_range(pl.len()).alias("place")
    distinct = distinct.with_columns(first_place).sort(pl.min("place").over("metric"), "param")
    names = {
        (metric, param): words.capitalised(words.described(metric, param) + words.after(how))
        for metric, param, how in thinned(distinct).select("metric", "param", "how").rows()
    }
    models = every = figures["who"].unique(maintain_order=True).to_list()
    is_by_model = len(names) <= _MOST_COLUMNS < len(every)
    if is_by_model and view.sweep_key:
        models = view.in_sweep_order(figures)["who"].unique(maintain_order=True).to_list()
    elif not is_by_model:
        # The panel and the router come last in any order, and have figures that no other has.
        alone = figures.filter(pl.n_unique("who").over("metric") == 1)["who"]
        models = list(dict.fromkeys([*every[:_MOST_COLUMNS], *alone]))
    cells = {
        ((row["metric"], row["param"]), row["who"]): words.figure(row)
        for row in figures.filter(pl.col("who").is_in(models)).to_dicts()
    }
    caption = "The other figures."
    if len(models) < len(every) or len(names) < len(distinct):
        caption += " The table `metrics` has those of every model, turn and round."
    if is_by_model:
        rows: list[TableRow] = [
            [who, *(cells.get((key, who), "") for key in names)] for who in models
        ]
        return TextTable(caption, ["Model", *names.values()], cut(rows), ["Model"], "metrics")
    rows = [[name, *(cells.get((key, who), "") for who in models)] for key, name in names.items()]
    header = ["Figure", *(models if len(view.worst_first) > 1 else ["Value"])]
    return TextTable(caption, header, rows, ["Figure"])


def slices_table(view: View, who: str) -> TextTable:
    """Tabulate one model's slices by the headline metric, beside those that explain it."""
    names = [view.headline, f"{view.weighted}accuracy", f"{view.weighted}confidence"]
    own = view.judged(view.of(*names, sliced=True).filter(who=who))
    leading = own.filter(metric=view.headline).filter(HAS_HIGHEST_PARAM)
    badness = pl.col("value") if view.headline in HIGHER_IS_BETTER else -pl.col("value").abs()
    cells = {(text.slice_name(row), row["metric"]): words.figure(row) for row in own.to_dicts()}
    beside = [name for name in names[1:] if name != view.headline]
    rows: list[TableRow] = []
    for row in leading.sort(badness, nulls_last=True, maintain_order=True).to_dicts():
        name = text.slice_name(row)
        others = (cells.get((name, metric), "") for metric in beside)
        rows.append([name, f"{row['n']:,}", words.figure(row), *others])
    whose = f" of {who}" if len(view.worst_first) > 1 else ""
    after = words.after(leading["how"][0]) if rows else ""
    header = ["Slice", "Rows", *map(words.title, [view.headline, *beside])]
    caption, shown = f"The slices{whose}{after}, from the worst.", shortened(rows, MOST_ROWS, 0)
    return without_empty_columns(TextTable(caption, header, shown, ["Slice"], "metrics"))


def errors_table(view: View, who: str, most: int | None = None) -> TextTable:
    """Tabulate the rows in which one model was surest, and wrong."""
    errors = view.confident_errors().filter(who=who)[:most]
    is_of_class_1 = any(view.targets[job] == "positive" for job in errors["job"])
    rows: list[TableRow] = [
        [file, str(row), unit or "", _confidence(confidence, is_of_class_1)]
        for file, row, unit, confidence in errors[
            "error_file", "error_row", "unit", "confidence"
        ].rows()
    ]
    whose = f" of {who}" if len(view.worst_first) > 1 else ""
    caption = f"The most confident errors{whose}, before calibration."
    is_multilabel = any(view.configs[job]["data"].get("multilabel") for job in errors["job"])
    header = ["File", "Row, from 0", "Id and class" if is_multilabel else "Id"]
    header.append("Probability" if is_of_class_1 else "Confidence")
    return without_empty_columns(TextTable(caption, header, rows, ["File", header[2]]))


def _confidence(confidence: float, is_of_class_1: bool) -> str:
    doubt = min(confidence, 1 - confidence)
    figure = f"{confidence:.{max(3, text.decimals(doubt, 2))}f}"
    return (
        f"{figure}, for a {'positive' if confidence < 0.5 else 'negative'}"
        if is_of_class_1
        else figure
    )
