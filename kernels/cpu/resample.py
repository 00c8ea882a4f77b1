"""Bayesian-bootstrap replicates: sums weighed by Exp(1) draws that are made on the fly.

A draw is a function of (seed, key, replicate), so it is the same in any order and on any device.
The key's seeded 64-bit hash starts and keys two rounds of a 32-bit mixer (Wellons' lowbias32)
over the replicate's number; 23 bits of that make a uniform u in (0, 1), and the draw is −log u.
Lanes and threads take different replicates.
"""

from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from calsweep.kernels.cpu.cells import find_cells
from calsweep.kernels.cpu.elementary import log
from calsweep.kernels.cpu.hashing import seeded_hash
from calsweep.kernels.cpu.lanes import (
    WIDTH,
    Lanes,
    convert,
    lane_numbers,
    load,
    multiply_add,
    reinterpret,
    store,
)
from calsweep.kernels.cpu.launch import Array, as_array, in_parallel, inlined, kernel
from calsweep.kernels.interface import Summands, check_summands, weigh_by_draws

_DRAWS_AT_ONCE, _BLOCK_ROWS = 1 << 19, 16_384


def resample(sums: Tensor, keys: Tensor, seed: int, resamples: int) -> Tensor:
    def draw(some_keys: Tensor, drawn: Tensor) -> None:
        _draw(some_keys.numpy(), seed, drawn.numpy())

    return weigh_by_draws(sums, keys, resamples, draw, _DRAWS_AT_ONCE)


def draws(keys: Array, seed: int, resamples: int) -> Array:
    """The draws [keys, R] themselves."""
    drawn = np.empty((len(keys), resamples))
    _draw(np.ascontiguousarray(keys, np.int64), seed, drawn)
    return drawn


def resample_rows(summands: Summands, keys: Tensor, seed: int, resamples: int) -> Tensor:
    check_summands(summands, keys)
    row_keys = as_array(keys, torch.int64)

    def work(start: int, stop: int) -> Array:
        sums = np.zeros((len(summands.columns) + 1, len(summands.cuts) + 1, (stop - start) * WIDTH))
        for first, cells, values in _blocks(summands):
            _resample_rows(cells, row_keys[first:], values, seed, start * WIDTH, sums)
        return sums

    parts = in_parallel(work, -(-resamples // WIDTH), len(keys) * WIDTH)
    return torch.from_numpy(np.concatenate(parts, axis=-1)[..., :resamples])


def _blocks(summands: Summands) -> Iterator[tuple[int, Array, Array]]:
    """Each block's first row, its rows' cells, and in float64 its weights above its columns."""
    columns, weights, cuts = summands
    for first in range(0, len(columns[0]), _BLOCK_ROWS):
        parts = [column.numpy()[first : first + _BLOCK_ROWS] for column in columns]
        values = np.ones((1 + len(parts), len(parts[0])))
        values[1:] = parts
        if weights is not None:
            values[0] = weights.numpy()[first : first + _BLOCK_ROWS]
        yield first, find_cells(values[1], as_array(cuts, torch.float64)), values


@inlined
def _scramble(bits: Lanes) -> Lanes:
    bits = (bits ^ (bits >> 16)) * 0x7FEB352D
    bits = (bits ^ (bits >> 15)) * 0x846CA68B
    return bits ^ (bits >> 16)


@inlined
def _exponentials(state: np.uint64, first_replicate: int) -> Lanes:
    counter = (lane_numbers() + first_replicate) * 0x9E3779B9 + state
    bits = _scramble(_scramble(counter) ^ (state >> np.uint64(32)))
    from_one_to_two = reinterpret((bits >> 9) | 0x3F800000)
    return 0.0 - log(from_one_to_two - (1.0 - 2.0**-24))


@kernel
def _draw(keys: Array, seed: int, draws: Array) -> None:
    resamples = draws.shape[1]
    for row in range(len(keys)):
        state = seeded_hash(keys[row], seed)
        for first in range(0, resamples, WIDTH):
            values = convert(_exponentials(state, first), draws)
            store(draws, row * resamples + first, values, resamples - first)


@kernel
def _resample_rows(
    cells: Array, keys: Array, values: Array, seed: int, first_replicate: int, sums: Array
) -> None:
    columns, cell_count, resamples = sums.shape
    draws = np.empty(resamples)
    for row in range(len(cells)):
        if row == 0 or keys[row] != keys[row - 1]:
            state = seeded_hash(keys[row], seed)
            for first in range(0, resamples, WIDTH):
                drawn = _exponentials(state, first_replicate + first)
                store(draws, first, convert(drawn, draws), WIDTH)
        for column in range(columns):
            term = values[0, row] * (values[column, row] if column else 1.0)
            at = (column * cell_count + cells[row]) * resamples
            for first in range(0, resamples, WIDTH):
                total = multiply_add(load(draws, first), term, load(sums, at + first))
                store(sums, at + first, total, WIDTH)
