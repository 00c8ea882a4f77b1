"""Plain columns out of nested ones: a struct's fields, lists of one, one-hot labels, and Spark's
vectors."""

import functools
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from calsweep.read import types
from calsweep.read.uses import ColumnUses

Step = Callable[[pa.Array], pa.Array]

NOT_ONE_HOT = "the label is a vector, but not one-hot. Give each row one class."
_SPARK_VECTOR = {"type", "size", "indices", "values"}


class ShapeError(Exception):
    """Its arguments are the row within the batch, and the complaint."""


class Extracted(NamedTuple):
    stored: str  # the column that it is taken from
    type: pa.DataType
    steps: list[Step]

    def of(self, column: pa.Array) -> pa.Array:
        for step in self.steps:
            column = step(column.storage if isinstance(column, pa.ExtensionArray) else column)
        return column


def extractions(
    stored: Mapping[str, pa.DataType], uses: ColumnUses, singles: Collection[str]
) -> dict[str, Extracted]:
    """For the names that a job uses. `singles` are the lists that have one item in every row."""
    found = {}
    for root, root_type in stored.items():
        for name, kind, steps in _paths(root, types.plain(root_type), []):
            if (use := uses.use_of(name)) is None or (steps and name in stored):
                continue
            if use != "other":
                kind, more = _unnested(kind, use == "prediction", name in singles)
                steps = steps + more
            if name == uses.one_hot and types.is_vector(kind) and _is_numeric(kind.value_type):
                kind, steps = pa.int64(), [*steps, _hot_place]
            if steps:
                found[name] = Extracted(root, kind, steps)
    return found


def _paths(
    name: str, kind: pa.DataType, steps: list[Step]
) -> Iterator[tuple[str, pa.DataType, list[Step]]]:
    yield name, kind, steps
    for place, field in enumerate(kind if pa.types.is_struct(kind) else ()):
        inward: list[Step] = [*steps, functools.partial(pc.struct_field, indices=[place])]
        yield from _paths(f"{name}.{field.name}", types.plain(field.type), inward)


def _unnested(
    kind: pa.DataType, is_prediction: bool, is_single: bool
) -> tuple[pa.DataType, list[Step]]:
    if is_prediction and pa.types.is_struct(kind) and set(kind.names) == _SPARK_VECTOR:
        return types.plain(kind["values"].type), [_dense_values]
    if types.is_vector(kind) and (
        is_single or types.width(kind) == 1 or types.is_vector(kind.value_type)
    ):
        return kind.value_type, [_only_item]
    return kind, []


def _is_numeric(kind: pa.DataType) -> bool:
    return types.is_number(kind) or bool(pa.types.is_boolean(kind))


def _only_item(lists: pa.Array) -> pa.Array:
    lengths = pc.list_value_length(lists)
    if (row := pc.index(pc.greater(lengths, 1), True).as_py()) >= 0:
        complaint = f"the cell holds {lengths[row].as_py():,} items. Write a row for each."
        raise ShapeError(row, complaint)
    is_filled = pc.equal(lengths, 1).fill_null(False).to_numpy(zero_copy_only=False)
    items = lists.flatten()
    return (
        items if is_filled.all() else items.take(pa.array(is_filled.cumsum() - 1, mask=~is_filled))
    )


def _dense_values(vectors: pa.Array) -> pa.Array:
    if (row := pc.index(pc.equal(pc.struct_field(vectors, "type"), 0), True).as_py()) >= 0:
        raise ShapeError(row, "the vector is sparse. Convert the column with vector_to_array.")
    return pc.struct_field(vectors, "values")


def _hot_place(lists: pa.Array) -> pa.Array:
    lengths = pc.list_value_length(lists).fill_null(0).to_numpy()
    values = lists.flatten().cast(pa.float64()).to_numpy(zero_copy_only=False)
    hot, rows = np.flatnonzero(values), np.arange(len(lists)).repeat(lengths)
    is_one = np.bincount(rows[hot], np.where(values[hot] == 1, 1, 2), len(lists)) == 1
    is_one &= lengths > 1  # among longer lists, [1] is rather the number of a class
    if (is_bad := ~is_one & (lengths > 0)).any():
        raise ShapeError(int(is_bad.argmax()), NOT_ONE_HOT)
    places = np.zeros(len(lists), np.int64)
    places[rows[hot]] = hot - (lengths.cumsum() - lengths)[rows[hot]]
    return pa.array(places, mask=~is_one)
