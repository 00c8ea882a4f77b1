"""Validate and decode the pages of one column chunk."""

import zlib
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import numpy.typing as npt
import pyarrow as pa

from calsweep.core import lazy
from calsweep.io.read.pages.extents import Bytes, ChunkBytes, Extent, InMemory
from calsweep.io.read.pages.header import (
    MOST_BYTES,
    Encoding,
    Header,
    PageType,
    UnsupportedError,
    parse_header,
    varint,
)

if TYPE_CHECKING:
    from calsweep.kernels.cpu import runs
else:
    runs = lazy.Module("calsweep.kernels.cpu.runs")

Array = npt.NDArray[Any]

# Beyond its own bytes, what a value's levels and index can take at worst; and padding.
_MOST_OVERHEAD, _MOST_PADDING = 8, 4096
_WRONG_SIZE = "a page does not have the size that its header gives"


class ColumnChunk(NamedTuple):
    """What the footer says of a column in one row group."""

    offset: int
    size: int
    codec: str | None
    values: int
    length: int  # of each row, if they have one
    defined: int  # the definition level of a value that is not null
    word: np.dtype[Any]  # the unsigned integer that is as wide as a value
    inner: int = 0  # the length of the lists within a row, if it has any


def pages_of(chunk: ColumnChunk, stored: ChunkBytes, first: int) -> Iterator["Page"]:
    """A chunk's data pages, with only their headers read. Values are numbered from `first`."""
    at, stop, dictionary = 0, first + chunk.values, None
    while first < stop:
        if at >= chunk.size:
            raise OSError("its pages do not hold the values that its footer counts")
        header = parse_header(stored.part(at, min(MOST_BYTES, chunk.size - at)).read().tobytes())
        start, at = at + header.length, at + header.length + header.stored_size
        _check_sizes(header, chunk)
        if at > chunk.size:
            raise OSError("a page runs beyond the end of its column")
        body = stored.part(start, header.stored_size)
        if header.type == PageType.DICTIONARY:
            if dictionary is not None:
                raise OSError("a column has two dictionaries")
            dictionary = _dictionary(header, body, chunk)
        elif header.values > stop - first:
            raise OSError("its pages hold more values than its footer counts")
        elif header.values:
            yield Page(header, body, chunk, dictionary, first)
            first += header.values


def _check_sizes(header: Header, chunk: ColumnChunk) -> None:
    """Check a header's sizes before they are used to allocate memory."""
    levels = header.repetition_bytes, header.definition_bytes
    most = header.values * (chunk.word.itemsize + _MOST_OVERHEAD) + _MOST_PADDING
    if (
        min(header.values, *levels) < 0
        or not sum(levels) <= min(header.size, header.stored_size) <= header.size <= most
        or (not (chunk.codec and header.is_compressed) and header.size != header.stored_size)
    ):
        raise OSError(_WRONG_SIZE)


def _dictionary(header: Header, body: Extent, chunk: ColumnChunk) -> Array:
    if header.size != header.values * chunk.word.itemsize:
        raise OSError(_WRONG_SIZE)
    if header.encoding > Encoding.PLAIN_DICTIONARY or header.values > chunk.values:
        raise UnsupportedError("a dictionary of another kind")
    content = _decompressed(_verified(body, header), chunk.codec, header.size)
    dictionary = np.empty(header.values, chunk.word)
    content.read_into(dictionary.view(np.uint8))
    return dictionary


class Page:
    """Values `start` to `stop` of a column. One thread at a time may use it."""

    def __init__(
        self, header: Header, body: Extent, chunk: ColumnChunk, dictionary: Array | None, start: int
    ) -> None:
        self._header, self._body, self._chunk, self._dictionary = header, body, chunk, dictionary
        self.start, self.stop = start, start + header.values
        self._after_levels: Extent | None = None
        self._encoded: Extent | None = None

    def prove(self) -> Extent:
        """Check that the levels describe whole rows with no nulls. Return the bytes after them."""
        if self._after_levels is None:
            header, chunk = self._header, self._chunk
            repetitions, definitions, rest = self._split(_verified(self._body, header))
            defined = runs.check_definitions(definitions, header.values, chunk.defined)
            given = repetitions, header.values, chunk.length
            if chunk.inner:
                repeated = runs.check_nested_repetitions(
                    *given, chunk.inner, self.start % chunk.length
                )
            else:
                repeated = runs.check_repetitions(*given, -self.start % chunk.length)
            for levels, used, what in (
                (definitions, defined, "nulls or empty rows"),
                (repetitions, repeated, "rows of different lengths"),
            ):
                if used == runs.DIFFERENT:
                    raise UnsupportedError(what)
                if used == runs.DAMAGED or (header.type == PageType.DATA_V2 and used < len(levels)):
                    raise OSError("a page's levels do not have the size that it gives")
            self._after_levels = rest
        return self._after_levels

    def _split(self, body: Extent) -> tuple[Bytes, Bytes, Extent]:
        """Split a page into repetition levels, definition levels and the rest."""
        header = self._header
        if header.type == PageType.DATA_V2:
            size = header.repetition_bytes + header.definition_bytes
            levels, rest = body.part(0, size).read(), body.part(size, body.size - size)
            return levels[: header.repetition_bytes], levels[header.repetition_bytes :], rest
        repetitions, body = _prefixed(_decompressed(body, self._chunk.codec, header.size))
        return repetitions, *_prefixed(body)

    def _values(self) -> Extent:
        """The values' bytes, decompressed but not decoded."""
        header, stored = self._header, self.prove()
        if header.type == PageType.DATA_V2 and header.is_compressed:
            size = header.size - header.repetition_bytes - header.definition_bytes
            stored = _decompressed(stored, self._chunk.codec, size)
        is_coded = header.encoding in (Encoding.PLAIN_DICTIONARY, Encoding.RLE_DICTIONARY)
        if not is_coded and stored.size != header.values * self._chunk.word.itemsize:
            raise OSError(_WRONG_SIZE)
        return stored if header.encoding == Encoding.PLAIN else InMemory(stored.read())

    def fill(self, values: Array, first: int) -> None:
        """Decode this page's part of `values`, which starts at the column's value `first`."""
        self.prove()
        skipped, itemsize = max(0, first - self.start), values.itemsize
        target = values[max(0, self.start - first) : self.stop - first]
        if not len(target):
            return
        self._encoded = encoded = self._encoded or self._values()
        if self._header.encoding == Encoding.PLAIN:
            encoded.part(skipped * itemsize, target.nbytes).read_into(target.view(np.uint8))
        elif self._header.encoding == Encoding.BYTE_STREAM_SPLIT:
            runs.join_streams(encoded.read().reshape(itemsize, -1), skipped, target)
        elif self._dictionary is None:
            raise OSError("a page needs a dictionary that is not there")
        elif not runs.look_up(encoded.read(), skipped, self._dictionary, target):
            raise OSError("a page's indices do not fit its dictionary")


def _verified(body: Extent, header: Header) -> Extent:
    if header.crc is None:
        return body
    content = body.read()
    if zlib.crc32(content.data) != header.crc % 2**32:
        raise OSError("a page's checksum does not match its content")
    return InMemory(content)


def _decompressed(stored: Extent, codec: str | None, size: int) -> Extent:
    if codec is None:
        return stored
    content = stored.read()
    # pyarrow would leave the rest of its buffer as it found it.
    if codec == "snappy" and _snappy_size(content) != size:
        raise OSError(_WRONG_SIZE)
    return InMemory(np.frombuffer(pa.Codec(codec).decompress(content, size), np.uint8))


def _snappy_size(content: Bytes) -> int | None:
    try:
        return varint(content[:5].tobytes(), 0)[0]
    except ValueError:
        return None


def _prefixed(body: Extent) -> tuple[Bytes, Extent]:
    """Split off a field that has a four-byte length prefix."""
    size = int.from_bytes(body.part(0, min(4, body.size)).read().data, "little")
    if 4 + size > body.size:
        raise OSError("a page's levels run beyond its end")
    return body.part(4, size).read(), body.part(4 + size, body.size - 4 - size)
