"""One file of a source: Parquet, or a format that is parsed from start to end."""

import contextlib
import hashlib
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import pyarrow as pa
import pyarrow.parquet as pq

from calsweep.errors import InputError
from calsweep.read import types
from calsweep.read.formats import ParsedFile, reading
from calsweep.results.schema import VERSION_KEY
from calsweep.storage.location import Info, Location

# Given a buffer, and no pre-buffering, pyarrow reads a row group page by page. From an object
# store each read is a request, so there the buffers are larger.
_BUFFER_BYTES, _REMOTE_BUFFERS_BYTES = 1 << 16, 16 << 20
_CODED_BYTES = 4  # for each value: text that takes less has few distinct values


class Span(NamedTuple):
    """Rows of a shard that can be decoded apart from its others."""

    rows: int
    values: int  # numbers in its prediction columns
    row_groups: list[int]


class Shard(ABC):
    names: list[str]
    rows: int
    marks: tuple[object, ...]  # change with its content

    def __init__(self, path: Location, relative: str, info: Info) -> None:
        self.path, self.relative, self.info = path, relative, info
        self.constants: dict[str, pa.Scalar] = {}  # the columns that its Hive folders give

    def type_of(self, column: str) -> pa.DataType | None:
        if column in self.names:
            return types.plain(self.stored_type(column))
        return self.constants[column].type if column in self.constants else None

    @abstractmethod
    def stored_type(self, column: str) -> pa.DataType: ...

    @abstractmethod
    def spans(self, predictions: Sequence[str], fewest_values: int) -> list[Span]:
        """All rows in order. Small row groups are joined until they hold that many values."""

    @abstractmethod
    def batches(self, span: Span, columns: Sequence[str], rows: int) -> Iterator[pa.RecordBatch]:
        """Stored columns, at most that many rows at a time."""

    @abstractmethod
    def row_bytes(self) -> float:
        """What all columns of a row take once they are decoded, roughly."""


class ParquetShard(Shard):
    def __init__(self, path: Location, relative: str, info: Info) -> None:
        super().__init__(path, relative, info)
        with reading(path, "Parquet"), path.open() as stream:
            file = pq.ParquetFile(stream)
            self._metadata, self._schema = file.metadata, file.schema_arrow
            # Stores keep times to the second, and copies keep them as they were.
            footer = pa.BufferOutputStream()
            self._metadata.write_metadata_file(footer)
            tag = stream.metadata().get("ETag") if path.is_remote else None
            self.marks = tag, hashlib.sha256(footer.getvalue()).hexdigest()
            self.names = self._schema.names
        self.rows = self._metadata.num_rows
        self.is_result = VERSION_KEY in (self._schema.metadata or {})  # of calsweep's own

    def stored_type(self, column: str) -> pa.DataType:
        if len(places := self._schema.get_all_field_indices(column)) > 1:
            raise InputError(f"{self.path}: two columns are named {column!r}. Rename one.")
        return self._schema.field(places[0]).type

    def spans(self, predictions: Sequence[str], fewest_values: int) -> list[Span]:
        spans: list[Span] = []
        with reading(self.path, "Parquet"):
            leaf = self._leaf(predictions[0]) if predictions else None
            for index in range(self._metadata.num_row_groups):
                group = self._metadata.row_group(index)
                if not (rows := group.num_rows):
                    continue
                values = rows if leaf is None else group.column(leaf).num_values * len(predictions)
                is_joined = spans and spans[-1].values < fewest_values
                last = spans.pop() if is_joined else Span(0, 0, [])
                last.row_groups.append(index)
                spans.append(Span(last.rows + rows, last.values + values, last.row_groups))
            if sum(span.rows for span in spans) != self.rows:
                raise OSError("its row groups do not hold the rows that its footer counts")
        return spans

    def batches(self, span: Span, columns: Sequence[str], rows: int) -> Iterator[pa.RecordBatch]:
        text, read = [name for name in columns if self.type_of(name) == pa.string()], 0
        with self._open(len(columns), [n for n in text if self._is_coded(span, n)]) as file:
            for batch in file.iter_batches(rows, span.row_groups, columns, use_threads=False):
                if (read := read + len(batch)) > span.rows:
                    break
                for name in text:
                    batch[name].validate(full=True)
                yield batch
            if read != span.rows:
                raise OSError("its pages do not hold the rows that its footer counts")

    def row_bytes(self) -> float:
        """Dictionaries and runs can make the stored size far less than the decoded one."""
        groups = map(self._metadata.row_group, range(self._metadata.num_row_groups))
        chunks = (group.column(leaf) for group in groups for leaf in range(group.num_columns))
        size = sum(max(chunk.total_uncompressed_size, 4 * chunk.num_values) for chunk in chunks)
        return float(size / self.rows)

    @contextlib.contextmanager
    def _open(self, columns: int, coded: list[str]) -> Iterator[pq.ParquetFile]:
        """Each pass opens the file again, and must find it as the plan did."""
        remote = self.path.is_remote * _REMOTE_BUFFERS_BYTES // columns
        with reading(self.path, "Parquet"), self.path.open() as stream:
            self._require_unchanged()
            yield pq.ParquetFile(
                stream,
                metadata=self._metadata,
                page_checksum_verification=True,
                pre_buffer=False,
                buffer_size=max(_BUFFER_BYTES, remote),
                read_dictionary=coded,
            )
            self._require_unchanged()

    def _require_unchanged(self) -> None:
        if not self.path.is_remote and self.path.info() != self.info:
            raise InputError(f"{self.path}: it changed while it was read. Run it again.")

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
        """Where the file keeps a column's values."""
        return sum(map(_leaf_count, self._schema.types[: self.names.index(column)]))


def _leaf_count(kind: pa.DataType) -> int:
    kind = kind.storage_type if isinstance(kind, pa.BaseExtensionType) else kind
    return sum(_leaf_count(kind.field(index).type) for index in range(kind.num_fields)) or 1


class ParsedShard(Shard):
    def __init__(self, path: Location, relative: str, info: Info, file: ParsedFile) -> None:
        super().__init__(path, relative, info)
        self.file, self.names, self.rows, self.marks = file, file.names, file.rows, file.marks

    def stored_type(self, column: str) -> pa.DataType:
        return self.file.stored_type(column)

    def spans(self, predictions: Sequence[str], fewest_values: int) -> list[Span]:
        return [Span(self.rows, sum(map(self.file.value_count, predictions)), [])]

    def batches(self, span: Span, columns: Sequence[str], rows: int) -> Iterator[pa.RecordBatch]:
        for table in self.file.tables(columns):
            yield from table.to_batches(rows)

    def row_bytes(self) -> float:
        return max(self.file.held, self.info.size) / self.rows
