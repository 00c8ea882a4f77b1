"""What a job keeps of its rows. Every part adds up, so any batches give the same summary.

`sums.py`, `levels.py` and `rows.py` have the three kinds of part, from the smallest to the largest.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import numpy.typing as npt

from calsweep.core.arrays import Floats
from calsweep.core.errors import counted
from calsweep.data.keys.counts import ByUnit, Largest
from calsweep.data.keys.slices import Slicing
from calsweep.io.read.source import Source
from calsweep.kernels import errors
from calsweep.kernels.tables import FAR, Faults
from calsweep.stats.summary.levels import MergedLevels
from calsweep.stats.summary.rows import Calibrator, Rows, SumsKey
from calsweep.stats.summary.sums import Sums

# Under data.judge: all rows, with its verdicts for their outcomes; and the rows with a true label
# that it calls right, and wrong.
ALL, APPROVED, NOT_APPROVED = STRATA = "all", "approved", "rejected"


class FarLabels(NamedTuple):
    rows: int
    first: int  # its number in the source

    @classmethod
    def of(cls, faults: Faults) -> FarLabels | None:
        return cls(faults.far, faults.first_far) if faults.far else None

    def __iadd__(self, other: FarLabels) -> FarLabels:  # type: ignore[misc,override]
        return FarLabels(self.rows + other.rows, min(self.first, other.first))

    def warning(self, source: Source) -> str:
        file, row = source.locate(self.first)
        return (
            f"{file}, row {row} (counting from 0): the label's log-probability is below -{FAR}. "
            f"That holds for {counted(self.rows, 'row')}, which can swamp the NLL and a fit. "
            "Set data.clip, as in data.clip=1e-6, to limit what one row can weigh."
        )


class ConfidentErrors(NamedTuple):
    keys: errors.Keys  # [models, a few], descending

    def __iadd__(self, other: ConfidentErrors) -> ConfidentErrors:  # type: ignore[misc,override]
        return ConfidentErrors(errors.greatest(self.keys, other.keys))


@np.errstate(over="ignore")  # see Sample.heavy_weight
def powers(weights: Floats) -> tuple[Floats, Floats, Floats]:
    """Return what `Sizes.unit_sizes` sums of the units' weights: 1, W² and W³."""
    return (weights > 0).astype(float), weights**2, weights**3


@dataclass
class Sizes:
    """The rows, weight and units of each slice of one slicing."""

    rows: npt.NDArray[np.int64]
    weight: Floats
    squares: Floats  # of its rows' weights
    units: ByUnit | None  # with data.id: the weight of each unit in each slice
    # `unit_sizes`, in place of `units` once no unit can grow. Neither is there for plain rows.
    closed: Floats | None = None

    @classmethod
    def empty(cls, slices: int) -> Sizes:
        return cls(np.zeros(slices, np.int64), np.zeros(slices), np.zeros(slices), None)

    def unit_sizes(self) -> Floats:
        """Count each slice's units, and sum their weights' squares and cubes: [3, slices]."""
        if not self.units:
            plain = [self.rows, self.squares, self.squares]
            return np.array(plain) if self.closed is None else self.closed
        totals = np.zeros((3, len(self.rows)))
        for frame in self.units.frames():
            codes, weights = frame["group"].to_numpy(), frame["weight"].to_numpy()
            totals += [np.bincount(codes, terms, len(self.rows)) for terms in powers(weights)]
        return totals


@dataclass
class SlicingSummary:
    sizes: Sizes
    sums: dict[SumsKey, Sums] = field(default_factory=dict)
    worst_nll: dict[Calibrator, Largest] = field(default_factory=dict)
    extremes: dict[tuple[str, Calibrator], Largest] = field(default_factory=dict)  # see own.py
    levels: dict[Calibrator, MergedLevels] = field(default_factory=dict)
    by_unit: ByUnit | None = None  # of the models in a gated loop: see engine/unit_accuracy.py


@dataclass
class Summary:
    slicings: dict[int, SlicingSummary] = field(default_factory=dict)
    rows: list[Rows] = field(default_factory=list)  # empty unless the plan keeps them
    dropped: int = 0  # evaluated rows with a bad prediction
    dropped_unlabelled: int = 0
    infinite_nll: dict[Calibrator, int] = field(default_factory=dict)  # rows of probability 0
    far: FarLabels | None = None
    warnings: list[str] = field(default_factory=list)  # of a loop's first rows, which are gone
    strata: dict[str, Summary] = field(default_factory=dict)  # by the names in STRATA
    periods: Summary | None = None  # under the study monitor: see stats/periods.py
    lacks_log_odds: int = 0  # of its parts, those from a state that was summed without such bins
    errors: ConfidentErrors | None = None

    @property
    def graded(self) -> Summary:
        """The summary of all rows with an outcome, even if that is only a judge's verdict."""
        return self.strata.get(ALL, self)

    @classmethod
    def empty(cls, slicings: Sequence[Slicing]) -> Summary:
        return cls({one.number: SlicingSummary(Sizes.empty(len(one))) for one in slicings})
