"""Tensors, arrays and tables that are already in memory, as a source."""

import functools
import warnings
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import polars as pl
import pyarrow as pa
import pyarrow.compute as pc
import torch
from torch import Tensor

from calsweep.errors import InputError, listing
from calsweep.read import blocks, types
from calsweep.read.source import Block, Piece

_ARROW_FLOATS = {torch.float32: pa.float32(), torch.float64: pa.float64()}


class MemorySource:
    name, size = "<memory>", 0
    fingerprint: str | None = None

    def __init__(self, table: Any, arrays: Mapping[str, Any]) -> None:
        """`arrays` are further columns by name, which replace the table's."""
        self.warnings: list[str] = []
        self._columns: dict[str, Tensor | pa.ChunkedArray] = {}
        try:
            if table is not None:
                arrow = table.to_arrow() if isinstance(table, pl.DataFrame) else pa.table(table)
                self._columns = {name: arrow[name] for name in arrow.column_names}
            self._columns |= {name: _as_column(name, array) for name, array in arrays.items()}
        except InputError:
            raise
        except (pa.ArrowException, TypeError, ValueError, KeyError) as error:
            raise InputError(f"Cannot read the data as columns of a table: {error}") from None
        lengths = {name: len(column) for name, column in self._columns.items()}
        if len(set(lengths.values())) > 1:
            sizes = listing(f"{name}: {length}" for name, length in lengths.items())
            raise InputError(f"The inputs differ in their number of rows ({sizes}). Align them.")
        tensors = (column for column in self._columns.values() if isinstance(column, Tensor))
        self.resident = next((tensor.device for tensor in tensors), None)
        self.names = list(lengths)
        self.rows = max(lengths.values(), default=0)
        if not self.rows:
            raise InputError("There are no rows. Pass logits= and labels=, or data=.")

    def type_of(self, column: str) -> pa.DataType:
        values = self._columns[column]
        if not isinstance(values, Tensor):
            return types.plain(values.type)
        element = _ARROW_FLOATS.get(values.dtype, pa.float16())
        return pa.list_(element, values.shape[1]) if values.ndim == 2 else element

    def dtype_of(self, columns: Sequence[str]) -> torch.dtype:
        first = self._columns[columns[0]]
        return (
            first.dtype
            if isinstance(first, Tensor)
            else types.tensor_dtype(map(self.type_of, columns))
        )

    def read(self, columns: Sequence[str]) -> dict[str, pa.ChunkedArray]:
        return {column: self._read(column) for column in columns}

    def _read(self, column: str) -> pa.ChunkedArray:
        values = self._columns[column]
        if isinstance(values, Tensor):
            return pa.chunked_array([values.cpu().double().numpy()])
        return types.joined(values.chunks, self.type_of(column))

    def pieces(self, columns: Sequence[str], block_bytes: int) -> list[Piece]:
        kinds = [self.type_of(column) for column in columns]
        first = self._columns[columns[0]]
        classes = types.width(kinds[0]) or len(columns)
        if isinstance(kinds[0], pa.ListType):
            classes = pc.mean(pc.list_value_length(first)).as_py() or 1
        row_bytes = classes * self.dtype_of(columns).itemsize
        step = blocks.rows_per_block(kinds, row_bytes, block_bytes)
        spans = [(start, min(start + step, self.rows)) for start in range(0, self.rows, step)]
        return [
            Piece(
                start,
                stop,
                int((stop - start) * row_bytes),
                functools.partial(self._slice, start, stop, columns),
            )
            for start, stop in spans
        ]

    def _slice(self, start: int, stop: int, columns: Sequence[str]) -> Iterator[Block]:
        parts = [self._columns[column][start:stop] for column in columns]
        if isinstance(parts[0], Tensor):
            yield Block(start, parts[0], None)
            return
        for batch in pa.table(parts, names=list(columns)).to_batches():
            if batch.num_rows:
                yield from blocks.to_blocks(start, batch.columns)
                start += batch.num_rows

    def locate(self, row: int) -> tuple[str, int]:
        return self.name, row


def _as_column(name: str, array: Any) -> Tensor | pa.ChunkedArray:
    """Floats stay tensors, on their device and in their type; all else becomes Arrow."""
    if isinstance(array, pl.Series):
        array = array.to_arrow()
    if isinstance(array, np.ma.MaskedArray):
        array = array.tolist()
    if not isinstance(array, Tensor | np.ndarray):
        return array if isinstance(array, pa.ChunkedArray) else pa.chunked_array([pa.array(array)])
    if array.ndim not in (1, 2):
        raise InputError(
            f"{name} has the shape {tuple(array.shape)}. Reshape it to one row a prediction: "
            "[rows, classes] or [rows]."
        )
    if isinstance(array, Tensor):
        if array.layout != torch.strided:
            raise InputError(f"{name} is a sparse tensor. Make it dense.")
        if array.is_floating_point() and array.itemsize == 1:
            raise InputError(f"{name} is {array.dtype}. Convert it to float16 or wider.")
        if array.is_floating_point():
            return array.detach()
        array = array.cpu().numpy()
    if array.dtype.kind == "f" or (array.ndim == 2 and array.dtype.kind in "iu"):
        dtype = f"f{min(array.itemsize, 8)}" if array.dtype.kind == "f" else "f8"
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "The given NumPy array is not writable")
            return torch.from_numpy(np.ascontiguousarray(array, dtype))
    return pa.chunked_array([pa.array(array)])
