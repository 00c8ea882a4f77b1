"""A block of stored predictions as logits in the working precision.

Logits in that precision are used where they lie. All else is copied into a block in cache.
"""

from typing import NamedTuple, Self

import numpy as np
import torch

from calsweep.kernels.cpu.keys import BLOCK_ROWS, Block
from calsweep.kernels.cpu.lanes import (
    WIDTH,
    Lanes,
    as_int32,
    convert,
    load_first,
    reinterpret,
    store,
    where,
)
from calsweep.kernels.cpu.launch import Array, as_array, inlined, shared
from calsweep.kernels.cpu.probabilities import Reading, Stated, read_binary, read_vectors
from calsweep.kernels.cpu.softmax import NARROW
from calsweep.kernels.rows import Predictions, sum_slack, working_dtype

_BLOCK_VALUES = 1 << 15


class Stored(NamedTuple):
    """`Predictions` as numba takes them, as [n, K] or [n, 1]."""

    values: Array  # with no rows, if they are `halves`
    halves: Array  # the bits of float16 or bfloat16
    is_bfloat16: bool
    are_probabilities: bool
    has_classes: bool
    reading: Reading

    @classmethod
    def of(cls, predictions: Predictions) -> Self:
        values = predictions.values
        values = values[:, None] if values.ndim == 1 else values
        slack = sum_slack(values.dtype, values.shape[1]) if predictions.are_probabilities else 0.0
        dtype, halves = values.dtype, np.empty((0, 0), np.uint16)
        if dtype in (torch.float16, torch.bfloat16):
            halves = as_array(values.view(torch.int16)).view(np.uint16)
            values = values[:0]
        return cls(
            as_array(values, working_dtype(dtype)),
            halves,
            dtype == torch.bfloat16,
            predictions.are_probabilities,
            predictions.has_classes,
            Reading(predictions.positive, predictions.least_log, predictions.is_checked, slack),
        )

    @property
    def block_rows(self) -> int:
        tiles = int(_BLOCK_VALUES // self.values.shape[1] // WIDTH)
        return min(max(1, tiles) * WIDTH, BLOCK_ROWS)


class Scratch(NamedTuple):
    values: Array  # widened, or gathered
    logits: Array  # of probabilities, or of a binary logit
    columns: Array  # see softmax.py
    stated: Stated

    @classmethod
    def of(cls, stored: Stored) -> Self:
        rows, width, dtype = stored.block_rows, stored.values.shape[1], stored.values.dtype
        return cls(
            np.empty((rows, width), dtype),
            np.empty((rows, max(2, width)), dtype),
            np.empty(NARROW * WIDTH, dtype),
            Stated(
                np.empty(rows),
                np.empty(rows, dtype),
                np.empty(rows, dtype),
                np.empty(rows, np.int32),
            ),
        )


@inlined
def is_in_place(stored: Stored, block: Block, count: int) -> bool:
    return not len(stored.halves) and np.int64(block.rows[count - 1] - block.rows[0]) == count - 1


@inlined
def holds_logits(stored: Stored) -> bool:
    return not stored.are_probabilities and stored.values.shape[1] > 1


@shared
def copy_rows(stored: Stored, block: Block, values: Array) -> None:
    """Fill `values` with the block's rows, a run of consecutive ones at a time."""
    width, at = values.shape[1], 0
    while at < len(values):
        stop = at + 1
        while stop < len(values) and block.rows[stop] - block.rows[stop - 1] == 1:
            stop += 1
        source, size = np.int64(block.rows[at]) * width, (stop - at) * width
        for done in range(0, size, WIDTH):
            if len(stored.halves):
                bits = as_int32(load_first(stored.halves, source + done, size - done, 0))
                wide = reinterpret(bits << 16) if stored.is_bfloat16 else _from_float16(bits)
                store(values, at * width + done, convert(wide, values), size - done)
            else:
                some = load_first(stored.values, source + done, size - done, 0.0)
                store(values, at * width + done, some, size - done)
        at = stop


@inlined
def _from_float16(bits: Lanes) -> Lanes:
    """By moving the bits, as not every CPU has an instruction for it."""
    exponent, size = bits & 0x7C00, ((bits & 0x7FFF) << 13) + (112 << 23)
    subnormal = reinterpret(reinterpret(size + (1 << 23)) - 2.0**-14)
    size = where(exponent == 0, subnormal, where(exponent == 0x7C00, size + (112 << 23), size))
    return reinterpret(size | ((bits & 0x8000) << 16))


@shared
def make_logits(
    stored: Stored, values: Array, block: Block, scratch: Scratch, wants_logits: bool
) -> None:
    """For values that are no vectors of logits. Probabilities are checked and scored too."""
    logits, stated = scratch.logits, scratch.stated
    if not stored.are_probabilities:
        for at in range(len(values)):
            logits[at, 0], logits[at, 1] = 0, values[at, 0]
    elif values.shape[1] == 1:
        read_binary(values, stored.reading, block, stated, logits)
    else:
        read_vectors(values, stored.reading, block, stated, logits, wants_logits)
