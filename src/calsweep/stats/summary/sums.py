"""Sums by cell, group and bucket: a list of entries while they are few, and then a table.

A group is a slice, a cell a part of it such as a bin, and a bucket a hashed set of units.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Self

import numpy as np
import numpy.typing as npt

from calsweep.core.arrays import Floats, Indices
from calsweep.core.lazy import Tensor, cpu, torch
from calsweep.data.keys import BatchKeys, Keys
from calsweep.io.read.columns import order_by_code
from calsweep.kernels.tables import Layout, Table

Slots = npt.NDArray[np.int64]
Column = Tensor | npt.NDArray[Any]

_FEWEST_PENDING = 1 << 20  # entries, below which merging them would cost more than it frees
_SLOTS_AN_ENTRY = 2  # a table with no more than this takes about as much as the list


class Cells(NamedTuple):
    """How a slice's rows are parted: by `cuts` on their first column, by `codes`, or not at all."""

    cuts: Floats | None = None
    codes: Callable[[Keys | BatchKeys], Any] | None = None
    code_count: int | None = None  # that they are below, where that is known beforehand

    def of(self, keys: Keys, columns: Sequence[Column]) -> npt.NDArray[np.integer] | None:
        """Number each row's cell [n], unless there is only one."""
        if self.codes:
            return np.asarray(self.codes(keys))
        return None if self.cuts is None else cpu.find_cells(on_host(columns[0]), self.cuts)


class Entries(NamedTuple):
    group: Slots
    cell: Slots
    bucket: Slots
    terms: Floats  # [V, entries]


class Sums:
    """Sums that merge: V terms in each slot, numbered (cell·groups + group)·buckets + bucket."""

    def __init__(self, groups: int, buckets: int, slots: Slots | None, terms: Floats) -> None:
        """Take terms [V, n] and their slots, or with no slots a whole table [slots, V]."""
        self.groups, self.buckets = groups, buckets
        self._table = terms if slots is None else None
        self._lists = [] if slots is None else [(slots, terms)]
        self._merged, self._pending = 0, 0 if slots is None else len(slots)
        cell = groups * buckets  # the slots of one, as the size is always of whole cells
        self._size = len(terms) if slots is None else (int(slots.max(initial=0)) // cell + 1) * cell

    @classmethod
    def of(cls, table: Table, groups: int, layout: Layout) -> Self:
        terms = table.terms if table.slots is None else table.terms.T
        return cls(groups, layout.buckets, table.slots, terms)

    @classmethod
    def of_entries(cls, entries: Entries, groups: int, buckets: int) -> Self:
        group, cell, bucket, terms = entries
        return cls(groups, buckets, (cell * groups + group) * buckets + bucket, terms)

    @property
    def cells(self) -> int:
        """The number of cells, up to the last one seen."""
        return self._size // (self.groups * self.buckets)

    @property
    def nbytes(self) -> int:
        listed = sum(slots.nbytes + terms.nbytes for slots, terms in self._lists)
        return listed + (0 if self._table is None else self._table.nbytes)

    def __iadd__(self, other: Self) -> Self:
        self._size = max(self._size, other._size)
        self._lists += other._lists
        self._pending += other._merged + other._pending
        tables = [table for table in (self._table, other._table) if table is not None]
        filled = self._merged + self._pending + sum(map(len, tables))
        if self._size <= _SLOTS_AN_ENTRY * filled:
            self._tabulate(tables)
        else:  # a stray large cell must not make a table huge
            self._table = None
            self._lists += map(_filled, tables)
            if self._pending > max(self._merged, _FEWEST_PENDING):
                self._merge()
        return self

    def __getstate__(self) -> dict[str, Any]:
        if self._pending:  # so that less is sent
            self._merge()
        return vars(self)

    def _tabulate(self, tables: list[Floats]) -> None:
        width = tables[0].shape[1] if tables else len(self._lists[0][1])
        has_room = tables and len(tables[0]) == self._size
        self._table = tables.pop(0) if has_room else np.zeros((self._size, width))
        for table in tables:
            self._table[: len(table)] += table
        for slots, terms in self._lists:
            cpu.add_at(self._table, slots, terms)
        self._lists, self._merged, self._pending = [], 0, 0

    def _joined(self) -> tuple[Slots, Floats]:
        slots, terms = (np.concatenate(part, axis=-1) for part in zip(*self._lists, strict=True))
        self._lists = [(slots, np.ascontiguousarray(terms))]
        return self._lists[0]

    def _merge(self) -> None:
        slots, terms = self._joined()
        distinct, places = np.unique(slots, return_inverse=True)
        table = np.zeros((len(distinct), len(terms)))
        cpu.add_at(table, places, terms)
        self._lists, self._merged, self._pending = [(distinct, table.T)], len(distinct), 0

    @functools.cached_property
    def _by_group(self) -> tuple[Slots, Floats, Indices, Indices]:
        """The entries, with their order by group. Nothing can be added once this is asked for."""
        slots, terms = self._joined()
        return slots, terms, *order_by_code(slots // self.buckets % self.groups, self.groups)

    def table(self, groups: range) -> Floats | None:
        """Return some groups' table [V, groups, cells, buckets], or None if the sums are a list."""
        if self._table is None:
            return None
        whole = self._table.T.reshape(self._table.shape[1], -1, self.groups, self.buckets)
        return whole[:, :, groups.start : groups.stop].swapaxes(1, 2)

    def entries(self, groups: range) -> Entries:
        """List some groups' entries, with groups counted from the first. Slots may occur twice."""
        if (table := self.table(groups)) is not None:
            group, cell, bucket = np.nonzero(table.any(axis=0))
            return Entries(group, cell, bucket, table[:, group, cell, bucket])
        slots, terms, order, bounds = self._by_group
        chosen = order[bounds[groups.start] : bounds[groups.stop]]
        entries = self._entries(slots[chosen], terms.take(chosen, axis=1))
        return entries._replace(group=entries.group - groups.start)

    def all_entries(self) -> Entries:
        """List the entries, with each slot once. More can still be added."""
        if self._table is not None:
            return self.entries(range(self.groups))
        if self._pending:
            self._merge()
        return self._entries(*self._joined())

    def regrouped(self, codes: Indices, groups: int) -> "Sums":
        """Add group i to group codes[i] of `groups`."""
        if self._table is None:
            entries = self._entries(*self._joined())
            return Sums.of_entries(
                entries._replace(group=codes[entries.group]), groups, self.buckets
            )
        width = self._table.shape[1]
        ours = self._table.reshape(self.cells, self.groups, -1)
        table = np.zeros((self.cells, groups, ours.shape[-1]))
        for group, code in enumerate(codes.tolist()):
            table[:, code] += ours[:, group]
        return Sums(groups, self.buckets, None, table.reshape(-1, width))

    def by_cell(self) -> Entries:
        """List the entries with all buckets added up, as bucket 0."""
        if self._table is not None:
            table = self._table.reshape(-1, self.buckets, self._table.shape[1]).sum(axis=1)
        else:
            slots, terms = self._joined()
            table = np.zeros((self.cells * self.groups, len(terms)))
            cpu.add_at(table, slots // self.buckets, terms)
        slots, terms = _filled(table)
        return self._entries(slots * self.buckets, terms)

    def _entries(self, slots: Slots, terms: Floats) -> Entries:
        rest, bucket = np.divmod(slots, self.buckets)
        cell, group = np.divmod(rest, self.groups)
        return Entries(group, cell, bucket, terms)

    def totals(self) -> Floats:
        """Sum over all cells and buckets: [groups, V]."""
        group, _, _, terms = self.entries(range(self.groups))
        totals = np.zeros((self.groups, len(terms)))
        cpu.add_at(totals, group, terms)
        return totals


def _filled(table: Floats) -> tuple[Slots, Floats]:
    slots = np.flatnonzero(table.any(axis=1))
    return slots, table[slots].T


def on_host(column: Column) -> npt.NDArray[Any]:
    return column.cpu().numpy() if isinstance(column, torch.Tensor) else column
