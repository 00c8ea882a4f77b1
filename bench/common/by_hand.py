"""The headline job in numpy and torch, as fast as they go, for this one layout and with no checks.

It reads with polars, the fastest library for this file, and so holds all of it in memory. It
borrows calsweep's ideas: batches on threads, Newton's method and a bucketed bootstrap.
It gives only ECE and its standard error.
"""

from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import polars as pl
import torch
from torch.utils.dlpack import from_dlpack

from common.peers import BINS, RESAMPLES

_BUCKETS, _BATCH_ROWS = 2048, 2500


def _batches(frame: pl.DataFrame) -> list[tuple[torch.Tensor, torch.Tensor]]:
    """Cut the frame into logits [n, K] and labels [n] over polars' own buffers."""
    return [
        (from_dlpack(part["logits"].flatten()).view(len(part), -1), from_dlpack(part["label"]))
        for part in frame.to_arrow().to_batches(_BATCH_ROWS)
    ]


def _newton_step(batch: tuple[torch.Tensor, torch.Tensor], beta: float) -> np.ndarray:
    logits, labels = batch
    weighted = (logits * beta).softmax(1).mul_(logits)
    mean = weighted.sum(1)
    slope = mean.sum() - logits.gather(1, labels[:, None]).sum()
    return np.array([slope, weighted.view(-1) @ logits.view(-1) - mean @ mean], float)


def _scores(batch: tuple[torch.Tensor, torch.Tensor], betas: tuple[float, ...]) -> np.ndarray:
    logits, labels = batch
    below = logits - logits.amax(1, keepdim=True)
    right = below.gather(1, labels[:, None])[:, 0] == 0
    return np.stack([right.float(), *(1 / (below * beta).exp_().sum(1) for beta in betas)])


def headline(path: Path) -> tuple[list[float], list[float]]:
    frame, threads = pl.read_parquet(path), torch.get_num_threads()
    fit_rows = int((frame.drop_in_place("split") == "val").sum())  # they come first
    batches, rest, beta, step = _batches(frame[:fit_rows]), _batches(frame[fit_rows:]), 1.0, 1.0
    with ThreadPoolExecutor(threads, initializer=torch.set_num_threads, initargs=(1,)) as pool:
        while abs(step) > 1e-3:
            slope, curvature = sum(pool.map(_newton_step, batches, [beta] * len(batches)))
            step = -slope / curvature / beta
            beta *= np.exp(step)
        right, *confidences = np.hstack([*pool.map(_scores, rest, [(1, beta)] * len(rest))])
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
