"""CSV and its kin. The header is found by the columns that are wanted, and gives the separator."""

import collections
import csv
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from calsweep.errors import InputError, counted
from calsweep.kernels.cpu.text import whole_records
from calsweep.read.formats.text import BadLineError, Text, line_at
from calsweep.read.uses import ColumnUses
from calsweep.storage.location import Location

_SEPARATORS = ",;\t|"
_MOST_ABOVE = 50  # lines
_BLANKS = " \t\r\n"


class _Header(NamedTuple):
    merit: tuple[int, ...]
    separator: str
    cells: list[str]
    lines: tuple[int, int]  # above it, and up to its end


class Delimited(Text):
    title = "CSV"

    def __init__(self, place: Location, wanted: ColumnUses) -> None:
        super().__init__(place, wanted)
        lines = self._sample(_MOST_ABOVE).splitlines(keepends=True)[: 2 * _MOST_ABOVE]
        try:
            words = [self._utf8(line).decode() for line in lines]
        except BadLineError as fault:
            raise InputError(f"{place}, at its start: {fault.args[1]}") from None
        candidates = (each for separator in _SEPARATORS for each in self._headers(words, separator))
        if (header := max(candidates, key=lambda each: each.merit, default=None)) is None:
            raise InputError(f"{place}: there are no rows. Check the step that wrote it.")
        self._separator, (above, end) = header.separator, header.lines
        if self._separator == ";":  # it mostly comes with decimal commas
            self._marks_unless_seen = frozenset(",.")
        below = [cells for cells, _ in _split(words[end:], self._separator) if cells]
        has_row_names = self._separator == "\t" and {len(r) for r in below} == {
            len(header.cells) + 1
        }
        has_row_names &= any(cells[-1] for cells in below)  # R gives them no header
        self.names = wanted.names_for([""] * has_row_names + header.cells, place)
        self._above = sum(map(len, lines[:end]))
        if skipped := sum(bool(line.strip(_BLANKS + _SEPARATORS)) for line in words[:above]):
            self.warn(f"skipped {counted(skipped, 'line')} above the header, line {above + 1}.")

    def _headers(self, lines: list[str], separator: str) -> Iterator[_Header]:
        """The best has the most wanted names. Failing that, it is the first full row."""
        rows = [row for row in _split(lines, separator) if "".join(row[0]).strip()]
        widths = collections.Counter(len(cells) for cells, _ in rows)
        for place, (cells, span) in enumerate(rows[:_MOST_ABOVE]):
            is_usual = widths[len(cells)] == max(widths.values()) and len(cells) > 1
            is_full = sum(bool(cell.strip()) for cell in cells) > min(1, len(cells) - 1)
            merit = self.wanted.matches(cells), is_usual, is_full, len(cells) * is_usual, -place
            yield _Header(merit, separator, cells, span)

    def _note_the_last_line(self) -> None:
        self.warn("its last line has no line break, so make sure that it was not cut off.")

    def _whole_records(self, text: bytes) -> int:
        if b'"' not in text:
            return 1 + (at if (at := text.rfind(b"\n")) >= 0 else text.rfind(b"\r"))
        end, stray = whole_records(np.frombuffer(text, np.uint8), ord(self._separator))
        if stray >= 0:
            complaint = "a quote opens a cell, and swallows the next rows. Close it, or double it."
            raise BadLineError(line_at(text, stray), complaint)
        return end

    def _parse(self, text: bytes, columns: Sequence[str]) -> pa.Table:
        try:
            table = self._cells(text, None)
        except pa.ArrowInvalid:
            table = self._cells_among_uneven_rows(text)
        is_empty = None
        for column in table.columns:  # mostly, the first shows that no row is empty
            own = pc.or_(pc.ascii_is_space(column), pc.equal(pc.binary_length(column), 0))
            is_empty = own if is_empty is None else pc.and_(is_empty, own)
            if not pc.any(is_empty).as_py():
                break
        else:
            table = table.filter(pc.invert(is_empty))
        places = {name: place for place, name in enumerate(self.names)}
        return table.select([places[name] for name in columns]).rename_columns(list(columns))

    def _cells(self, text: bytes, on_uneven_row: Any) -> pa.Table:
        names = list(map(str, range(len(self.names))))
        return pyarrow.csv.read_csv(
            pa.BufferReader(text),
            pyarrow.csv.ReadOptions(
                use_threads=False, block_size=len(text) + 1, column_names=names
            ),
            pyarrow.csv.ParseOptions(
                delimiter=self._separator,
                newlines_in_values=True,
                invalid_row_handler=on_uneven_row,
            ),
            pyarrow.csv.ConvertOptions(
                check_utf8=False, column_types=dict.fromkeys(names, pa.string())
            ),
        )

    def _cells_among_uneven_rows(self, text: bytes) -> pa.Table:
        uneven = []

        def on_row(row: Any) -> str:
            if not row.text.strip(_BLANKS + self._separator):
                return "skip"
            uneven.append(row)
            return "error"

        try:
            return self._cells(text, on_row)
        except pa.ArrowInvalid:
            if not uneven:
                raise
        row, lines = uneven[0], (b"\n" + text).replace(b"\r\n", b"\n").replace(b"\r", b"\n")
        cause = "It may be cut off, or be a note that has to go"
        if row.actual_columns > row.expected_columns:
            cause = f"A cell that holds {self._separator!r} needs quotes, and each column a name"
        raise BadLineError(
            line_at(lines, max(0, lines.find(f"\n{row.text}\n".encode()))),
            f"{row.text[:60]!r} has {counted(row.actual_columns, 'cell')}, and the header "
            f"has {row.expected_columns:,}. {cause}.",
        )


def _split(lines: list[str], separator: str) -> Iterator[tuple[list[str], tuple[int, int]]]:
    """Rows with their first line and the one after, as far as they are fit to be a header."""
    reader, first = csv.reader(lines, delimiter=separator, skipinitialspace=separator != "\t"), 0
    try:
        for cells in reader:
            yield cells, (first, reader.line_num)
            first = reader.line_num
    except csv.Error:  # a huge cell, which no header has
        return
