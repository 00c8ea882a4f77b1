"""A column of float lists over some row groups, as batches of any number of rows."""

import collections
import contextlib
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from calsweep.core import limits
from calsweep.core.lazy import Tensor
from calsweep.io.read import types
from calsweep.io.read.pages.extents import FileBytes, open_file
from calsweep.io.read.pages.header import UnsupportedError
from calsweep.io.read.pages.page import ColumnChunk, Page, pages_of
from calsweep.io.read.pages.plain import PlainPages
from calsweep.io.read.source import Buffers
from calsweep.io.storage.location import Location

_CODECS = {"UNCOMPRESSED": None, "SNAPPY": "snappy", "ZSTD": "zstd"}
_STORED_AS = {
    pa.float16(): ("FIXED_LEN_BYTE_ARRAY", 2),
    pa.float32(): ("FLOAT", 0),
    pa.float64(): ("DOUBLE", 0),
}


class PageReader:
    def __init__(
        self,
        chunks: Sequence[ColumnChunk],
        stored: FileBytes,
        buffers: Buffers,
        pool: ThreadPoolExecutor | None = None,
        threads: int = 1,
    ) -> None:
        """Read into `buffers`, with the pages of each shared among a pool of that many threads."""
        self._length, self._word, inner = chunks[0].length, chunks[0].word, chunks[0].inner
        self._shape = (self._length // inner, inner) if inner else (self._length,)
        self._pages = _pages(chunks, stored, buffers.size // threads)
        self._allocate, self._map = buffers.allocate, pool.map if pool else map
        self._done = 0  # values
        self._ahead: list[Page | PlainPages] = []  # what holds the next value, once it is known

    def read(self, rows: int) -> Tensor:
        """The next rows [rows, K] or [rows, M, K], in their stored type."""
        first, buffer = self._done, self._allocate(rows * self._length * self._word.itemsize)
        values = buffer.numpy().view(self._word)
        self._visit(rows, lambda page: page.fill(values, first))
        dtype = types.tensor_dtype([pa.from_numpy_dtype(f"f{values.itemsize}")])
        return buffer.view(dtype).view(rows, *self._shape)

    def skip(self, rows: int) -> None:
        """Skip rows. Their levels are still checked, as later rows' offsets depend on them."""
        self._visit(rows, lambda page: page.prove())

    def _visit(self, rows: int, work: Callable[[Page | PlainPages], object]) -> None:
        """Visit pages up to the next row's first level, which proves that the last row ended."""
        self._done += rows * self._length

        def pages() -> Iterator[Page | PlainPages]:
            while page := self._ahead.pop() if self._ahead else next(self._pages, None):
                if page.stop > self._done:
                    self._ahead.append(page)
                yield page
                if self._ahead:
                    return

        collections.deque(self._map(work, pages()), maxlen=0)


def _pages(
    chunks: Sequence[ColumnChunk], stored: FileBytes, run_bytes: int
) -> Iterator[Page | PlainPages]:
    first = 0
    for chunk in chunks:
        yield from pages_of(chunk, stored(chunk.offset, chunk.size), first, run_bytes)
        first += chunk.values


@contextlib.contextmanager
def open_column(
    path: Location, chunks: Sequence[ColumnChunk], buffers: Buffers, threads: int
) -> Iterator[PageReader]:
    """Open a column of lists, from what `chunk_of` says of it in each row group."""
    if len({chunk.length for chunk in chunks}) > 1:
        raise UnsupportedError("rows of different lengths")
    with open_file(path) as stored, ThreadPoolExecutor(threads) as pool:
        yield PageReader(chunks, stored, buffers, pool if threads > 1 else None, threads)


def chunk_of(
    metadata: pq.FileMetaData, row_group: int, leaf: int, kind: pa.DataType, inner: int = 0
) -> ColumnChunk:
    """Describe lists of the plain type `kind`, whose values are Parquet's column `leaf`, in one
    row group. Raise UnsupportedError if pyarrow must read them.

    For lists of lists, `inner` is the length that those are thought to have.
    """
    group, schema = metadata.row_group(row_group), metadata.schema.column(leaf)
    column, defined = group.column(leaf), schema.max_definition_level
    item, depth = types.innermost(kind), 2 if inner else 1
    fixed_bytes = max(0, schema.length) if item == pa.float16() else 0
    if _STORED_AS.get(item) != (schema.physical_type, fixed_bytes) or column.file_path:
        raise UnsupportedError(f"lists of {item}")
    if schema.max_repetition_level != depth or not depth <= defined <= 2 * depth + 1:
        raise UnsupportedError("nested lists")
    if column.compression not in _CODECS:
        raise UnsupportedError(f"{column.compression} compression")
    length, rest = divmod(column.num_values, group.num_rows)
    outer, uneven = divmod(length, inner or 1)
    if (
        rest
        or uneven
        or not 2 <= length <= limits.CLASSES
        or types.width(kind) not in (None, outer)
    ):
        raise UnsupportedError("rows of different lengths")
    offset, size = column.data_page_offset, column.total_compressed_size
    if column.has_dictionary_page and 0 < column.dictionary_page_offset < offset:
        offset = column.dictionary_page_offset
    if min(offset, size) < 0 or offset + size >= 2**62:
        raise OSError("its footer places a column outside the file")
    word, codec = np.dtype(f"u{item.byte_width}"), _CODECS[column.compression]
    return ColumnChunk(offset, size, codec, column.num_values, length, defined, word, inner)
