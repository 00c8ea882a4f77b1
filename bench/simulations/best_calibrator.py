"""How often `best` is shown to be worse than temperature scaling on new rows, and how often better.

python -m simulations.best_calibrator [--trials 100]

Each trial chooses among all calibrators, and is judged by its paired NLL on 5,000 test rows.
"""

import sys
from functools import partial

import numpy as np
import polars as pl

from common.report import Aims, markdown, read_sizes
from common.trials import DESIGNS, MOST_ERRORS, luck_of, over, simulate

CLASSES, TEST_ROWS, LEAST_POWER = 5, 5000, 0.8
# What is done to the true logits. A temperature undoes only the first two.
FAULTS = {
    "none": lambda true: true,
    "overconfident": lambda true: 2 * true,
    "biased": lambda true: 2 * true + np.arange(CLASSES),
    "mixed classes": lambda true: 2 * true + np.roll(true, 1, axis=1),
}


def draw(fault: str, fit_rows: int, rows_a_unit: int, rng: np.random.Generator) -> pl.DataFrame:
    number = np.arange(fit_rows + TEST_ROWS)
    unit = number // rows_a_unit
    true = 2 * rng.standard_normal((unit.max() + 1, CLASSES))[unit]
    reached = np.exp(true).cumsum(axis=1)
    labels = (luck_of(rng, unit)[:, None] * reached[:, -1:] > reached).sum(axis=1)
    columns = {"logits": FAULTS[fault](true), "label": labels, "id": unit}
    split = np.where(number < fit_rows, "val", "test")
    return pl.DataFrame(columns | {"weight": rng.lognormal(size=len(unit)), "split": split})


def verdicts(fault: str, design: str, fit_rows: int, trials: int) -> dict[str, float]:
    rows_a_unit, settings = DESIGNS[design]
    own = ["calibrators=best", "compare.calibrator=temperature", "metrics=nll"]
    found = simulate(
        partial(draw, fault, fit_rows, rows_a_unit), [*settings, *own], trials, "comparisons"
    )
    return {word: (found["verdict"] == word).sum() / trials for word in ("worse", "better")}


def main() -> int:
    trials, aims = read_sizes(__doc__, trials=100).trials, Aims()
    table = over(verdicts, trials, fault=FAULTS, design=["plain", "both"], fit_rows=(60, 300, 3000))
    print(markdown(table, 2))
    aims.at_most("shown to be worse", table["worse"].max(), MOST_ERRORS)
    can_gain = table.filter(pl.col("fault").is_in(list(FAULTS)[2:]), fit_rows=3000)
    aims.at_least("shown to be better, from 3,000 rows", can_gain["better"].min(), LEAST_POWER)
    return aims.status


if __name__ == "__main__":
    sys.exit(main())
