"""Formats that have types of their own: Arrow IPC, and NumPy's archive of arrays."""

import contextlib
import io
import math
import tokenize
import zipfile
from collections.abc import Iterator, Sequence
from typing import IO, Any, NamedTuple

import numpy as np
import pyarrow as pa

from calsweep.core.errors import InputError, listing
from calsweep.io.read.formats.arrays import as_column, require_column, require_one_length
from calsweep.io.read.formats.format import (
    BATCH_BYTES,
    Archive,
    Batches,
    Format,
    content_of,
    is_packed,
    unpacked,
)
from calsweep.io.read.uses import ColumnUses
from calsweep.io.storage.location import Location

_IPC_FILE_MARK = b"ARROW1"


class Ipc(Format):
    """Reads Arrow IPC, as a file (Feather) or as a stream."""

    title = "Arrow IPC"

    def __init__(self, location: Location, uses: ColumnUses) -> None:
        super().__init__(location, uses)
        with unpacked(location) as stream:
            self._is_file = stream.read(len(_IPC_FILE_MARK)) == _IPC_FILE_MARK
        with self._open([]) as reader:
            self.schema, self.names = reader.schema, reader.schema.names

    @contextlib.contextmanager
    def _open(self, fields: list[int]) -> Iterator[Any]:
        options = pa.ipc.IpcReadOptions(included_fields=fields, use_threads=False)
        with unpacked(self.location) as stream:
            if not self._is_file:
                yield pa.ipc.open_stream(stream, options=options)
            else:  # its index is at its end, so one inside a compressed file is held whole
                is_seekable = isinstance(stream, pa.NativeFile) and stream.seekable()
                yield pa.ipc.open_file(stream if is_seekable else stream.read(), options=options)

    def batches(self, columns: Sequence[str]) -> Batches:
        with self._open(sorted(map(self.names.index, columns))) as reader:
            stored = reader
            if self._is_file:
                stored = map(reader.get_batch, range(reader.num_record_batches))
            try:
                for batch in stored:
                    batch.validate(full=True)
                    # A batch's columns share one buffer. A copy lets go of the unused ones.
                    is_part = len(columns) < len(self.names)
                    yield pa.table(pa.concat_batches([batch]) if is_part else batch)
            except pa.ArrowMemoryError:  # a damaged size looks like this too
                raise OSError("a batch is larger than memory") from None


class _Stored(NamedTuple):
    shape: tuple[int, ...]
    is_by_column: bool
    dtype: np.dtype[Any]

    @property
    def row_bytes(self) -> int:
        return math.prod(self.shape[1:]) * self.dtype.itemsize


class Npz(Format):
    """Reads a NumPy archive, in which each array is a column. Nothing is unpickled."""

    title = "a NumPy archive"

    def __init__(self, location: Location, uses: ColumnUses) -> None:
        super().__init__(location, uses)
        with self._open() as archive:
            members = [name for name in archive.namelist() if name.endswith(".npy")]
            self.names = [name.removesuffix(".npy") for name in members]
            if uses.keeps_the_rest or "other" in uses.uses.values():
                self._keep_only_columns(archive)

    def _keep_only_columns(self, archive: Archive) -> None:
        """Drop arrays that lack a value for each row, such as the names of the classes."""
        rows = {}
        for name in self.names:
            with archive.member(f"{name}.npy") as stream, contextlib.suppress(InputError):
                rows[name] = self._header(name, stream).shape[0]
        named = [name for name in self.names if self.uses.use_of(name) != "other"]
        usual = max((rows.get(name) or 0 for name in named or rows), default=0)
        if others := [name for name in self.names if name not in named and rows.get(name) != usual]:
            self.warn(f"left out {listing(others)}, with no value for each row.")
            self.names = [name for name in self.names if name not in others]

    @contextlib.contextmanager
    def _open(self) -> Iterator[Archive]:
        location = self.location
        stream = io.BytesIO(content_of(location)) if is_packed(location) else location.open()
        with stream, Archive(stream) as archive:
            yield archive

    def batches(self, columns: Sequence[str]) -> Batches:
        with contextlib.ExitStack() as stack:
            archive = stack.enter_context(self._open())
            streams = {n: stack.enter_context(archive.member(f"{n}.npy")) for n in columns}
            arrays = {name: self._header(name, stream) for name, stream in streams.items()}
            require_one_length(self.location, {n: stored.shape[0] for n, stored in arrays.items()})
            step = max(1, BATCH_BYTES // sum(stored.row_bytes for stored in arrays.values()))
            parts = (_parts(streams[name], stored, step) for name, stored in arrays.items())
            have_members = list(map(self.uses.has_members_in, columns))
            for batch in zip(*parts, strict=True):
                yield pa.table(list(map(as_column, batch, have_members)), names=list(columns))

    def _header(self, name: str, stream: IO[bytes]) -> _Stored:
        npy = np.lib.format
        try:
            is_old = npy.read_magic(stream) == (1, 0)
            read_header = npy.read_array_header_1_0 if is_old else npy.read_array_header_2_0
            stored = _Stored(*read_header(stream))
        except (ValueError, SyntaxError, tokenize.TokenError) as error:
            raise zipfile.BadZipFile(error) from None
        where = f"{self.location}: the array {name!r}"
        require_column(where, stored.shape, stored.dtype, self.uses.has_members_in(name))
        return stored


def _parts(stream: IO[bytes], stored: _Stored, step: int) -> Iterator[np.ndarray]:
    def read(rows: int) -> np.ndarray:
        content = stream.read(rows * stored.row_bytes)
        if len(content) < rows * stored.row_bytes:
            raise EOFError("an array is shorter than its header says")
        order: Any = "F" if stored.is_by_column else "C"
        return np.frombuffer(content, stored.dtype).reshape((rows, *stored.shape[1:]), order=order)

    rows = stored.shape[0]
    whole = read(rows) if stored.is_by_column else None
    for start in range(0, rows, step):
        yield read(min(step, rows - start)) if whole is None else whole[start : start + step]
    if stream.read(1):  # reaching the end also makes zipfile compare its checksum
        raise EOFError("an array is longer than its header says")
