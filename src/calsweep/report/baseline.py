"""Each model beside its baseline, in sentences and as a table."""

from collections.abc import Iterator

import polars as pl

from calsweep.io.results import text
from calsweep.io.results.layout import Cell, TableRow, TextTable, shortened, thinned
from calsweep.io.results.text import Row
from calsweep.report import words
from calsweep.report.diagnosis import shown_verdicts
from calsweep.report.view import View

_MOST_TOLD, _MOST_TABULATED = 3, 10  # models
_TOLD = "accuracy", "brier", "crps", "wis", "coverage_error"  # beside the headline and those gated
_NOT_SHOWN = "not clearly different"
_VERDICTS = {"better": Cell("better", "pass"), "worse": Cell("worse", "fail")}


def against_baselines(view: View) -> pl.DataFrame:
    """Select each model's overall differences, with verdicts that allow for their number."""
    rows = view.judged(view.of(table=view.comparisons.filter(compared="model")))
    is_asked = pl.col("metric").is_in(view.metrics["metric"].unique().implode())
    return shown_verdicts(view, rows.filter(is_asked).drop_nulls("verdict"))


def sentences(view: View) -> Iterator[str]:
    rows = against_baselines(view)
    told = [view.headline, *_TOLD, *view.gates["metric"].unique()]
    rows = rows.filter(pl.col("metric").is_in(told))
    models = rows.partition_by("who")
    for own in models[:_MOST_TOLD]:
        parts = []
        for verdict in "worse", "better", "inconclusive":
            alike = own.filter(verdict=verdict).unique("metric", keep="last", maintain_order=True)
            if named := [_named(row, verdict != "inconclusive") for row in alike.to_dicts()]:
                parts.append(
                    f"{verdict.replace('inconclusive', _NOT_SHOWN)} in {words.series(named)}"
                )
        who, baseline, how = own.select("who", "baseline", "how").row(0)
        yield f"Compared with {baseline}, {who}{words.after(how)} is {'; and '.join(parts)}."
    if len(models) > _MOST_TOLD:
        of_headline = rows.filter(metric=view.headline)
        better, worse = (of_headline.filter(verdict=side)["who"].n_unique() for side in _VERDICTS)
        what = words.spelled(view.headline)
        yield f"Of all {len(models):,}, in {what}: {better:,} better, {worse:,} worse."


def _named(row: Row, with_figures: bool) -> str:
    what = words.described(row["metric"], row["param"])
    if not with_figures or row["old"] is None:
        return what
    return "{} ({} against {})".format(what, *words.numbers_apart(row["new"], row["old"]))


def table(view: View) -> TextTable:
    """Tabulate old beside new, for every metric that has a better direction."""
    figures = against_baselines(view)
    models, baselines = figures.partition_by("who"), figures["baseline"].unique().to_list()
    rows: list[TableRow] = []
    for own in models:
        for row in thinned(own).to_dicts():
            what = words.described(row["metric"], row["param"]) + words.after(row["how"])
            old, new = (
                ("", "") if row["old"] is None else words.numbers_apart(row["old"], row["new"])
            )
            names = [row["who"], *([row["baseline"]] if len(baselines) > 1 else [])]
            verdict = _VERDICTS.get(row["verdict"], _NOT_SHOWN)
            change = text.figure(row, 3, "+")
            rows.append([*names, words.capitalised(what), old, new, change, verdict])
    name = baselines[0] if len(baselines) == 1 else "the baselines"
    caption = f"Compared with {name}, on the rows that both sides have."
    caption += " A verdict allows for the number of figures, and an interval does not."
    old_name = ["Baseline", "Old"] if len(baselines) > 1 else [*baselines]
    header = ["Model", *old_name[:-1], "Figure", *old_name[-1:], "New", "Change", "Verdict"]
    most = sum(len(thinned(own)) for own in models[:_MOST_TABULATED])
    return TextTable(
        caption, header, shortened(rows, most, 0), ["Model", "Baseline"], "comparisons"
    )
