"""Adding a block of the NLL's derivatives to `DerivativeTables`."""

from typing import NamedTuple, Self

import numpy as np
from torch import Tensor

from calsweep.kernels.cpu.keys import (
    BLOCK_ROWS,
    FAR_LABEL,
    Block,
    KeyArrays,
    chosen_count,
    drop_columns,
    drop_rows,
    find_slots,
    load_rows,
    next_block,
    note_fault,
    note_invalid,
)
from calsweep.kernels.cpu.launch import Array, as_array, inlined, kernel, shared
from calsweep.kernels.cpu.tables import (
    NO_TABLES,
    HostTables,
    add_terms,
    open_table,
    raise_to,
    with_room,
)
from calsweep.kernels.rows import ORDERS, Derivatives, RowKeys
from calsweep.kernels.tables import FAR, DerivativeTables, check_terms


class DerivativeArrays(NamedTuple):
    """`DerivativeTables` as numba takes them."""

    groups: HostTables
    slopes: HostTables
    steepest: Array
    impossible: Array
    faults: Array
    far_slopes: Array  # by group. A far label's slope is β × its distance

    @classmethod
    def of(cls, tables: DerivativeTables, betas: Tensor, rows: int) -> Self:
        groups = with_room(tables.groups, rows)
        if (len(tables.impossible), len(groups.sizes)) != betas.shape:
            raise ValueError("the tables need a slot for each group and β")
        return cls(
            groups,
            with_room(tables.slopes, rows),
            as_array(tables.steepest),
            as_array(tables.impossible),
            as_array(tables.faults),
            FAR * as_array(betas)[:, 0].astype(float),
        )


_COUNTS = np.empty(0, np.int64)
NO_SUMS = DerivativeArrays(NO_TABLES, NO_TABLES, np.empty((0, 0)), _COUNTS, _COUNTS, np.empty(0))


def add_derivatives(
    derivatives: Derivatives, keys: RowKeys, betas: Tensor, tables: DerivativeTables
) -> None:
    count, rows = betas.shape[1], len(derivatives.invalid)
    check_terms(derivatives.terms, (count, ORDERS, rows), *derivatives[1:])
    arrays = KeyArrays.of(keys, rows, len(betas) // keys.fold_count, tables.layout)
    sums = DerivativeArrays.of(tables, betas, chosen_count(arrays))
    scratch = (
        Block.of(arrays),
        np.empty((count, ORDERS, BLOCK_ROWS)),
        np.empty(BLOCK_ROWS, np.bool_),
    )
    terms, used, invalid = map(as_array, derivatives)
    _add_derivatives(terms, used, invalid, arrays, sums, *scratch)


@kernel
def _add_derivatives(
    every: Array,
    every_used: Array,
    invalid: Array,
    keys: KeyArrays,
    sums: DerivativeArrays,
    block: Block,
    terms: Array,
    used: Array,
) -> None:
    start = 0
    while start < len(invalid):
        count, start = next_block(keys, block, start, len(invalid), 0)
        for which in range(len(every)):
            load_rows(every[which], invalid, block, count, terms[which])
        for at in range(count):
            used[at] = every_used[block.rows[at]]
        add_block(terms, used, keys, block, count, sums)


@shared
def add_block(
    terms: Array, used: Array, keys: KeyArrays, block: Block, count: int, sums: DerivativeArrays
) -> None:
    """Add terms [M, ORDERS, block]. It uses them, `used` and the block up."""
    note_invalid(sums.faults, keys, block, count)
    unused = 0
    for at in range(count):
        unused += not used[at]
    if unused:
        for at in range(count):
            sums.impossible[block.groups[at]] += not (used[at] or block.invalid[at])
            block.invalid[at] = not used[at]
        for which in range(len(terms)):
            drop_columns(terms[which], block.invalid, count)
        count = drop_rows(block, block.invalid, count)
    for which in range(len(terms)):
        _add_orders(terms[which], block, count, sums.groups, which)
    find_slots(keys, block, 0, count)
    _add_slopes(terms[0], block, count, sums.slopes)
    slopes = terms[0, 1, :count]
    raise_to(sums.steepest[0], block.slices[0], slopes, -1.0)
    raise_to(sums.steepest[1], block.slices[0], slopes, 1.0)
    for at in range(count):
        if slopes[at] > sums.far_slopes[np.uint64(block.groups[at])]:
            note_fault(sums.faults, FAR_LABEL, keys, block.rows[at])
    sums.groups.rows[0] += count
    sums.slopes.rows[0] += count


@inlined
def _add_orders(orders: Array, block: Block, count: int, groups: HostTables, which: int) -> None:
    table = open_table(groups, which)
    for at in range(count):
        w = block.weights[at]
        low = w * orders[0, at], w * orders[1, at], w * orders[2, at]
        high = w * orders[3, at], w * orders[4, at]
        add_terms(groups, table, at, block.groups[at], (w, *low, *high, w * w, 1.0))


@inlined
def _add_slopes(orders: Array, block: Block, count: int, slopes: HostTables) -> None:
    table = open_table(slopes, 0)
    if slopes.terms.shape[1] == 3:
        for at in range(count):
            add_terms(slopes, table, at, block.places[at], (1.0, orders[1, at], orders[2, at]))
        return
    for at in range(count):
        w = block.weights[at]
        add_terms(
            slopes, table, at, block.places[at], (w, w * orders[1, at], w * orders[2, at], 1.0)
        )
