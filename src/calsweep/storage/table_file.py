"""Write a command's output file atomically."""

import contextlib
import os
import uuid
from collections.abc import Collection, Iterable, Iterator
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from calsweep import storage
from calsweep.errors import InputError
from calsweep.storage.location import Location

GROUP_BYTES = 32 << 20
TEMPORARY_PREFIX = ".writing-"
OTHER_FORMATS = ".csv", ".tsv", ".jsonl", ".ndjson", ".json", ".arrow", ".feather", ".npz", ".gz"


def new_file(typed: str, inputs: Collection[str]) -> Location:
    target = storage.locate(typed)
    if target.resolved in inputs or ((info := target.info()) and info.is_folder):
        raise InputError(f"{target} is the input, or a folder. Name a new file with -o.")
    if target.path.lower().endswith(OTHER_FORMATS):
        raise InputError(f"{target}: the file is written as Parquet. Name it .parquet.")
    return target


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
    """Yield a temporary file to write, which then replaces the target atomically."""
    with temporary_folder(target.with_path(os.path.dirname(target.path))) as folder:
        yield folder / "part"
        (folder / "part").publish(target)


def write_tables(target: Location, tables: Iterable[pa.Table], **options: Any) -> None:
    with contextlib.ExitStack() as stack:
        stream = stack.enter_context(stack.enter_context(atomic_write(target)).create())
        writer = None
        for table in tables:
            writer = writer or stack.enter_context(
                pq.ParquetWriter(stream, table.schema, **options)
            )
            writer.write_table(table)
