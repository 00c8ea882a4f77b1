"""Excel workbooks. One sheet is turned into CSV, and so is read as people save that."""

import csv
import io
from collections.abc import Iterator
from typing import Any

from calsweep.core.errors import InputError, listing
from calsweep.io.read.formats.delimited import MOST_ABOVE, Delimited
from calsweep.io.read.formats.format import content_of
from calsweep.io.read.formats.text import in_blocks
from calsweep.io.read.uses import ColumnUses
from calsweep.io.storage.location import Location

Rows = list[list[str]]

_SURE_MATCHES = 2  # a sheet with this many of the used columns may be meant, whatever others have


class Workbook(Delimited):
    title = "a workbook"
    separators = ","

    def __init__(self, location: Location, uses: ColumnUses) -> None:
        sheets, text = _filled_sheets(location), io.StringIO()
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


def _filled_sheets(location: Location) -> dict[str, Rows]:
    """Read the cells of each sheet that has any, as text."""
    from python_calamine import CalamineError, CalamineWorkbook

    try:
        book = CalamineWorkbook.from_filelike(io.BytesIO(content_of(location)))
        loaded = (book.get_sheet_by_name(n, load_merged_cells=True) for n in book.sheet_names)
        sheets = {sheet.name: _cells(sheet) for sheet in loaded}
    except CalamineError as error:
        raise OSError(str(error)) from None
    return {name: rows for name, rows in sheets.items() if any(map(any, rows))}


def _cells(sheet: Any) -> Rows:
    rows = [list(map(_as_text, row)) for row in sheet.to_python(skip_empty_area=False)]
    # Cells that are merged down a column show one value for all of their rows.
    for (top, left), (bottom, right) in sheet.merged_cell_ranges or ():
        for row in rows[top + 1 : bottom + 1] if left == right else ():
            row[left : left + 1] = rows[top][left : left + 1]
    return rows


def _as_text(cell: object) -> str:
    """Spell a cell. A workbook has only floats, so a whole one is taken for an integer."""
    return str(int(cell) if isinstance(cell, float) and cell.is_integer() else cell)
