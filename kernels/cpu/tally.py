"""Sums of any columns: by slice, cell and bucket during a pass, or by given codes."""

import numpy as np
import torch
from torch import Tensor

from calsweep.kernels.cpu.keys import (
    BLOCK_ROWS,
    Block,
    KeyArrays,
    chosen_count,
    load_rows,
    next_block,
    optional,
)
from calsweep.kernels.cpu.launch import Array, as_array, in_parallel, kernel
from calsweep.kernels.cpu.tables import HostTables, open_table, with_room
from calsweep.kernels.interface import check_indices
from calsweep.kernels.rows import RowKeys
from calsweep.kernels.tables import ColumnTables, check_cells, check_terms


def add_columns(
    columns: Tensor,
    cells: Tensor | None,
    invalid: Tensor | None,
    keys: RowKeys,
    tables: ColumnTables,
) -> None:
    rows = len(keys.labels)
    check_terms(columns, (tables.columns, rows), invalid)
    check_cells(cells, rows)
    arrays = KeyArrays.of(keys, rows, tables.layout.slices[0], tables.layout)
    sums = with_room(tables.sums, chosen_count(arrays))
    given = as_array(columns), optional(cells, np.int32), optional(invalid, np.bool_)
    scratch = Block.of(arrays), np.empty((tables.columns, BLOCK_ROWS))
    _add_columns(*given, arrays, tables.cells, sums, *scratch)


@kernel
def _add_columns(
    columns: Array,
    cells: Array,
    invalid: Array,
    keys: KeyArrays,
    cell_count: int,
    sums: HostTables,
    block: Block,
    terms: Array,
) -> None:
    start, width = 0, sums.terms.shape[1]
    while start < len(keys.labels):
        count, start = next_block(keys, block, start, len(keys.labels), 0)
        load_rows(columns, invalid, block, count, terms)
        entry = 0
        for slicing in range(len(keys.sizes)):
            table, entry = open_table(sums, slicing), 0
            for at in range(count):
                cell = cells[block.rows[at]] if len(cells) else 0
                if block.invalid[at] or not 0 <= cell < cell_count:
                    continue
                slot = (cell * keys.sizes[slicing] + block.slices[slicing, at]) * keys.buckets
                slot += block.buckets[at]
                place = np.uint64(table.start + (entry if table.is_listed else slot))
                if table.is_listed:
                    sums.slots[place], sums.terms[place] = slot, 0
                sums.terms[place, 0] += block.weights[at]
                for column in range(len(terms)):
                    sums.terms[place, column + 1] += block.weights[at] * terms[column, at]
                if width > len(terms) + 1:
                    sums.terms[place, width - 1] += 1
                entry += 1
        sums.rows[0] += entry


def sum_rows(terms: Tensor, codes: Tensor, size: int) -> Tensor:
    if size == 1:
        return terms.sum(0, keepdim=True)
    return terms.new_zeros((size, terms.shape[1])).index_add_(0, codes, terms)


def sum_by_slot(columns: list[Array], weights: Array | None, slots: Array, size: int) -> Array:
    """Sums [1 + V, size] by int32 slots: of the weight, and of each column times it.

    Columns are summed one at a time and in their own type, so a column's table stays in cache.
    """
    check_indices(torch.from_numpy(slots), size, "slots")
    if any(column is not None and column.shape != slots.shape for column in (*columns, weights)):
        raise ValueError("columns and weights need one entry a row")
    sums = np.zeros((1 + len(columns), size))

    def work(start: int, stop: int) -> None:
        for table, column in zip(sums[start:stop], [None, *columns][start:stop], strict=True):
            if column is None and weights is None:
                _count(slots, table)
            elif column is None or weights is None:
                _add_column(slots, _as_summand(weights if column is None else column), table)  # type: ignore[arg-type]
            else:
                _add_column(slots, _as_summand(weights * column), table)

    in_parallel(work, len(sums), len(slots))
    return sums


def _as_summand(column: Array) -> Array:
    """In one of three types, so that few variants are compiled."""
    if column.dtype == np.bool_:
        return np.require(column, None, ["C", "W"]).view(np.uint8)
    return np.require(column, np.float32 if column.dtype == np.float32 else float, ["C", "W"])


@kernel
def _count(slots: Array, table: Array) -> None:
    for row in range(len(slots)):
        table[np.uint64(slots[row])] += 1


@kernel
def _add_column(slots: Array, terms: Array, table: Array) -> None:
    """The caller has checked the slots."""
    for row in range(len(slots)):
        table[np.uint64(slots[row])] += terms[row]


def count_at_least(values: Tensor, least: Tensor) -> Tensor:
    """For each row of values [n, K], how many are at least its own bound, as int32."""
    if least.shape != values.shape[:1]:
        raise ValueError("values need one bound a row")
    counts = np.empty(len(values), np.int32)
    _count_at_least(as_array(values), as_array(least, values.dtype), counts)
    return torch.from_numpy(counts)


@kernel
def _count_at_least(values: Array, least: Array, counts: Array) -> None:
    for row in range(len(values)):
        count = 0
        for index in range(values.shape[1]):
            count += values[row, index] >= least[row]
        counts[row] = count
