"""The study discover over 20 columns, beside the default job.

python -m speed.discovery_speed [--rows 10000000]
"""

import sys
import tempfile
import warnings
from functools import partial
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq

import calsweep
from common.files import write_logits
from common.report import Aims, hardware, medians, read_sizes
from simulations.discovery import USELESS, features

CLASSES = 10


def seconds(rows: int, folder: str) -> dict[str, float]:
    path, rng = Path(folder, "wide.parquet"), np.random.default_rng(0)
    table = pq.read_table(write_logits(path, rows, CLASSES, min(rows, 250_000)))
    columns = features(rng, len(table), USELESS - 2).to_arrow()
    for name in columns.column_names:
        table = table.append_column(name, columns[name])
    pq.write_table(table, path, row_group_size=250_000)
    search = "sweep=discover", f"discover.columns=[{','.join(columns.column_names)}]"
    del table, columns
    run = partial(calsweep.run, path, Path(folder, "out"))
    usual = ["device=cpu", "resume=false"]
    return medians({"default": partial(run, usual), "discover": partial(run, [*usual, *search])}, 3)


def main() -> int:
    rows, aims = read_sizes(__doc__, rows=10_000_000).rows, Aims()
    with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings(action="ignore"):
        found = seconds(rows, folder)
    print(f"{rows:,} × {CLASSES} logits on {hardware()}, in seconds: {found}")
    aims.at_most("discovery over the default job", found["discover"] / found["default"], 5)
    return aims.status


if __name__ == "__main__":
    sys.exit(main())
