"""Batches of a source's predictions, matched with their keys and screened for bad rows."""

import math
import os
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
from calsweep.read.faults import Faults
from calsweep.read.feed import Feed
from calsweep.read.forms import form_of
from calsweep.read.keys import Keys
from calsweep.read.layout import Layout, check_classes
from calsweep.read.screen import Mask
from calsweep.read.source import Block, Piece, Source
from calsweep.read.stream import Stream

Result = TypeVar("Result")


class Batch(NamedTuple):
    at: slice  # of the keys that are being scanned
    prepared: Tensor  # see InputKind.prepare
    labels: Tensor
    lengths: Tensor | None  # of rows that were padded


class Predictions:
    def __init__(
        self, source: Source, layout: Layout, config: Config, device: torch.device, cache_bytes: int
    ) -> None:
        self.source, self.layout, self.device = source, layout, device
        self.form = form_of(layout, config.data)
        self.stored_dtype = source.dtype_of(layout.columns) if layout.columns else torch.float64
        self._lengths: dict[str, set[int]] = {}  # of the longest and shortest rows, by file
        self._config = config
        feed = Feed(device, source.resident)
        pieces = source.pieces(layout.columns, feed.block_bytes) if layout.columns else None
        self.stream = Stream(pieces or [_even_odds(source.rows)], feed, cache_bytes)
        if layout.classes is None:
            self._check_mean_length()

    @property
    def classes(self) -> int:
        return max(map(max, self._lengths.values()), default=0)

    @property
    def is_ragged(self) -> bool:
        return len(set().union(*self._lengths.values()) - {0}) > 1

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
        dropped, faults = np.zeros(len(keys), np.bool_), Faults(self.source, self.form, keys)

        def on_block(block: Block) -> list[Result]:
            bounds = np.array([block.start, block.start + len(block.values)], np.int32)
            at = slice(*keys.row.searchsorted(bounds).tolist())
            if at.start == at.stop:
                return []
            block = _select(block, keys.row[at])
            lengths, (file, _) = _row_lengths(block), self.source.locate(block.start)
            self._lengths.setdefault(file, set()).update((int(lengths.min()), int(lengths.max())))
            result, invalid = visit(self._batch(at, block, keys.label[at]))
            dropped[at] = invalid.cpu().numpy()
            if dropped[at].any():
                self._screen(faults, keys, at, dropped[at], block)
            advance(len(block.values))
            return [result]

        results = self.stream.scan(keys.row, on_block, again=again)
        self._check_shards()
        return [result for some in results for result in some], dropped

    def check_classes(self) -> None:
        if self.layout.columns:
            check_classes(self.classes, self.layout, self.source, self._config)

    def _check_mean_length(self) -> None:
        """Lists of one are a common slip, which would otherwise be reported as a bad label."""
        size = sum(piece.size for piece in self.stream.pieces)
        mean = size / self.stored_dtype.itemsize / self.source.rows
        if mean <= 1 or mean > limits.CLASSES:
            check_classes(math.ceil(mean), self.layout, self.source, self._config)

    def _check_shards(self) -> None:
        """Plain lists do not state their length, so shards are compared once they have been read.

        Partitions may differ, as tasks with their own numbers of choices do.
        """
        if any(len(lengths - {0}) > 1 for lengths in self._lengths.values()):
            return
        first_in: dict[str, str] = {}
        for file in sorted(file for file, lengths in self._lengths.items() if any(lengths)):
            other = first_in.setdefault(os.path.dirname(file), file)
            own, others = max(self._lengths[file]), max(self._lengths[other])
            if own != others:
                raise InputError(
                    f"{file}: the shards disagree: column {self.layout.columns[0]!r} has {own:,} "
                    f"classes here, but {others:,} in {other}. Run each as a source of its own "
                    "with a glob, or put them in partitions if they belong together."
                )

    def _batch(self, at: slice, block: Block, labels: npt.NDArray[np.int32]) -> Batch:
        values, lengths, classes = block.values, block.lengths, _row_lengths(block)
        unfit = (labels < 0) | (labels >= classes)
        if self.layout.positive and self.layout.classes is None:
            unfit |= classes != 2
        if unfit.any():
            # Kernels take only labels in range. NaN makes them flag the row instead.
            labels, values = np.where(unfit, np.int32(0), labels), values.clone()
            values[torch.from_numpy(unfit).to(self.device)] = math.nan
        if values.ndim == 2 and values.shape[1] == 1:
            values = torch.nn.functional.pad(values, (0, 1), value=-math.inf)
            lengths = np.ones(len(values), np.int32)
        on_device = None if lengths is None else torch.from_numpy(lengths).to(self.device)
        return Batch(
            at,
            self.form.prepare(values, on_device),
            torch.from_numpy(labels).to(self.device),
            on_device,
        )

    def _screen(self, faults: Faults, keys: Keys, at: slice, invalid: Mask, block: Block) -> None:
        rows = np.flatnonzero(invalid)
        classes = np.broadcast_to(_row_lengths(block), invalid.shape)
        drops = self._config.data.invalid == "drop"
        rows = rows if drops else rows[:1]
        beyond = rows[(keys.label[at][rows] == classes[rows]) & (classes[rows] > 0)]
        for row in beyond[np.unique(keys.model[at][beyond], return_index=True)[1]].tolist():
            faults.refuse_labels_from_one(at.start + row)
        if not drops:
            raise faults.describe(at.start + rows[0], block.values[rows[0]], int(classes[rows[0]]))


def _even_odds(rows: int) -> Piece:
    """In the place of predictions, for a log that has none."""
    block = Block(0, torch.full((rows,), 0.5, dtype=torch.float64), None)
    return Piece(0, rows, block.values.nbytes, lambda: iter([block]))


def _row_lengths(block: Block) -> npt.NDArray[np.int32]:
    """Each row's number of classes, or one number if they are all alike."""
    width = block.values.shape[1] if block.values.ndim == 2 else 2
    return np.array(width, np.int32) if block.lengths is None else block.lengths


def _select(block: Block, rows: npt.NDArray[np.int32]) -> Block:
    local = rows - np.int32(block.start)
    if local[-1] - local[0] == len(local) - 1:
        values = block.values[int(local[0]) : int(local[-1]) + 1]
    else:
        values = block.values.index_select(0, torch.from_numpy(local).to(block.values.device))
    return Block(int(rows[0]), values, None if block.lengths is None else block.lengths[local])
