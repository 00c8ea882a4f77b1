"""Write a command's output atomically, with a seal by which it knows what it may replace."""

import contextlib
import hashlib
import io
import os
import re
import uuid
from collections.abc import Callable, Collection, Iterable, Iterator
from typing import Any, NamedTuple

import pyarrow as pa
import pyarrow.parquet as pq

from calsweep.core.errors import InputError
from calsweep.io import storage
from calsweep.io.storage.location import Location

SEAL_KEY = "calsweep.seal"
_SEAL = re.compile(rb"calsweep (\w+) wrote (\d{1,18}) bytes, sha256 ([0-9a-f]{64})")
_TAIL_BYTES = 16 << 20
_TEXT_ENDINGS = b" -->\n", b'"\n}\n'
GROUP_BYTES = 32 << 20
TEMPORARY_PREFIX = ".writing-"
# A Parquet file under one of these names could not be read back.
OTHER_FORMATS = (
    *(".csv", ".tsv", ".tab", ".txt", ".jsonl", ".ndjson", ".json", ".arrow", ".arrows"),
    *(".feather", ".ipc", ".xlsx", ".xlsm", ".xls", ".xlsb", ".ods", ".npz", ".npy", ".pt", ".pth"),
    *(".safetensors", ".pkl", ".pickle", ".joblib", ".rda", ".rdata", ".rds", ".eval"),
    *(".gz", ".bz2", ".xz", ".zst", ".lz4", ".zip"),
)


class SealingStream(io.RawIOBase):
    """Passes bytes on to a stream, and hashes them."""

    def __init__(self, stream: pa.NativeFile, command: str) -> None:
        self._stream, self._command, self._hash, self._size = stream, command, hashlib.sha256(), 0

    def writable(self) -> bool:
        return True

    def write(self, content: Any) -> int:
        self._hash.update(content)
        self._size += len(content)
        return int(self._stream.write(content))

    def seal(self) -> str:
        """Make the seal of what has been written so far."""
        return _seal(self._command, self._size, self._hash.hexdigest())


def sealed_text(text: str, command: str, is_json: bool) -> bytes:
    """Encode a JSON object, or HTML, XML or Markdown, and append its seal."""
    content = (text.removesuffix("\n}\n") if is_json else text).encode()
    seal = _seal(command, len(content), hashlib.sha256(content).hexdigest())
    return content + (f',\n "seal": "{seal}"\n}}\n' if is_json else f"<!-- {seal} -->\n").encode()


def is_sealed_by(file: Location, command: str) -> bool:
    """Whether this command wrote the file, and nothing has changed it since."""
    with file.open() as stream:
        size = min(stream.size(), _TAIL_BYTES)
        tail = stream.read_at(size, stream.size() - size)
    seals = list(_SEAL.finditer(tail))
    if not seals or seals[-1][1].decode() != command:
        return False
    seal = seals[-1]
    is_at_end = tail.endswith(b"PAR1") or tail[seal.end() :] in _TEXT_ENDINGS
    return is_at_end and file.digest(int(seal[2])) == seal[3].decode()


def _seal(command: str, size: int, digest: str) -> str:
    return f"calsweep {command} wrote {size} bytes, sha256 {digest}"


class Output(NamedTuple):
    """The file that a command is told to write with -o."""

    typed: str
    command: str
    force: bool = False

    def file(self, inputs: Collection[str] = ()) -> Location:
        """Locate the file. Without --force, only the command's unchanged output may be there."""
        target = storage.locate(self.typed)
        info = target.info()
        if info is None:
            return target
        if info.is_folder or (target.resolved in inputs and not self.force):
            raise InputError(f"{target} is an input, or a folder. Name a new file with -o.")
        if info.size and not (self.force or is_sealed_by(target, self.command)):
            complaint = f"{target} exists, and is not as `calsweep {self.command}` wrote it."
            raise InputError(f"{complaint} Name a new file with -o, or replace it with --force.")
        return target

    def parquet_file(self, inputs: Collection[str]) -> Location:
        """Locate the file as `file` does, and refuse a name that promises another format."""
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


def file_behind(target: Location) -> Location:
    """Follow a link to the file that would be replaced, and refuse what is no ordinary file."""
    if target.is_remote:
        return target
    if os.path.exists(target.path) and not os.path.isfile(target.path):
        raise InputError(f"{target} is no ordinary file, and would be replaced. Name a file.")
    return target.with_path(target.resolved) if os.path.islink(target.path) else target


@contextlib.contextmanager
def atomic_write(target: Location) -> Iterator[Location]:
    """Yield a temporary file to write, which then replaces the target, or what that links to."""
    target = file_behind(target)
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
            if writer is None:
                writer = pq.ParquetWriter(stream, table.schema, write_page_checksum=True, **options)
                stack.enter_context(writer)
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
