"""The reliability diagram, on plain axes or on those of log-odds."""

import numpy as np
import polars as pl
from matplotlib.axes import Axes
from matplotlib.ticker import FuncFormatter, LogitLocator

from calsweep.core.lazy import scipy
from calsweep.report import marks
from calsweep.report.picture import Choice, Picture, both_ends, of_one
from calsweep.report.view import SLICE_NAME, View, unfixed
from calsweep.stats.binning import LOG_ODDS_REACH

_MOST_DIAGRAMS, _MOST_CURVES = 6, 3
_FEWEST_JOINED = 10  # rows of a bin


def _bins(view: View, choice: Choice) -> pl.DataFrame:
    rows = unfixed(of_one(view.reliability_bins(choice.against), choice))
    if rows.is_empty():
        return rows
    rows = rows.filter(SLICE_NAME.first() == SLICE_NAME)
    hows = dict.fromkeys([rows["how"][0], view.judged(rows)["how"][0], *rows["how"]])
    return rows.filter(pl.col("how").is_in(list(hows)[:_MOST_CURVES]))


def _diagrams(view: View) -> list[Choice]:
    """Choose the models of `both_ends`, each with its usual bins and with any of log-odds."""
    choices = []
    for choice in both_ends(view, view.bins, _MOST_DIAGRAMS):
        choices.append(choice)
        if "logit" not in view.reliability_bins().filter(who=choice.who)["scheme"]:
            choices.append(choice._replace(against="logit"))
    return choices


def _draw_diagram(ax: Axes, rows: pl.DataFrame, view: View) -> None:
    is_logit = rows["scheme"][0] == "logit"
    least, most = _set_log_odds(ax, rows) if is_logit else (0, 1)
    ax.plot([least, most], [least, most], color=marks.GREY, linewidth=1, zorder=1.5)
    if not is_logit:
        ax.set(xlim=(-0.02, 1.02), ylim=(-0.02, 1.02))
    series = marks.each_series(rows, "how")
    for place, (how, points) in enumerate(series):
        style, filled = marks.style_of(place, how), points.filter(pl.col("n") > 0)
        _draw_shares(ax, points, place / len(series), 1 / len(series), style["color"])
        figures = marks.numbers(filled, "confidence", "accuracy", "ci_low", "ci_high")
        x, y, bottom, top = np.clip(figures, least, most)
        is_firm = filled["n"].to_numpy() >= _FEWEST_JOINED
        if is_logit:  # a rate of 0 or 1 has no place on this axis
            is_firm &= (y > least) & (y < most)
        alpha = np.where(is_firm, 0.8, 0.2)
        ax.vlines(x, bottom, top, color=style["color"], linewidth=1, alpha=alpha)
        ax.plot(x[is_firm], y[is_firm], linewidth=1.5, **style)
        style.update(label=None, linestyle="", markerfacecolor="white", alpha=0.6)
        ax.plot(x[~is_firm], y[~is_firm], **style)
    is_positive = view.targets.get(rows["job"][0]) == "positive"
    names = ("P(class 1)", "Share of class 1") if is_positive else ("Confidence", "Accuracy")
    note = "both axes in log-odds" if is_logit else ""
    marks.finish(ax, names[0], f"{names[1]} (lines), share of rows (bars)", note=note)


def _draw_shares(ax: Axes, bins: pl.DataFrame, start: float, width: float, colour: str) -> None:
    """Draw each bin's share of the rows as a bar, in this part of the bin's width."""
    low, high, weight = marks.numbers(bins, "low", "high", "weight")
    is_logit, scale = bins["scheme"][0] == "logit", ax.xaxis.get_transform()
    if is_logit:
        low, high = scale.transform(np.clip([low, high], *ax.get_xlim()).ravel()).reshape(2, -1)
    left, right = (low + (high - low) * (0.05 + 0.9 * at) for at in (start, start + width))
    if is_logit:
        left, right = map(scale.inverted().transform, (left, right))
    within = ax.get_xaxis_transform() if is_logit else ax.transData
    ax.bar(
        left,
        weight / weight.sum(),
        right - left,
        align="edge",
        color=colour,
        alpha=0.25,
        transform=within,
    )


def _set_log_odds(ax: Axes, bins: pl.DataFrame) -> tuple[float, float]:
    """Put both axes in log-odds, around all bins that have rows. It returns their ends."""
    seen = np.ravel(marks.numbers(bins, "confidence", "accuracy"))
    seen = seen[(seen > 0) & (seen < 1)]
    odds = scipy.special.logit(seen if len(seen) else [0, 1]).clip(-LOG_ODDS_REACH, LOG_ODDS_REACH)
    least, most = scipy.special.expit([odds.min() - 1, odds.max() + 1])
    ax.set(xscale="logit", yscale="logit", xlim=(least, most), ylim=(least, most))
    for axis in ax.xaxis, ax.yaxis:
        axis.set_major_locator(LogitLocator(nbins=7))
        axis.set_major_formatter(FuncFormatter(lambda share, _: f"{100 * share:.6g}%"))
    ax.minorticks_off()
    return least, most


PICTURES = {
    "reliability": Picture(
        "Reliability",
        "A calibrated model lies on the diagonal; below it is overconfident. Upright lines are "
        f"intervals, and hollow points have under {_FEWEST_JOINED} rows.",
        _bins,
        _draw_diagram,
        _diagrams,
    ),
}
