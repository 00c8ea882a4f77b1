"""Check and time each kernel on a GPU, beside plain torch, torchmetrics and a copy; then a sweep.

    python -m speed.gpu [--device cuda:0] [--scale 1]

Kernels are timed by CUDA events, as medians, with their launchers' checks and allocations. It
needs about 45 GB of GPU memory; --scale 0.25 takes a quarter of the rows.
"""

import argparse
import os
import statistics
import sys
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import polars as pl
import pyarrow.parquet as pq
import torch
from polars.testing import assert_frame_equal
from torch import Tensor
from torch.testing import assert_close

import calsweep
from calsweep.data import devices
from calsweep.kernels import check, cuda
from calsweep.kernels.cuda import driver
from calsweep.kernels.cuda.softmax import DTYPES
from calsweep.kernels.interface import Summands
from calsweep.kernels.rows import Predictions, RowKeys, working_dtype
from calsweep.kernels.tables import DerivativeTables, ScoreTables
from common import peers
from common.files import write_logits
from common.report import Aims, hardware, markdown, medians
from speed import headline

# Classes and type, and the rows at full scale. The aims are for the first.
SHAPES = {
    (1000, torch.float32): 500_000,
    (10, torch.float32): 20_000_000,
    (100, torch.float32): 4_000_000,
    (1000, torch.bfloat16): 500_000,
    (1000, torch.float64): 250_000,
    (128_000, torch.float16): 4_000,
}
# The rows of whole jobs, by their classes. The aims are for the last of each.
JOBS = {1000: (1000, 500_000, 10_000_000), 10: (20_000_000, 200_000_000)}
ROWS, RESAMPLES, BUCKETS, REPEATS = 10_000_000, 1000, 2048, 11


def milliseconds(work: Callable[[], object]) -> float:
    times = []
    for _ in range(1 + REPEATS):
        start, stop = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        start.record()
        work()
        stop.record()
        stop.synchronize()
        times.append(start.elapsed_time(stop))
    return statistics.median(times[1:])


def torch_score(logits: Tensor, labels: Tensor) -> tuple[Tensor, ...]:
    logs = logits.log_softmax(1, dtype=working_dtype(logits.dtype))
    probabilities, of_label = logs.exp(), logs.gather(1, labels[:, None])[:, 0]
    confidence, top = probabilities.max(1)
    return (
        confidence,
        -of_label,
        probabilities.square().sum(1) - 2 * of_label.exp() + 1,
        top == labels,
    )


def torch_derivatives(logits: Tensor, labels: Tensor) -> Tensor:
    """Sum the NLL's first two derivatives, where the kernel gives four."""
    probabilities = logits.softmax(1, dtype=working_dtype(logits.dtype))
    mean = (probabilities * logits).sum(1)
    slope = mean - logits.gather(1, labels[:, None])[:, 0]
    curvature = (probabilities * logits.to(probabilities.dtype).square()).sum(1) - mean.square()
    return torch.stack([slope.double().sum(), curvature.double().sum()])


def softmax_kernels(
    rows: int, classes: int, dtype: torch.dtype, device: torch.device
) -> dict[str, object]:
    logits = torch.randn((rows, classes), device=device).mul_(3).to(dtype)
    labels = torch.randint(classes, (rows,), device=device)
    one = torch.ones((1, 1), dtype=torch.float64, device=device)
    arguments = Predictions(logits), RowKeys(labels.int()), one
    found = cuda.score(*arguments)
    ours = found.confidence, found.nll, found.brier
    for column, theirs in zip(ours, torch_score(logits, labels), strict=False):
        assert_close(column[0].to(theirs.dtype), theirs, rtol=1e-4, atol=1e-4)
    empty = partial(headline.empty_tables, device=device, rows=rows, buckets=BUCKETS)
    of_scores = empty(ScoreTables, cuts=[np.arange(1, peers.BINS) / peers.BINS])
    of_derivatives = empty(DerivativeTables, groups=1, betas=1)
    cuda.sum_derivatives(*arguments, of_derivatives)
    sums = torch.from_numpy(of_derivatives.groups.read()[0].terms[0, 2:4])
    assert_close(sums, torch_derivatives(logits, labels).cpu(), rtol=1e-3, atol=0)

    copy = milliseconds(partial(torch.empty_like(logits).copy_, logits))
    scores = milliseconds(partial(cuda.sum_scores, *arguments, of_scores))
    derivatives = milliseconds(partial(cuda.sum_derivatives, *arguments, of_derivatives))
    ece = milliseconds(partial(headline.kernel_ece, logits, labels.int(), BUCKETS))
    return {
        "logits": f"{rows:,} × {classes:,} {dtype}",
        "copy GB/s": 2 * logits.nbytes / copy / 1e6,  # it reads and writes each byte
        "scores / copy": copy / scores / 2,
        "derivatives / copy": copy / derivatives / 2,
        "scores × torch": milliseconds(partial(torch_score, logits, labels)) / scores,
        "derivatives × torch": milliseconds(partial(torch_derivatives, logits, labels))
        / derivatives,
        "ECE × torchmetrics": milliseconds(partial(peers.ece, logits, labels)) / ece,
    }


def whole_job(rows: int, classes: int, copy: float, device: torch.device) -> dict[str, object]:
    """Time `evaluate` on tensors that are on the card. `copy` is its bandwidth, in GB/s."""
    logits = torch.randn((rows, classes), device=device).mul_(3)
    labels = torch.randint(classes, (rows,), device=device)
    labels[::2] = logits.argmax(1)[::2]
    job = milliseconds(partial(calsweep.evaluate, logits, labels, ["calibrators=none"]))
    return {
        "rows": rows,
        "classes": classes,
        "ms": job,
        "/ copy": logits.nbytes / job / 1e6 / copy,
        "billion rows/s": rows / job / 1e6,
        "cross-fitted, ms": milliseconds(partial(calsweep.evaluate, logits, labels)),
    }


def sum_kernels(rows: int, device: torch.device, aims: Aims) -> None:
    confidence = torch.rand(rows, dtype=torch.float64, device=device)
    cuts = torch.arange(1, peers.BINS, dtype=torch.float64, device=device) / peers.BINS
    summands = Summands([confidence, torch.rand_like(confidence) < confidence], None, cuts)
    units = torch.arange(rows, device=device)
    by_row = torch.stack([torch.ones_like(confidence), confidence, summands.columns[1].double()])
    slots = (torch.bucketize(confidence, cuts) * BUCKETS + units % BUCKETS).int()
    sums = cuda.sum_rows(by_row.T, slots, peers.BINS * BUCKETS).T.reshape(3, peers.BINS, BUCKETS)
    exact = cuda.resample_rows(summands, units % BUCKETS, 0, RESAMPLES)
    assert_close(exact, cuda.resample(sums, torch.arange(BUCKETS, device=device), 0, RESAMPLES))

    def torch_replicates(terms: Tensor, count: int) -> Tensor:
        return terms @ terms.new_empty((terms.shape[-1], count)).exponential_()

    pairs = {
        "resample": (
            partial(cuda.resample, sums, torch.arange(BUCKETS, device=device), 0, RESAMPLES),
            partial(torch_replicates, sums, RESAMPLES),
        ),
        "resample_rows (torch without bins)": (
            partial(cuda.resample_rows, summands, units, 0, RESAMPLES),
            lambda: [torch_replicates(by_row, 50) for _ in range(RESAMPLES // 50)],
        ),
    }
    times = [(name, *map(milliseconds, pair)) for name, pair in pairs.items()]
    print(f"{rows:,} rows, {RESAMPLES:,} resamples")
    print(markdown(pl.DataFrame(times, ["kernel", "ms", "plain torch ms"], orient="row"), 2))
    aims.at_most(
        "seconds for the exact bootstrap (on an H100)", times[-1][1] / 1000, 0.2 * rows / ROWS
    )


def whole_sweep(rows: int, device: torch.device) -> None:
    with tempfile.TemporaryDirectory() as folder:
        path = write_logits(
            Path(folder, "headline.parquet"), rows, headline.CLASSES, min(rows, headline.GROUP_ROWS)
        )
        runs = {
            str(each): partial(
                calsweep.run, path, Path(folder, "out"), [f"device={each}", "resume=false"]
            )
            for each in (device, "cpu")
        }
        assert_frame_equal(*(run().metrics for run in runs.values()), rel_tol=1e-4, abs_tol=1e-4)
        frame = pl.read_parquet(path)
        logits, labels = (frame[name].to_torch().to(device) for name in ("logits", "label"))
        others = {
            "iter_batches": partial(headline.decode, path),
            "cross-fitted, from tensors on the GPU": partial(calsweep.evaluate, logits, labels),
            "cross-fitted, from tensors on the CPU": partial(
                calsweep.evaluate, logits.cpu(), labels.cpu(), ["device=cpu"]
            ),
        }
        seconds = medians(runs | others, min(REPEATS, 5))
    print(f"The headline job, {rows:,} × {headline.CLASSES}")
    print(markdown(pl.DataFrame({"on": list(seconds), "seconds": list(seconds.values())}), 2))


def feed(rows: int, device: torch.device, aims: Aims) -> None:
    """Time a job on ten links to one warm file, of which the first 20% are fitted on."""
    speeds, each = [], max(5, rows // 10)
    with tempfile.TemporaryDirectory() as folder:
        table = pq.read_table(write_logits(Path(folder, "rows"), each, 1000, each // 5))
        for groups, codec in (25, "none"), (5, "none"), (5, "snappy"):
            source = Path(folder, f"{groups}-{codec}")
            shard = source.with_suffix(".parquet")
            pq.write_table(table, shard, max(1, each // groups), compression=codec)
            for number in range(10):
                part = source / f"copy={number}"
                part.mkdir(parents=True)  # copies side by side are refused
                os.link(shard, part / "rows.parquet")
            run = partial(calsweep.run, source, source.with_suffix(".out"))
            ways = {
                str(at): partial(run, [f"device={at}", "resume=false"]) for at in (device, "cpu")
            }
            size = 10 * shard.stat().st_size / 1e9
            layout = {"GB": size, "row group, MB": 100 * size / groups, "compression": codec}
            took = medians(ways, min(REPEATS, 3))
            speeds.append(layout | {f"GB/s on {at}": size / took[at] for at in ways})
    print("Warm files of 1,000 logits a row")
    print(markdown(pl.DataFrame(speeds), 1))
    aims.at_least("GB/s from a warm file", speeds[0][f"GB/s on {device}"], 20)


def main(arguments: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--scale", type=float, default=1.0)
    options, aims = parser.parse_args(arguments), Aims()
    try:
        device = devices.choose_device(options.device)
    except calsweep.InputError as error:
        parser.error(str(error))
    torch.cuda.set_device(device)
    print(f"{driver.card_name(device)} and {hardware()}, torch {torch.__version__}")
    if faults := [finding for finding in check.check(device, DTYPES) if not finding.holds]:
        sys.exit(f"The kernels differ from the CPU's: {faults}")

    def scaled(rows: int) -> int:
        return max(10, int(rows * options.scale))

    table = pl.DataFrame(
        [softmax_kernels(scaled(rows), *shape, device) for shape, rows in SHAPES.items()]
    )
    print("/ copy: the share of the copy's bandwidth, counting only the logits. ×: times as fast.")
    print(markdown(table, 2))
    for column, aim in {
        "scores / copy": 0.7,
        "derivatives / copy": 0.7,
        "ECE × torchmetrics": 5,
    }.items():
        aims.at_least(column, table[column][0], aim)
    halves = table.filter(pl.col("logits").str.ends_with("bfloat16"))
    aims.at_least("scores / copy in bfloat16", halves["scores / copy"][0], 0.8)
    sizes = [(scaled(rows), classes) for classes, every in JOBS.items() for rows in every]
    jobs = pl.DataFrame([whole_job(*size, table["copy GB/s"][0], device) for size in sizes])
    print("The whole job is `evaluate` with nothing to fit, on tensors that are on the card.")
    print(markdown(jobs, 2))
    aims.at_least("whole job / copy", jobs.filter(classes=1000)["/ copy"][-1], 0.5)
    aims.at_least("billion rows a second at 10 classes", jobs["billion rows/s"][-1], 1)
    sum_kernels(scaled(ROWS), device, aims)
    whole_sweep(scaled(2_000_000), device)
    feed(scaled(2_500_000), device, aims)
    return aims.status


if __name__ == "__main__":
    sys.exit(main())
