"""What the study `monitor` found, as a picture and in words."""

from collections.abc import Iterator

import numpy as np
import polars as pl
from matplotlib import dates
from matplotlib.axes import Axes

from calsweep.core.calendar import Length
from calsweep.core.errors import counted
from calsweep.io.results.periods import alarms_in
from calsweep.io.results.schema import ALARM, CHANGED, JUDGED
from calsweep.io.results.text import Row
from calsweep.report import marks, words
from calsweep.report.of_calibration import on_an_axis
from calsweep.report.picture import Choice, Picture, axis_name, of_one, under
from calsweep.report.view import View

_MOST_MODELS, _MOST_SLICES, _MOST_TOLD = 3, 3, 4
_MOST_MARKED = 60  # periods, beyond which only a line is drawn
_FAR_SMALLER = 10
_IDEALS = {"gap": 0, "observed_expected": 1}


def _as_judged(view: View) -> pl.DataFrame:
    """Select the periods under the gate's calibrator, or else the first, the worst model first."""
    return view.judged(view.of(table=view.periods, sliced=True, with_periods=True))


def alarms(view: View) -> pl.DataFrame:
    """List the alarms, with `who` and `how`."""
    periods = _as_judged(view)
    series = periods.select("job", *view.keys.values(), "who", "how").unique()
    return alarms_in(periods).join(
        series, ["job", *view.keys.values()], nulls_equal=True, maintain_order="left"
    )


def headline(view: View) -> str | None:
    """Say that calibration has changed, if there is an alarm."""
    found, models = alarms(view), len(view.worst_first)
    if found.is_empty():
        return None
    if models > 1:
        return f"Calibration has changed in {found['who'].n_unique():,} of {models:,} models."
    return f"Calibration{_course(found.row(0, named=True), view)}."


def _course(alarm: Row, view: View) -> str:
    """Tell where and since when, as the end of a sentence on calibration."""
    within, after = alarm["within"], words.after(alarm["how"])
    place = "where {} is {}".format(*within.split("=", 1)) if within else "overall"
    own = view.periods.filter(pl.col("within").eq_missing(within), who=alarm["who"], metric=CHANGED)
    if alarm["since"] == own.drop_nulls("value")["period"].min():
        return f"{after} has been off {place} from the start, {alarm['since']}"
    return f"{after} has changed {place}, since about {alarm['since']}"


def sentences(view: View) -> Iterator[str]:
    flags = _as_judged(view).filter(pl.col("within").is_null(), metric=JUDGED)
    if flags.is_empty():
        return
    judged, shown = (flags.filter(value=value)["period"].unique().sort() for value in (1, 0))
    found = alarms(view)
    for alarm in found.head(_MOST_TOLD).to_dicts():
        whose = f"For {alarm['who']}, calibration" if len(view.worst_first) > 1 else "Calibration"
        yield f"{whose}{_course(alarm, view)}. The alarm was raised on {alarm['raised']}."
    if len(found) > _MOST_TOLD:
        yield f"That leaves out {counted(len(found) - _MOST_TOLD, 'later alarm')}."
    lead = "The figures are of" if len(found) else "No alarm was raised in"
    yield f"{lead} {counted(len(judged), 'period')}, from {judged[0]} to {judged[-1]}."
    if len(shown):
        yield f"Shown over time, and not judged: {counted(len(shown), 'more period')}."


def _periods(view: View, choice: Choice) -> pl.DataFrame:
    """Select a metric in each period, with the flags of the period as columns."""
    rows = _as_judged(view)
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
    sliced = alarms(view).drop_nulls("within").head(_MOST_SLICES)
    choices += (Choice(metric, within, who) for within, who in sliced["within", "who"].rows())
    return [*choices, Choice("ece", who=models[0])]


def _draw(ax: Axes, rows: pl.DataFrame, view: View) -> None:
    times = on_an_axis(rows["period"])
    assert times is not None
    x, metric = dates.date2num(times.to_numpy()), rows["metric"][0]  # type: ignore[no-untyped-call]
    days = Length.read(view.configs[rows["job"][0]]["monitor"]["period"], "monitor.period").days
    value, low, high = marks.numbers(rows, "value", "ci_low", "ci_high")
    is_judged = rows[JUDGED].to_numpy()
    gaps = np.flatnonzero(np.diff(x) > 1.5 * days) + 1
    is_alone = np.diff(x, prepend=-np.inf).clip(max=np.diff(x, append=np.inf)) > 1.5 * days
    for chosen, colour, label in (
        (is_judged, marks.PALETTE[1], None),
        (~is_judged, marks.GREY, "not judged"),
    ):
        if not chosen.any():
            continue
        at, y, bottom, top = (
            np.insert(np.where(chosen, one, np.nan), gaps, np.nan) for one in (x, value, low, high)
        )
        ax.plot(at, y, color=colour, linewidth=1, label=label)
        ax.fill_between(at, bottom, top, color=colour, alpha=0.2, linewidth=0)
        marked = chosen & (is_alone | (len(x) <= _MOST_MARKED) | (chosen.sum() == 1))
        ax.plot(x[marked], value[marked], ".", color=colour)
        ax.vlines(x[marked], low[marked], high[marked], colour, linewidth=0.6, alpha=0.5)
    if rows[ALARM].any():
        changed, raised = x[rows[CHANGED].to_numpy()], x[rows[ALARM].to_numpy()][0]
        ax.axvspan(
            changed[0] - days / 2,
            changed[-1] + days / 2,
            color=marks.PALETTE[0],
            alpha=0.1,
            linewidth=0,
            label="changed",
        )
        ax.axvline(raised, color=marks.PALETTE[0], linewidth=1.5, label="alarm")
    if metric in _IDEALS:
        ax.axhline(_IDEALS[metric], color=marks.GREY, linewidth=1, zorder=1.5)
    _fit_to_usual_periods(ax, rows, _IDEALS.get(metric))
    marks.date_ticks(ax)
    name = f"Confidence minus accuracy{under(rows)}" if metric == "gap" else axis_name(rows)
    marks.finish(ax, "Period", name)


def _fit_to_usual_periods(ax: Axes, rows: pl.DataFrame, ideal: float | None) -> None:
    """Set the limits without the far smaller periods, as one of three rows would flatten all."""
    usual = rows.filter(pl.col("n") * _FAR_SMALLER > pl.median("n"))
    ends = np.append(marks.numbers(usual, "value", "ci_low", "ci_high"), ideal or 0)
    least, most = np.nanmin(ends), np.nanmax(ends)
    margin = 0.08 * (most - least) or 0.01
    ax.set_ylim(least - margin, most + margin)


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
