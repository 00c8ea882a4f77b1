"""A results folder: a subfolder for each table, and in it one Parquet part for each job.

Parts are written aside and then renamed, so a reader never meets half of one. A job's part of
`jobs` goes last, and marks the job as whole.
"""

import contextlib
import datetime
import itertools
import os
import tempfile
from collections.abc import Mapping
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from calsweep.errors import InputError
from calsweep.results import schema

_FAILURE = "-failed"


def new_dated_folder() -> Path:
    stamp = datetime.datetime.now().strftime("%Y-%m-%d_%H-%M-%S")
    for attempt in itertools.count(1):
        path = Path("outputs", stamp if attempt == 1 else f"{stamp}_{attempt}")
        with contextlib.suppress(FileExistsError):
            path.mkdir(parents=True)
            break
    return path


class Folder:
    def __init__(self, path: Path) -> None:
        self.path = path

    def check_writable(self) -> None:
        nearest = next(
            place for place in (self.path, *self.path.absolute().parents) if os.path.lexists(place)
        )
        if not nearest.is_dir() or not os.access(nearest, os.W_OK | os.X_OK):
            raise InputError(
                f"{nearest} is not a folder that can be written to. Choose another with -o."
            )

    def key_columns(self) -> pa.Schema | None:
        """The key columns of the results that are there, if there are any."""
        part = next((self.path / "jobs").glob("*.parquet"), None)
        return None if part is None else schema.keys_of(_open(part).schema_arrow)

    def has(self, job: str) -> bool:
        return self._part("jobs", job).exists()

    def write(self, job: str, tables: Mapping[str, pa.Table]) -> None:
        """Put a job's tables in the place of any that it had."""
        self._publish(job, tables)
        self._part("jobs", job + _FAILURE).unlink(missing_ok=True)

    def write_failure(self, job: str, row: pa.Table) -> None:
        """Record a failure beside the job's earlier results, which stay."""
        self._publish(job + _FAILURE, {"jobs": row})

    def _publish(self, name: str, tables: Mapping[str, pa.Table]) -> None:
        for table in tables:
            (self.path / table).mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".writing-", dir=self.path) as aside:
            for table, rows in tables.items():
                with open(Path(aside, table), "wb") as file:
                    pq.write_table(rows, file, compression="zstd")
                    file.flush()
                    os.fsync(file.fileno())
            self._part("jobs", name).unlink(missing_ok=True)
            for table in sorted(tables, key=lambda table: table == "jobs"):
                Path(aside, table).replace(self._part(table, name))

    def read(self) -> dict[str, pa.Table]:
        """The tables of all whole jobs, in the order in which they ran."""
        jobs = {part.stem: _read(part) for part in (self.path / "jobs").glob("*.parquet")}
        if not jobs:
            raise InputError(
                f"{self.path}: there are no results here. Give the folder that -o named."
            )
        names = sorted(jobs, key=lambda name: (jobs[name]["started"][0].value, name))
        done = [name for name in names if not name.endswith(_FAILURE)]
        keys = schema.keys_of(jobs[names[0]].schema)
        parts = {
            table: [
                schema.table_schema(table, keys).empty_table(),
                *(_read(self._part(table, name)) for name in done),
            ]
            for table in schema.TABLES
            if table != "jobs"
        }
        parts["jobs"] = [jobs[name] for name in names]
        try:
            return {table: pa.concat_tables(some) for table, some in parts.items()}
        except pa.ArrowInvalid:
            raise InputError(
                f"{self.path}: its parts differ in their columns. Keep runs with other key columns "
                "in folders of their own."
            ) from None

    def _part(self, table: str, name: str) -> Path:
        return self.path / table / f"{name}.parquet"


def _open(part: Path) -> pq.ParquetFile:
    try:
        file = pq.ParquetFile(pa.BufferReader(part.read_bytes()))
    except (OSError, pa.ArrowException) as error:
        raise InputError(
            f"{part}: cannot read this part of the results ({error}). Run its job again."
        ) from None
    version = (file.schema_arrow.metadata or {}).get(schema.VERSION_KEY, b"")
    if not version.isdigit():
        raise InputError(
            f"{part}: calsweep did not write this file. Move it, or use another folder."
        )
    if int(version) > schema.FORMAT_VERSION:
        raise InputError(
            f"{part}: these results have format version {int(version)}, and this calsweep reads up "
            f"to {schema.FORMAT_VERSION}. Upgrade it."
        )
    return file


def _read(part: Path) -> pa.Table:
    return _open(part).read(use_threads=False)
