"""Batches of a source's predictions, matched with their keys and screened for bad rows."""

import math
from collections.abc import Callable
from typing import NamedTuple, TypeVar

import numpy as np
import numpy.typing as npt
import torch
from torch import Tensor

from calsweep import limits
from calsweep.config.schema import Config
from calsweep.errors import InputError
from calsweep.monitor import Monitor
from calsweep.read import stream
from calsweep.read.forms import form_of
from calsweep.read.keys import Keys
from calsweep.read.labels import label_columns
from calsweep.read.layout import Layout, check_classes
from calsweep.read.screen import MEND_OR_DROP, Mask, bad_row
from calsweep.read.source import Block, Source

Result = TypeVar("Result")


class Batch(NamedTuple):
    at: slice  # of the keys that are being scanned
    prepared: Tensor  # see Form.prepare
    labels: Tensor


class Predictions:
    def __init__(
        self, source: Source, layout: Layout, config: Config, device: torch.device, cache_bytes: int
    ) -> None:
        self.source, self.layout, self.device = source, layout, device
        self.form = form_of(layout, config.data)
        self.stored_dtype = source.dtype_of(layout.columns)
        self._lengths = {layout.classes} if layout.classes else set()  # the extremes met so far
        self._config = config
        self.stream = stream.Stream(source.pieces(layout.columns, stream.BLOCK_BYTES), cache_bytes)
        if layout.classes is None:
            self._check_mean_length()

    @property
    def classes(self) -> int:
        return max(self._lengths, default=0)

    @property
    def is_ragged(self) -> bool:
        return len(self._lengths - {0}) > 1

    def scan(
        self,
        keys: Keys,
        visit: Callable[[Batch], tuple[Result, Tensor]],
        monitor: Monitor,
        task: str,
        *,
        again: bool = False,
    ) -> tuple[list[Result], Mask]:
        """Visit the keys' rows in batches, in parallel. Gives the results, and the dropped rows.

        `visit` gives a result and the rows that it found invalid.
        """
        advance = monitor.task(task, len(keys))
        dropped = np.zeros(len(keys), np.bool_)

        def on_block(block: Block) -> list[Result]:
            bounds = np.array([block.start, block.start + len(block.values)], np.int32)
            at = slice(*keys.row.searchsorted(bounds).tolist())
            if at.start == at.stop:
                return []
            values, lengths = _select(block, keys.row[at])
            met = [self._width(values)] if lengths is None else [lengths.min(), lengths.max()]
            self._lengths.update(map(int, met))
            result, invalid = visit(self._batch(at, values, lengths, keys.label[at]))
            dropped[at] = invalid.cpu().numpy()
            if dropped[at].any():
                self._refuse_unless_dropping(keys, at, dropped[at], values, lengths)
            advance(len(values))
            return [result]

        results = self.stream.scan(keys.row, on_block, again=again)
        if dropped.any():
            self._refuse_labels_from_one(keys, self.classes)
        return [result for some in results for result in some], dropped

    def check_classes(self) -> None:
        check_classes(self.classes, self.layout, self.source, self._config)

    def _check_mean_length(self) -> None:
        """Lists of one are a common slip, which would otherwise be reported as a bad label."""
        size = sum(piece.size for piece in self.stream.pieces)
        mean = size / self.stored_dtype.itemsize / self.source.rows
        if mean <= 1 or mean > limits.CLASSES:
            check_classes(math.ceil(mean), self.layout, self.source, self._config)

    def _width(self, values: Tensor) -> int:
        return values.shape[1] if values.ndim == 2 else 2

    def _batch(
        self,
        at: slice,
        values: Tensor,
        lengths: npt.NDArray[np.int32] | None,
        labels: npt.NDArray[np.int32],
    ) -> Batch:
        classes = self._width(values) if lengths is None else lengths
        unfit = (labels < 0) | (labels >= classes)
        if self.layout.positive and self.layout.classes is None:
            unfit |= classes != 2
        values = values.to(self.device)
        if unfit.any():
            # Kernels take only labels in range. NaN makes them flag the row instead.
            labels, values = np.where(unfit, np.int32(0), labels), values.clone()
            values[torch.from_numpy(unfit)] = math.nan
        if values.ndim == 2 and values.shape[1] == 1:
            values = torch.nn.functional.pad(values, (0, 1), value=-math.inf)
            lengths = np.ones(len(values), np.int32)
        on_device = None if lengths is None else torch.from_numpy(lengths).to(self.device)
        return Batch(
            at, self.form.prepare(values, on_device), torch.from_numpy(labels).to(self.device)
        )

    def _refuse_unless_dropping(
        self,
        keys: Keys,
        at: slice,
        invalid: Mask,
        values: Tensor,
        lengths: npt.NDArray[np.int32] | None,
    ) -> None:
        first = int(invalid.argmax())
        classes = self._width(values) if lengths is None else int(lengths[first])
        if self.layout.positive and classes > 2:
            check_classes(classes, self.layout, self.source, self._config)
        if self._config.data.invalid == "drop":
            return
        row, label = int(keys.row[at][first]), int(keys.label[at][first])
        if classes and not 0 <= label < classes:
            self._refuse_labels_from_one(keys, classes)
            raise self._bad_label(
                row,
                f"the label {label} is outside 0..{classes - 1}, as the row has {classes} classes. "
                f"If labels are numbered otherwise, list them in data.classes; if {label} marks "
                f"rows to skip, set data.ignore_label={label}; or use data.invalid=drop.",
            )
        prediction = values[first][:classes] if values.ndim == 2 else values[first]
        columns = self.layout.columns
        column = columns[int((~prediction.isfinite()).int().argmax()) if len(columns) > 1 else 0]
        if self.layout.positive and classes == 1:
            complaint = f"data.target=positive needs 2 classes, and the row has 1. {MEND_OR_DROP}"
        elif classes:
            complaint = self.form.explain(prediction)
        else:
            complaint = f"the prediction is null or empty. {MEND_OR_DROP}"
        raise bad_row(self.source, column, row, complaint)

    def _refuse_labels_from_one(self, keys: Keys, classes: int) -> None:
        """Also under `drop`, which would lose the last class and misread all the others."""
        if keys.label.min() == 1 and keys.label.max() == classes:
            listed = (
                ",".join(map(str, range(1, classes + 1))) if classes <= 12 else f"1,2,...,{classes}"
            )
            raise self._bad_label(
                int(keys.row[keys.label.argmax()]),
                f"the labels run 1..{classes}, but classes are numbered 0..{classes - 1}. Subtract "
                f"1 from them, or set 'data.classes=[{listed}]'.",
            )

    def _bad_label(self, row: int, complaint: str) -> InputError:
        column = next(iter(label_columns(self.layout, self._config.data).values()))
        return bad_row(self.source, column, row, complaint)


def _select(
    block: Block, rows: npt.NDArray[np.int32]
) -> tuple[Tensor, npt.NDArray[np.int32] | None]:
    first, stop = int(rows[0]) - block.start, int(rows[-1]) - block.start + 1
    if stop - first == len(rows):
        return block.values[first:stop], None if block.lengths is None else block.lengths[
            first:stop
        ]
    local = rows - np.int32(block.start)
    values = block.values.index_select(0, torch.from_numpy(local).to(block.values.device))
    return values, None if block.lengths is None else block.lengths[local]
