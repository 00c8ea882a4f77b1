"""Files of text, as blocks of whole lines in UTF-8 and then as typed values."""

import codecs
import collections
import contextlib
import functools
import itertools
from abc import abstractmethod
from collections.abc import Callable, Generator, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor

import chardet
import numpy as np
import polars as pl
import pyarrow as pa

from calsweep.core import limits, machine
from calsweep.core.errors import InputError, in_row
from calsweep.core.needs import Use
from calsweep.io.read.cells import ShapeError
from calsweep.io.read.formats.format import BATCH_BYTES, Batches, ColumnType, Format, unpacked
from calsweep.io.read.formats.values import (
    NO_NUMBER,
    BadCellError,
    InferredType,
    Spelling,
    compact,
    without_blanks,
)
from calsweep.io.read.nested import LISTS
from calsweep.io.read.times import A_DATE
from calsweep.io.read.uses import NUMERIC

BLOCK_BYTES = BATCH_BYTES // 4  # read at a time
TOO_LONG = (
    f"a row is over the limit of {limits.LINE_BYTES >> 20} MB, or a quote is never closed. Check "
    "the file's format, or store it as Parquet."
)
_SAMPLE_BYTES = 1 << 16
_SAMPLE_LINES = 100
_ENCODINGS = (
    *("utf-8", "utf-8-sig", "cp1252"),
    *("utf-16", "utf-16-le", "utf-16-be", "utf-32", "utf-32-le", "utf-32-be"),
)
_NOT_TEXT = "this is not text. Check the file's format."
_MIXED = "the text is neither UTF-8 nor Windows-1252 throughout. Save it as UTF-8."

Blocks = Generator[tuple[int, bytes], None, None]  # each with the number of its first line


class Text(Format):
    default_marks: frozenset[str] = frozenset()  # decimal marks, if the first rows show none

    def records(self, size: int) -> Blocks:
        """Blocks of whole rows, about `size` bytes at a time."""
        return self.blocks(size)

    @abstractmethod
    def parse(self, line: int, block: bytes, columns: Sequence[str]) -> pa.Table:
        """The cells of a block of `records`, as text."""

    def batches(self, columns: Sequence[str]) -> Batches:
        # A batch has a cost for each column, so wide files get larger ones.
        size = 4 * BLOCK_BYTES * min(8, 1 + len(self.names) // 100)
        rows = 0
        convert = functools.partial(self._values, columns=columns)
        with contextlib.closing(self.records(size)) as blocks:
            # The first rows are judged more strictly, and settle the spelling before threads start.
            tables = filter(len, (convert(*block, is_first=True) for block in blocks))
            first, others = itertools.islice(tables, 1), _in_threads(convert, blocks)
            try:
                for table in itertools.chain(first, others):
                    yield table
                    rows += len(table)
            except BadCellError as fault:
                column, row, complaint = fault.args
                raise in_row(self.location, column, rows + row, complaint) from None

    def column_type(self, column: str) -> ColumnType:
        use = self._use_of(column) or "other"
        return ColumnType() if use in (*NUMERIC, *LISTS) else InferredType(use, self.spelling)

    @functools.cached_property
    def spelling(self) -> Spelling:
        """The decimal marks of the file's first rows, which resolve ambiguous numbers later."""
        numeric = [name for name in self.names if self._use_of(name) in NUMERIC][:20]
        first = self._first_cells([name for name in numeric if name != self._prose])
        return Spelling.of(first, self.default_marks, self.uses)

    def _use_of(self, column: str) -> Use | None:
        return "name" if column in self._dated else self.uses.use_of(column)

    @functools.cached_property
    def _dated(self) -> list[str]:
        """The columns of slice_bins whose first rows have dates, and not numbers."""
        names = [name for name in self.uses.ranged if name in self.names]
        firsts = zip(names, self._first_cells(names), strict=False)
        return [name for name, cells in firsts if pl.Series(cells).str.contains(A_DATE).any()]

    @functools.cached_property
    def _prose(self) -> str | None:
        """The column of the confidence, if its first rows are replies and not numbers."""
        name = self.uses.confidence
        if name not in self.names:
            return None
        cells = [cell for column in self._first_cells([name]) for cell in column.to_pylist()]
        return name if self.uses.is_prose([c for c in cells if c and c not in NO_NUMBER]) else None

    def _first_cells(self, columns: Sequence[str]) -> list[pa.ChunkedArray]:
        with contextlib.closing(self.records(_SAMPLE_BYTES)) as blocks:
            tables = (self.parse(line, block, columns) for line, block in blocks)
            first = next(filter(len, tables), None) if columns else None
        return first.columns if first else []

    def _values(
        self, line: int, block: bytes, columns: Sequence[str], *, is_first: bool = False
    ) -> pa.Table:
        table, values = self.parse(line, block, columns), {}
        if not len(table):
            return pa.table({})
        for name in columns:
            words = table[name].combine_chunks()
            use = self._use_of(name)
            if name == self._prose:
                values[name] = without_blanks(words).cast(pa.large_string())
            elif use in NUMERIC:
                values[name] = self.spelling.numbers(words, name, is_first=is_first)
            elif use in LISTS:
                try:
                    values[name] = LISTS[use][1](words, self.uses.drops)
                except ShapeError as fault:
                    raise BadCellError(name, *fault.args) from None
            else:
                values[name] = compact(words)
        return pa.table(values)

    def in_line(self, line: int, before: bytes, complaint: str) -> InputError:
        """The error for a fault that follows the text `before`, which starts at `line`."""
        return InputError(f"{self.location}, line {line + count_lines(before)}: {complaint}")

    def first_lines(self) -> list[bytes]:
        """Read the first hundred lines, or as few as two if they are huge."""
        lines: list[bytes] = []
        for _, block in self.blocks(_SAMPLE_BYTES):
            lines += block.splitlines(keepends=True)
            if len(lines) >= (_SAMPLE_LINES if sum(map(len, lines)) < 1 << 20 else 2):
                break
        return lines[:_SAMPLE_LINES]

    def blocks(self, size: int, skip: int = 0) -> Blocks:
        """Yield blocks of whole lines of about `size` bytes, after the first `skip` bytes."""
        line, pending = 1, bytearray()
        try:
            for text in itertools.chain(self.utf8(), [b""]):
                line += count_lines(text[:skip])
                kept, skip = text[skip:], max(0, skip - len(text))
                if b"\0" in kept:
                    raise self.in_line(line, bytes(pending) + kept.partition(b"\0")[0], _NOT_TEXT)
                pending += kept
                while len(pending) >= size or not text:
                    end = _last_line_end(pending, size)
                    if not end:
                        break
                    block = bytes(memoryview(pending)[:end])
                    yield line, block
                    line += count_lines(block)
                    del pending[:end]
                    size = max(size, BLOCK_BYTES)  # only a first block is worth keeping small
                if len(pending) > limits.LINE_BYTES:
                    raise self.in_line(line, b"", TOO_LONG)
        except UnicodeDecodeError as error:
            if error.encoding.startswith(("utf-16", "utf-32")):
                raise
            before = bytes(pending) + error.object[: error.start]
            raise self.in_line(line, before, _NOT_TEXT if b"\0" in before else _MIXED) from None
        if pending:  # the last line, with no line break
            yield line, bytes(pending)

    def utf8(self) -> Iterator[bytes]:
        """Yield the text in UTF-8. The first block that is not plain ASCII decides the encoding."""
        with unpacked(self.location) as stream:
            start, block = b"", stream.read(BLOCK_BYTES)
            while block.isascii() and b"\0" not in block:  # ASCII is UTF-8 already
                if not block:
                    return
                yield block
                start = start or block
                block = stream.read(BLOCK_BYTES)
            block += stream.read(BLOCK_BYTES)  # which completes the first block's last character
            most = len(start) + 2 * BLOCK_BYTES - 1  # a longer sample is known to be cut
            detected = chardet.detect(
                start + block, max_bytes=most, include_encodings=_ENCODINGS, compat_names=False
            )
            encoding = detected["encoding"] or "utf-8"  # if it is no text, decoding finds the line
            if encoding == "cp1252":
                self.warn("it is not UTF-8, and is read as Windows-1252.")
            decoder = codecs.getincrementaldecoder(encoding)()
            while block:
                # Windows-1252 would decode stretches of UTF-8 too, and garble them.
                if encoding == "cp1252" and not block.decode(errors="ignore").isascii():
                    block.decode()  # raises at the first byte that is not UTF-8,
                    block.decode("ascii")  # or failing that at the first that is
                decoded = decoder.decode(block)
                yield block if encoding == "utf-8" else decoded.encode()
                block = stream.read(BLOCK_BYTES)
            decoder.decode(b"", final=True)


def _in_threads(convert: Callable[[int, bytes], pa.Table], blocks: Blocks) -> Batches:
    """Convert blocks in order, reading one ahead for each core. The earliest fault is raised."""
    pending: collections.deque[Future[pa.Table]] = collections.deque()
    workers = machine.cores()
    with ThreadPoolExecutor(workers) as pool:
        while True:
            try:
                pending.append(pool.submit(convert, *next(blocks)))
            except StopIteration:
                break
            except Exception:
                yield from (future.result() for future in pending)  # their faults come first
                raise
            if len(pending) > workers:
                yield pending.popleft().result()
        yield from (future.result() for future in pending)


def in_blocks(text: bytes) -> Iterator[bytes]:
    return (text[start : start + BLOCK_BYTES] for start in range(0, len(text), BLOCK_BYTES))


def _last_line_end(text: bytearray, size: int) -> int:
    """Where the last whole line within `size` bytes ends, or else the last of all, or 0."""
    for stop in min(size, len(text)), len(text):
        # A return at the very end may be half of a CRLF.
        if end := text.rfind(b"\n", 0, stop) + 1 or text.rfind(b"\r", 0, stop - 1) + 1:
            break
    return end


def count_lines(text: bytes) -> int:
    """Count line breaks of any kind, with numpy, which is faster than `bytes.count`."""
    data = np.frombuffer(text, np.uint8)
    is_break = data == ord("\n")
    if b"\r" in text:
        is_break |= (data == ord("\r")) & ~np.append(is_break[1:], False)
    return int(np.count_nonzero(is_break))
