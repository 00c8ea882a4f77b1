"""The keys of a block of rows: few enough that all that is worked out for them stays in cache."""

from typing import NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from calsweep.kernels.cpu.hashing import part_of
from calsweep.kernels.cpu.launch import Array, as_array, inlined, shared
from calsweep.kernels.cpu.tables import AHEAD
from calsweep.kernels.interface import check_indices
from calsweep.kernels.rows import RowKeys, check_keys
from calsweep.kernels.tables import Layout

BLOCK_ROWS = 256
INVALID, FAR_LABEL = 0, 2  # places in `Faults`


class KeyArrays(NamedTuple):
    """`RowKeys` and `Layout` as numba takes them. A key that is None there is empty here."""

    labels: Array
    first: int
    numbers: Array
    chosen: Array
    weights: Array
    units: Array
    models: Array
    folds: Array
    slices: Array
    fold_count: int
    fold_seed: int
    sizes: Array  # the slices of each slicing
    buckets: int
    bucket_seed: int

    @classmethod
    def of(cls, keys: RowKeys, rows: int, models: int, layout: Layout | None = None) -> Self:
        """Without a layout, no rows are summed, and every row is chosen."""
        if layout is None:
            keys, layout = keys._replace(chosen=None, slices=None), Layout((models,), 1, 0, None)
        check_keys(keys, rows, layout.slices, models)
        if keys.models is not None:
            check_indices(keys.models, models, "models")
        if keys.folds is not None:
            check_indices(keys.folds, keys.fold_count, "folds")
        if keys.slices is not None:
            for codes, size in zip(keys.slices, layout.slices[1:], strict=True):
                check_indices(codes, size, "slices")
        return cls(
            as_array(keys.labels),
            keys.first,
            optional(keys.numbers, np.int64),
            optional(keys.chosen, np.bool_),
            optional(keys.weights, np.float64),
            optional(keys.units, np.int64),
            optional(keys.models, np.int32),
            optional(keys.folds, np.int8),
            optional(keys.slices, np.int32).reshape(len(layout.slices) - 1, rows),
            keys.fold_count,
            keys.fold_seed,
            np.array(layout.slices, np.int64),
            layout.buckets,
            layout.seed,
        )


def optional(column: Tensor | None, dtype: type) -> Array:
    return np.empty(0, dtype) if column is None else as_array(column)


def chosen_count(keys: KeyArrays) -> int:
    return int(np.count_nonzero(keys.chosen)) if len(keys.chosen) else len(keys.labels)


def as_tensors(*arrays: Array) -> list[Tensor]:
    return list(map(torch.from_numpy, arrays))


class Block(NamedTuple):
    rows: Array  # their places in the batch
    labels: Array  # 0 in the place of one that is no class
    invalid: Array
    weights: Array
    units: Array
    groups: Array
    buckets: Array
    slices: Array  # [slicings, rows]
    cells: Array
    places: Array  # under one slicing: slice·buckets + bucket
    slots: Array  # the same, in the rows' cells

    @classmethod
    def of(cls, keys: KeyArrays, rows: int = BLOCK_ROWS) -> Self:
        """With the keys that are constant filled in."""
        labels, groups, buckets = np.zeros((3, rows), np.int32)
        return cls(
            np.empty(rows, np.uint64),
            labels,
            np.empty(rows, np.bool_),
            np.ones(rows),
            np.empty(rows, np.int64),
            groups,
            buckets,
            np.zeros((len(keys.sizes), rows), np.int32),
            *np.zeros((3, rows + AHEAD), np.int64),
        )


@shared
def next_block(
    keys: KeyArrays, block: Block, start: int, stop: int, classes: int
) -> tuple[int, int]:
    """Fill the block with the next chosen rows. Give their count, and where to go on from."""
    rows, count = block.rows, 0
    if len(keys.chosen):
        while start < stop and count < len(rows):
            rows[np.uint64(count)] = start
            count += keys.chosen[np.uint64(start)]
            start += 1
    else:
        count = min(len(rows), stop - start)
        for at in range(count):
            rows[at] = start + at
        start += count

    _gather(keys.labels, rows, count, block.labels)
    for at in range(count):
        is_class = np.uint32(block.labels[at]) < np.uint32(classes)
        block.invalid[at] = not is_class
        block.labels[at] *= is_class
    if len(keys.weights):
        _gather(keys.weights, rows, count, block.weights)
    if len(keys.models):
        _gather(keys.models, rows, count, block.slices[0])
    for slicing in range(len(keys.slices)):
        _gather(keys.slices[slicing], rows, count, block.slices[slicing + 1])
    _hash_units(keys, block, count)
    return count, start


@inlined
def _gather(column: Array, rows: Array, count: int, target: Array) -> None:
    if count and np.int64(rows[count - 1] - rows[0]) == count - 1:  # then it can be vectorised
        first = rows[0]
        for at in range(count):
            target[at] = column[first + np.uint64(at)]
    else:
        for at in range(count):
            target[at] = column[rows[at]]


@inlined
def _hash_units(keys: KeyArrays, block: Block, count: int) -> None:
    """Find the rows' groups and buckets."""
    units, groups, folds = block.units, block.groups, keys.fold_count
    if len(keys.units) or len(keys.numbers):
        _gather(keys.units if len(keys.units) else keys.numbers, block.rows, count, units)
    else:
        for at in range(count):
            units[at] = keys.first + np.int64(block.rows[at])
    for at in range(count):
        groups[at] = block.slices[0, at] * folds
    if len(keys.folds):
        for at in range(count):
            groups[at] += keys.folds[block.rows[at]]
    elif folds > 1:
        for at in range(count):
            groups[at] += np.int32(part_of(units[at], keys.fold_seed, folds))
    if keys.buckets > 1:
        for at in range(count):
            block.buckets[at] = part_of(units[at], keys.bucket_seed, keys.buckets)


@inlined
def number_of(keys: KeyArrays, row: int) -> np.int64:
    """Give a row's number in the source."""
    return np.int64(keys.numbers[row] if len(keys.numbers) else keys.first + np.int64(row))


@inlined
def note_fault(faults: Array, kind: int, keys: KeyArrays, row: int) -> None:
    faults[kind] += 1
    faults[kind + 1] = min(faults[kind + 1], number_of(keys, row))


@inlined
def note_invalid(faults: Array, keys: KeyArrays, block: Block, count: int) -> int:
    """Count a block's invalid rows, in `faults` too."""
    invalid = 0
    for at in range(count):
        invalid += block.invalid[at]
    for at in range(count if invalid else 0):
        if block.invalid[at]:
            note_fault(faults, INVALID, keys, block.rows[at])
    return invalid


@shared
def drop_columns(columns: Array, dropped: Array, count: int) -> None:
    """Close up columns [V, block] over the dropped rows."""
    for column in columns:
        _close_up(column, dropped, count)


@shared
def drop_rows(block: Block, dropped: Array, count: int) -> int:
    """Close up the keys that sums need over the dropped rows, and count the others."""
    _close_up(block.weights, dropped, count)
    _close_up(block.groups, dropped, count)
    _close_up(block.buckets, dropped, count)
    drop_columns(block.slices, dropped, count)
    return _close_up(block.rows, dropped, count)


@inlined
def _close_up(column: Array, dropped: Array, count: int) -> int:
    kept = 0
    for at in range(count):
        column[np.uint64(kept)] = column[at]
        kept += not dropped[at]
    return kept


@inlined
def find_slots(keys: KeyArrays, block: Block, slicing: int, count: int) -> None:
    slots_a_cell = keys.sizes[slicing] * keys.buckets
    for at in range(count):
        block.places[at] = block.slices[slicing, at] * keys.buckets + block.buckets[at]
    for at in range(count):
        block.slots[at] = block.cells[at] * slots_a_cell + block.places[at]


@inlined
def load_rows(columns: Array, invalid: Array, block: Block, count: int, terms: Array) -> None:
    """Copy a block's part of columns [V, n] to terms [V, block], and whether it is invalid."""
    for column in range(len(columns)):
        _gather(columns[column], block.rows, count, terms[column])
    if len(invalid):
        _gather(invalid, block.rows, count, block.invalid)
    else:
        block.invalid[:] = False
