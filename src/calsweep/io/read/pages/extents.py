"""Ranges of a file's bytes. Nothing is mapped, as a mapped file that shrinks kills the process."""

import contextlib
import functools
import os
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
import numpy.typing as npt
import pyarrow as pa

from calsweep.io.storage.location import Location

Bytes = npt.NDArray[np.uint8]

_REQUEST_BYTES = 16 << 20
_CUT_SHORT = "it ends in the middle of a page"


class OnDisk(NamedTuple):
    """A byte range that any thread can read on demand, directly into a buffer."""

    descriptor: int
    offset: int
    size: int

    def part(self, start: int, size: int) -> "OnDisk":
        return OnDisk(self.descriptor, self.offset + start, size)

    def read(self) -> Bytes:
        content = np.empty(self.size, np.uint8)
        self.read_into(content)
        return content

    def read_into(self, target: Bytes) -> None:
        done = 0
        while done < len(target):
            count = os.preadv(self.descriptor, [target[done:].data], self.offset + done)
            if not count:
                raise OSError(_CUT_SHORT)
            done += count


class InMemory(NamedTuple):
    content: Bytes

    @property
    def size(self) -> int:
        return len(self.content)

    def part(self, start: int, size: int) -> "InMemory":
        return InMemory(self.content[start : start + size])

    def read(self) -> Bytes:
        return self.content

    def read_into(self, target: Bytes) -> None:
        target[:] = self.content


class InStore:
    """A column chunk in an object store, read in order with many pages in each request."""

    def __init__(self, stream: pa.NativeFile, offset: int, size: int) -> None:
        self._stream, self._offset, self.size = stream, offset, size
        self._start, self._held = 0, np.empty(0, np.uint8)

    def part(self, start: int, size: int) -> InMemory:
        if start + size > self._start + len(self._held):
            kept = self._held[start - self._start :]
            wanted = min(max(size, len(kept) + _REQUEST_BYTES), self.size - start)
            self._start, self._held = start, np.empty(wanted, np.uint8)
            self._held[: len(kept)] = kept
            self._stream.seek(self._offset + start + len(kept))
            if self._stream.readinto(self._held[len(kept) :]) < wanted - len(kept):
                raise OSError(_CUT_SHORT)
        return InMemory(self._held).part(start - self._start, size)


Extent = OnDisk | InMemory
ChunkBytes = Extent | InStore
FileBytes = Callable[[int, int], ChunkBytes]  # by offset and size


@contextlib.contextmanager
def open_file(path: Location) -> Iterator[FileBytes]:
    """Yield a function that maps an offset and a size to those bytes."""
    if path.is_remote:
        with path.open() as stream:
            yield functools.partial(InStore, stream)
    else:
        with open(path.path, "rb", buffering=0) as file:
            yield functools.partial(OnDisk, file.fileno())
