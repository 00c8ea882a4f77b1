"""The headline job in numpy and torch, as fast as they go, for this one layout and with no checks.

It borrows calsweep's ideas: streamed decoding in threads, Newton's method and a bucketed bootstrap.
It gives only ECE and its standard error.
"""

from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import torch
from torch.utils.dlpack import from_dlpack

from peers import BINS, RESAMPLES

_BUCKETS, _BATCH_ROWS = 2048, 2500


def _batches(path: Path, group: int) -> list[tuple[torch.Tensor, torch.Tensor]]:
    file = pq.ParquetFile(path, pre_buffer=False, buffer_size=1 << 16)
    return [
        (from_dlpack(each["logits"].flatten()).view(len(each), -1), from_dlpack(each["label"]))
        for each in file.iter_batches(_BATCH_ROWS, [group], ["logits", "label"], use_threads=False)
    ]


def _newton_step(batch: tuple[torch.Tensor, torch.Tensor], beta: float) -> np.ndarray:
    logits, labels = batch
    weighted = (logits * beta).softmax(1).mul_(logits)
    mean = weighted.sum(1)
    slope = mean.sum() - logits.gather(1, labels[:, None]).sum()
    return np.array([slope, weighted.view(-1) @ logits.view(-1) - mean @ mean], float)


def _scores(path: Path, group: int, betas: tuple[float, ...]) -> np.ndarray:
    found = []
    for logits, labels in _batches(path, group):
        below = logits - logits.amax(1, keepdim=True)
        right = below.gather(1, labels[:, None])[:, 0] == 0
        found.append([right.float(), *(1 / (below * beta).exp_().sum(1) for beta in betas)])
    return np.hstack([torch.stack(each).numpy() for each in found])


def headline(path: Path) -> tuple[list[float], list[float]]:
    metadata, threads = pq.read_metadata(path), torch.get_num_threads()
    groups = range(metadata.num_row_groups)
    is_fit = [metadata.row_group(group).column(2).statistics.min == "val" for group in groups]
    with ThreadPoolExecutor(threads, initializer=torch.set_num_threads, initargs=(1,)) as pool:
        kept = pool.map(lambda group: _batches(path, group), np.flatnonzero(is_fit).tolist())
        batches, beta, step = [batch for some in kept for batch in some], 1.0, 1.0
        while abs(step) > 1e-3:
            slope, curvature = sum(pool.map(_newton_step, batches, [beta] * len(batches)))
            beta *= np.exp(step := -slope / curvature / beta)
        rest = [group for group in groups if not is_fit[group]]
        right, *confidences = np.hstack([*pool.map(lambda at: _scores(path, at, (1, beta)), rest)])
    torch.set_num_threads(threads)

    buckets = np.arange(len(right)) % _BUCKETS
    draws = np.random.default_rng(0).standard_exponential((_BUCKETS, RESAMPLES))
    eces, stderrs, weights = [], [], np.bincount(buckets) @ draws
    for confidence in confidences:
        cells = np.minimum(confidence * BINS, BINS - 1).astype(int) * _BUCKETS + buckets
        sums = np.bincount(cells, confidence - right, BINS * _BUCKETS).reshape(BINS, -1)
        eces.append(np.abs(sums.sum(axis=1)).sum() / len(right))
        stderrs.append((np.abs(sums @ draws).sum(axis=0) / weights).std())
    return eces, stderrs
