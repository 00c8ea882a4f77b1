"""The twin of cpu/vector.py, mostly in torch's own operations, as the host sets a fit's pace."""

import math

import torch
from torch import Tensor

from calsweep.kernels.cuda.tally import sum_rows
from calsweep.kernels.interface import VectorSums


def vector(
    logits: Tensor, labels: Tensor, pairs: Tensor, groups: Tensor, shares: Tensor, curvature: bool
) -> VectorSums:
    (count, fits, _, classes), width = pairs.shape, logits.shape[1]
    logits, labels, codes, groups = logits.double(), labels.long()[:, None], groups, groups.long()
    is_usable = logits.amax(1, keepdim=True).isfinite() & logits.gather(1, labels).isfinite()
    masked, shares = logits.isneginf() & is_usable, shares * is_usable
    logits = logits.masked_fill(masked | ~is_usable, 0)
    loss, sums = logits.new_zeros(()), logits.new_zeros((count, fits, 2 + 2 * curvature, classes))
    for fit in range(fits):
        share, of_rows = shares[:, fit, None], pairs[:, fit, :, :width]
        scales, biases = (of_rows[groups] if count > 1 else of_rows).unbind(1)
        logs = torch.addcmul(biases, logits, scales).masked_fill_(masked, -math.inf).log_softmax(1)
        loss -= (logs.gather(1, labels) * share).sum()
        chances = logs.exp_()
        if curvature:
            bend = chances * (1 - chances) * share
            of_label = torch.zeros_like(bend).scatter_(1, labels, share)
            terms = [bend * logits**2, bend * logits, bend, of_label]
        else:
            pull = chances.scatter_add_(1, labels, -torch.ones_like(share)).mul_(share)
            terms = [pull * logits, pull]
        for total, term in zip(sums[:, fit, :, :width].unbind(1), terms, strict=True):
            total += sum_rows(term, codes, count) if count > 1 else term.sum(0)
    return VectorSums(loss, sums)
