"""The rows from which each kind of verdict is reached four times in five.

    python bench/rows_needed.py [--trials 100]

Rows are independent, and sizes rise in steps of about a half. Confidences are uniform from 0.5 to
1, and releases are those of margin_errors.py.
"""

import bisect
import sys
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

import calibrator_power
import drift_errors
import margin_errors
from agent_errors import promise
from gate_errors import GATE, MMLU
from margin_errors import Change
from report import markdown, read_sizes
from trials import answers, over, share, simulate

SIZES = [step * 10**power for power in range(1, 4) for step in (2, 3, 5, 7, 10, 15)] + [
    20_000,
    30_000,
    50_000,
]
POWER = 0.8


def gated(
    verdict: str, settings: list[str], rows: int, trials: int, gap: float = 0, slices: int = 1
) -> float:
    places = np.arange(rows)
    draw = partial(answers, unit=places, gap=gap, span=(0.5, 1), topic=places % slices)
    return share(verdict, draw, [*settings, *["slices=topic"] * (slices > 1)], trials)


def pooled(rows: int, trials: int) -> float:
    topic = np.cumsum(MMLU).searchsorted(np.arange(rows) * MMLU.sum() / rows, "right")
    draw = partial(answers, unit=np.arange(rows), gap=0, span=(0.5, 1), topic=topic)
    return share("pass", draw, [GATE, "slices=topic", "gate.slices=pooled"], trials)


def one_bad_slice(rows: int, trials: int) -> float:
    """The others are small, as only their number counts."""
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


_SAME, _WORSE = Change(0.06, 0.06, 0), margin_errors.CHANGES["0.06 to 0.21"]
KINDS: dict[str, Callable[[int, int], float]] = {
    "a calibrated model passes ε = 0.1": partial(gated, "pass", ["gate.epsilon=0.1"]),
    "a calibrated model passes ε = 0.05": partial(gated, "pass", [GATE]),
    "a calibrated model passes ε = 0.05, with 5 bins": partial(
        gated, "pass", [GATE, "binning.bins=5"]
    ),
    "a calibrated model passes ε = 0.02": partial(gated, "pass", ["gate.epsilon=0.02"]),
    "an ECE of 0.03 passes ε = 0.05": partial(gated, "pass", [GATE], gap=0.03),
    "an ECE of 0.1 fails ε = 0.05": partial(gated, "fail", [GATE], gap=0.1),
    "10 calibrated slices each pass ε = 0.05": partial(gated, "pass", [GATE], slices=10),
    "57 calibrated slices, sized like MMLU's subjects, pass ε = 0.05 when pooled": pooled,
    "a slice with an ECE of 0.25, among 57 slices, fails ε = 0.05": one_bad_slice,
    "an accuracy of 0.75 passes `min: 0.73`": partial(
        gated, "pass", ["gate.rules=[{metric:accuracy,min:0.73}]"]
    ),
    "an ECE that rose from 0.06 to 0.21 fails `worse_by: 0.05`": partial(
        against_the_last, "fail", "metric:ece,worse_by:0.05", _WORSE
    ),
    "an ECE that stayed at 0.06 passes `worse_by: 0.05`": partial(
        against_the_last, "pass", "metric:ece,worse_by:0.05", _SAME
    ),
    "an unchanged Brier score passes `worse_by: 0.005`": partial(
        against_the_last, "pass", "metric:brier,worse_by:0.005", _SAME
    ),
    "an unchanged accuracy passes `worse_by: 0.02`": partial(
        against_the_last, "pass", "metric:accuracy,worse_by:0.02", _SAME
    ),
    "temperature scaling that lowers ECE from 0.063 to 0.038 is judged `better`": scaling_helps,
    "`drift_growing` detects a gap that grows by 0.02 a turn, in conversations of 20 turns": drifts,
    "the study `abstention` finds a threshold that keeps errors within 10%": lambda rows, trials: (
        promise("one run", rows, trials)["gave a threshold"]
    ),
}


def least_rows(kind: str, trials: int) -> dict[str, Any]:
    place = bisect.bisect_left(SIZES, POWER, key=lambda rows: KINDS[kind](rows, trials))
    return {"rows": f"{SIZES[place]:,}" if place < len(SIZES) else f"over {SIZES[-1]:,}"}


def main() -> int:
    table = over(least_rows, read_sizes(__doc__, trials=100).trials, verdict=KINDS)
    print(markdown(table, 0))
    return 0


if __name__ == "__main__":
    sys.exit(main())
