"""A page's header. The numbers of its structs and fields are those of parquet.thrift."""

import enum
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from calsweep.core import lazy

if TYPE_CHECKING:
    from calsweep.kernels.cpu import pages
else:
    pages = lazy.Module("calsweep.kernels.cpu.pages")


class UnsupportedError(Exception):
    """Possibly valid Parquet that this reader cannot handle. The message names the feature."""


class PageType(enum.IntEnum):
    DATA_V1 = 0
    DICTIONARY = 2
    DATA_V2 = 3


class Encoding(enum.IntEnum):
    PLAIN = 0
    PLAIN_DICTIONARY = 2
    RLE_DICTIONARY = 8
    BYTE_STREAM_SPLIT = 9


class Header(NamedTuple):
    length: int  # of the header itself
    type: PageType
    size: int  # of the body, once it is decompressed
    stored_size: int
    crc: int | None
    values: int
    encoding: Encoding
    # V2 keeps its levels uncompressed, ahead of the values.
    repetition_bytes: int = 0
    definition_bytes: int = 0
    is_compressed: bool = True


def parse_header(data: bytes) -> Header:
    fields = np.empty((pages.IDS, pages.IDS), np.int64)
    length = pages.read_header(np.frombuffer(bytearray(data), np.uint8), fields)

    def optional(struct: int, field: int) -> int | None:
        value = fields.item(struct, field)
        return None if value == pages.ABSENT else value

    def required(struct: int, field: int) -> int:
        if length == pages.UNKNOWN or (value := optional(struct, field)) is None:
            raise ValueError("a field is missing")
        return value

    try:
        kind = PageType(required(0, 1))
        start = length, kind, required(0, 2), required(0, 3), optional(0, 4)
        if kind == PageType.DICTIONARY:
            return Header(*start, required(7, 1), Encoding(required(7, 2)))
        if kind == PageType.DATA_V1:
            if not required(5, 3) == required(5, 4) == pages.RLE:
                raise ValueError("levels in an old encoding")
            return Header(*start, required(5, 1), Encoding(required(5, 2)))
        if required(8, 2):
            raise UnsupportedError("nulls or empty rows")
        levels, is_compressed = (required(8, 6), required(8, 5)), optional(8, 7) != 0
        return Header(*start, required(8, 1), Encoding(required(8, 4)), *levels, is_compressed)
    except ValueError:
        raise UnsupportedError("a page of another kind") from None
