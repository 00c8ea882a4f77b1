"""Coverage where nobody named the ids, and where a few units have most of the rows.

    python -m simulations.uneven_units [--trials 500]

Each rule's bound is just beyond the truth, so every pass is a false one.
"""

import sys
from typing import Any

import numpy as np
import polars as pl

from common.report import Aims, markdown, read_sizes
from common.trials import LEAST_COVERAGE, MOST_ERRORS, answers, covered, over, share_of, simulate

_SPAN, _MARGIN, _LARGEST = (0.6, 1), 0.005, 20_000


def _pareto(rng: np.random.Generator, count: int) -> np.ndarray:
    return (2 * (1 + rng.pareto(1.1, count))).astype(int).clip(max=_LARGEST)


def _lognormal(rng: np.random.Generator, count: int) -> np.ndarray:
    return np.ceil(rng.lognormal(1.5, 1.2, count)).astype(int)


# By name: the units, and what draws their sizes.
SIZES = {
    "100 questions of 30 rows": (100, lambda _, count: np.full(count, 30)),
    "300 of lognormal sizes": (300, _lognormal),
    "300 of Pareto sizes": (300, _pareto),
}


def gap_of(size: np.ndarray) -> np.ndarray:
    """Return each unit's gap, which grows with its size."""
    return 0.02 + 0.25 * size / (size + 100)


def coverage(units: str, ids: str, trials: int) -> dict[str, Any]:
    count, sizes_of = SIZES[units]
    population = sizes_of(np.random.default_rng(1), 20_000_000)
    gap = float(np.average(gap_of(population), weights=population))
    accuracy = float(np.mean(_SPAN)) - gap

    def draw(rng: np.random.Generator) -> pl.DataFrame:
        sizes = sizes_of(rng, count)
        unit = np.arange(count).repeat(sizes)
        return answers(rng, unit, gap_of(sizes)[unit], _SPAN).rename({"id": "question_id"})

    settings = [f"data.id={ids}", "metrics=[accuracy,ece]"]
    settings.append(f"gate.rules=[{{metric:accuracy,min:{accuracy + _MARGIN}}}]")
    found = simulate(draw, settings, trials, "metrics", "gates")
    figures, gates = found.filter(pl.col("verdict").is_null()), found.drop_nulls("verdict")
    return {
        "accuracy covered": 100 * covered(figures.filter(metric="accuracy"), accuracy),
        "ECE covered": 100 * covered(figures.filter(metric="ece"), gap),
        "false passes": 100 * share_of("pass", gates),
    }


def main() -> int:
    trials, aims = read_sizes(__doc__, trials=500).trials, Aims()
    table = over(coverage, trials, units=SIZES, **{"data.id": ("auto", "null")})
    print(f"In % of {trials:,} trials")
    print(markdown(table, 1))
    default = table.filter(pl.col("data.id") == "auto")
    lowest = default.select(pl.min_horizontal("^.* covered$").min()).item()
    aims.at_least("the lowest coverage", lowest / 100, LEAST_COVERAGE)
    aims.at_most("the most false passes", default["false passes"].max() / 100, MOST_ERRORS)
    return aims.status


if __name__ == "__main__":
    sys.exit(main())
