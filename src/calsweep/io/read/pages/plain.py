"""Consecutive pages whose values lie in a local file as they will in memory.

They are proved in one compiled call, and read in one system call. Page by page, threads would
spend most of their time waiting for Python's lock.
"""

import os
from typing import Any

import numpy as np
import numpy.typing as npt

from calsweep.io.read.pages.extents import OnDisk

MOST_PAGES = 500  # each takes two buffers of a scattered read, of which systems allow 1,024


class PlainPages:
    """Values `start` to `stop` of a column. It stands in for that many of `Page`."""

    def __init__(
        self, descriptor: int, extents: npt.NDArray[np.int64], start: int, itemsize: int
    ) -> None:
        """`extents` [pages, 2] has the start and stop of each page's values in the file."""
        self._descriptor, self._extents = descriptor, extents.tolist()
        self.start, self.stop = start, start + sum(b - a for a, b in self._extents) // itemsize
        self.end: int = self._extents[-1][1]  # in the file

    def prove(self) -> None:
        """Do nothing, as the levels were checked when the pages were found."""

    def fill(self, values: npt.NDArray[Any], first: int) -> None:
        """Read these pages' part of `values`, which starts at the column's value `first`."""
        rest = values[max(0, self.start - first) : self.stop - first].view(np.uint8)
        skipped, parts = max(0, first - self.start) * values.itemsize, []
        for start, stop in self._extents:
            if size := min(len(rest), max(0, stop - start - skipped)):
                parts.append((start + skipped, rest[:size]))
            skipped, rest = max(0, skipped - (stop - start)), rest[size:]
        if not parts:
            return
        at = parts[0][0]
        buffers: list[bytearray | memoryview] = []
        for offset, target in parts:
            buffers += [bytearray(offset - at), target.data]  # a header and levels, then values
            at = offset + len(target)
        if os.preadv(self._descriptor, buffers, parts[0][0]) < at - parts[0][0]:
            for offset, target in parts:  # a read may end early, even before the file does
                OnDisk(self._descriptor, offset, len(target)).read_into(target)
