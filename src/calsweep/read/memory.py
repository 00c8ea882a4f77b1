"""Tensors, arrays and tables that are already in memory, as a source."""

from __future__ import annotations

import functools
import warnings
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import polars as pl
import pyarrow as pa
import pyarrow.compute as pc

from calsweep.errors import InputError, listing
from calsweep.lazy import Tensor, torch
from calsweep.read import types
from calsweep.read.source import Buffers, Partition, RawBatch, Source, rows_per_batch

_BATCHES_IN_A_PARTITION = 8


class MemorySource(Source):
    name = "<memory>"

    def __init__(self, table: Any, arrays: Mapping[str, Any]) -> None:
        """`arrays` are further columns by name, which replace the table's."""
        self.warnings = []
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
        tensors = (column for column in self._columns.values() if isinstance(column, torch.Tensor))
        self.resident = next((tensor.device for tensor in tensors), None)
        self.names = list(lengths)
        self.rows = max(lengths.values(), default=0)
        if not self.rows:
            raise InputError("There are no rows. Pass logits= and labels=, or data=.")

    def type_of(self, column: str) -> pa.DataType:
        values = self._columns[column]
        if not isinstance(values, torch.Tensor):
            return types.plain(values.type)
        element = pa.from_numpy_dtype(f"f{values.itemsize}")
        return pa.list_(element, values.shape[1]) if values.ndim == 2 else element

    def dtype_of(self, columns: Sequence[str]) -> torch.dtype:
        first = self._columns[columns[0]]
        return (
            first.dtype
            if isinstance(first, torch.Tensor)
            else types.tensor_dtype(map(self.type_of, columns))
        )

    def partitions(self, predictions: Sequence[str], buffers: Buffers) -> list[Partition]:
        kinds = [self.type_of(column) for column in predictions]
        classes = (kinds and types.width(kinds[0])) or len(predictions)
        if kinds and isinstance(kinds[0], pa.ListType):
            classes = pc.mean(pc.list_value_length(self._columns[predictions[0]])).as_py() or 1
        row_bytes = classes * self.dtype_of(predictions).itemsize if predictions else 0
        step = rows_per_batch(len(predictions), row_bytes, buffers.size)
        partitions = []
        for start in range(0, self.rows, _BATCHES_IN_A_PARTITION * step):
            rows = range(start, min(start + _BATCHES_IN_A_PARTITION * step, self.rows), step)
            read = functools.partial(self._read, rows, predictions)
            partitions.append(
                Partition(start, rows.stop, int((rows.stop - start) * row_bytes), read)
            )
        return partitions

    def _read(
        self, rows: range, predictions: Sequence[str], keys: Sequence[str], with_predictions: bool
    ) -> Iterator[RawBatch]:
        if not with_predictions:
            predictions, rows = [], range(rows.start, rows.stop, rows_per_batch(0, 0, 0))
        for start in rows:
            stop = min(start + rows.step, rows.stop)
            typed = {name: self._key(name, start, stop) for name in keys}
            values = [self._slice(name, start, stop) for name in predictions]
            yield RawBatch(start, stop - start, typed, values)

    def _slice(self, column: str, start: int, stop: int) -> pa.Array | Tensor:
        part = self._columns[column][start:stop]
        if isinstance(part, torch.Tensor):
            return part
        return part.chunk(0) if part.num_chunks == 1 else part.combine_chunks()

    def _key(self, column: str, start: int, stop: int) -> pa.Array:
        part = self._slice(column, start, stop)
        if isinstance(part, torch.Tensor):
            return pa.array(part.cpu().double().numpy())
        return types.cast(part, self.type_of(column))

    def locate(self, row: int) -> tuple[str, int]:
        return self.name, row


def _as_column(name: str, array: Any) -> Tensor | pa.ChunkedArray:
    """Floats stay tensors, on their device and in their type; all else becomes Arrow."""
    if isinstance(array, pl.Series):
        array = array.to_arrow()
    if isinstance(array, np.ma.MaskedArray):
        array = array.tolist()
    if not isinstance(array, torch.Tensor | np.ndarray):
        return array if isinstance(array, pa.ChunkedArray) else pa.chunked_array([pa.array(array)])
    if array.ndim not in (1, 2):
        raise InputError(
            f"{name} has the shape {tuple(array.shape)}. Reshape it to one row a prediction: "
            "[rows, classes] or [rows]."
        )
    if isinstance(array, torch.Tensor):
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
