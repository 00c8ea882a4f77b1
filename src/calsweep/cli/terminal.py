"""A sweep as the terminal shows it: progress and messages on stderr, results on stdout."""

import collections
import contextlib
import functools
import sys
import time
import traceback
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Sized

import polars as pl
import pyarrow as pa
from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeElapsedColumn
from rich.text import Text

from calsweep.core.errors import InputError, TooEarlyError, counted, describe, is_foreseen
from calsweep.core.messages import say
from calsweep.gate.verdicts import exit_status
from calsweep.io.results.frames import Results
from calsweep.io.results.layout import styled
from calsweep.io.results.sides import with_baselines, with_both_sides
from calsweep.io.storage.location import Location
from calsweep.report.checks import UnitCounts, gate_lines
from calsweep.report.leaderboard import rank_models
from calsweep.report.standings import leaderboard_lines
from calsweep.report.summary import summary_lines
from calsweep.report.verdict import of_stale_results, unfinished
from calsweep.sweep.jobs.attempt import Outcome, Watcher, warnings_of
from calsweep.sweep.run import Sweep

_PATIENCE = 0.5  # seconds before a progress bar is worth showing
_PIPED_WIDTH = 200
_MOST_TITLES = 5
_PARTS_TO_JOIN = 256


def follow(sweep: Sweep) -> int:
    """Run a sweep, show it, and give the exit status."""
    started = time.perf_counter()
    ended: dict[str, Outcome] = {}
    planned, tables = {job.id: job for job in sweep.jobs}, _Tables()
    with _progress_bar(len(sweep.jobs), ended) as show:

        def report(outcome: Outcome) -> None:
            _report_error(outcome, named=len(sweep.jobs) > 1)
            if not outcome.job.is_shown:
                tables.add(outcome.shown)
                outcome = outcome._replace(shown={})
            # One from another process has a copy of its job.
            ended[outcome.job.id] = outcome._replace(job=planned[outcome.job.id])

        sweep.run(Watcher(report, show, functools.partial(say, "note")))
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
    for outcome in outcomes:
        tables.add(outcome.shown)
    _show_results(outcomes, tables)
    _show_totals(outcomes, sweep.folder.location, time.perf_counter() - started)
    errors = (outcome.error for outcome in outcomes if outcome.error)
    statuses = list(map(_status_of, errors))
    statuses += map(exit_status, tables.parts["gates"])
    return min(filter(None, statuses), default=0)


def _status_of(error: Exception) -> int:
    return 4 if isinstance(error, TooEarlyError) else 2 if isinstance(error, InputError) else 1


def _report_error(outcome: Outcome, named: bool) -> None:
    if outcome.error:
        if not is_foreseen(outcome.error):
            traceback.print_exception(outcome.error)
        message = describe(outcome.error)
        say("error", outcome.job.titled(message) if named else message)


class _Tables:
    """The shown tables of many jobs. A small table takes many times the room of its rows."""

    def __init__(self) -> None:
        self.parts: dict[str, list[pa.Table]] = collections.defaultdict(list)
        self._joined: collections.Counter[str] = collections.Counter()

    def add(self, tables: Mapping[str, pa.Table]) -> None:
        for name, table in tables.items():
            parts, first = self.parts[name], self._joined[name]
            parts.append(table)
            if len(parts) - first == _PARTS_TO_JOIN:
                parts[first:] = [pa.concat_tables(parts[first:]).combine_chunks()]
                self._joined[name] += 1

    def frame(self, name: str) -> pl.DataFrame:
        return pl.DataFrame(pa.concat_tables(self.parts[name]).combine_chunks())


def _show_results(outcomes: Sequence[Outcome], tables: _Tables) -> None:
    if tables.parts["metrics"]:
        width = Console().width if sys.stdout.isatty() else _PIPED_WIDTH
        levels = {outcome.job.config.bootstrap.level for outcome in outcomes}
        _print(summary_lines(tables.frame("metrics"), tables.frame("comparisons"), levels, width))
    if others := sum(not (outcome.job.is_shown or outcome.error) for outcome in outcomes):
        _print([styled(f"The figures of {others:,} more jobs are in the folder.", "faint")])
    if tables.parts["gates"]:
        sides = None
        if tables.parts["metrics"]:
            sides = with_both_sides(tables.frame("comparisons"), tables.frame("metrics"))
        checks = with_baselines(tables.frame("gates"), sides)
        lines = list(gate_lines(checks, UnitCounts(tables.frame("units"))))
        _print([Text(), *lines, Text()] if lines else [])


def _print(lines: Iterable[Text]) -> None:
    console = Console(highlight=False)
    for line in lines:
        console.print(line, soft_wrap=True)


def leaderboard(results: Results) -> None:
    _print(leaderboard_lines(rank_models(results)))
    if count := len(unfinished(results)):
        say("note", f"{counted(count, 'job')} failed or did not finish; see the table `jobs`.")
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
    _print(map(styled, lines))


def _some(titles: Sequence[str]) -> str:
    more = len(titles) - _MOST_TITLES
    return ", ".join(titles[:_MOST_TITLES]) + (f" and {more:,} more" if more > 0 else "")


@contextlib.contextmanager
def _progress_bar(jobs: int, ended: Sized) -> Iterator[Callable[[str, float], None]]:
    """Yield a function that shows a task's progress: on a terminal, once the work proves long."""
    started = time.perf_counter()
    name = TextColumn("{task.description}", markup=False)
    columns = name, BarColumn(), TaskProgressColumn(), TimeElapsedColumn()
    progress = Progress(*columns, console=Console(stderr=True), transient=True)
    bar = progress.add_task("", total=1.0, visible=False)

    def show(task: str, share: float) -> None:
        if jobs > 1:
            task = f"{len(ended):,} of {jobs:,} jobs ended: {task}"
            share = (len(ended) + share) / jobs
        is_long = time.perf_counter() - started > _PATIENCE
        # rich stops a task's clock for good once it is complete.
        progress.update(bar, description=task, completed=min(share, 0.999), visible=is_long)

    with progress if sys.stderr.isatty() else contextlib.nullcontext():
        yield show
