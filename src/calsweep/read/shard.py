"""One file of a source."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence

import pyarrow as pa

from calsweep.read import types
from calsweep.read.source import Piece
from calsweep.storage.location import Info, Location


class Shard(ABC):
    names: list[str]
    rows = 0
    held = 0  # bytes of predictions that it keeps in memory
    marks: tuple[object, ...]  # change with its content
    is_result = False  # of calsweep's own

    def __init__(self, path: Location, relative: str, info: Info) -> None:
        self.path, self.relative, self.info = path, relative, info
        self.partitions: dict[str, pa.Scalar] = {}
        self.warnings: list[str] = []

    def type_of(self, column: str) -> pa.DataType | None:
        if column in self.names:
            return types.plain(self.stored_type(column))
        return self.partitions[column].type if column in self.partitions else None

    @abstractmethod
    def stored_type(self, column: str) -> pa.DataType: ...

    @abstractmethod
    def read(self, columns: Sequence[str]) -> dict[str, list[pa.Array]]:
        """Whole columns, of those that it stores."""

    @abstractmethod
    def pieces(self, start: int, columns: Sequence[str], block_bytes: int) -> Iterator[Piece]:
        """As `Source.pieces`, with its rows numbered from `start`."""

    @abstractmethod
    def batches(self, size: int) -> Iterator[pa.Table]:
        """Whole rows, about that many bytes at a time."""
