"""Whole jobs in turns with an earlier revision, beside polars' read and a plain read of the bytes.

    python -m speed.fused [--revision 246ce80] [--percent 100] [--only WORDS]

It needs the git history. Each revision runs in a warm process of its own, and their figures must
agree. Times are medians of 5, on warm files.
"""

import argparse
import contextlib
import io
import json
import os
import subprocess
import sys
import tarfile
import tempfile
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import polars as pl
import pyarrow.parquet as pq

from common.files import write_logits
from common.report import Aims, hardware, markdown, medians
from speed.reading import read_bytes

ROOT = Path(__file__).resolve().parents[2]
SHAPES = {4: (20_000_000, 1_000_000), 100: (2_000_000, 100_000), 1000: (200_000, 10_000)}
NO_SPLIT, NO_ID = "split.column=null", "data.id=null"

WORKER = """
import json, sys, warnings, calsweep
warnings.simplefilter("ignore")
for line in sys.stdin:
    path, out, *settings = json.loads(line)
    metrics = calsweep.run(path, out, ["device=cpu", "resume=false", *settings]).metrics
    print(json.dumps(metrics.select("value", "ci_low", "ci_high").rows()), flush=True)
"""


class Job(NamedTuple):
    file: str
    name: str
    settings: list[str]
    aim: float | None  # times as fast


JOBS = [
    Job("4", "20% to fit on", [], 2.5),
    Job("4", "no split column", [NO_SPLIT], 2.5),
    Job("4", "nothing fitted", [NO_SPLIT, "calibrators=none"], None),
    Job("shuffled", "20% to fit on, all over the file", [], None),
    Job("100", "20% to fit on", [], 1.5),
    Job("100", "no split column", [NO_SPLIT], 2),
    Job("100", "20% to fit on, 40 binnings", ["sweep=bins"], None),
    Job("1000", "20% to fit on", [], None),
    Job("1000", "no split column", [NO_SPLIT], 2),
    Job("keyed", "no split column", [NO_ID], None),
    Job("keyed", "the same with `data.id`, in order", ["data.id=id"], 3),
    Job("keyed", "with `data.id`, three rows each, shuffled", ["data.id=question"], 3),
    Job("keyed", "with `auroc`", [NO_ID, "metrics=[ece,auroc]"], 3),
    Job("keyed", "with equal-mass bins", [NO_ID, "binning.scheme=mass"], 3),
]


def write(name: str, folder: Path, percent: int) -> tuple[Path, str]:
    """A job's file, and its shape in words."""
    classes = int(name) if name.isdigit() else 4
    rows, group_rows = (size * percent // 100 for size in SHAPES[classes])
    rows, path = rows // 4 if name == "keyed" else rows, folder / f"{name}.parquet"
    if not path.exists():
        write_logits(path, rows, classes, group_rows, shuffled=name == "shuffled")
        if name == "keyed":
            questions = np.random.default_rng(0).permutation(rows) // 3
            table = pq.read_table(path).drop_columns("split").append_column("id", [np.arange(rows)])
            table = table.append_column("question", [questions])
            pq.write_table(table, path, row_group_size=group_rows, compression="none")
    return path, f"{rows:,} × {classes:,}"


@contextlib.contextmanager
def worker(tree: Path) -> Iterator[Callable[..., np.ndarray]]:
    """Gives a function that runs a job on the code in this tree, and returns its figures."""
    environment = os.environ | {"PYTHONPATH": str(tree / "src")}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(
        [sys.executable, "-c", WORKER], env=environment, text=True, **pipes
    ) as it:

        def run(*words: object) -> np.ndarray:
            print(json.dumps(list(map(str, words))), file=it.stdin, flush=True)
            return np.array(json.loads(it.stdout.readline()), float)

        yield run


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--revision", default="246ce80")
    parser.add_argument("--percent", type=int, default=100)
    parser.add_argument("--only", default="", help="the jobs whose file and name have these words")
    options, aims, table = parser.parse_args(), Aims(), []
    archive = subprocess.check_output(["git", "archive", options.revision], cwd=ROOT)
    print(f"On {hardware()}")
    with tempfile.TemporaryDirectory() as name, contextlib.ExitStack() as stack:
        folder = Path(name)
        with tarfile.open(fileobj=io.BytesIO(archive)) as files:
            files.extractall(folder / "earlier", filter="tar")
        ours, theirs = (stack.enter_context(worker(tree)) for tree in (ROOT, folder / "earlier"))
        for job in (job for job in JOBS if options.only in f"{job.file} {job.name}"):
            path, shape = write(job.file, folder, options.percent)
            runs = {
                side: partial(run, path, folder / f"{side} {len(table)}", *job.settings)
                for side, run in {"calsweep": ours, options.revision: theirs}.items()
            }
            np.testing.assert_allclose(*(run() for run in runs.values()), rtol=0, atol=1e-5)
            reads = {"polars": partial(pl.read_parquet, path), "bytes": partial(read_bytes, path)}
            seconds = medians(runs | reads, 5)
            gain = seconds[options.revision] / seconds["calsweep"]
            ratios = {"times as fast": gain, "× polars": seconds["calsweep"] / seconds["polars"]}
            table.append({"logits": shape, "job": job.name} | seconds | ratios)
            if job.aim:
                aims.at_least(f"{shape}, {job.name}", gain, job.aim)
    print(markdown(pl.DataFrame(table), 2))
    return aims.status


if __name__ == "__main__":
    sys.exit(main())
