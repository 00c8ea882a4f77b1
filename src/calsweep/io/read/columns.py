"""Key columns as masks, text, and small integer codes into their distinct values."""

import functools
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
import numpy.typing as npt
import pyarrow as pa
import pyarrow.compute as pc

from calsweep.core.arrays import Codes, Indices, Mask

_DENSE_COMBINATIONS = 1 << 20
_SCIENTIFIC = r"^-?[0-9]\.[0-9]+[eE][-+][0-9]{1,2}$"


class Coded(NamedTuple):
    """A column as each row's index [n] into its distinct values."""

    codes: Codes
    values: pa.Array  # null is a value like any other; some may not occur


def encode(column: pa.Array | Coded) -> Coded:
    if isinstance(column, Coded):
        return column
    if pa.types.is_null(column.type):
        column = column.cast(pa.large_string())
    if pa.types.is_float16(column.type):
        column = column.cast(pa.float32())
    if pa.types.is_dictionary(column.type) and len(column.dictionary) > len(column):
        column = column.dictionary_decode()
    if not pa.types.is_dictionary(column.type):
        coded = pc.dictionary_encode(column, null_encoding="encode")
        return Coded(coded.indices.to_numpy(), coded.dictionary)
    # A dictionary made elsewhere may hold null, or a value twice.
    indices, values = column.indices, column.dictionary
    if indices.null_count:
        indices = indices.fill_null(len(values))
        values = pa.concat_arrays([values, pa.nulls(1, values.type)])
    recode, distinct = encode(values)
    codes = indices.to_numpy()
    return Coded(codes if len(distinct) == len(values) else recode.take(codes), distinct)


def decoded(column: pa.Array) -> pa.Array:
    """Undo dictionary encoding, which text may have in one batch and not in the next."""
    return column.dictionary_decode() if pa.types.is_dictionary(column.type) else column


class Groups:
    """The combinations of values that occur in some columns, in ascending order with null last."""

    def __init__(self, columns: Sequence[pa.Array | Coded]) -> None:
        self.values: list[pa.Array] = []  # for each column, its value in each group
        self.size = 1
        self._steps: list[_Step] = []
        codes = np.zeros(1, np.int32)
        for column in columns:
            of_row, distinct = encode(column)
            order, count = pc.array_sort_indices(distinct).to_numpy(), len(distinct)
            combined = np.argsort(order).take(of_row) + codes * np.int64(count)
            bound = self.size * count
            if bound > _DENSE_COMBINATIONS:
                present = np.unique(combined)
            else:
                present = np.flatnonzero(np.bincount(combined, minlength=bound))
            step = _Step(distinct.take(order), present, bound)
            self._steps.append(step)
            self.values = [earlier.take(present // count) for earlier in self.values]
            self.values.append(step.distinct.take(present % count))
            codes, self.size = step.number(combined), len(present)
        self.codes: Codes = codes  # the group of each row that they were made from

    def find(self, columns: Sequence[pa.Array | Coded]) -> Codes:
        """The group of each new row. The result is arbitrary for an unseen combination."""
        codes = np.zeros(1, np.int32)
        for column, step in zip(columns, self._steps, strict=True):
            of_row, distinct = encode(column)
            if not self.size:
                return np.zeros(len(of_row), np.int32)
            places = pc.index_in(distinct, step.distinct).fill_null(_ZERO).to_numpy()
            is_first = len(codes) == 1 and not codes[0]
            if is_first:  # map the few distinct values, and not every row
                codes = step.number(places).take(of_row)
            else:
                codes = step.number(places.take(of_row) + codes * np.int64(len(step.distinct)))
        return codes

    def names(self) -> list[tuple[str | None, ...]]:
        """Each group's values as text, which is comparable across files and types."""
        columns = [texts(column).to_pylist() for column in self.values]
        return list(zip(*columns, strict=True)) if columns else [()]

    def positions_in(self, names: Iterable[tuple[str | None, ...]]) -> Codes:
        """Each group's index among the names of other groups, or -1."""
        positions = {name: position for position, name in enumerate(names)}
        return np.array([positions.get(name, -1) for name in self.names()], np.int32)

    def describe(self, model: int) -> str:
        """Words that say which model a message is about, if there are several."""
        values = ", ".join(repr(column[model].as_py()) for column in self.values)
        return f" of the model {values}" if values else ""


_ZERO = pa.scalar(0, pa.int32())


class _Step:
    """One column of a grouping: its values, and which of their pairs with earlier groups occur."""

    def __init__(self, distinct: pa.Array, present: npt.NDArray[np.int64], bound: int) -> None:
        self.distinct, self._present, self._bound = distinct, present, bound

    @functools.cached_property
    def _table(self) -> Codes:
        table = np.zeros(self._bound, np.int32)
        table[self._present] = np.arange(len(self._present))
        return table

    def number(self, pairs: npt.NDArray[np.integer]) -> Codes:
        if self._bound <= _DENSE_COMBINATIONS:
            return self._table.take(pairs)
        return self._present[:-1].searchsorted(pairs).astype(np.int32)


def count_codes(codes: Codes, size: int, weights: Any = None) -> npt.NDArray[Any]:
    """Count the rows, or add up the weights, of each of `size` codes: [n] to [size]."""
    if size > 1:
        return np.bincount(codes, weights, size)
    return np.array([len(codes) if weights is None else weights.sum()])


def order_by_code(codes: npt.NDArray[np.integer], size: int) -> tuple[Indices, Indices]:
    """The rows in a stable order of their codes, and where each code begins and the last ends."""
    # numpy sorts keys of up to 16 bits by radix, in linear time.
    narrow = codes.astype(np.uint8 if size <= 1 << 8 else np.uint16) if size <= 1 << 16 else codes
    order = np.argsort(narrow, kind="stable")
    return order, np.append(0, np.bincount(codes, minlength=size).cumsum())


def rows_by_code(codes: npt.NDArray[np.integer], size: int) -> list[Indices]:
    """For each code, the rows that have it, in their order."""
    order, bounds = order_by_code(codes, size)
    return np.split(order, bounds[1:-1])


def texts(values: pa.Array) -> pa.Array:
    """Values as text, in which 1.0 is "1" and True is "true"."""
    if pa.types.is_fixed_size_binary(values.type) or "binary" in str(values.type):
        try:
            return values.cast(pa.large_binary()).cast(pa.large_string())
        except pa.ArrowInvalid:
            values = pa.array([value and value.hex() for value in values.to_pylist()])
    return values.cast(pa.large_string())


def texts_by_row(column: pa.Array) -> pa.Array:
    """Convert a column to text as `texts` does, spelling each distinct value only once."""
    codes, values = encode(column)
    return texts(values).take(codes)


def text_of(value: Any) -> str:
    """A setting's value as `texts` would show it in a column."""
    return str(texts(pa.array([value]))[0].as_py() if isinstance(value, bool | float) else value)


def spelled(values: pa.Array) -> pa.Array:
    """Labels as text, in which equal numbers look alike: 1.0 is 1, and -0.0 is 0."""
    if pa.types.is_floating(values.type) or pa.types.is_decimal(values.type):
        numbers = (number and float(number) for number in values.to_pylist())
        plain = [None if n is None else str(int(n)) if n % 1 == 0 else str(n) for n in numbers]
        return pa.array(plain, pa.large_string())
    words = texts(values)
    has_exponent = pc.match_substring_regex(words, _SCIENTIFIC)
    if pc.any(has_exponent).as_py():
        numbers = pc.if_else(has_exponent, words, None).cast(pa.float64())
        words = pc.if_else(has_exponent, spelled(numbers), words)
    return pc.replace_substring_regex(words, r"^(-?[0-9]+)\.0*$", r"\1")


def as_mask(truths: pa.Array) -> Mask:
    """Convert booleans to a numpy mask [n], in which null is false."""
    filled = truths.fill_null(False) if truths.null_count else truths
    return np.asarray(filled.to_numpy(zero_copy_only=False))


def nulls(column: pa.Array) -> Mask:
    return as_mask(column.is_null()) if column.null_count else np.zeros(len(column), np.bool_)


def missing(column: pa.Array) -> Mask:
    """Mark the rows [n] that are null, or the NaN that pandas writes for null."""
    is_float = pa.types.is_floating(column.type)
    return as_mask(column.is_null(nan_is_null=True)) if is_float else nulls(column)


def first_unequal(ours: pa.Array, theirs: pa.Array) -> int | None:
    """Find the first row in which two columns differ. NaN and null are all equal."""
    if pa.types.is_floating(ours.type):
        ours, theirs = (
            pc.if_else(one.is_null(nan_is_null=True), None, one) for one in (ours, theirs)
        )
    if ours.equals(theirs):
        return None
    return next(row for row in range(len(ours)) if not ours[row].equals(theirs[row]))


def integers(column: pa.Array) -> npt.NDArray[np.integer]:
    """Convert a column to numpy integers [n], with 0 for null."""
    return np.asarray((column.fill_null(0) if column.null_count else column).to_numpy())


def floats(column: pa.Array) -> npt.NDArray[np.float64]:
    """Convert a column to float64 [n], with NaN for null."""
    return np.array(column.cast(pa.float64(), safe=False).to_numpy(zero_copy_only=False))


def equals(column: pa.Array, value: object) -> Mask:
    """Where a column holds a setting's value, whichever types the two have."""
    is_boolean = pa.types.is_boolean(column.type)
    if value is None or (is_boolean and type(value) is int):
        return np.zeros(len(column), np.bool_)
    if pa.types.is_integer(column.type) and type(value) is int:
        is_equal: Mask = integers(column) == value
        return is_equal & ~nulls(column) if column.null_count else is_equal
    codes, values = encode(column)
    word = pa.scalar(text_of(value).lower() if is_boolean else text_of(value), pa.large_string())
    return as_mask(pc.equal(spelled(values), word)).take(codes)
