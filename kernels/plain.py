"""The kernels in plain float64 torch, which `calsweep doctor` checks the CPU's against.

They take valid rows only. The bootstrap's draws have no plain form, and come from the CPU kernel.
"""

import torch
from torch import Tensor

from calsweep.kernels import cpu
from calsweep.kernels.interface import SKETCH_BETAS, Derivatives, Scores, Summands, Tallies


def _log_probabilities(logits: Tensor, betas: Tensor, groups: Tensor) -> Tensor:
    """[M, n, K]."""
    return (betas[groups].T[:, :, None] * logits.double()).log_softmax(-1)


def score(logits: Tensor, labels: Tensor, betas: Tensor, groups: Tensor) -> Scores:
    logs, rows = _log_probabilities(logits, betas, groups), torch.arange(len(labels))
    probabilities, of_label = logs.exp(), logs[:, rows, labels]
    brier = probabilities.square().sum(-1) - 2 * of_label.exp() + 1
    correct = logits.argmax(1) == labels
    return Scores(probabilities.amax(-1), -of_label, brier, correct, torch.zeros_like(correct))


def temperature(
    logits: Tensor, labels: Tensor, betas: Tensor, groups: Tensor, weights: Tensor | None
) -> Derivatives:
    logs, rows = _log_probabilities(logits, betas, groups), torch.arange(len(labels))
    probabilities, of_label = logs.exp(), logs[:, rows, labels]
    logs = logs.nan_to_num(neginf=0)
    mean = (probabilities * logs).sum(-1)
    second, third = ((probabilities * (logs - mean[..., None]) ** k).sum(-1) for k in (2, 3))
    terms = torch.stack([-of_label, mean - of_label, second, third], -1).transpose(0, 1)
    weighted = terms if weights is None else terms * weights[:, None, None]
    sums = terms.new_zeros((*betas.shape, 4)).index_add_(0, groups, weighted)
    used = torch.ones_like(labels, dtype=torch.bool)
    return Derivatives(sums, terms[:, 0, 1], terms[:, 0, 2], used, ~used)


def sketch(logits: Tensor, labels: Tensor) -> Tensor:
    logits, rows = logits.double(), torch.arange(len(labels))
    peak, top = logits.max(1)
    others = logits.scatter(1, top[:, None], -torch.inf)
    second = others.amax(1)
    nodes = [(beta * (others - second[:, None])).logsumexp(1) for beta in SKETCH_BETAS]
    return torch.stack([top, peak - second, logits[rows, labels] - second, *nodes], 1)


def tally(summands: Summands, buckets: Tensor, bucket_count: int) -> Tallies:
    columns = [column.double() for column in summands.columns]
    terms = torch.stack([torch.ones_like(columns[0]), *columns])
    terms = terms if summands.weights is None else terms * summands.weights
    cells, count = torch.bucketize(columns[0], summands.cuts), len(summands.cuts) + 1
    sums = terms.new_zeros((len(terms), count * bucket_count))
    sums.index_add_(1, cells * bucket_count + buckets, terms)
    return Tallies(sums.view(-1, count, bucket_count), cells.bincount(minlength=count))


def resample(sums: Tensor, keys: Tensor, seed: int, resamples: int) -> Tensor:
    return sums @ cpu.resample(torch.eye(len(keys), dtype=torch.float64), keys, seed, resamples)


def resample_rows(summands: Summands, keys: Tensor, seed: int, resamples: int) -> Tensor:
    by_row = tally(summands, torch.arange(len(keys)), len(keys)).sums
    return resample(by_row, keys, seed, resamples)
