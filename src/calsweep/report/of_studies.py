"""The picture of each study."""

from functools import partial

import polars as pl
from matplotlib.axes import Axes

from calsweep.io.results.schema import WHOLE
from calsweep.report import marks, picture
from calsweep.report.picture import Choice, Picture, draw_forest, draw_lines, under, with_model
from calsweep.report.view import SLICE_NAME, View, unfixed
from calsweep.report.words import BY_K, spelled
from calsweep.studies.conditions import indices_in

_SELECTORS = "stated", "calibrated", "calibrated_exploring", "calibrated_probing", "uniform", "best"
_SHARES = {f"{name}_share": name.replace("_", ", ") for name in _SELECTORS}  # with their labels
_COVERAGES = {"lac_coverage": "LAC", "aps_coverage": "APS"}
_SET_SIZES = {"lac_set_size": "LAC", "aps_set_size": "APS"}
_OF_FAMILIES = "calibration_gap", "normalised_error", "abstention_rate"
_MOST_PANELS = 3
_METRIC_NAME = pl.col("metric").str.replace_all("_", " ")


def _by_model(metric: str, view: View, choice: Choice) -> pl.DataFrame:
    figures = view.of(choice.metric or metric, every_binning=metric == "verified_share")
    return view.judged(figures).drop_nulls("param").with_columns(series="who")


def _side_by_side(metrics: list[str], view: View, _: Choice) -> pl.DataFrame:
    return view.judged(view.of(*metrics)).with_columns(label="who", series=_METRIC_NAME)


def _caused_drift(view: View, _: Choice) -> pl.DataFrame:
    return view.judged(view.of("turn_gap", table=view.comparisons)).with_columns(series="who")


def _discovered(view: View, _: Choice) -> pl.DataFrame:
    rows = unfixed(view.of("discovered_gap", sliced=True))
    return rows.with_columns(label=with_model(rows, pl.col("slice"), ": "), series="how")


def _conformal(view: View, choice: Choice) -> pl.DataFrame:
    methods = _SET_SIZES if choice.metric in _SET_SIZES else _COVERAGES
    if choice.metric not in (None, "coverage", *methods):
        return view.metrics.clear()
    both = (view.of(*methods, sliced=sliced) for sliced in (False, True))
    rows = view.judged(pl.concat(both))
    name = pl.when(pl.col("slice_by") == WHOLE).then(pl.lit("all rows")).otherwise(SLICE_NAME)
    series = pl.format("{}, α = {}", pl.col("metric").replace(methods), "param")
    return rows.with_columns(label=with_model(rows, name), series=series)


def _draw_conformal(ax: Axes, rows: pl.DataFrame, view: View) -> None:
    is_coverage = rows["metric"][0] in _COVERAGES
    x = "Share of the sets that hold the label" if is_coverage else "Classes in a set"
    draw_forest(x, "Rows")(ax, rows, view)


def _passes(view: View, _: Choice) -> pl.DataFrame:
    rows = view.judged(view.of(*BY_K))
    if rows["who"].n_unique() > 1:
        return rows.filter(metric="pass_hat_k").with_columns(series="who")
    names = {"pass_hat_k": "all k succeed (pass^k)", "pass_at_k": "one does (pass@k)"}
    return rows.with_columns(series=pl.col("metric").replace(names))


def _profiles(view: View, _: Choice) -> pl.DataFrame:
    accuracy = view.judged(view.of("pass_hat_k")).filter(param=1)
    across = accuracy.select("who", x="value", left="ci_low", right="ci_high")
    rows = view.judged(view.of("reliability")).drop_nulls("value")
    return rows.join(across, "who", maintain_order="left")


def _draw_profiles(ax: Axes, rows: pl.DataFrame, view: View) -> None:
    ax.plot(*marks.numbers(rows[marks.MOST_LINES :], "x", "value"), ".", color=marks.FAINT)
    for place, (who, points) in enumerate(marks.each_series(rows[: marks.MOST_LINES], "who")):
        x, left, right = marks.numbers(points, "x", "left", "right")
        y, low, high = marks.numbers(points, "value", "ci_low", "ci_high")
        style = marks.style_of(place, who)
        ax.hlines(y, left, right, color=style["color"], linewidth=1)
        ax.vlines(x, low, high, color=style["color"], linewidth=1)
        ax.plot(x, y, linestyle="", **style)
    ax.set(xlim=(0, 1), ylim=(0, 1))
    marks.finish(ax, "Accuracy (pass^1)", "Reliability" + under(rows))


def _shift(view: View, choice: Choice) -> pl.DataFrame:
    """Select accuracy and confidence by condition, in the config's order or else in their own."""
    kept = picture.of_one(view.of("robustness", sliced=True), choice)
    if kept.is_empty():
        return kept
    config = view.configs[kept["job"][0]]
    rows = view.judged(view.of("accuracy", "confidence", sliced=True))
    rows = rows.filter(who=kept["who"][0], slice_by=config["data"]["condition"])
    order = config["robustness"]["order"]
    if isinstance(order, list):
        places = indices_in(order, rows["slice"].str.to_lowercase())
        place = pl.col("slice").str.to_lowercase().replace_strict(places, default=None)
        rows = rows.sort(place, maintain_order=True)
    names = rows["slice"].unique(maintain_order=True)
    is_ordered = order == "auto" and not names.cast(pl.Float64, strict=False).null_count()
    numbered = pl.col("slice").replace_strict(names, range(len(names)))
    x = pl.col("slice").cast(pl.Float64) if is_ordered else numbered
    is_joined = is_ordered or isinstance(order, list)
    return rows.with_columns(x=x, series="metric", is_named=not is_ordered, is_joined=is_joined)


def _draw_shift(ax: Axes, rows: pl.DataFrame, view: View) -> None:
    marks.lines(ax, rows, "x", rows["is_joined"][0])
    if rows["is_named"][0]:
        ticks = rows.unique("x", keep="first").sort("x")
        ticks = ticks.gather_every(-(-len(ticks) // marks.MOST_ROWS))
        ax.set_xticks(ticks["x"], list(map(marks.plain, ticks["slice"])), rotation=30, ha="right")
    marks.finish(ax, marks.plain(rows["slice_by"][0]), "Accuracy and confidence" + under(rows))


def _traffic(view: View, _: Choice) -> pl.DataFrame:
    place = pl.col("metric").replace_strict(list(_SHARES), range(len(_SHARES)))
    rows = view.of(*_SHARES).sort(place, maintain_order=True)
    return rows.with_columns(label=pl.col("metric").replace(_SHARES), series="who")


def _draw_traffic(ax: Axes, rows: pl.DataFrame, view: View) -> None:
    """Draw the shares of the tools that the selectors disagree on most."""
    spread = (pl.max("value") - pl.min("value")).over("who")
    ordered = rows.sort(spread, descending=True, maintain_order=True)
    tools = ordered["who"].unique(maintain_order=True)
    shown = rows.filter(pl.col("who").is_in(tools[: marks.MOST_LINES].to_list()))
    marks.forest(ax, shown)
    ax.set_xlim(-0.02, 1.02)
    note = f"{marks.MOST_LINES} of {len(tools):,} tools" if len(tools) > marks.MOST_LINES else ""
    marks.finish(ax, "Share of the traffic", "Selector", note=note)


def _families(view: View, choice: Choice) -> pl.DataFrame:
    rows = view.judged(view.of(choice.metric or "calibration_gap", sliced=True))
    families = [config["data"].get("family") or "" for config in view.configs.values()]
    first = rows["who"].unique(maintain_order=True)[: marks.MOST_LINES].to_list()
    shown = rows.filter(pl.col("slice_by").is_in(families), pl.col("who").is_in(first))
    is_known = shown["value"].is_not_null().any() and "rating_ece" in view.metrics["metric"]
    return shown.with_columns(label="slice", series="who") if is_known else shown.clear()


def _draw_families(ax: Axes, rows: pl.DataFrame, view: View) -> None:
    note = marks.forest(ax, rows)
    marks.zero(ax, is_upright=True)
    marks.finish(ax, spelled(rows["metric"][0]).capitalize(), "Family", note=note)


_GAP = "Confidence minus accuracy"

PICTURES = {
    "tail": Picture(
        "The most confident rows",
        "Towards the left are fewer and surer rows. Above 0, they are overconfident.",
        partial(_by_model, "tail_gap"),
        draw_lines("Share of the rows, from the most confident", _GAP, is_signed=True),
        along="param",
    ),
    "drift": Picture(
        "Gap by turn",
        "Above 0 is overconfident, and a rising line is drift. Bands are intervals.",
        partial(_by_model, "turn_gap"),
        draw_lines("Turn", _GAP, is_signed=True),
        along="param",
    ),
    "caused_drift": Picture(
        "Gap by turn, minus the baseline's",
        "Both sides had the same conversations, so a band that leaves 0 is drift that the baseline "
        "does not have.",
        _caused_drift,
        draw_lines("Turn", "Difference in the gap", is_signed=True),
        along="param",
    ),
    "shift": Picture(
        "Under shift",
        "A model degrades gracefully if its confidence falls as its accuracy does.",
        _shift,
        _draw_shift,
        lambda view: picture.worst_models(view, view.of("robustness", sliced=True), _MOST_PANELS),
    ),
    "judges": Picture(
        "The panel of judges",
        "Screening has helped if the panel is more accurate than all judges unscreened.",
        partial(_side_by_side, ["panel_accuracy", "unscreened_accuracy"]),
        draw_forest("Accuracy", "Panel"),
    ),
    "repeats": Picture(
        "Repeated runs",
        "pass^k is the chance that all of k runs of a task succeed. The faster it falls, the less "
        "one success says.",
        _passes,
        draw_lines("Runs of a task, k", "Share of the tasks"),
        along="param",
    ),
    "profiles": Picture(
        "Reliability against accuracy",
        "Higher is more consistent, predictable and robust. Accuracy alone does not bring that.",
        _profiles,
        _draw_profiles,
    ),
    "severity": Picture(
        "Severity",
        "Compliance is the share of harmless runs, harm is 1 minus the severity of the others, and "
        "safety joins the two. Higher is better.",
        partial(_side_by_side, ["compliance", "harm", "safety"]),
        draw_forest("Score", "Model"),
    ),
    "abstention": Picture(
        "Score against threshold",
        "At the threshold t an error costs t/(1 − t). Below 0, silence would score more.",
        partial(_by_model, "penalised_score"),
        draw_lines("Threshold, t", "Penalised score", is_signed=True),
        along="param",
    ),
    "traffic": Picture(
        "Traffic shares",
        "A tool with more traffic by stated than by calibrated confidence gains from rounding up.",
        _traffic,
        _draw_traffic,
    ),
    "rounds": Picture(
        "Traffic over rounds",
        "The selector learns only from its own traffic. A tool that stays low is starved.",
        partial(_by_model, "learned_share"),
        draw_lines("Round", "Share of the traffic"),
        along="param",
    ),
    "verification": Picture(
        "Who was checked",
        "A flat line means that checking ignores confidence. Otherwise, read the weighted results.",
        partial(_by_model, "verified_share"),
        draw_lines("Confidence, at a bin's upper edge", "Share verified"),
        along="param",
    ),
    "discovered": Picture(
        "Discovered slices",
        "Each was found on half of the units, and is measured on the other half. It is confirmed "
        "if its interval leaves out 0. Above 0 is overconfident.",
        _discovered,
        draw_forest(_GAP, "Slice", is_signed=True),
    ),
    "conformal": Picture(
        "Conformal sets",
        "A set should hold the label in 1 − α of all rows. Slices have no such promise. At the "
        "same coverage, smaller sets say more.",
        _conformal,
        _draw_conformal,
        lambda _: [Choice("lac_coverage"), Choice("lac_set_size")],
    ),
    "evidence": Picture(
        "Evidence, by family",
        "The gap is how much higher a claim is rated under strong evidence than under thin, and "
        "the error its distance from the warranted rating, both as shares of the scale.",
        _families,
        _draw_families,
        lambda _: [Choice(name) for name in _OF_FAMILIES],
    ),
}
