"""What measuring gives: figures, and the rows of a study's own tables."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from calsweep.data.keys.slices import Slice
from calsweep.stats.bootstrap import Bootstrap
from calsweep.stats.metrics.estimate import MetricValues
from calsweep.stats.statistics.sample import Sample
from calsweep.stats.summary.rows import Calibrator

_MOST_CODES, _MOST_CALIBRATORS = 1 << 20, 1 << 12

# Measures one metric of a slice again, from the same summary and under a stricter bootstrap.
Remeasure = Callable[[Slice, str, Bootstrap], MetricValues]


class Figures(NamedTuple):
    """The values of one slice under one calibrator, or of several with an array for each value."""

    where: Slice | Sequence[Slice]
    calibrator: Calibrator
    values: MetricValues
    sample: Sample | None = None  # without it, each value must state its rows
    again: Remeasure | None = None
    place: int | None = None  # the calibrator's, within its slice; None for the table's end
    always_binds: bool = False  # if it belongs to no calibrator that gate.calibrator could choose
    # If the values say how much worse than the baseline: by metric, the share that either lacks.
    unpaired: Mapping[str, float] | None = None
    is_of_periods: bool = False  # then no rule applies


class OwnRows(NamedTuple):
    """Rows for one of a study's own tables, as `TableRows.add` takes them."""

    table: str
    columns: dict[str, Any]


def key_columns(
    where: Slice | Sequence[Slice], calibrator: Calibrator, place: int | None = None
) -> dict[str, Any]:
    """Return the columns that every row on these slices starts with, and its `order`."""
    first = where if isinstance(where, Slice) else where[0]
    if isinstance(where, Slice):
        columns: dict[str, Any] = {"model": where.model, "slice": where.value}
        code: Any = where.code
    else:
        values = np.array([one.value for one in where], object)
        columns = {"model": np.array([one.model for one in where]), "slice": values}
        code = np.array([one.code for one in where])
    start = (first.slicing * _MOST_CODES + code) * _MOST_CALIBRATORS
    return columns | {
        "slice_by": first.by,
        "calibrator": calibrator.name,
        "fixed_t": calibrator.fixed_t,
        "order": math.inf if place is None else start + place,
    }
