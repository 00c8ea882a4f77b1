"""What a picture is: the rows that it shows, how they are drawn, and how to read it."""

from collections.abc import Callable
from typing import NamedTuple

import polars as pl
from matplotlib.axes import Axes

from calsweep.report import marks
from calsweep.report.view import View
from calsweep.report.words import AS_IT_IS, capitalised, described

SCHEMES = {"width": "equal-width", "mass": "equal-mass", "logit": "log-odds"}


class Choice(NamedTuple):
    """What to show, where a picture can show several things. None is its default."""

    metric: str | None = None
    against: str | None = None
    who: str | None = None


class Picture(NamedTuple):
    title: str
    reading: str
    rows: Callable[[View, Choice], pl.DataFrame]  # empty if the results have nothing for it
    draw: Callable[[Axes, pl.DataFrame, View], None]
    choices: Callable[[View], list[Choice]] = lambda _: [Choice()]  # those that a page shows
    along: str | None = None  # the column of a curve's x, if it is one

    def is_telling(self, rows: pl.DataFrame) -> bool:
        """Whether it would show more than one point, which a table gives as well."""
        if "bin" in rows.columns:
            return rows.filter(pl.col("n") > 0)["bin"].n_unique() > 1
        return (rows[self.along].n_unique() if self.along else len(rows)) > 1


def axis_name(rows: pl.DataFrame) -> str:
    """Name the rows' metric, with its bins and calibrator if they share those."""
    first = rows.row(0, named=True)
    param = first["param"] if rows["param"].n_unique() == 1 else None
    parts = [capitalised(described(first["metric"], param))]
    if first["bins"] and rows.n_unique(["scheme", "bins"]) == 1:
        parts.append(f"{first['bins']} {SCHEMES[first['scheme']]} bins")
    return ", ".join(parts) + under(rows)


def under(rows: pl.DataFrame) -> str:
    hows = rows["how"].unique().to_list()
    return f", after {hows[0]}" if len(hows) == 1 and hows[0] != AS_IT_IS else ""


def of_one(rows: pl.DataFrame, choice: Choice) -> pl.DataFrame:
    """Keep the rows of the chosen model, or else of the worst."""
    return rows.filter(who=choice.who or rows["who"][0]) if len(rows) else rows


def with_model(rows: pl.DataFrame, label: pl.Expr, separator: str = ", ") -> pl.Expr:
    """Put the model's name before a label, if the rows are of several models."""
    return pl.concat_str("who", label, separator=separator) if rows["who"].n_unique() > 1 else label


def worst_models(view: View, rows: pl.DataFrame, most: int) -> list[Choice]:
    present = set(rows["who"])
    return [Choice(who=who) for who in view.worst_first if who in present][:most]


def both_ends(view: View, rows: pl.DataFrame, each: int) -> list[Choice]:
    """Choose the worst few models and the best few, which under a gate are those that passed."""
    every = worst_models(view, rows, len(view.worst_first))
    return every if len(every) <= 2 * each else every[:each] + every[-each:]


def draw_lines(x: str, y: str, *, is_signed: bool = False) -> Callable[..., None]:
    """Make a function that draws a line for each `series`, over `param`."""

    def draw(ax: Axes, rows: pl.DataFrame, view: View) -> None:
        note = marks.lines(ax, rows, "param")
        if is_signed:
            marks.zero(ax, is_upright=False)
        marks.finish(ax, x, y + under(rows), note=note)

    return draw


def draw_forest(x: str, y: str, *, is_signed: bool = False) -> Callable[..., None]:
    def draw(ax: Axes, rows: pl.DataFrame, view: View) -> None:
        note = marks.forest(ax, rows)
        if is_signed:
            marks.zero(ax, is_upright=True)
        marks.finish(ax, x, y, has_legend=rows["series"].n_unique() > 1, note=note)

    return draw
