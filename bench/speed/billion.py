"""A billion rows in 10 slices with temperature scaling, beside a tenth of them. Linux only.

    python -m speed.billion [--millions 1000]

The source is a folder of links to one file of 5 million × 4 logits, so it needs little disk, and
its figures can be checked against that file's. Every setting but `slices` is the default. Memory is
what the peak of a process of its own adds, once a small file has run.
"""

import os
import sys
import tempfile
from pathlib import Path

import numpy as np
import polars as pl

from common.files import write_logits
from common.report import Aims, hardware, in_new_process, markdown, read_sizes, with_peak
from speed.headline import run

SHARD_ROWS, CLASSES, SLICES = 5_000_000, 4, 10


def measure(small: Path, source: Path) -> tuple[pl.DataFrame, float, float]:
    def job(path: Path) -> pl.DataFrame:
        return run(path, path.with_name(f"{path.stem}.out"), "slices=group").metrics

    job(small)
    return with_peak(lambda: job(source))


def main() -> int:
    millions, aims, table = read_sizes(__doc__, millions=1000).millions, Aims(), []
    with tempfile.TemporaryDirectory() as folder:
        small, shard = (
            write_logits(Path(folder, f"{n}.parquet"), n, CLASSES, n // 5, True, groups=SLICES)
            for n in (100_000, SHARD_ROWS)
        )
        of_shard, _, _ = measure(small, shard)
        for rows in millions * 10**5, millions * 10**6:
            source = Path(folder, f"links{rows}")
            source.mkdir()
            for number in range(rows // SHARD_ROWS):
                part = source / f"copy={number}"
                part.mkdir()  # copies side by side are refused
                os.link(shard, part / "rows.parquet")
            metrics, seconds, added = in_new_process(measure, small, source)
            np.testing.assert_allclose(metrics["value"], of_shard["value"], atol=1e-6)
            table.append({"rows": f"{rows:,}", "seconds": seconds, "MB added": added})
    print(f"On {hardware()}\n{markdown(pl.DataFrame(table), 0)}")
    tenth, whole = table
    aims.at_most("MB added", whole["MB added"], 500)
    aims.at_most(
        "time at ten times the rows", whole["seconds"] / tenth["seconds"], 11
    )  # 10, and noise
    return aims.status


if __name__ == "__main__":
    sys.exit(main())
