"""Run a list of expected figures, and print each beside the one that calsweep computes.

    python scripts/check_published.py EXPECTED.json [PART ...]

The file lists runs: {"part", "file", "overrides", "expect"}, with `file` relative to it. Each
entry of `expect` is {"where", "value", "tolerance", "origin"}, and `where` must pick one row of
the table `metrics`. The exit status is 1 if any figure is missed.
"""

import argparse
import json
import sys
import tempfile
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import polars as pl
from rich.console import Console
from rich.table import Table
from rich.text import Text

import calsweep

COLUMNS = ("file", "figure", "origin", "expected", "computed", "tolerance", "verdict")


def check(run: dict[str, Any], folder: Path) -> Iterator[tuple[str, ...]]:
    try:
        with tempfile.TemporaryDirectory() as out, warnings.catch_warnings(action="ignore"):
            metrics = calsweep.run(folder / run["file"], out, run["overrides"]).metrics
    except calsweep.InputError as error:
        yield run["file"], str(error), "", "", "", "", "MISSED"
        return
    for figure in run["expect"]:
        values = metrics.filter(pl.col(key) == value for key, value in figure["where"].items())[
            "value"
        ]
        holds = len(values) == 1 and abs(values[0] - figure["value"]) <= figure["tolerance"]
        yield (
            run["file"],
            " ".join(str(value) for value in figure["where"].values() if value != "all"),
            figure["origin"],
            f"{figure['value']:.10g}",
            f"{values[0]:.10g}" if len(values) == 1 else f"{len(values)} rows",
            f"{figure['tolerance']:g}",
            "holds" if holds else "MISSED",
        )


def main(arguments: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("expected", type=Path)
    parser.add_argument("parts", nargs="*", help="the parts to run (default: all)")
    options = parser.parse_args(arguments)
    runs = json.loads(options.expected.read_text("utf-8-sig"))
    chosen = [run for run in runs if not options.parts or run["part"] in options.parts]
    rows = [row for run in chosen for row in check(run, options.expected.parent)]

    table = Table(*COLUMNS, box=None)
    for row in rows:
        table.add_row(*map(Text, row))
    Console(width=170).print(table)
    missed = sum(row[-1] != "holds" for row in rows)
    print(f"{len(rows) - missed} of {len(rows)} figures hold")
    return 1 if missed or not rows else 0


if __name__ == "__main__":
    sys.exit(main())
