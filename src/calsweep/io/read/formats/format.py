"""The base class of formats, and decompression and error handling for their files."""

import contextlib
import lzma
import os
import re
import zipfile
import zlib
from abc import ABC, abstractmethod
from collections.abc import Generator, Iterator, Sequence
from typing import IO, ClassVar

import pyarrow as pa

from calsweep.core.errors import InputError, reason_of
from calsweep.io.read.uses import ColumnUses
from calsweep.io.storage.location import Location, is_store_fault

BATCH_BYTES = 4 << 20
Batches = Generator[pa.Table, None, None]

_CODECS = {
    b"\x1f\x8b": "gzip",
    b"BZh": "bz2",
    b"\x28\xb5\x2f\xfd": "zstd",
    b"\x04\x22\x4d\x18": "lz4",
}
PACKED = ".gz", ".bz2", ".xz", ".zst", ".lz4", ".zip"
_XZ, _ZIP = b"\xfd7zXZ", b"PK\x03\x04"
_UNSUPPORTED = re.compile(
    r"encrypt|not (yet )?(supported|implemented)|Expected all lists to be of size", re.IGNORECASE
)
_DAMAGE = (
    *(pa.ArrowException, OSError, EOFError, UnicodeError),
    *(lzma.LZMAError, zlib.error, zipfile.BadZipFile),
)


class ColumnType:
    """Settles the type of a column from its batches, which have that type or only nulls."""

    type: pa.DataType = pa.null()

    def observe(self, values: pa.Array) -> bool:
        """Take a batch into account, and say whether it agrees with those before."""
        if self.type == pa.null():
            self.type = values.type
        return bool(values.type == self.type or values.null_count == len(values))

    def convert(self, values: pa.Array) -> pa.Array:
        """Convert a batch to the settled type, once all have been observed."""
        return values if values.type == self.type else pa.nulls(len(values), self.type)

    def doubts(self) -> list[str]:
        """Warnings about values that may have been misread."""
        return []


class Format(ABC):
    """A reader of one file in one format."""

    title: ClassVar[str]
    names: list[str]
    schema: pa.Schema | None = None  # if it has one of its own

    def __init__(self, location: Location, uses: ColumnUses) -> None:
        self.location, self.uses = location, uses
        self.warnings: list[str] = []
        self.absent: set[str] = set()  # names that were looked for, and are in no row so far

    @abstractmethod
    def batches(self, columns: Sequence[str]) -> Batches:
        """Yield every row, in tables of one chunk. It may be called again, and from any thread."""

    def column_type(self, column: str) -> ColumnType:
        return ColumnType()

    def used_columns(self) -> list[str]:
        """The columns that the job uses, or else the first, so that rows can be counted."""
        if not self.names:
            way_out = "Check the step that wrote it."
            raise InputError(f"{self.location}: there are no columns. {way_out}")
        used = [name for name in self.names if self._is_used(name)] or self.names[:1]
        if len(set(used)) < len(used):
            twice = next(name for name in used if used.count(name) > 1)
            raise InputError(f"{self.location}: two columns are named {twice!r}. Rename one.")
        return used

    def _is_used(self, name: str) -> bool:
        return bool(self.uses.use_of(name)) or self.uses.has_paths_into(name)

    def warn(self, message: str) -> None:
        named = f"{self.location}: {message}"
        if named not in self.warnings:
            self.warnings.append(named)


@contextlib.contextmanager
def reading(location: Location, title: str) -> Iterator[None]:
    """Turn the errors of a damaged file into an InputError that names it."""
    try:
        yield
    except MemoryError:
        raise
    except _DAMAGE as error:
        reason = reason_of(error, location.path)
        if is_store_fault(error):
            raise OSError(f"{location}: {reason}.") from None
        if isinstance(error, OSError) and error.errno:  # the system's, and not of its content
            raise InputError(f"{location}: cannot be read ({os.strerror(error.errno)}).") from None
        way_out = (
            "It uses a feature that the reader lacks. Write it again without that."
            if isinstance(error, pa.ArrowNotImplementedError) or _UNSUPPORTED.search(reason)
            else "If it is cut off or damaged, write it again; if it is in another format, name it "
            "so or convert it."
        )
        raise InputError(f"{location}: cannot be read as {title} ({reason}). {way_out}") from None


@contextlib.contextmanager
def unpacked(location: Location) -> Iterator[IO[bytes]]:
    """Open a file's content, out of whatever compression its first bytes show."""
    with contextlib.ExitStack() as stack:
        stream = stack.enter_context(location.open())
        start = stream.read_at(min(8, stream.size()), 0)
        stream.seek(0)
        codec = next((name for mark, name in _CODECS.items() if start.startswith(mark)), None)
        if codec:
            stream = pa.CompressedInputStream(stream, codec)
        elif start.startswith(_XZ):
            stream = stack.enter_context(lzma.open(stream))
        elif start.startswith(_ZIP):
            archive = stack.enter_context(Archive(stream))
            files = [name for name in archive.namelist() if not re.search("/$|^__MACOSX/", name)]
            if len(files) != 1:
                complaint = f"this is a zip of {len(files)} files, such as a workbook."
                raise InputError(f"{location}: {complaint} Save the table as a file of its own.")
            stream = stack.enter_context(archive.member(files[0]))
        yield stream


def is_packed(location: Location) -> bool:
    return location.name.lower().endswith(PACKED)


def content_of(location: Location) -> bytes:
    """Read a whole file. Its format may be a zip itself, so only its name says if it is packed."""
    if not is_packed(location):
        return location.read()
    with unpacked(location) as stream:
        return stream.read()


class Archive(zipfile.ZipFile):
    """A zip file that raises BadZipFile for whatever it cannot open."""

    def __init__(self, stream: IO[bytes]) -> None:
        try:
            super().__init__(stream)
        except (NotImplementedError, ValueError) as error:
            raise zipfile.BadZipFile(error) from None

    def member(self, name: str) -> IO[bytes]:
        try:
            return self.open(name)
        except (RuntimeError, ValueError) as error:  # encrypted, or in an unknown compression
            raise zipfile.BadZipFile(error) from None
