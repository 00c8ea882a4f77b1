"""A results folder: a subfolder for each table, and in it one Parquet part for each job.

A part is written aside and then put in place whole, under its job's name, so no reader meets half
of one and no job is there twice. A job is whole when all its parts are of one edition and its row
of `jobs`, which goes last, says "done". Object stores have no locks, so none is used: writers look
afterwards whether another came between.
"""

import contextlib
import hashlib
import os
import random
import re
import time
from collections.abc import Collection, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import pyarrow as pa

from calsweep.core.errors import InputError, listing
from calsweep.io import storage
from calsweep.io.results import schema
from calsweep.io.results.parts import BrokenPartError, Part, content_of, encode
from calsweep.io.storage.location import Location
from calsweep.io.storage.table_file import TEMPORARY_PREFIX, temporary_folder

Tables = dict[str, pa.Table]

REPORT = "report.html"
_FAILURE = "-failed"
_PART_NAME = re.compile(rf"[0-9a-f]{{16}}({_FAILURE})?")
_ABANDONED_SECONDS = 3600
_TRIES = 8


class Folder:
    def __init__(self, location: Location) -> None:
        self.location = location
        self._agreed_keys: pa.Schema | None = None

    def check_writable(self) -> None:
        """Raise if results cannot be written here. An object store is tested with a write."""
        if self.location.is_remote:
            try:
                with temporary_folder(self.location) as aside:
                    (aside / "trial").write(b"")
            except OSError as error:
                raise InputError(
                    f"{self.location} cannot be written to ({error}). Check the bucket, the "
                    "credentials and the endpoint, or choose another folder with -o."
                ) from None
            return
        path = Path(self.location.path)
        nearest = next(filter(os.path.lexists, (path, *path.absolute().parents)))
        if not nearest.is_dir() or not os.access(nearest, os.W_OK | os.X_OK):
            way_out = "Choose another with -o."
            raise InputError(f"{nearest} is not a folder that can be written to. {way_out}")

    def clear_abandoned(self) -> None:
        """Remove the temporary folders of writers that were killed."""
        for name, info in self.location.entries().items():
            if name.startswith(TEMPORARY_PREFIX):
                with contextlib.suppress(OSError):
                    within = (self.location / name).entries().values()
                    changed = max(entry.changed_ns for entry in (info, *within)) / 1e9
                    if changed and time.time() - changed > _ABANDONED_SECONDS:
                        (self.location / name).remove_tree()

    def key_columns(self) -> pa.Schema | None:
        """The key columns of the results that are there, if there are any."""
        return next((part.keys for part in self._job_parts(failures=False)), None)

    def has(self, job: str) -> bool:
        return self._part_file("jobs", job).info() is not None

    def job_ids(self) -> set[str]:
        return {name.removesuffix(_FAILURE) for name in self._names()}

    def job_rows(self, jobs: Iterable[str]) -> list[dict[str, Any]]:
        """A row of `jobs` for each of these that has one."""

        def rows_of(job: str) -> list[dict[str, Any]]:
            for name in job, job + _FAILURE:
                with contextlib.suppress(BrokenPartError):
                    return list(Part(self._part_file("jobs", name)).read().to_pylist())
            return []

        by_job = storage.parallel_map(rows_of, sorted(jobs), self.location.is_remote)
        return [row for rows in by_job for row in rows]

    def read_job(self, job: str, wanted: Collection[str] = schema.ALL_TABLES) -> Tables | None:
        """A job's row of `jobs` and at least the wanted tables, if it is whole."""
        with contextlib.suppress(BrokenPartError):
            tables = self._read_once(job, wanted)
            return tables if tables["jobs"]["status"][0].as_py() == "done" else None
        return None

    def read(self) -> Tables:
        """The tables of all whole jobs, in the order in which they ran, and all rows of `jobs`."""
        names, is_remote = self._names(), self.location.is_remote
        jobs = list(filter(None, storage.parallel_map(self._read_with_retries, names, is_remote)))
        if not jobs:
            way_out = "Give the folder that -o named."
            raise InputError(f"{self.location}: there are no results here. {way_out}")
        jobs.sort(key=lambda tables: tables["jobs"]["started"][0].value)
        keys = schema.keys_of(jobs[0]["jobs"].schema)
        parts = {table: [job[table] for job in jobs if table in job] for table in schema.ALL_TABLES}
        empty = {table: schema.table_schema(table, keys).empty_table() for table in parts}
        try:
            return {table: pa.concat_tables([empty[table], *parts[table]]) for table in parts}
        except pa.ArrowInvalid:
            complaint = "its parts differ in their columns."
            way_out = "Keep runs with other key columns in folders of their own."
            raise InputError(f"{self.location}: {complaint} {way_out}") from None

    def write(self, job: str, tables: Mapping[str, pa.Table]) -> None:
        """Write a job's tables, replacing any that it had."""
        with self._under_one_set_of_keys(job, tables["jobs"]):
            for _ in _tries():
                self._publish(job, tables)
                with contextlib.suppress(BrokenPartError):
                    self._parts(job, Part(self._part_file("jobs", job)), ())
                    break
            else:
                raise OSError(f"{self.location}: another run keeps writing this job.")
        self.forget_failure(job)

    def write_failure(self, job: str, row: pa.Table) -> None:
        """Record a failure beside the job's earlier results, which stay."""
        with self._under_one_set_of_keys(job + _FAILURE, row):
            self._publish(job + _FAILURE, {"jobs": row})

    def forget_failure(self, job: str) -> None:
        if self.has(job + _FAILURE):
            self._part_file("jobs", job + _FAILURE).remove()

    def withdraw(self, name: str) -> None:
        """Remove a job's parts, starting with the row of `jobs` that vouches for the others."""
        for table in sorted(schema.ALL_TABLES, key=lambda table: table != "jobs"):
            self._part_file(table, name).remove()

    def _publish(self, name: str, tables: Mapping[str, pa.Table]) -> None:
        (self.location / REPORT).remove()  # it would go on showing the earlier verdicts
        row = tables["jobs"]
        edition = _edition(row)
        of_studies = [name for name in schema.STUDY_TABLES if name in tables]
        others = {n: encode(tables[n], edition, of_studies, {}) for n in tables if n != "jobs"}
        steps = [*others.items(), ("jobs", encode(row, edition, of_studies, others))]
        replaces = bool(others) and self.has(name)
        if replaces:  # its old row must not vouch for the new parts
            at = row.schema.get_field_index("status")
            writing = row.set_column(at, "status", pa.array(["writing"]))
            steps.insert(0, ("jobs", encode(writing, edition, of_studies, {})))
        with temporary_folder(self.location) as aside:
            for step, (_, content) in enumerate(steps):
                (aside / str(step)).write(content)
            for step in range(len(steps)):  # faster once all are written
                (aside / str(step)).sync()
            for step, (table, _) in enumerate(steps):
                (aside / str(step)).publish(self._part_file(table, name))
                if replaces and not step:
                    for stale in schema.STUDY_TABLES.keys() - of_studies:
                        self._part_file(stale, name).remove()

    @contextlib.contextmanager
    def _under_one_set_of_keys(self, name: str, row: pa.Table) -> Iterator[None]:
        """Keep the folder to one set of key columns, even if another sweep writes to it too."""
        keys = schema.keys_of(row.schema)
        existing = keys if keys == self._agreed_keys else self.key_columns()
        if existing is not None:
            self._require_keys(keys, existing)
            self._agreed_keys = keys
            yield
            return
        for part in self._job_parts(failures=True):  # failures alone do not bind a folder
            if part.keys != keys:
                part.location.remove()
        yield
        for part in self._job_parts(failures=False):
            if part.keys != keys:
                self.withdraw(name)
                self._require_keys(keys, part.keys)

    def _require_keys(self, ours: pa.Schema, theirs: pa.Schema) -> None:
        if ours != theirs:
            other, here = (listing(f"{f.name}: {f.type}" for f in keys) for keys in (theirs, ours))
            raise InputError(
                f"{self.location}: another run has written the key columns {other} here, and this "
                f"one has {here}. A folder holds one set: choose another with -o."
            )

    def _read_with_retries(self, name: str) -> Tables:
        """Read with retries, as a job that is being replaced can look broken for a moment."""
        for tries_left in _tries():
            try:
                return self._read_once(name)
            except BrokenPartError:
                if not self.has(name):
                    break
                if not tries_left:
                    raise
        return {}

    def _read_once(self, name: str, wanted: Collection[str] = schema.ALL_TABLES) -> Tables:
        """A job's tables if its status is "done", and otherwise only its row of `jobs`."""
        last = Part(self._part_file("jobs", name))
        row = last.read()
        parts = self._parts(name, last, wanted) if row["status"][0].as_py() == "done" else {}
        return {**{table: part.read() for table, part in parts.items()}, "jobs": row}

    def _parts(self, job: str, last: Part, wanted: Collection[str]) -> dict[str, Part]:
        """Open the wanted parts, and any that `last`, the job's row of `jobs`, cannot vouch for."""
        parts = {}
        for table in (name for name in (*schema.TABLES, *last.study_tables) if name != "jobs"):
            file = self._part_file(table, job)
            content = content_of(file)
            if table in wanted or not last.vouches_for(table, content):
                parts[table] = Part(file, content)
                if parts[table].edition != last.edition:
                    raise BrokenPartError(file, "is from another run than the job's others")
        return parts

    def _job_parts(self, failures: bool) -> Iterator[Part]:
        for name in self._names():
            if name.endswith(_FAILURE) == failures:
                with contextlib.suppress(BrokenPartError):
                    yield Part(self._part_file("jobs", name))

    def stray_warnings(self) -> list[str]:
        """Warn of files that are not named as parts, but that polars would read with a table."""
        strays = [
            f"{table}/{name}.parquet"
            for table in schema.ALL_TABLES
            for name in self._listed(table)
            if not _PART_NAME.fullmatch(name)
        ]
        advice = "calsweep counts each job once, but polars reads every file. Remove any copy"
        return [f"{self.location} holds {listing(strays, 3)}. {advice}."] if strays else []

    def _names(self) -> list[str]:
        """One part name for each job. A part that is not named after its job may be a copy."""
        names = self._listed("jobs")
        by_job = {name: name for name in names if _PART_NAME.fullmatch(name)}
        for name in names:
            if name not in by_job:
                row = Part(self._part_file("jobs", name)).read().to_pylist()[0]
                suffix = _FAILURE if row["status"] == "failed" else ""
                by_job.setdefault(row["job"] + suffix, name)
        return sorted(by_job.values())

    def _listed(self, table: str) -> list[str]:
        """A table's part names, without hidden files such as macOS's ._ files."""
        files = sorted(name for name in (self.location / table).names() if name[0] != ".")
        return [file.removesuffix(".parquet") for file in files if file.endswith(".parquet")]

    def _part_file(self, table: str, name: str) -> Location:
        return self.location / f"{table}/{name}.parquet"


def _edition(row: pa.Table) -> str:
    """A hash of a job's inputs. Runs with equal hashes give equal parts, which may be mixed."""
    names = ["source", *schema.keys_of(row.schema).names, "config", "fingerprint", "versions"]
    return hashlib.sha256(ascii(row.select(names).to_pylist()).encode()).hexdigest()[:16]


def _tries() -> Iterator[int]:
    """Yield the tries that are left, with random exponential backoff."""
    for done in range(_TRIES):
        if done:
            time.sleep(random.SystemRandom().uniform(0, 0.01 * 2**done))
        yield _TRIES - 1 - done
