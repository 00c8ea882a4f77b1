"""The whole job with vector scaling, cross-fitted, beside the same with a temperature.

python -m speed.vector_speed [--rows 25000]
"""

import sys
from functools import partial

import numpy as np
import polars as pl

import calsweep
from common.files import logits_and_labels
from common.report import Aims, hardware, markdown, medians, read_sizes, with_peak


def main() -> int:
    most_rows, aims, table = read_sizes(__doc__, rows=25_000).rows, Aims(), []
    print(f"On {hardware()}")
    for rows, classes, aim in (2000, 100, 1), (most_rows, 1000, 60):
        arrays = logits_and_labels(rows, classes, np.random.default_rng(0))
        jobs = {
            name: partial(calsweep.evaluate, *arrays, [f"calibrators={name}", "device=cpu"])
            for name in ("vector", "temperature")
        }
        seconds = medians(jobs, 5) if aim == 1 else {}  # which also compiles
        results = {name: with_peak(job) for name, job in jobs.items()}
        assert results["vector"][0].calibrators["converged"].all()
        seconds = seconds or {name: took for name, (_, took, _) in results.items()}
        table.append({"logits": f"{rows:,} × {classes:,}"} | seconds)
        aims.at_most(f"seconds for {table[-1]['logits']}", seconds["vector"], aim)
    ratio = pl.col("vector") / pl.col("temperature")
    print(markdown(pl.DataFrame(table).with_columns(ratio=ratio), 2))
    return aims.status


if __name__ == "__main__":
    sys.exit(main())
