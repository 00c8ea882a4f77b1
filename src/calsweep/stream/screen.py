"""Finding a bad batch while it can still be refused."""

import math
from collections.abc import Callable

import numpy as np

from calsweep.core.arrays import fetch
from calsweep.core.errors import InputError
from calsweep.core.lazy import Tensor, torch
from calsweep.core.monitor import Monitor
from calsweep.core.settings import Config, Data
from calsweep.data.batch import Batch
from calsweep.data.keys import Role
from calsweep.data.kinds import choose_kind
from calsweep.data.kinds.misread import FEWEST_ROWS
from calsweep.data.passes import Passes
from calsweep.io.read.chunks import Chunk
from calsweep.io.read.memory import MemorySource
from calsweep.stats.plan import Plan

_MOST_VALUES = 1 << 12  # that are looked at, beyond the fewest rows


def looks_bad(chunk: Chunk, data: Data) -> bool:
    """Look quickly for NaN and for labels out of range; not on a GPU, where it would wait."""
    values, labels = chunk.predictions, chunk.columns.get(data.label)
    if data.invalid == "drop" or values is None or values.device.type != "cpu":
        return False
    counts, classes = np.True_, chunk.classes
    if isinstance(labels, torch.Tensor) and labels.device.type == "cpu" and not data.classes:
        numbers = (labels.double() if labels.is_floating_point() else labels).numpy()
        are_classes = chunk.role != "confidence" and numbers.ndim == 1
        if are_classes and not _are_below(numbers, classes):
            counts = numbers != data.ignore_label
            if (counts & ~((numbers >= 0) & (numbers < classes))).any():
                return True
    if chunk.reduction:
        return bool((np.isnan(values.numpy()[:, 0]) & counts).any())
    # torch's threads would go on spinning beside the next kernel's. numpy is slow on halves.
    if (values if values.itemsize < 4 else values.numpy()).max() < math.inf:
        return False
    return bool((~(values.reshape(len(values), -1).amax(1) < math.inf).numpy() & counts).any())


def _are_below(numbers: np.ndarray, classes: int) -> bool:
    """Whether all are below `classes`, and none is negative."""
    if numbers.dtype == np.int64:  # seen as unsigned, one look at the greatest tells both
        return bool(numbers.view(np.uint64).max() < classes)
    return bool(0 <= numbers.min() <= numbers.max() < classes)


def check_predictions(plan: Plan) -> None:
    """Raise for the first bad row, unless such rows are dropped. The plan has checked the keys."""

    def check(batch: Batch) -> None:
        batch.valid_rows(batch.stated_scores().invalid)

    if not plan.drops_invalid:
        Passes(plan, plan.evaluated, Monitor()).fold([Role.EVALUATED, Role.FIT], check, "check")


class FirstRows:
    """Refuses predictions that look like another kind. A loop's job may never see them."""

    def __init__(self, way_out: str) -> None:
        self._way_out = way_out
        self._rows: Tensor | None = None  # those so far, while they are too few
        self._has_enough = False

    def check(self, chunk: Chunk, config_for: Callable[[Chunk], Config]) -> None:
        """Look at a batch's first rows. Once there have been enough, a GPU is not waited for."""
        earlier, values = self._rows, chunk.predictions
        if values is None or self._has_enough:
            return
        rows = fetch(values[: _MOST_VALUES // values[0].numel() + FEWEST_ROWS]).clone()
        if earlier is not None and earlier.shape[1:] == rows.shape[1:]:
            rows = torch.cat([earlier, rows])
        config = config_for(chunk)
        if not (config.data.multilabel or config.origins.has_typed_role(chunk.role)):
            kind = choose_kind(MemorySource(chunk.layout(), []), config)
            if found := kind.misreading(rows):
                raise InputError(
                    f"`{chunk.role}` {found.sign}. {found.way_out}. If it is read rightly, "
                    f"{self._way_out.format(role=chunk.role)}."
                )
        self._has_enough = len(rows) >= FEWEST_ROWS
        self._rows = None if self._has_enough else rows
