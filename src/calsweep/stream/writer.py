"""`calsweep.Writer`."""

import functools
import os
import threading
import warnings
from collections.abc import Sequence
from types import TracebackType
from typing import Any, Self

import pyarrow as pa

from calsweep.core import forks
from calsweep.core.errors import InputError
from calsweep.engine import in_memory
from calsweep.io import storage
from calsweep.io.read.arguments import Arguments
from calsweep.io.read.chunks import SEQUENCE, Chunk, in_type
from calsweep.io.read.nested import SEVERAL_LABELS
from calsweep.io.read.source import SKETCH_COLUMN
from calsweep.io.read.types import may_change
from calsweep.io.read.written import Written, sketch_metadata
from calsweep.io.storage.stored_settings import settings_metadata
from calsweep.io.storage.table_file import GROUP_BYTES, OTHER_FORMATS
from calsweep.stream import distributed
from calsweep.stream.locking import StateLock, uninterrupted, without_modes
from calsweep.stream.parts import Parts, parquet_writer
from calsweep.stream.pending import Pending
from calsweep.stream.reduce import sketched
from calsweep.stream.screen import FirstRows
from calsweep.stream.sharded import ClassShards, on_this_rank

_SEVERAL_LABELS = (  # a Writer has no settings
    "write them as data={'labels': ...}, and run with data.multilabel=true data.label=labels."
)


class Writer:
    """Write a loop's predictions to Parquet, which `calsweep run` takes with no settings.

    The file appears when the `with` block ends or `close` is called, and not after an exception.
    Any thread may call it. A batch that is interrupted is added whole, or not at all.

    Args:
        path: A local path, or an s3:// or gs:// URI. What is there is replaced.
        sketch: Store 112 bytes for each row of logits, however many classes it has.
        members: Each prediction has an ensemble's members before its classes, as under
            `data.members=true`.
        per_rank: If torch.distributed is running, make `path` a folder with a file for each rank.
    """

    def __init__(
        self,
        path: str | os.PathLike[str],
        sketch: bool = False,
        *,
        members: bool = False,
        per_rank: bool = True,
    ) -> None:
        self._sketch, self._path = sketch, storage.locate(path)
        if self._path.path.lower().endswith(OTHER_FORMATS):
            raise InputError(f"{self._path}: the file is written as Parquet. Name it .parquet.")
        if sketch and members:
            raise InputError("A sketch is of one model's logits. Leave out sketch= or members=.")
        self._config = in_memory.config_for(
            ["data.members=true"] if members else [], (), None, False
        )
        written, world = Written(), distributed.world() if per_rank else None
        if world is not None:
            run = distributed.name_of_run(self._path.identity)
            written = Written(run=run, rank=world.rank(), ranks=world.size())
        self._parts, self._is_alone = Parts(self._path, written), world is None
        self._lock, self._pending = StateLock(), Pending()
        self._first_rows = FirstRows(
            "write it with sketch=False, and run it with data.logits=logits"
        )
        self._flushing = threading.Lock()  # as a signal's handler may close it meanwhile
        self._is_closed = False
        self._failure: OSError | None = None  # after which only `close` may be tried again

    def write(
        self,
        logits: Any = None,
        labels: Any = None,
        *,
        probs: Any = None,
        confidence: Any = None,
        correct: Any = None,
        data: Any = None,
        class_dim: int | None = -1,
    ) -> None:
        """Add a batch, given as to `calsweep.evaluate`. Its values are checked when it is run.

        Raises:
            InputError: If its shapes or columns do not fit, or cannot be stored. The file is then
                as it was.
            OSError: If the file cannot go on. The message says where the rows so far are.
        """
        forks.make_safe(needs_polars=False)
        with self._lock.of_threads, without_modes():
            if self._failure:
                raise self._failure
            if self._is_closed or not self._parts.is_of_this_process:
                raise self._closed()
            arguments = Arguments(logits, probs, confidence, labels, correct, data, class_dim)
            arguments, shards = on_this_rank(arguments.joined(), self._sketch)
            try:
                chunk = arguments.chunk(self._config)
            except InputError as error:
                said = str(error).replace(SEVERAL_LABELS, _SEVERAL_LABELS)
                raise InputError(
                    said.replace("set data.members=true", "pass members=True")
                ) from None
            if not chunk.rows:
                return
            with self._lock.on_stream(chunk):
                is_full = self._add(chunk, shards)
            if is_full:
                uninterrupted(functools.partial(self._flush, is_last=False))

    def close(self) -> None:
        """Finish the file, and make it appear.

        Raises:
            OSError: If that fails. The message says where the rows are.
        """
        if self._parts.is_of_this_process:
            with self._lock.of_threads:
                uninterrupted(functools.partial(self._flush, is_last=True))

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        trace: TracebackType | None,
    ) -> None:
        if error is None:
            self.close()
            return
        if not self._parts.is_of_this_process:
            return
        with self._lock.of_threads, self._flushing:
            if not (self._is_closed or self._failure):
                self._is_closed, self._pending = True, Pending()
                self._parts.discard()

    def __del__(self) -> None:
        is_open = not getattr(self, "_is_closed", True) and not self._failure
        if is_open and self._pending.layout and self._parts.is_of_this_process:
            said = f"{self._path} was never closed, so it is not written. Use a `with` block."
            warnings.warn(said, RuntimeWarning, stacklevel=1)

    def _closed(self) -> InputError:
        if self._is_closed:
            return InputError(f"{self._path} is closed. Write within the `with` block.")
        return InputError(f"{self._path} was opened before a fork. Give each process its own.")

    def _add(self, given: Chunk, shards: ClassShards | None) -> bool:
        """Check a batch and keep a copy. Say whether the batches now fill a row group."""
        first_rows, chunk = self._first_rows, given
        if self._sketch and SKETCH_COLUMN in chunk.columns:
            raise InputError(f"The column {SKETCH_COLUMN!r} is for the sketches. Rename yours.")
        if self._sketch:
            chunk = sketched(given, shards, "label")
            first_rows = first_rows.checked(given, self._config, shards)
        chunk = chunk.flattened()
        layout = self._pending.layout_with(chunk)
        if layout is not self._pending.layout:
            self._require_layout(layout)
        _require_storable(chunk, layout)
        is_full = self._pending.is_full_with(chunk, GROUP_BYTES)
        chunk = chunk.copied(with_predictions=chunk is given)
        pending = self._pending.plus(chunk, layout)
        if self._is_closed:  # by a signal's handler, within this call
            raise self._closed()
        self._first_rows, self._pending = first_rows, pending
        return is_full

    def _require_layout(self, layout: Chunk) -> None:
        """Refuse types that the file cannot have, or that would not hold the earlier batches."""
        schema, before = _schema(layout), self._pending.layout
        for ours, stored in zip(schema, self._parts.schema or schema, strict=True):
            if ours.type != stored.type:
                raise InputError(
                    f"This batch has the column {ours.name!r} as {ours.type}, but the file "
                    f"has it as {stored.type}. Give it that type from the first batch on."
                )
        if before and _schema(before) != schema:
            for earlier in self._pending.chunks:
                _require_storable(earlier, layout)

    def _flush(self, is_last: bool) -> None:
        """Write the pending batches as a row group, and perhaps finish. The caller has the lock."""
        with self._flushing, without_modes(), self._lock.on_stream():
            layout, chunks = self._pending[:2]
            if self._failure and not (is_last and self._parts.holds_rows):
                raise self._failure
            if self._is_closed:
                return
            if is_last and layout is None and self._is_alone:
                self._is_closed = True
                self._parts.discard()
                raise InputError(f"{self._path}: no rows were written, so there is no file.")
            try:
                if layout and chunks:
                    self._pending = Pending(layout)
                    self._parts.add(*_row_group(chunks, layout, self._config.data.members))
                if is_last:
                    self._parts.finish()
                else:
                    self._parts.store()
            except Exception as error:
                self._failure = self._failure or self._parts.rescue(error)
                raise self._failure from error
            self._is_closed, self._failure = is_last, None
            if is_last:
                self._parts.remove_earlier_files()


def _row_group(chunks: Sequence[Chunk], layout: Chunk, has_members: bool) -> tuple[pa.Table, int]:
    """Join batches into a table, and count its sequences if they are numbered here."""
    schema, tables, sequences = _schema(layout, has_members), [], 0
    for chunk in chunks:
        columns = [_stored(name, chunk, layout) for name in layout.columns]
        columns += (chunk.generate(name, range(chunk.rows), sequences) for name in layout.generated)
        tables.append(pa.table(columns, schema=schema))
        sequences += chunk.sequences if SEQUENCE in layout.generated else 0
    return pa.concat_tables(tables), sequences


def _require_storable(chunk: Chunk, layout: Chunk) -> None:
    """Write on trial each column that could fail. A tensor in the file's own type cannot."""
    for name, column in chunk.columns.items():
        if isinstance(column, pa.Array) or may_change(chunk.type_of(name), layout.type_of(name)):
            try:
                table = pa.table([_stored(name, chunk, layout)], [name])
                with parquet_writer(pa.MockOutputStream(), table.schema) as trial:
                    trial.write_table(table)
            except (pa.ArrowException, UnicodeError) as error:
                fault = f"The column {name!r} cannot be stored in Parquet: {error}"
                raise InputError(f"{fault}. Convert it, or leave it out.") from None


def _stored(name: str, chunk: Chunk, layout: Chunk) -> pa.Array:
    return in_type(name, chunk.columns[name], _stored_type(layout.type_of(name)))


def _stored_type(kind: pa.DataType) -> pa.DataType:
    """Widen integers, so that later batches may have wider ones."""
    return pa.int64() if pa.types.is_integer(kind) and kind != pa.uint64() else kind


def _schema(layout: Chunk, has_members: bool = False) -> pa.Schema:
    def field(name: str) -> tuple[str, pa.DataType]:
        is_sketch = layout.reduction and name == layout.reduction.column
        return SKETCH_COLUMN if is_sketch else name, _stored_type(layout.type_of(name))

    try:
        schema = pa.schema(map(field, [*layout.columns, *layout.generated]))
    except UnicodeError as error:
        raise InputError(f"A column's name cannot be stored: {error}. Rename it.") from None
    settings: dict[str, Any] = {"data.id": SEQUENCE} if layout.has_sequences else {}
    settings |= {"data.members": True} if has_members else {}
    return schema.with_metadata(settings_metadata(settings) | sketch_metadata(layout.reduction))
