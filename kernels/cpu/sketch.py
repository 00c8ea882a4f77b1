"""Each row of logits as a sketch. `interface.Kernels.sketch` defines it.

Doubling β squares every term. So four exponentials a logit, each squared six times, give all the
nodes. A row is read from memory once, for its two largest logits, and is then in cache.
Threads take ranges of rows.
"""

import numpy as np
import torch
from torch import Tensor

from calsweep.kernels.cpu.elementary import LOG2_E, clamp_exponent, exp2, log
from calsweep.kernels.cpu.lanes import (
    WIDTH,
    any_true,
    convert,
    float_max,
    float_sum,
    full,
    int_min,
    lane_numbers,
    load,
    multiply_add,
    prefetch,
    store,
    where,
)
from calsweep.kernels.cpu.launch import Array, as_array, in_parallel, inlined, kernel
from calsweep.kernels.cpu.softmax import SPAN, load_classes
from calsweep.kernels.interface import NODES_AN_OCTAVE, SKETCH_BETAS, SKETCH_WIDTH, check_labels
from calsweep.kernels.rows import MOST_LOGPROB, UNLISTED, working_dtype

_NODES = len(SKETCH_BETAS)
# Added to each square, so that none is subnormal: CPUs crawl on those. Every sum is 1 or more.
_TINY = 2.0**-60


def sketch(logits: Tensor, labels: Tensor) -> Tensor:
    check_labels(logits, labels)
    inputs = as_array(logits, working_dtype(logits.dtype)), as_array(labels)
    rates = np.array(SKETCH_BETAS[:NODES_AN_OCTAVE]) * LOG2_E
    sketches = np.empty((len(logits), SKETCH_WIDTH), np.float32)

    def work(start: int, stop: int) -> None:
        terms, sums = np.empty(2 * SPAN, inputs[0].dtype), np.empty(2 * WIDTH)
        _sketch(*inputs, rates, terms, sums, sketches, start, stop)

    in_parallel(work, len(logits), logits.shape[1] * NODES_AN_OCTAVE * 2)
    return torch.from_numpy(sketches)


@kernel
def _sketch(
    logits: Array,
    labels: Array,
    rates: Array,
    terms: Array,
    sums: Array,
    sketches: Array,
    start: int,
    stop: int,
) -> None:
    classes = logits.shape[1]
    for row in range(start, stop):
        sketches[row] = np.nan
        if not 0 <= labels[row] < classes:
            continue
        peak, top, second = _two_largest(logits, row)
        if not np.isfinite(peak):
            continue
        sketches[row, 0], sketches[row, 1] = top, peak - second
        if second == -np.inf:
            sketches[row, 2] = np.inf if labels[row] == top else 0
            sums[:] = classes - 1
        else:
            of_label = logits[row, labels[row]]
            is_unlisted = of_label <= UNLISTED and abs(peak) < MOST_LOGPROB
            sketches[row, 2] = -np.inf if is_unlisted else of_label - second
            sums[:] = 0
            for span in range(0, classes, SPAN):
                count = min(SPAN, classes - span)
                _store_margins(logits, row, span, top, second, terms[SPAN:])
                for node in range(NODES_AN_OCTAVE):
                    _store_terms(terms[SPAN:], count, rates[node], terms)
                    _add_octaves(terms, count, sums[node:])
        for node in range(0, _NODES, WIDTH):
            logs = convert(log(load(sums, node)), sketches)
            store(sketches, (row + 1) * SKETCH_WIDTH - _NODES + node, logs, _NODES - node)


@inlined
def _two_largest(logits: Array, row: int) -> tuple[float, int, float]:
    """The largest logit, or NaN; the first class that has it; and the largest of the others."""
    classes, numbers = logits.shape[1], lane_numbers()
    best = second = full(logits, -np.inf)
    best_first, has_nan = full(numbers, 0), best != best
    for first in range(0, classes, WIDTH):
        values = load_classes(logits, row, first)
        higher = values > best
        lesser = where(higher, best, values)
        second = where(lesser > second, lesser, second)
        best, best_first = where(higher, values, best), where(higher, first, best_first)
        has_nan = has_nan | (values != values)
    peak = float_max(best)
    top = int_min(where(best == peak, best_first + numbers, classes))
    runner_up = float_max(where(best_first + numbers == top, second, best))
    return np.nan if any_true(has_nan) else peak, top, runner_up


@inlined
def _store_margins(
    logits: Array, row: int, span: int, top: int, second: float, margins: Array
) -> None:
    """Store one span's z − z₂, with −inf for the top class."""
    classes, top_less_lane = logits.shape[1], top - lane_numbers()
    for first in range(span, min(span + SPAN, classes), WIDTH):
        prefetch(logits, (row + 1) * classes + first)
        x = load_classes(logits, row, first) - second
        store(margins, first - span, where(top_less_lane != first, x, -np.inf), WIDTH)


@inlined
def _store_terms(margins: Array, count: int, rate: float, terms: Array) -> None:
    """Store their terms at a rate. In one loop with the sums, registers would run out."""
    for first in range(0, count, WIDTH):
        store(terms, first, exp2(clamp_exponent(load(margins, first) * rate)), WIDTH)


@inlined
def _add_octaves(terms: Array, count: int, sums: Array) -> None:
    """Sum the terms, and those at six doublings of their rate."""
    s0 = s1 = s2 = s3 = s4 = s5 = s6 = full(terms, 0.0)
    for first in range(0, count, WIDTH):
        e0 = load(terms, first)
        e1 = multiply_add(e0, e0, _TINY)
        e2 = multiply_add(e1, e1, _TINY)
        e3 = multiply_add(e2, e2, _TINY)
        e4 = multiply_add(e3, e3, _TINY)
        e5 = multiply_add(e4, e4, _TINY)
        s0, s1, s2, s3, s4, s5 = s0 + e0, s1 + e1, s2 + e2, s3 + e3, s4 + e4, s5 + e5
        s6 = multiply_add(e5, e5, s6)
    for octave, lanes in enumerate((s0, s1, s2, s3, s4, s5, s6)):
        sums[octave * NODES_AN_OCTAVE] += float_sum(lanes)
