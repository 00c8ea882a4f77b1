"""The entropy of softmax(β·z), as log Σe − Σe·x/Σe with x = β·(z − max z) and e = exp(x).

Threads take ranges of rows. Nothing is defined for an invalid one.
"""

import math

import numpy as np
import torch
from torch import Tensor

from calsweep.kernels.cpu.elementary import LN_2, LOG2_E, clamp_exponent, exp2
from calsweep.kernels.cpu.lanes import WIDTH, float_max, float_sum, full, multiply_add, where
from calsweep.kernels.cpu.launch import Array, as_array, in_parallel, kernel
from calsweep.kernels.cpu.softmax import load_classes
from calsweep.kernels.rows import working_dtype


def entropy(logits: Tensor, betas: Tensor) -> Tensor:
    """Take logits [n, K] and float64 betas [n], and give float64 [n]."""
    inputs = as_array(logits, working_dtype(logits.dtype)), as_array(betas)
    entropies = np.empty(len(logits))
    in_parallel(lambda *rows: _entropy(*inputs, entropies, *rows), len(logits), logits.shape[1])
    return torch.from_numpy(entropies)


@kernel
def _entropy(logits: Array, betas: Array, entropies: Array, start: int, stop: int) -> None:
    for row in range(start, stop):
        best = full(logits, -np.inf)
        for first in range(0, logits.shape[1], WIDTH):
            values = load_classes(logits, row, first)
            best = where(values > best, values, best)
        peak, rate = float_max(best), betas[row] * LOG2_E
        # The top classes are counted apart, or they would round the others' tiny terms away.
        tops = others = weighted = full(logits, 0.0)
        for first in range(0, logits.shape[1], WIDTH):
            margin = load_classes(logits, row, first) - peak
            exponent = clamp_exponent(margin * rate)
            term = where((margin < 0.0) & (margin > -np.inf), exp2(exponent), 0.0)
            tops = where(margin == 0.0, tops + 1.0, tops)
            others, weighted = others + term, multiply_add(term, exponent, weighted)
        rest = float_sum(tops) - 1.0 + float_sum(others)
        entropies[row] = math.log1p(rest) - LN_2 * float_sum(weighted) / (1 + rest)
