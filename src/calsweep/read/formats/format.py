"""What the reader of a format provides, and the bytes that it starts from."""

import contextlib
import lzma
import zipfile
import zlib
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from typing import IO, ClassVar

import pyarrow as pa

from calsweep.errors import InputError
from calsweep.read.uses import ColumnUses
from calsweep.storage.location import Location, is_store_fault

_CODECS = {
    b"\x1f\x8b": "gzip",
    b"BZh": "bz2",
    b"\x28\xb5\x2f\xfd": "zstd",
    b"\x04\x22\x4d\x18": "lz4",
}
_XZ, _ZIP = b"\xfd7zXZ", b"PK\x03\x04"
_DAMAGE = (
    *(pa.ArrowException, OSError, EOFError, UnicodeError),
    *(lzma.LZMAError, zlib.error, zipfile.BadZipFile),
)


class Format(ABC):
    title: ClassVar[str]
    names: list[str]

    def __init__(self, place: Location, wanted: ColumnUses) -> None:
        self.place, self.wanted = place, wanted
        self.warnings: list[str] = []

    @abstractmethod
    def batches(self, columns: Sequence[str]) -> Iterator[pa.Table]:
        """Every row, a few megabytes at a time. It may be asked again."""

    def joined(self, column: str, chunks: list[pa.Array]) -> list[pa.Array]:
        """All the batches of a column other than a prediction, in one type."""
        return chunks

    def warn(self, message: str) -> None:
        if (named := f"{self.place}: {message}") not in self.warnings:
            self.warnings.append(named)


@contextlib.contextmanager
def reading(place: Location, title: str) -> Iterator[None]:
    try:
        yield
    except MemoryError:
        raise
    except _DAMAGE as error:
        reason = " ".join(str(error).split()).rstrip(".")[:300]
        if is_store_fault(error):
            raise OSError(f"{place}: {reason}.") from None
        raise InputError(
            f"{place}: cannot be read as {title} ({reason}). If it is cut off or damaged, write it "
            "again; if it is in another format, name it so or convert it."
        ) from None


@contextlib.contextmanager
def unpacked(place: Location) -> Iterator[IO[bytes]]:
    """A file's content, out of whatever compression its first bytes show."""
    with contextlib.ExitStack() as stack:
        stream = stack.enter_context(place.open())
        start = stream.read_at(min(8, stream.size()), 0)
        stream.seek(0)
        if codec := next((name for mark, name in _CODECS.items() if start.startswith(mark)), None):
            stream = pa.CompressedInputStream(stream, codec)
        elif start.startswith(_XZ):
            stream = stack.enter_context(lzma.open(stream))
        elif start.startswith(_ZIP):
            archive = stack.enter_context(open_zip(stream))
            files = [name for name in archive.namelist() if not _is_litter(name)]
            if len(files) != 1:
                raise InputError(
                    f"{place}: this is a zip of {len(files)} files, such as a workbook. Save the "
                    "table as a file of its own."
                )
            stream = stack.enter_context(open_member(archive, files[0]))
        yield stream


def open_zip(stream: IO[bytes]) -> zipfile.ZipFile:
    try:
        return zipfile.ZipFile(stream)
    except (NotImplementedError, ValueError) as error:
        raise zipfile.BadZipFile(error) from None


def open_member(archive: zipfile.ZipFile, name: str) -> IO[bytes]:
    try:
        return archive.open(name)
    except (RuntimeError, ValueError) as error:  # encrypted, or in an unknown compression
        raise zipfile.BadZipFile(error) from None


def _is_litter(member: str) -> bool:
    return member.endswith("/") or member.startswith("__MACOSX/")
