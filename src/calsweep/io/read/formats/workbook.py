"""Excel workbooks. One sheet is turned into CSV, and so is read as people save that."""

import csv
import datetime
import io
import re
from collections.abc import Iterator
from typing import Any

from python_calamine import CalamineError, CalamineWorkbook, CellError, SheetVisibleEnum

from calsweep.core.errors import InputError, listing
from calsweep.io.read.formats.delimited import MOST_ABOVE, Delimited
from calsweep.io.read.formats.format import Archive, content_of
from calsweep.io.read.formats.text import in_blocks
from calsweep.io.read.uses import ColumnUses
from calsweep.io.storage.location import Location

Rows = list[list[str]]

_SURE_MATCHES = 2  # a sheet with this many of the used columns may be meant, whatever others have
_EXACT = 10**15  # Excel keeps 15 digits
_BOOK, _SHEET = "xl/workbook.xml", re.compile(r"xl/worksheets/\w+\.xml")
_FORMULAS_VALUE = re.compile(rb"</f><v>([^<]*)</v>")


class Workbook(Delimited):
    title = "a workbook"
    separators = ","

    def __init__(self, location: Location, uses: ColumnUses) -> None:
        sheets, text = _filled_sheets(location, uses), io.StringIO()
        matches = {name: max(map(uses.matches, rows[:MOST_ABOVE])) for name, rows in sheets.items()}
        fewest = min(max(matches.values(), default=0), _SURE_MATCHES)
        meant = [name for name in sheets if matches[name] >= fewest]
        if len(meant) > 1:
            fault = f"its sheets {listing(meant)} could each be meant"
            if not fewest:
                fault += ", as none has a column that the settings name"
            raise InputError(f"{location}: {fault}. Save one as a file of its own.")
        csv.writer(text).writerows(sheets[meant[0]] if meant else [])
        self._text = text.getvalue().encode()
        super().__init__(location, uses)

    def utf8(self) -> Iterator[bytes]:
        return in_blocks(self._text)


def _filled_sheets(location: Location, uses: ColumnUses) -> dict[str, Rows]:
    """Read the cells of each visible sheet that has any, as text."""
    content = content_of(location)
    try:
        book = CalamineWorkbook.from_filelike(io.BytesIO(content))
        shown = (
            one.name for one in book.sheets_metadata if one.visible == SheetVisibleEnum.Visible
        )
        loaded = (book.get_sheet_by_name(name, load_merged_cells=True) for name in shown)
        sheets = {sheet.name: _cells(sheet, uses) for sheet in loaded}
    except BaseException as error:
        is_panic = type(error).__name__ == "PanicException"  # Rust's, which cannot be imported
        if is_panic or isinstance(error, OverflowError):
            raise OSError(f"{error}, as for a huge number in the format of a date") from None
        if isinstance(error, CalamineError):
            raise OSError(str(error)) from None
        raise
    _require_calculated(location, content)
    return {name: rows for name, rows in sheets.items() if any(map(any, rows))}


def _require_calculated(location: Location, content: bytes) -> None:
    """Refuse the 0 that a program writes for a formula's value, for Excel to work it out."""
    with Archive(io.BytesIO(content)) as archive:
        names = archive.namelist()
        if _BOOK not in names or b'fullCalcOnLoad="1"' not in archive.read(_BOOK):
            return
        sheets = map(archive.read, filter(_SHEET.fullmatch, names))
        values = {value for sheet in sheets for value in _FORMULAS_VALUE.findall(sheet)}
    if values == {b"0"}:
        raise InputError(
            f"{location}: its formulas have never been calculated, so they all read as 0. Open it "
            "in Excel and save it, or write values in their place."
        )


def _cells(sheet: Any, uses: ColumnUses) -> Rows:
    stored = sheet.to_python(skip_empty_area=False, preserve_errors=True)
    # Midnight comes as a date alone, which among times would be spelled unlike the others.
    timed = {at for row in stored for at, cell in enumerate(row) if type(cell) is datetime.datetime}
    rows = [[_as_text(cell, at in timed) for at, cell in enumerate(row)] for row in stored]
    # Cells that are merged down a column show one value for all of their rows, unless a title.
    for (top, left), (bottom, right) in sheet.merged_cell_ranges or ():
        for row in rows[top + 1 : bottom + 1] if left == right else ():
            if top >= MOST_ABOVE or not uses.matches(rows[top][left : left + 1]):
                row[left : left + 1] = rows[top][left : left + 1]
    margin = sheet.start[1] if sheet.start else 0
    return [row[margin:] for row in rows]


def _as_text(cell: object, is_timed: bool) -> str:
    """Spell a cell. A workbook has only floats, so a whole one is taken for an integer."""
    if isinstance(cell, CellError):
        return "#N/A"
    if is_timed and type(cell) is datetime.date:
        return f"{cell} 00:00:00"
    is_whole = isinstance(cell, float) and cell.is_integer() and abs(cell) < _EXACT
    return f"{cell:.0f}" if is_whole else str(cell)
