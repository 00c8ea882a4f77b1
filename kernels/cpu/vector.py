"""The NLL of vector scaling, and its derivatives for each class, in float64.

With p = softmax(scale·z + bias) and y the label's indicator, the gradient is (p − y)·z for a scale
and p − y for a bias. A row is widened once, and stays in cache for all of its fits.
Threads take ranges of rows, and keep their own sums.
"""

import numpy as np
import torch
from torch import Tensor

from calsweep.kernels.cpu.elementary import LOG2_E, clamp_exponent, exp2
from calsweep.kernels.cpu.lanes import (
    WIDTH,
    float_max,
    float_sum,
    full,
    load,
    multiply_add,
    store,
    where,
)
from calsweep.kernels.cpu.launch import Array, as_array, in_parallel, inlined, kernel
from calsweep.kernels.interface import VectorSums, check_indices
from calsweep.kernels.rows import working_dtype


def vector(
    logits: Tensor, labels: Tensor, pairs: Tensor, groups: Tensor, shares: Tensor, curvature: bool
) -> VectorSums:
    (rows, width), (count, fits, _, classes) = logits.shape, pairs.shape
    if width > classes or not (len(labels), len(groups), *shares.shape) == (rows, rows, rows, fits):
        raise ValueError("pairs need every class, and the others one entry a row")
    check_indices(labels, width, "labels")
    check_indices(groups, count, "groups")
    padded = np.zeros((count, fits, 2, -(-classes // WIDTH) * WIDTH))
    padded[..., :classes] = pairs.numpy()
    inputs = as_array(logits, working_dtype(logits.dtype)), as_array(labels), as_array(groups)
    row_shares = as_array(shares, torch.float64)

    def work(start: int, stop: int) -> tuple[float, Array]:
        sums = np.zeros((count, fits, 4 if curvature else 2, padded.shape[-1]))
        return _vector(*inputs, row_shares, padded, sums, start, stop), sums[..., :classes]

    losses, sums = zip(*in_parallel(work, rows, width * fits), strict=True)
    return VectorSums(torch.tensor(sum(losses), dtype=torch.float64), torch.from_numpy(sum(sums)))


@inlined
def _add(sums: Array, at: int, term: Array) -> None:
    store(sums, at, load(sums, at) + term, WIDTH)


@kernel
def _vector(
    logits: Array,
    labels: Array,
    groups: Array,
    shares: Array,
    pairs: Array,
    sums: Array,
    start: int,
    stop: int,
) -> float:
    _, fits, terms, classes = sums.shape
    values, masks, mapped = np.zeros(classes), np.full(classes, -np.inf), np.empty(classes)
    loss = 0.0
    for row in range(start, stop):
        label, is_usable = labels[row], logits[row, labels[row]] > -np.inf
        for index in range(logits.shape[1]):
            logit = logits[row, index]
            is_usable &= logit < np.inf
            values[index] = logit if logit > -np.inf else 0.0
            masks[index] = 0.0 if logit > -np.inf else -np.inf
        for fit in range(fits if is_usable else 0):
            share, place = shares[row, fit], groups[row] * fits + fit
            if not share:
                continue
            peaks, at = full(sums, -np.inf), place * 2 * classes
            for first in range(0, classes, WIDTH):
                scale, bias = load(pairs, at + first), load(pairs, at + classes + first)
                x = multiply_add(load(values, first), scale, bias + load(masks, first))
                peaks = where(x > peaks, x, peaks)
                store(mapped, first, x, WIDTH)
            peak, totals = float_max(peaks), full(sums, 0.0)
            margin = mapped[label] - peak
            for first in range(0, classes, WIDTH):
                x = (load(mapped, first) - peak) * LOG2_E
                e = where(x > -np.inf, exp2(clamp_exponent(x)), 0.0)
                totals = totals + e
                store(mapped, first, e, WIDTH)
            total, at = float_sum(totals), place * terms * classes
            loss += share * (np.log(total) - margin)
            for first in range(0, classes, WIDTH):
                z, chance = load(values, first), load(mapped, first) * (1 / total)
                pull = chance * share
                if terms == 2:
                    _add(sums, at + first, pull * z)
                    _add(sums, at + classes + first, pull)
                else:
                    bend = pull * (1.0 - chance)
                    _add(sums, at + first, bend * z * z)
                    _add(sums, at + classes + first, bend * z)
                    _add(sums, at + 2 * classes + first, bend)
            if terms == 2:
                sums[groups[row], fit, 0, label] -= share * values[label]
                sums[groups[row], fit, 1, label] -= share
            else:
                sums[groups[row], fit, 3, label] += share
    return loss
