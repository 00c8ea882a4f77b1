"""How often the interval of a metric in `row_metrics` covers, and what its gate decides.

    python -m simulations.own_metrics [--trials 400]

Confidences are uniform and calibrated. `error` is the distance from the outcome. `loss` is 100 for
a wrong answer at a confidence over 0.9, which one row in 200 has, and else that distance.
"""

import sys
from functools import partial

import numpy as np
import polars as pl
from torch import Tensor

from common.report import Aims, markdown, read_sizes
from common.trials import DESIGNS, LEAST_COVERAGE, MOST_ERRORS, answers, share, simulate

# By function: its mean, and its greatest value.
TRUTHS = {"error": (1 / 3, 1), "loss": (1 / 3 + 100 * 0.005 - (0.19 / 2 - 0.271 / 3), 100)}


def error(probabilities: Tensor, labels: Tensor) -> Tensor:
    return (probabilities[:, 1] - labels).abs()


def loss(probabilities: Tensor, labels: Tensor) -> Tensor:
    is_dire = (probabilities[:, 1] > 0.9) & (labels == 0)
    return error(probabilities, labels).masked_fill(is_dire, 100)


def trial(name: str, has_bounds: bool, units: int, design: str, trials: int) -> dict[str, object]:
    (truth, most), (rows_a_unit, settings) = TRUTHS[name], DESIGNS[design]
    draw = partial(answers, unit=np.arange(units).repeat(rows_a_unit), gap=0, span=(0, 1))
    bounds = f"[0,{most}]" if has_bounds else "null"
    own = f"row_metrics.own={{_target_:simulations.own_metrics.{name},bounds:{bounds}}}"
    found = simulate(draw, [*settings, own], trials, "metrics").filter(metric="own")

    def passes(bound: float) -> float:
        rule = f"gate.rules=[{{metric:own,max:{bound}}}]"
        return share("pass", draw, [*settings, own, rule], trials)

    return {
        "function": name,
        "bounds": has_bounds,
        "units": units,
        "design": design,
        "covers": ((found["ci_low"] <= truth) & (truth <= found["ci_high"])).sum() / trials,
        "passes 0.99 × its mean": passes(0.99 * truth),
        "passes 2 × its mean": passes(2 * truth),
    }


def main() -> int:
    trials, aims = read_sizes(__doc__, trials=400).trials, Aims()
    cases = [("error", False, 50), ("loss", True, 200), ("loss", True, 2000)]
    cases += [("loss", False, 200), ("loss", False, 2000)]
    table = pl.DataFrame(trial(*case, one, trials) for case in cases for one in ("plain", "both"))
    print(markdown(table, 3))
    # Without bounds, nothing can allow for a loss that no row has shown.
    sound = table.filter(pl.col("bounds") | (pl.col("function") == "error"))
    aims.at_least("coverage", sound["covers"].min(), LEAST_COVERAGE)
    aims.at_most("false passes", sound["passes 0.99 × its mean"].max(), MOST_ERRORS)
    return aims.status


if __name__ == "__main__":
    sys.exit(main())
