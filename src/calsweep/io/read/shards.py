"""One file of a source: Parquet, or a format that is parsed from start to end."""

import bisect
import contextlib
import functools
import itertools
import json
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple, Self

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from calsweep.core.errors import InputError, in_row
from calsweep.core.ranks import Piece
from calsweep.io.read import types
from calsweep.io.read.cells import SAMPLE_ROWS, ShapeError
from calsweep.io.read.chunks import SEQUENCE
from calsweep.io.read.formats import reading
from calsweep.io.read.formats.parsed_file import ParsedFile
from calsweep.io.read.nested import Extracted
from calsweep.io.read.pages import PageReader, chunk_of, open_column
from calsweep.io.read.source import Buffers
from calsweep.io.read.written import Written, written_in
from calsweep.io.results.schema import VERSION_KEY
from calsweep.io.storage.location import Info, Location, Marks

# Given a buffer, and no pre-buffering, pyarrow reads a row group page by page. From an object
# store each read is a request, so there the buffers are larger.
_BUFFER_BYTES, _REMOTE_BUFFERS_BYTES = 1 << 16, 16 << 20
_SHORTER_SPANS = 8
_SIGNATURE_BYTES = 28
_CODED_BYTES = 4  # for each value: text that takes less has few distinct values
_TIME_UNITS = {"milliseconds": "ms", "microseconds": "us", "nanoseconds": "ns"}


class Span(NamedTuple):
    """Rows of a shard that can be decoded apart from its others."""

    rows: range
    values: int  # numbers in their prediction columns
    row_groups: list[int]
    skipped: int  # rows before them that must be decoded too


class Shard(ABC):
    names: list[str]
    rows: int
    marks: Marks
    groups: list[tuple[int, int]]  # the rows and bytes of each row group
    schema: pa.Schema  # of the columns that can be read
    singles: set[str]  # its lists that have one item a row
    written = Written()
    is_mapped = is_untyped = False  # as for a Source
    earlier_sequences = 0  # in other shards, which number theirs from 0 too

    def __init__(self, path: Location, relative: str, info: Info) -> None:
        self.path, self.relative, self.info = path, relative, info
        self.warnings: list[str] = []
        self.extracted: dict[str, Extracted] = {}
        self.constants: dict[str, pa.Scalar] = {}  # the columns that its path gives
        self.captures: dict[str, str] = {}  # if a pattern joins it to others

    def share_schema(self, other: Self) -> None:
        """Share an equal schema with `other`, so that it is sent to other ranks once."""
        if self.names == other.names:
            self.names = other.names

    def type_of(self, column: str) -> pa.DataType | None:
        if column in self.extracted:
            return self.extracted[column].type
        if column in self.names:
            return types.plain(self.stored_type(column))
        return self.constants[column].type if column in self.constants else None

    def stored_for(self, columns: Iterable[str]) -> list[str]:
        """The stored columns that these columns are read from."""
        stored = (self.extracted[n].stored if n in self.extracted else n for n in columns)
        return [name for name in dict.fromkeys(stored) if name in self.names]

    def column(self, batch: pa.RecordBatch, name: str, start: int) -> pa.Array:
        """Take a stored, extracted or constant column of a batch that begins at row `start`."""
        if name not in self.extracted:
            return self.stored_column(batch, name)
        try:
            return self.extracted[name].of(batch[self.extracted[name].stored])
        except ShapeError as fault:
            raise in_row(self.path, name, start + fault.args[0], fault.args[1]) from None

    def sample(self, column: str) -> pa.Array:
        """A stored column's first rows."""
        (span,) = self.spans(range(min(self.rows, SAMPLE_ROWS)), [], self.rows + 1)
        return next(filter(len, self.batches(span, [column], SAMPLE_ROWS)))[column]

    def stored_column(self, batch: pa.RecordBatch, name: str) -> pa.Array:
        if name == SEQUENCE and self.earlier_sequences:
            return pc.add(batch[name], self.earlier_sequences)
        return batch[name] if name in self.names else pa.repeat(self.constants[name], len(batch))

    def bounds(self, column: str, rows: range) -> pa.Array | None:
        """Give a least and a greatest value of these rows, as `Source.bounds` does."""
        if column in self.extracted or column == SEQUENCE or self.type_of(column) is None:
            return None
        if column in self.names:
            first = bisect.bisect_right(self._starts, rows[0]) - 1
            stop = bisect.bisect_right(self._starts, rows[-1])
            return self._stored_bounds(column, range(first, stop))
        return pa.repeat(self.constants[column], 2) if self.constants[column].is_valid else None

    def _stored_bounds(self, column: str, row_groups: range) -> pa.Array | None:
        return None

    @abstractmethod
    def stored_type(self, column: str) -> pa.DataType: ...

    def pieces(self, number: int) -> Iterator[Piece]:
        """The row groups, as pieces to share among ranks. `number` is this shard's index."""
        start, total = 0, sum(size for _, size in self.groups)
        for rows, size in self.groups:
            if rows:
                yield Piece(number, range(start, start + rows), self.info.size * size / total)
            start += rows

    def spans(
        self, rows: range, predictions: Sequence[str], fewest_values: int, apart: str | None = None
    ) -> list[Span]:
        """Split rows into spans, merging row groups until each has `fewest_values` values.

        A span that is not far smaller also ends where the bounds of the column `apart` change.
        """
        spans: list[Span] = []
        stored = self.stored_for(predictions)
        width = sum(self.extracted[name].width for name in predictions if name in self.extracted)
        for index in range(bisect.bisect_right(self._starts, rows.start) - 1, len(self.groups)):
            start, stop = self._starts[index : index + 2]
            if start >= rows.stop:
                break
            taken = range(max(start, rows.start), min(stop, rows.stop))
            if not taken:
                continue
            values = self._values(index, stored) * len(taken) // (stop - start)
            values = max(values, width * len(taken))
            span = Span(taken, values, [index], taken.start - start)
            merges = bool(spans) and spans[-1].values < fewest_values
            if merges and apart and spans[-1].values * _SHORTER_SPANS > fewest_values:
                merges = self.bounds(apart, spans[-1].rows[-1:]) == self.bounds(apart, taken)
            if merges:
                last = spans.pop()
                last.row_groups.append(index)
                joined = range(last.rows.start, taken.stop)
                span = last._replace(rows=joined, values=last.values + values)
            spans.append(span)
        return spans

    @functools.cached_property
    def _starts(self) -> list[int]:
        return list(itertools.accumulate((rows for rows, _ in self.groups), initial=0))

    @abstractmethod
    def _values(self, row_group: int, predictions: Sequence[str]) -> int: ...

    @abstractmethod
    def batches(self, span: Span, columns: Sequence[str], rows: int) -> Iterator[pa.RecordBatch]:
        """Read stored columns of the span's whole row groups, at most `rows` at a time."""

    @abstractmethod
    def row_bytes(self) -> float:
        """The approximate decoded size of a whole row."""

    @abstractmethod
    def require_unchanged(self) -> None: ...


class ParquetShard(Shard):
    def __init__(self, path: Location, relative: str, info: Info) -> None:
        super().__init__(path, relative, info)
        self._metadata, self.schema, self.marks = self._read_footer()
        with reading(path, "Parquet"):
            groups = map(self._metadata.row_group, range(self._metadata.num_row_groups))
            self.groups = [(group.num_rows, max(1, group.total_byte_size)) for group in groups]
            self.names = self.schema.names
            # Early versions of parquet-rs left the footer's own count at 0.
            self.rows = self._metadata.num_rows or sum(rows for rows, _ in self.groups)
            if sum(rows for rows, _ in self.groups if rows > 0) != self.rows:
                raise OSError("its row groups do not hold the rows that its footer counts")
            self.singles = {field.name for field in self.schema if self._is_single(field)}
        self.is_result = VERSION_KEY in (self.schema.metadata or {})  # of calsweep's own
        self.written = written_in(self._metadata.metadata, self.schema, path)
        self.data_bytes = info.size - self._metadata.serialized_size - 8  # before the footer
        self.first_bytes = None  # their hash, by which a rank's file is told from a copy of another
        if self.written.ranks > 1:
            with reading(path, "Parquet"):
                self.first_bytes = path.digest(min(self.data_bytes, _BUFFER_BYTES))

    def _read_footer(self) -> tuple[pq.FileMetaData, pa.Schema, Marks]:
        with reading(self.path, "Parquet"):
            self._stamp = self.path.stamp()
        with reading(self.path, "Parquet"), self.path.open() as stream:
            file = pq.ParquetFile(stream)
            # The footer of a file with encrypted columns is followed by a signature. pyarrow
            # ends the process when it is asked about such a column.
            footer_bytes = int.from_bytes(stream.read_at(4, stream.size() - 8), "little")
            if footer_bytes - file.metadata.serialized_size == _SIGNATURE_BYTES:
                raise InputError(
                    f"{self.path}: some of its columns are encrypted. Write the others to a new "
                    "file, from pyarrow.parquet.read_table(FILE, columns=[...])."
                )
            return file.metadata, file.schema_arrow, self.path.content_marks(self._stamp)

    def _is_single(self, field: pa.Field) -> bool:
        if not types.is_vector(types.plain(field.type)):
            return False
        leaf, groups = self._leaf(field.name), range(len(self.groups))
        chunks = (self._metadata.row_group(index).column(leaf) for index in groups)
        return all(c.num_values == rows for c, (rows, _) in zip(chunks, self.groups, strict=True))

    def share_schema(self, other: Self) -> None:
        super().share_schema(other)
        if self.schema == other.schema:
            self.schema = other.schema

    def __getstate__(self) -> dict[str, object]:
        """Leave out the footer, which another rank reads itself if it has rows here."""
        return {name: value for name, value in vars(self).items() if name != "_metadata"}

    @functools.cached_property
    def _metadata(self) -> pq.FileMetaData:
        metadata, _, marks = self._read_footer()
        if marks.content != self.marks.content or self.path.info() != self.info:
            raise self.path.changed()
        return metadata

    def stored_type(self, column: str) -> pa.DataType:
        places = self.schema.get_all_field_indices(column)
        if len(places) > 1:
            raise InputError(f"{self.path}: two columns are named {column!r}. Rename one.")
        return self.schema.field(places[0]).type

    def _stored_bounds(self, column: str, row_groups: range) -> pa.Array | None:
        """Take bounds from the footer. Those of floats leave out NaN, and so are not used."""
        kind = types.plain(self.stored_type(column))
        is_time = pa.types.is_timestamp(kind)
        is_plain = pa.types.is_integer(kind) or kind in (pa.bool_(), pa.string(), pa.date32())
        if not (is_time or is_plain):
            return None
        with reading(self.path, "Parquet"):
            leaf, filled = self._leaf(column), (at for at in row_groups if self.groups[at][0])
            every = [self._metadata.row_group(at).column(leaf).statistics for at in filled]
            if not all(s and s.has_min_max and s.null_count == 0 for s in every):
                return None
            if is_time:  # Python's times lack nanoseconds
                unit = _TIME_UNITS[json.loads(every[0].logical_type.to_json())["timeUnit"]]
                ends = min(s.min_raw for s in every), max(s.max_raw for s in every)
                return pa.array(ends, pa.timestamp(unit, kind.tz))
            return pa.array([min(s.min for s in every), max(s.max for s in every)], kind)

    def _values(self, row_group: int, predictions: Sequence[str]) -> int:
        if not predictions:
            return self.groups[row_group][0]
        with reading(self.path, "Parquet"):
            first, group = self._leaf(predictions[0]), self._metadata.row_group(row_group)
            if self.type_of(predictions[0]) == pa.string():  # a reply takes the room of many
                return int(max(group.num_rows, group.column(first).total_uncompressed_size // 8))
            leaves = range(first, first + _leaf_count(self.stored_type(predictions[0])))
            return sum(group.column(leaf).num_values for leaf in leaves) * len(predictions)

    def batches(self, span: Span, columns: Sequence[str], rows: int) -> Iterator[pa.RecordBatch]:
        text = [name for name in columns if types.plain(self.stored_type(name)) == pa.string()]
        read, expected = 0, sum(self.groups[index][0] for index in span.row_groups)
        remote_bytes = _REMOTE_BUFFERS_BYTES // len(columns) if self.path.is_remote else 0
        with self.reading(), self.path.open() as stream:
            file = pq.ParquetFile(
                stream,
                metadata=self._metadata,
                page_checksum_verification=True,
                pre_buffer=False,
                buffer_size=max(_BUFFER_BYTES, remote_bytes),
                read_dictionary=[name for name in text if self._is_coded(span, name)],
            )
            for batch in file.iter_batches(rows, span.row_groups, columns, use_threads=False):
                read += len(batch)
                if read > expected:
                    break
                for name in text:
                    batch[name].validate(full=True)
                yield batch
            if read != expected:
                raise OSError("its pages do not hold the rows that its footer counts")

    def pages(
        self, span: Span, column: str, buffers: Buffers, threads: int
    ) -> contextlib.AbstractContextManager[PageReader]:
        """Open a column of lists in the span's whole row groups. Use it within `reading`."""
        leaf, kind = self._leaf(column), types.plain(self.stored_type(column))
        inner = 0
        if types.is_vector(kind.value_type):
            inner = types.width(kind.value_type) or self._first_inner_length(column)
        chunks = [chunk_of(self._metadata, index, leaf, kind, inner) for index in span.row_groups]
        return open_column(self.path, chunks, buffers, threads)

    def _first_inner_length(self, column: str) -> int:
        (span,) = self.spans(range(1), [], 2)
        first = next(filter(len, self.batches(span, [column], 1)))[column].flatten()
        return len(first[0].values or ()) if len(first) else 0

    @contextlib.contextmanager
    def reading(self) -> Iterator[None]:
        """Name the file in the block's errors, and raise if it has changed."""
        assert self._metadata is not None  # on another rank, this loads the footer and stamp
        with reading(self.path, "Parquet"), self.path.unchanged_since(self._stamp):
            yield

    def require_unchanged(self) -> None:
        with self.reading():
            pass

    def row_bytes(self) -> float:
        """Estimate a row's decoded size, which dictionaries and runs put above the stored one."""
        groups = map(self._metadata.row_group, range(self._metadata.num_row_groups))
        chunks = (group.column(leaf) for group in groups for leaf in range(group.num_columns))
        size = sum(max(chunk.total_uncompressed_size, 4 * chunk.num_values) for chunk in chunks)
        return float(size / self.rows)

    def _is_coded(self, span: Span, column: str) -> bool:
        """Whether to read text as a dictionary, which for ids would grow with every batch."""
        leaf = self._leaf(column)
        chunks = (self._metadata.row_group(index).column(leaf) for index in span.row_groups)
        return all(
            chunk.has_dictionary_page
            and "DELTA" not in str(chunk.encodings)
            and chunk.total_uncompressed_size < _CODED_BYTES * chunk.num_values
            for chunk in chunks
        )

    def _leaf(self, column: str) -> int:
        """The index of a column's first Parquet leaf column."""
        return sum(map(_leaf_count, self.schema.types[: self.names.index(column)]))


def _leaf_count(kind: pa.DataType) -> int:
    kind = kind.storage_type if isinstance(kind, pa.BaseExtensionType) else kind
    return sum(_leaf_count(kind.field(index).type) for index in range(kind.num_fields)) or 1


class ParsedShard(Shard):
    def __init__(self, path: Location, relative: str, info: Info, file: ParsedFile) -> None:
        super().__init__(path, relative, info)
        self.file, self.names, self.rows, self.marks = file, file.names, file.rows, file.marks
        self.groups, self.warnings = [(self.rows, 1)], file.warnings
        self.schema, self.is_untyped = file.typed_columns(), file.is_text
        self.singles = {name for name in self.schema.names if file.value_count(name) == self.rows}

    def stored_type(self, column: str) -> pa.DataType:
        return self.file.stored_type(column)

    def _values(self, row_group: int, predictions: Sequence[str]) -> int:
        return sum(map(self.file.value_count, predictions))

    def batches(self, span: Span, columns: Sequence[str], rows: int) -> Iterator[pa.RecordBatch]:
        for table in self.file.tables(columns):
            yield from table.to_batches(rows)

    def require_unchanged(self) -> None:
        self.file.require_unchanged()

    def row_bytes(self) -> float:
        return max(self.file.held, self.info.size) / self.rows
