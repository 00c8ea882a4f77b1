"""Every picture by its name, onto a caller's axis or as an image for the page."""

import base64
import dataclasses
import io
import warnings
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import matplotlib.style
import polars as pl
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from calsweep.core.errors import InputError, listing, suggestion
from calsweep.io.read.columns import text_of
from calsweep.io.results.frames import Results
from calsweep.report import marks, of_calibration, of_forecasts, of_studies, over_time, reliability
from calsweep.report.averages import averaged
from calsweep.report.picture import Choice, Picture
from calsweep.report.view import View, as_list, chosen
from calsweep.report.words import spelled, title

PICTURES = over_time.PICTURES | reliability.PICTURES | of_forecasts.PICTURES
PICTURES |= of_calibration.PICTURES | of_studies.PICTURES

_INCHES_WIDE, _INCHES_HIGH = 5.0, 3.7
# Text stays text, so that a browser draws any script, and ids do not change from run to run.
_FOR_THE_PAGE: Any = {"svg.fonttype": "none", "svg.hashsalt": "calsweep", "font.size": 10}


class Image(NamedTuple):
    name: str
    title: str
    reading: str  # how to read it, under the first of its kind alone
    address: str
    is_lead: bool  # a curve over time or over a sweep, which comes before all else
    who: str | None


def plot(
    results: Results,
    name: str,
    ax: Axes | None,
    choice: Choice,
    over: Any,
    where: Mapping[str, Any],
) -> Axes:
    if name not in PICTURES:
        hint = suggestion(name, PICTURES)
        raise InputError(f"There is no plot {name!r}.{hint} They are {listing(PICTURES)}.")
    where, over = _in_columns_of_metrics(results, where), as_list(over or ())
    if over:
        if name in ("reliability", "differences", "periods", *of_forecasts.PICTURES):
            raise InputError(f"The plot {name!r} has no means. Choose one, as with {over[0]}=.")
        metrics = chosen(results.metrics, where)
        if len(metrics):
            results = averaged(dataclasses.replace(results, metrics=metrics), over)
            where = {key: where[key] for key in where if key not in ("job", "source", *over)}
    view = View(results, where)
    known = view.metrics["metric"].unique(maintain_order=True).to_list()
    if choice.metric not in (None, *known):
        raise InputError(f"These results have no {choice.metric!r}. They have {listing(known)}.")
    rows = PICTURES[name].rows(view, choice)
    if rows.is_empty():
        others = [other for other, one in PICTURES.items() if len(one.rows(view, Choice()))]
        raise InputError(
            f"These results have nothing for the plot {name!r}. Check the metric, and that its "
            f"study, slices or sweep ran. They have {listing(others)}."
        )
    if ax is None:
        from matplotlib import pyplot

        _, ax = pyplot.subplots(figsize=_size(rows), layout="constrained")
    PICTURES[name].draw(ax, rows, view)
    if over:
        note = marks.plain(f"mean ± SD over {', '.join(over)}")
        ax.set_xlabel(f"{ax.get_xlabel()}\n({note})")
    if rows["who"].n_unique() == 1 < len(view.worst_first):  # it has picked one
        ax.set_title(marks.plain(rows["who"][0]), loc="left", pad=20)
    return ax


def _in_columns_of_metrics(results: Results, where: Mapping[str, Any]) -> dict[str, Any]:
    """Turn a choice by a column of `jobs`, or by one that is sliced by, into one of `metrics`."""
    turned, jobs = dict(where), results.jobs
    for name in [name for name in where if name not in results.metrics.columns]:
        if name in results.metrics["slice_by"]:
            if turned.keys() & {"slice", "slice_by"}:
                raise InputError(f"{name}= chooses a slice. Leave out the other choice of one.")
            texts = [one if one is None else text_of(one) for one in as_list(turned.pop(name))]
            turned |= {"slice_by": name, "slice": texts}
        elif name in jobs.columns:
            jobs = chosen(jobs, {name: turned.pop(name), "job": turned.get("job", jobs["job"])})
            if jobs.filter(status="done").is_empty():
                raise InputError(f"No results have {name}={where[name]!r}.")
            turned["job"] = jobs["job"].to_list()
    return turned


def images(view: View) -> Iterator[Image]:
    """Draw every picture that the results have rows for."""
    for name, picture in PICTURES.items():
        reading = picture.reading
        for choice in picture.choices(view):
            rows = picture.rows(view, choice)
            if rows.is_empty() or not picture.is_telling(rows):
                continue
            heading = picture.title + (f": {choice.who}" if choice.who else "")
            if name == "differences":
                heading += f": {spelled(rows['metric'][0])}, by {choice.against}"
            if name == "sweep":
                heading = f"{title(view.headline)} by {choice.against}"
            if name == "periods":
                whose = choice.who if len(view.worst_first) > 1 else None
                parts = f"{title(str(choice.metric))} over time", whose, choice.against
                heading = ": ".join(filter(None, parts))
            is_lead = name == "periods" or (name == "sweep" and choice.against == view.sweep_key)
            address = _data_uri(picture, rows, view)
            yield Image(name, heading, reading, address, is_lead, choice.who)
            reading = ""


def _data_uri(picture: Picture, rows: pl.DataFrame, view: View) -> str:
    svg = io.BytesIO()
    with warnings.catch_warnings(), matplotlib.style.context(["default", _FOR_THE_PAGE]):
        warnings.filterwarnings("ignore", "Glyph .* missing|Matplotlib currently does not")
        figure = Figure(_size(rows), layout="constrained")
        picture.draw(figure.add_subplot(), rows, view)
        figure.savefig(svg, format="svg", metadata={"Date": None})
    return f"data:image/svg+xml;base64,{base64.b64encode(svg.getvalue()).decode()}"


def _size(rows: pl.DataFrame) -> tuple[float, float]:
    """Return a picture's width and height in inches. A forest grows with its rows."""
    if "label" not in rows.columns:
        return _INCHES_WIDE, _INCHES_HIGH
    series = min(rows["series"].n_unique(), len(marks.PALETTE))
    is_wrapped = max(map(len, rows["label"])) > marks.LINE_LENGTH
    of_a_row = max(0.13 + 0.07 * series, 0.36 if is_wrapped else 0)
    height = 1.3 + min(rows["label"].n_unique(), marks.MOST_ROWS) * of_a_row
    return _INCHES_WIDE, max(height, 2.2)
