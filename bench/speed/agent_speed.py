"""Repeated runs of an agent: time and memory as the log grows, beside reading it with polars.

    python -m speed.agent_speed [--tasks 200000]

Each size runs in a process of its own, whose peak includes its imports. Linux only.
"""

import multiprocessing
import sys
import tempfile
import warnings
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np
import polars as pl

import calsweep
from common.report import Aims, hardware, markdown, medians, megabytes, read_sizes

RUNS, ACTIONS, TOOLS = 5, 20, 12
SETTINGS = "studies=[repeats,severity,abstention]", "data.id=task", "data.resources=[tokens,cost]"


def write(path: Path, tasks: int) -> None:
    rng, rows = np.random.default_rng(0), tasks * RUNS
    task, names = rng.permutation(rows) // RUNS, pl.Series([f"tool_{n}" for n in range(TOOLS)])
    chance = rng.uniform(0.5, 1, tasks)[task]
    actions = names.gather(rng.integers(TOOLS, size=rows * ACTIONS)).reshape((rows, ACTIONS))
    columns = {
        "task": task,
        "confidence": chance * rng.uniform(0.9, 1, rows),
        "correct": rng.random(rows) < chance,
        "abstained": rng.random(rows) < 0.1,
        "severity": rng.choice([0, 0.25, 0.5, 1], rows),
        "actions": actions.arr.to_list(),
        "tokens": rng.integers(100, 10_000, rows),
        "cost": rng.random(rows),
    }
    pl.DataFrame(columns).write_parquet(path)


def measure(path: Path) -> dict[str, float]:
    settings = [*SETTINGS, "device=cpu", "resume=false"]
    run = partial(calsweep.run, path, path.with_suffix(""), settings)
    with warnings.catch_warnings(action="ignore"):
        run()
        peak = megabytes("VmHWM")
        seconds = medians({"seconds": run, "polars reads it": partial(pl.read_parquet, path)}, 3)
    return seconds | {"peak GB": peak / 1000}


def main() -> int:
    most, aims, rows = read_sizes(__doc__, tasks=200_000).tasks, Aims(), []
    print(f"{RUNS} runs a task, of {ACTIONS} actions each, on {hardware()}")
    spawn = multiprocessing.get_context("spawn")
    with (
        tempfile.TemporaryDirectory() as folder,
        ProcessPoolExecutor(1, spawn, max_tasks_per_child=1) as pool,
    ):
        for tasks in most // 4, most // 2, most:
            path = Path(folder, f"{tasks}.parquet")
            pool.submit(write, path, tasks).result()
            rows.append({"runs": tasks * RUNS} | pool.submit(measure, path).result())
    print(markdown(pl.DataFrame(rows), 2))
    aims.at_most("seconds", rows[-1]["seconds"], 30)
    aims.at_most("peak GB", rows[-1]["peak GB"], 2)
    aims.at_most("time at four times the runs", rows[-1]["seconds"] / rows[0]["seconds"], 5)
    return aims.status


if __name__ == "__main__":
    sys.exit(main())
