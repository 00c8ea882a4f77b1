"""The NLL and its first three derivatives in β, summed by group.

With x = β·(z − max z), and cumulants taken over the classes under softmax(x):

    NLL = log Σ exp(x) − x_label        β·NLL′ = mean(x) − x_label
    β²·NLL″ = variance(x)               β³·NLL‴ = the third central moment of x

Threads take ranges of rows, and keep their own sums.
"""

import numpy as np
import torch
from torch import Tensor

from calsweep.kernels.cpu.elementary import LN_2, LOG2_E, log1p
from calsweep.kernels.cpu.lanes import (
    WIDTH,
    convert,
    full,
    gather,
    lane_numbers,
    load,
    load_first,
    multiply_add,
    store,
    where,
)
from calsweep.kernels.cpu.launch import Array, as_array, in_parallel, kernel
from calsweep.kernels.cpu.softmax import NARROW, moments, open_tile
from calsweep.kernels.interface import LOWEST_MARGIN, Derivatives, check_rows, working_dtype

_ORDERS = 4


def temperature(
    logits: Tensor, labels: Tensor, betas: Tensor, groups: Tensor, weights: Tensor | None
) -> Derivatives:
    check_rows(logits, labels, betas, groups, weights)
    (rows, classes), count = logits.shape, betas.shape[1]
    dtype = working_dtype(logits.dtype)
    inputs = as_array(logits, dtype), as_array(labels), as_array(betas, dtype), as_array(groups)
    row_weights = np.empty(0) if weights is None else as_array(weights, torch.float64)
    slopes, curvatures = np.empty((2, rows), inputs[0].dtype)
    used, invalid = np.empty((2, rows), np.bool_)
    outputs = slopes, curvatures, used, invalid

    def work(start: int, stop: int) -> Array:
        sums = np.zeros((len(betas), count * _ORDERS))
        columns = np.empty(NARROW * WIDTH, inputs[0].dtype)
        terms = np.empty((count * _ORDERS, WIDTH), inputs[0].dtype)
        by_lane = np.zeros(terms.shape)
        _temperature(*inputs, row_weights, sums, by_lane, *outputs, columns, terms, start, stop)
        sums[0] += by_lane.sum(axis=1)
        return sums.reshape(len(betas), count, _ORDERS)

    sums = np.sum(in_parallel(work, rows, classes * count), axis=0)
    return Derivatives(*map(torch.from_numpy, (sums, *outputs)))


@kernel
def _temperature(
    logits: Array,
    labels: Array,
    betas: Array,
    groups: Array,
    weights: Array,
    sums: Array,
    by_lane: Array,
    slopes: Array,
    curvatures: Array,
    used: Array,
    invalid: Array,
    columns: Array,
    terms: Array,
    start: int,
    stop: int,
) -> None:
    count = betas.shape[1]
    for first in range(start, stop, WIDTH):
        tile = open_tile(logits, labels, groups, first, stop, columns)
        usable = tile.valid & (tile.margin > -np.inf)
        margin = where(tile.margin > LOWEST_MARGIN, tile.margin, LOWEST_MARGIN)
        store(used, first, usable, tile.rows)
        store(invalid, first, ~tile.valid, tile.rows)
        for index in range(count):
            beta = gather(betas, index, tile.group * count)
            # No cutoff: the slope of a saturated row must keep its sign, however small it is.
            rest = moments(logits, tile, columns, beta * LOG2_E, -np.inf)
            share = 1.0 / (rest.e + 1.0)
            mean = rest.ex * share * LN_2
            square = rest.exx * share * (LN_2 * LN_2)
            cube = rest.exxx * share * (LN_2 * LN_2 * LN_2)
            slope = mean - beta * margin
            curvature = square - mean * mean

            at = index * _ORDERS * WIDTH
            store(terms, at, log1p(rest.e) - beta * margin, WIDTH)
            store(terms, at + WIDTH, slope, WIDTH)
            store(terms, at + 2 * WIDTH, curvature, WIDTH)
            store(terms, at + 3 * WIDTH, cube - mean * (square + 2.0 * curvature), WIDTH)
            if index == 0:
                store(slopes, first, where(usable, slope, 0.0), tile.rows)
                store(curvatures, first, where(usable, curvature, 0.0), tile.rows)
        if len(sums) == 1:  # with one group, each lane can keep sums of its own
            counts = usable & (lane_numbers() < tile.rows)
            shares = load_first(weights, first, tile.rows, 0.0) if len(weights) else full(sums, 1)
            for at in range(0, terms.size, WIDTH):
                counted = convert(where(counts, load(terms, at), 0.0), sums)
                store(by_lane, at, multiply_add(counted, shares, load(by_lane, at)), WIDTH)
            continue
        for row in range(tile.rows):
            if used[first + row]:
                group = np.uint64(groups[first + row])
                weight = weights[first + row] if len(weights) else 1.0
                for term in range(len(terms)):
                    sums[group, term] += weight * terms[term, row]
