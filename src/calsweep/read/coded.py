"""Columns as small integer codes into their distinct values."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import numpy.typing as npt
import pyarrow as pa
import pyarrow.compute as pc

Codes = npt.NDArray[np.int32]

_DENSE_COMBINATIONS = 1 << 22
_COUNTED_AT_ONCE = 1 << 16


class Coded(NamedTuple):
    codes: Codes
    values: pa.Array  # null is a value like any other; some may not occur


class Groups(NamedTuple):
    codes: Codes
    values: list[pa.Array]  # for each column, its value in each group
    size: int

    def names(self) -> list[tuple[str | None, ...]]:
        """Each group's values as text, which other files would spell alike."""
        return list(zip(*(texts(column).to_pylist() for column in self.values), strict=True)) or [
            ()
        ]

    def describe(self, model: int) -> str:
        """Words that say which model a message is about, if there are several."""
        values = ", ".join(repr(column[model].as_py()) for column in self.values)
        return f" of the model {values}" if values else ""


def encode(column: pa.ChunkedArray) -> Coded:
    if pa.types.is_null(column.type):
        column = column.cast(pa.string())
    if pa.types.is_float16(column.type):
        column = column.cast(pa.float32())
    if not pa.types.is_dictionary(column.type):
        column = pc.dictionary_encode(column)
    whole = column.unify_dictionaries().combine_chunks()
    # A dictionary made elsewhere may hold null, or a value twice.
    with_null = pa.concat_arrays([whole.dictionary, pa.nulls(1, whole.dictionary.type)])
    distinct = pc.dictionary_encode(with_null, null_encoding="encode")
    indices = whole.indices.fill_null(len(with_null) - 1) if whole.null_count else whole.indices
    codes, recode = indices.to_numpy(), distinct.indices.to_numpy()
    return Coded(
        codes if len(distinct.dictionary) == len(recode) else recode[codes], distinct.dictionary
    )


def group(columns: Sequence[Coded]) -> Groups:
    """The combinations of values that occur, in ascending order with null last."""
    codes, size = np.zeros(len(columns[0].codes), np.int32), 1
    values: list[pa.Array] = []
    for column in columns:
        order, count = pc.array_sort_indices(column.values).to_numpy(), len(column.values)
        ranks = np.argsort(order).take(column.codes)
        present, codes = _compact(
            ranks + codes * np.int64(count) if values else ranks, size * count
        )
        values = [earlier.take(present // count) for earlier in values]
        values.append(column.values.take(order[present % count]))
        size = len(present)
    return Groups(codes, values, size)


def _compact(codes: npt.NDArray[np.int64], bound: int) -> tuple[npt.NDArray[np.int64], Codes]:
    if bound > _DENSE_COMBINATIONS:
        present, dense = np.unique(codes, return_inverse=True)
        return present, dense.astype(np.int32)
    occurs = np.bincount(codes, minlength=bound) > 0
    return np.flatnonzero(occurs), (np.cumsum(occurs, dtype=np.int32) - np.int32(1)).take(codes)


def count_codes(codes: Codes, size: int) -> npt.NDArray[np.int64]:
    """In parts, as bincount would widen them all to 64 bits first."""
    counts = np.zeros(size, np.int64)
    for start in range(0, len(codes), step := max(_COUNTED_AT_ONCE, size)):
        part = codes[start : start + step]
        counts += len(part) if size == 1 else np.bincount(part, minlength=size)
    return counts


def rows_by_code(codes: Codes, size: int) -> list[npt.NDArray[np.intp]]:
    """For each code, the rows that have it, in their order."""
    # numpy sorts 16-bit keys by radix, in linear time.
    order = np.argsort(codes.astype(np.uint16) if size <= 1 << 16 else codes, kind="stable")
    return np.split(order, np.cumsum(count_codes(codes, size))[:-1])


def texts(values: pa.Array) -> pa.Array:
    """Values as text, in which 1.0 is "1" and True is "true"."""
    if pa.types.is_fixed_size_binary(values.type) or "binary" in str(values.type):
        try:
            return values.cast(pa.large_binary()).cast(pa.large_string())
        except pa.ArrowInvalid:
            values = pa.array([value and value.hex() for value in values.to_pylist()])
    return values.cast(pa.large_string())


def text_of(value: Any) -> str:
    """A setting's value as `texts` would show it in a column."""
    return str(texts(pa.array([value]))[0].as_py() if isinstance(value, bool | float) else value)
