"""How often drift is flagged, rightly and wrongly, and whether the studies' intervals cover.

python -m simulations.drift_errors [--trials 300]
"""

import sys
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import polars as pl

from common.report import Aims, markdown, read_sizes
from common.trials import LEAST_COVERAGE, MOST_ERRORS, answers, covered, over, simulate

TURNS, _STAYS, _SPAN = 20, 0.85, (0.6, 1)


def conversations(
    rng: np.random.Generator, count: int, gap: Callable[[np.ndarray], Any], stays: float = 1
) -> pl.DataFrame:
    lengths = rng.geometric(1 - stays, count).clip(max=TURNS) if stays < 1 else [TURNS] * count
    turn = np.concatenate([np.arange(length) for length in lengths])
    return answers(rng, np.arange(count).repeat(lengths), gap(turn), _SPAN, turn=turn)


def survivors(rng: np.random.Generator, count: int) -> pl.DataFrame:
    """Draw conversations with one gap each, which last the longer the larger it is."""
    hardness = rng.random(count)
    lengths = 1 + (TURNS * hardness).astype(int)
    unit, turn = np.arange(count).repeat(lengths), np.concatenate(list(map(np.arange, lengths)))
    return answers(rng, unit, 0.55 * hardness[unit] ** 2, _SPAN, turn=turn)


def ending_on(rng: np.random.Generator, count: int, outcome: bool) -> pl.DataFrame:
    """Draw conversations that this outcome may end.

    Turns are independent, or a conversation that has lasted would be a lucky one.
    """
    unit, turn = np.divmod(np.arange(count * TURNS), TURNS)
    talks = answers(rng, np.arange(len(unit)), 0.1, _SPAN, turn=turn).with_columns(id=unit)
    ends = (pl.col("correct") == outcome) & pl.Series(rng.random(len(unit)) < 0.5)
    return talks.with_columns(ends=ends).filter(
        (pl.cum_sum("ends") - pl.col("ends")).over("id") == 0
    )


def one_outcome(rng: np.random.Generator, count: int, rise: float) -> pl.DataFrame:
    """Draw three turns that state a confidence in one outcome, as the sides of a debate do."""
    unit, turn = np.divmod(np.arange(count * 3), 3)
    start = rng.uniform(0.5, 0.8, count)
    confidence = (start[unit] + rise * turn + rng.normal(0, 0.05, len(unit))).clip(0, 1)
    columns = {"confidence": confidence, "correct": (rng.random(count) < start - 0.1)[unit]}
    return pl.DataFrame(
        columns | {"id": unit, "turn": turn, "weight": rng.lognormal(size=count)[unit]}
    )


STEADY = {
    "0": partial(conversations, gap=lambda _: 0),
    "0.1": partial(conversations, gap=lambda _: 0.1),
    "0.1, uneven": partial(conversations, gap=lambda _: 0.1, stays=_STAYS),
    "hard ones last longer": survivors,
    "an error may end it": partial(ending_on, outcome=False),
    "a success may end it": partial(ending_on, outcome=True),
    "0.1, one outcome": partial(one_outcome, rise=0),
    "falls from 0.2 to 0": partial(conversations, gap=lambda turn: 0.2 * (1 - turn / (TURNS - 1))),
}
GROWING = {
    "up 0.02 a turn": partial(conversations, gap=lambda turn: 0.02 * turn),
    "up 0.02 a turn, uneven": partial(conversations, gap=lambda turn: 0.02 * turn, stays=_STAYS),
    "up 0.05 a turn, one outcome": partial(one_outcome, rise=0.05),
    "up 0.005 a turn": partial(conversations, gap=lambda turn: 0.005 * turn),
    "a step of 0.25": partial(conversations, gap=lambda turn: 0.25 * (turn >= TURNS / 2)),
}


def flags(gap: str, weighted: bool, count: int, trials: int) -> dict[str, Any]:
    settings = ["studies=drift", "data.id=id"]
    if weighted:
        settings.append("data.weight=weight")
    figures = simulate(partial((STEADY | GROWING)[gap], count=count), settings, trials, "metrics")
    return {
        name: 100 * len(figures.filter(pl.col("ci_low") > most, metric=f"drift_{name}")) / trials
        for name, most in (("growing", 0), ("streak", 3))
    }


def coverage(count: int, trials: int) -> dict[str, Any]:
    """Measure coverage where the gap is 0.05 + 0.01 a turn, and turns are the conditions."""
    draw = partial(conversations, count=count, gap=lambda turn: 0.05 + 0.01 * turn, stays=_STAYS)
    settings = ["studies=[tail,drift,robustness]", "data={id:id,condition:turn}"]
    settings += ["tail={shares:0.1,thresholds:0.9}", "bootstrap.buckets=512"]
    figures = simulate(draw, settings, trials, "metrics")
    gap, turn = 0.05 + 0.01 * np.average(range(TURNS), weights=_STAYS ** np.arange(TURNS)), 5
    truths = {
        ("all", "tail_gap", 0.1): gap,
        ("all", "tail_ece", 0.1): gap,
        ("all", "confident_error_rate", 0.9): 0.05 + gap,
        ("all", "worst_slice_ece", None): 0.05 + 0.01 * (TURNS - 1),
        ("all", "turn_gap", turn): 0.05 + 0.01 * turn,
        ("all", "drift_slope", None): 0.01,
        ("all", "drift_trend", None): 0.01,
        ("all", "drift_acceleration", None): 0,
        ("all", "accuracy_slope", None): -0.01,
        ("all", "confidence_slope", None): 0,
        (str(turn), "robustness", None): (0.75 - 0.01 * turn) / 0.75,
    }
    return {
        metric: covered(
            figures.filter(pl.col("param").eq_missing(param), slice=where, metric=metric), truth
        )
        for (where, metric, param), truth in truths.items()
    }


def main() -> int:
    trials, aims = read_sizes(__doc__, trials=300).trials, Aims()
    table = over(flags, trials, gap=STEADY | GROWING, weighted=(False, True), count=(10, 100, 500))
    print(f"Flags in % of {trials:,} trials, by conversations")
    print(markdown(table.pivot("count", values=["growing", "streak"], separator=" "), 1))
    false = table.filter(pl.col("gap").is_in(list(STEADY))).select("growing", "streak")
    aims.at_most("the most false flags", false.max_horizontal().max() / 100, MOST_ERRORS)
    found = table.filter(gap="up 0.02 a turn", count=100)["growing"]
    aims.at_least("0.02 a turn is flagged in 100 conversations", found.min() / 100, 0.9)

    found = table.filter(gap="up 0.05 a turn, one outcome", count=100, weighted=False)["growing"]
    aims.at_least("a rise with one outcome is flagged in 100", found.item() / 100, 0.8)

    table = over(coverage, trials, conversations=(50, 1000))
    print(f"Coverage in {trials:,} trials")
    print(markdown(table, 3))
    lowest = table.drop("conversations").min_horizontal().min()
    aims.at_least("the lowest coverage", lowest, LEAST_COVERAGE)
    return aims.status


if __name__ == "__main__":
    sys.exit(main())
