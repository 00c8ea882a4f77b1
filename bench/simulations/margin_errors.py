"""How often a rule with `worse_by` is wrong, and how often it decides.

    python -m simulations.margin_errors [--trials 500]

Each rule's margin is a multiple of how much worse the new release really is.
"""

import sys
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import polars as pl

from common.report import Aims, markdown, read_sizes
from common.trials import DESIGNS, MOST_ERRORS, luck_of, over, share_of, simulate

SETTINGS = ["data.by=[trial,release]", "compare.baseline=old"]
METRICS = "accuracy", "gap", "ece", "brier", "nll"
# The margin as a multiple of the truth, and the verdict that is counted.
MARGINS = {
    "false pass": (0.99, "pass"),
    "false fail": (1.01, "fail"),
    "fail at half": (0.5, "fail"),
    "pass at twice": (2, "pass"),
}
_CHANCES, _SAME_LUCK = (0.4, 0.8), 0.8


class Change(NamedTuple):
    old_gap: float
    new_gap: float
    accuracy_lost: float


CHANGES = {"0.06 to 0.21": Change(0.06, 0.21, 0.05), "0 to 0.02": Change(0, 0.02, 0.01)}


def releases(
    rng: np.random.Generator, rows: int, change: Change, size: int = 1, slices: int = 1
) -> pl.DataFrame:
    """Draw two releases' answers. The new one has the old one's luck on most rows."""
    unit, chance = np.arange(rows) // size, rng.uniform(*_CHANCES, rows)
    luck = luck_of(rng, unit)
    new_luck = np.where(rng.random(rows) < _SAME_LUCK, luck, luck_of(rng, unit))
    shared = {"id": unit, "weight": rng.lognormal(size=rows), "topic": unit % slices}
    sides = {
        "old": (chance, change.old_gap, luck),
        "new": (chance - change.accuracy_lost, change.new_gap, new_luck),
    }
    return pl.concat(
        pl.DataFrame({"release": name, "confidence": p + gap, "correct": drawn < p, **shared})
        for name, (p, gap, drawn) in sides.items()
    )


def worsening(change: Change) -> dict[str, float]:
    def losses(p: np.ndarray, gap: float) -> np.ndarray:
        nll = -p * np.log(p + gap) - (1 - p) * np.log1p(-p - gap)
        return np.array([-p.mean(), gap, gap, np.mean(gap**2 + p * (1 - p)), nll.mean()])

    chance = np.linspace(*_CHANCES, 100_000)
    worse = losses(chance - change.accuracy_lost, change.new_gap) - losses(chance, change.old_gap)
    return dict(zip(METRICS, worse.tolist(), strict=True))


def verdicts(change: str, design: str, rows: int, slices: int, trials: int) -> dict[str, Any]:
    (size, settings), truths = DESIGNS[design], worsening(CHANGES[change])
    bounds = {
        (name, metric): round(times * truth, 9)
        for name, (times, _) in MARGINS.items()
        for metric, truth in truths.items()
    }
    rules = ",".join(f"{{metric:{key[1]},worse_by:{bound:.9f}}}" for key, bound in bounds.items())
    settings = [*SETTINGS, *settings, f"gate.rules=[{rules}]"]
    if slices > 1:
        settings.append("slices=topic")
    draw = partial(releases, rows=rows, change=CHANGES[change], size=size, slices=slices)
    gates = simulate(draw, settings, trials, "gates").filter(release="new")
    return {
        f"{name}/{metric}": 100
        * share_of(MARGINS[name][1], gates.filter(metric=metric, bound=bound))
        for (name, metric), bound in bounds.items()
    }


def main() -> int:
    trials, aims = read_sizes(__doc__, trials=500).trials, Aims()
    designs = ["plain", "both"]
    sliced = {"change": list(CHANGES)[:1], "design": designs, "rows": [3000], "slices": [10]}
    whole = sliced | {"change": CHANGES, "rows": (30, 300, 3000), "slices": [1]}
    table = pl.concat([over(verdicts, trials, **whole), over(verdicts, trials // 2, **sliced)])
    table = table.unpivot(index=list(whole)).with_columns(
        pl.col("variable")
        .str.split("/")
        .list.to_struct(fields=["verdict", "metric"])
        .struct.unnest()
    )
    is_false = pl.col("verdict").str.starts_with("false")
    by_metric = {"on": "metric", "values": "value", "aggregate_function": "max"}
    print(f"The most false verdicts over all changes and sizes, in % of {trials:,} trials")
    print(markdown(table.filter(is_false).pivot(index=["verdict", "design"], **by_metric), 1))
    print("Right verdicts on 3,000 rows, in %")
    right = table.filter(~is_false, change="0.06 to 0.21", rows=3000, slices=1)
    print(markdown(right.pivot(index=["verdict", "design"], **by_metric), 1))
    aims.at_most(
        "the most false verdicts", table.filter(is_false)["value"].max() / 100, MOST_ERRORS
    )
    return aims.status


if __name__ == "__main__":
    sys.exit(main())
