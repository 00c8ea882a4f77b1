"""One job's rows of one table, as a Parquet file that names its format and its edition."""

import itertools
import zlib
from collections.abc import Mapping, Sequence

import pyarrow as pa
import pyarrow.parquet as pq

from calsweep.core.errors import InputError
from calsweep.io.results import schema
from calsweep.io.storage.location import Location

_EDITION_KEY = b"calsweep.edition"
_STUDY_TABLES_KEY = b"calsweep.study_tables"
_OTHERS_KEY = b"calsweep.checksums"
_FEWEST_COMPRESSED = 64  # rows, below which a part takes a block or two of a disk in any case
_FEW_ROWS = 1000  # dictionaries and statistics would take longer to write than they save


class BrokenPartError(InputError):
    """A part that is missing or damaged, or at odds with its job's others. A new run fixes it."""

    def __init__(self, location: Location, fault: str) -> None:
        super().__init__(f"{location}: this part of the results {fault}. Run its job again.")


def encode(
    rows: pa.Table, edition: str, study_tables: Sequence[str], others: Mapping[str, bytes]
) -> bytes:
    """Serialise a part. Parts with the same `edition` come from equivalent runs of a job.

    It keeps checksums of the `others`, by which those can be vouched for without decoding them.
    """
    buffer = pa.BufferOutputStream()
    marks = {_EDITION_KEY: edition, _STUDY_TABLES_KEY: " ".join(study_tables)}
    if others:
        marks[_OTHERS_KEY] = " ".join(itertools.starmap(_checksum, others.items()))
    marked = rows.replace_schema_metadata(rows.schema.metadata | marks)
    is_long = len(rows) > _FEW_ROWS
    extras = {"use_dictionary": is_long, "write_statistics": is_long}
    compression = "zstd" if len(rows) > _FEWEST_COMPRESSED else "none"
    pq.write_table(marked, buffer, compression=compression, write_page_checksum=True, **extras)
    return bytes(buffer.getvalue())


def _checksum(table: str, content: bytes) -> str:
    return f"{table}:{len(content)}:{zlib.crc32(content)}"


def content_of(location: Location) -> bytes:
    try:
        return location.read()
    except FileNotFoundError:
        raise BrokenPartError(location, "is missing") from None


class Part:
    """A stored part, whose metadata is checked when it is opened."""

    def __init__(self, location: Location, content: bytes | None = None) -> None:
        self.location = location
        stream = pa.BufferReader(content_of(location) if content is None else content)
        try:
            self._file = pq.ParquetReader()  # ParquetFile would add a third to the time
            self._file.open(stream, pre_buffer=False, page_checksum_verification=True)
        except (OSError, pa.ArrowException):
            raise BrokenPartError(location, "is damaged") from None
        metadata = self._file.metadata.metadata or {}
        self.edition: bytes | None = metadata.get(_EDITION_KEY)
        self._others = metadata.get(_OTHERS_KEY, b"").split()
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

    def vouches_for(self, table: str, content: bytes) -> bool:
        """Whether this is the very part that was written with it."""
        return _checksum(table, content).encode() in self._others

    @property
    def keys(self) -> pa.Schema:
        """The key columns, if it is a part of `jobs`."""
        return schema.keys_of(self._file.schema_arrow)

    def read(self) -> pa.Table:
        try:
            if not self._file.metadata.num_rows:
                return pa.Table.from_batches([], self._file.schema_arrow)
            return self._file.read_all(use_threads=False)
        except (OSError, pa.ArrowException):
            raise BrokenPartError(self.location, "is damaged") from None
