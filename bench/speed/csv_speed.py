"""A large CSV, beside what polars takes just to read it.

python -m speed.csv_speed [--rows 10000000]
"""

import sys
import tempfile
from functools import partial
from pathlib import Path

import numpy as np
import polars as pl

from common.files import FIT_SHARE, logits_and_labels
from common.report import Aims, hardware, markdown, medians, read_sizes
from speed.headline import run


def tables(rows: int) -> dict[str, tuple[pl.DataFrame, list[str]]]:
    rng = np.random.default_rng(0)
    (logits, label), chance = logits_and_labels(rows, 4, rng), rng.uniform(0.5, 1, rows)
    split = pl.Series("split", ["test", "val"]).gather(1 * (np.arange(rows) < FIT_SHARE * rows))
    classes = pl.DataFrame(logits, [f"logit_{number}" for number in range(4)])
    stated = pl.DataFrame(
        {"id": range(rows), "confidence": chance, "correct": rng.random(rows) < chance}
    )
    return {
        "4 logits, label, split": (
            classes.with_columns(split, label=label),
            ["data.logits=logit_*"],
        ),
        "id, confidence, correct, split": (stated.with_columns(split), []),
        "the same with no split, cross-fitted": (stated, []),
    }


def main() -> int:
    rows, aims, found = read_sizes(__doc__, rows=10_000_000).rows, Aims(), []
    print(f"{rows:,} rows on {hardware()}")
    with tempfile.TemporaryDirectory() as folder:
        for name, (table, settings) in tables(rows).items():
            path = Path(folder, "rows.csv")
            table.write_csv(path)
            job = partial(run, path, Path(folder, "out"), *settings)
            bare = partial(job, "sweep=quick", "split.column=null")
            seconds = medians(
                {"polars": partial(pl.read_csv, path), "quick": bare, "default": job}, 3
            )
            found.append(
                {"columns": name} | seconds | {"ratio": seconds["default"] / seconds["polars"]}
            )
            aims.at_most(f"{name}: the default job over polars", found[-1]["ratio"], 3)
    print(markdown(pl.DataFrame(found), 2))
    return aims.status


if __name__ == "__main__":
    sys.exit(main())
