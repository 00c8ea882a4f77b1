"""Peak memory on a file that is one huge row group, beside reading it with polars. Linux only.

    python bench/memory.py [--rows 375000]

Each figure is from a process of its own: its peak resident size, less its size once everything
is imported and has run on a small file.
"""

import sys
import tempfile
from pathlib import Path

import polars as pl

import calsweep
from files import write_logits
from report import Aims, in_new_process, markdown, read_sizes, with_peak

CLASSES, MOST_MB = 1000, 200
WAYS = {
    "calsweep, memory_gb=0.1": ["device=cpu", "memory_gb=0.1"],
    "the same, cross-fitted": ["device=cpu", "memory_gb=0.1", "split.column=null"],
    "polars.read_parquet": None,
}


def added_megabytes(small: Path, large: Path, overrides: list[str] | None) -> float:
    def work(path: Path) -> object:
        return (
            pl.read_parquet(path)
            if overrides is None
            else calsweep.run(path, path.parent / "out", overrides)
        )

    work(small)
    return with_peak(lambda: work(large))[2]


def main() -> int:
    rows, aims, added = read_sizes(__doc__, rows=375_000).rows, Aims(), {}
    with tempfile.TemporaryDirectory() as folder:
        small = write_logits(Path(folder, "small.parquet"), 100, CLASSES, 100)
        large = write_logits(Path(folder, "large.parquet"), rows, CLASSES, rows, shuffled=True)
        print(
            f"{rows:,} × {CLASSES:,} logits in one row group: {large.stat().st_size / 1e9:.2f} GB"
        )
        for name, overrides in WAYS.items():
            added[name] = in_new_process(added_megabytes, small, large, overrides)
    print(markdown(pl.DataFrame({"work": list(added), "MB added": list(added.values())}), 0))
    aims.at_most("MB added", max(added[name] for name in WAYS if WAYS[name]), MOST_MB)
    return aims.status


if __name__ == "__main__":
    sys.exit(main())
