"""The picture of a figure over the periods of a log, with its alarm."""

import numpy as np
import polars as pl
from matplotlib import dates
from matplotlib.axes import Axes

from calsweep.core.calendar import Length
from calsweep.core.errors import counted
from calsweep.io.results.schema import ALARM, CHANGED, JUDGED
from calsweep.report import marks
from calsweep.report.changes import alarms, periods_as_judged
from calsweep.report.picture import Choice, Picture, axis_name, of_one, under
from calsweep.report.view import View, on_an_axis

_MOST_MODELS = _MOST_SLICES = 3
_MOST_MARKED = 60  # periods, beyond which only a line is drawn
_FAR_SMALLER = 10
_PLAUSIBLE = 1, 84_000  # days from 1970, to about 2200
_IDEALS = {"gap": 0, "observed_expected": 1}


def _periods(view: View, choice: Choice) -> pl.DataFrame:
    """Select a metric in each period, with the flags of the period as columns."""
    rows = periods_as_judged(view)
    if "slice_by" not in view.where or choice.against:
        rows = rows.filter(pl.col("within").eq_missing(choice.against))
    rows = of_one(rows, choice)
    figures = rows.filter(metric=choice.metric or "gap")
    for flag in JUDGED, CHANGED, ALARM:
        flagged = rows.filter(metric=flag, value=1)["slice"]
        figures = figures.with_columns(pl.col("slice").is_in(flagged.implode()).alias(flag))
    return figures.sort("period")


def _choices(view: View) -> list[Choice]:
    """Choose the worst models overall, and then the slices with the first alarms."""
    if view.periods.is_empty():
        return []
    metric = "observed_expected" if "observed_expected" in view.periods["metric"] else "gap"
    models = [who for who in view.worst_first if who in view.periods["who"]][:_MOST_MODELS]
    choices = [Choice(metric, who=who) for who in models]
    of_slices = alarms(view).drop_nulls("within")
    sliced = of_slices.unique(["who", "within"], keep="first", maintain_order=True)[:_MOST_SLICES]
    choices += (Choice(metric, within, who) for within, who in sliced["within", "who"].rows())
    return [*choices, Choice("ece", who=models[0])]


def _draw(ax: Axes, rows: pl.DataFrame, view: View) -> None:
    days = Length.read(view.configs[rows["job"][0]]["monitor"]["period"], "monitor.period").days
    times, metric = on_an_axis(rows["period"]), rows["metric"][0]
    assert times is not None
    rows = rows.with_columns(x=dates.date2num(times.to_numpy()))  # type: ignore[no-untyped-call]
    # A period of three rows would flatten the others, and a stray date would squeeze them.
    usual = rows.filter(
        pl.col("n") * _FAR_SMALLER > pl.median("n"), pl.col("x").is_between(*_PLAUSIBLE)
    )
    usual = usual if len(usual) else rows
    first, last = usual["x"][[0, -1]]
    reach = max(last - first, days)
    shown = rows.filter(pl.col("x").is_between(first - reach, last + reach))
    _draw_line(ax, shown.filter(JUDGED), days, marks.PALETTE[1], None)
    _draw_line(ax, shown.filter(~pl.col(JUDGED)), days, marks.GREY, "not judged")
    _mark_changes(ax, shown, days)
    if metric in _IDEALS:
        ax.axhline(_IDEALS[metric], color=marks.GREY, linewidth=1, zorder=1.5)
    ends = np.append(marks.numbers(usual, "value", "ci_low", "ci_high"), _IDEALS.get(metric, 0))
    margin = 0.08 * (np.nanmax(ends) - np.nanmin(ends)) or 0.01
    ax.set_ylim(np.nanmin(ends) - margin, np.nanmax(ends) + margin)
    marks.date_ticks(ax)
    is_positive = view.targets[rows["job"][0]] == "positive"
    gap = "Predicted minus observed" if is_positive else "Confidence minus accuracy"
    left_out = len(rows) - len(shown)
    note = f"without {counted(left_out, 'stray period')}" if left_out else ""
    marks.finish(ax, "Period", gap + under(rows) if metric == "gap" else axis_name(rows), note=note)


def _draw_line(ax: Axes, rows: pl.DataFrame, days: float, colour: str, label: str | None) -> None:
    """Draw figures with their band, broken where periods are missing."""
    if rows.is_empty():
        return
    x, value, low, high = marks.numbers(rows, "x", "value", "ci_low", "ci_high")
    is_gap = np.diff(x, prepend=-np.inf, append=np.inf) > 1.5 * days
    at, y, bottom, top = np.insert([x, value, low, high], np.flatnonzero(is_gap), np.nan, axis=1)
    ax.plot(at, y, color=colour, linewidth=1, label=label)
    ax.fill_between(at, bottom, top, color=colour, alpha=0.2, linewidth=0)
    is_marked = (is_gap[:-1] & is_gap[1:]) | (len(x) <= _MOST_MARKED)
    ax.plot(x[is_marked], value[is_marked], ".", color=colour)
    ax.vlines(x[is_marked], low[is_marked], high[is_marked], colour, linewidth=0.6, alpha=0.5)


def _mark_changes(ax: Axes, rows: pl.DataFrame, days: float) -> None:
    colour, numbered = marks.PALETTE[0], rows.with_columns(stretch=pl.col(CHANGED).rle_id())
    for place, stretch in enumerate(numbered.filter(CHANGED).partition_by("stretch")):
        first, last = stretch["x"][[0, -1]]
        label = None if place else "changed"
        ax.axvspan(first - days / 2, last + days / 2, color=colour, alpha=0.1, lw=0, label=label)
    for raised in rows.filter(ALARM)["x"].head(1):
        ax.axvline(raised, color=colour, linewidth=1.5, label="alarm")


PICTURES = {
    "periods": Picture(
        "Over time",
        "Each period's figure, with its interval as a band. One period alone is not judged, and "
        "noise raises its ECE.",
        _periods,
        _draw,
        _choices,
    )
}
