"""A Parquet file, or a folder of shards, as a source."""

import bisect
import contextlib
import functools
import hashlib
import itertools
from collections.abc import Iterator, Sequence
from pathlib import PurePosixPath

import pyarrow as pa
import pyarrow.parquet as pq
import torch

from calsweep import storage
from calsweep.errors import InputError, counted, listing
from calsweep.read import blocks, paths, types
from calsweep.read.source import Block, Piece
from calsweep.results.schema import VERSION_KEY
from calsweep.storage.place import Info, Place
from calsweep.storage.remote import is_store_fault

# Given a buffer, and no pre-buffering, pyarrow reads a row group page by page. From an object
# store each read is a request, so there the buffers are larger.
_BUFFER_BYTES, _REMOTE_BUFFERS_BYTES = 1 << 16, 16 << 20
_SUFFIXES = (".parquet", ".parq", ".pq")
_BLOCKS_PER_PIECE = 2  # small row groups are joined until a piece holds this many


@contextlib.contextmanager
def _reading(path: Place) -> Iterator[None]:
    try:
        yield
    except MemoryError:
        raise
    except (pa.ArrowException, OSError, UnicodeDecodeError) as error:
        reason = " ".join(str(error).split()).rstrip(".")
        if is_store_fault(error):
            raise OSError(f"{path}: {reason}.") from None
        raise InputError(
            f"{path}: cannot be read as Parquet ({reason}). If it is cut off or damaged, write it "
            "again; if it is in another format, convert it."
        ) from None


class _Shard:
    def __init__(self, path: Place, relative: str, info: Info) -> None:
        self.path, self.relative, self.info = path, relative, info
        self.partitions: dict[str, pa.Scalar] = {}
        with _reading(path), path.open() as stream:
            file = pq.ParquetFile(stream)
            self.metadata, self.schema = file.metadata, file.schema_arrow
            # Stores keep times to the second, and copies keep them as they were.
            footer = pa.BufferOutputStream()
            self.metadata.write_metadata_file(footer)
            tag = stream.metadata().get("ETag") if path.is_remote else None
            self.stamp = relative, info, tag, hashlib.sha256(footer.getvalue()).hexdigest()
            self.names: list[str] = self.schema.names
        self.rows: int = self.metadata.num_rows

    @contextlib.contextmanager
    def open(self, **options: object) -> Iterator[pq.ParquetFile]:
        with _reading(self.path), self.path.open() as stream:
            yield pq.ParquetFile(
                stream, metadata=self.metadata, page_checksum_verification=True, **options
            )

    def streamed(self, columns: int) -> contextlib.AbstractContextManager[pq.ParquetFile]:
        remote = self.path.is_remote * _REMOTE_BUFFERS_BYTES // columns
        return self.open(pre_buffer=False, buffer_size=max(_BUFFER_BYTES, remote))

    def decoded_size(self) -> int:
        """Roughly. Dictionaries and runs can make the stored size far less."""
        groups = map(self.metadata.row_group, range(self.metadata.num_row_groups))
        chunks = (group.column(leaf) for group in groups for leaf in range(group.num_columns))
        return (
            sum(max(chunk.total_uncompressed_size, 4 * chunk.num_values) for chunk in chunks) or 1
        )

    def type_of(self, column: str) -> pa.DataType | None:
        places = self.schema.get_all_field_indices(column)
        if len(places) > 1:
            raise InputError(f"{self.path}: two columns are named {column!r}. Rename one.")
        if places:
            return types.plain(self.schema.field(places[0]).type)
        return self.partitions[column].type if column in self.partitions else None

    def read(self, columns: Sequence[str]) -> dict[str, list[pa.Array]]:
        stored = [column for column in columns if column in self.names]
        text = [column for column in stored if self.type_of(column) == pa.string()]
        with self.open(read_dictionary=text) as file:
            # `read` makes room for as many rows as the file has logits, in pyarrow 25.
            batches = list(file.iter_batches(self.rows, columns=stored))
            for batch in batches:
                batch.validate(full=True)
        return {
            column: [batch[column] for batch in batches]
            if column in stored
            else [pa.repeat(self.partitions[column], self.rows)]
            for column in columns
        }

    def pieces(self, start: int, columns: Sequence[str], block_bytes: int) -> Iterator[Piece]:
        if missing := set(columns) - set(self.names):
            raise InputError(f"{self.path}: predictions cannot be a partition: {listing(missing)}.")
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


class ParquetSource:
    resident: torch.device | None = None

    def __init__(self, typed: str) -> None:
        root = self._root = storage.locate(typed)
        self.name = str(root)
        self.warnings: list[str] = []
        with _reading(root):
            if (info := root.info()) is None:
                raise InputError(f"{root}: no such file or folder. Check the path.")
            shards = self._shards_under(root) if info.is_folder else [_Shard(root, "", info)]
        # Writers often leave the types of an empty shard unset, so those have no say.
        self._shards = [shard for shard in shards if shard.rows]
        if not self._shards:
            raise InputError(f"{root}: there are no rows. Check the step that wrote it.")
        stamps = [shard.stamp for shard in self._shards]
        self.fingerprint: str | None = hashlib.sha256(ascii(stamps).encode()).hexdigest()[:32]
        self.size = sum(shard.info.size for shard in self._shards)
        self._add_partitions()
        self._starts = list(itertools.accumulate((shard.rows for shard in self._shards), initial=0))
        self.rows = self._starts[-1]
        everywhere = (name for shard in self._shards for name in (*shard.names, *shard.partitions))
        self.names = list(dict.fromkeys(everywhere))

    def _shards_under(self, folder: Place) -> list[_Shard]:
        files, others = [], []
        for name, info in paths.files_under(folder):
            suffix = PurePosixPath(name).suffix.lower()
            if suffix in _SUFFIXES or (not suffix and _starts_as_parquet(folder / name)):
                files.append((folder / name, name, info))
            else:
                others.append(name)
        if not files:
            raise InputError(f"{folder}: this folder holds no Parquet file. Check the path.")
        if others:
            what = counted(len(others), "file")
            self.warnings.append(
                f"Left out {what} of {folder}, not named as Parquet: {listing(others, 5)}."
            )
        shards = storage.each_at_once(lambda file: _Shard(*file), files, folder.is_remote)
        # Results may have been written into the folder.
        return [shard for shard in shards if VERSION_KEY not in (shard.schema.metadata or {})]

    def _add_partitions(self) -> None:
        found = [paths.hive_partitions(shard.relative) for shard in self._shards]
        for key in dict.fromkeys(itertools.chain.from_iterable(found)):
            values = paths.typed_texts([partitions.get(key) for partitions in found])
            for shard, partitions, value in zip(self._shards, found, values, strict=True):
                if key in partitions:
                    shard.partitions[key] = value

    def type_of(self, column: str) -> pa.DataType:
        agreed = pa.null()
        for shard in self._shards:
            own = shard.type_of(column)
            if own is None or (merged := types.common(agreed, own)) is None:
                fault = "is missing" if own is None else f"is {own}, but {agreed} before it"
                raise InputError(
                    f"{shard.path}: the shards disagree: column {column!r} {fault} here. Write "
                    f"them alike, or run each as a source of its own with a glob."
                )
            agreed = merged
        return agreed

    def dtype_of(self, columns: Sequence[str]) -> torch.dtype:
        return types.tensor_dtype(map(self.type_of, columns))

    def read(self, columns: Sequence[str]) -> dict[str, pa.ChunkedArray]:
        kinds = {column: self.type_of(column) for column in columns}
        parts = storage.each_at_once(
            lambda shard: shard.read(list(kinds)), self._shards, self._root.is_remote
        )
        with _reading(self._root):
            return {
                column: types.joined((chunk for part in parts for chunk in part[column]), kind)
                for column, kind in kinds.items()
            }

    def pieces(self, columns: Sequence[str], block_bytes: int) -> list[Piece]:
        pieces: list[Piece] = []
        for shard, start in zip(self._shards, self._starts, strict=False):
            with _reading(shard.path):
                pieces += shard.pieces(start, columns, block_bytes)
                if not pieces or pieces[-1].stop != start + shard.rows:
                    raise OSError("its row groups do not hold the rows that its footer counts")
        return pieces

    @property
    def files(self) -> list[str]:
        return [shard.path.resolved for shard in self._shards]

    def tables(
        self, kept: Sequence[str], predictions: Sequence[str], size: int
    ) -> Iterator[pa.Table]:
        """Whole rows, about `size` bytes at a time. The kept columns have one type throughout."""
        kinds = {}
        for name in kept:
            stored = {s.schema.field(name).type if name in s.names else None for s in self._shards}
            agreed = self.type_of(name)
            kinds[name] = agreed if len(stored) > 1 or None in stored else stored.pop()
        for shard in self._shards:
            step = max(1, min(size * shard.rows // shard.decoded_size(), size // 64))
            with shard.streamed(len(shard.names)) as file:
                for batch in file.iter_batches(step, use_threads=False):
                    columns = {
                        name: pa.repeat(value, len(batch))
                        for name, value in shard.partitions.items()
                    }
                    columns |= dict(zip(batch.schema.names, batch.columns, strict=True))
                    if len(batch):
                        own = {name: columns[name].cast(kind) for name, kind in kinds.items()}
                        yield pa.table(own | {name: columns[name] for name in predictions})

    def locate(self, row: int) -> tuple[str, int]:
        index = bisect.bisect_right(self._starts, row) - 1
        return str(self._shards[index].path), row - self._starts[index]


def _starts_as_parquet(file: Place) -> bool:
    with file.open() as stream:
        return bool(stream.read(4) == b"PAR1")
