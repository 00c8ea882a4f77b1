"""Predictions on their way to a job's device."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from calsweep.core.fold import Item, Part
from calsweep.core.lazy import Tensor, driver, torch
from calsweep.core.ranks import Ranks
from calsweep.data.kinds import InputKind
from calsweep.io.read.tensors import Block, to_blocks


class Feed:
    """Brings stored predictions to the device, and folds over them no faster than it works."""

    def __init__(
        self, kind: InputKind, device: torch.device, ranks: Ranks, fills: bool = False
    ) -> None:
        """`fills` scores a missing confidence as even odds, for models that give none."""
        self._kind, self._device, self._ranks, self._fills = kind, device, ranks, fills
        self._uploader = driver.Uploader(device) if device.type == "cuda" else None

    def blocks(
        self, start: int, rows: int, predictions: list[pa.Array | Tensor]
    ) -> Iterator[Block]:
        """Convert the prediction columns of some rows to blocks on the device."""
        stored = self._kind.as_numbers(predictions)
        if not stored:  # a log with no predictions is scored as a confidence that never varies
            stored = [torch.full((rows,), 0.5, dtype=torch.float64)]
        for block in map(_with_two_classes, to_blocks(start, stored)):
            if self._fills:
                filled = block.values.masked_fill(block.values.isnan(), self._kind.even_odds)
                block = block._replace(values=filled)
            if self._uploader and block.values.device.type == "cpu":
                yield block._replace(values=self._uploader.upload(block.values))
            else:
                yield block._replace(values=block.values.to(self._device))

    def fold(
        self,
        step: str,
        partitions: Sequence[Iterator[Item]],
        visit: Callable[[Item], Part | None],
        workers: int,
        **options: Any,
    ) -> Part:
        """Add up `visit` over the batches of all ranks. The options are those of `Ranks.fold`."""

        def paced(item: Item) -> Part | None:
            part = visit(item)
            if self._uploader:
                self._uploader.keep_pace()
            return part

        enter = self._uploader.enter_thread if self._uploader else lambda: None
        return self._ranks.fold(step, partitions, paced, workers, enter, **options)


def _with_two_classes(block: Block) -> Block:
    """Add an impossible class to rows of one at most, as kernels and calibrators need two."""
    start, values, lengths = block
    if values.shape[1:] != (1,):
        return block
    padded = torch.nn.functional.pad(values, (0, 1), value=-math.inf)
    return Block(start, padded, np.ones(len(values), np.int32) if lengths is None else lengths)
