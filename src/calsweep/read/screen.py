"""Which rows count, and what becomes of the bad ones: an error, or under `drop` a tally."""

import contextlib
from collections.abc import Callable, Iterator

import numpy as np
import numpy.typing as npt

from calsweep.errors import MEND_OR_DROP, InputError, in_row
from calsweep.read.source import Source

Mask = npt.NDArray[np.bool_]


def bad_row(source: Source, column: str, row: int, complaint: str) -> InputError:
    file, number = source.locate(row)
    return in_row(file, column, number, complaint)


class RowFilter:
    """Rows that were set aside earlier are not checked again, so their faults do no harm."""

    def __init__(self, source: Source, drops: bool) -> None:
        self.source = source
        self.kept: Mask = np.ones(source.rows, np.bool_)
        self.rejected: Mask = np.zeros(source.rows, np.bool_)
        self.dropped = 0
        self._drops = drops

    def ignore(self, rows: Mask) -> None:
        self.kept &= ~rows

    @contextlib.contextmanager
    def sparing(self, rows: Mask) -> Iterator[None]:
        """Keep these rows out of some checks."""
        spared = rows & self.kept
        self.ignore(spared)
        yield
        self.kept |= spared

    def reject(self, rows: Mask, column: str, complaint: Callable[[int], str]) -> None:
        bad = rows & self.kept
        if not bad.any():
            return
        if not self._drops:
            first = int(bad.argmax())
            raise bad_row(self.source, column, first, f"{complaint(first)} {MEND_OR_DROP}")
        self.dropped += int(bad.sum())
        self.rejected |= bad
        self.ignore(bad)
