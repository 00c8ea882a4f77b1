"""How often a ceiling on ECE is wrong: alone, over many slices, and pooled over MMLU's.

python -m simulations.gate_errors [--trials 500]
"""

import sys
from functools import partial
from typing import Any

import numpy as np
import polars as pl

from common.report import Aims, markdown, read_sizes
from common.trials import DESIGNS, MOST_ERRORS, answers, over, share, simulate

EPSILON, HAIR, SLICES, LOOKS = 0.05, 0.001, 50, 20
CONFIDENCES = {"always 0.99": (0.99, 0.99), "0.4 to 1": (0.4, 1)}
GATE = f"gate.epsilon={EPSILON}"

# The test questions in each of MMLU's subjects (Hendrycks et al. 2021).
MMLU = np.array([
    100, 135, 152, 100, 265, 144, 100, 100, 100, 173, 102, 100, 235, 114, 145, 378, 126, 100, 310,
    203, 100, 165, 198, 193, 390, 270, 238, 151, 545, 216, 204, 237, 223, 131, 121, 108, 163, 112,
    103, 234, 100, 783, 346, 895, 306, 311, 324, 282, 1534, 272, 612, 110, 245, 201, 100, 166, 171,
])  # fmt: skip
# Confidences, and the size of every slice's gap. The χ² test is weakest where that is even.
POOLED = {
    "calibrated, 0.25 to 1": ((0.25, 1), 0),
    "calibrated, 0.5 to 1": ((0.5, 1), 0),
    "calibrated, 0.25 to 1, in 5 bins": ((0.25, 1), 0),
    "beyond, 0.25 to 0.94": ((0.25, 0.94), EPSILON + HAIR),
    "beyond, always 0.5": ((0.5, 0.5), EPSILON + HAIR),
    "beyond, always 0.94": ((0.94, 0.94), EPSILON + HAIR),
}


def false_passes(confidence: str, design: str, rows: int, trials: int) -> dict[str, Any]:
    size, settings = DESIGNS[design]
    draw = partial(
        answers, unit=np.arange(rows) // size, gap=EPSILON + HAIR, span=CONFIDENCES[confidence]
    )
    return {"%": 100 * share("pass", draw, [GATE, *settings], trials)}


def false_fails(confidence: str, design: str, rows: int, trials: int) -> dict[str, Any]:
    (size, settings), places = DESIGNS[design], np.arange(SLICES * rows)
    draw = partial(
        answers,
        unit=places // size,
        gap=EPSILON - HAIR,
        span=CONFIDENCES[confidence],
        topic=places // rows,
    )
    return {"%": 100 * share("fail", draw, [GATE, "slices=topic", *settings], trials)}


def pooled_passes(model: str, design: str, trials: int) -> dict[str, Any]:
    """Count pooled passes. The gaps cancel, so the whole is calibrated and stops nothing."""
    (size, settings), (span, gap) = DESIGNS[design], POOLED[model]
    topic = np.arange(len(MMLU)).repeat(MMLU)
    signs = np.where(np.cumsum(MMLU) < MMLU.sum() / 2, 1, -1)[topic]
    draw = partial(
        answers, unit=np.arange(len(topic)) // size, gap=gap * signs, span=span, topic=topic
    )
    settings = [GATE, "slices=topic", "gate.slices=pooled", *settings]
    if model.endswith("5 bins"):
        settings.append("binning.bins=5")
    return {"%": 100 * share("pass", draw, settings, trials)}


def false_passes_at_any_look(trials: int) -> dict[str, Any]:
    """Count the passes so far of a model at ε that is judged again after every 1,000 rows."""
    rows, passed, found = np.arange(1000 * LOOKS), set(), {}
    draw = partial(answers, unit=rows, gap=EPSILON, span=CONFIDENCES["always 0.99"])
    for look in range(1, LOOKS + 1):
        so_far = simulate(lambda rng, n=1000 * look: draw(rng).head(n), [GATE], trials, "gates")
        passed |= set(so_far.filter(verdict="pass")["trial"])
        found[f"look {look}"] = 100 * len(passed) / trials
    return found


def main() -> int:
    trials, aims = read_sizes(__doc__, trials=500).trials, Aims()
    axes = {"model": CONFIDENCES, "design": ["plain", "both"]}
    for title, work, count, rows in (
        ("passes just beyond ε", false_passes, trials, (3, 10, 30, 100, 300, 2000, 20_000)),
        (f"fails of {SLICES} slices just inside ε", false_fails, trials // 2, (30, 1500)),
    ):
        table = over(work, count, **axes, rows=rows)
        print(f"{title}, in % of {count:,} trials, by rows")
        print(markdown(table.pivot("rows", values="%"), 1), flush=True)
        aims.at_most(f"the most {title}", table["%"].max() / 100, MOST_ERRORS)

    print("passes so far of a model at ε, in %:", false_passes_at_any_look(trials))

    table = over(pooled_passes, trials, model=POOLED, design=DESIGNS)
    print(f"passes on MMLU's sizes, pooled, in % of {trials:,} trials")
    print(markdown(table.pivot("design", values="%"), 1))
    is_beyond = pl.col("model").str.starts_with("beyond")
    aims.at_most("the most false pooled passes", table.filter(is_beyond)["%"].max() / 100, 0.05)
    for (design,), own in table.filter(~is_beyond).group_by("design", maintain_order=True):
        aims.at_least(f"a calibrated model passes, {design}", own["%"].min() / 100, 0.9)
    return aims.status


if __name__ == "__main__":
    sys.exit(main())
