"""Predictions as tensors: over Arrow's own buffers, unless rows need padding."""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import numpy.typing as npt
import pyarrow as pa
import pyarrow.compute as pc

from calsweep.core.lazy import Tensor, torch
from calsweep.io.read import types

_MOST_PADDING = 1 << 22


class Block(NamedTuple):
    """The predictions of consecutive rows."""

    start: int
    values: Tensor  # [n, K], or [n] for a scalar column; null is NaN
    lengths: npt.NDArray[np.int32] | None  # where rows differ in length, and were padded with -inf


def to_blocks(start: int, arrays: Sequence[pa.Array]) -> Iterator[Block]:
    """Convert prediction columns to one block, or several if ragged rows need much padding."""
    arrays = [array.storage if isinstance(array, pa.ExtensionArray) else array for array in arrays]
    first = arrays[0]
    if isinstance(first, torch.Tensor):
        yield Block(start, first if len(arrays) == 1 else torch.stack(arrays, 1), None)
    elif len(arrays) > 1:
        dtype = types.tensor_dtype(types.plain(array.type) for array in arrays)
        columns = torch.stack([_floats(array).to(dtype) for array in arrays])
        yield Block(start, columns.T.contiguous(), None)
    elif not types.is_vector(types.plain(first.type)):
        yield Block(start, _floats(first), None)
    elif types.width(first.type) and not first.null_count:
        yield Block(start, _floats(first.flatten()).reshape(len(first), -1), None)
    else:
        yield from _from_lists(start, first)


def _from_lists(start: int, lists: pa.Array) -> Iterator[Block]:
    lengths = pc.list_value_length(lists).fill_null(0).to_numpy().astype(np.int32)
    shape = len(lists), max(1, int(lengths.max()))
    if lengths.min() == shape[1]:
        yield Block(start, _floats(lists.flatten()).reshape(shape), None)
    elif shape[0] * shape[1] - lengths.sum() > _MOST_PADDING and shape[0] > 1:
        half = len(lists) // 2  # so that one long row does not blow up a block of short ones
        yield from _from_lists(start, lists[:half])
        yield from _from_lists(start + half, lists[half:])
    else:
        flat = _floats(lists.flatten())
        filled = torch.from_numpy(np.arange(shape[1]) < lengths[:, None])
        padded = torch.full(shape, -math.inf, dtype=flat.dtype).masked_scatter_(filled, flat)
        yield Block(start, padded, lengths)


def _floats(array: pa.Array) -> Tensor:
    if pa.types.is_dictionary(array.type):
        array = array.dictionary_decode()
    if pa.types.is_decimal(array.type):
        # A direct cast can miss the nearest float, and a bin's edge.
        array = array.cast(pa.string())
    if not pa.types.is_floating(array.type):
        array = array.cast(pa.float64(), safe=False)
    if array.null_count or not len(array):
        return torch.tensor(array.to_numpy(zero_copy_only=False))
    return torch.utils.dlpack.from_dlpack(array)
