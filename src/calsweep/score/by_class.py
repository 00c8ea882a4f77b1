"""What classwise ECE keeps of all classes' probabilities, in memory that does not grow with them.

A row has only a few probabilities beyond the first bin. Those and its label's are kept as entries.
The others are in the first bin whatever the binning, so only their sums by slice are needed.
"""

import threading
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import numpy.typing as npt
import torch
from torch import Tensor

from calsweep import limits
from calsweep.config.schema import Config
from calsweep.grouping.bootstrap import Floats
from calsweep.grouping.slices import Slice, SliceName
from calsweep.read.keys import Keys
from calsweep.read.screen import Mask

_MOST_POOLED = 1 / 16  # replicates take the pooled probabilities to vary little


class Entries(NamedTuple):
    row: npt.NDArray[np.integer]  # ascending
    of_class: npt.NDArray[np.integer]
    probability: Floats
    is_label: Mask


@dataclass(frozen=True)
class ByClass:
    classes: int
    pooled: dict[SliceName, Floats]  # [classes], weighted sums
    rest: Floats  # [n], each row's pooled probability
    edge_slack: float
    _entries: Entries
    _starts: npt.NDArray[np.intp]  # [n + 1], where each row's entries begin

    def entries(self, where: Slice) -> Entries:
        """With rows numbered within the slice."""
        if where.rows is None:
            return self._entries
        starts = self._starts[where.rows]
        counts = self._starts[where.rows + 1] - starts
        row = np.arange(len(counts)).repeat(counts)
        places = np.arange(len(row)) + (starts - (counts.cumsum() - counts))[row]
        return Entries(row, *(column[places] for column in self._entries[1:]))


class Grouping:
    """Each row's slice under each way of slicing, which all calibrators share."""

    def __init__(self, keys: Keys, slices: Sequence[Slice], device: torch.device) -> None:
        self.names = [each.name for each in slices]
        codes: dict[str, npt.NDArray[np.int64]] = {}
        for number, each in enumerate(slices):
            if each.by not in codes:
                codes[each.by] = np.zeros(len(keys), np.int64)
            codes[each.by][each.members] = number
        self.codes = [torch.from_numpy(each).to(device) for each in codes.values()]
        self.weights = None if keys.weight is None else torch.from_numpy(keys.weight).to(device)
        self.rows, self.device = len(keys), device


class Collector:
    """Takes batches in any order, from any thread."""

    def __init__(self, grouping: Grouping, config: Config, is_vector: bool) -> None:
        self._grouping, self._lock = grouping, threading.Lock()
        self._least = 0.99 * min(_MOST_POOLED, 1 / max(config.binning.bins))
        # A binary score's other class has 1 − p, which rounding moves off the edge that p is on.
        self._edge_slack = 0 if is_vector else 1e-7 if config.binning.closed == "right" else -1e-7
        self._pooled = torch.zeros(
            (len(grouping.names), 0), dtype=torch.float64, device=grouping.device
        )
        self._rest = np.zeros(grouping.rows)
        self._batches: dict[int, Entries] = {}

    def add(self, at: slice, probabilities: Tensor, labels: Tensor, invalid: Tensor) -> None:
        kept = probabilities > self._least
        kept.scatter_(1, labels.long()[:, None], True)
        if invalid.any():
            kept &= ~invalid[:, None]
            probabilities = probabilities.masked_fill(invalid[:, None], 0)
        row, of_class = kept.nonzero().unbind(1)
        found = row + at.start, of_class, probabilities[row, of_class], of_class == labels[row]
        self._batches[at.start] = Entries(*(column.cpu().numpy() for column in found))

        small = probabilities.to(torch.float64, copy=True)
        small[row, of_class] = 0
        self._rest[at] = small.sum(1).cpu().numpy()
        if self._grouping.weights is not None:
            small *= self._grouping.weights[at, None]
        with self._lock:
            slices, classes = len(self._pooled), small.shape[1]
            if (more := classes - self._pooled.shape[1]) > 0:
                what = "classwise_ece: slices × classes"
                limits.enforce(slices * classes, limits.CLASS_SUMS, what, "Use fewer slices.")
                self._pooled = torch.nn.functional.pad(self._pooled, (0, more))
            for codes in self._grouping.codes:
                if slices == 1:
                    self._pooled[0, :classes] += small.sum(0)
                else:
                    self._pooled[:, :classes].index_add_(0, codes[at], small)

    def finish(self, dropped: Mask) -> ByClass:
        batches = (self._batches[start] for start in sorted(self._batches))
        row, of_class, probability, is_label = map(np.concatenate, zip(*batches, strict=True))
        row = ((~dropped).cumsum() - 1).astype(np.int32)[row]
        return ByClass(
            self._pooled.shape[1],
            dict(zip(self._grouping.names, self._pooled.cpu().numpy(), strict=True)),
            self._rest[~dropped],
            self._edge_slack,
            Entries(row, of_class.astype(np.int32), probability.astype(float), is_label),
            row.searchsorted(np.arange((~dropped).sum() + 1, dtype=np.int32)),
        )
