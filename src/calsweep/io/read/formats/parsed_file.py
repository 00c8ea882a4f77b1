"""A file that is read from start to end: once to count and type its rows, then when asked."""

import contextlib
from collections.abc import Iterator, Sequence

import pyarrow as pa
import pyarrow.compute as pc

from calsweep.core.errors import InputError, UnparsedColumnError
from calsweep.io.read import types
from calsweep.io.read.formats.format import BATCH_BYTES, Format, reading
from calsweep.io.read.formats.text import Text
from calsweep.io.read.uses import ColumnUses
from calsweep.io.storage.location import Location


class ParsedFile:
    """Makes the first pass, and caches the used columns if they fit in `room` bytes."""

    def __init__(
        self, location: Location, format_class: type[Format], uses: ColumnUses, room: int
    ) -> None:
        self._location, self._uses, self._room = location, uses, room
        self._casts: dict[str, pa.DataType] = {}
        self._kept: list[pa.Table] = []
        self.rows = self.held = 0
        with reading(location, format_class.title):
            self._stamp: object = location.stamp()
            self._info, self.marks = location.info(), location.content_marks(self._stamp)
            self._format = format_class(location, uses)
            with location.unchanged_since(self._stamp):
                self._first_pass()
        self.names = [name for name in self._format.names if name not in self._format.absent]
        self.warnings = list(self._format.warnings)
        self.is_text = isinstance(self._format, Text)

    def __getstate__(self) -> dict[str, object]:
        """Leave out the cached rows, as another rank parses those that it needs itself."""
        return vars(self) | {"_kept": [], "held": 0, "_stamp": None}

    def stored_type(self, column: str) -> pa.DataType:
        if column not in self._columns:
            raise UnparsedColumnError(column)
        return self._casts.get(column, self._columns[column].type)

    def typed_columns(self) -> pa.Schema:
        """The schema of the used columns."""
        own = self._format.schema
        return pa.schema(own.field(n) if own else (n, self.stored_type(n)) for n in self._columns)

    def value_count(self, column: str) -> int:
        """How many values a column holds over all rows."""
        return self._value_counts[column]

    def tables(self, columns: Sequence[str]) -> Iterator[pa.Table]:
        """Every row in order, a few megabytes at a time, in the settled types."""
        columns = list(dict.fromkeys(columns))
        for table in self._kept or self._parse_again(columns):
            parts = max(1, table.get_total_buffer_size() // BATCH_BYTES)
            step, selected = -(-len(table) // parts), table.select(columns)
            yield from (selected.slice(start, step) for start in range(0, len(table), step))

    def require_unchanged(self) -> None:
        """Raise if the file has changed, unless its rows are cached and so of one version."""
        with reading(self._location, self._format.title):
            if not self._kept and self._stamp not in (None, self._location.stamp()):
                raise self._location.changed()

    def _first_pass(self) -> None:
        used = self._format.used_columns()
        self._columns = {name: self._format.column_type(name) for name in used}
        self._value_counts = dict.fromkeys(used, 0)
        with contextlib.closing(self._format.batches(used)) as batches:
            self._hold(map(self._observed, filter(len, batches)))
        for name, column in self._columns.items():
            for doubt in column.doubts():
                self._format.warn(f"in the column {name!r}, {doubt}.")
        self._hold(map(self._converted, _drained(self._kept)))

    def _observed(self, table: pa.Table) -> pa.Table:
        for name, column in self._columns.items():
            values = table[name].chunk(0)
            if not column.observe(values):
                complaint = f"changes between numbers and lists, near row {self.rows}."
                way_out = "Write every row alike."
                raise InputError(f"{self._location}: column {name!r} {complaint} {way_out}")
            self._value_counts[name] += _count_values(values)
        self.rows += len(table)
        return table

    def _hold(self, tables: Iterator[pa.Table]) -> None:
        """Go through the tables, and keep all of them or, if they outgrow the room, none."""
        kept, size = [], 0
        for table in tables:
            kept.append(table)
            size += table.get_total_buffer_size()
            if size > self._room:
                kept.clear()
        self._kept, self.held = kept, size if kept else 0

    def _converted(self, table: pa.Table) -> pa.Table:
        names = table.column_names
        return pa.table({name: self._columns[name].convert(table[name].chunk(0)) for name in names})

    def _cast(self, table: pa.Table) -> pa.Table:
        if not self._casts:
            return table
        return table.cast(pa.schema((name, self.stored_type(name)) for name in table.column_names))

    def _parse_again(self, columns: Sequence[str]) -> Iterator[pa.Table]:
        location, rows = self._location, 0
        self._stamp = self._stamp or location.stamp()  # another rank takes its own
        with reading(location, self._format.title), location.unchanged_since(self._stamp):
            content = location.content_marks(self._stamp).content
            if location.info() == self._info and content == self.marks.content:
                with contextlib.closing(self._format.batches(columns)) as batches:
                    for table in filter(len, batches):
                        rows += len(table)
                        if rows > self.rows:
                            break
                        yield self._cast(self._converted(table))
                if rows == self.rows:
                    return
        raise location.changed()


def type_alike(files: Sequence[ParsedFile]) -> None:
    """Give each column one type across text shards, whose types were only inferred."""
    files = [file for file in files if file.rows and file.is_text]
    if not files:
        return
    casts = {}
    for name in set.intersection(*(set(file.names) for file in files)):
        if files[0]._uses.use_of(name) not in (None, "prediction"):
            kinds = {types.plain(file.stored_type(name)) for file in files} - {pa.null()}
            if len(kinds) > 1:
                casts[name] = pa.float64() if kinds == {pa.int64(), pa.float64()} else pa.string()
    if not casts:
        return
    for file in files:
        file._casts |= casts
        with reading(file._location, file._format.title):
            file._hold(map(file._cast, _drained(file._kept)))


def _drained(tables: list[pa.Table]) -> Iterator[pa.Table]:
    """Empty the list from its front, so that a table is freed once it has been converted."""
    while tables:
        yield tables.pop(0)


def _count_values(values: pa.Array) -> int:
    """Count a column's values. An empty or null list counts as one, as it does in Parquet."""
    kind, values = types.plain(values.type), getattr(values, "storage", values)
    if pa.types.is_struct(kind):
        return max(map(_count_values, values.flatten()), default=0)
    if values.type == pa.large_string():  # a reply takes the room of many numbers
        return int(max(len(values), values.nbytes // 8))
    if not types.is_vector(kind):
        return len(values)
    filled = pc.sum(pc.greater(pc.list_value_length(values), 0)).as_py() or 0
    return _count_values(values.flatten()) + len(values) - filled
