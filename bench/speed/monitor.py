"""The study `monitor` on a year's log, beside the same job without it.

    python -m speed.monitor [--rows 100000000]

The log has a file a day, with timestamps and 10 slices. `shuffled` has the same number of rows in
as many files, each with times from the whole year.
"""

import sys
import tempfile
import warnings
from functools import partial
from pathlib import Path

import numpy as np
import polars as pl

from common.report import Aims, hardware, markdown, medians, read_sizes
from speed import headline

DAYS, SLICES, DAY = 365, 10, 86_400_000_000
MONITOR = "studies=monitor", "data.time=time"
JOBS = {
    "by default": (),
    "calibrators=none": ("calibrators=none",),
    "calibrators=none, with a gate": ("calibrators=none", "gate.epsilon=0.05"),
}


def write(folder: Path, rows: int, is_shuffled: bool) -> Path:
    rng, regions = np.random.default_rng(0), pl.Series([f"region {n}" for n in range(SLICES)])
    folder.mkdir()
    for day in range(DAYS):
        size = rows // DAYS
        times = np.sort(rng.integers(0, DAY, size)) + day * DAY
        times = rng.integers(0, DAYS * DAY, size) if is_shuffled else times
        confidence = rng.uniform(0.3, 1, size).astype(np.float32)
        columns = {
            "time": np.datetime64("2026-01-01", "us") + times.view("m8[us]"),
            "confidence": confidence,
            "correct": rng.random(size) < confidence - 0.01,
            "region": regions.gather(rng.integers(0, SLICES, size)),
        }
        pl.DataFrame(columns).write_parquet(folder / f"{day:03}.parquet")
    return folder


def main() -> int:
    rows, aims, table = read_sizes(__doc__, rows=100_000_000).rows, Aims(), []
    print(f"{rows:,} confidences in {DAYS} days and {SLICES} slices, on {hardware()}")
    for order in "by day", "shuffled":
        with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings(action="ignore"):
            log = write(Path(folder, "log"), rows, order == "shuffled")
            run = partial(headline.run, log, Path(folder, "out"), "slices=region")
            for name, settings in JOBS.items():
                both = {"plain": partial(run, *settings), "with": partial(run, *settings, *MONITOR)}
                plain, monitored = medians(both, 3).values()
                table.append((order, name, plain, monitored, monitored / plain))
    columns = ["rows", "job", "without, s", "with the study, s", "ratio"]
    print(markdown(pl.DataFrame(table, columns, orient="row"), 2))
    for order, name, *_, ratio in table:
        aims.at_most(f"with the study over without, {order}, {name}", ratio, 2)
    return aims.status


if __name__ == "__main__":
    sys.exit(main())
