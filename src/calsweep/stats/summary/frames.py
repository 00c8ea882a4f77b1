"""A slicing's summary as flat frames, in which its slices can be renumbered, and stored.

Each frame has a column `group`, the number of a slice, and is named by a JSON list. These are in
an Accumulator's `state_dict`, so a change needs a new version of that.
"""

import json
from collections.abc import Mapping

import numpy as np
import polars as pl

from calsweep.core.arrays import Codes
from calsweep.data.keys.counts import ByUnit, Largest
from calsweep.stats.summary import Sizes, SlicingSummary
from calsweep.stats.summary.levels import Histogram, MergedLevels
from calsweep.stats.summary.rows import Calibrator
from calsweep.stats.summary.sums import Entries, Sums

Frames = dict[str, pl.DataFrame]
_ENDS = "minus least", "greatest"


def to_frames(part: SlicingSummary) -> Frames:
    sizes, group = part.sizes, np.arange(len(part.sizes.rows))
    columns = {"group": group, "rows": sizes.rows, "weight": sizes.weight, "squares": sizes.squares}
    if sizes.closed is not None:
        columns |= dict(zip(("units", "unit_squares", "unit_cubes"), sizes.closed, strict=True))
    frames: dict[tuple[object, ...], pl.DataFrame] = {("sizes",): pl.DataFrame(columns)}
    if sizes.units:
        frames["units",] = sizes.units.frame()
    if part.by_unit:
        frames["by_unit",] = part.by_unit.frame()
    for (name, calibrator), sums in part.sums.items():
        *places, terms = sums.all_entries()
        columns = dict(zip(("group", "cell", "bucket"), places, strict=True))
        columns |= {f"term {number}": term for number, term in enumerate(terms)}
        frames["sums", calibrator, name, sums.buckets] = pl.DataFrame(columns)
    for calibrator, worst in part.worst_nll.items():
        frames["worst_nll", calibrator] = pl.DataFrame({"group": group, "nll": worst.values})
    for (name, calibrator), extremes in part.extremes.items():
        ends = dict(zip(_ENDS, extremes.values, strict=True))
        frames["extremes", calibrator, name] = pl.DataFrame({"group": group, **ends})
    for calibrator, levels in part.levels.items():
        for name, histogram in vars(levels).items():
            key = "levels", calibrator, name, tuple(histogram.keys), histogram.most
            frames[key] = histogram.stored()
    return {json.dumps(name): frame for name, frame in frames.items()}


def from_frames(frames: Mapping[str, pl.DataFrame], groups: int) -> SlicingSummary:
    """Undo `to_frames`. Adding to the result leaves the frames unchanged."""

    def by_group(frame: pl.DataFrame, name: str, absent: float = 0) -> np.ndarray:
        present = frame[name].to_numpy()
        values = np.full(groups, absent, present.dtype)
        values[frame["group"].to_numpy()] = present
        return values

    sizes, units = frames['["sizes"]'], frames.get('["units"]')
    rows, weight, squares, *closed = (by_group(sizes, name) for name in sizes.columns[1:])
    by_unit = None if units is None else ByUnit(units)
    unit_sizes = np.array(closed) if closed else None
    part = SlicingSummary(Sizes(rows, weight, squares, by_unit, unit_sizes))
    histograms: dict[Calibrator, dict[str, Histogram]] = {}
    for name, frame in frames.items():
        match json.loads(name):
            case "sums", of, name, buckets:
                group, cell, bucket = frame[:, :3].cast(pl.Int64).to_numpy().T
                terms = np.array([term.to_numpy() for term in frame[:, 3:]])
                sums = Sums.of_entries(Entries(group, cell, bucket, terms), groups, buckets)
                part.sums[name, of and Calibrator(*of)] = sums
            case ["by_unit"]:
                part.by_unit = ByUnit(frame)
            case "worst_nll", of:
                part.worst_nll[Calibrator(*of)] = Largest(by_group(frame, "nll", -np.inf))
            case "extremes", of, name:
                ends = np.array([by_group(frame, end, -np.inf) for end in _ENDS])
                part.extremes[name, Calibrator(*of)] = Largest(ends)
            case "levels", of, name, keys, most:
                histogram = Histogram.restored(frame, keys, groups, most)
                histograms.setdefault(Calibrator(*of), {})[name] = histogram
    part.levels = {calibrator: MergedLevels(**both) for calibrator, both in histograms.items()}
    return part


def renumbered(part: SlicingSummary, codes: Codes, groups: int, turn: int = 0) -> SlicingSummary:
    """Copy it with slice i as slice codes[i] of `groups`, and the buckets rotated by `turn`."""
    frames = to_frames(part)
    buckets = max((sums.buckets for sums in part.sums.values()), default=1)
    for name, frame in frames.items():
        frames[name] = frame.with_columns(group=codes[frame["group"].to_numpy()])
        kind, *details = json.loads(name)
        if turn and "bucket" in frame.columns:
            count = details[-1] if kind == "sums" else buckets
            frames[name] = frames[name].with_columns((pl.col("bucket") + turn % count) % count)
    return from_frames(frames, groups)
