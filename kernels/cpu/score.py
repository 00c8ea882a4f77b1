"""Confidence, outcome, NLL and Brier score of each row, at several temperatures at once.

With e_k = exp(β·(z_k − max z)), r = Σ e_k and q = Σ e_k² over all classes but the top one:

    confidence = 1/(1 + r)        NLL = log(1 + r) − β·(z_label − max z)
    Brier = (r² + q)/(1 + r)² if the top class is the label, else (1 + q)/(1 + r)² − 2·p_label + 1

Leaving the top class's 1 out of the sums keeps the digits of very confident rows.
Threads take ranges of rows.
"""

import numpy as np
import torch
from torch import Tensor

from calsweep.kernels.cpu.elementary import LOG2_E, clamp_exponent, exp2, log1p, precision
from calsweep.kernels.cpu.lanes import WIDTH, convert, gather, store, where
from calsweep.kernels.cpu.launch import Array, as_array, in_parallel, kernel
from calsweep.kernels.cpu.softmax import NARROW, moments, open_tile
from calsweep.kernels.interface import Scores, check_rows, working_dtype


def score(logits: Tensor, labels: Tensor, betas: Tensor, groups: Tensor) -> Scores:
    check_rows(logits, labels, betas, groups)
    (rows, classes), count = logits.shape, betas.shape[1]
    dtype = working_dtype(logits.dtype)
    inputs = as_array(logits, dtype), as_array(labels), as_array(betas, dtype), as_array(groups)
    nll, brier = np.empty((2, count, rows), inputs[0].dtype)
    correct, invalid = np.empty((2, rows), np.bool_)
    outputs = np.empty((count, rows), np.float64), nll, brier, correct, invalid

    def work(start: int, stop: int) -> None:
        _score(*inputs, *outputs, np.empty(NARROW * WIDTH, inputs[0].dtype), start, stop)

    in_parallel(work, rows, classes * count)
    return Scores(*map(torch.from_numpy, outputs))


@kernel
def _score(
    logits: Array,
    labels: Array,
    betas: Array,
    groups: Array,
    confidence: Array,
    nll: Array,
    brier: Array,
    correct: Array,
    invalid: Array,
    columns: Array,
    start: int,
    stop: int,
) -> None:
    count = betas.shape[1]
    for first in range(start, stop, WIDTH):
        tile = open_tile(logits, labels, groups, first, stop, columns)
        right = tile.top == tile.label
        store(correct, first, right, tile.rows)
        store(invalid, first, ~tile.valid, tile.rows)
        for index in range(count):
            beta = gather(betas, index, tile.group * count)
            rest = moments(logits, tile, columns, beta * LOG2_E, precision(beta).least_exponent)
            top_share = 1.0 / (convert(rest.e, confidence) + 1.0)
            share = convert(top_share, beta)
            label_share = exp2(clamp_exponent(tile.margin * (beta * LOG2_E))) * share
            squares = (where(right, rest.e * rest.e, 1.0) + rest.ee) * (share * share)

            at = index * len(logits) + first
            store(confidence, at, top_share, tile.rows)
            store(nll, at, log1p(rest.e) - beta * tile.margin, tile.rows)
            store(brier, at, squares + where(right, 0.0, 1.0 - 2.0 * label_share), tile.rows)
