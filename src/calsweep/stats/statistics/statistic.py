"""The one protocol of statistics that merge."""

import copy
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, ClassVar, Self

from calsweep.core.arrays import Mask
from calsweep.core.lazy import Tensor
from calsweep.core.needs import Keep
from calsweep.data.batch import Batch
from calsweep.data.keys import Keys
from calsweep.stats.binning import Binning
from calsweep.stats.plan import Plan
from calsweep.stats.statistics.sample import Sample
from calsweep.stats.statistics.view import SliceView
from calsweep.stats.summary import Summary
from calsweep.stats.summary.rows import Calibrator, ScoredBatch
from calsweep.stats.summary.sums import Cells

# Beside the plan, the batch and its scores, it is given what the studies have learned, by name.
PerRow = Callable[[Plan, Batch, ScoredBatch, Calibrator, Mapping[str, Any]], dict[str, Tensor]]
OfBatch = Callable[[Plan, Keys, ScoredBatch, Mask], Summary]


class Statistic:
    """What metrics and studies are computed from.

    The class says what each batch adds to the job's `Summary`, in which every part merges by `+=`:
    over batches, threads, ranks and accumulators. An instance is the view of one slice.
    """

    # Of its sums, if kernels are to sum its `columns` by slice, cell and bucket. States store it.
    name: ClassVar[str | None] = None
    is_shared: ClassVar[bool] = False  # by all calibrators, as it depends on no score
    keep: ClassVar[Keep] = Keep.SUMS
    # Works out columns [n], beside the scores and those that the input offers.
    per_row: ClassVar[PerRow | None] = None
    # The summary of a batch's chosen rows, for what is no sum of columns.
    of_batch: ClassVar[OfBatch | None] = None

    binning: Binning | None = None
    param: float | None = None

    def __init__(self, part: SliceView, calibrator: Calibrator) -> None:
        self.sample: Sample = part.sample
        self.tally = part.tally(str(self.name), calibrator)

    def at_each(self, params: Iterable[float]) -> Iterator[Self]:
        """Copy this view for each `param`."""
        for param in params:
            view = copy.copy(self)
            view.param = param
            yield view

    @classmethod
    def columns(cls, plan: Plan) -> tuple[str, ...]:
        """Name the columns of `Scored` to sum, or "weight". The weights are summed in any case."""
        return ()

    @classmethod
    def cells_in(cls, plan: Plan, calibrator: Calibrator) -> Cells | None:
        """Say how a slice is parted for its sums, or give None if this job has none."""
        return Cells() if cls.name else None

    @classmethod
    def views(cls, part: SliceView, calibrator: Calibrator) -> Iterable["Statistic"]:
        """Give its views of one slice: as a rule one, or else one for each binning."""
        return [cls(part, calibrator)]

    @classmethod
    def joint_views(cls, part: SliceView, calibrator: Calibrator) -> Iterable[Self]:
        """Give the views that can hold many slices at once, which `views` then leaves out."""
        return []

    @classmethod
    def is_joint(cls, plan: Plan) -> bool:
        """Whether all of its views are joint ones."""
        return False


class JointStatistic(Statistic):
    """A statistic with one view, which can hold many slices at once."""

    @classmethod
    def views(cls, part: SliceView, calibrator: Calibrator) -> Iterable[Self]:
        return []

    @classmethod
    def joint_views(cls, part: SliceView, calibrator: Calibrator) -> Iterable[Self]:
        return [cls(part, calibrator)]

    @classmethod
    def is_joint(cls, plan: Plan) -> bool:
        return True
