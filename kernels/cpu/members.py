"""The mean of an ensemble's members. `kernels.members.of_logits` defines it.

A first pass over a row's logits [M, K] finds each member's log-sum-exp. The second takes WIDTH
classes at a time, and sums over the members from the likeliest down, so no probability underflows.
Threads take ranges of rows.
"""

import math

import numpy as np
import torch
from torch import Tensor

from calsweep.kernels.cpu.elementary import LN_2, LOG2_E, clamp_exponent, exp2, log
from calsweep.kernels.cpu.lanes import (
    WIDTH,
    any_true,
    float_max,
    float_sum,
    full,
    multiply_add,
    store,
    where,
)
from calsweep.kernels.cpu.launch import Array, as_array, in_parallel, inlined, kernel
from calsweep.kernels.cpu.softmax import load_classes
from calsweep.kernels.rows import working_dtype


def average(logits: Tensor) -> tuple[Tensor, Tensor]:
    rows, members, classes = logits.shape
    by_member = as_array(logits, working_dtype(logits.dtype)).reshape(-1, classes)
    means, information = np.empty((rows, classes), by_member.dtype), np.empty(rows)

    def work(start: int, stop: int) -> None:
        peaks, logs = np.empty((2, members), by_member.dtype)
        _average(by_member, peaks, logs, means, information, start, stop)

    in_parallel(work, rows, 4 * members * classes)
    return torch.from_numpy(means), torch.from_numpy(information)


@kernel
def _average(
    logits: Array,
    peaks: Array,
    logs: Array,
    means: Array,
    information: Array,
    start: int,
    stop: int,
) -> None:
    members = len(peaks)
    for row in range(start, stop):
        for member in range(members):
            peaks[member], logs[member] = _log_sum(logits, row * members + member)
            if not np.isfinite(peaks[member]):
                means[row], information[row] = logits[row * members + member], np.nan
                break
        else:
            information[row] = _store_mean(logits, row, peaks, logs, means)


@inlined
def _log_sum(logits: Array, row: int) -> tuple[float, float]:
    """The largest logit, or NaN; and the log-sum-exp less that."""
    best = full(logits, -np.inf)
    has_nan = best != best
    for first in range(0, logits.shape[1], WIDTH):
        values = load_classes(logits, row, first)
        best, has_nan = where(values > best, values, best), has_nan | (values != values)
    peak, total = float_max(best), full(logits, 0.0)
    for first in range(0, logits.shape[1], WIDTH):
        total = total + exp2(clamp_exponent((load_classes(logits, row, first) - peak) * LOG2_E))
    return np.nan if any_true(has_nan) else peak, math.log(float_sum(total))


@inlined
def _store_mean(logits: Array, row: int, peaks: Array, logs: Array, means: Array) -> float:
    """Store a row's mean, and return its mutual information."""
    members, classes = len(peaks), logits.shape[1]
    information = full(logits, 0.0)
    for first in range(0, classes, WIDTH):
        top = full(logits, -np.inf)
        for member in range(members):
            own = load_classes(logits, row * members + member, first) - peaks[member] - logs[member]
            top = where(own > top, own, top)
        total = weighted = full(logits, 0.0)
        for member in range(members):
            own = load_classes(logits, row * members + member, first) - peaks[member] - logs[member]
            exponent = clamp_exponent((own - top) * LOG2_E)
            term = exp2(exponent)
            total, weighted = total + term, multiply_add(term, exponent, weighted)
        mean = total / members
        log_mean = log(mean)
        store(means, row * classes + first, top + log_mean, classes - first)
        spread = weighted * (LN_2 / members) - mean * log_mean
        scale = where(top > -np.inf, exp2(clamp_exponent(top * LOG2_E)), 0.0)
        information = multiply_add(scale, spread, information)
    return max(float_sum(information), 0.0)
