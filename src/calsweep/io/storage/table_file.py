"""Write a command's output file atomically."""

import contextlib
import os
import uuid
from collections.abc import Callable, Collection, Iterable, Iterator
from typing import Any, NamedTuple

import pyarrow as pa
import pyarrow.parquet as pq

from calsweep.core.errors import InputError
from calsweep.io import storage
from calsweep.io.storage.location import Location
from calsweep.io.storage.seals import SEAL_KEY, SealingStream, is_sealed_by

GROUP_BYTES = 32 << 20
TEMPORARY_PREFIX = ".writing-"
OTHER_FORMATS = ".csv", ".tsv", ".jsonl", ".ndjson", ".json", ".arrow", ".feather", ".npz", ".gz"


class Output(NamedTuple):
    """A command's -o."""

    typed: str
    command: str
    force: bool = False

    def file(self, inputs: Collection[str] = ()) -> Location:
        """Where to write. Without --force, only the command's own unchanged output is replaced."""
        target = storage.locate(self.typed)
        if (info := target.info()) is None:
            return target
        if info.is_folder or (target.resolved in inputs and not self.force):
            raise InputError(f"{target} is an input, or a folder. Name a new file with -o.")
        if info.size and not (self.force or is_sealed_by(target, self.command)):
            raise InputError(
                f"{target} exists, and is not as `calsweep {self.command}` wrote it. Name a new "
                "file with -o, or replace it with --force."
            )
        return target

    def parquet_file(self, inputs: Collection[str]) -> Location:
        target = storage.locate(self.typed)
        if target.path.lower().endswith(OTHER_FORMATS):
            raise InputError(f"{target}: the file is written as Parquet. Name it .parquet.")
        return self.file(inputs)


@contextlib.contextmanager
def temporary_folder(parent: Location) -> Iterator[Location]:
    folder = parent / f"{TEMPORARY_PREFIX}{uuid.uuid4().hex}"
    try:
        yield folder
    finally:
        with contextlib.suppress(OSError):
            folder.remove_tree()


@contextlib.contextmanager
def atomic_write(target: Location) -> Iterator[Location]:
    """Yield a temporary file to write, which then replaces the target, or what that links to."""
    if not target.is_remote:
        if os.path.exists(target.path) and not os.path.isfile(target.path):
            raise InputError(f"{target} is no ordinary file, and would be replaced. Name a file.")
        target = target.with_path(target.resolved) if os.path.islink(target.path) else target
    with temporary_folder(target.with_path(os.path.dirname(target.path))) as folder:
        yield folder / "part"
        (folder / "part").publish(target)


@contextlib.contextmanager
def table_writer(
    target: Location, command: str, **options: Any
) -> Iterator[Callable[[pa.Table], None]]:
    """Yield the function that adds a table to one Parquet file, with checksums and a seal."""
    with contextlib.ExitStack() as stack:
        aside = stack.enter_context(atomic_write(target))
        stream = SealingStream(stack.enter_context(aside.create()), command)
        writer: Any = None

        def write(table: pa.Table) -> None:
            nonlocal writer
            writer = writer or stack.enter_context(
                pq.ParquetWriter(stream, table.schema, write_page_checksum=True, **options)
            )
            writer.write_table(table)

        yield write
        if writer:
            writer.add_key_value_metadata({SEAL_KEY: stream.seal()})


def write_tables(
    target: Location, command: str, tables: Iterable[pa.Table], **options: Any
) -> None:
    """Write these tables as one file."""
    with table_writer(target, command, **options) as write:
        for table in tables:
            write(table)
