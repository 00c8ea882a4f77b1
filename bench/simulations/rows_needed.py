"""The rows from which each kind of verdict is reached four times in five.

    python -m simulations.rows_needed [--trials 100]

Rows are independent, and sizes rise in steps of about a half. Confidences are uniform from 0.5 to
1, and releases are those of margin_errors.py. The aim is that no verdict needs more rows than
docs/gate.md tells a reader to plan for.
"""

import bisect
import math
import sys
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np
import polars as pl

from common.report import Aims, markdown, read_sizes
from common.trials import answers, over, share, simulate
from simulations import calibrator_power, drift_errors, margin_errors
from simulations.agent_errors import promise
from simulations.gate_errors import GATE, MMLU
from simulations.margin_errors import Change

SIZES = [step * 10**power for power in range(1, 4) for step in (2, 3, 5, 7, 10, 15)]
SIZES += [20_000, 30_000, 50_000]
POWER = 0.8


class Kind(NamedTuple):
    advised_rows: int  # by docs/gate.md
    power: Callable[[int, int], float]  # from rows and trials, the share with the verdict


def gated(
    verdict: str, settings: list[str], rows: int, trials: int, gap: float = 0, slices: int = 1
) -> float:
    places = np.arange(rows)
    draw = partial(answers, unit=places, gap=gap, span=(0.5, 1), topic=places % slices)
    if slices > 1:
        settings = [*settings, "slices=topic"]
    return share(verdict, draw, settings, trials)


def pooled(rows: int, trials: int) -> float:
    topic = np.cumsum(MMLU).searchsorted(np.arange(rows) * MMLU.sum() / rows, "right")
    draw = partial(answers, unit=np.arange(rows), gap=0, span=(0.5, 1), topic=topic)
    return share("pass", draw, [GATE, "slices=topic", "gate.slices=pooled"], trials)


def one_bad_slice(rows: int, trials: int) -> float:
    """Return how often one bad slice fails. The others are small, as only their number counts."""
    topic = np.arange(len(MMLU)).repeat([rows] + [20] * (len(MMLU) - 1))
    draw = partial(
        answers, unit=np.arange(len(topic)), gap=0.25 * (topic == 0), span=(0.5, 1), topic=topic
    )
    return share(
        "fail", draw, ["gate.rules=[{metric:ece,max:0.05,slices:topic}]", "slices=topic"], trials
    )


def against_the_last(verdict: str, rule: str, change: Change, rows: int, trials: int) -> float:
    draw = partial(margin_errors.releases, rows=rows, change=change)
    return share(verdict, draw, [*margin_errors.SETTINGS, f"gate.rules=[{{{rule}}}]"], trials)


def scaling_helps(rows: int, trials: int) -> float:
    model = calibrator_power.FALLING["too high, from 0.5"]
    draw = partial(calibrator_power.predictions, model=model, rows=rows)
    found = simulate(draw, [calibrator_power.SCALED], trials, "comparisons")
    return len(found.filter(metric="ece", verdict="better")) / trials


def drifts(rows: int, trials: int) -> float:
    count = max(2, rows // drift_errors.TURNS)
    return drift_errors.flags("up 0.02 a turn", False, count, trials)["growing"] / 100


def finds_a_threshold(rows: int, trials: int) -> float:
    return promise("one run", rows, trials)["gave a threshold"]


_SAME, _WORSE = Change(0.06, 0.06, 0), margin_errors.CHANGES["0.06 to 0.21"]
_ACCURACY = "gate.rules=[{metric:accuracy,min:0.73}]"
KINDS = {
    "a calibrated model passes ε = 0.1": Kind(500, partial(gated, "pass", ["gate.epsilon=0.1"])),
    "a calibrated model passes ε = 0.05": Kind(1500, partial(gated, "pass", [GATE])),
    "a calibrated model passes ε = 0.05, with 5 bins": Kind(
        1000, partial(gated, "pass", [GATE, "binning.bins=5"])
    ),
    "a calibrated model passes ε = 0.02": Kind(
        10_000, partial(gated, "pass", ["gate.epsilon=0.02"])
    ),
    "an ECE of 0.03 passes ε = 0.05": Kind(5000, partial(gated, "pass", [GATE], gap=0.03)),
    "an ECE of 0.1 fails ε = 0.05": Kind(1500, partial(gated, "fail", [GATE], gap=0.1)),
    "10 calibrated slices each pass ε = 0.05": Kind(
        30_000, partial(gated, "pass", [GATE], slices=10)
    ),
    "57 calibrated slices, sized like MMLU's subjects, pass ε = 0.05 when pooled": Kind(
        7000, pooled
    ),
    "a slice with an ECE of 0.25, among 57 slices, fails ε = 0.05": Kind(200, one_bad_slice),
    "an accuracy of 0.75 passes `min: 0.73`": Kind(5000, partial(gated, "pass", [_ACCURACY])),
    "an ECE that rose from 0.06 to 0.21 fails `worse_by: 0.05`": Kind(
        500, partial(against_the_last, "fail", "metric:ece,worse_by:0.05", _WORSE)
    ),
    "an ECE that stayed at 0.06 passes `worse_by: 0.05`": Kind(
        2000, partial(against_the_last, "pass", "metric:ece,worse_by:0.05", _SAME)
    ),
    "an unchanged Brier score passes `worse_by: 0.005`": Kind(
        5000, partial(against_the_last, "pass", "metric:brier,worse_by:0.005", _SAME)
    ),
    "an unchanged accuracy passes `worse_by: 0.02`": Kind(
        2000, partial(against_the_last, "pass", "metric:accuracy,worse_by:0.02", _SAME)
    ),
    "temperature scaling that lowers ECE from 0.063 to 0.038 is judged `better`": Kind(
        3000, scaling_helps
    ),
    "`drift_growing` detects a gap that grows by 0.02 a turn, in conversations of 20 turns": Kind(
        500, drifts
    ),
    "the study `abstention` finds a threshold that keeps errors within 10%": Kind(
        1000, finds_a_threshold
    ),
}


def least_rows(kind: str, trials: int) -> dict[str, float]:
    """Find the least size at which the verdict is reached often enough; infinity if none is."""
    place = bisect.bisect_left(SIZES, POWER, key=lambda rows: KINDS[kind].power(rows, trials))
    return {"rows": float(SIZES[place]) if place < len(SIZES) else math.inf}


def main() -> int:
    trials, aims = read_sizes(__doc__, trials=100).trials, Aims()
    table = over(least_rows, trials, verdict=KINDS)
    shown = [f"{rows:,.0f}" if rows < math.inf else f"over {SIZES[-1]:,}" for rows in table["rows"]]
    print(markdown(table.with_columns(rows=pl.Series(shown)), 0))
    for kind, rows in table.rows():
        aims.at_most(f"rows until {kind}", rows, KINDS[kind].advised_rows)
    return aims.status


if __name__ == "__main__":
    sys.exit(main())
