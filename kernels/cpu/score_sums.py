"""Adding a block of scores to `ScoreTables`: one vector addition for each row and table."""

import functools
from typing import NamedTuple, Self

import numpy as np
from torch import Tensor

from calsweep.kernels.cpu.cells import fill_cells, grid_of
from calsweep.kernels.cpu.errors import keep_errors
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
    fetch_ahead,
    open_table,
    raise_to,
    with_room,
)
from calsweep.kernels.rows import SCORES, RowKeys
from calsweep.kernels.tables import FAR, ScoreTables, check_terms

_NLL = SCORES.index("nll")


class ScoreArrays(NamedTuple):
    """`ScoreTables` as numba takes them."""

    cuts: Array
    grids: Array  # [M], see cells.py
    most_nll: float
    means: HostTables
    bins: HostTables
    worst_nll: Array
    infinite_nll: Array
    faults: Array
    errors: Array
    is_of_class_1: bool

    @classmethod
    def of(cls, tables: ScoreTables, betas: int, rows: int) -> Self:
        if len(cuts := as_array(tables.cuts)) != betas:
            raise ValueError("the tables need cuts for each β")
        return cls(
            cuts,
            _grids(cuts.tobytes(), betas),
            tables.most_nll,
            with_room(tables.means, rows),
            with_room(tables.bins, rows),
            as_array(tables.worst_nll),
            as_array(tables.infinite_nll),
            as_array(tables.faults),
            as_array(tables.errors),
            tables.is_of_class_1,
        )


@functools.lru_cache(4)
def _grids(cuts: bytes, betas: int) -> Array:
    return np.array([grid_of(edges) for edges in np.frombuffer(cuts).reshape(betas, -1)])


_FLOATS, _COUNTS = np.empty((0, 0)), np.empty(0, np.int64)
NO_SUMS = ScoreArrays(
    _FLOATS,
    np.empty((0, 0), np.uint32),
    0.0,
    NO_TABLES,
    NO_TABLES,
    _FLOATS,
    _COUNTS,
    _COUNTS,
    np.empty((0, 0), np.int64),
    False,
)


def add_scores(scores: Tensor, invalid: Tensor, keys: RowKeys, tables: ScoreTables) -> None:
    count, rows = len(tables.cuts), len(invalid)
    check_terms(scores, (count, len(SCORES), rows), invalid)
    arrays = KeyArrays.of(keys, rows, tables.layout.slices[0], tables.layout)
    sums, room = (
        ScoreArrays.of(tables, count, chosen_count(arrays)),
        (count, len(SCORES), BLOCK_ROWS),
    )
    _add_scores(as_array(scores), as_array(invalid), arrays, sums, Block.of(arrays), np.empty(room))


@kernel
def _add_scores(
    every: Array, invalid: Array, keys: KeyArrays, sums: ScoreArrays, block: Block, scores: Array
) -> None:
    start = 0
    while start < len(invalid):
        count, start = next_block(keys, block, start, len(invalid), 0)
        for which in range(len(every)):
            load_rows(every[which], invalid, block, count, scores[which])
        add_block(scores, keys, block, count, sums)


@shared
def add_block(scores: Array, keys: KeyArrays, block: Block, count: int, sums: ScoreArrays) -> None:
    """Add scores [M, SCORES, block]. It uses them and the block up.

    Slots are found in loops of their own. Where loads may not overtake stores, as in many virtual
    machines, each row would otherwise wait for the slot of the one before.
    """
    if note_invalid(sums.faults, keys, block, count):
        for which in range(len(scores)):
            drop_columns(scores[which], block.invalid, count)
        count = drop_rows(block, block.invalid, count)
    if sums.errors.shape[1]:
        keep_errors(sums.errors, sums.is_of_class_1, scores[0], keys, block, count)
    for which in range(len(scores)):
        _check_nll(scores[which, _NLL], which, keys, block, count, sums)
        fill_cells(scores[which, 0, :count], sums.cuts[which], sums.grids[which], block.cells)
        for slicing in range(len(keys.sizes)):
            number = which * len(keys.sizes) + slicing
            find_slots(keys, block, slicing, count)
            _add_means(scores[which], block, count, sums.means, number)
            _add_bins(scores[which], block, count, sums.bins, number)
            worst = sums.worst_nll[which, keys.sizes[:slicing].sum() :][: keys.sizes[slicing]]
            raise_to(worst, block.slices[slicing], scores[which, _NLL, :count], 1.0)
    sums.means.rows[0] += count
    sums.bins.rows[0] += count


@inlined
def _check_nll(
    nll: Array, which: int, keys: KeyArrays, block: Block, count: int, sums: ScoreArrays
) -> None:
    """Cap the NLLs, and count the far and the infinite ones, which few blocks have."""
    for at in range(count if sums.most_nll < np.inf else 0):
        nll[at] = sums.most_nll if nll[at] > sums.most_nll else nll[at]
    far = 0
    for at in range(count):
        far += nll[at] > FAR
    for at in range(count if far else 0):
        if nll[at] == np.inf:
            sums.infinite_nll[which] += 1
        elif nll[at] > FAR and which == 0:
            note_fault(sums.faults, FAR_LABEL, keys, block.rows[at])


@inlined
def _add_means(scores: Array, block: Block, count: int, means: HostTables, number: int) -> None:
    table = open_table(means, number)
    for at in range(count):
        w, c, y, right = block.weights[at], scores[0, at], scores[1, at], scores[2, at]
        fetch_ahead(means, table, block.places, at)
        terms = w, w * c, w * y, w * right, w * scores[3, at], w * scores[4, at], w * (c * y), 1.0
        add_terms(means, table, at, block.places[at], terms)


@inlined
def _add_bins(scores: Array, block: Block, count: int, bins: HostTables, number: int) -> None:
    table = open_table(bins, number)
    if bins.terms.shape[1] == 3:
        for at in range(count):
            fetch_ahead(bins, table, block.slots, at)
            add_terms(bins, table, at, block.slots[at], (1.0, scores[0, at], scores[1, at]))
        return
    for at in range(count):
        w, c, y = block.weights[at], scores[0, at], scores[1, at]
        fetch_ahead(bins, table, block.slots, at)
        add_terms(bins, table, at, block.slots[at], (w, w * c, w * y, w * w, 1.0))
