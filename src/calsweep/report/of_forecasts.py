"""The pictures of forecasts of a number."""

from typing import Any

import numpy as np
import polars as pl
from matplotlib.axes import Axes
from matplotlib.ticker import FuncFormatter

from calsweep.data.kinds.forecasts import main_interval
from calsweep.report import marks
from calsweep.report.picture import Choice, Picture, both_ends, of_one
from calsweep.report.view import View
from calsweep.report.words import about

_MOST_MODELS = 3
_IDEAL: dict[str, Any] = {"color": marks.GREY, "linewidth": 1, "linestyle": "--", "zorder": 1.5}


def _rows_of(metric: str, view: View, choice: Choice) -> pl.DataFrame:
    rows = of_one(view.of(metric), choice)
    if rows.n_unique(["slice_by", "slice"]) > 1:
        return rows.clear()
    return rows.with_columns(series="how")


def _draw_curve(ax: Axes, rows: pl.DataFrame, _: View) -> None:
    ax.plot([0, 1], [0, 1], **_IDEAL)
    marks.lines(ax, rows, "param")
    ax.set(xlim=(0, 1), ylim=(0, 1))
    marks.finish(ax, "Level of the quantile", "Share of outcomes below it")


def _draw_pit(ax: Axes, rows: pl.DataFrame, _: View) -> None:
    ax.axhline(1, **_IDEAL)
    for place, (how, points) in enumerate(marks.each_series(rows)):
        edges, shares = (np.r_[0, one, 1] for one in marks.numbers(points, "param", "value"))
        density, colour = np.diff(shares) / np.diff(edges), marks.style_of(place, how)["color"]
        ax.stairs(density, edges, color=colour, alpha=0.15, fill=True)
        ax.stairs(density, edges, color=colour, linewidth=1.5, label=how)
    ax.set(xlim=(0, 1), ylim=(0, None))
    marks.finish(ax, "PIT: the forecast's probability below the outcome", "Density")


def _by_spread(view: View, choice: Choice) -> pl.DataFrame:
    rows = _rows_of("spread_coverage", view, choice)
    return rows.filter(pl.len().over("how") > 1, pl.col("param") > 0)


def _draw_by_spread(ax: Axes, rows: pl.DataFrame, view: View) -> None:
    level = main_interval(view.of("interval_coverage").filter(who=rows["who"][0])["param"])
    ax.axhline(level, **_IDEAL)
    marks.lines(ax, rows, "param")
    ax.set_xscale("log")
    (widths,) = marks.numbers(rows, "param")
    ax.set_xticks(np.geomspace(widths.min(), widths.max(), 5))
    ax.xaxis.set_major_formatter(FuncFormatter(lambda width, _: about(width)))
    ax.minorticks_off()
    marks.finish(ax, f"Mean width of the {100 * level:g}% interval", "Share of outcomes within it")


def _models(view: View) -> list[Choice]:
    if len(view.worst_first) == 1:
        return [Choice()]
    return both_ends(view, view.of("quantile_coverage"), _MOST_MODELS)


PICTURES = {
    "calibration_curve": Picture(
        "Calibration curve",
        "A calibrated forecast follows the diagonal. A flatter curve means intervals that are too "
        "narrow, and a steeper one too wide. Above the diagonal throughout, it is too high.",
        lambda view, choice: _rows_of("quantile_coverage", view, choice),
        _draw_curve,
        _models,
    ),
    "pit": Picture(
        "PIT histogram",
        "Flat is calibrated. A U means intervals that are too narrow, a hump too wide, and a slope "
        "off centre.",
        lambda view, choice: _rows_of("quantile_coverage", view, choice),
        _draw_pit,
        _models,
    ),
    "coverage_by_spread": Picture(
        "Coverage by predicted spread",
        "Narrow and wide forecasts should both lie on the dashed line. Errors on its two sides "
        "cancel in the overall figures.",
        _by_spread,
        _draw_by_spread,
        _models,
    ),
}
