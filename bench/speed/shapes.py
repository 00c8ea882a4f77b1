"""Other shapes beside their decoding, at a tenth of the rows and at all of them. Linux only.

    python -m speed.shapes [--percent 100]

Each runs in a process of its own. Memory is what its peak adds once a small file has run, with
memory_gb=0. So nothing is kept, and the decodings of a fit row are counted in that run too.
"""

import sys
import tempfile
import warnings
from functools import partial
from pathlib import Path
from unittest import mock

import numpy as np
import polars as pl

from calsweep.data.passes import Passes
from common.files import write_logits
from common.report import Aims, hardware, in_new_process, markdown, medians, read_sizes, with_peak
from speed.headline import decode, run

WITHOUT_PLATT = "those confidences, without Platt scaling"
# Rows, classes, rows in a row group, and how they are stored.
SHAPES = {
    "50,000,000 × 4": (50_000_000, 4, 1_000_000, {}),
    "100,000 × 1,000, zstd": (100_000, 1000, 2000, {"compression": "zstd"}),
    "5,000 × 128,000, float16": (5000, 128_000, 50, {"dtype": np.float16}),
    "100,000,000 confidences": (100_000_000, 1, 1_000_000, {}),
    WITHOUT_PLATT: (100_000_000, 1, 1_000_000, {}),
}


def measure(small: Path, path: Path, batch_rows: int, settings: list[str]) -> dict[str, float]:
    warnings.simplefilter("ignore")
    job = partial(run, path, path.with_suffix(""), *settings)
    run(small, small.with_suffix(""), *settings)
    with mock.patch.object(Passes, "fold", autospec=True, side_effect=Passes.fold) as folds:
        _, _, added = with_peak(partial(job, "memory_gb=0"))
    streamed = partial(decode, path, batch_rows, pre_buffer=False, buffer_size=1 << 16)
    seconds = medians({"seconds": job, "decoding": streamed}, 3)
    ratio = seconds["seconds"] / seconds["decoding"]
    return seconds | {"ratio": ratio, "MB": added, "passes": folds.call_count}


def main() -> int:
    percent, aims, table = read_sizes(__doc__, percent=100).percent, Aims(), []
    print(f"On {hardware()}")
    for name, (rows, classes, group_rows, stored) in SHAPES.items():
        settings = ["calibrators=[none,temperature]"] if name == WITHOUT_PLATT else []
        with tempfile.TemporaryDirectory() as folder:
            small = write_logits(Path(folder, "small.parquet"), 50, classes, 50, **stored)
            found = []
            for size in rows * percent // 1000, rows * percent // 100:
                path = Path(folder, f"{size}.parquet")
                write_logits(path, size, classes, min(size, group_rows), **stored)
                batch_rows = max(1, 10**6 // classes)
                found.append(in_new_process(measure, small, path, batch_rows, settings))
        tenth, whole = found
        growth = {f"{key} ×": whole[key] / tenth[key] for key in ("seconds", "MB")}
        table.append({"shape": name} | whole | growth)
        aims.at_most(f"{name}: growth at ten times the rows", max(growth.values()), 10)
        aims.at_most(f"{name}: passes", whole["passes"], 3)
    print(markdown(pl.DataFrame(table), 2))
    return aims.status


if __name__ == "__main__":
    sys.exit(main())
