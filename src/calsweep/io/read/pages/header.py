"""A page's header, from Thrift's compact protocol. Numbers are those of parquet.thrift."""

import enum
from typing import NamedTuple

MOST_BYTES = 1024  # statistics of floats are short, so a header takes well under 100

_TRUE, _FALSE, _I16, _I32, _I64, _BINARY, _STRUCT = 1, 2, 4, 5, 6, 8, 12
_RLE, _DEEPEST = 3, 4

Fields = dict[tuple[int, ...], int]  # by the ids that lead to each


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
    fields: Fields = {}
    try:
        length = _struct(data, 0, (), fields)
        kind = PageType(fields[1,])
        start = length, kind, fields[2,], fields[3,], fields.get((4,))
        if kind == PageType.DICTIONARY:
            return Header(*start, fields[7, 1], Encoding(fields[7, 2]))
        if kind == PageType.DATA_V1:
            if not fields[5, 3] == fields[5, 4] == _RLE:
                raise ValueError("levels in an old encoding")
            return Header(*start, fields[5, 1], Encoding(fields[5, 2]))
        if fields[8, 2]:
            raise UnsupportedError("nulls or empty rows")
        levels, is_compressed = (fields[8, 6], fields[8, 5]), bool(fields.get((8, 7), True))
        return Header(*start, fields[8, 1], Encoding(fields[8, 4]), *levels, is_compressed)
    except (LookupError, ValueError):
        raise UnsupportedError("a page of another kind") from None


def _struct(data: bytes, at: int, path: tuple[int, ...], fields: Fields) -> int:
    """Collect a struct's integers and booleans into `fields`, and return its end offset."""
    field = 0
    while byte := data[at]:
        step, kind = divmod(byte, 16)
        if not step:
            raise ValueError("a field far beyond the known ones")
        field, at = field + step, at + 1
        if kind in (_I16, _I32, _I64):
            zigzag, at = varint(data, at)
            fields[*path, field] = (zigzag >> 1) ^ -(zigzag & 1)
        elif kind in (_TRUE, _FALSE):
            fields[*path, field] = kind == _TRUE
        elif kind == _BINARY:
            at = sum(varint(data, at))
        elif kind == _STRUCT and len(path) < _DEEPEST:
            at = _struct(data, at, (*path, field), fields)
        else:
            raise ValueError("a type that no known field has")
    return at + 1


def varint(data: bytes, at: int) -> tuple[int, int]:
    """Decode the variable-length integer at `at`, and return it with its end offset."""
    value = 0
    for place, byte in enumerate(data[at : at + 10]):
        value |= (byte & 127) << 7 * place
        if byte < 128:
            return value, at + place + 1
    raise ValueError("a number has no end")
