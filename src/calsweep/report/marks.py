"""The few kinds of mark that pictures are made of, in one palette."""

import os
from collections.abc import Sequence
from typing import Any

import numpy as np
import polars as pl
from matplotlib.axes import Axes
from matplotlib.dates import AutoDateLocator, ConciseDateFormatter
from matplotlib.ticker import MaxNLocator

from calsweep.core.messages import printable

# Okabe and Ito's, which stay apart under colour blindness. Markers differ too, for print.
PALETTE = "#D55E00", "#0072B2", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000"
GREY, FAINT = "#666666", "#C8C8C8"
MOST_ROWS, MOST_LINES = 16, 6
LINE_LENGTH = 26  # of a label, which has two lines at most

_MARKERS = "osD^vPX<>*"
_DASHED, _DOTTED = (0, (4, 2)), (0, (1, 1.5))
_DASHES: Any = "-", _DASHED, _DOTTED, "-.", (0, (8, 2)), (0, (3, 1, 1, 1, 1, 1)), (0, (1, 4))
_CALIBRATORS = (
    *("uncalibrated", "temperature", "isotonic", "vector", "platt", "beta", "histogram"),
    *("matrix", "dirichlet", "best"),
)
_CONTEXT, _MOST_MARKERS, _MOST_FAINT = 8, 25, 60


def plain(text: object) -> str:
    """Make a label of users' text: no mathematics, no control codes, and not too long."""
    words = printable(str(text))
    if len(words) > 2 * LINE_LENGTH:
        words = f"{words[: LINE_LENGTH - 1]}…{words[-LINE_LENGTH:]}"
    if len(words) > LINE_LENGTH:
        fits = range(max(1, len(words) - LINE_LENGTH - 6), min(len(words), LINE_LENGTH + 6))
        merit = {",": 2, "/": 1, "-": 1, "_": 1, " ": 1}  # of a break after each
        at = max(fits, key=lambda at: (merit.get(words[at - 1], 0), -abs(2 * at - len(words))))
        words = f"{words[:at].rstrip()}\n{words[at:].lstrip()}"
    # A legend would leave out a label that starts with an underscore.
    return (" " if words.startswith("_") else "") + words.replace("$", r"\$")


def _without_shared_ends(names: Sequence[str]) -> list[str]:
    """Shorten names that are too long by what they all share, and not by what differs."""
    if len(names) < 2 or max(map(len, names)) <= 2 * LINE_LENGTH:
        return list(names)
    start = max(0, len(os.path.commonprefix(list(names))) - _CONTEXT)
    end = max(0, len(os.path.commonprefix([name[start:][::-1] for name in names])) - _CONTEXT)
    before, after = "…" if start else "", "…" if end else ""
    return [before + name[start : len(name) - end] + after for name in names]


def style_of(place: int, name: str) -> dict[str, Any]:
    """Choose the look of a series. A calibrator looks the same in every picture."""
    look = "temperature" if name == "sigma" else name  # they are never in one job
    place = _CALIBRATORS.index(look) if look in _CALIBRATORS else place % len(PALETTE)
    colour = PALETTE[place if place < len(PALETTE) else place - 4]  # not those of the usual three
    return {"color": colour, "marker": _MARKERS[place], "ms": 4.5, "label": plain(name)}


def numbers(rows: pl.DataFrame, *names: str) -> list[np.ndarray]:
    """Return these columns as floats of shape (rows,), with NaN for what cannot be drawn."""
    columns = (rows[name].cast(pl.Float64).to_numpy() for name in names)
    return [np.where(np.isfinite(column), column, np.nan) for column in columns]


def each_series(rows: pl.DataFrame, by: str = "series") -> list[tuple[str, pl.DataFrame]]:
    parts = rows.partition_by(by)
    return list(zip(_without_shared_ends([str(part[by][0]) for part in parts]), parts, strict=True))


def finish(ax: Axes, x: str, y: str, *, has_legend: bool = True, note: str = "") -> None:
    """Label the axes, and add the grid and the legend."""
    ax.set_xlabel(x + (f"\n({note})" if note else ""))
    ax.set_ylabel(y)
    ax.spines[["top", "right"]].set_visible(False)
    ax.grid(color="#EBEBEB")
    ax.set_axisbelow(True)
    _, labels = ax.get_legend_handles_labels()
    if has_legend and labels:
        columns = max(1, min(4, 52 // (max(map(len, labels)) + 6)))
        ax.legend(
            loc="lower right",
            bbox_to_anchor=(1, 1),
            ncols=columns,
            frameon=False,
            fontsize="small",
            borderaxespad=0.1,
            columnspacing=1.2,
            handletextpad=0.4,
        )


def bounds_by_row(ax: Axes, checks: pl.DataFrame, labels: list[str]) -> None:
    """Mark each row's own bound, where a forest's rows are not all held to the same."""
    shown = checks.filter(pl.col("label").is_in(labels)).unique(["label", "bound"])
    y = np.array([labels.index(label) for label in shown["label"]])
    ax.vlines(shown["bound"], y - 0.45, y + 0.45, "black", linewidth=0.8, label="its bound")


def forest(ax: Axes, rows: pl.DataFrame) -> str:
    """Draw a row for each `label`, with an interval for each `series`. Say what is left out."""
    labels = rows["label"].unique(maintain_order=True).to_list()
    shown = labels[:MOST_ROWS]
    series = each_series(rows.filter(pl.col("label").is_in(shown)))
    for place, (name, points) in enumerate(series):
        offset = (place - (len(series) - 1) / 2) * min(0.28, 0.8 / len(series))
        y = np.array([shown.index(label) for label in points["label"]]) + offset
        value, low, high = numbers(points, "value", "ci_low", "ci_high")
        style = style_of(place, name)
        ax.hlines(y, low, high, color=style["color"], linewidth=1.6)
        ax.plot(value, y, linestyle="", **style)
        for at in y[points["value"].is_infinite().fill_null(False).to_numpy()]:
            colour, edge = style["color"], ax.get_yaxis_transform()
            ax.text(0.99, at, "infinite", color=colour, transform=edge, ha="right", va="center")
    ax.set_yticks(range(len(shown)), list(map(plain, _without_shared_ends(shown))))
    ax.set_ylim(len(shown) - 0.5, -0.5)
    ax.tick_params(axis="y", length=0)
    ax.xaxis.set_major_locator(MaxNLocator(5, steps=[1, 2, 5, 10]))
    return f"the worst {len(shown)} of {len(labels):,}" if len(labels) > len(shown) else ""


def lines(ax: Axes, rows: pl.DataFrame, x: str, is_joined: bool = True) -> str:
    """Draw a line for each `series`, with its interval as a band. Later ones are faint."""
    series = each_series(rows)
    for place, (name, points) in enumerate(series[: MOST_LINES + _MOST_FAINT]):
        at, value, low, high = numbers(points.sort(x), x, "value", "ci_low", "ci_high")
        if place >= MOST_LINES:
            ax.plot(at, value, color=FAINT, linewidth=0.6, zorder=1)
            continue
        style = style_of(place, name)
        every = 1 + len(at) // _MOST_MARKERS
        ax.plot(at, value, linewidth=1.5 if is_joined else 0, markevery=every, **style)
        if len(at) > 1 and is_joined:
            ax.fill_between(at, low, high, color=style["color"], alpha=0.14, linewidth=0)
        else:
            ax.vlines(at, low, high, color=style["color"])
    return _end_lines(ax, rows, x, len(series))


def curves(ax: Axes, rows: pl.DataFrame) -> str:
    """Draw a line over `x` for each `series`. The legend has each `colour` and `dashes` once."""
    colours, dashes = (rows[name].unique(maintain_order=True) for name in ("colour", "dashes"))
    is_single, series = len(colours) == 1, rows.partition_by("series")
    shown = colours[:MOST_LINES].to_list()
    is_repeated = len(series) > rows.n_unique(["colour", "dashes"])
    looks: dict[tuple[str, str], dict[str, Any]] = {
        (colour, name): style_of(at if is_single else place, name if is_single else "")
        | {"linestyle": _DASHES[at % len(_DASHES)], "linewidth": 1 if is_repeated else 1.5}
        for place, colour in enumerate(shown)
        for at, name in enumerate(dashes)
    }
    for points in series[: MOST_LINES * _MOST_FAINT]:
        x, value, low, high = numbers(points.sort("x"), "x", "value", "ci_low", "ci_high")
        look = looks.get((points["colour"][0], points["dashes"][0]))
        if look is None:
            ax.plot(x, value, color=FAINT, linewidth=0.6, zorder=1)
            continue
        look = dict(look, label=None, marker="o" if len(x) == 1 else "")
        ax.plot(x, value, **look)
        alpha = 0.14 * min(1, len(looks) / len(series))
        ax.fill_between(x, low, high, color=look["color"], alpha=alpha, linewidth=0)
    if not is_single:
        for colour, name in zip(shown, _without_shared_ends(shown), strict=True):
            ax.plot([], [], color=looks[colour, dashes[0]]["color"], label=plain(name))
    if is_single or len(dashes) > 1:
        for name in filter(None, dashes):
            look = dict(looks[shown[0], name], label=plain(name), marker="")
            ax.plot([], [], **look if is_single else dict(look, color=GREY))
    return _end_lines(ax, rows, "x", len(colours))


def _end_lines(ax: Axes, rows: pl.DataFrame, x: str, count: int) -> str:
    """Give whole numbers whole ticks, and say which of the `count` lines are in colour."""
    if (numbers(rows, x)[0] % 1 == 0).all():
        ax.xaxis.set_major_locator(MaxNLocator(6, steps=[1, 2, 5, 10], integer=True, min_n_ticks=1))
    return f"in colour, the worst {MOST_LINES} of {count:,}" if count > MOST_LINES else ""


def date_ticks(ax: Axes) -> None:
    locator = AutoDateLocator(minticks=2, maxticks=7)  # type: ignore[no-untyped-call]
    ax.xaxis.set_major_locator(locator)
    ax.xaxis.set_major_formatter(ConciseDateFormatter(locator))  # type: ignore[no-untyped-call]


def zero(ax: Axes, *, is_upright: bool) -> None:
    (ax.axvline if is_upright else ax.axhline)(0, color=GREY, linewidth=1, zorder=1.5)
