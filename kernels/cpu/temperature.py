"""From predictions and keys to sums of the NLL and its first four derivatives in β.

With x = β·(z − max z), and cumulants taken over the classes under softmax(x):

    NLL = log Σ exp(x) − x_label        β·NLL′ = mean(x) − x_label
    β^k times the k-th derivative = the k-th cumulant of x, from the second on

A block of rows is differentiated into cache. One ending then adds it to the tables, and the other
stores it.
"""

from typing import NamedTuple

import numpy as np
from torch import Tensor

from calsweep.kernels.cpu.derivative_sums import NO_SUMS, DerivativeArrays, add_block
from calsweep.kernels.cpu.elementary import LN_2, LOG2_E, log1p
from calsweep.kernels.cpu.keys import Block, KeyArrays, as_tensors, chosen_count, next_block
from calsweep.kernels.cpu.lanes import WIDTH, convert, gather, store, where
from calsweep.kernels.cpu.launch import Array, as_array, in_parallel, inlined, kernel
from calsweep.kernels.cpu.predictions import (
    Scratch,
    Stored,
    copy_rows,
    holds_logits,
    is_in_place,
    make_logits,
)
from calsweep.kernels.cpu.softmax import flag_invalid, moments, open_tile
from calsweep.kernels.interface import LOWEST_MARGIN
from calsweep.kernels.rows import ORDERS, Derivatives, Predictions, RowKeys, check_betas
from calsweep.kernels.tables import DerivativeTables


class _Outputs(NamedTuple):
    """`Derivatives` as arrays."""

    terms: Array
    used: Array
    invalid: Array


def sum_derivatives(
    predictions: Predictions, keys: RowKeys, betas: Tensor, tables: DerivativeTables
) -> None:
    check_betas(predictions, keys, betas)
    rows, stored = len(predictions.values), Stored.of(predictions)
    arrays = KeyArrays.of(keys, rows, len(betas) // keys.fold_count, tables.layout)
    sums = DerivativeArrays.of(tables, betas, chosen_count(arrays))
    _run(stored, arrays, betas, _outputs(0, 0), sums, 0, rows)


def differentiate(predictions: Predictions, keys: RowKeys, betas: Tensor) -> Derivatives:
    check_betas(predictions, keys, betas)
    rows, stored = len(predictions.values), Stored.of(predictions)
    arrays = KeyArrays.of(keys, rows, len(betas) // keys.fold_count)
    outputs = _outputs(betas.shape[1], rows)

    def work(start: int, stop: int) -> None:
        _run(stored, arrays, betas, outputs, NO_SUMS, start, stop)

    in_parallel(work, rows, predictions.classes * betas.shape[1])
    return Derivatives(*as_tensors(*outputs))


def _outputs(count: int, rows: int) -> _Outputs:
    return _Outputs(np.empty((count, ORDERS, rows)), *np.empty((2, rows), np.bool_))


def _run(
    stored: Stored,
    keys: KeyArrays,
    betas: Tensor,
    outputs: _Outputs,
    sums: DerivativeArrays,
    start: int,
    stop: int,
) -> None:
    block, scratch = Block.of(keys, stored.block_rows), Scratch.of(stored)
    terms, used, _ = _outputs(betas.shape[1], len(block.rows))
    narrow = as_array(betas).astype(stored.values.dtype)
    _differentiate(stored, keys, narrow, outputs, sums, block, scratch, terms, used, start, stop)


@kernel
def _differentiate(
    stored: Stored,
    keys: KeyArrays,
    betas: Array,
    outputs: _Outputs,
    sums: DerivativeArrays,
    block: Block,
    scratch: Scratch,
    terms: Array,
    used: Array,
    start: int,
    stop: int,
) -> None:
    while start < stop:
        count, start = next_block(keys, block, start, stop, scratch.logits.shape[1])
        if not count:
            return
        if is_in_place(stored, block, count):
            row = np.int64(block.rows[0])
            values = stored.values[row : row + count]
        else:
            values = scratch.values[:count]
            copy_rows(stored, block, values)
        logits = values if holds_logits(stored) else scratch.logits[:count]
        if not holds_logits(stored):
            make_logits(stored, values, block, scratch, True)
        for first in range(0, count, WIDTH):
            _differentiate_tile(logits, block, scratch.columns, betas, first, terms, used)
        for at in range(count):
            used[at] &= not block.invalid[at]
        if len(outputs.invalid):
            _store_block(terms, used, block, count, outputs)
        else:
            add_block(terms, used, keys, block, count, sums)


@inlined
def _differentiate_tile(
    logits: Array, block: Block, columns: Array, betas: Array, first: int, terms: Array, used: Array
) -> None:
    tile = open_tile(logits, block.labels, block.groups, first, len(logits), columns)
    flag_invalid(tile, block.invalid)
    store(used, first, tile.margin > -np.inf, WIDTH)
    margin, count = where(tile.margin > LOWEST_MARGIN, tile.margin, LOWEST_MARGIN), betas.shape[1]
    for which in range(count):
        beta = gather(betas, which, tile.group * count)
        # No cutoff: the slope of a saturated row must keep its sign, however small it is.
        rest = moments(logits, tile, columns, beta * LOG2_E, -np.inf)
        share = 1.0 / (rest.e + 1.0)
        mean = rest.ex * share * LN_2
        square = rest.exx * share * LN_2**2
        cube = rest.exxx * share * LN_2**3
        second = square - mean * mean
        third = cube - mean * (square + 2.0 * second)
        fourth = rest.exxxx * share * LN_2**4 - mean * (cube + 3.0 * third) - 3.0 * square * second
        orders = log1p(rest.e) - beta * margin, mean - beta * margin, second, third, fourth
        for order in range(ORDERS):
            at = (which * ORDERS + order) * terms.shape[2] + first
            store(terms, at, convert(orders[order], terms), WIDTH)


@inlined
def _store_block(terms: Array, used: Array, block: Block, count: int, outputs: _Outputs) -> None:
    first = block.rows[0]
    for at in range(count):
        row = first + np.uint64(at)
        outputs.used[row], outputs.invalid[row] = used[at], block.invalid[at]
    for which in range(len(terms)):
        for order in range(ORDERS):
            for at in range(count):
                term = terms[which, order, at] if used[at] else 0.0
                outputs.terms[which, order, first + np.uint64(at)] = term
