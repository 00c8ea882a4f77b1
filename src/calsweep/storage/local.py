"""Files on a disk or a shared file system."""

import contextlib
import os
import shutil
import stat
from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar, Self

import pyarrow as pa

from calsweep.storage.location import Info, Location

_BROKEN_LINK = Info(is_folder=False, size=0, changed_ns=0)  # listed, so that opening it fails


@dataclass(frozen=True)
class LocalLocation(Location):
    is_remote: ClassVar[bool] = False
    path: str

    def __str__(self) -> str:
        return self.path

    def __truediv__(self, relative: str) -> Self:
        return type(self)(os.path.join(self.path, relative))

    def beside(self, name: str) -> Self:
        return type(self)(os.path.join(os.path.dirname(self.path), name))

    @property
    def absolute(self) -> str:
        return os.path.abspath(self.path)

    @property
    def identity(self) -> str:
        return os.path.normpath(self.path)

    @property
    def resolved(self) -> str:
        return os.path.realpath(self.path)

    def info(self) -> Info | None:
        try:
            found = os.stat(self.path)
        except (FileNotFoundError, NotADirectoryError):
            return None
        return Info(stat.S_ISDIR(found.st_mode), found.st_size, found.st_mtime_ns)

    def entries(self) -> dict[str, Info]:
        try:
            names = os.listdir(self.path)
        except (FileNotFoundError, NotADirectoryError):
            return {}
        return {name: (self / name).info() or _BROKEN_LINK for name in names}

    def open(self) -> pa.NativeFile:
        return pa.OSFile(self.absolute)

    def read(self) -> bytes:
        return Path(self.path).read_bytes()

    def create(self) -> pa.NativeFile:
        os.makedirs(os.path.dirname(self.absolute), exist_ok=True)
        return pa.OSFile(self.absolute, "wb")

    def write(self, content: bytes) -> None:
        os.makedirs(os.path.dirname(self.absolute), exist_ok=True)
        with open(self.path, "wb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())

    def publish(self, target: Self) -> None:
        try:
            os.replace(self.path, target.path)
        except FileNotFoundError:
            # polars cannot open an empty folder, so a new one arrives with its first file in it.
            nest = Path(f"{self.path}.folder")
            nest.mkdir()
            nested = Path(self.path).replace(nest / target.name)
            try:
                nest.rename(os.path.dirname(target.path))
            except OSError:  # another process has just made it
                nested.replace(target.path)

    def remove(self) -> None:
        with contextlib.suppress(FileNotFoundError):
            os.unlink(self.path)
            with contextlib.suppress(OSError):  # as in an object store, no folder stays empty
                os.rmdir(os.path.dirname(self.path))

    def remove_tree(self) -> None:
        shutil.rmtree(self.path)
