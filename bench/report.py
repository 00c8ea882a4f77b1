"""How the benchmarks print: tables for the manual, and each aim as met or missed."""

import os
import platform
import re
from pathlib import Path
from typing import Any

import polars as pl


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
    def __init__(self) -> None:
        self.status = 0

    def at_least(self, what: str, value: Any, aim: float) -> None:
        self._note(what, value, f"at least {aim:g}", value >= aim)

    def at_most(self, what: str, value: Any, aim: float) -> None:
        self._note(what, value, f"at most {aim:g}", value <= aim)

    def _note(self, what: str, value: float, aim: str, met: bool) -> None:
        print(f"{'met   ' if met else 'MISSED'} {what}: {value:.4g} (aim: {aim})")
        self.status |= not met
