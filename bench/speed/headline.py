"""calsweep beside its peers in one run, once their answers are seen to agree.

    python -m speed.headline [--rows 2000000]

Times are medians of runs that take turns, so that a busy moment costs both sides alike.
"""

import os
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl
import pyarrow.parquet as pq
import torch

import calsweep
from calsweep import kernels
from calsweep.core.arrays import send
from calsweep.kernels import cpu, cuda
from calsweep.kernels.cpu.launch import in_parallel
from calsweep.kernels.rows import Predictions, RowKeys
from calsweep.kernels.tables import Layout, ScoreTables
from common import by_hand, peers
from common.files import logits_and_labels, write_logits
from common.report import Aims, hardware, markdown, medians, read_sizes

CLASSES, GROUP_ROWS = 100, 40_000
KERNEL_AIMS = {2: 8, 4: 8, 10: 8, 100: 12, 1000: 12}
_PEER_RESAMPLES = 50


def run(path: Path, out: Path, *overrides: str) -> calsweep.Results:
    return calsweep.run(path, out, ["device=cpu", "resume=false", *overrides])


def decode(path: Path, batch_size: int = 65_536, **options: object) -> None:
    for _ in pq.ParquetFile(path, **options).iter_batches(batch_size):
        pass


def check_agreement(metrics: pl.DataFrame, theirs: peers.Answer) -> None:
    eces, temperature = (
        metrics.filter(metric="ece"),
        metrics.filter(metric="temperature")["value"].item(),
    )
    print(
        f"T {temperature:.5f} and {theirs.temperature:.5f}; "
        f"ECE {np.round(eces['value'].to_list(), 5)} and {np.round(theirs.eces, 5)}"
    )
    # The peers work in float32, and their standard errors come from few resamples.
    np.testing.assert_allclose(temperature, theirs.temperature, rtol=2e-3)
    np.testing.assert_allclose(eces["value"], theirs.eces, atol=1e-3)
    np.testing.assert_allclose(eces["stderr"], theirs.stderrs, rtol=0.5)


def whole_job(path: Path, shuffled: Path, out: Path, aims: Aims) -> None:
    theirs = peers.headline(path, _PEER_RESAMPLES)
    check_agreement(run(path, out / "check").metrics, theirs)
    np.testing.assert_allclose(by_hand.headline(path)[0], theirs.eces, atol=1e-3)
    ours, forty = "calsweep", "calsweep, 40 binnings"
    mixed = "calsweep, fit rows spread over the file"
    seconds = medians(
        {
            ours: lambda: run(path, out / "one"),
            forty: lambda: run(path, out / "forty", "sweep=bins"),
            mixed: lambda: run(shuffled, out / "shuffled"),
            "polars, numpy and torch, by hand": lambda: by_hand.headline(path),
        },
        5,
    )
    seconds["the peers' pipeline"] = total = sum(theirs.seconds.values())
    seconds |= {f"of which {name}": part for name, part in theirs.seconds.items()}
    table = pl.DataFrame({"work": list(seconds), "seconds": list(seconds.values())})
    print(f"scipy's time is scaled from {_PEER_RESAMPLES} resamples to {peers.RESAMPLES:,}.")
    print(markdown(table.with_columns(ratio=pl.col("seconds") / seconds[ours]), 2))
    aims.at_least("times as fast as the peers", total / seconds[ours], 150)
    aims.at_most("40 binnings over one", seconds[forty] / seconds[ours], 1.5)


def empty_tables(kind: Any, device: torch.device, rows: int, buckets: int, **options: Any) -> Any:
    """`ScoreTables` or `DerivativeTables` for one model, with no weights."""
    allocate: Any = partial(cpu.HostTables.empty, rows=rows)
    if device.type == "cuda":
        allocate = partial(cuda.CardTables.empty, device=device)
    layout = Layout((1,), buckets, 0, None)
    return kind.empty(layout, allocate, partial(send, device=device), **options)


def kernel_ece(logits: torch.Tensor, labels: torch.Tensor, buckets: int = 1) -> float:
    """Return the fused kernel's ECE, from int32 labels. On the CPU, threads share the rows."""
    device, cuts = logits.device, [np.arange(1, peers.BINS) / peers.BINS]
    one = torch.ones((1, 1), dtype=torch.float64, device=device)

    def bins(start: int, stop: int) -> np.ndarray:
        tables = empty_tables(ScoreTables, device, len(labels), buckets, cuts=cuts)
        given = Predictions(logits[start:stop]), RowKeys(labels[start:stop], start), one
        kernels.for_device(device).sum_scores(*given, tables)
        return tables.bins.read()[0].terms.reshape(peers.BINS, buckets, -1).sum(axis=1)

    parts = None if device.type == "cpu" else 1
    _, confidence, correct = sum(in_parallel(bins, len(labels), logits.shape[1], parts)).T
    return float(np.abs(confidence - correct).sum() / len(labels))


def score_kernel(logit_count: int, aims: Aims) -> None:
    rows = []
    for classes, aim in KERNEL_AIMS.items():
        arrays = logits_and_labels(logit_count // classes, classes, np.random.default_rng(0))
        batch = tuple(map(torch.from_numpy, arrays))
        some = [column[:100_000] for column in batch]  # on millions, torchmetrics' sums drift
        given = batch[0], batch[1].int()
        found = kernel_ece(*(column[:100_000] for column in given))
        np.testing.assert_allclose(found, peers.ece(*some), atol=1e-4)
        ours, theirs = medians(
            {"ours": partial(kernel_ece, *given), "theirs": partial(peers.ece, *batch)}
        ).values()
        speeds = (arrays[0].nbytes / seconds / 1e9 for seconds in (ours, theirs))
        rows.append((classes, len(arrays[1]), *speeds, theirs / ours))
        aims.at_least(f"times as fast as torchmetrics at {classes} classes", theirs / ours, aim)
    names = ["classes", "rows", "calsweep GB/s", "torchmetrics GB/s", "ratio"]
    print(markdown(pl.DataFrame(rows, names, orient="row"), 1))


def whole_command(path: Path, scratch: Path, aims: Aims) -> None:
    environment = os.environ | {"NUMBA_CACHE_DIR": str(scratch / "compiled")}
    environment.pop("PYTHONDONTWRITEBYTECODE", None)  # an install has its bytecode

    def python(*arguments: object) -> None:
        subprocess.run(
            [sys.executable, *map(str, arguments)], env=environment, check=True, capture_output=True
        )

    again = partial(python, "-m", "calsweep", "run", path, "device=cpu", "-o", scratch / "command")
    command = partial(again, "resume=false")
    start = time.perf_counter()
    command()
    seconds = {"the first run, which compiles": time.perf_counter() - start}
    others = {
        "a job that is skipped": again,
        "importing torch": partial(python, "-c", "import torch"),
        "--help": partial(python, "-m", "calsweep", "--help"),
    }
    seconds |= medians({"later runs": command, **others}, repeats=5)
    table = pl.DataFrame({"command": list(seconds), "seconds": list(seconds.values())})
    print(markdown(table.with_columns(ratio=pl.col("seconds") / seconds["importing torch"]), 2))
    aims.at_most("times torch's import", seconds["later runs"] / seconds["importing torch"], 1.4)


def main() -> int:
    rows, aims = read_sizes(__doc__, rows=2_000_000).rows, Aims()
    print(f"{rows:,} × {CLASSES} logits on {hardware()}")
    with tempfile.TemporaryDirectory() as folder:
        scratch = Path(folder)
        path = write_logits(scratch / "headline.parquet", rows, CLASSES, GROUP_ROWS)
        shuffled = write_logits(
            scratch / "shuffled.parquet", rows, CLASSES, GROUP_ROWS, shuffled=True
        )
        whole_job(path, shuffled, scratch, aims)
        score_kernel(rows * CLASSES // 4, aims)
        small = write_logits(scratch / "small.parquet", 10_000, 10, 10_000)
        whole_command(small, scratch, aims)
    return aims.status


if __name__ == "__main__":
    sys.exit(main())
