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
        self._least = int(ids.min())
        span = int(ids.max()) - self._least + 1
        self._ids = None if span <= _SPARSEST * len(ids) else ids  # kept only to tell collisions
        if self._ids is None:
            self._table = np.full(span, -1, np.int32)
            self.distinct = _fill_directly(ids, self._least, self._table)
        else:
            self._table = np.full(1 << (2 * len(ids)).bit_length(), -1, np.int32)
            self.distinct = _fill_by_hash(ids, self._table, np.empty(_BLOCK, np.int64))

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


# An entry of a hash table has its row in the low bits, and a part of its id's hash in the rest but
# the sign. That rules out most other ids with no look at them.


@inlined
def _row_bits(table: Array) -> int:
    return len(table) // 2 - 1


@inlined
def _tag(key: int, table: Array) -> int:
    return np.int64(seeded_hash(key, 0) >> np.uint64(33)) & ~_row_bits(table)  # type: ignore[return-value]


@inlined
def _first_slot(key: int, table: Array) -> np.uint64:
    return seeded_hash(key, 0) & np.uint64(len(table) - 1)


@inlined
def _tagged_slot(slot: np.uint64, tag: int, table: Array) -> np.uint64:
    """Find the first slot from this one on that is empty, or has the tag."""
    while (table[slot] >= 0) & (table[slot] & ~_row_bits(table) != tag):
        slot = (slot + np.uint64(1)) & np.uint64(len(table) - 1)
    return slot


@inlined
def _slot_of(key: int, ids: Array, table: Array) -> np.uint64:
    """Find the slot that holds an id's row, or else the empty one that would."""
    slot, tag = _first_slot(key, table), _tag(key, table)
    while True:
        slot = _tagged_slot(slot, tag, table)
        if table[slot] < 0 or ids[np.uint64(table[slot] & _row_bits(table))] == key:
            return slot
        slot = (slot + np.uint64(1)) & np.uint64(len(table) - 1)


@inlined
def _row_in(slot: np.uint64, table: Array) -> int:
    return -1 if table[slot] < 0 else table[slot] & _row_bits(table)


@inlined
def _read_ahead(keys: Array, table: Array, ahead: Array) -> None:
    for at in range(len(keys)):
        ahead[at] = _first_slot(keys[at], table)
    for at in range(len(keys)):
        ahead[at] = table[np.uint64(ahead[at])]


@kernel
def _fill_by_hash(ids: Array, table: Array, ahead: Array) -> int:
    filled = 0
    for start in range(0, len(ids), _BLOCK):
        _read_ahead(ids[start : start + _BLOCK], table, ahead)
        for row in range(start, min(start + _BLOCK, len(ids))):
            slot = _slot_of(ids[row], ids, table)
            if table[slot] < 0:
                table[slot] = _tag(ids[row], table) | row
                filled += 1
    return filled


@kernel
def _find_by_hash(wanted: Array, ids: Array, table: Array, rows: Array, ahead: Array) -> None:
    for start in range(0, len(wanted), _BLOCK):
        keys, found = wanted[start : start + _BLOCK], rows[start : start + _BLOCK]
        _read_ahead(keys, table, ahead)
        for at, key in enumerate(keys):
            found[at] = _row_in(
                _tagged_slot(_first_slot(key, table), _tag(key, table), table), table
            )
        for at in range(len(keys)):
            ahead[at] = ids[np.uint64(max(found[at], 0))]
        for at, key in enumerate(keys):
            if found[at] >= 0 and ahead[at] != key:
                found[at] = _row_in(_slot_of(key, ids, table), table)
