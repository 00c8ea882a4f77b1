"""Coverage and power of the differences between slices that compare.reference gives.

    python -m simulations.subgroup_coverage [--trials 500]

The reference is overconfident by 0.02, and the other slice by as much or by 0.12. With clusters, a
unit has rows in both.
"""

import sys
from typing import Any

import numpy as np
import polars as pl

from common.report import Aims, markdown, read_sizes
from common.trials import DESIGNS, LEAST_COVERAGE, answers, covered, over, simulate

SPAN, REFERENCE_GAP = (0.5, 1), 0.02
METRICS = "accuracy", "gap", "ece", "brier"


def differences(design: str, rows: int, more: float, trials: int) -> dict[str, Any]:
    size, settings = DESIGNS[design]

    def draw(rng: np.random.Generator) -> pl.DataFrame:
        is_other = rng.random(rows) < 0.3
        gap = REFERENCE_GAP + more * is_other
        return answers(rng, np.arange(rows) // size, gap, SPAN, group=np.where(is_other, "b", "a"))

    own = ["compare.reference.group=a", f"metrics=[{','.join(METRICS)}]"]
    found = simulate(draw, [*settings, *own], trials, "comparisons")
    # Brier is the mean of c² + p·(1 − 2c), and p falls by `more`.
    truths = {"accuracy": -more, "gap": more, "ece": more, "brier": more * (sum(SPAN) - 1)}
    figures = {name: covered(found.filter(metric=name), truths[name]) for name in METRICS}
    return figures | {
        f"{name} shown higher": (found.filter(metric=name)["ci_low"] > 0).mean()
        for name in ("gap", "ece")
    }


def main() -> int:
    trials, aims = read_sizes(__doc__, trials=500).trials, Aims()
    table = over(differences, trials, design=DESIGNS, rows=(300, 5000), more=(0.0, 0.1))
    print(markdown(table, 3))
    aims.at_least("coverage", table.select(pl.min_horizontal(METRICS).min()).item(), LEAST_COVERAGE)
    return aims.status


if __name__ == "__main__":
    sys.exit(main())
