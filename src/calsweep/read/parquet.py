"""A Parquet file as a shard."""

import contextlib
import functools
import hashlib
from collections.abc import Iterator, Sequence

import pyarrow as pa
import pyarrow.parquet as pq

from calsweep.errors import InputError
from calsweep.read import blocks, types
from calsweep.read.formats.format import reading
from calsweep.read.shard import Shard
from calsweep.read.source import Block, Piece
from calsweep.results.schema import VERSION_KEY
from calsweep.storage.location import Info, Location

# Given a buffer, and no pre-buffering, pyarrow reads a row group page by page. From an object
# store each read is a request, so there the buffers are larger.
_BUFFER_BYTES, _REMOTE_BUFFERS_BYTES = 1 << 16, 16 << 20
_BLOCKS_PER_PIECE = 2  # small row groups are joined until a piece holds this many


class ParquetShard(Shard):
    def __init__(self, path: Location, relative: str, info: Info) -> None:
        super().__init__(path, relative, info)
        with reading(path, "Parquet"), path.open() as stream:
            file = pq.ParquetFile(stream)
            self.metadata, self.schema = file.metadata, file.schema_arrow
            # Stores keep times to the second, and copies keep them as they were.
            footer = pa.BufferOutputStream()
            self.metadata.write_metadata_file(footer)
            tag = stream.metadata().get("ETag") if path.is_remote else None
            self.marks = tag, hashlib.sha256(footer.getvalue()).hexdigest()
            self.names = self.schema.names
        self.rows = self.metadata.num_rows
        self.is_result = VERSION_KEY in (self.schema.metadata or {})

    @contextlib.contextmanager
    def open(self, **options: object) -> Iterator[pq.ParquetFile]:
        with reading(self.path, "Parquet"), self.path.open() as stream:
            yield pq.ParquetFile(
                stream, metadata=self.metadata, page_checksum_verification=True, **options
            )

    def streamed(self, columns: int) -> contextlib.AbstractContextManager[pq.ParquetFile]:
        remote = self.path.is_remote * _REMOTE_BUFFERS_BYTES // columns
        return self.open(pre_buffer=False, buffer_size=max(_BUFFER_BYTES, remote))

    def _decoded_size(self) -> int:
        """Roughly. Dictionaries and runs can make the stored size far less."""
        groups = map(self.metadata.row_group, range(self.metadata.num_row_groups))
        chunks = (group.column(leaf) for group in groups for leaf in range(group.num_columns))
        return (
            sum(max(chunk.total_uncompressed_size, 4 * chunk.num_values) for chunk in chunks) or 1
        )

    def stored_type(self, column: str) -> pa.DataType:
        if len(places := self.schema.get_all_field_indices(column)) > 1:
            raise InputError(f"{self.path}: two columns are named {column!r}. Rename one.")
        return self.schema.field(places[0]).type

    def read(self, columns: Sequence[str]) -> dict[str, list[pa.Array]]:
        text = [column for column in columns if self.type_of(column) == pa.string()]
        with self.open(read_dictionary=text) as file:
            # `read` makes room for as many rows as the file has logits, in pyarrow 25.
            batches = list(file.iter_batches(self.rows, columns=columns))
            for batch in batches:
                batch.validate(full=True)
        return {column: [batch[column] for batch in batches] for column in columns}

    def batches(self, size: int) -> Iterator[pa.Table]:
        step = max(1, min(size * self.rows // self._decoded_size(), size // 64))
        with self.streamed(len(self.names)) as file:
            for batch in file.iter_batches(step, use_threads=False):
                yield pa.Table.from_batches([batch])

    def pieces(self, start: int, columns: Sequence[str], block_bytes: int) -> Iterator[Piece]:
        kinds = [self.type_of(column) for column in columns]
        item_bytes = types.tensor_dtype(kinds).itemsize
        leaf = self._leaf(columns[0])
        groups: list[int] = []
        rows = size = 0
        for index in range(self.metadata.num_row_groups):
            group = self.metadata.row_group(index)
            if group.num_rows:
                groups.append(index)
                rows += group.num_rows
                size += group.column(leaf).num_values * len(columns) * item_bytes
            is_last = index == self.metadata.num_row_groups - 1
            if groups and (is_last or size >= _BLOCKS_PER_PIECE * block_bytes):
                step = blocks.rows_per_block(kinds, size / rows, block_bytes)
                span = start, start + rows
                decode = functools.partial(self._decode, span, groups, columns, step)
                yield Piece(*span, size, decode)
                start, groups, rows, size = start + rows, [], 0, 0

    def _leaf(self, column: str) -> int:
        """Where the file keeps a column's numbers."""
        return sum(map(_leaf_count, self.schema.types[: self.names.index(column)]))

    def _decode(
        self,
        span: tuple[int, int],
        groups: list[int],
        columns: Sequence[str],
        step: int,
    ) -> Iterator[Block]:
        start, stop = span
        with self.streamed(len(columns)) as file:
            for batch in file.iter_batches(step, groups, columns, use_threads=False):
                if batch.num_rows:
                    yield from blocks.to_blocks(start, [batch[name] for name in columns])
                    start += batch.num_rows
            if start != stop:
                raise OSError("its pages do not hold the rows that its footer counts")


def _leaf_count(kind: pa.DataType) -> int:
    kind = kind.storage_type if isinstance(kind, pa.BaseExtensionType) else kind
    return sum(_leaf_count(kind.field(index).type) for index in range(kind.num_fields)) or 1
