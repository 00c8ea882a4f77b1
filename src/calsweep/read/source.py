"""What a reader provides: small columns whole, and predictions in pieces that decode apart."""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple, Protocol

import numpy as np
import numpy.typing as npt
import pyarrow as pa
import torch
from torch import Tensor


class Block(NamedTuple):
    """Consecutive rows of the prediction column."""

    start: int
    values: Tensor  # [n, K], or [n] for a scalar column; null is NaN
    lengths: npt.NDArray[np.int32] | None  # where rows differ in length, and were padded with -inf


class Piece(NamedTuple):
    """Consecutive rows that one thread at a time can decode."""

    start: int
    stop: int
    size: int  # decoded bytes, roughly
    decode: Callable[[], Iterator[Block]]


class Source(Protocol):
    name: str
    rows: int
    size: int  # stored bytes, or 0 in memory
    names: list[str]  # of the columns
    fingerprint: str | None  # changes when the data does
    resident: torch.device | None  # where its tensors are, if it is made of tensors
    warnings: list[str]

    def type_of(self, column: str) -> pa.DataType:
        """The column's type as `types.plain` gives it."""

    def dtype_of(self, columns: Sequence[str]) -> torch.dtype:
        """The type of the blocks that these prediction columns give."""

    def read(self, columns: Sequence[str]) -> dict[str, pa.ChunkedArray]:
        """Whole columns, with text dictionary-coded."""

    def pieces(self, columns: Sequence[str], block_bytes: int) -> list[Piece]:
        """One vector or scalar column, or one column a class, in blocks of about that size."""

    def locate(self, row: int) -> tuple[str, int]:
        """The file that holds a row, and the row's number there."""
