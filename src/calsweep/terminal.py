"""A sweep as the terminal shows it: progress and messages on stderr, results on stdout."""

import sys
import time
import traceback

import polars as pl
from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeElapsedColumn
from rich.text import Text

from calsweep.errors import InputError, counted
from calsweep.kernels.interface import DeviceError
from calsweep.summary import printable, summarise
from calsweep.sweep import Outcome, Sweep, describe

_PATIENCE = 0.5  # seconds before a progress bar is worth showing
_PIPED_WIDTH = 200
_MOST_WARNINGS = 10  # of one job; the table `jobs` has them all


def error(message: str) -> None:
    _say("error", "bold red", message)


def _say(kind: str, style: str, message: str) -> None:
    Console(stderr=True).print(
        Text.assemble((f"{kind}: ", style), printable(message)), soft_wrap=True
    )


def follow(sweep: Sweep) -> int:
    """Run a sweep, show it, and give the exit status."""
    started, metrics, statuses = time.perf_counter(), [], []
    with _Bar(len(sweep.jobs)) as bar:
        for outcome in sweep.run(bar.show):
            bar.next_job()
            _report(outcome, named=len(sweep.jobs) > 1)
            if outcome.error:
                statuses.append(2 if isinstance(outcome.error, InputError) else 1)
            else:
                metrics.append(pl.DataFrame(outcome.tables["metrics"]))
    if metrics:
        console = Console(highlight=False)
        table, levels = pl.concat(metrics), {job.config.bootstrap.level for job in sweep.jobs}
        for line in summarise(table, console.width if sys.stdout.isatty() else _PIPED_WIDTH):
            console.print(line, soft_wrap=True)
        if table["ci_low"].is_not_null().any():
            level = f"{levels.pop() * 100:g}% " if len(levels) == 1 else ""
            console.print(Text(f"In brackets: {level}intervals.", "dim"))
        failed = f", {len(statuses):,} failed," if statuses else ""
        folder, seconds = sweep.folder.path, time.perf_counter() - started
        done = f"{counted(len(metrics), 'job')} done{failed} in {seconds:.1f} s."
        console.print(Text(printable(f"{done} Results are in {folder}")), soft_wrap=True)
        reading = f"Read them with polars.read_parquet({str(folder / 'metrics')!r})"
        console.print(Text(reading), soft_wrap=True)
    return min(statuses, default=0)


def _report(outcome: Outcome, named: bool) -> None:
    title = outcome.job.title
    prefix = f"{title}: " if named else ""
    for warning in outcome.warnings[:_MOST_WARNINGS]:
        _say("warning", "yellow", prefix + warning)
    if (more := len(outcome.warnings) - _MOST_WARNINGS) > 0:
        _say("warning", "yellow", f"{prefix}{more:,} more are in the table `jobs`.")
    if outcome.error:
        if not isinstance(outcome.error, InputError | DeviceError | OSError | MemoryError):
            traceback.print_exception(outcome.error)  # a fault of calsweep's own
        message = describe(outcome.error)
        error(message if message.startswith(title) else prefix + message)
    if outcome.had_results:
        fate = "Kept" if outcome.error else "Replaced"
        _say("note", "cyan", f"{fate} the earlier results of {title}.")


class _Bar:
    """Shown only on a terminal, and only once the work has proved long."""

    def __init__(self, jobs: int) -> None:
        self._jobs, self._job, self._started = jobs, 1, time.perf_counter()
        columns = (
            TextColumn("{task.description}", markup=False),
            BarColumn(),
            TaskProgressColumn(),
            TimeElapsedColumn(),
        )
        self._progress = Progress(
            *columns, console=Console(stderr=True), transient=True, disable=not sys.stderr.isatty()
        )
        self._task = self._progress.add_task("", total=1.0, visible=False)

    def __enter__(self) -> "_Bar":
        self._progress.start()
        return self

    def __exit__(self, *_: object) -> None:
        if not self._progress.disable:
            self._progress.stop()

    def next_job(self) -> None:
        self._job += 1

    def show(self, task: str, share: float) -> None:
        if self._jobs > 1:
            task = f"job {self._job:,} of {self._jobs:,}: {task}"
        is_long = time.perf_counter() - self._started > _PATIENCE
        # rich stops a task's clock for good once it is complete.
        self._progress.update(
            self._task, description=task, completed=min(share, 0.999), visible=is_long
        )
