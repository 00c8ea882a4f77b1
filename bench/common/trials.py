"""Many simulated samples through the product, each as one model of a job."""

import functools
import itertools
import multiprocessing
import os
import warnings
from collections.abc import Callable, Iterable
from concurrent.futures import ProcessPoolExecutor
from typing import Any, NamedTuple

import numpy as np
import polars as pl
import torch

import calsweep
from calsweep.core import machine

MOST_ERRORS, LEAST_COVERAGE = 0.05, 0.93
_TRIALS_A_SEED, _SHARED_LUCK = 20, 0.7

Draw = Callable[[np.random.Generator], pl.DataFrame]


class Design(NamedTuple):
    rows_a_unit: int
    settings: list[str]


DESIGNS = {
    "plain": Design(1, []),
    "weights": Design(1, ["data.weight=weight"]),
    "clusters": Design(3, ["data.id=id"]),
    "both": Design(3, ["data.id=id", "data.weight=weight"]),
}


def luck_of(rng: np.random.Generator, unit: np.ndarray) -> np.ndarray:
    """Uniform numbers, which the rows of one unit mostly share."""
    own = rng.random(len(unit))
    return np.where(rng.random(len(unit)) < _SHARED_LUCK, rng.random(unit.max() + 1)[unit], own)


def answers(
    rng: np.random.Generator, unit: np.ndarray, gap: Any, span: tuple[float, float], **more: Any
) -> pl.DataFrame:
    """Draw rows that are right with the chance c − gap, so the true ECE is the gap in any bins."""
    confidence = rng.uniform(*span, len(unit))
    columns = {"confidence": confidence, "correct": luck_of(rng, unit) < confidence - gap}
    return pl.DataFrame({**columns, "id": unit, "weight": rng.lognormal(size=len(unit)), **more})


def simulate(draw: Draw, settings: list[str], trials: int, *tables: str) -> pl.DataFrame:
    """Evaluate `trials` samples, and return these tables of their results, stacked."""
    rng, found = np.random.default_rng(0), []
    for first in range(0, trials, _TRIALS_A_SEED):
        numbers = range(first, min(trials, first + _TRIALS_A_SEED))
        data = pl.concat(draw(rng).with_columns(trial=number) for number in numbers)
        own = ["data.by=trial", "calibrators=none", "metrics=ece", f"bootstrap.seed={first}"]
        own += ["data.id=null", "data.due=own"]
        with warnings.catch_warnings(action="ignore"):
            results = calsweep.evaluate(data=data, overrides=[*own, "device=cpu", *settings])
        found += [getattr(results, table) for table in tables]
    return pl.concat(found, how="diagonal")


def share(verdict: str, draw: Draw, settings: list[str], trials: int) -> float:
    """Return the share of trials whose gate has this verdict."""
    return share_of(verdict, simulate(draw, settings, trials, "gates"))


def share_of(verdict: str, gates: pl.DataFrame) -> float:
    count, doubted = gates["trial"].n_unique(), gates.filter("binding")
    fails, unsettled = (
        set(doubted.filter(verdict=word)["trial"]) for word in ("fail", "inconclusive")
    )
    return {"fail": len(fails), "pass": count - len(fails | unsettled)}[verdict] / count


def covered(figures: pl.DataFrame, truth: Any) -> float:
    holds = (pl.col("ci_low") <= truth) & (pl.col("ci_high") >= truth)
    return float(figures.select(holds.mean()).item())


def workers() -> ProcessPoolExecutor:
    """Return a pool with a process of one thread for each core."""
    os.environ.update(machine.thread_settings(1))
    spawn = multiprocessing.get_context("spawn")
    return ProcessPoolExecutor(torch.get_num_threads(), spawn, torch.set_num_threads, (1,))


def over(work: Callable[..., dict[str, Any]], trials: int, **axes: Iterable[Any]) -> pl.DataFrame:
    """A row for each combination of the axes, with what `work` found there."""
    settings = list(itertools.product(*axes.values()))
    with workers() as pool:
        found = list(pool.map(functools.partial(work, trials=trials), *zip(*settings, strict=True)))
    rows = zip(settings, found, strict=True)
    return pl.DataFrame(dict(zip(axes, setting, strict=True)) | row for setting, row in rows)
