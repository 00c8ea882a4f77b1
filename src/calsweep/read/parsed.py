"""A shard in a format that is read from start to end.

One pass counts its rows and keeps its key columns. It keeps the predictions too if there is room,
and otherwise each later pass parses them again.
"""

import functools
import hashlib
from collections.abc import Callable, Iterable, Iterator, Sequence

import pyarrow as pa
import pyarrow.compute as pc

from calsweep.errors import InputError
from calsweep.read import blocks, types
from calsweep.read.formats.format import Format, reading
from calsweep.read.shard import Shard
from calsweep.read.source import Block, Piece
from calsweep.read.uses import ColumnUses
from calsweep.storage.location import Info, Location

_HASHED_BYTES = 1 << 16


class ParsedShard(Shard):
    def __init__(
        self,
        path: Location,
        relative: str,
        info: Info,
        kind: type[Format],
        wanted: ColumnUses,
        room: int,
    ) -> None:
        super().__init__(path, relative, info)
        with reading(path, kind.title):
            self.marks = (_hash_of_its_ends(path),)
            self._format = kind(path, wanted)
            self._read_through(wanted, room)
        self.names, self.warnings = self._format.names, self._format.warnings

    def _read_through(self, wanted: ColumnUses, room: int) -> None:
        names = self._format.names
        if not names:
            raise InputError(f"{self.path}: there are no columns. Check the step that wrote it.")
        used = [name for name in names if wanted.use_of(name)] or names[:1]
        if len(set(used)) < len(used):
            twice = next(name for name in used if used.count(name) > 1)
            raise InputError(f"{self.path}: two columns are named {twice!r}. Rename one.")
        predictions = {name for name in used if wanted.use_of(name) == "prediction"}
        self._kept: dict[str, list[pa.Array]] = {name: [] for name in used}
        self._types, self._values = dict.fromkeys(used, pa.null()), dict.fromkeys(predictions, 0)
        for table in self._format.batches(used):
            for name in used if len(table) else ():
                for chunk in table[name].chunks:
                    if name in predictions:
                        self._note(name, chunk)
                    if name in self._kept:
                        self._kept[name].append(chunk)
            self.rows += len(table)
            if self.held > room:
                self._kept = {n: chunks for n, chunks in self._kept.items() if n not in predictions}
        self.held *= predictions <= self._kept.keys()
        for name in [name for name in used if name not in predictions and self.rows]:
            self._kept[name] = self._format.joined(name, self._kept[name])
            known = (chunk.type for chunk in self._kept[name] if chunk.type != pa.null())
            self._types[name] = next(known, pa.null())

    def _note(self, name: str, chunk: pa.Array) -> None:
        self.held += chunk.get_total_buffer_size()
        if self._types[name] == pa.null():
            self._types[name] = chunk.type
        elif chunk.type not in (self._types[name], pa.null()) and chunk.null_count < len(chunk):
            raise InputError(
                f"{self.path}: column {name!r} changes between numbers and lists, near row "
                f"{self.rows}. Write every row alike."
            )
        values = len(chunk)
        if not pa.types.is_floating(chunk.type) and types.is_vector(types.plain(chunk.type)):
            stored = chunk.storage if isinstance(chunk, pa.ExtensionArray) else chunk
            values = pc.sum(pc.list_value_length(stored)).as_py() or 0
        self._values[name] += values

    def retype(self, column: str, kind: pa.DataType) -> None:
        self._kept[column] = [chunk.cast(kind) for chunk in self._kept[column]]
        self._types[column] = kind

    def stored_type(self, column: str) -> pa.DataType:
        return self._types[column]

    def read(self, columns: Sequence[str]) -> dict[str, list[pa.Array]]:
        found = {name: self._kept.get(name, []) for name in columns}
        if streamed := [name for name in columns if name not in self._kept]:
            whole = pa.concat_tables(self._again(streamed))
            found |= {name: whole[name].chunks for name in streamed}
        return found

    def pieces(self, start: int, columns: Sequence[str], block_bytes: int) -> Iterator[Piece]:
        kinds = [types.plain(self._types[name]) for name in columns]
        values = sum(self._values[name] for name in columns)
        row_bytes = values * types.tensor_dtype(kinds).itemsize / self.rows
        step = blocks.rows_per_block(kinds, row_bytes, block_bytes)
        if columns[0] not in self._kept:
            decode = functools.partial(_decode, start, lambda: self._again(columns), step)
            yield Piece(start, start + self.rows, round(self.rows * row_bytes), decode)
            return
        whole = self._table(columns)
        for first in range(0, self.rows, step):
            part = whole.slice(first, step)
            decode = functools.partial(_decode, start + first, [part].copy, step)
            span = start + first, start + first + len(part)
            yield Piece(*span, round(len(part) * row_bytes), decode)

    def batches(self, size: int) -> Iterator[pa.Table]:
        kept = self._table([name for name in self.names if name in self._kept])
        if streamed := [name for name in self.names if name not in self._kept]:
            start = 0
            for table in self._again(streamed):
                for name in kept.column_names:
                    table = table.append_column(name, kept[name].slice(start, len(table)))
                start += len(table)
                yield table
        else:
            step = max(1, size * self.rows // max(1, kept.nbytes))
            yield from (kept.slice(start, step) for start in range(0, self.rows, step))

    def _table(self, columns: Sequence[str]) -> pa.Table:
        return pa.table({name: self._column(name, self._kept[name]) for name in columns})

    def _column(self, name: str, chunks: Iterable[pa.Array]) -> pa.ChunkedArray:
        """A batch of text that had nothing but blanks in a column did not know its type."""
        kind = self._types[name]
        typed = [each if each.type == kind else pa.nulls(len(each), kind) for each in chunks]
        return pa.chunked_array(typed, kind)

    def _again(self, columns: Sequence[str]) -> Iterator[pa.Table]:
        rows = 0
        with reading(self.path, self._format.title):
            for table in self._format.batches(columns):
                if (rows := rows + len(table)) > self.rows:
                    break
                yield pa.table({name: self._column(name, table[name].chunks) for name in columns})
        if rows != self.rows:
            raise InputError(f"{self.path}: it changed while it was read. Run it again.")


def _decode(start: int, tables: Callable[[], Iterable[pa.Table]], step: int) -> Iterator[Block]:
    for table in tables():
        for batch in table.to_batches(step):
            if batch.num_rows:
                yield from blocks.to_blocks(start, batch.columns)
                start += batch.num_rows


def _hash_of_its_ends(path: Location) -> str:
    """Stores keep times to the second, and copies keep them as they were."""
    with path.open() as stream:
        size = min(_HASHED_BYTES, stream.size())
        ends = stream.read_at(size, 0) + stream.read_at(size, stream.size() - size)
        tag = stream.metadata().get("ETag") if path.is_remote else None
    return hashlib.sha256(ends + (tag or b"")).hexdigest()
