"""What calsweep needs of a file system. Every method raises OSError when it fails."""

from abc import ABC, abstractmethod
from typing import ClassVar, NamedTuple, Self

import pyarrow as pa


class Info(NamedTuple):
    is_folder: bool
    size: int
    changed_ns: int


class Location(ABC):
    """A file or a folder, which need not exist."""

    is_remote: ClassVar[bool]
    path: str

    @abstractmethod
    def __str__(self) -> str:
        """Its name for messages and results, which holds no secret."""

    @abstractmethod
    def __truediv__(self, relative: str) -> Self: ...

    @abstractmethod
    def beside(self, name: str) -> Self:
        """Another entry of the same folder."""

    @property
    def name(self) -> str:
        return self.path.rstrip("/").rpartition("/")[2]

    @property
    def typed(self) -> str:
        """What `locate` needs to find it again, credentials and all."""
        return str(self)

    @property
    @abstractmethod
    def absolute(self) -> str:
        """A name that does not depend on the working folder or on credentials."""

    @property
    def identity(self) -> str:
        """The path as it was typed, tidied."""
        return self.absolute

    @property
    def resolved(self) -> str:
        """The same for all links to one file."""
        return self.absolute

    @abstractmethod
    def info(self) -> Info | None:
        """None if there is nothing here."""

    @abstractmethod
    def entries(self) -> dict[str, Info]:
        """What a folder holds, by name. Nothing if it does not exist."""

    @abstractmethod
    def open(self) -> pa.NativeFile:
        """For reading at any offset."""

    @abstractmethod
    def read(self) -> bytes: ...

    @abstractmethod
    def create(self) -> pa.NativeFile:
        """For writing from start to end."""

    @abstractmethod
    def write(self, content: bytes) -> None:
        """Store it durably. After a failure, part of it may be there."""

    @abstractmethod
    def publish(self, target: Self) -> None:
        """Make this file appear whole at the target, in one step. It may be used up."""

    @abstractmethod
    def remove(self) -> None:
        """Remove a file, if it is there."""

    @abstractmethod
    def remove_tree(self) -> None: ...
