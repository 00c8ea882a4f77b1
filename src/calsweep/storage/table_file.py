"""One Parquet file that a command writes: it appears whole, or not at all."""

import contextlib
import uuid
from collections.abc import Collection, Iterable
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from calsweep import storage
from calsweep.errors import InputError
from calsweep.storage.place import Place

GROUP_BYTES = 32 << 20

_OTHER_FORMATS = ".csv", ".tsv", ".jsonl", ".ndjson", ".json", ".arrow", ".feather", ".npz", ".gz"


def new_file(typed: str, inputs: Collection[str]) -> Place:
    target = storage.locate(typed)
    if target.resolved in inputs or ((info := target.info()) and info.is_folder):
        raise InputError(f"{target} is the input, or a folder. Name a new file with -o.")
    if target.path.lower().endswith(_OTHER_FORMATS):
        raise InputError(f"{target}: the file is written as Parquet. Name it .parquet.")
    return target


def write_tables(target: Place, tables: Iterable[pa.Table], **options: Any) -> None:
    aside = target.beside(f".writing-{uuid.uuid4().hex}")
    try:
        with (aside / "part").create() as stream, contextlib.ExitStack() as open_writer:
            writer = None
            for table in tables:
                writer = writer or open_writer.enter_context(
                    pq.ParquetWriter(stream, table.schema, **options)
                )
                writer.write_table(table)
        (aside / "part").publish(target)
    finally:
        with contextlib.suppress(OSError):
            aside.remove_tree()
