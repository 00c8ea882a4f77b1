"""A gate over slices and turns, beside the same job without them.

python -m speed.gate_speed [--rows 10000000]
"""

import sys
import tempfile
import warnings
from functools import partial
from pathlib import Path

import numpy as np
import polars as pl

from common.files import logits_and_labels
from common.report import Aims, hardware, markdown, medians, read_sizes
from speed import headline

CLASSES, SLICES, TURNS = 4, 100, 20
GATED = "data.id=conversation", "gate.epsilon=0.05"
IN_DEPTH = *GATED, "slices=topic", "studies=drift"


def write(path: Path, rows: int) -> Path:
    """Write shuffled rows of an overconfident model: every slice fails until it is scaled."""
    rng = np.random.default_rng(0)
    logits, labels = logits_and_labels(rows, CLASSES, rng)
    conversation, turn = np.divmod(rng.permutation(rows), TURNS)
    columns = {"conversation": conversation, "turn": turn, "topic": conversation % SLICES}
    pl.DataFrame({"logits": logits, "label": labels, **columns}).write_parquet(path)
    return path


def main() -> int:
    rows, aims = read_sizes(__doc__, rows=10_000_000).rows, Aims()
    print(f"{rows:,} × {CLASSES} logits, {SLICES} slices and {TURNS} turns on {hardware()}")
    with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings(action="ignore"):
        run = partial(headline.run, write(Path(folder, "talks.parquet"), rows), Path(folder, "out"))
        gates = run(*IN_DEPTH).gates.filter(metric="ece")
        print(markdown(gates.group_by("calibrator", "verdict", maintain_order=True).len(), 0))
        seconds = medians(
            {
                "the default job": run,
                "gated": partial(run, *GATED),
                "with slices and drift": partial(run, *IN_DEPTH),
            },
            3,
        )
    print(markdown(pl.DataFrame({"work": list(seconds), "seconds": list(seconds.values())}), 2))
    aims.at_most("with over without", seconds["with slices and drift"] / seconds["gated"], 5)
    return aims.status


if __name__ == "__main__":
    sys.exit(main())
