"""Parquet's page headers, and the search for pages whose values can be read as they lie.

Headers are in Thrift's compact protocol, and their numbers are those of parquet.thrift. As in
runs.py, the bytes cannot be trusted, and every read is checked.
"""

import numpy as np
from numba import types

from calsweep.kernels.cpu.launch import Array, brief_kernel, inlined, kernel
from calsweep.kernels.cpu.runs import byte_at, check_levels

MOST_BYTES = 1024  # statistics of floats are short, so a header takes well under 100
# Beyond its own bytes, what a value's levels and index can take at worst; and a page's padding.
MOST_OVERHEAD, MOST_PADDING = 8, 4096
IDS, ABSENT, UNKNOWN = 9, -(2**63), -1
RLE = 3

_TRUE, _FALSE, _I16, _I64, _BINARY, _STRUCT = 1, 2, 4, 6, 8, 12
_TYPE, _SIZE, _STORED_SIZE, _CRC, _V1 = 1, 2, 3, 4, 5
_DATA_V1 = _PLAIN = 0

_pread = types.ExternalFunction(
    "pread", types.intp(types.intc, types.uintp, types.uintp, types.int64)
)


@inlined
def _varint(data: Array, at: int) -> tuple[int, int]:
    """Decode an integer under 2⁶³, and give its end. It is negative if it is damaged."""
    number = 0
    for place in range(min(9, len(data) - at)):
        number |= (byte_at(data, at + place) & 127) << 7 * place
        if data[at + place] < 128:
            return number, at + place + 1
    return -1, at


@brief_kernel
def read_header(data: Array, fields: Array) -> int:
    """Collect a header's integers and booleans, and return its length, or UNKNOWN.

    `fields` [IDS, IDS] gets its own in row 0, and those of each struct in the row of that one's id.
    """
    fields[:] = ABSENT
    at = depth = outer = inner = 0
    while at < len(data):
        step, kind = byte_at(data, at) >> 4, byte_at(data, at) & 15
        at += 1
        if not (step or kind):
            if not depth:
                return at
            depth -= 1
            continue
        if not step:  # a field far beyond the known ones
            return UNKNOWN
        if depth == 0:
            outer, inner = outer + step, 0
        elif depth == 1:
            inner += step
        if kind == _STRUCT:
            depth += 1
            continue
        value = 1 if kind == _TRUE else 0
        if _I16 <= kind <= _I64 or kind == _BINARY:
            number, at = _varint(data, at)
            if number < 0:
                return UNKNOWN
            value = (number >> 1) ^ -(number & 1)
            at += min(number, len(data)) if kind == _BINARY else 0
        elif kind not in (_TRUE, _FALSE):
            return UNKNOWN
        if kind != _BINARY and depth < 2 and max(outer, inner) < IDS:
            fields[outer if depth else 0, inner if depth else outer] = value
    return UNKNOWN


@inlined
def _field_end(data: Array, at: int) -> int:
    """Give the end of a field that has a four-byte length prefix. It may lie beyond the data."""
    size = 0
    for place in range(min(4, len(data) - at)):
        size |= byte_at(data, at + place) << 8 * place
    return at + 4 + size


@kernel
def find_plain_pages(
    descriptor: int,
    offsets: tuple[int, int],
    values: tuple[int, int],
    row: tuple[int, int, int],
    itemsize: int,
    found: Array,
) -> int:
    """Count the uncompressed pages in a row that hold whole rows' values, plainly, and no nulls.

    They start at the first of `offsets` in the file and of `values` in the column, and end within
    the second of each. `row` is as for `check_levels`. `found` [pages, 2] gets the start and stop
    of each one's values in the file. What is wrong with the next page is left to its reader.
    """
    (at, end), (first, stop) = offsets, values
    head, fields = np.empty(MOST_BYTES, np.uint8), np.empty((IDS, IDS), np.int64)
    for number in range(len(found)):
        read = _pread(descriptor, head.ctypes.data, min(MOST_BYTES, end - at), at)
        length = read_header(head[: max(0, read)], fields)
        size, count = fields[0, _SIZE], fields[_V1, 1]
        is_plain = (
            length != UNKNOWN
            and fields[0, _TYPE] == _DATA_V1
            and fields[0, _CRC] == ABSENT
            and fields[_V1, 2] == _PLAIN
            and fields[_V1, 3] == fields[_V1, 4] == RLE
            and 0 < count <= min(stop - first, 2**31)
            and count * itemsize < size == fields[0, _STORED_SIZE] <= end - at - length
            and size <= count * (itemsize + MOST_OVERHEAD) + MOST_PADDING
        )
        if not is_plain:
            return number
        levels = np.empty(size - count * itemsize, np.uint8)
        if _pread(descriptor, levels.ctypes.data, len(levels), at + length) < len(levels):
            return number
        middle = _field_end(levels, 0)
        if _field_end(levels, middle) != len(levels):
            return number
        if min(check_levels(levels[4:middle], levels[middle + 4 :], count, first, row)) < 0:
            return number
        found[number, 0], found[number, 1] = at + length + len(levels), at + length + size
        at, first = found[number, 1], first + count
    return len(found)
