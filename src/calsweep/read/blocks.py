"""Arrow arrays as blocks of tensors: over Arrow's own buffers, unless rows need padding."""

import math
from collections.abc import Iterator, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import torch
from torch import Tensor
from torch.utils.dlpack import from_dlpack

from calsweep.read import types
from calsweep.read.source import Block

_FEWEST_ROWS_OF_COLUMNS = 2048  # with a column a class, each batch pays for every column
_MOST_PADDING = 1 << 22


def rows_per_block(kinds: Sequence[pa.DataType], row_bytes: float, block_bytes: int) -> int:
    fewest = _FEWEST_ROWS_OF_COLUMNS if len(kinds) > 1 else 1
    # A narrow row's scores and keys outweigh the row itself.
    return max(fewest, int(block_bytes / max(row_bytes, 32)))


def to_blocks(start: int, arrays: Sequence[pa.Array]) -> Iterator[Block]:
    arrays = [array.storage if isinstance(array, pa.ExtensionArray) else array for array in arrays]
    first = arrays[0]
    if len(arrays) > 1:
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


def as_float64(array: pa.Array) -> pa.Array:
    # Arrow's own cast from decimals can miss the nearest float, and so a bin's edge.
    exact = array.cast(pa.string()) if pa.types.is_decimal(array.type) else array
    return exact.cast(pa.float64(), safe=False)


def _floats(array: pa.Array) -> Tensor:
    if pa.types.is_dictionary(array.type):
        array = array.dictionary_decode()
    if not pa.types.is_floating(array.type):
        array = as_float64(array)
    if array.null_count or not len(array):
        return torch.tensor(array.to_numpy(zero_copy_only=False))
    return from_dlpack(array)
