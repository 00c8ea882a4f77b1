"""The pictures of any sweep."""

from functools import partial

import numpy as np
import polars as pl
from matplotlib import dates
from matplotlib.axes import Axes
from matplotlib.ticker import LogLocator

from calsweep.core.errors import InputError, listing
from calsweep.report import marks
from calsweep.report.picture import Choice, Picture, axis_name, with_model
from calsweep.report.view import SLICE_NAME, View, is_seed, on_an_axis, unfixed
from calsweep.report.words import ECES, UNWEIGHTED, described, spelled
from calsweep.studies import HIGHER_IS_BETTER

# The figures whose axis starts at 0, weighted or not.
_FROM_ZERO = ECES | {"rmsce", "mce", "debiased_rmsce", "confidence"}
_FROM_ZERO |= {"compliance", "barnum_acceptance", "trajectory_sequence"}
_FROM_ZERO |= {"quantile_error", "coverage_error"}


def _intervals(view: View, choice: Choice) -> pl.DataFrame:
    rows = unfixed(view.of(choice.metric or view.headline))
    is_alone = len(rows) == rows["how"].n_unique()  # one figure, under each calibrator
    label = "how" if is_alone else _label(rows, "who", *_slice_if_several(rows))
    return rows.with_columns(label=label, series="how")


def _label(rows: pl.DataFrame, *parts: str | pl.Expr) -> pl.Expr:
    """Join the parts of a label, and the `param` if the rows differ in it."""
    params = rows["param"].drop_nulls().unique().to_list()
    names = {param: described(rows["metric"][0], param) for param in params if len(params) > 1}
    param = pl.col("param").replace_strict(names, default=None, return_dtype=pl.String)
    return pl.concat_str(*parts, param, separator=", ", ignore_nulls=True)


def _slice_if_several(rows: pl.DataFrame) -> list[pl.Expr]:
    return [SLICE_NAME] if rows.n_unique(["slice_by", "slice"]) > 1 else []


def _draw_shared_bounds(ax: Axes, rows: pl.DataFrame, view: View, *, is_upright: bool) -> bool:
    """Draw the gate's bounds if every row is held to them, and return whether it is."""
    held = view.bounds(rows)
    bounds = sorted(set(held["bound"]))
    if len(held) != len(rows) * len(bounds):
        return False
    draw = ax.axvline if is_upright else ax.axhline
    for bound in bounds[:3]:
        name = "ε" if rows["metric"][0] in ECES else "bound"
        draw(bound, color="black", linewidth=0.8, label=f"{name} = {bound:g}")
    return True


def _draw_intervals(ax: Axes, rows: pl.DataFrame, view: View, y: str) -> None:
    note, metric = marks.forest(ax, rows), rows["metric"][0]
    if not _draw_shared_bounds(ax, rows, view, is_upright=True) and len(view.bounds(rows)):
        labels = rows["label"].unique(maintain_order=True)[: marks.MOST_ROWS].to_list()
        marks.bounds_by_row(ax, view.bounds(rows), labels)
    if UNWEIGHTED.get(metric, metric) in _FROM_ZERO:
        ax.set_xlim(left=0)
    is_of_calibrators = (rows["label"] == rows["how"]).all()
    marks.finish(ax, axis_name(rows), "Calibrator" if is_of_calibrators else y, note=note)


def _draw_spread(ax: Axes, rows: pl.DataFrame, view: View) -> None:
    (values,) = marks.numbers(rows, "value")
    edges = np.histogram_bin_edges(values[~np.isnan(values)], 30)
    for place, (how, points) in enumerate(marks.each_series(rows)):
        colour = marks.style_of(place, how)["color"]
        counts, _ = np.histogram(marks.numbers(points, "value")[0], edges)
        ax.stairs(counts, edges, color=colour, alpha=0.55, fill=True, label=how)
    _draw_shared_bounds(ax, rows, view, is_upright=True)
    marks.finish(ax, axis_name(rows), "Models")


def _swept(view: View, metric: str) -> dict[str, str]:
    """Find the numbers and dates that a metric was swept over, with their columns."""
    rows = view.of(metric, every_binning=True)
    fixed = "fixed_t" if "temperature" in view.keys else "temperature"
    lead = {name: column for name, column in view.keys.items() if name == view.sweep_key}
    candidates = lead | view.keys | {"bins": "bins", fixed: "fixed_t"}
    varied = {
        name: own for name, own in candidates.items() if rows[own].drop_nulls().n_unique() > 1
    }
    return {name: own for name, own in varied.items() if on_an_axis(rows[own]) is not None}


def _sweep(view: View, choice: Choice) -> pl.DataFrame:
    metric = choice.metric or view.headline
    swept = _swept(view, metric)
    if (
        choice.against not in swept
        and choice.against in view.metrics["slice_by"].unique().to_list()
    ):
        swept = {str(choice.against): "slice"}
    if choice.against not in (None, *swept):
        raise InputError(f"against={choice.against!r}: {metric} was swept over {listing(swept)}.")
    name = choice.against or next(iter(swept), None)
    if name is None:
        return view.metrics.clear()
    column = swept[name]
    rows = view.of(
        metric, sliced=column == "slice", every_binning=name == "bins", with_periods=True
    )
    x = rows[column]
    if column == "slice":
        rows = rows.filter(slice_by=name)
        x = rows["slice"].cast(pl.Float64, strict=False)
        x = x if x.null_count() == rows["slice"].null_count() else rows["slice"]
    if (placed := on_an_axis(x)) is None:
        raise InputError(f"against={name!r}: its slices are neither numbers nor dates.")
    rows = rows.with_columns(x=placed)
    rows = rows.filter(calibrator="fixed") if column == "fixed_t" else unfixed(rows)
    others = {key: own for key, own in view.keys.items() if own != column}
    named = [
        pl.format("{}={}", pl.lit(key), own) if rows[own].dtype.is_numeric() else pl.col(own)
        for key, own in others.items()
        if rows[own].n_unique() > 1 and not is_seed(key)
    ]
    alike = pl.struct("x", "how", "scheme", "slice_by", "slice", "param", *others.values())
    if rows.select(alike.is_duplicated().any()).item():  # only their sources tell them apart
        named = [pl.col("who")]
    if rows["scheme"].n_unique() > 1:
        named.append(pl.format("equal {}", pl.col("scheme").replace("logit", "log-odds")))
    slices = [] if column == "slice" else _slice_if_several(rows)
    colour = _label(rows, *named, *slices)
    dashes = pl.lit("") if column == "fixed_t" else pl.col("how")
    rows = rows.with_columns(against=pl.lit(name), colour=colour, dashes=dashes)
    line = pl.struct("colour", "dashes", *others.values())
    return rows.with_columns(series=line).drop_nulls("x")


def _draw_sweep(ax: Axes, rows: pl.DataFrame, view: View) -> None:
    has_dates = rows["x"].dtype == pl.Datetime
    if has_dates:
        rows = rows.with_columns(x=dates.date2num(rows["x"].to_numpy()))  # type: ignore[no-untyped-call]
    note, is_fixed = marks.curves(ax, rows), rows["x"].equals(rows["fixed_t"])
    (x,) = marks.numbers(rows, "x")
    if has_dates:
        marks.date_ticks(ax)
    elif is_fixed or 0 < np.nanmin(x) < np.nanmedian(x) < np.nanmax(x) / 10:
        ax.set_xscale("log")
        is_narrow = np.nanmax(x) < 200 * np.nanmin(x)
        ax.xaxis.set_major_locator(LogLocator(subs=(1, 2, 5) if is_narrow else (1,)))
        ax.xaxis.set_major_formatter("{x:g}")
        ax.minorticks_off()
    _draw_shared_bounds(ax, rows, view, is_upright=False)
    x_name = "Fixed temperature" if is_fixed else marks.plain(rows["against"][0])
    marks.finish(ax, x_name, axis_name(rows).removesuffix(", after fixed"), note=note)


def _slices(view: View, choice: Choice) -> pl.DataFrame:
    rows = unfixed(view.of(choice.metric or view.headline, sliced=True))
    if rows.is_empty():
        return rows
    rows = rows.with_columns(label=_label(rows, with_model(rows, SLICE_NAME)), series="how")
    is_high_worse = rows["metric"][0] not in HIGHER_IS_BETTER
    order = view.judged(rows).sort("value", descending=is_high_worse, nulls_last=True)
    labels = order.select("label").unique(maintain_order=True)
    return labels.join(rows, "label", maintain_order="left_right")


_AGAINST = {
    "model": ("the baseline", "Model"),
    "calibrator": ("no calibration", "Model"),
    "slice": ("the reference", "Slice"),
}


def _differences(view: View, choice: Choice) -> pl.DataFrame:
    metric = choice.metric or UNWEIGHTED.get(view.headline, view.headline)
    if choice.against not in (None, *_AGAINST):
        raise InputError(f"against={choice.against!r}: differences are by {listing(_AGAINST)}.")
    rows = unfixed(view.of(metric, table=view.comparisons, sliced=choice.against == "slice"))
    present = (against for against in _AGAINST if against in rows["compared"])
    rows = rows.filter(compared=choice.against or next(present, ""))
    if choice.against == "slice":
        name = with_model(rows, pl.format("{} minus {}", SLICE_NAME, "baseline"))
        return rows.with_columns(label=_label(rows, name), series="how")
    if len(rows) and rows["compared"][0] == "model":
        first = pl.col("value").first().over("who")
        rows = rows.sort(first, descending=metric not in HIGHER_IS_BETTER, maintain_order=True)
    return rows.with_columns(label=_label(rows, "who", *_slice_if_several(rows)), series="how")


def _draw_differences(ax: Axes, rows: pl.DataFrame, view: View) -> None:
    note = marks.forest(ax, rows)
    marks.zero(ax, is_upright=True)
    other, label = _AGAINST[rows["compared"][0]]
    if rows["compared"][0] == "calibrator" and set(rows["baseline"]) != {"none"}:
        other = " or ".join(rows["baseline"].unique(maintain_order=True))
    marks.finish(ax, f"Change in {spelled(rows['metric'][0])} from {other}", label, note=note)


PICTURES = {
    "intervals": Picture(
        "Models and calibrators",
        "Points are estimates, and lines their intervals. To pass a gate, drawn in black if there "
        "is one, the whole interval must be within it.",
        _intervals,
        partial(_draw_intervals, y="Model"),
        lambda view: [Choice()] if len(view.of(view.headline)) > 1 else [],
    ),
    "spread": Picture(
        "All models",
        "How many models have each value, under each calibrator.",
        lambda view, choice: _intervals(view, choice).drop("label"),
        _draw_spread,
        lambda view: [Choice()] if len(view.worst_first) > marks.MOST_ROWS else [],
    ),
    "sweep": Picture(
        "Over the sweep",
        "Bands are intervals, and lines that look alike differ only in their seed. A flat line "
        "means that the swept key hardly matters.",
        _sweep,
        _draw_sweep,
        lambda view: [
            Choice(against=name) for name in _swept(view, view.headline) if not is_seed(name)
        ],
    ),
    "slices": Picture(
        "Slices, worst first",
        "Each slice is scored under its model's calibrator. A long line means few rows.",
        _slices,
        partial(_draw_intervals, y="Slice"),
    ),
    "differences": Picture(
        "Paired differences",
        "For an error or a loss, such as ECE, left of 0 is an improvement. An interval that "
        "crosses 0 shows no clear difference.",
        _differences,
        _draw_differences,
        lambda view: [
            Choice(metric, compared)
            for compared in _AGAINST
            for metric in dict.fromkeys(
                [UNWEIGHTED.get(view.headline, view.headline), "brier", "crps", "wis"]
            )
        ],
    ),
}
