"""CSV and its kin. The header is the line that names the used columns, and gives the separator."""

import atexit
import collections
import contextlib
import csv
import io
import itertools
import re
import threading
import weakref
from collections.abc import Generator, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from calsweep import limits
from calsweep.errors import InputError, counted
from calsweep.kernels.cpu.text import whole_records
from calsweep.read.formats import text
from calsweep.read.formats.format import Batches
from calsweep.read.uses import ColumnUses
from calsweep.storage.location import Location

_SEPARATORS = ",;\t|"
_MOST_ABOVE = 50  # lines
_BLANKS = " \t\r\n"
_STRAY_QUOTE = "a quote opens a cell, and swallows the next rows. Close it, or double it."

Blocks = Generator[tuple[int, bytes], None, None]


class _Header(NamedTuple):
    merit: tuple[int, ...]
    separator: str
    cells: list[str]
    lines: tuple[int, int]  # above it, and up to its end


class Delimited(text.Text):
    title = "CSV"

    def __init__(self, location: Location, uses: ColumnUses) -> None:
        super().__init__(location, uses)
        lines = [line.decode() for line in self.first_lines()]
        headers = (header for mark in _SEPARATORS for header in self._headers(lines, mark))
        if (header := max(headers, key=lambda header: header.merit, default=None)) is None:
            raise InputError(f"{location}: there are no rows. Check the step that wrote it.")
        self._separator, (above, end) = header.separator, header.lines
        if self._separator == ";":  # it mostly comes with decimal commas
            self.default_marks = frozenset(",.")
        below = [cells for cells, _ in _split(lines[end:], self._separator) if cells]
        is_wider = set(map(len, below)) == {len(header.cells) + 1}
        # R writes the names of the rows under no header.
        has_row_names = self._separator == "\t" and is_wider and any(row[-1] for row in below)
        self.names = uses.names_for([""] * has_row_names + header.cells, location)
        self._header_bytes = len("".join(lines[:end]).encode())
        if skipped := sum(bool(line.strip(_BLANKS + _SEPARATORS)) for line in lines[:above]):
            self.warn(f"skipped {counted(skipped, 'line')} above the header, line {above + 1}.")

    def _headers(self, lines: list[str], separator: str) -> Iterator[_Header]:
        """The best names the most used columns. Failing that, it is the first full row."""
        rows = [row for row in _split(lines, separator) if "".join(row[0]).strip()]
        widths = collections.Counter(len(cells) for cells, _ in rows)
        for index, (cells, span) in enumerate(rows[:_MOST_ABOVE]):
            is_usual = widths[len(cells)] == max(widths.values()) and len(cells) > 1
            is_full = sum(bool(cell.strip()) for cell in cells) > min(1, len(cells) - 1)
            merit = self.uses.matches(cells), is_usual, is_full, len(cells) * is_usual, -index
            yield _Header(merit, separator, cells, span)

    def words(self, columns: Sequence[str], size: int) -> Batches:
        indices = {name: index for index, name in enumerate(self.names)}
        reader = _Reader(self._guarded_blocks(min(size, text.BLOCK_BYTES)), self._separator)
        with contextlib.closing(reader):
            try:
                reader.open(len(self.names))
                while batches := reader.take(max(1, size // text.BLOCK_BYTES)):
                    table = _without_empty_rows(pa.Table.from_batches(batches))
                    yield table.select([indices[name] for name in columns]).rename_columns(columns)
            except pa.ArrowInvalid:
                if reader.uneven_row is None:
                    raise
                raise self._uneven_row(reader.uneven_row) from None
        if reader.fault:
            raise reader.fault

    def _guarded_blocks(self, size: int) -> Blocks:
        """Blocks with no quote left open, which pyarrow would let swallow rows without a word."""
        line, rest = 0, b""
        for block_line, block in self.blocks(size, self._header_bytes):
            line, rest = line if rest else block_line, rest + block
            if not block.endswith((b"\n", b"\r")) and block.strip():
                self.warn("its last line has no line break, so make sure that it was not cut off.")
                rest += b"\n"
            end, stray = len(rest), -1
            if b'"' in rest:
                end, stray = whole_records(np.frombuffer(rest, np.uint8), ord(self._separator))
            if end:
                yield line, rest[:end]
            if stray >= 0:
                raise self.in_line(line, rest[:stray], _STRAY_QUOTE)
            if end < len(rest):
                line += text.count_lines(rest[:end])
            if len(rest := rest[end:]) > limits.LINE_BYTES:
                raise self.in_line(line, b"", text.TOO_LONG)
        if rest.strip():
            raise self.in_line(line, b"", "a quote is never closed. The file may be cut off.")

    def _uneven_row(self, row: Any) -> InputError:
        """pyarrow counts rows and not lines, so the row is looked for in the file."""
        cause = "It may be cut off, or be a note that has to go"
        if row.actual_columns > row.expected_columns:
            cause = f"A cell that holds {self._separator!r} needs quotes, and each column a name"
        complaint = (
            f"{row.text[:60]!r} has {counted(row.actual_columns, 'cell')}, and the header has "
            f"{row.expected_columns:,}. {cause}."
        )
        sought = re.compile(rb"(?<![^\r\n])%s[\r\n]" % re.escape(row.text.encode()))
        for line, block in self._guarded_blocks(text.BLOCK_BYTES):
            if match := sought.search(block):
                return self.in_line(line, block[: match.start()], complaint)
        return InputError(f"{self.location}: {complaint}")


class _Reader:
    """pyarrow's streaming reader over blocks, which one of its threads fetches ahead.

    Python aborts if it exits while that thread is at work, even after an error. So closing ends
    the blocks and waits for pyarrow to let go of them, and is done at exit at the latest.
    """

    def __init__(self, blocks: Blocks, separator: str) -> None:
        self._blocks, self._separator = blocks, separator
        self._batches: Iterable[pa.RecordBatch] = ()
        self._lock, self._released = threading.Lock(), threading.Event()
        self._start = [b"\n"]  # pyarrow refuses an empty file
        self.uneven_row: Any = None
        self.fault: Exception | None = None  # kept, so that faults in earlier rows come first

    def open(self, width: int) -> None:
        file: Any = io.BytesIO()
        file.read = self._read
        weakref.finalize(file, self._released.set).atexit = False
        atexit.register(self.close)
        names = list(map(str, range(width)))
        try:
            self._batches = pyarrow.csv.open_csv(
                file,
                # It takes each read for a block, so this size is only a bound.
                pyarrow.csv.ReadOptions(
                    use_threads=False, block_size=4 * limits.LINE_BYTES, column_names=names
                ),
                pyarrow.csv.ParseOptions(
                    delimiter=self._separator,
                    newlines_in_values=True,
                    invalid_row_handler=self._on_uneven_row,
                ),
                pyarrow.csv.ConvertOptions(
                    check_utf8=False, column_types=dict.fromkeys(names, pa.string())
                ),
            )
        finally:
            del file  # a traceback would keep it

    def take(self, blocks: int) -> list[pa.RecordBatch]:
        return list(itertools.islice(self._batches, blocks))

    def close(self) -> None:
        with self._lock:
            self._blocks.close()
        self._batches = ()
        self._released.wait(timeout=5)
        atexit.unregister(self.close)

    def _read(self, _size: int) -> bytes:
        try:
            with self._lock:
                return self._start.pop() if self._start else next(self._blocks, (0, b""))[1]
        except Exception as error:
            self.fault = error
            return b""

    def _on_uneven_row(self, row: Any) -> str:
        if not row.text.strip(_BLANKS + self._separator):
            return "skip"
        self.uneven_row = self.uneven_row or row
        return "error"


def _without_empty_rows(table: pa.Table) -> pa.Table:
    is_empty = pa.scalar(True)
    for column in table.columns:
        is_blank = pc.or_(pc.ascii_is_space(column), pc.equal(pc.binary_length(column), 0))
        if not pc.any(is_empty := pc.and_(is_empty, is_blank)).as_py():
            return table  # mostly at the first column
    return table.filter(pc.invert(is_empty))


def _split(lines: list[str], separator: str) -> Iterator[tuple[list[str], tuple[int, int]]]:
    """Rows with their first line and the one after, as far as they are fit to be a header."""
    reader, first = csv.reader(lines, delimiter=separator, skipinitialspace=separator != "\t"), 0
    try:
        for cells in reader:
            yield cells, (first, reader.line_num)
            first = reader.line_num
    except csv.Error:  # a huge cell, which no header has
        return
