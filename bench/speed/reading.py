"""The whole job on five files, beside reading each with polars and reading its bare bytes.

    python -m speed.reading [--percent 100]

The first 20% of the rows are fitted on. Files are warm, and all take turns. The same job on a table
in memory shows how much of the time no reader can save.
"""

import json
import sys
import tempfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import numpy as np
import polars as pl
import pyarrow.parquet as pq

from calsweep import evaluate
from common.files import write_logits
from common.report import Aims, hardware, markdown, medians, read_sizes
from speed.headline import CLASSES, GROUP_ROWS, run


def files(path: Path, percent: int) -> Iterator[tuple[str, float]]:
    """Write each to the path in turn, and give its name and its aim."""
    write_logits(path, 20_000 * percent, CLASSES, GROUP_ROWS)
    yield "the headline file, uncompressed", 2
    pq.write_table(pq.read_table(path), path)
    yield "the same, as pyarrow saves it (Snappy)", 2
    pl.read_parquet(path).write_parquet(path)
    yield "the same, as polars saves it (zstd)", 2
    write_logits(path, 5000 * percent, CLASSES, 500 * percent, dtype=np.float16)
    pq.write_table(pq.read_table(path), path)
    yield "500,000 × 100 float16, as pyarrow saves it", 2.5
    write_logits(path, 200_000 * percent, 4, 10_000 * percent)
    yield "20,000,000 × 4, uncompressed", 2


def read_bytes(path: Path) -> None:
    buffer = bytearray(16 << 20)
    with path.open("rb", buffering=0) as file:
        while file.readinto(buffer):
            pass


def main() -> int:
    percent, aims, table = read_sizes(__doc__, percent=100).percent, Aims(), []
    print(f"{percent}% of the rows, on {hardware()}")
    with tempfile.TemporaryDirectory() as folder:
        path, out = Path(folder, "a.parquet"), Path(folder, "out")
        for name, aim in files(path, percent):
            ways = {"polars": pl.read_parquet, "bytes": read_bytes}
            ours, *others, in_memory = medians(
                {"calsweep": partial(run, path, out)}
                | {way: partial(read, path) for way, read in ways.items()}
                | {
                    "in memory": partial(
                        evaluate, None, None, "device=cpu", data=pq.read_table(path)
                    )
                },
                5,
            ).values()
            (versions,) = pl.read_parquet(out / "jobs")["versions"]
            assert json.loads(versions)["decoder"] == "pages"
            table.append((name, ours, in_memory, *others, *(ours / other for other in others)))
            aims.at_most(f"{name}, over polars' read", ours / others[0], aim)
    names = ["file", "calsweep", "in memory", "polars", "bytes", "× polars", "× bytes"]
    print(markdown(pl.DataFrame(table, names, orient="row"), 2))
    return aims.status


if __name__ == "__main__":
    sys.exit(main())
