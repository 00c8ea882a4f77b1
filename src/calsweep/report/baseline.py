"""Each model beside its baseline, in sentences and as a table."""

from collections.abc import Iterator

import polars as pl

from calsweep.io.results import text
from calsweep.io.results.layout import (
    Cell,
    TableRow,
    TextTable,
    shortened,
    thinned,
    without_empty_columns,
)
from calsweep.io.results.sides import NEW, OLD
from calsweep.io.results.text import Row
from calsweep.report import words
from calsweep.report.diagnosis import least_size
from calsweep.report.view import View
from calsweep.studies import HIGHER_IS_BETTER

_MOST_TOLD, _MOST_TABULATED = 3, 10  # models
_TOLD = "accuracy", "brier", "crps", "wis", "coverage_error"  # beside the headline and those gated
_IN_WORDS = {
    "worse": "worse",
    "worse, if shared": "worse on the shared rows",
    "better": "better",
    "better, if shared": "better on the shared rows",
    "inconclusive": "not clearly different",
    "unjudged": "not judged, for lack of intervals,",
}
_TONES = {"better": "pass", "worse": "fail"}


def against_baselines(view: View) -> pl.DataFrame:
    """Select each model's overall differences, with one of _IN_WORDS as the verdict.

    Verdicts allow for their number. A stored one also takes rows that one side lacks at their
    worst, so it may be inconclusive where the rows that both have are clear.
    """
    rows = view.judged(view.of(table=view.comparisons.filter(compared="model")))
    is_asked = pl.col("metric").is_in(view.metrics["metric"].unique().implode())
    is_judged = pl.col("verdict").is_not_null() | pl.col("ci_low").is_null()
    rows = rows.filter(is_asked, is_judged).drop_nulls("value")

    def verdict(row: Row) -> str:
        if row["verdict"] is None:
            return "unjudged"
        if not least_size(view, row, len(rows)) > 0:
            return "inconclusive"
        is_better = (row["value"] > 0) == (row["metric"] in HIGHER_IS_BETTER)
        on_shared = f"{'better' if is_better else 'worse'}, if shared"
        return on_shared if row["verdict"] == "inconclusive" else str(row["verdict"])

    verdicts = pl.Series(list(map(verdict, rows.to_dicts())), dtype=pl.String)
    return rows.with_columns(verdict=verdicts)


def sentences(view: View) -> Iterator[str]:
    rows = against_baselines(view)
    told = [view.headline, *_TOLD, *view.gates["metric"].unique()]
    rows = rows.filter(pl.col("metric").is_in(told))
    models = rows.partition_by("who")
    for own in models[:_MOST_TOLD]:
        parts = []
        for verdict, said in _IN_WORDS.items():
            alike = own.filter(verdict=verdict).unique("metric", keep="last", maintain_order=True)
            if named := [_named(row, verdict != "inconclusive") for row in alike.to_dicts()]:
                parts.append(f"{said} in {words.series(named)}")
        who, baseline, how = own.select("who", "baseline", "how").row(0)
        yield f"Compared with {baseline}, {who}{words.after(how)} is {'; and '.join(parts)}."
    if len(models) > _MOST_TOLD:
        of_headline = rows.filter(metric=view.headline)
        better, worse = (of_headline.filter(verdict=side)["who"].n_unique() for side in _TONES)
        what = words.spelled(view.headline)
        yield f"Of all {len(models):,}, in {what}: {better:,} shown to be better, {worse:,} worse."


def _named(row: Row, with_figures: bool) -> str:
    what = words.described(row["metric"], row["param"])
    if not with_figures or row[OLD] is None:
        return what
    return "{} ({} against {})".format(what, *words.numbers_apart(row[NEW], row[OLD]))


def table(view: View) -> TextTable:
    """Tabulate old beside new, for every metric that has a better direction."""
    figures = against_baselines(view)
    models, baselines = figures.partition_by("who"), figures["baseline"].unique().to_list()
    rows: list[TableRow] = []
    for own in models:
        for row in thinned(own).to_dicts():
            what = words.described(row["metric"], row["param"]) + words.after(row["how"])
            old, new = ("", "") if row[OLD] is None else words.numbers_apart(row[OLD], row[NEW])
            names = [row["who"], *([row["baseline"]] if len(baselines) > 1 else [])]
            said = "" if row["verdict"] == "unjudged" else _IN_WORDS[row["verdict"]]
            verdict = Cell(said, _TONES.get(row["verdict"], ""))
            change = text.figure(row, 3, "+")
            rows.append([*names, words.capitalised(what), old, new, change, verdict])
    name = baselines[0] if len(baselines) == 1 else "the baselines"
    caption = f"Compared with {name}, on the rows that both sides have."
    if figures["ci_low"].count():
        caption += " A verdict allows for the number of figures, and an interval does not."
    if figures[OLD].has_nulls():
        caption += " Where a model has other rows too, only the change is known."
    old_name = ["Baseline", "Old"] if len(baselines) > 1 else [*baselines]
    header = ["Model", *old_name[:-1], "Figure", *old_name[-1:], "New", "Change", "Verdict"]
    most = sum(len(thinned(own)) for own in models[:_MOST_TABULATED])
    shown, wrapping = shortened(rows, most, 0), ["Model", "Baseline"]
    return without_empty_columns(TextTable(caption, header, shown, wrapping, "comparisons"))
