"""CSV and other delimited text. The header is the line that names the used columns."""

import codecs
import collections
import contextlib
import csv
import re
from collections.abc import Iterator, Sequence
from typing import Any, ClassVar, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyarrow.csv import ConvertOptions, ParseOptions, ReadOptions, read_csv

from calsweep.core import limits
from calsweep.core.errors import InputError, counted
from calsweep.core.lazy import cpu
from calsweep.io.read.formats import text
from calsweep.io.read.uses import ColumnUses
from calsweep.io.storage.location import Location

_SEPARATORS = ",;\t|"
MOST_ABOVE = 50  # lines
_BLANKS = " \t\r\n"
_LINE_END = re.compile(rb"[ \t]*(\r\n|\r|\n)")
_WHOLE = re.compile(r"[+-]?[0-9]+")
_FRACTION = re.compile(r"[+-]?(([0-9]*\.|[0-9]+,)[0-9]+([eE][+-]?[0-9]+)?|[0-9][eE]-[0-9]+)%?")
_STRAY_QUOTE = "a quote opens a cell, and swallows the next rows. Close it, or double it."


class NoHeaderError(InputError):
    """A file's first line holds values, and the settings name no column by its place."""


class _Header(NamedTuple):
    merit: tuple[int, ...]
    separator: str
    cells: list[str]
    lines: tuple[int, int]  # above it, and up to its end


class Delimited(text.Text):
    title = "CSV"
    separators: ClassVar = f"{_SEPARATORS} "

    def __init__(self, location: Location, uses: ColumnUses) -> None:
        super().__init__(location, uses)
        lines = [line.decode() for line in self.first_lines()]
        header = self._best_header(lines)
        if not header.merit[0]:
            header = self._in_place_of_a_header(lines) or header
        self._separator, (above, end) = header.separator, header.lines
        if self._separator == ";":  # it mostly comes with decimal commas
            self.default_marks = frozenset(",.")
        rest = [self._tidied(line.encode()).decode() for line in lines[end:]]
        below = [cells for cells, _ in _split(rest, self._separator) if cells]
        is_wider = set(map(len, below)) == {len(header.cells) + 1}
        # R writes the names of the rows under no header.
        has_row_names = self._separator in "\t " and is_wider and any(row[-1] for row in below)
        titles = ["", *header.cells] if has_row_names else header.cells
        self.names = uses.names_for(titles, location)
        if self.names == ["0"]:  # pandas' name for a Series that has none
            self.names = [uses.name_of_only_column(location.name)]
        self._keeps_blanks = uses.is_joined and len(self.names) == 1  # as they are missing values
        self._header_bytes = len("".join(lines[:end]).encode())
        if skipped := sum(bool(line.strip(_BLANKS + _SEPARATORS)) for line in lines[:above]):
            self.warn(f"skipped {counted(skipped, 'line')} above the header, line {above + 1}.")

    def _best_header(self, lines: list[str]) -> _Header:
        headers = (one for mark in self.separators.strip(" ") for one in self._headers(lines, mark))
        header = max(headers, key=lambda header: header.merit, default=None)
        if header is None:
            raise InputError(f"{self.location}: there are no rows. Check the step that wrote it.")
        # Spaces come last, as a note above the header has words between them too.
        if " " in self.separators and (not header.merit[0] or len(header.cells) == 1):
            spaced = (one for one in self._headers(_spaced(lines), " ") if one.merit[0])
            header = max([header, *spaced], key=lambda one: one.merit)
        return header

    def _in_place_of_a_header(self, lines: list[str]) -> _Header | None:
        """Name the columns by their places, if the first line is a row of values like the rest."""
        widths = {}
        for mark in self.separators:
            rows = [cells for cells, _ in _split(_spaced(lines) if mark == " " else lines, mark)]
            first, *others = [cells for cells in rows if "".join(cells).strip()] or [[]]
            is_of_a_series = first == ["0"] and any(_FRACTION.fullmatch(row[0]) for row in others)
            is_like_the_rest = all(len(cells) == len(first) for cells in others)
            if _are_values(first) and is_like_the_rest and not is_of_a_series:
                widths[mark] = len(first)
        if not widths:
            return None
        mark = max(widths, key=widths.__getitem__)
        names = [f"column_{place}" for place in range(1, widths[mark] + 1)]
        if len(names) == 1:
            names = [self.uses.name_of_only_column(self.location.name)]
        elif not self.uses.matches(names):
            raise NoHeaderError(
                f"{self.location}: it has no header, as its first line holds values. Add a line of "
                f"names. Or name its columns by their places, column_1 to {names[-1]}, in settings "
                "such as data.confidence and data.correct. If each is a class, save it as .npy."
            )
        return _Header((), mark, names, (0, 0))

    def _headers(self, lines: list[str], separator: str) -> Iterator[_Header]:
        """Candidate headers. Prefer the one with the most used columns, then the first full row."""
        rows = [row for row in _split(lines, separator) if "".join(row[0]).strip()]
        widths = collections.Counter(len(cells) for cells, _ in rows)
        for index, (cells, span) in enumerate(rows[:MOST_ABOVE]):
            is_usual = widths[len(cells)] == max(widths.values()) and len(cells) > 1
            is_full = sum(bool(cell.strip()) for cell in cells) > min(1, len(cells) - 1)
            is_full |= len(cells) == 2 and bool(cells[1].strip())  # as pandas heads a Series
            width = len(cells) if is_usual else 0
            merit = self.uses.matches(cells), is_usual, is_full, width, -index
            yield _Header(merit, separator, cells, span)

    def _tidied(self, block: bytes) -> bytes:
        return _single_spaces(block) if self._separator == " " else block

    def records(self, size: int) -> text.Blocks:
        """Yield blocks that end outside quotes, as pyarrow lets an open quote swallow rows."""
        line, rest = 0, b""
        for block_line, block in self.blocks(size, self._header_bytes):
            line = line if rest else block_line
            rest += block
            if not block.endswith((b"\n", b"\r")) and block.strip():
                rest += b"\n"
            end, stray = len(rest), -1
            if b'"' in rest:
                end, stray = cpu.whole_records(np.frombuffer(rest, np.uint8), ord(self._separator))
            if self._keeps_blanks:  # unless they end the file
                end = _before_blank_lines(rest[:end])
            if end:
                yield line, rest[:end]
            if stray >= 0:
                raise self.in_line(line, rest[:stray], _STRAY_QUOTE)
            if end < len(rest):  # otherwise the next block brings its own line
                line += text.count_lines(rest[:end])
            rest = rest[end:]
            if len(rest) > limits.LINE_BYTES:
                raise self.in_line(line, b"", text.TOO_LONG)
        if rest.strip():
            raise self.in_line(line, b"", "a quote is never closed. The file may be cut off.")

    def parse(self, line: int, block: bytes, columns: Sequence[str]) -> pa.Table:
        names = list(map(str, range(len(self.names))))
        block = self._tidied(block)
        uneven, keeps_blanks = [], self._keeps_blanks

        def on_uneven_row(row: Any) -> str:
            if not row.text.strip(_BLANKS + self._separator):
                return "skip"
            uneven.append(row)
            return "error"

        # pyarrow would drop a byte-order mark from a row that happens to start a block.
        content = b"\n" + block if block.startswith(codecs.BOM_UTF8) else block
        reading = ReadOptions(use_threads=False, block_size=len(content) + 1, column_names=names)
        parsing = ParseOptions(delimiter=self._separator, newlines_in_values=True)
        parsing.invalid_row_handler, parsing.ignore_empty_lines = on_uneven_row, not keeps_blanks
        as_text = ConvertOptions(check_utf8=False, column_types=dict.fromkeys(names, pa.string()))
        try:
            table = read_csv(pa.BufferReader(content), reading, parsing, as_text)
        except pa.ArrowInvalid:
            if not uneven:
                raise
            raise self._uneven_row(line, block, uneven[0]) from None
        indices = {name: index for index, name in enumerate(self.names)}
        table = table if keeps_blanks else _without_empty_rows(table)
        return table.select([indices[name] for name in columns]).rename_columns(columns)

    def _uneven_row(self, line: int, block: bytes, row: Any) -> InputError:
        """Make the error for a row with the wrong number of cells. pyarrow gives no line for it."""
        cause = "It may be cut off, or be a note that has to go"
        if row.actual_columns > row.expected_columns:
            cause = f"A cell that holds {self._separator!r} needs quotes, and each column a name"
        cells = counted(row.actual_columns, "cell")
        complaint = f"{row.text[:60]!r} has {cells}, and the header has {row.expected_columns:,}."
        match = re.search(rb"(?<![^\r\n])%s[\r\n]" % re.escape(row.text.encode()), block)
        return self.in_line(line, block[: match.start()] if match else b"", f"{complaint} {cause}.")


def _are_values(cells: list[str]) -> bool:
    """Whether cells are numbers, and not the names 0, 1, 2 that pandas gives to columns."""
    words = [cell.strip() for cell in cells]
    if len(words) > 1 and words == list(map(str, range(len(words)))):
        return False
    return any(map(_FRACTION.fullmatch, words)) or all(map(_WHOLE.fullmatch, words or [""]))


def _before_blank_lines(text: bytes) -> int:
    """Find where the last line that is not blank ends."""
    end = len(text.rstrip())
    line_end = _LINE_END.match(text, end)
    return line_end.end() if end and line_end else end


def _spaced(lines: list[str]) -> list[str]:
    return [_single_spaces(line.lstrip("# ").encode()).decode() for line in lines]


def _single_spaces(block: bytes) -> bytes:
    """Collapse runs of blanks to one space, and trim each line. Quoted text is unchanged."""
    parts = block.split(b'"')
    parts[::2] = (re.sub(rb" ?([\r\n]) ?", rb"\1", re.sub(rb"[ \t]+", b" ", p)) for p in parts[::2])
    return b'"'.join(parts).strip(b" ")


def _without_empty_rows(table: pa.Table) -> pa.Table:
    is_empty = pa.scalar(True)
    for column in table.columns:
        is_blank = pc.or_(pc.ascii_is_space(column), pc.equal(pc.binary_length(column), 0))
        is_empty = pc.and_(is_empty, is_blank)
        if not pc.any(is_empty).as_py():
            return table  # mostly at the first column
    return table.filter(pc.invert(is_empty))


def _split(lines: list[str], separator: str) -> Iterator[tuple[list[str], tuple[int, int]]]:
    """Each row's cells and range of lines, up to the first row that cannot be parsed."""
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=separator != "\t")
    first = 0
    with contextlib.suppress(csv.Error):  # a huge cell, which no header has
        for cells in reader:
            yield cells, (first, reader.line_num)
            first = reader.line_num
