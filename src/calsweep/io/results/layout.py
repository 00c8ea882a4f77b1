"""The one model of a table of text, and how a terminal and a notebook draw it.

Cells hold users' text as it came, and each renderer escapes it. Markdown is drawn by
report/formats.py, and the page by report/page.html.jinja.
"""

import html
import statistics
from collections.abc import Collection, Iterable, Sequence
from typing import NamedTuple

import polars as pl
import rich.table
from rich.console import Console
from rich.text import Text

from calsweep.core.messages import printable

MOST_ROWS = 100
_MOST_PARAMS = 12
STYLES = {
    "": "",
    "heading": "bold",
    "faint": "dim",
    "caution": "yellow",
    "pass": "green",
    "inconclusive": "yellow",
    "fail": "red",
}
_LONG = 40  # characters
_UNLIMITED = 10**6  # a width at which rich neither cuts nor wraps


class Cell(NamedTuple):
    """A text in a tone of STYLES, which a faint interval and then a plain remark may follow."""

    text: str
    tone: str = ""
    interval: str = ""
    remark: str = ""

    def __str__(self) -> str:
        return self.text + self.interval + self.remark


TableRow = list[Cell | str]
Entries = dict[tuple[str, ...], dict[str, Cell | str]]  # by a row's labels, then by column


class TextTable(NamedTuple):
    caption: str
    header: list[str]
    rows: Sequence[TableRow | int]  # a number stands for that many rows that are left out
    wrapping: Collection[str] = ()  # the columns whose lines a page may break
    stored: str = ""  # the result table that has the rows that are left out

    def more(self, rows: int) -> str:
        return f"{rows:,} more" + (f" in the table `{self.stored}`" if self.stored else "")


def shortened(rows: list[TableRow], first: int, last: int) -> Sequence[TableRow | int]:
    """Keep the first and the last rows, and count any between them."""
    between = len(rows) - first - last
    return [*rows[:first], between, *rows[first + between :]] if between > 0 else rows


def thinned(figures: pl.DataFrame, most: int = _MOST_PARAMS) -> pl.DataFrame:
    """Keep evenly spaced values of `param`, and the last, where a metric has a long series."""
    place = pl.col("param").rank("dense").over("metric").cast(pl.Int64).fill_null(1)
    count = pl.col("param").n_unique().over("metric")
    return figures.filter(((place - 1) % ((count + most - 1) // most) == 0) | (place == count))


def without_empty_columns(table: TextTable) -> TextTable:
    full = [row for row in table.rows if not isinstance(row, int)]
    used = [at for at in range(len(table.header)) if any(str(row[at]) for row in full)]
    rows = [row if isinstance(row, int) else [row[at] for at in used] for row in table.rows]
    return table._replace(header=[table.header[at] for at in used], rows=rows)


def pivot(
    caption: str,
    labels: list[str],
    entries: Entries,
    most: int = MOST_ROWS,
    stored: str = "metrics",
) -> TextTable:
    """Make a table whose columns are the labels, and then whichever the entries have."""
    columns = list(dict.fromkeys(column for cells in entries.values() for column in cells))
    rows: list[TableRow] = [
        [*label, *(cells.get(column, "") for column in columns)] for label, cells in entries.items()
    ]
    return TextTable(caption, labels + columns, shortened(rows, most - 1, 1), (), stored)


def styled(cell: Cell | str, tone: str = "") -> Text:
    """Draw a cell, or a text in a tone, with no markup or control code obeyed."""
    if isinstance(cell, str):
        cell = Cell(cell, tone)
    text, remark = printable(cell.text), printable(cell.remark)
    return Text.assemble((text, STYLES[cell.tone]), (cell.interval, "dim"), remark)


def lines_of(table: TextTable) -> list[Text]:
    """Draw a table for a terminal, a line to a row."""
    rows = [[styled(name, "heading") for name in table.header]]
    rows += [list(map(styled, row)) for row in table.rows if not isinstance(row, int)]
    lines = _aligned(rows)
    for at, row in enumerate(table.rows, 1):
        if isinstance(row, int):
            lines.insert(at, styled(f"({table.more(row)})", "faint"))
    return [styled(table.caption, "heading"), *lines]


def _aligned(rows: list[list[Text]]) -> list[Text]:
    """Align the rows, each up to any cell so long that it would push its whole column aside."""
    lengths = [[cell.cell_len for cell in column] for column in zip(*rows, strict=True)]
    limits = [max(_LONG, 1.5 * statistics.median_low(column[1:] or column)) for column in lengths]
    limits[-1] = _UNLIMITED  # it has nothing to push
    grid, tails = rich.table.Table.grid(padding=(0, 2, 0, 0)), []
    for row in rows:
        end = next((at for at, cell in enumerate(row) if cell.cell_len > limits[at]), len(row))
        grid.add_row(*row[:end])
        tails.append(row[end:])
    console, lines = Console(), []
    drawn = console.render_lines(grid, console.options.update_width(_UNLIMITED), pad=False)
    for segments, tail in zip(drawn, tails, strict=True):
        line = Text.assemble(*((segment.text, segment.style or "") for segment in segments))
        line.rstrip()
        lines.append(Text("  ").join(filter(None, [line, *tail])))
    return lines


def stacked(*tables: TextTable) -> list[Text]:
    """Draw the tables that have rows, each with an empty line below it."""
    return [line for table in tables if table.rows for line in (*lines_of(table), Text())]


def first_that_fits(layouts: Iterable[Iterable[TextTable]], width: int) -> list[Text]:
    """Draw the first set of tables that fits the width, or else the last."""
    for tables in layouts:
        lines = stacked(*tables)
        if all(line.cell_len <= width for line in lines):
            break
    return lines


def as_html(table: TextTable) -> str:
    """Draw a table for a notebook."""

    def tagged(tag: str, cell: Cell | str) -> str:
        # A notebook would take what lies between two dollar signs for a formula.
        text = html.escape(printable(str(cell))).replace("$", "<span>$</span>")
        return f"<{tag}>{text}</{tag}>"

    header, lines = "".join(tagged("th", name) for name in table.header), []
    for row in table.rows:
        cells: TableRow = [f"({table.more(row)})"] if isinstance(row, int) else row
        lines.append(f"<tr>{''.join(tagged('td', cell) for cell in cells)}</tr>")
    head = f"{tagged('caption', table.caption)}<thead><tr>{header}</tr></thead>"
    return f"<table>{head}<tbody>{''.join(lines)}</tbody></table>"
