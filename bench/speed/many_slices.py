"""The default job on rows in 1,000 slices or models, beside the same rows in one. Linux only.

    python -m speed.many_slices [--rows 200000]

Then the most slices that a job may have, on five times the rows, in a process of its own. Its peak
is that of the whole process, imports included.
"""

import sys
import tempfile
from functools import partial
from pathlib import Path

import polars as pl

from calsweep.core import limits
from common.files import write_logits
from common.report import (
    Aims,
    hardware,
    in_new_process,
    markdown,
    medians,
    megabytes,
    read_sizes,
    with_peak,
)
from speed.headline import run

WAYS = {"one": [], "1,000 slices": ["slices=group"], "1,000 models": ["data.by=group"]}


def job(path: Path, *overrides: str) -> None:
    run(path, Path(tempfile.mkdtemp(dir=path.parent)), "split.column=null", *overrides)


def most_slices(path: Path) -> tuple[float, float]:
    _, seconds, _ = with_peak(partial(job, path, "slices=group"))
    return seconds, megabytes("VmHWM") / 1000


def main() -> int:
    rows, aims, table = read_sizes(__doc__, rows=200_000).rows, Aims(), []
    print(f"{rows:,} rows, cross-fitted, on {hardware()}")
    with tempfile.TemporaryDirectory() as folder:
        for classes in 10, 100:
            path = write_logits(Path(folder, "a.parquet"), rows, classes, rows, groups=1000)
            seconds = medians({name: partial(job, path, *way) for name, way in WAYS.items()}, 5)
            ratios = {f"{name} ×": seconds[name] / seconds["one"] for name in list(WAYS)[1:]}
            table.append({"classes": classes} | seconds | ratios)
            for name, ratio in ratios.items():
                aims.at_most(f"{classes} classes, {name}", ratio, 10)
        print(markdown(pl.DataFrame(table), 2))
        path = write_logits(Path(folder, "b.parquet"), 5 * rows, 10, rows, groups=limits.SLICES - 1)
        seconds, gigabytes = in_new_process(most_slices, path)
    print(f"{5 * rows:,} × 10 logits in {limits.SLICES:,} slices: {seconds:.0f} s")
    aims.at_most("their peak in GB", gigabytes, 4)
    return aims.status


if __name__ == "__main__":
    sys.exit(main())
