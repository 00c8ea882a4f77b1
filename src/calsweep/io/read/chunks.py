"""Rows in memory, in chunks. Tensors stay on their device, with no synchronisation."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import numpy.typing as npt
import pyarrow as pa

from calsweep.core.errors import InputError, listing
from calsweep.core.lazy import Tensor, torch
from calsweep.io.read import types
from calsweep.io.read.given import Unflattened
from calsweep.io.read.source import Reduction

SEQUENCE, POSITION = "sequence_id", "position"  # columns that rows of sequences or images get

Shape = tuple[int, ...]


@dataclass(frozen=True)
class Chunk:
    """The columns of one or more batches, as tensors or Arrow arrays of equal length."""

    columns: dict[str, Tensor | pa.Array]
    shapes: list[Shape]  # of the labels of each batch in it
    role: str | None  # the column of the predictions, if they came as an argument of their own
    has_sequences: bool
    reduction: Reduction | None = None
    members: int = 0  # if the predictions have been replaced by the mean of that many

    @property
    def rows(self) -> int:
        return next(map(len, self.columns.values()), 0)

    @property
    def sequences(self) -> int:
        return sum(shape[0] for shape in self.shapes)

    @property
    def predictions(self) -> Tensor | None:
        """The predictions if they are a tensor, and otherwise None."""
        column = self.columns.get(self.role or "")
        return None if isinstance(column, pa.Array) else column

    @property
    def classes(self) -> int:
        """The number of classes in `predictions`."""
        if self.reduction:
            return self.reduction.classes
        values = self.predictions
        return values.shape[-1] if values is not None and values.ndim > 1 else 2

    @property
    def nbytes(self) -> int:
        return sum(column.nbytes for column in self.columns.values())

    @property
    def generated(self) -> list[str]:
        """The columns derived from the shapes, unless the user gave ones of the same name."""
        return [n for n in (SEQUENCE, POSITION) if self.has_sequences and n not in self.columns]

    def signature(self) -> object:
        """Describe the columns' names and types. Chunks with equal signatures can be joined."""
        kinds = [(name, _form(column)) for name, column in self.columns.items()]
        return kinds, self.role, self.has_sequences, self.reduction, self.members

    def type_of(self, name: str) -> pa.DataType:
        if name not in self.columns:
            return pa.int64()
        column = self.columns[name]
        if isinstance(column, pa.Array):
            return types.plain(column.type)
        element = as_arrow(torch.empty(0, dtype=column.dtype, device="cpu")).type
        return functools.reduce(pa.list_, column.shape[:0:-1], element)

    def layout(self) -> Chunk:
        """Make a chunk with the same columns and no rows, on the host."""
        columns = {
            name: pa.nulls(0, column.type)
            if isinstance(column, pa.Array)
            else torch.empty((0, *column.shape[1:]), dtype=column.dtype, device="cpu")
            for name, column in self.columns.items()
        }
        return replace(self, columns=columns, shapes=[])

    def flattened(self) -> Chunk:
        """Make its predictions a tensor, if they are `Unflattened`."""
        values: object = self.predictions
        if not isinstance(values, Unflattened):
            return self
        return replace(self, columns=self.columns | {str(self.role): values.flattened()})

    def tensors(self) -> Iterator[Tensor]:
        for column in self.columns.values():
            if not isinstance(column, pa.Array):
                yield column.values if isinstance(column, Unflattened) else column

    def copied(self, with_predictions: bool = True) -> Chunk:
        """Make a deep copy, as the caller may reuse its arrays. The predictions may be ours."""
        ours = None if with_predictions else self.role
        columns = {n: c if n == ours else _copy(c) for n, c in self.columns.items()}
        return replace(self, columns=columns, shapes=list(self.shapes))

    def with_keys_on_host(self) -> Chunk:
        """Convert all to Arrow but float predictions and `keys_on_card`. It waits for the card."""
        stay = [name for name, _ in self.keys_on_card()]
        if self.role in self.columns and _is_float(self.columns[self.role]):
            stay.append(self.role)
        moved = {name: as_arrow(self.columns[name]) for name in self.columns if name not in stay}
        return replace(self, columns=self.columns | moved)

    def keys_on_card(self) -> Iterator[tuple[str, Tensor]]:
        """The columns on a GPU that could be labels as they are, and so need never leave it."""
        for name, column in self.columns.items():
            if name == self.role or isinstance(column, pa.Array) or column.device.type != "cuda":
                continue
            is_whole = column.dtype in (torch.int64, torch.int32, torch.bool)
            if is_whole and column.ndim == 1 and len(column):
                yield name, column

    def generate(self, name: str, rows: range, earlier_sequences: int) -> pa.Array:
        """Compute one of the `generated` columns for these rows."""
        _, sequence, position = self._places(rows)
        return pa.array(sequence + earlier_sequences if name == SEQUENCE else position)

    def place_of(self, row: int) -> tuple[int, list[int]]:
        """A row's batch, and its index in that batch."""
        batch = int(self._places(range(row, row + 1))[0][0])
        within = row - sum(map(math.prod, self.shapes[:batch]))
        return batch, list(map(int, np.unravel_index(within, self.shapes[batch])))

    def _places(self, rows: range) -> tuple[npt.NDArray[np.int64], ...]:
        """For each row: its batch, its sequence in the chunk, and its position in that."""
        sequences = np.array([shape[0] for shape in self.shapes])
        lengths = np.array([math.prod(shape[1:]) for shape in self.shapes])
        numbers, ends = np.arange(rows.start, rows.stop), (sequences * lengths).cumsum()
        batch = ends.searchsorted(numbers, side="right")
        from_the_end, position = np.divmod(numbers - ends[batch], lengths[batch])
        return batch, sequences.cumsum()[batch] + from_the_end, position


def join(chunks: Sequence[Chunk]) -> Chunk:
    """Concatenate chunks. Their columns must match, apart from types that can be widened."""
    first = chunks[0]
    for chunk in chunks[1:]:
        _require_alike(first, chunk)
    columns = {name: _join_column(name, chunks) for name in first.columns if len(chunks) > 1}
    shapes = [shape for chunk in chunks for shape in chunk.shapes]
    return replace(first, columns=columns or first.columns, shapes=shapes)


def _require_alike(first: Chunk, later: Chunk) -> None:
    if (first.columns.keys(), first.role) != (later.columns.keys(), later.role):
        raise _unlike(f"the columns {listing(later.columns)}", listing(first.columns))
    if first.has_sequences != later.has_sequences:
        words = "plain rows", "sequences or images"
        raise _unlike(words[later.has_sequences], words[first.has_sequences])
    if first.members != later.members:
        raise _unlike(f"{later.members:,} members", f"{first.members:,}")
    if first.reduction != later.reduction:
        raise _unlike(_described(later), _described(first))


def _join_column(name: str, chunks: Sequence[Chunk]) -> Tensor | pa.Array:
    parts, first = [chunk.columns[name] for chunk in chunks], chunks[0]
    forms = {None if isinstance(p, pa.Array) else (p.dtype, p.shape[1:]) for p in parts}
    # Logits lose nothing in a wider type. A probability would leave its bin's edge.
    may_widen = name == first.role == "logits" and all(map(_is_float, parts))
    if None not in forms and len({form[may_widen:] for form in filter(None, forms)}) == 1:
        return torch.cat([part.to(parts[-1].device) for part in parts])
    is_alike = forms == {None} and all(part.type == parts[0].type for part in parts)
    if is_alike and not pa.types.is_dictionary(parts[0].type):  # their union may outgrow the codes
        return pa.concat_arrays(parts)
    kind = first.type_of(name)
    for chunk in chunks:
        common = _common(kind, chunk.type_of(name))
        if name == first.role and (forms != {None} or common is None):
            if chunk.signature() != first.signature():
                raise _unlike(_described(chunk), _described(first))
        elif common is None:
            raise _unlike(f"the column {name!r} as {chunk.type_of(name)}", f"it as {kind}")
        kind = common
    kind = pa.large_string() if kind == pa.string() else kind
    return pa.concat_arrays([in_type(name, part, kind) for part in parts])


def in_type(name: str, column: Tensor | pa.Array, kind: pa.DataType) -> pa.Array:
    """Convert a column to the Arrow type that all batches have, and refuse to change a value."""
    try:
        return types.cast(as_arrow(column), kind).cast(kind)
    except pa.ArrowInvalid as error:
        fault = f"The column {name!r} must be {kind} to hold all batches, but: {error}"
        raise InputError(f"{fault}. Give it one type from the first batch on.") from None


def _common(first: pa.DataType, second: pa.DataType) -> pa.DataType | None:
    """The common type. Integers also widen to float64, as Python lists can give either."""
    for whole, other in (first, second), (second, first):
        if pa.types.is_integer(whole) and other == pa.float64():
            return other
    return types.common(first, second)


def _described(chunk: Chunk) -> str:
    if chunk.reduction:
        return f"{chunk.reduction.form} of {chunk.reduction.classes:,} classes"
    column = chunk.columns[str(chunk.role)]
    if isinstance(column, pa.Array):
        return f"{chunk.role} as {column.type}"
    classes = f" of {column.shape[1]:,} classes" if column.ndim == 2 else ""
    return f"{column.dtype} {chunk.role}{classes}"


def _unlike(here: str, earlier: str) -> InputError:
    return InputError(f"This batch has {here}, but earlier ones had {earlier}. Give them alike.")


def _form(column: Tensor | pa.Array) -> object:
    return column.type if isinstance(column, pa.Array) else (column.dtype, column.shape[1:])


def _copy(column: Tensor | pa.Array) -> Tensor | pa.Array:
    if isinstance(column, pa.Array):
        if pa.types.is_dictionary(column.type) and len(column.dictionary) > len(column):
            column = column.dictionary_decode()
        copy = pa.concat_arrays([column])  # which shares any dictionary
        is_shared = "dictionary" in str(copy.type)
        return copy.copy_to(pa.default_cpu_memory_manager()) if is_shared else copy
    return column.clone(memory_format=torch.contiguous_format)


def _is_float(column: Any) -> bool:
    return not isinstance(column, pa.Array) and column.is_floating_point()


def as_arrow(column: Tensor | pa.Array) -> pa.Array:
    """Convert a tensor [n, ...] to Arrow, with bfloat16, which Arrow lacks, as float32."""
    if isinstance(column, pa.Array):
        return column
    values = column.cpu()
    array = pa.array((values.float() if values.dtype == torch.bfloat16 else values).numpy().ravel())
    return functools.reduce(pa.FixedSizeListArray.from_arrays, values.shape[:0:-1], array)
