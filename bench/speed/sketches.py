"""How far the figures from sketches are from those of the logits. It downloads distilgpt2.

    python -m speed.sketches [--pages 99]

The language model reads that many pages of this manual. Errors are the largest under the fitted
temperature and eight fixed ones.
"""

import sys
import warnings
from collections.abc import Iterable
from pathlib import Path

import numpy as np
import polars as pl
import torch
from torch import Tensor

import calsweep
from calsweep.kernels import cpu, interpolate
from calsweep.kernels.rows import Predictions, RowKeys
from common import language_model
from common.report import Aims, markdown, read_sizes

ROOT = Path(__file__).parents[2]
FIXED = 0.3, 0.55, 0.8, 1.3, 1.9, 2.6, 4.5, 7
AIMS = {"ece": 1e-4, "nll": 1e-4, "temperature": 1e-3}


def labelled(logits: Tensor, temperature: float) -> list[tuple[Tensor, Tensor]]:
    return [(logits * temperature, torch.multinomial(logits.softmax(1), 1)[:, 0])]


def two_peaks(rows: int, classes: int) -> Tensor:
    """The worst case: the runner-up gives way to the flat rest between two nodes."""
    logits = torch.zeros(rows, classes)
    logits[:, 1] = 9 + 6 * torch.rand(rows)
    logits[:, 0] = logits[:, 1] + 2 * torch.rand(rows)
    return logits


def errors(batches: Iterable[tuple[Tensor, Tensor]]) -> dict[str, float]:
    settings = [f"temperatures={list(FIXED)}", "bootstrap.resamples=0"]
    meters = [calsweep.Accumulator(settings, sketch=sketch) for sketch in (True, False)]
    betas, worst = torch.from_numpy(1 / np.array([FIXED])), 0.0
    for logits, labels in batches:
        for meter in meters:
            meter.update(logits, labels)
        rows = logits.flatten(end_dim=-2)
        zeros = torch.zeros(len(rows), dtype=torch.int32)
        keys = RowKeys(zeros)
        near = interpolate.score(cpu.sketch(rows, zeros), keys, betas, zeros < 0).confidence
        true = cpu.score(Predictions(rows), keys, betas).confidence
        worst = max(worst, float((near - true).abs().max()))
    found, exact = (meter.compute().metrics for meter in meters)
    off = found.with_columns((pl.col("value") - exact["value"]).abs())
    largest = dict(off.group_by("metric").agg(pl.max("value")).rows())
    return {"rows": exact["n"][0], "a confidence": worst} | {name: largest[name] for name in AIMS}


def main() -> int:
    pages, aims, table = read_sizes(__doc__, pages=99).pages, Aims(), []
    warnings.simplefilter("ignore")
    torch.manual_seed(0)
    texts = language_model.paragraphs(list(map(str, sorted(ROOT.glob("docs/*.md"))[:pages])))
    cases = {
        "distilgpt2": lambda: language_model.predictions(texts),
        "1,000 normal logits, T = 1.6": lambda: labelled(3 * torch.randn(20_000, 1000), 1.6),
        "the same, T = 7": lambda: labelled(3 * torch.randn(20_000, 1000), 7),
        "two peaks over 128,000 equal logits": lambda: labelled(two_peaks(2000, 128_000), 1.3),
    }
    for name, batches in cases.items():
        found = errors(batches())
        table.append(
            {"logits": name}
            | {k: f"{v:,}" if k == "rows" else f"{v:.0e}" for k, v in found.items()}
        )
        for metric, aim in AIMS.items():
            aims.at_most(f"{name}: {metric}", found[metric], aim)
    print(markdown(pl.DataFrame(table), 0))
    return aims.status


if __name__ == "__main__":
    sys.exit(main())
