"""Events of three in a thousand: what the default job says, and the ratio of observed to expected.

python -m simulations.rare_events [--trials 1000]
"""

import sys
import warnings
from typing import Any

import numpy as np
import polars as pl

import calsweep
from calsweep.report.verdict import verdict_of
from calsweep.report.view import View
from common.logs import clicks
from common.report import Aims, markdown, read_sizes
from common.trials import DESIGNS, LEAST_COVERAGE, MOST_ERRORS, covered, over, simulate

RATE, SHARED = 0.0032, 0.3  # of the click model; and how often a row repeats its unit's outcome


def said_to_be_off(slope: float, rows: int, trials: int) -> dict[str, Any]:
    """Count the reports of the default job that call the model miscalibrated."""
    rng, said = np.random.default_rng(0), {"by default": 0, "with binning.scheme=width": 0}
    for _ in range(trials):
        data = clicks(rng, rows, slope)
        for name, settings in zip(said, ([], ["binning.scheme=width"]), strict=True):
            with warnings.catch_warnings(action="ignore"):
                results = calsweep.evaluate(data=data, overrides=["device=cpu", *settings])
            headline = verdict_of(results, View(results)).headline
            said[name] += headline.startswith("The model is")
    return {name: 100 * count / trials for name, count in said.items()}


def coverage(design: str, events: int, ratio: float, trials: int) -> dict[str, Any]:
    size, settings = DESIGNS[design]
    rows = round(events / RATE / ratio / size) * size
    unit = np.arange(rows) // size

    def draw(rng: np.random.Generator) -> pl.DataFrame:
        is_repeat = rng.random(rows) < SHARED
        drawn = clicks(rng, rows, times=ratio)[np.where(is_repeat, unit * size, np.arange(rows))]
        return drawn.with_columns(id=unit, weight=rng.lognormal(size=rows))

    metrics = simulate(draw, ["metrics=observed_expected", *settings], trials, "metrics")
    return {
        "%": 100 * covered(metrics, ratio),
        "width": (metrics["ci_high"] - metrics["ci_low"]).median() / ratio,
    }


def main() -> int:
    trials, aims = read_sizes(__doc__, trials=1000).trials, Aims()
    table = over(said_to_be_off, trials // 10, slope=[1.0, 0.24], rows=[20_000, 200_000])
    print(f"called miscalibrated, in % of {trials // 10:,} reports")
    print(markdown(table, 2), flush=True)
    aims.at_most("a calibrated model", table.filter(slope=1)["by default"].max() / 100, MOST_ERRORS)
    aims.at_least("a slope of 0.24, on 200,000 rows", table["by default"][-1] / 100, 0.95)

    table = over(coverage, trials, design=DESIGNS, events=[5, 20, 200], ratio=[1.0, 2.0])
    print(f"coverage of observed_expected, in % of {trials:,} trials, and its relative width")
    print(markdown(table, 2))
    aims.at_least(
        "the least with 20 events", table.filter(events=20)["%"].min() / 100, LEAST_COVERAGE
    )
    return aims.status


if __name__ == "__main__":
    sys.exit(main())
