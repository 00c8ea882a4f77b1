"""The one protocol of statistics that merge."""

from collections.abc import Callable, Iterable
from typing import ClassVar, Self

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
from calsweep.stats.summary.sums import Summed

PerRow = Callable[[Plan, Batch, ScoredBatch, Calibrator], dict[str, Tensor]]
OfBatch = Callable[[Plan, Keys, ScoredBatch, Mask], Summary]


class Statistic:
    """What metrics are computed from.

    The class says what each batch adds to the job's `Summary`, in which every part merges by `+=`:
    over batches, threads, ranks and accumulators. An instance is the view of one slice.
    """

    keep: ClassVar[Keep] = Keep.SUMS
    # Columns [n] that it works out for `sums`, beside the scores and those that the input offers.
    per_row: ClassVar[PerRow | None] = None
    # The summary of a batch's chosen rows, for what is no sum of columns.
    of_batch: ClassVar[OfBatch | None] = None

    sample: Sample
    binning: Binning | None = None

    @classmethod
    def sums(cls, plan: Plan, calibrator: Calibrator) -> dict[str, Summed]:
        """Declare the columns that the kernels must sum by slice and bucket, under any names."""
        return {}

    @classmethod
    def views(cls, part: SliceView, calibrator: Calibrator) -> Iterable[Self]:
        """Give its views of one slice: as a rule one, or else one for each binning."""
        return [cls(part, calibrator)]  # type: ignore[call-arg]

    @classmethod
    def joint_views(cls, part: SliceView, calibrator: Calibrator) -> Iterable[Self]:
        """Give the views that can hold many slices at once, which `views` then leaves out."""
        return []

    @classmethod
    def is_joint(cls, plan: Plan) -> bool:
        """Whether all of its views are joint ones."""
        return False
