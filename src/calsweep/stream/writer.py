"""`calsweep.Writer`."""

import contextlib
import os
import re
from collections.abc import Iterator
from types import TracebackType
from typing import Any, Self

import pyarrow as pa
import pyarrow.parquet as pq

from calsweep.core import forks
from calsweep.core.errors import InputError
from calsweep.engine import in_memory
from calsweep.io import storage
from calsweep.io.read.arguments import Arguments
from calsweep.io.read.chunks import SEQUENCE, Chunk, as_arrow, join
from calsweep.io.read.nested import SEVERAL_LABELS
from calsweep.io.read.source import SKETCH_COLUMN
from calsweep.io.read.written import Written, sketch_metadata
from calsweep.io.storage.stored_settings import settings_metadata
from calsweep.io.storage.table_file import GROUP_BYTES, OTHER_FORMATS, atomic_write
from calsweep.stream import distributed
from calsweep.stream.pending import Pending
from calsweep.stream.reduce import sketched
from calsweep.stream.screen import FirstRows

_SEVERAL_LABELS = (  # a Writer has no settings
    "write them as data={'labels': ...}, and run with data.multilabel=true data.label=labels."
)
_RANK_FILE = re.compile(r"rank-(\d+)\.parquet")


class Writer:
    """Write a loop's predictions to Parquet, which `calsweep run` takes with no settings.

    The file appears when the `with` block ends or `close` is called, and not after an exception.

    Args:
        path: A local path, or an s3:// or gs:// URI. What is there is replaced.
        sketch: Store 112 bytes for each row of logits, however many classes it has.
        per_rank: If torch.distributed is running, make `path` a folder with a file for each rank.
    """

    def __init__(
        self, path: str | os.PathLike[str], sketch: bool = False, *, per_rank: bool = True
    ) -> None:
        self._sketch, self._is_closed = sketch, False
        self._pending, self._written = Pending(GROUP_BYTES), Written()
        self._config = in_memory.config_for([], None, False)
        self._path = self._target = storage.locate(path)
        if self._path.path.lower().endswith(OTHER_FORMATS):
            raise InputError(f"{self._path}: the file is written as Parquet. Name it .parquet.")
        world = distributed.world() if per_rank else None
        if world is not None:
            run = distributed.name_of_run(self._path.identity)
            self._written = Written(run=run, rank=world.rank(), ranks=world.size())
            self._target /= f"rank-{world.rank():05}.parquet"
        info = self._path.info()
        if info and info.is_folder != (self._written.ranks > 1):
            there, wanted = ("folder", "file") if info.is_folder else ("file", "folder of ranks")
            raise InputError(f"{self._path} is a {there}. Remove it, or name another {wanted}.")
        self._file: pq.ParquetWriter | None = None
        way_out = "write it with sketch=False, and run it with data.logits=logits"
        self._first_rows = FirstRows(way_out)
        with contextlib.ExitStack() as stack:  # so that a path that cannot be written fails now
            aside = stack.enter_context(atomic_write(self._target))
            self._stream = stack.enter_context(aside.create())
            self._stack = stack.pop_all()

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
            InputError: If its shapes or columns do not fit. The file is then as it was.
        """
        forks.make_safe(needs_polars=False)
        if self._is_closed:
            raise InputError(f"{self._path} is closed. Write within the `with` block.")
        arguments = Arguments(logits, probs, confidence, labels, correct, data, class_dim).joined()
        try:
            chunk = arguments.chunk(self._config)
        except InputError as error:
            raise InputError(str(error).replace(SEVERAL_LABELS, _SEVERAL_LABELS)) from None
        if not chunk.rows:
            return
        if self._sketch and SKETCH_COLUMN in chunk.columns:
            raise InputError(f"The column {SKETCH_COLUMN!r} is for the sketches. Rename yours.")
        if self._sketch:
            given, chunk = chunk, sketched(chunk, "label")
            self._first_rows.check(given, lambda _: self._config)
        layout = self._pending.layout_with(chunk)
        if self._file and layout is not self._pending.layout:
            for ours, stored in zip(_schema(layout), self._file.schema, strict=True):
                if ours.type != stored.type:
                    raise InputError(
                        f"This batch has the column {ours.name!r} as {ours.type}, but the file "
                        f"has it as {stored.type}. Give it that type from the first batch on."
                    )
        if self._pending.is_full_with(chunk):
            with self._abandoned_on_error():
                self._write_group(join([*self._pending.chunks, chunk]), layout)
            self._pending.clear(layout)
        else:
            self._pending.add(chunk, layout)

    def close(self) -> None:
        """Finish the file, and make it appear."""
        if self._is_closed:
            return
        with self._abandoned_on_error():
            if self._pending.layout and self._pending.chunks:
                self._write_group(join(self._pending.chunks), self._pending.layout)
            if self._file is None and self._written.ranks == 1:
                raise InputError(f"{self._path}: no rows were written, so there is no file.")
            # A rank with no rows leaves a file too, or it would be taken to have failed.
            self._open(pa.schema([])).add_key_value_metadata(self._written.shard_metadata())
            self._stack.close()
        self._is_closed = True
        if self._written.ranks > 1 and not self._written.rank:
            for name in self._path.entries():  # of an earlier run that had more ranks
                match = _RANK_FILE.fullmatch(name)
                if match and int(match[1]) >= self._written.ranks:
                    (self._path / name).remove()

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
        else:
            self._is_closed = True
            self._stack.__exit__(kind, error, trace)

    @contextlib.contextmanager
    def _abandoned_on_error(self) -> Iterator[None]:
        try:
            yield
        except BaseException as error:
            self.__exit__(type(error), error, error.__traceback__)
            raise

    def _write_group(self, chunk: Chunk, layout: Chunk) -> None:
        columns = [as_arrow(chunk.columns[name]) for name in layout.columns]
        rows, written = range(chunk.rows), self._written
        columns += (chunk.generate(name, rows, written.sequences) for name in layout.generated)
        schema = _schema(layout)
        self._open(schema).write_table(pa.table(columns, schema.names).cast(schema), chunk.rows)
        if SEQUENCE in layout.generated:
            self._written = written._replace(sequences=written.sequences + chunk.sequences)

    def _open(self, schema: pa.Schema) -> pq.ParquetWriter:
        if self._file is None:
            # Plain, uncompressed floats are read at the speed of the bytes.
            keys = [field.name for field in schema if not field.type.num_fields]
            options = {"compression": "none", "use_dictionary": keys, "write_statistics": keys}
            writer = pq.ParquetWriter(self._stream, schema, write_page_checksum=True, **options)
            self._file = self._stack.enter_context(writer)
        return self._file


def _schema(layout: Chunk) -> pa.Schema:
    def field(name: str) -> tuple[str, pa.DataType]:
        kind = layout.type_of(name)
        is_sketch = layout.reduction and name == layout.reduction.column
        stored = pa.int64() if pa.types.is_integer(kind) else kind
        return SKETCH_COLUMN if is_sketch else name, stored

    schema = pa.schema(map(field, [*layout.columns, *layout.generated]))
    settings = {"data.id": SEQUENCE} if layout.has_sequences else {}
    return schema.with_metadata(settings_metadata(settings) | sketch_metadata(layout.reduction))
