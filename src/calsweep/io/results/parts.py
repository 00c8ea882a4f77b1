"""One job's rows of one table, as a Parquet file that names its format and its edition."""

from collections.abc import Sequence

import pyarrow as pa
import pyarrow.parquet as pq

from calsweep.core.errors import InputError
from calsweep.io.results import schema
from calsweep.io.storage.location import Location

_EDITION_KEY = b"calsweep.edition"
_STUDY_TABLES_KEY = b"calsweep.study_tables"
_FEW_ROWS = 1000  # dictionaries and statistics would take longer to write than they save


class BrokenPartError(InputError):
    """A part that is missing or damaged, or at odds with its job's others. A new run fixes it."""

    def __init__(self, location: Location, fault: str) -> None:
        super().__init__(f"{location}: this part of the results {fault}. Run its job again.")


def encode(rows: pa.Table, edition: str, study_tables: Sequence[str]) -> bytes:
    """Serialise a part. Parts with the same `edition` come from equivalent runs of a job."""
    buffer = pa.BufferOutputStream()
    marks = {_EDITION_KEY: edition, _STUDY_TABLES_KEY: " ".join(study_tables)}
    marked = rows.replace_schema_metadata(rows.schema.metadata | marks)
    is_long = len(rows) > _FEW_ROWS
    extras = {"use_dictionary": is_long, "write_statistics": is_long}
    pq.write_table(marked, buffer, compression="zstd", write_page_checksum=True, **extras)
    return bytes(buffer.getvalue())


class Part:
    """A stored part, whose metadata is checked when it is opened."""

    def __init__(self, location: Location) -> None:
        self.location = location
        try:
            content = pa.BufferReader(location.read())
        except FileNotFoundError:
            raise BrokenPartError(location, "is missing") from None
        try:
            self._file = pq.ParquetFile(content, pre_buffer=False, page_checksum_verification=True)
        except (OSError, pa.ArrowException):
            raise BrokenPartError(location, "is damaged") from None
        metadata = self._file.metadata.metadata or {}
        self.edition: bytes | None = metadata.get(_EDITION_KEY)
        named = metadata.get(_STUDY_TABLES_KEY, b"").split()
        self.study_tables = [name for name in schema.STUDY_TABLES if name.encode() in named]
        version = metadata.get(schema.VERSION_KEY, b"")
        if not version.isdigit():
            way_out = "Move it, or use another folder."
            raise InputError(f"{location}: calsweep did not write this file. {way_out}")
        if int(version) > schema.FORMAT_VERSION:
            theirs = f"these results have format version {int(version)}"
            ours = f"this calsweep reads up to {schema.FORMAT_VERSION}"
            raise InputError(f"{location}: {theirs}, and {ours}. Upgrade it.")

    @property
    def keys(self) -> pa.Schema:
        """The key columns, if it is a part of `jobs`."""
        return schema.keys_of(self._file.schema_arrow)

    def read(self) -> pa.Table:
        try:
            if not self._file.metadata.num_rows:
                return pa.Table.from_batches([], self._file.schema_arrow)
            return self._file.read(use_threads=False)
        except (OSError, pa.ArrowException):
            raise BrokenPartError(self.location, "is damaged") from None
