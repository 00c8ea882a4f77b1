"""Finding rows by their int64 ids."""

import numpy as np

from calsweep.kernels.cpu.hashing import seeded_hash
from calsweep.kernels.cpu.launch import Array, inlined, kernel

_SPARSEST = 4  # slots for each id, up to which a table has one for every number between the ids
# A block's slots are read once before they are needed. Those reads do not wait for each other, so
# their cache misses overlap.
_BLOCK = 512


class Index:
    """A table of the first row that has each id. There must be fewer than 2³¹ rows."""

    def __init__(self, ids: Array) -> None:
        self._least, self.rows = int(ids.min()), len(ids)
        span = int(ids.max()) - self._least + 1
        self._ids = None if span <= _SPARSEST * len(ids) else ids  # kept only to tell collisions
        if self._ids is None:
            self._table = np.full(span, -1, np.int32)
            self.distinct = _fill_directly(ids, self._least, self._table)
        else:
            self._table = np.full(1 << (2 * len(ids)).bit_length(), -1, np.int32)
            self.distinct = _fill_by_hash(ids, self._table, np.empty(_BLOCK, np.int32))

    def find(self, ids: Array) -> Array:
        """Give the first row [n] with each of these ids, or −1."""
        rows = np.empty(len(ids), np.int32)
        if self._ids is None:
            _find_directly(ids, self._least, self._table, rows)
        else:
            _find_by_hash(ids, self._ids, self._table, rows, np.empty(_BLOCK, np.int64))
        return rows


@kernel
def _fill_directly(ids: Array, least: int, table: Array) -> int:
    for row in range(len(ids) - 1, -1, -1):
        table[np.uint64(ids[row] - least)] = row
    filled = 0
    for row in table:
        filled += row >= 0
    return filled


@kernel
def _find_directly(ids: Array, least: int, table: Array, rows: Array) -> None:
    for at in range(len(ids)):
        slot = np.uint64(ids[at]) - np.uint64(least)
        rows[at] = table[slot] if slot < np.uint64(len(table)) else -1


@inlined
def _first_slot(key: int, table: Array) -> np.uint64:
    return seeded_hash(key, 0) & np.uint64(len(table) - 1)


@inlined
def _slot_of(key: int, ids: Array, table: Array) -> np.uint64:
    """Find the slot that holds an id's row, or else the empty one that would."""
    slot = _first_slot(key, table)
    while table[slot] >= 0 and ids[np.uint64(table[slot])] != key:
        slot = (slot + np.uint64(1)) & np.uint64(len(table) - 1)
    return slot


@kernel
def _fill_by_hash(ids: Array, table: Array, ahead: Array) -> int:
    filled = 0
    for start in range(0, len(ids), _BLOCK):
        stop = min(start + _BLOCK, len(ids))
        for row in range(start, stop):
            ahead[row - start] = table[_first_slot(ids[row], table)]
        for at in range(stop - start):
            ahead[at] = ids[np.uint64(max(ahead[at], 0))]
        for row in range(start, stop):
            slot = _slot_of(ids[row], ids, table)
            if table[slot] < 0:
                table[slot] = row
                filled += 1
    return filled


@kernel
def _find_by_hash(wanted: Array, ids: Array, table: Array, rows: Array, ahead: Array) -> None:
    for start in range(0, len(wanted), _BLOCK):
        stop = min(start + _BLOCK, len(wanted))
        for at in range(start, stop):
            rows[at] = table[_first_slot(wanted[at], table)]
        for at in range(start, stop):
            ahead[at - start] = ids[np.uint64(max(rows[at], 0))]
        for at in range(start, stop):
            if rows[at] >= 0 and ahead[at - start] != wanted[at]:
                rows[at] = table[_slot_of(wanted[at], ids, table)]
