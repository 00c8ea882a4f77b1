"""A file that is read from start to end, as a shard."""

import functools
from collections.abc import Iterator, Sequence

import pyarrow as pa

from calsweep.read import blocks, types
from calsweep.read.formats import ParsedFile
from calsweep.read.shard import Shard
from calsweep.read.source import Block, Piece
from calsweep.storage.location import Info, Location


class ParsedShard(Shard):
    def __init__(self, path: Location, relative: str, info: Info, file: ParsedFile) -> None:
        super().__init__(path, relative, info)
        self.file, self.names, self.rows, self.marks = file, file.names, file.rows, file.marks
        self.warnings = file.warnings

    def stored_type(self, column: str) -> pa.DataType:
        return self.file.stored_type(column)

    def read(self, columns: Sequence[str]) -> dict[str, list[pa.Array]]:
        tables = list(self.file.tables(columns)) if columns else []
        return {name: [c for table in tables for c in table[name].chunks] for name in columns}

    def pieces(self, start: int, columns: Sequence[str], block_bytes: int) -> Iterator[Piece]:
        kinds = [types.plain(self.stored_type(name)) for name in columns]
        size = sum(map(self.file.value_count, columns)) * types.tensor_dtype(kinds).itemsize
        step = blocks.rows_per_block(kinds, size / self.rows, block_bytes)
        decode = functools.partial(self._decode, start, columns, step)
        yield Piece(start, start + self.rows, size, decode)

    def batches(self, size: int) -> Iterator[pa.Table]:
        return self.file.tables(self.names)

    def _decode(self, start: int, columns: Sequence[str], step: int) -> Iterator[Block]:
        for table in self.file.tables(columns):
            for batch in table.to_batches(step):
                yield from blocks.to_blocks(start, batch.columns)
                start += batch.num_rows
