"""Tables of float64 sums, for one batch and one thread, so that they are added in a fixed order.

A table with more slots than the batch has rows is kept as a list, with an entry for each row.
"""

from typing import NamedTuple, Self

import numpy as np

from calsweep.kernels.cpu.lanes import add_floats, prefetch, store_floats
from calsweep.kernels.cpu.launch import Array, inlined
from calsweep.kernels.tables import Shape, Table

AHEAD = 16
_CACHE_LINE = 64


class HostTables(NamedTuple):
    terms: Array  # [the slots or entries of all tables, width]
    slots: Array  # of the entries
    starts: Array  # where each table begins in those, and the last ends
    sizes: Array  # each table's slots
    room: int  # for rows
    rows: Array  # [1]: how many have been added

    @classmethod
    def empty(cls, shape: Shape, rows: int) -> Self:
        sizes = np.array(shape.sizes, np.int64)
        starts = np.append(0, np.minimum(sizes, rows).cumsum())
        count = int(starts[-1]) * shape.width
        room = np.empty(count + _CACHE_LINE)
        first = -room.ctypes.data % _CACHE_LINE // room.itemsize
        terms = room[first : first + count].reshape(-1, shape.width)
        for start, size in zip(starts.tolist(), shape.sizes, strict=False):
            if size <= rows:
                terms[start : start + size] = 0
        slots = np.empty(len(terms) if sizes.max() > rows else 0, np.int64)
        return cls(terms, slots, starts, sizes, rows, np.zeros(1, np.int64))

    def read(self) -> list[Table]:
        def table(start: int, size: int) -> Table:
            if size <= self.room:
                return Table(None, self.terms[start : start + size])
            entries = slice(start, start + int(self.rows[0]))
            return Table(self.slots[entries], self.terms[entries])

        return list(map(table, self.starts.tolist(), self.sizes.tolist()))


NO_TABLES = HostTables.empty(Shape([0], 1, 0, 0), 0)


def with_room(tables: object, rows: int) -> HostTables:
    """Check that kernels can add this many more rows to some tables."""
    if not isinstance(tables, HostTables):
        raise TypeError("the tables are not on the host")
    if tables.rows[0] + rows > tables.room:
        raise ValueError("the tables have no room for the rows")
    return tables


class Cursor(NamedTuple):
    """One of the tables, as a loop over rows needs it."""

    start: int
    is_listed: bool


@inlined
def open_table(tables: HostTables, number: int) -> Cursor:
    is_listed = tables.sizes[number] > tables.room
    return Cursor(tables.starts[number] + is_listed * tables.rows[0], is_listed)


@inlined
def raise_to(greatest: Array, codes: Array, values: Array, sign: float) -> None:
    """Raise greatest[codes[i]] to sign·values[i]. NaN is above all."""
    if len(greatest) == 1:  # then a vectorised look rules out nearly every block
        above, bound = 0, greatest[0]
        for at in range(len(values)):
            above += not sign * values[at] <= bound
        if not above:
            return
    for at in range(len(values)):
        code, value = np.uint64(codes[at]), sign * values[at]
        if not value <= greatest[code] and greatest[code] == greatest[code]:
            greatest[code] = value


@inlined
def fetch_ahead(tables: HostTables, table: Cursor, slots: Array, at: int) -> None:
    """Begin to fetch a later row's slot. `slots` has AHEAD more entries than rows."""
    if not table.is_listed:
        prefetch(tables.terms, (table.start + slots[at + AHEAD]) * tables.terms.shape[1])


@inlined
def add_terms(
    tables: HostTables, table: Cursor, entry: int, slot: int, terms: tuple[float, ...]
) -> None:
    """`entry` counts the rows that have been added since the table was opened."""
    if table.is_listed:
        tables.slots[np.uint64(table.start + entry)] = slot
        store_floats(tables.terms, (table.start + entry) * len(terms), terms)
    else:
        add_floats(tables.terms, (table.start + slot) * len(terms), terms)
