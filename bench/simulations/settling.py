"""How often the rows that an inconclusive check asks for do settle it.

    python -m simulations.settling [--trials 300]

Each inconclusive sample is followed by a new one of its `rows_needed`.
"""

import sys
from functools import partial
from typing import Any

import numpy as np
import polars as pl

from common.report import Aims, markdown, read_sizes
from common.trials import answers, over, simulate

LEAST_SETTLED = 0.8  # as docs/gate.md promises
_MOST_ROWS = 200_000  # a longer follow-up is cut to this, which can only lower the share

# By name: the rule, the true gap, and the first sample's rows.
CASES = {
    "ECE 0, ε = 0.05": ("metric:ece,max:0.05", 0, 300),
    "ECE 0, ε = 0.02": ("metric:ece,max:0.02", 0, 2000),
    "ECE 0.03, ε = 0.05": ("metric:ece,max:0.05", 0.03, 1000),
    "ECE 0.08, ε = 0.05": ("metric:ece,max:0.05", 0.08, 500),
    "accuracy 0.75, at least 0.73": ("metric:accuracy,min:0.73", 0, 500),
    "accuracy 0.75, at least 0.78": ("metric:accuracy,min:0.78", 0, 300),
    "gap 0.02, at most 0.05": ("metric:gap,max:0.05", 0.02, 300),
    "Brier 0.167, at most 0.18": ("metric:brier,max:0.18", 0, 300),
}


def settled(case: str, trials: int) -> dict[str, Any]:
    rule, gap, rows = CASES[case]
    settings = [f"gate.rules=[{{{rule}}}]"]
    sample = partial(answers, gap=gap, span=(0.5, 1))
    first = simulate(partial(sample, unit=np.arange(rows)), settings, trials, "gates")
    asked = first.filter(verdict="inconclusive")["rows_needed"].drop_nulls()
    sizes, fresh = iter(asked.clip(upper_bound=_MOST_ROWS)), np.random.default_rng(1)

    def follow_up(_: np.random.Generator) -> pl.DataFrame:
        return sample(fresh, np.arange(next(sizes)))

    second = simulate(follow_up, settings, len(asked), "gates")
    return {
        "rows": rows,
        "inconclusive": len(asked),
        "median asked for": int(asked.median()),
        "settled, %": 100 * (second["verdict"] != "inconclusive").mean(),
    }


def main() -> int:
    table, aims = over(settled, read_sizes(__doc__, trials=300).trials, case=CASES), Aims()
    print(markdown(table, 1))
    aims.at_least(
        "the lowest share that is settled", table["settled, %"].min() / 100, LEAST_SETTLED
    )
    return aims.status


if __name__ == "__main__":
    sys.exit(main())
