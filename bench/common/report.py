"""What the benchmarks share: sizes, timing, tables for the manual, and aims met or missed."""

import argparse
import multiprocessing
import os
import platform
import re
import statistics
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any, TypeVar

import polars as pl

Result = TypeVar("Result")

MISSED = 3  # an exit status that no crash has


def markdown(frame: pl.DataFrame, digits: int) -> str:
    def line(cells: Any) -> str:
        return (
            "| "
            + " | ".join(f"{c:.{digits}f}" if isinstance(c, float) else str(c) for c in cells)
            + " |"
        )

    rows = [frame.columns, ["---"] * frame.width, *frame.iter_rows()]
    return "\n".join(map(line, rows)) + "\n"


def hardware() -> str:
    info = Path("/proc/cpuinfo")
    model = re.search(r"model name\s*: (.*)", info.read_text()) if info.exists() else None
    return f"{os.cpu_count()} cores of {model[1] if model else platform.machine()}"


class Aims:
    """Prints each aim as met or missed. `status` is the script's exit status."""

    def __init__(self) -> None:
        self.status = 0

    def at_least(self, what: str, value: Any, aim: float) -> None:
        self._note(what, value, f"at least {aim:g}", value >= aim)

    def at_most(self, what: str, value: Any, aim: float) -> None:
        self._note(what, value, f"at most {aim:g}", value <= aim)

    def _note(self, what: str, value: float, aim: str, met: bool) -> None:
        print(f"{'met   ' if met else 'MISSED'} {what}: {value:.4g} (aim: {aim})")
        self.status = self.status if met else MISSED


def read_sizes(about: str | None, **defaults: int) -> argparse.Namespace:
    """A benchmark's command line: one flag for each of its sizes."""
    parser = argparse.ArgumentParser(
        description=about, formatter_class=argparse.RawTextHelpFormatter
    )
    for name, default in defaults.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    return parser.parse_args()


def medians(contenders: dict[str, Callable[[], object]], repeats: int = 7) -> dict[str, float]:
    """Return each contender's median seconds, taken in turns after one run that is not timed."""
    seconds: dict[str, list[float]] = {name: [] for name in contenders}
    for _ in range(1 + repeats):
        for name, work in contenders.items():
            start = time.perf_counter()
            work()
            seconds[name].append(time.perf_counter() - start)
    return {name: statistics.median(times[1:]) for name, times in seconds.items()}


def megabytes(field: str) -> float:
    """Return this process's size on Linux: VmRSS is its size now, and VmHWM its peak."""
    line = re.search(rf"{field}:\s*(\d+) kB", Path("/proc/self/status").read_text())
    assert line
    return int(line[1]) * 1024 / 1e6


def with_peak(work: Callable[[], Result]) -> tuple[Result, float, float]:
    """Return the work's result, its seconds, and the megabytes that its peak adds."""
    before, start = megabytes("VmRSS"), time.perf_counter()
    result = work()
    return result, time.perf_counter() - start, megabytes("VmHWM") - before


def in_new_process(function: Callable[..., Result], *arguments: object) -> Result:
    """Call the function in a new process, so that the peak of memory is its own."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()
