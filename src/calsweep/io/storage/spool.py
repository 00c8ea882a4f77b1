"""A local file with no name, which nobody meets in a folder, even after its process is killed."""

import contextlib
import io
import os
import tempfile
from typing import Any

from calsweep.io.storage.location import Location
from calsweep.io.storage.table_file import atomic_write

_BYTES_AT_ONCE = 16 << 20


class Spool(io.RawIOBase):
    """Takes bytes until they are saved. What the disk refuses stays in memory, and is not lost."""

    def __init__(self, folder: str) -> None:
        """Open it on the file system of this folder, which need not exist yet."""
        while not os.path.lexists(folder):
            folder = os.path.dirname(folder)
        self._backlog, self._stored, self._process = bytearray(), 0, os.getpid()
        try:
            self._file: Any = open(os.open(folder, os.O_TMPFILE | os.O_RDWR, 0o666), "r+b", 0)  # noqa: SIM115
            self._can_be_named = True
        except (AttributeError, OSError):  # as on NFS, or macOS
            self._file = tempfile.TemporaryFile(buffering=0, dir=folder)  # noqa: SIM115
            self._can_be_named = False

    @property
    def size(self) -> int:
        return self._stored + len(self._backlog)

    @property
    def is_of_this_process(self) -> bool:
        return self._process == os.getpid()

    def writable(self) -> bool:
        return True

    def write(self, content: Any) -> int:
        # A forked child shares the file, and would write a footer into it as it ends.
        if self.is_of_this_process and not self.closed:
            self._backlog += content
            with contextlib.suppress(OSError):
                self.require_on_disk()
        return len(content)

    def require_on_disk(self) -> None:
        """Write what is in memory, or raise what keeps it from the disk."""
        while self._backlog:
            count = os.pwrite(self._file.fileno(), self._backlog, self._stored)
            del self._backlog[:count]
            self._stored += count

    def save(self, target: Location) -> None:
        """Put all of it at the target, atomically. After a failure it can be saved elsewhere."""
        if target.is_remote:  # an upload appears only when it is complete
            self._copy_to(target)
            return
        with atomic_write(target) as aside:
            os.makedirs(os.path.dirname(aside.path))
            if self._can_be_named:
                with contextlib.suppress(OSError):
                    self.require_on_disk()
                    # Given a descriptor, Python calls linkat, which can follow the link.
                    descriptor = self._file.fileno()
                    os.link(f"/proc/self/fd/{descriptor}", aside.path, src_dir_fd=descriptor)
                    return
            self._copy_to(aside)

    def _copy_to(self, target: Location) -> None:
        with target.create() as stream:
            for start in range(0, self._stored, _BYTES_AT_ONCE):
                stream.write(os.pread(self._file.fileno(), _BYTES_AT_ONCE, start))
            stream.write(bytes(self._backlog))

    def close(self) -> None:
        if hasattr(self, "_file"):
            self._file.close()
        super().close()
