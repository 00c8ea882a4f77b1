"""A file or a folder on a disk, in S3 or in Google Cloud Storage, through pyarrow.fs."""

import contextlib
import dataclasses
import functools
import hashlib
import os
import re
import stat
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple, Self
from urllib.parse import parse_qsl

import pyarrow as pa
from pyarrow import fs

from calsweep.core.errors import InputError

_DISK = fs.LocalFileSystem()
# As S3 refuses one CopyObject of over 5 GiB, and as its look-alikes do.
_TOO_LARGE = re.compile(r"maximum allowable size|too ?large", re.IGNORECASE)
_GCS_RETRY_LIMIT = "retry_limit_seconds=60"  # by itself it keeps trying for a quarter of an hour


class Info(NamedTuple):
    is_folder: bool
    size: int
    changed_ns: int


class Marks(NamedTuple):
    content: str  # the same for a copy: a hash of a small file or of a large one's ends, or an ETag
    stamp: object  # of any other than a small local file, as more of it may have changed


_HASHED_BYTES = 8 << 20  # at a time
_SMALL_BYTES, _END_BYTES = 4 << 20, 1 << 16
_BROKEN_LINK = Info(is_folder=False, size=0, changed_ns=0)  # listed, so that opening it fails


@dataclasses.dataclass(frozen=True)
class Location:
    """A file or a folder, which need not exist. Methods raise OSError when they fail.

    A disk is listed with `os`, as pyarrow leaves out broken links, which would lose shards in
    silence, and fails on a whole folder if one name in it is not UTF-8.
    """

    path: str  # in a store bucket/key, as typed, with no percent-decoding
    scheme: str = ""  # empty on a disk
    query: str = ""  # empty, or from the ? on
    login: str = dataclasses.field(default="", repr=False)  # empty, or up to and with the @

    def __str__(self) -> str:
        """Its name for messages and results, which holds no secret."""
        return (dataclasses.replace(self, login="") if self.has_secret else self).typed

    def __truediv__(self, relative: str) -> Self:
        return self.with_path(os.path.join(self.path, relative))

    def with_path(self, path: str) -> Self:
        """Another location on the same disk or in the same store."""
        path = path.rstrip("/") if self.is_remote else path
        return type(self)(path, self.scheme, self.query, self.login)

    @property
    def is_remote(self) -> bool:
        return bool(self.scheme)

    @property
    def has_secret(self) -> bool:
        return self.login not in ("", "anonymous@")

    @property
    def name(self) -> str:
        return self.path.rstrip("/").rpartition("/")[2]

    @property
    def typed(self) -> str:
        """What `locate` needs to find it again, credentials included."""
        uri = f"{self.scheme}://{self.login}{self.path}{self.query}"
        return uri if self.is_remote else self.path

    @property
    def absolute(self) -> str:
        """A name that does not depend on the working folder or on credentials."""
        if not self.is_remote:
            return os.path.abspath(self.path)
        endpoint = dict(parse_qsl(self.query[1:])).get("endpoint_override", "")
        return f"{'s3' if self.scheme == 's3' else 'gs'}:{endpoint}//{self.path}"

    @property
    def identity(self) -> str:
        """The name that job ids hash. A relative path stays relative, so a project can move."""
        return self.absolute if self.is_remote else os.path.normpath(self.path)

    @property
    def resolved(self) -> str:
        """A name that is the same for all links to one file."""
        return self.absolute if self.is_remote else os.path.realpath(self.path)

    def exists(self) -> bool:
        """Whether anything has this name, even a broken link."""
        return self.info() is not None if self.is_remote else os.path.lexists(self.path)

    def info(self) -> Info | None:
        """Its kind, size and time of change, or None if there is nothing here."""
        if self.is_remote:
            file = self._filesystem.get_file_info(self.path)
            return None if file.type == fs.FileType.NotFound else _as_info(file)
        try:
            status = os.stat(self.path)
        except (FileNotFoundError, NotADirectoryError):
            return None
        return Info(stat.S_ISDIR(status.st_mode), status.st_size, status.st_mtime_ns)

    def stamp(self) -> object:
        """A token that changes with a file's content, even if its size and mtime do not."""
        if not self.is_remote:
            status = os.stat(self.path)
            return status.st_size, status.st_mtime_ns, status.st_ctime_ns
        with self.open() as stream:
            marks = stream.metadata()
            return stream.size(), marks.get("ETag"), marks.get("generation")

    def content_marks(self, stamp: object) -> Marks:
        """What a fingerprint needs besides `info`, which stores round and copies keep."""
        if self.is_remote:
            assert isinstance(stamp, tuple)
            return Marks(ascii(stamp[:2]), stamp)
        size = os.path.getsize(self.path)
        if size <= _SMALL_BYTES:
            return Marks(hashlib.sha256(self.read()).hexdigest(), None)
        with self.open() as stream:
            ends = stream.read_at(_END_BYTES, 0) + stream.read_at(_END_BYTES, size - _END_BYTES)
        return Marks(hashlib.sha256(ends).hexdigest(), stamp)

    @contextlib.contextmanager
    def unchanged_since(self, stamp: object) -> Iterator[None]:
        """Raise if the file changes during the block, in place of any other error.

        Each pass opens a file again, and a store serves each range from its newest object.
        """
        try:
            yield
        except Exception as error:
            if not is_store_fault(error) and self.stamp() != stamp:
                raise self.changed() from None
            raise
        if self.stamp() != stamp:
            raise self.changed()

    def changed(self) -> InputError:
        return InputError(f"{self}: it changed while it was read. Run it again.")

    def entries(self) -> dict[str, Info]:
        """What a folder holds, by name. Nothing if it does not exist."""
        if self.is_remote:
            files = self._filesystem.get_file_info(fs.FileSelector(self.path, allow_not_found=True))
            return {file.base_name: _as_info(file) for file in files}
        return {name: (self / name).info() or _BROKEN_LINK for name in self.names()}

    def names(self) -> list[str]:
        """The names in a folder. On a disk this spares a `stat` for each."""
        try:
            return list(self.entries()) if self.is_remote else os.listdir(self.path)
        except (FileNotFoundError, NotADirectoryError):
            return []

    def children(self) -> dict[str, bool]:
        """Whether each entry is a folder, for globs. On a disk this spares a `stat` for each
        file, and a folder that cannot be read is empty, as it is to a shell."""
        if self.is_remote:
            return {name: info.is_folder for name, info in self.entries().items()}
        with contextlib.suppress(OSError), os.scandir(self.path or ".") as entries:
            return {
                entry.name: os.path.isdir(entry) if entry.is_symlink() else entry.is_dir()
                for entry in entries
            }
        return {}

    def open(self) -> pa.NativeFile:
        """Open it for reading at any offset."""
        return self._filesystem.open_input_file(self._arrow_path)

    def read(self) -> bytes:
        if not self.is_remote:
            with open(self.path, "rb", buffering=0) as file:
                return file.read()
        with self._filesystem.open_input_stream(self._arrow_path, compression=None) as stream:
            return bytes(stream.read())

    def digest(self, size: int | None = None) -> str:
        """The SHA-256 of the file, or of its first bytes."""
        hashed = hashlib.sha256()
        with self.open() as stream:
            size = stream.size() if size is None else min(size, stream.size())
            for start in range(0, size, _HASHED_BYTES):
                hashed.update(stream.read_buffer(min(_HASHED_BYTES, size - start)))
        return hashed.hexdigest()

    def create(self) -> pa.NativeFile:
        """Open it for writing from start to end, making any folders that it needs."""
        if not (self.is_remote or os.path.isdir(folder := os.path.dirname(self.path) or ".")):
            os.makedirs(folder, exist_ok=True)
        return self._filesystem.open_output_stream(self._arrow_path, compression=None)

    def write(self, content: bytes) -> None:
        """Store the content, durably after `sync`. After a failure, part of it may be there."""
        with self.create() as stream:
            stream.write(content)

    def sync(self) -> None:
        if not self.is_remote:
            with open(self.path, "ab", buffering=0) as file:  # pyarrow's stream has no descriptor
                os.fsync(file.fileno())

    def publish(self, target: Self) -> None:
        """Put this file at the target atomically. The original may be gone afterwards."""
        if self.is_remote:
            self._copy_in_store(target)
            return
        try:
            os.replace(self.path, target.path)
        except FileNotFoundError:
            # polars cannot open an empty folder, so a new one arrives with its first file in it.
            folder = Path(f"{self.path}.folder")
            folder.mkdir()
            file = Path(self.path).replace(folder / target.name)
            try:
                folder.rename(os.path.dirname(target.path))
            except OSError:  # another process has just made it
                file.replace(target.path)

    def _copy_in_store(self, target: Self) -> None:
        store = self._filesystem
        try:
            store.copy_file(self.path, target.path)
        except OSError as error:
            if not _TOO_LARGE.search(str(error)):
                raise
            # pyarrow uses a multipart upload only between two distinct file systems.
            bucket, _, key = self.path.partition("/")
            source = fs.SubTreeFileSystem(bucket, store)
            fs.copy_files(key, target.path, source, store, chunk_size=64 << 20)

    def remove(self) -> None:
        """Remove a file, if it is there."""
        with contextlib.suppress(FileNotFoundError):
            self._filesystem.delete_file(self._arrow_path)
            if not self.is_remote:
                with contextlib.suppress(OSError):  # as in a store, no folder stays empty
                    os.rmdir(os.path.dirname(self.path))

    def remove_tree(self) -> None:
        self._filesystem.delete_dir(self._arrow_path)

    @property
    def _arrow_path(self) -> bytes:
        """The path for pyarrow, which takes `a:b` for a URI, and text only if it is UTF-8."""
        return self.path.encode() if self.is_remote else os.fsencode(os.path.join(".", self.path))

    @property
    def _filesystem(self) -> fs.FileSystem:
        if not self.is_remote:
            return _DISK
        bucket, query = self.path.partition("/")[0], self.query
        if self.scheme != "s3" and "retry_limit_seconds" not in query:
            query += ("&" if query else "?") + _GCS_RETRY_LIMIT
        settings = (item for item in os.environ.items() if item[0].startswith(("AWS_", "GOOGLE_")))
        try:
            return _connect(f"{self.scheme}://{self.login}{bucket}{query}", frozenset(settings))
        except pa.ArrowException as error:
            raise InputError(f"{self}: {error}") from None


def is_store_fault(error: Exception) -> bool:
    """Whether a store failed to answer. pyarrow raises OSError for that and for a damaged file."""
    return bool(re.search(r"AWS Error|google::cloud", str(error)))


@functools.lru_cache(maxsize=16)
def _connect(uri: str, _environment: frozenset[tuple[str, str]]) -> fs.FileSystem:
    """Connect to a store. The connection is cached by URI and environment."""
    return fs.FileSystem.from_uri(uri)[0]


def _as_info(file: fs.FileInfo) -> Info:
    return Info(file.type == fs.FileType.Directory, file.size or 0, file.mtime_ns or 0)
