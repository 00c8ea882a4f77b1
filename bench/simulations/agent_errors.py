"""Whether the escalation threshold keeps its promise, and the agent studies' intervals cover.

    python -m simulations.agent_errors [--trials 500]

A task's chance of success is uniform from 0.5 to 1, and each of its runs states that chance.
"""

import sys
from functools import partial

import numpy as np
import polars as pl

from common.report import Aims, markdown, read_sizes
from common.trials import LEAST_COVERAGE, covered, over, simulate

ERROR_RATE, RUNS = 0.1, 5
DESIGNS = "one run", "independent runs", "identical runs", "weights", "ties"


def runs(rng: np.random.Generator, tasks: int, design: str) -> pl.DataFrame:
    task = np.arange(tasks).repeat(RUNS if design.endswith("runs") else 1)
    chance = rng.uniform(0.5, 1, tasks)[task]
    luck = rng.random(tasks)[task] if design == "identical runs" else rng.random(len(task))
    frame = pl.DataFrame({"id": task, "confidence": chance, "correct": luck < chance})
    if design == "ties":
        frame = frame.with_columns((pl.col("confidence") * 20).floor() / 20)
    weight = rng.lognormal(size=len(task))
    return frame.with_columns(severity=0.5 * ~pl.col("correct"), weight=weight)


def promise(design: str, tasks: int, trials: int) -> dict[str, object]:
    """Count the thresholds t that keep their promise: the true error rate is (1 − t)/2."""
    settings = ["studies=abstention", f"abstention={{thresholds:0,error_rates:{ERROR_RATE}}}"]
    settings += ["data.id=id", "bootstrap.resamples=0", "split.folds=2"]
    if design == "weights":
        settings.append("data.weight=weight")
    figures = simulate(partial(runs, tasks=tasks, design=design), settings, trials, "metrics")
    found = figures.filter(metric="escalation_threshold")["value"]
    return {
        "kept": 1 - ((1 - found) / 2 > ERROR_RATE + 1e-9).sum() / trials,
        "gave a threshold": found.count() / trials,
        "its median": found.median(),
    }


def seldom_checked(rng: np.random.Generator, tasks: int) -> pl.DataFrame:
    frame = runs(rng, tasks, "independent runs")
    chance = np.where(frame["confidence"] < 0.75, 0.9, 0.2)
    return frame.with_columns(
        correct=pl.when(pl.Series(rng.random(len(frame)) < chance)).then("correct")
    )


def coverage(tasks: int, trials: int) -> dict[str, object]:
    settings = ["data.id=id", "bootstrap.buckets=512", "abstention.error_rates=[]"]
    every = partial(runs, tasks=tasks, design="independent runs")
    figures = simulate(
        every, [*settings, "studies=[repeats,severity,abstention]"], trials, "metrics"
    )
    settings += ["studies=verification", "verification.bins=4", "metrics=[accuracy,gap]"]
    figures.extend(simulate(partial(seldom_checked, tasks=tasks), settings, trials, "metrics"))
    truths = {
        ("pass_hat_k", 3): (1 - 0.5**4) / 2,
        ("pass_at_k", 3): 1 - 0.5**4 / 2,
        ("outcome_consistency", None): 1 / 3 + 2 / 3 / RUNS,
        ("safety", None): 0.875,
        ("penalised_score", 0.75): 0.25,
        ("weighted_accuracy", None): 0.75,
        ("weighted_gap", None): 0,
    }
    return {
        metric: covered(figures.filter(pl.col("param").eq_missing(param), metric=metric), truth)
        for (metric, param), truth in truths.items()
    }


def main() -> int:
    trials, aims = read_sizes(__doc__, trials=500).trials, Aims()
    kept = over(promise, trials, design=DESIGNS, tasks=(500, 1000, 5000))
    print(markdown(kept, 3))
    aims.at_least("the promise is kept", kept["kept"].min(), 0.95)
    table = over(coverage, trials, tasks=(50, 1000))
    print(markdown(table, 3))
    aims.at_least("the lowest coverage", table.drop("tasks").min_horizontal().min(), LEAST_COVERAGE)
    return aims.status


if __name__ == "__main__":
    sys.exit(main())
