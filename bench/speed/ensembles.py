"""An ensemble's default job in each layout, beside that of one model with as many logits.

python -m speed.ensembles [--rows 200000] [--members 10] [--classes 100]
"""

import sys
import tempfile
from functools import partial
from pathlib import Path

import numpy as np
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq

import calsweep
from common.files import logits_and_labels
from common.report import Aims, hardware, in_new_process, markdown, medians, read_sizes, with_peak

MOST_RATIO, MOST_GROWTH, GROUP_VALUES = 1.5, 1.5, 1 << 23
# By layout: its path, and its settings.
LAYOUTS = {
    "one model": ("one.parquet", []),
    "an axis of members": ("axis.parquet", ["data.members=true"]),
    "a file for each member": ("files/{seed}.parquet", ["data.members=seed"]),
    "a row for each member": ("rows.parquet", ["data.members=seed"]),
}


def lists(values: np.ndarray) -> pa.Array:
    array = pa.array(values.ravel())
    for width in values.shape[:0:-1]:
        array = pa.FixedSizeListArray.from_arrays(array, width)
    return array


def write(path: Path, logits: np.ndarray, **columns: np.ndarray) -> None:
    table, rows = pa.table({"logits": lists(logits), **columns}), GROUP_VALUES // logits[0].size
    pq.write_table(table, path, row_group_size=rows, compression="none", use_dictionary=False)


def write_all(folder: Path, rows: int, members: int, classes: int) -> tuple[np.ndarray, np.ndarray]:
    rng = np.random.default_rng(0)
    centre, labels = map(np.asarray, logits_and_labels(rows, classes, rng))
    logits = rng.standard_normal((rows, members, classes), np.float32)
    logits += centre[:, None]
    flat, repeated = logits.reshape(-1, classes), labels.repeat(members)
    (folder / "files").mkdir(exist_ok=True)
    write(folder / "one.parquet", flat, label=repeated)
    write(folder / "axis.parquet", logits, label=labels)
    write(folder / "rows.parquet", flat, label=repeated, seed=np.tile(np.arange(members), rows))
    for member in range(members):
        write(folder / f"files/{member}.parquet", logits[:, member], label=labels)
    return logits, labels


def job(folder: Path, layout: str, *more: str) -> None:
    path, settings = LAYOUTS[layout]
    calsweep.run(
        str(folder / path), folder / layout, [*settings, *more, "device=cpu", "resume=false"]
    )


def seconds_of(folder: Path, layout: str) -> float:
    """Time one layout alone. In turns with the others, one model's job pays for their pages."""
    return medians({layout: partial(job, folder, layout)})[layout]


def peak_of(folder: Path, layout: str) -> float:
    """Give the megabytes that a job adds to a warm process, with no cache of its rows."""
    calsweep.evaluate(
        np.eye(3, dtype=np.float32)[:, None], [0, 1, 2], ["data.members=true", "calibrators=none"]
    )
    return with_peak(partial(job, folder, layout, "memory_gb=0"))[2]


def main() -> int:
    sizes, aims = read_sizes(__doc__, rows=200_000, members=10, classes=100), Aims()
    print(f"On {hardware()}, {sizes.members} members of {sizes.rows:,} × {sizes.classes}:")
    with tempfile.TemporaryDirectory() as name:
        folder, peaks = Path(name), []
        for rows in 3 * sizes.rows, sizes.rows:
            logits, labels = write_all(folder, rows, sizes.members, sizes.classes)
            peaks.append([in_new_process(peak_of, folder, layout) for layout in LAYOUTS])
        seconds = {layout: in_new_process(seconds_of, folder, layout) for layout in LAYOUTS}
    flat = logits.reshape(-1, sizes.classes), labels.repeat(sizes.members)
    in_memory = medians(
        {
            "one": partial(calsweep.evaluate, *flat, ["device=cpu"]),
            "all": partial(calsweep.evaluate, logits, labels, ["device=cpu", "data.members=true"]),
        }
    )
    table = pl.DataFrame({"layout": list(LAYOUTS), "seconds": seconds.values()})
    table = table.with_columns(ratio=pl.col("seconds") / seconds["one model"])
    table = table.hstack(pl.DataFrame({"MB": peaks[1], "MB at 3 times the rows": peaks[0]}))
    print(markdown(table, 2))
    for layout, _, ratio, fewer, more in table.rows()[1:]:
        aims.at_most(f"{layout}, over one model", ratio, MOST_RATIO)
        aims.at_most(f"{layout}, memory at 3 times the rows", more / fewer, MOST_GROWTH)
    aims.at_most("a tensor, over one model's", in_memory["all"] / in_memory["one"], MOST_RATIO)
    return aims.status


if __name__ == "__main__":
    sys.exit(main())
