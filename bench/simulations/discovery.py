"""The study discover: its power and its false alarms.

    python -m simulations.discovery [--trials 200]

The planted slice is one language's long prompts: 5% of the rows, which are overconfident by 0.37
or less. There are 20 useless columns beside its two. It counts as found if a slice is confirmed
whose name has that language and a bound on the length.
"""

import sys
from functools import partial
from typing import Any

import numpy as np
import polars as pl

from common.report import Aims, markdown, read_sizes
from common.trials import (
    DESIGNS,
    LEAST_COVERAGE,
    MOST_ERRORS,
    answers,
    covered,
    over,
    share_of,
    simulate,
)

PLANTED, USELESS, TRIAL_ROWS = 0.37, 20, 20_000
LANGUAGES = pl.Series(["en", "de", "fr", "hi", "ja", "sw"])
IS_PLANTED = (pl.col("language") == "sw") & (pl.col("length") >= 700)


def features(rng: np.random.Generator, rows: int, useless: int) -> pl.DataFrame:
    """Draw the columns. Half of the useless ones are numbers, and the others have 3 to 48 words."""
    columns = {
        "language": LANGUAGES.gather(rng.integers(len(LANGUAGES), size=rows)),
        "length": rng.integers(1000, size=rows),
    }
    for at in range(useless):
        words = pl.Series([f"v{number}" for number in range(3 << at // 2 % 5)])
        columns[f"x{at}"] = (
            words.gather(rng.integers(len(words), size=rows)) if at % 2 else rng.normal(size=rows)
        )
    return pl.DataFrame(columns)


def sample(rng: np.random.Generator, rows: int, gap: float, rows_a_unit: int = 1) -> pl.DataFrame:
    """Draw answers with the planted gap. The rows of a unit share its columns."""
    unit = np.arange(rows) // rows_a_unit
    columns = features(rng, unit[-1] + 1, USELESS)[unit]
    gaps = gap * columns.select(IS_PLANTED).to_series().to_numpy()
    return answers(rng, unit, gaps, (0.5, 1)).hstack(columns)


def rates(design: str, gap: float, trials: int) -> dict[str, Any]:
    size, settings = DESIGNS[design]
    names = features(np.random.default_rng(), 1, USELESS).columns
    own = ["studies=discover", f"discover.columns=[{','.join(names)}]", "gate.epsilon=0.05"]
    draw = partial(sample, rows=TRIAL_ROWS, gap=gap, rows_a_unit=size)
    tables = simulate(draw, [*settings, *own], trials, "metrics", "gates")
    slices = tables.filter(pl.col("verdict").is_null(), metric="discovered_gap")
    confirmed = slices.filter((pl.col("ci_low") > 0) | (pl.col("ci_high") < 0))
    planted = confirmed.filter(pl.col("slice").str.contains("language=sw.*length"))
    # The true gap is known of any slice that lies within the planted one.
    start = pl.col("slice").str.extract(r"^language=sw, length>=(\d+)$").cast(int)
    known = slices.filter(start.is_not_null()) if gap else slices
    truth = gap * (300 / (1000 - start)).clip(upper_bound=1) if gap else 0
    return {
        "any confirmed": confirmed["trial"].n_unique() / trials,
        "planted found": planted["trial"].n_unique() / trials,
        "gate fails": share_of("fail", tables.drop_nulls("verdict")),
        "coverage": covered(known, truth) if len(known) else None,
    }


def main() -> int:
    trials, aims = read_sizes(__doc__, trials=200).trials, Aims()
    table = over(rates, trials, design=DESIGNS, gap=(0.0, 0.15, PLANTED))
    print(markdown(table, 3))
    planted = table.filter(design="plain", gap=PLANTED)["planted found"].item()
    aims.at_least("the planted slice is found", planted, 0.9)
    aims.at_most("false alarms", table.filter(gap=0)["any confirmed"].max(), MOST_ERRORS)
    aims.at_least("coverage", table["coverage"].min(), LEAST_COVERAGE)
    return aims.status


if __name__ == "__main__":
    sys.exit(main())
