"""Chunks of rows that are already in memory, as a source."""

from __future__ import annotations

import bisect
import functools
import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from calsweep.core.errors import InputError
from calsweep.core.lazy import Tensor, torch
from calsweep.core.ranks import ALONE, Ranks
from calsweep.io.read import types
from calsweep.io.read.chunks import Chunk, as_arrow
from calsweep.io.read.names import frequency_of
from calsweep.io.read.source import Buffers, Partition, RawBatch, Source, key_step, rows_per_batch

_PARTITION_BATCHES = 8


class Offset(NamedTuple):
    """The rows, sequences and batches that precede a chunk."""

    rows: int = 0
    sequences: int = 0
    batches: int = 0

    def after(self, chunk: Chunk) -> Offset:
        return self.plus(Offset(chunk.rows, chunk.sequences, len(chunk.shapes)))

    def plus(self, other: Offset) -> Offset:
        return Offset(*map(sum, zip(self, other, strict=True)))


class MemorySource(Source):
    name = "<memory>"

    def __init__(
        self,
        layout: Chunk,
        chunks: Sequence[Chunk],
        start: Offset | None = None,
        rows: int | None = None,
        ranks: Ranks = ALONE,
        is_part: bool = False,
    ) -> None:
        """Hold chunks whose columns have the types of `layout`. A loop's chunks have a `start`,
        and `rows` counts those of other ranks and those that were summarised too."""
        self.warnings, self.ranks, self.reduction = [], ranks, layout.reduction
        self.is_part, self.generated, self.members = is_part, layout.generated, layout.members
        self._layout, self._is_of_a_loop = layout, start is not None
        self._chunks = [chunk.with_keys_on_host() for chunk in chunks]
        self.has_sequences = any(chunk.has_sequences for chunk in chunks)
        self._starts = list(itertools.accumulate(chunks, Offset.after, initial=start or Offset()))
        every = (chunk.predictions for chunk in (*self._chunks[::-1], layout))
        self.resident = next((values.device for values in every if values is not None), None)
        # This waits for the caller's stream, after which any thread may fetch those columns.
        self._bounds = [
            {name: torch.stack(column.aminmax()).cpu() for name, column in chunk.keys_on_card()}
            for chunk in self._chunks
        ]
        self._host_bounds: dict[tuple[str, range], pa.Array] = {}
        self.size = sum(chunk.nbytes for chunk in chunks)
        self.names = [*layout.columns, *layout.generated]
        self.rows = sum(chunk.rows for chunk in chunks) if rows is None else rows
        self._types = {name: layout.type_of(name) for name in self.names}

    def type_of(self, column: str) -> pa.DataType:
        return self._types[column]

    def require(self, column: str, key: str) -> pa.DataType:
        try:
            return super().require(column, key)
        except InputError as error:
            raise InputError(f"{error} Or pass it, as data={{{column!r}: values}}.") from None

    def dtype_of(self, columns: Sequence[str]) -> torch.dtype:
        first = self._layout.columns.get(columns[0])
        if columns[0] == self._layout.role and isinstance(first, torch.Tensor):
            return first.dtype
        return types.tensor_dtype(map(self.type_of, columns))

    def frequency_of(self, column: str) -> str | None:
        values = self._layout.columns.get(column)
        return frequency_of(pa.field(column, values.type)) if isinstance(values, pa.Array) else None

    def partitions(
        self, predictions: Sequence[str], buffers: Buffers, apart: str | None = None
    ) -> list[Partition]:
        kinds = [self.type_of(column) for column in predictions]
        partitions = []
        for chunk, before in zip(self._chunks, self._starts, strict=False):
            classes = (kinds and types.width(kinds[0])) or len(predictions)
            if kinds and isinstance(kinds[0], pa.ListType):
                lists = types.cast(chunk.columns[predictions[0]], kinds[0])
                classes = pc.mean(pc.list_value_length(lists)).as_py() or 1
            row_bytes = classes * self.dtype_of(predictions).itemsize if predictions else 0
            step = rows_per_batch(len(kinds), row_bytes, buffers)
            for start in range(before.rows, before.rows + chunk.rows, _PARTITION_BATCHES * step):
                stop = min(start + _PARTITION_BATCHES * step, before.rows + chunk.rows)
                read = functools.partial(self._read, range(start, stop, step), predictions)
                partitions.append(Partition(start, stop, int((stop - start) * row_bytes), read))
        return partitions

    def _read(
        self, rows: range, predictions: Sequence[str], keys: Sequence[str], with_predictions: bool
    ) -> Iterator[RawBatch]:
        """Yield a batch for each step of `rows`, which lie within one chunk."""
        number = self._chunk_of(rows.start)
        chunk, before = self._chunks[number], self._starts[number]
        if not with_predictions:
            predictions, rows = [], range(rows.start, rows.stop, key_step(rows.step))
        for start in rows:
            some = range(start - before.rows, min(start + rows.step, rows.stop) - before.rows)
            typed = {name: self._key(chunk, name, some, before) for name in keys}
            values = [chunk.columns[name][some.start : some.stop] for name in predictions]
            yield RawBatch(start, len(some), typed, values)

    def _key(self, chunk: Chunk, name: str, rows: range, before: Offset) -> pa.Array:
        if name not in chunk.columns:
            return chunk.generate(name, rows, before.sequences)
        return types.cast(as_arrow(chunk.columns[name][rows.start : rows.stop]), self.type_of(name))

    def bounds(self, column: str, rows: range) -> pa.Array | None:
        number = self._chunk_of(rows.start)
        if (on_card := self._bounds[number].get(column)) is not None:
            return types.cast(as_arrow(on_card), self.type_of(column))
        values = self._chunks[number].columns.get(column)
        if not isinstance(values, pa.Int64Array | pa.Int32Array) or values.null_count:
            return None
        if (column, rows) not in self._host_bounds:
            first = rows.start - self._starts[number].rows
            numbers = values.to_numpy()[first : first + len(rows)]
            self._host_bounds[column, rows] = pa.array(np.array([numbers.min(), numbers.max()]))
        return types.cast(self._host_bounds[column, rows], self.type_of(column))

    def on_card(self, column: str, rows: range) -> Tensor | None:
        number = self._chunk_of(rows.start)
        if column not in self._bounds[number]:
            return None
        first = rows.start - self._starts[number].rows
        return self._chunks[number].columns[column][first : first + len(rows)]

    def _chunk_of(self, row: int) -> int:
        return bisect.bisect_right(self._starts, row, key=lambda start: start.rows) - 1

    def locate(self, row: int) -> tuple[str, int]:
        return self.name, row

    def bad_row(self, column: str, row: int, complaint: str) -> InputError:
        """Make the error for a row, which also gives its index in the caller's arrays."""
        number = self._chunk_of(row)
        chunk, start = self._chunks[number], self._starts[number]
        batch, place = chunk.place_of(int(row) - start.rows)
        if self._is_of_a_loop:
            complaint = f"at {place} of batch {start.batches + batch}, {complaint}"
        elif chunk.has_sequences:
            complaint = f"at {place}, {complaint}"
        return super().bad_row(column, row, complaint)
