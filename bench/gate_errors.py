"""How often the gate and the drift flag are wrong, and whether the studies' intervals cover.

    python bench/gate_errors.py [--trials 500]

An outcome is right with the chance c − gap, so the true ECE is the gap under any binning.
"""

import itertools
import multiprocessing
import sys
import warnings
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from typing import Any

import numpy as np
import polars as pl
import torch

import calsweep
from report import Aims, markdown, read_sizes

EPSILON, HAIR, SLICES, TURNS = 0.05, 0.001, 50, 20
MOST_ERRORS, LEAST_COVERAGE = 0.05, 0.93
CONFIDENCES = {"always 0.99": (0.99, 0.99), "0.4 to 1": (0.4, 1)}
_TRIALS_A_SEED, _SHARED_LUCK, _STAYS = 20, 0.7, 0.85

Draw = Callable[[np.random.Generator], pl.DataFrame]


def answers(
    rng: np.random.Generator, unit: np.ndarray, gap: Any, span: tuple[float, float], **more: Any
) -> pl.DataFrame:
    """Rows of one unit mostly share their luck."""
    confidence, own = rng.uniform(*span, len(unit)), rng.random(len(unit))
    luck = np.where(rng.random(len(unit)) < _SHARED_LUCK, rng.random(unit.max() + 1)[unit], own)
    columns = {"confidence": confidence, "correct": luck < confidence - gap, "id": unit}
    return pl.DataFrame({**columns, "weight": rng.lognormal(size=len(unit)), **more})


def conversations(
    rng: np.random.Generator, count: int, gap: Callable[[np.ndarray], Any], end_early: bool
) -> pl.DataFrame:
    lengths = rng.geometric(1 - _STAYS, count).clip(max=TURNS) if end_early else [TURNS] * count
    turn = np.concatenate([np.arange(length) for length in lengths])
    return answers(rng, np.arange(count).repeat(lengths), gap(turn), (0.6, 1), turn=turn)


def simulate(draw: Draw, settings: list[str], trials: int, table: str) -> pl.DataFrame:
    rng, found = np.random.default_rng(0), []
    for first in range(0, trials, _TRIALS_A_SEED):
        numbers = range(first, min(trials, first + _TRIALS_A_SEED))
        data = pl.concat(draw(rng).with_columns(trial=number) for number in numbers)
        own = ["data.by=trial", "calibrators=none", "metrics=ece", f"bootstrap.seed={first}"]
        with warnings.catch_warnings(action="ignore"):
            results = calsweep.evaluate(data=data, overrides=[*own, "device=cpu", *settings])
        found.append(getattr(results, table))
    return pl.concat(found)


def share(verdict: str, draw: Draw, settings: list[str], trials: int) -> float:
    """Of trials with this verdict in any check."""
    gates = simulate(draw, settings, trials, "gates")
    return gates.filter(verdict=verdict)["trial"].n_unique() / trials


def _design(name: str) -> tuple[int, list[str]]:
    return (1, []) if name == "plain" else (3, ["data.id=id", "data.weight=weight"])


def false_passes(confidence: str, design: str, rows: int, trials: int) -> float:
    size, settings = _design(design)
    draw = partial(
        answers, unit=np.arange(rows) // size, gap=EPSILON + HAIR, span=CONFIDENCES[confidence]
    )
    return share("pass", draw, [f"gate.epsilon={EPSILON}", *settings], trials)


def false_fails(confidence: str, design: str, rows: int, trials: int) -> float:
    (size, settings), places = _design(design), np.arange(SLICES * rows)
    draw = partial(
        answers,
        unit=places // size,
        gap=EPSILON - HAIR,
        span=CONFIDENCES[confidence],
        topic=places // rows,
    )
    return share("fail", draw, [f"gate.epsilon={EPSILON}", "slices=topic", *settings], trials)


GAPS: dict[str, Callable[[np.ndarray], Any]] = {
    "0": lambda _: 0,
    "0.1": lambda _: 0.1,
    "up 0.02 a turn": lambda turn: 0.02 * turn,
}


def flags(gap: str, lengths: str, count: int, trials: int) -> float:
    draw = partial(conversations, count=count, gap=GAPS[gap], end_early=lengths == "uneven")
    return share("fail", draw, ["studies=drift", "data.id=id"], trials)


def coverage(count: int, trials: int) -> dict[str, Any]:
    """The gap is 0.05 + 0.01 a turn, and turns are also the conditions."""
    draw = partial(conversations, count=count, gap=lambda turn: 0.05 + 0.01 * turn, end_early=True)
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
        ("all", "drift_acceleration", None): 0,
        ("all", "accuracy_slope", None): -0.01,
        ("all", "confidence_slope", None): 0,
        (str(turn), "robustness", None): (0.75 - 0.01 * turn) / 0.75,
    }
    found: dict[str, Any] = {"conversations": count}
    for (where, metric, param), truth in truths.items():
        own = figures.filter(pl.col("param").eq_missing(param), slice=where, metric=metric)
        found[metric] = ((own["ci_low"] <= truth) & (own["ci_high"] >= truth)).mean()
    return found


def main() -> int:
    trials, aims, designs = (
        read_sizes(__doc__, trials=500).trials,
        Aims(),
        ["plain", "weights and clusters"],
    )
    parts = {
        "passes of a model just beyond ε": (
            false_passes,
            CONFIDENCES,
            designs,
            (3, 10, 30, 100, 300, 2000, 20_000),
            trials,
        ),
        f"fails of {SLICES} slices just inside ε": (
            false_fails,
            CONFIDENCES,
            designs,
            (30, 1500),
            trials // 2,
        ),
        "flags": (flags, GAPS, ["even", "uneven"], (10, 100, 2000), trials),
    }
    spawn = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(torch.get_num_threads(), spawn, torch.set_num_threads, (1,)) as pool:
        for title, (work, *axes, count) in parts.items():
            settings = list(itertools.product(*axes))
            shares = pool.map(partial(work, trials=count), *zip(*settings, strict=True))
            rows = [
                (*setting, 100 * found) for setting, found in zip(settings, shares, strict=True)
            ]
            table = pl.DataFrame(rows, ["model", "design", "size", "%"], orient="row")
            print(f"{title}, in % of {count:,} trials, by size")
            print(markdown(table.pivot("size", values="%"), 1), flush=True)
            errors = table.filter(~pl.col("model").str.starts_with("up"))["%"]
            aims.at_most(f"the most false {title}", errors.max() / 100, MOST_ERRORS)
        table = pl.DataFrame(pool.map(partial(coverage, trials=trials), (50, 1000)))
    print(f"Coverage in {trials:,} trials")
    print(markdown(table, 3))
    aims.at_least(
        "the lowest coverage", table.drop("conversations").min_horizontal().min(), LEAST_COVERAGE
    )
    return aims.status


if __name__ == "__main__":
    sys.exit(main())
