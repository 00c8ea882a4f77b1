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
from calsweep.io.read.cells import ShapeError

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


def first_shape(values: pa.Array | Tensor, kind: pa.DataType) -> tuple[int, ...]:
    """Give the shape of the first row of lists that is not null or empty, or () if all are."""
    if isinstance(kind, pa.FixedShapeTensorType):
        return tuple(kind.shape[axis] for axis in kind.permutation or range(len(kind.shape)))
    if isinstance(values, torch.Tensor):
        return tuple(values.shape[1:])
    shape, values = [], getattr(values, "storage", values)
    for _ in range(types.depth(kind)):
        shape.append(next(filter(None, pc.list_value_length(values).to_pylist()), 0))
        values = values.flatten()
    return tuple(shape) if all(shape) else ()


def as_tensor(values: pa.Array | Tensor, shape: tuple[int, ...]) -> Tensor:
    """Convert rows of one shape to a tensor [n, *shape]. A null list is NaN throughout.

    A list of another length raises ShapeError, with its row, its axis and that length.
    """
    if isinstance(values, torch.Tensor):
        for axis, (length, due) in enumerate(zip(values.shape[1:], shape, strict=True)):
            if length != due:
                raise ShapeError(0, axis, length)
        return values
    rows, kind = len(values), values.type
    is_tensor = isinstance(kind, pa.FixedShapeTensorType) and len(shape) > 1
    values = getattr(values, "storage", values)
    for axis, length in enumerate([math.prod(shape)] if is_tensor else shape):
        try:
            values = flattened(values, length)
        except ShapeError as fault:
            raise ShapeError(
                fault.args[0] // math.prod(shape[:axis]), axis, fault.args[1]
            ) from None
    if is_tensor and kind.permutation == [1, 0]:
        return _floats(values).reshape(rows, *shape[::-1]).transpose(1, 2)
    return _floats(values).reshape(rows, *shape)


def flattened(lists: pa.Array, length: int) -> pa.Array:
    """Flatten lists of one length, with that many nulls for a null one.

    Another length raises ShapeError, with its row and that length.
    """
    if isinstance(lists, pa.NullArray):
        return pa.nulls(len(lists) * length)
    lengths = pc.list_value_length(lists).fill_null(length).to_numpy()
    if (lengths != length).any():
        row = int((lengths != length).argmax())
        raise ShapeError(row, int(lengths[row]))
    if not lists.null_count:
        return lists.flatten()
    is_there = lists.is_valid().to_numpy(zero_copy_only=False).repeat(length)
    return lists.flatten().take(pa.array(is_there.cumsum() - 1, mask=~is_there))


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
