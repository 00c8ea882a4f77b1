"""Finding a bad batch while it can still be refused."""

import math

import numpy as np

from calsweep.batch import Batch
from calsweep.config.schema import Data
from calsweep.keys import Role
from calsweep.lazy import torch
from calsweep.monitor import Monitor
from calsweep.passes import Passes
from calsweep.plan import Plan
from calsweep.read.chunks import Chunk


def looks_bad(chunk: Chunk, data: Data) -> bool:
    """A quick look for NaN and for labels out of range. On a GPU it would have to wait."""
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
    """And not negative. Seen as unsigned, one look at the greatest tells both."""
    if numbers.dtype == np.int64:
        return bool(numbers.view(np.uint64).max() < classes)
    return bool(0 <= numbers.min() <= numbers.max() < classes)


def check_predictions(plan: Plan) -> None:
    """Raise for the first bad row, unless such rows are dropped. The plan has checked the keys."""

    def check(batch: Batch) -> None:
        batch.valid_rows(batch.stated_scores().invalid)

    if plan.config.data.invalid == "error":
        Passes(plan, plan.evaluated, Monitor()).fold([Role.EVALUATED, Role.FIT], check, "check")
