"""A Parquet file, or a folder of shards, as a source."""

import bisect
import contextlib
import functools
import hashlib
import itertools
from collections.abc import Iterator, Sequence
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import torch

from calsweep.errors import InputError, counted, listing
from calsweep.read import blocks, paths, types
from calsweep.read.source import Block, Piece
from calsweep.results.schema import VERSION_KEY

# With these two settings pyarrow reads a row group page by page, and not all at once.
_STREAMING = {"pre_buffer": False, "buffer_size": 1 << 16}
_SUFFIXES = (".parquet", ".parq", ".pq")
_BLOCKS_PER_PIECE = 2  # small row groups are joined until a piece holds this many


@contextlib.contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except MemoryError:
        raise
    except (pa.ArrowException, OSError, UnicodeDecodeError) as error:
        reason = " ".join(str(error).split()).rstrip(".")
        raise InputError(
            f"{path}: cannot be read as Parquet ({reason}). If it is cut off or damaged, write it "
            "again; if it is in another format, convert it."
        ) from None


class _Shard:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.partitions: dict[str, pa.Scalar] = {}
        with _reading(path), pq.ParquetFile(path) as file:
            self.metadata, self.schema = file.metadata, file.schema_arrow
            self.names: list[str] = self.schema.names
        self.rows: int = self.metadata.num_rows

    def open(self, **options: object) -> pq.ParquetFile:
        return pq.ParquetFile(
            self.path, metadata=self.metadata, page_checksum_verification=True, **options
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
        with _reading(self.path), self.open(read_dictionary=text) as file:
            table = file.read(stored)
            table.validate(full=True)
        return {
            column: table[column].chunks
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
        with _reading(self.path), self.open(**_STREAMING) as file:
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

    def __init__(self, name: str) -> None:
        self.name = name
        self.warnings: list[str] = []
        root = Path(name)
        with _reading(root):
            files = self._shard_files(root) if root.is_dir() else [root]
            # Writers often leave the types of an empty shard unset, so those have no say; and
            # results may have been written into the folder.
            self._shards = [
                shard
                for shard in map(_Shard, files)
                if shard.rows
                and not (root.is_dir() and VERSION_KEY in (shard.schema.metadata or {}))
            ]
            stats = {str(shard.path.relative_to(root)): shard.path.stat() for shard in self._shards}
        stamps = [(name, stat.st_size, stat.st_mtime_ns) for name, stat in stats.items()]
        self.fingerprint: str | None = hashlib.sha256(ascii(stamps).encode()).hexdigest()[:32]
        if not self._shards:
            raise InputError(f"{name}: there are no rows. Check the step that wrote it.")
        self._add_partitions(root)
        self._starts = list(itertools.accumulate((shard.rows for shard in self._shards), initial=0))
        self.rows = self._starts[-1]
        everywhere = (name for shard in self._shards for name in (*shard.names, *shard.partitions))
        self.names = list(dict.fromkeys(everywhere))

    def _shard_files(self, folder: Path) -> list[Path]:
        files, others = [], []
        for file in paths.files_under(folder):
            if file.suffix.lower() in _SUFFIXES or (not file.suffix and _starts_as_parquet(file)):
                files.append(file)
            else:
                others.append(str(file.relative_to(folder)))
        if not files:
            raise InputError(f"{folder}: this folder holds no Parquet file. Check the path.")
        if others:
            what = counted(len(others), "file")
            self.warnings.append(
                f"Left out {what} of {folder}, not named as Parquet: {listing(others, 5)}."
            )
        return files

    def _add_partitions(self, root: Path) -> None:
        found = [paths.hive_partitions(shard.path.relative_to(root)) for shard in self._shards]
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
        parts = [shard.read(list(kinds)) for shard in self._shards]
        with _reading(Path(self.name)):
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

    def locate(self, row: int) -> tuple[str, int]:
        index = bisect.bisect_right(self._starts, row) - 1
        return str(self._shards[index].path), row - self._starts[index]


def _starts_as_parquet(file: Path) -> bool:
    with file.open("rb") as stream:
        return stream.read(4) == b"PAR1"
