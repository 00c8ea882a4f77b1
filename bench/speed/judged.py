"""A job behind a judge, beside the same rows with every true label. Linux only.

    python -m speed.judged [--rows 10000000]

One row in a hundred has a true label. Memory is the peak that a job adds in a process of its own,
with no room for a cache, on the rows, and on 4 and 12 times as many. It should level off.
"""

import sys
import tempfile
import warnings
from functools import partial
from pathlib import Path

import numpy as np
import polars as pl

from common.report import Aims, hardware, in_new_process, markdown, medians, read_sizes
from speed import headline, memory

JUDGED = "data.correct=human", "data.judge=judge"
JOBS = {
    "by default": (),
    "calibrators=none": ("calibrators=none",),
    "calibrators=[none,temperature]": ("calibrators=[none,temperature]",),
    "with a gate, 20 slices and data.id": ("gate.epsilon=0.1", "slices=topic", "data.id=question"),
}
MOST_GROWTH_MB = 50


def write(path: Path, rows: int) -> Path:
    rng = np.random.default_rng(0)
    confidence, question = rng.uniform(0.3, 1, rows), np.arange(rows) // 4
    right = rng.random(rows) < confidence - 0.05
    columns = {
        "confidence": confidence,
        "correct": right,
        "judge": right ^ (rng.random(rows) < 0.1),
    }
    human = pl.when(pl.Series(rng.random(rows) < 0.01)).then("correct")
    frame = pl.DataFrame(columns | {"question": question, "topic": question % 20})
    frame.with_columns(human=human).write_parquet(path)
    return path


def main() -> int:
    rows, aims, table = read_sizes(__doc__, rows=10_000_000).rows, Aims(), []
    print(f"{rows:,} confidences on {hardware()}")
    with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings(action="ignore"):
        sizes = rows // 20, rows, 4 * rows, 12 * rows
        small, usual, *larger = (write(Path(folder, f"{n}.parquet"), n) for n in sizes)
        run = partial(headline.run, usual, Path(folder, "out"), "data.id=null")
        for name, settings in JOBS.items():
            both = {"plain": partial(run, *settings), "judged": partial(run, *settings, *JUDGED)}
            plain, judged = medians(both, 5).values()
            table.append((name, plain, judged, judged / plain))
        lean = [*JUDGED, "device=cpu", "data.id=null", "memory_gb=0"]
        added = [in_new_process(memory.measure, small, path, lean)[1] for path in (usual, *larger)]
    columns = ["job", "all labelled, s", "judged, s", "ratio"]
    print(markdown(pl.DataFrame(table, columns, orient="row"), 2))
    print("MB added on 1, 4 and 12 times the rows:", *(f"{mb:.0f}" for mb in added))
    aims.at_most("judged over all labelled", max(ratio for *_, ratio in table), 2)
    aims.at_most("MB more from 4 to 12 times the rows", added[2] - added[1], MOST_GROWTH_MB)
    return aims.status


if __name__ == "__main__":
    sys.exit(main())
