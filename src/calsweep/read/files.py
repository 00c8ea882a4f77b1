"""A file, or a folder of shards, as a source."""

import bisect
import hashlib
import itertools
from collections.abc import Iterator, Sequence

import pyarrow as pa
import torch

from calsweep import storage
from calsweep.errors import InputError, listing
from calsweep.read import paths, types
from calsweep.read.formats.format import reading
from calsweep.read.opening import open_shards
from calsweep.read.shard import Shard
from calsweep.read.source import Piece
from calsweep.read.uses import ColumnUses


class FileSource:
    resident: torch.device | None = None

    def __init__(self, typed: str, wanted: ColumnUses) -> None:
        root = self._root = storage.locate(typed)
        self.name = str(root)
        self.warnings: list[str] = []
        with reading(root, "a source"):
            shards = open_shards(root, wanted, self.warnings)
        # Writers often leave the types of an empty shard unset, so those have no say.
        self._shards = [shard for shard in shards if shard.rows]
        if not self._shards:
            raise InputError(f"{root}: there are no rows. Check the step that wrote it.")
        stamps = [(shard.relative, shard.info, *shard.marks) for shard in self._shards]
        self.fingerprint: str | None = hashlib.sha256(ascii(stamps).encode()).hexdigest()[:32]
        self.size = sum(shard.info.size for shard in self._shards)
        self._add_partitions()
        self._starts = list(itertools.accumulate((shard.rows for shard in self._shards), initial=0))
        self.rows = self._starts[-1]
        everywhere = (name for shard in self._shards for name in (*shard.names, *shard.partitions))
        self.names = list(dict.fromkeys(everywhere))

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

        def read(shard: Shard) -> dict[str, list[pa.Array]]:
            constant = [name for name in kinds if name not in shard.names]
            stored = shard.read([name for name in kinds if name not in constant])
            return stored | {n: [pa.repeat(shard.partitions[n], shard.rows)] for n in constant}

        parts = storage.each_at_once(read, self._shards, self._root.is_remote)
        with reading(self._root, "one source"):
            return {
                column: types.joined((chunk for part in parts for chunk in part[column]), kind)
                for column, kind in kinds.items()
            }

    def pieces(self, columns: Sequence[str], block_bytes: int) -> list[Piece]:
        pieces: list[Piece] = []
        for shard, start in zip(self._shards, self._starts, strict=False):
            if missing := set(columns) - set(shard.names):
                raise InputError(
                    f"{shard.path}: predictions cannot be a partition: {listing(missing)}."
                )
            with reading(shard.path, "Parquet"):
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
            stored = {s.stored_type(name) if name in s.names else None for s in self._shards}
            agreed = self.type_of(name)
            kinds[name] = agreed if len(stored) > 1 or None in stored else stored.pop()
        for shard in self._shards:
            for batch in filter(len, shard.batches(size)):
                columns = {name: pa.repeat(v, len(batch)) for name, v in shard.partitions.items()}
                columns |= dict(zip(batch.column_names, batch.columns, strict=True))
                own = {name: columns[name].cast(kind) for name, kind in kinds.items()}
                yield pa.table(own | {name: columns[name] for name in predictions})

    def locate(self, row: int) -> tuple[str, int]:
        index = bisect.bisect_right(self._starts, row) - 1
        return str(self._shards[index].path), row - self._starts[index]
