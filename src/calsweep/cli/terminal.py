"""A sweep as the terminal shows it: progress and messages on stderr, results on stdout."""

import collections
import functools
import sys
import time
import traceback
from collections.abc import Iterable, Sequence

import polars as pl
import pyarrow as pa
from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeElapsedColumn
from rich.text import Text

from calsweep.cli.standings import show_leaderboard, summarise_gates
from calsweep.cli.summary import summarise, summarise_differences, summarise_drift, summarise_slices
from calsweep.core.errors import InputError, counted, describe, is_foreseen
from calsweep.core.messages import printable, say
from calsweep.gate.leaderboard import rank_models
from calsweep.gate.verdicts import exit_status
from calsweep.io.results.frames import Results
from calsweep.io.storage.location import Location
from calsweep.report.wording import UnitCounts, of_stale_results
from calsweep.sweep.jobs.attempt import Outcome, Watcher, warnings_of
from calsweep.sweep.run import Sweep

_PATIENCE = 0.5  # seconds before a progress bar is worth showing
_PIPED_WIDTH = 200
_MOST_TITLES = 5


def follow(sweep: Sweep) -> int:
    """Run a sweep, show it, and give the exit status."""
    started, ended = time.perf_counter(), {}
    with _Bar(len(sweep.jobs)) as bar:

        def report(outcome: Outcome) -> None:
            bar.next_job()
            _report_error(outcome, named=len(sweep.jobs) > 1)
            ended[outcome.job.id] = outcome

        sweep.run(Watcher(report, bar.show, functools.partial(say, "note")))
    outcomes = [ended[job.id] for job in sweep.jobs if job.id in ended]
    for note in dict.fromkeys(note for outcome in outcomes for note in outcome.notes):
        say("note", note)
    for warning in warnings_of(outcomes, named=len(sweep.jobs) > 1):
        say("warning", warning)
    for status, fate in ("done", "Replaced"), ("failed", "Kept"):
        if titles := [o.job.title for o in outcomes if o.had_results and o.status == status]:
            say("note", f"{fate} the earlier results of {_some(titles)}.")
    for warning in sweep.folder.stray_warnings():
        say("warning", warning)
    _show_results(outcomes)
    _show_totals(outcomes, sweep.folder.location, time.perf_counter() - started)
    errors = (outcome.error for outcome in outcomes if outcome.error)
    statuses = [2 if isinstance(error, InputError) else 1 for error in errors]
    statuses += [exit_status(outcome.shown["gates"]) for outcome in outcomes if outcome.shown]
    return min(filter(None, statuses), default=0)


def _report_error(outcome: Outcome, named: bool) -> None:
    if outcome.error:
        if not is_foreseen(outcome.error):
            traceback.print_exception(outcome.error)
        message = describe(outcome.error)
        say("error", outcome.job.titled(message) if named else message)


def _show_results(outcomes: Sequence[Outcome]) -> None:
    if not (parts := [outcome.shown for outcome in outcomes if outcome.shown]):
        return
    table, comparisons, gates = (
        pl.DataFrame(pa.concat_tables(part[name] for part in parts).combine_chunks())
        for name in ("metrics", "comparisons", "gates")
    )
    console = Console(highlight=False)
    width = console.width if sys.stdout.isatty() else _PIPED_WIDTH
    _print([*summarise(table, width), *summarise_differences(comparisons, width)])
    _print([*summarise_drift(comparisons), *summarise_slices(comparisons)])
    if table["ci_low"].is_not_null().any():
        levels = {outcome.job.config.bootstrap.level for outcome in outcomes}
        level = f"{levels.pop() * 100:g}% " if len(levels) == 1 else ""
        console.print(Text(f"In brackets: {level}intervals.", "dim"))
    if lines := list(summarise_gates(gates, UnitCounts(table))):
        _print([Text(), *lines, Text()])


def _print(lines: Iterable[Text]) -> None:
    for line in lines:
        Console(highlight=False).print(line, soft_wrap=True)


def leaderboard(results: Results) -> None:
    _print(show_leaderboard(rank_models(results)))
    if unfinished := len(results.jobs.filter(pl.col("status") != "done")):
        say("note", f"{counted(unfinished, 'job')} failed or did not finish; see the table `jobs`.")
    for text in of_stale_results(results.jobs):
        say("warning", text)


def _show_totals(outcomes: Sequence[Outcome], folder: Location, seconds: float) -> None:
    count = collections.Counter(outcome.status for outcome in outcomes)
    if count["failed"] == len(outcomes) == 1:
        return  # its error says it all
    totals = f"{counted(count['done'], 'job')} done"
    if count["done"] < len(outcomes):
        totals += f", {count['skipped']:,} skipped as done before, {count['failed']:,} failed,"
    lines = [f"{totals} in {seconds:.1f} s."]
    if count["failed"] < len(outcomes):
        lines[0] += f" Results are in {folder}"
        metrics = folder / "metrics"
        readable = f"{folder.scheme}://{metrics.path}/" if folder.is_remote else metrics.path
        lines.append(f"Read them with polars.read_parquet({readable!r})")
    if failed := [outcome.job.title for outcome in outcomes if outcome.error]:
        lines.append(f"Failed: {_some(failed)}. The same command tries these again.")
    _print(Text(printable(line)) for line in lines)


def _some(titles: Sequence[str]) -> str:
    more = len(titles) - _MOST_TITLES
    return ", ".join(titles[:_MOST_TITLES]) + (f" and {more:,} more" if more > 0 else "")


class _Bar:
    """Shown only on a terminal, and only once the work has proved long."""

    def __init__(self, jobs: int) -> None:
        self._jobs, self._ended, self._started = jobs, 0, time.perf_counter()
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
        self._ended += 1

    def show(self, task: str, share: float) -> None:
        if self._jobs > 1:
            task = f"{self._ended:,} of {self._jobs:,} jobs ended: {task}"
            share = (self._ended + share) / self._jobs
        is_long = time.perf_counter() - self._started > _PATIENCE
        # rich stops a task's clock for good once it is complete.
        self._progress.update(
            self._task, description=task, completed=min(share, 0.999), visible=is_long
        )
