"""Normalise Arrow types, so that equivalent ones from different writers compare equal."""

from __future__ import annotations

from collections.abc import Iterable

import pyarrow as pa

from calsweep.core.lazy import torch


def plain(kind: pa.DataType) -> pa.DataType:
    """Give the one type that stands for all with the same values, such as string for text."""
    if pa.types.is_primitive(kind):
        return kind
    if pa.types.is_dictionary(kind):
        return plain(kind.value_type)
    if isinstance(kind, pa.FixedShapeTensorType) and sum(size > 1 for size in kind.shape) > 1:
        return kind  # not a vector, and so refused where one is needed
    if isinstance(kind, pa.BaseExtensionType):
        return plain(kind.storage_type)
    if kind in (pa.large_string(), pa.string_view()):
        return pa.string()
    if kind in (pa.large_binary(), pa.binary_view()):
        return pa.binary()
    if pa.types.is_decimal(kind) and kind.bit_width < 128:
        return pa.decimal128(kind.precision, kind.scale)
    if pa.types.is_fixed_size_list(kind):
        return pa.list_(plain(kind.value_type), kind.list_size)
    if isinstance(kind, pa.ListType | pa.LargeListType | pa.ListViewType | pa.LargeListViewType):
        return pa.list_(plain(kind.value_type))
    return kind


def common(first: pa.DataType, second: pa.DataType) -> pa.DataType | None:
    """The plain type that holds both without changing their meaning, if there is one."""
    if first == second or pa.types.is_null(second):
        return first
    if pa.types.is_null(first):
        return second
    if pa.types.is_integer(first) and pa.types.is_integer(second):
        return pa.int64()
    are_times = pa.types.is_timestamp(first) and pa.types.is_timestamp(second)
    if are_times and (first.tz is None) == (second.tz is None):
        unit = max(first.unit, second.unit, key=["s", "ms", "us", "ns"].index)
        return pa.timestamp(unit, first.tz if first.tz == second.tz else "UTC")
    if is_vector(first) and is_vector(second) and first.value_type == second.value_type:
        return None if width(first) and width(second) else pa.list_(first.value_type)
    return None


def may_change(kind: pa.DataType, common_kind: pa.DataType) -> bool:
    """Whether some value of this type has no equal in the type that it shares with others."""
    return kind != common_kind and kind in (pa.int64(), pa.uint64())


def is_numeric(kind: pa.DataType) -> bool:
    """Whether it is a number or a boolean."""
    return is_number(kind) or bool(pa.types.is_boolean(kind))


def is_vector(kind: pa.DataType) -> bool:
    return isinstance(kind, pa.ListType | pa.FixedSizeListType)


def is_number(kind: pa.DataType) -> bool:
    has_fraction = pa.types.is_floating(kind) or pa.types.is_decimal(kind)
    return bool(has_fraction or pa.types.is_integer(kind))


def width(kind: pa.DataType) -> int | None:
    """The length of every row, where the type fixes it."""
    return kind.list_size if isinstance(kind, pa.FixedSizeListType) else None


def depth(kind: pa.DataType) -> int:
    """The number of axes in each row."""
    if isinstance(kind, pa.FixedShapeTensorType):
        return len(kind.shape)
    return 1 + depth(kind.value_type) if is_vector(kind) else 0


def innermost(kind: pa.DataType) -> pa.DataType:
    return innermost(kind.value_type) if depth(kind) else kind


def tensor_dtype(kinds: Iterable[pa.DataType]) -> torch.dtype:
    """The tensor type of these columns: their own float type if they share one, or float64."""
    elements = set(map(innermost, kinds))
    if elements == {pa.float16()}:
        return torch.float16
    return torch.float32 if elements == {pa.float32()} else torch.float64


def cast(array: pa.Array, kind: pa.DataType) -> pa.Array:
    """Cast to a `plain` type. Dictionary-encoded text stays encoded."""
    array = array.storage if isinstance(array, pa.ExtensionArray) else array
    if kind == pa.string() and pa.types.is_dictionary(array.type):
        parts = array.indices.cast(pa.int32()), array.dictionary.cast(pa.large_string())
        return pa.DictionaryArray.from_arrays(*parts, safe=False)  # a cast would check each row
    kind = pa.large_string() if kind == pa.string() else kind
    return array if array.type == kind else array.cast(kind)
