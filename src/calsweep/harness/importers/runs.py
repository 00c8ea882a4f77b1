"""The steps that importers share: find logs, check their runs, and write one file."""

import collections
import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import polars as pl
import pyarrow as pa

from calsweep.core.errors import InputError, counted, listing
from calsweep.io.storage.location import Location
from calsweep.io.storage.stored_settings import with_settings
from calsweep.io.storage.table_file import Output, write_tables

Settings = dict[str, Any]


class UnusableError(Exception):
    """A log that has nothing to import, with the reason. In a folder it is skipped."""


class OtherTaskError(Exception):
    """A log of a task that was not asked for, with its name."""


def require_task(name: str, wanted: str | None) -> None:
    if wanted not in (None, name, name.split("/")[-1]):
        raise OtherTaskError(name)


@dataclass
class Run:
    """One model on one task."""

    log: Path
    model: str
    task: str
    when: str
    rows: pl.DataFrame
    accuracy: float  # counted as the harness counts it
    published: float | None  # the harness's own figure
    settings: Settings = field(default_factory=dict)  # that the task asks for
    notes: list[str] = field(default_factory=list)
    counted_on: str = ""  # words that follow the accuracy, if the harness leaves rows out of it


class Imported(NamedTuple):
    lines: list[str]
    warnings: list[str]


def find_logs(source: str, is_log: Callable[[Path], bool], harness: str) -> list[Path]:
    """Return the file `source`, or the logs in that folder and below it."""
    path = Path(source).expanduser()
    if path.is_file():
        return [path]
    if not path.is_dir():
        raise InputError(f"{source}: no such file or folder. Give a local path.")
    found = [file.relative_to(path) for file in path.rglob("*") if is_log(file) and file.is_file()]
    # macOS leaves a hidden ._ file beside each, and Jupyter copies into a hidden folder.
    logs = [path / log for log in found if not any(part.startswith(".") for part in log.parts)]
    if not logs:
        raise InputError(f"{source}: this folder holds no log of {harness}. Check the path.")
    return sorted(logs)


def import_runs(
    logs: Sequence[Path],
    read: Callable[[Path], Run],
    suggest: Callable[[pl.DataFrame, list[str]], Settings],
    out: Output,
    is_checked: bool,
) -> Imported:
    """Write the logs' runs as one file. `suggest` gives the rows' settings, and adds warnings."""
    target = out.parquet_file([str(log.resolve()) for log in logs])
    runs, warnings = [], []
    others: set[str] = set()
    for log in logs:
        try:
            runs.append(read(log))
        except UnusableError as reason:
            warnings.append(f"Skipped {log}: {reason}")
        except OtherTaskError as other:
            others.add(other.args[0])
    if others and not runs and not warnings:
        raise InputError(f"--task names none of the tasks, {listing(sorted(others))}.")
    if not runs:
        raise InputError(f"There is nothing to import. {' '.join(warnings[:5])}")
    if len({repr(run.settings) for run in runs}) > 1:
        tasks = sorted({run.task for run in runs})
        raise InputError(f"The tasks {listing(tasks)} need other settings. Pick one with --task.")
    _tell_reruns_apart(runs)
    lines = [_checked(run, is_checked, warnings) for run in runs]
    frames = [
        run.rows.select(pl.lit(run.model).alias("model"), pl.lit(run.task).alias("task"), pl.all())
        for run in runs
    ]
    rows = pl.concat(frames, how="diagonal_relaxed")
    settings = {"data.by": ["model"], "data.id": ["task", "question"]}
    if rows["task"].n_unique() > 1:
        settings["slices"] = ["task"]
    settings |= suggest(rows, warnings) | runs[0].settings
    return Imported([*lines, write_rows(target, rows.to_arrow(), settings)], warnings)


def write_rows(target: Location, rows: pa.Table, settings: Settings) -> str:
    """Write the rows with the settings that they carry, and return a line that says so."""
    write_tables(target, "import", [with_settings(rows, settings)])
    return f"Wrote {counted(len(rows), 'row')} to {target}. Next: calsweep run {target}"


def _tell_reruns_apart(runs: Sequence[Run]) -> None:
    """Name each run of a model that ran a task twice as a model: it may be another checkpoint."""
    for mark_of in map(operator.attrgetter, ("when", "log.parent", "log.name")):
        counts = collections.Counter((run.model, run.task) for run in runs)
        twice = {model for (model, _), count in counts.items() if count > 1}
        for run in runs:
            if run.model in twice and mark_of(run):
                run.model += f" ({mark_of(run)})"


def _checked(run: Run, is_checked: bool, warnings: list[str]) -> str:
    """Check a run's accuracy against the harness's own, and return a line that reports it."""
    warnings += [f"{run.log}: {note}" for note in run.notes]
    rows = counted(len(run.rows), "row")
    accuracy = f"{run.accuracy:.6g}"
    matches = f"{run.model} on {run.task}: {rows}, accuracy {accuracy}{run.counted_on}"
    if run.published is None:
        return f"{matches}; the harness has no score to check it by."
    if math.isclose(run.accuracy, run.published, abs_tol=1e-6):
        return f"{matches}, as the harness has it."
    differs = f"{run.log}: the accuracy is {accuracy}, and the harness's {run.published:.6g}."
    if is_checked:
        raise InputError(
            f"{differs} The log may be cut off, or scored in its own way. To import it all the "
            "same, add --unchecked."
        )
    warnings.append(differs)
    return f"{matches}, unlike the harness's."
