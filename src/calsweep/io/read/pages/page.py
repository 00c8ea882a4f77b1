"""Validate and decode the pages of one column chunk."""

import zlib
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import numpy.typing as npt
import pyarrow as pa

from calsweep.core import lazy
from calsweep.io.read.pages.extents import Bytes, ChunkBytes, Extent, InMemory, OnDisk
from calsweep.io.read.pages.header import (
    Encoding,
    Header,
    PageType,
    UnsupportedError,
    parse_header,
)
from calsweep.io.read.pages.plain import MOST_PAGES, PlainPages

if TYPE_CHECKING:
    from calsweep.kernels.cpu import pages, runs
else:
    pages = lazy.Module("calsweep.kernels.cpu.pages")
    runs = lazy.Module("calsweep.kernels.cpu.runs")

Array = npt.NDArray[Any]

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

    @property
    def row(self) -> tuple[int, int, int]:
        """What `runs.check_levels` must know of a row."""
        return self.length, self.inner, self.defined


def pages_of(
    chunk: ColumnChunk, stored: ChunkBytes, first: int, run_bytes: int
) -> Iterator["Page | PlainPages"]:
    """Yield a chunk's data pages, with no value read. Values are numbered from `first`.

    Plain pages come together, up to `run_bytes` of values at a time.
    """
    at, stop, dictionary = 0, first + chunk.values, None
    while first < stop:
        if at >= chunk.size:
            raise OSError("its pages do not hold the values that its footer counts")
        if isinstance(stored, OnDisk) and not chunk.codec:
            values = first, min(stop, first + run_bytes // chunk.word.itemsize)
            if plain := _plain_pages(chunk, stored.part(at, chunk.size - at), values):
                yield plain
                at, first = plain.end - stored.offset, plain.stop
                continue
        head = stored.part(at, min(pages.MOST_BYTES, chunk.size - at))
        header = parse_header(head.read().tobytes())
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


def _plain_pages(chunk: ColumnChunk, rest: OnDisk, values: tuple[int, int]) -> PlainPages | None:
    """Find the plain pages that `rest` begins with, within this range of the column's values."""
    found, itemsize = np.empty((MOST_PAGES, 2), np.int64), chunk.word.itemsize
    offsets = rest.offset, rest.offset + rest.size
    count = pages.find_plain_pages(rest.descriptor, offsets, values, chunk.row, itemsize, found)
    return PlainPages(rest.descriptor, found[:count], values[0], itemsize) if count else None


def _check_sizes(header: Header, chunk: ColumnChunk) -> None:
    """Check a header's sizes before they are used to allocate memory."""
    levels = header.repetition_bytes, header.definition_bytes
    most = header.values * (chunk.word.itemsize + pages.MOST_OVERHEAD) + pages.MOST_PADDING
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
            repeated, defined = runs.check_levels(
                repetitions, definitions, header.values, self.start, chunk.row
            )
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
    """Decode the variable-length integer that the content begins with."""
    size = 0
    for place, byte in enumerate(content[:5].tolist()):
        size |= (byte & 127) << 7 * place
        if byte < 128:
            return int(size)
    return None


def _prefixed(body: Extent) -> tuple[Bytes, Extent]:
    """Split off a field that has a four-byte length prefix."""
    size = int.from_bytes(body.part(0, min(4, body.size)).read().data, "little")
    if 4 + size > body.size:
        raise OSError("a page's levels run beyond its end")
    return body.part(4, size).read(), body.part(4 + size, body.size - 4 - size)
