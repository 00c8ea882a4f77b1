"""What a job keeps of its rows. Every part adds up, so any batches give the same summary.

`sums.py`, `levels.py` and `rows.py` have the three kinds of part, from the smallest to the largest.
"""

import enum
from dataclasses import dataclass, field

import numpy as np
import numpy.typing as npt
import polars as pl

from calsweep.keys import Floats, Keys
from calsweep.keys.counts import Grouped, Largest
from calsweep.read.columns import Codes, count_codes
from calsweep.summary.levels import MergedLevels
from calsweep.summary.rows import Calibrator, Rows
from calsweep.summary.sums import Sums


class Need(enum.IntEnum):
    """The least that a metric, calibrator or study can be computed from."""

    SUMS = 0
    LEVELS = 1
    ROWS = 2


@dataclass
class Sizes:
    """Of each slice of one slicing."""

    rows: npt.NDArray[np.int64]
    weight: Floats
    squares: Floats  # of its rows' weights
    units: Grouped | None  # with data.id: the weight of each unit in each slice

    @classmethod
    def of(cls, keys: Keys, codes: Codes, size: int, by_unit: bool) -> "Sizes":
        """Row i is in the slice codes[i]."""
        rows, weights, units = count_codes(codes, size), keys.weight, None
        if by_unit:
            frame = {
                "slice": codes,
                "unit": keys.unit,
                "weight": 1.0 if weights is None else weights,
            }
            units = Grouped(pl.DataFrame(frame), ["slice", "unit"], pl.sum("weight"))
        if weights is None:
            return cls(rows, rows.astype(float), rows.astype(float), units)
        weight, squares = (count_codes(codes, size, terms) for terms in (weights, weights**2))
        return cls(rows, weight, squares, units)


@dataclass
class SlicingSummary:
    sizes: Sizes
    sums: dict[tuple[str, Calibrator | None], Sums] = field(default_factory=dict)
    worst_nll: dict[Calibrator, Largest] = field(default_factory=dict)
    levels: dict[Calibrator, MergedLevels] = field(default_factory=dict)


@dataclass
class Summary:
    slicings: dict[int, SlicingSummary]
    rows: list[Rows]  # empty unless the plan keeps them
    dropped: int  # evaluated rows with a bad prediction
    dropped_unlabelled: int
    infinite_nll: dict[Calibrator, int]  # rows whose label has probability 0
