"""Peak memory on one huge row group, beside polars; and with ids in no order. Linux only.

    python -m speed.memory [--rows 375000] [--ids 50000000]

Each figure is from a process of its own: its peak resident size, less its size once everything
is imported and has run on a small file.
"""

import sys
import tempfile
from pathlib import Path

import numpy as np
import polars as pl

import calsweep
from common.files import write_logits
from common.report import Aims, in_new_process, markdown, read_sizes, with_peak

CLASSES, MOST_MB = 1000, 200
WAYS = {
    "calsweep, memory_gb=0.1": ["device=cpu", "memory_gb=0.1"],
    "the same, cross-fitted": ["device=cpu", "memory_gb=0.1", "split.column=null"],
    "polars.read_parquet": None,
}
BUDGET_MB = 200
WITH_IDS = {
    "no `data.id`, memory_gb=0.2": ["device=cpu", "memory_gb=0.2"],
    "`data.id`, memory_gb=0.2": ["device=cpu", "memory_gb=0.2", "data.id=id"],
    "`data.id`, memory_gb=auto": ["device=cpu", "data.id=id"],
}


def measure(small: Path, large: Path, overrides: list[str] | None) -> tuple[float, float]:
    """Seconds, and the megabytes added."""

    def work(path: Path) -> object:
        return (
            pl.read_parquet(path)
            if overrides is None
            else calsweep.run(path, path.parent / "out", [*overrides, "resume=false"])
        )

    work(small)
    return with_peak(lambda: work(large))[1:]


def write_ids(path: Path, rows: int) -> Path:
    rng = np.random.default_rng(0)
    chance = rng.uniform(0.5, 1, rows).astype(np.float32)
    columns = {"confidence": chance, "correct": rng.random(rows) < chance}
    pl.DataFrame(columns | {"id": rng.integers(2**62, size=rows)}).write_parquet(path)
    return path


def with_ids(rows: int, aims: Aims) -> None:
    with tempfile.TemporaryDirectory() as folder:
        files = [write_ids(Path(folder, f"{size}.parquet"), size) for size in (100_000, rows)]
        table = [(name, *in_new_process(measure, *files, how)) for name, how in WITH_IDS.items()]
    print(f"{rows:,} confidences, each with a random id")
    print(markdown(pl.DataFrame(table, ["work", "seconds", "MB added"], orient="row"), 1))
    aims.at_most("MB more with data.id", table[1][2] - table[0][2], BUDGET_MB)


def main() -> int:
    sizes, aims, added = read_sizes(__doc__, rows=375_000, ids=50_000_000), Aims(), {}
    rows = sizes.rows
    with tempfile.TemporaryDirectory() as folder:
        small = write_logits(Path(folder, "small.parquet"), 100, CLASSES, 100)
        large = write_logits(Path(folder, "large.parquet"), rows, CLASSES, rows, shuffled=True)
        print(
            f"{rows:,} × {CLASSES:,} logits in one row group: {large.stat().st_size / 1e9:.2f} GB"
        )
        for name, overrides in WAYS.items():
            added[name] = in_new_process(measure, small, large, overrides)[1]
    print(markdown(pl.DataFrame({"work": list(added), "MB added": list(added.values())}), 0))
    aims.at_most("MB added", max(added[name] for name in WAYS if WAYS[name]), MOST_MB)
    with_ids(sizes.ids, aims)
    return aims.status


if __name__ == "__main__":
    sys.exit(main())
