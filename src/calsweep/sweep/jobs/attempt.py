"""Run one job into a results folder, or skip it if done. A failure stops no other job."""

import contextlib
import dataclasses
import functools
import itertools
import json
import time
import traceback
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from datetime import UTC, datetime
from typing import Literal, NamedTuple

import polars as pl
import pyarrow as pa
import pyarrow.compute as pc

from calsweep.config import record
from calsweep.core import machine
from calsweep.core.errors import InputError, describe, portable
from calsweep.core.messages import condensed
from calsweep.core.monitor import Monitor, Progress
from calsweep.core.settings import Cluster, Config
from calsweep.data import devices
from calsweep.data.keys.find_id import with_found_id
from calsweep.data.kinds import choose_columns
from calsweep.engine.inputs import Inputs, Reuse, open_inputs
from calsweep.engine.job_tables import failed_job
from calsweep.engine.pipeline import run_job
from calsweep.io.results.folder import Folder
from calsweep.io.results.periods import IS_OF_A_PERIOD
from calsweep.io.results.schema import WHOLE
from calsweep.io.results.tables import JobTables
from calsweep.sweep.jobs.plan import Job

_DECIDING = "warnings", "versions", "fingerprint", "config"  # of a stored job
_SHORT = 2  # seconds of a job


class Outcome(NamedTuple):
    job: Job
    status: Literal["done", "skipped", "failed"]
    shown: dict[str, pa.Table]  # what the terminal needs of its tables, unless it failed
    warnings: list[str]
    error: Exception | None = None
    had_results: bool = False  # from an earlier run: they are replaced, or after a failure kept
    notes: tuple[str, ...] = ()

    def portable(self) -> "Outcome":
        return self._replace(error=self.error and portable(self.error))


class Watcher(NamedTuple):
    """Callbacks for a sweep's outcomes, progress and notes."""

    outcome: Callable[[Outcome], None]
    progress: Progress = lambda _task, _share: None
    note: Callable[[str], None] = lambda _message: None


def warnings_of(outcomes: Iterable[Outcome], named: bool) -> list[str]:
    """A run's warnings, with each kind said once."""
    return condensed(
        (text, outcome.job.titled(text) if named else text)
        for outcome in outcomes
        for text in outcome.warnings
    )


def inputs_of(job: Job, reuse: Reuse) -> Inputs:
    if job.refusal:
        raise InputError(job.refusal)
    source = reuse.open(job.path, job.config)
    inputs = open_inputs(source, job.captures, job.baseline, job.config, reuse)
    return inputs._replace(absences=job.absences)


def compute(
    job: Job,
    folder: Folder | None,
    monitor: Monitor,
    reuse: Reuse,
    opened: Future[Inputs] | None = None,
) -> JobTables | Outcome | None:
    """Compute a job's tables, or skip it. Ranks other than 0 have no folder, and get None."""

    @devices.explaining_lack_of_memory()
    def work() -> JobTables | Outcome | None:
        inputs = opened.result() if opened else inputs_of(job, reuse)
        config = with_found_id(job.whole_config, inputs.evaluated)
        skipped = already_done(job, inputs, folder, config) if folder else None
        if reuse.ranks.least(skipped is None, "whether to skip the job"):
            return run_job(inputs, config, monitor, reuse)
        return skipped

    return reuse.ranks.together(work)


def attempt(job: Job, folder: Folder, progress: Progress | None, reuse: Reuse) -> Outcome:
    """Compute a job and write its tables. An error is returned in the outcome, not raised."""
    computed = _computed(job, folder, progress, reuse)
    return computed if isinstance(computed, Outcome) else computed()


def attempt_in_turn(
    jobs: Sequence[Job], folder: Folder, progress: Progress | None, reuse: Reuse
) -> Iterator[Outcome]:
    """Yield each job's outcome. While jobs are short, the last is written and the next is opened
    as one is computed, which hides the waits for a disk or a store."""
    writing: Future[Outcome] | None = None
    opened: Future[Inputs] | None = None
    with ThreadPoolExecutor(1) as reader, ThreadPoolExecutor(1) as writer:
        is_short = False
        for job, following in itertools.zip_longest(jobs, jobs[1:]):
            if reuse.ranks.is_broken:
                break
            started, ours, opened = time.monotonic(), opened, None
            if is_short and following and following.reads_only_parquet:
                opened = reader.submit(inputs_of, following, Reuse())
            computed = _computed(job, folder, progress, reuse, ours)
            if writing:
                yield writing.result()
            is_written = not isinstance(computed, Outcome)
            is_short = is_written and time.monotonic() - started < _SHORT and reuse.ranks.size == 1
            writing, opened = None, opened if is_short else None  # or its file may have changed
            if isinstance(computed, Outcome):
                yield computed
            elif is_short and following:
                writing = writer.submit(computed)
            else:
                yield computed()


def _computed(
    job: Job,
    folder: Folder,
    progress: Progress | None,
    reuse: Reuse,
    opened: Future[Inputs] | None = None,
) -> Outcome | Callable[[], Outcome]:
    """Compute a job. Unless it is skipped or fails, give the function that writes it."""
    monitor = Monitor(reuse.ranks.progress(progress))
    try:
        if reuse.ranks.size > 1:
            # The other ranks need nothing of a launcher's commands, which may hold secrets.
            bare = dataclasses.replace(job.config, cluster=Cluster(job.config.cluster.launcher))
            reuse.ranks.begin(job._replace(config=bare))
        computed = compute(job, folder, monitor, reuse, opened)
    except Exception as error:
        return failure(job, folder, error)
    if isinstance(computed, Outcome):
        return computed
    assert computed
    return functools.partial(_written, job, computed, folder, monitor)


def _written(job: Job, computed: JobTables, folder: Folder, monitor: Monitor) -> Outcome:
    try:
        tables, had_results = computed.build(job.identity), folder.has(job.id)
        folder.write(job.id, tables)
    except Exception as error:
        return failure(job, folder, error)
    shown = _shown(job, tables)
    return Outcome(job, "done", shown, monitor.warnings, None, had_results, tuple(monitor.notes))


def already_done(job: Job, inputs: Inputs, folder: Folder, config: Config) -> Outcome | None:
    """Return a skipped outcome if the job's stored results stand. `config` has data.id settled."""
    is_queued = job.config.cluster.launcher == "slurm"
    tables = folder.read_job(job.id, _tables_shown(job)) if job.config.resume or is_queued else None
    if not tables:
        return None
    keys = job.identity.constants.keys() & tables["jobs"].column_names
    (row,) = tables["jobs"].select([*_DECIDING, *keys]).to_pylist()
    role, _ = choose_columns(inputs.source, job.config) or (None, [])
    warnings = row["warnings"]
    if (
        not job.config.resume
        or json.loads(row["versions"]).get(machine.REVISION_KEY) != machine.REVISION
        or row["fingerprint"] != inputs.fingerprint
        or any(row.get(name) != value for name, value in job.identity.constants.items())
        or not record.gives_the_same(row["config"], config, role)
    ):
        # A task may have waited in the queue for hours, and must not undo what came after it.
        planned = tables["jobs"]["planned"][0].as_py()
        if not (is_queued and job.identity.planned < planned < datetime.now(UTC)):
            return None
        warnings = [*warnings, "A later command has written this job, so its results stay."]
    else:
        folder.forget_failure(job.id)
    return Outcome(job, "skipped", _shown(job, tables), warnings)


def _tables_shown(job: Job) -> tuple[str, ...]:
    if job.is_shown:
        return "metrics", "comparisons", "gates"
    return ("metrics", "gates") if job.config.is_gated() else ()


def _shown(job: Job, tables: dict[str, pa.Table]) -> dict[str, pa.Table]:
    """Keep what the terminal needs. Of a job that it does not show, that is only for the gate."""

    def has(table: str, column: str, text: str) -> pa.Array:
        # Given a plain string, pyarrow takes long to find its type.
        return pc.equal(tables[table][column], pa.scalar(text, pa.string()))

    if not _tables_shown(job):
        return {}
    gates, metrics = tables["gates"], tables["metrics"]
    is_judged = pc.or_(gates["binding"], has("gates", "calibrator", job.config.gate.calibrator))
    units = metrics.filter(
        pc.or_(*(has("metrics", "metric", name) for name in ("units", "true_labels")))
    )
    shown = {"gates": gates.filter(is_judged), "units": units}
    if job.is_shown:
        is_main = pc.or_(
            has("comparisons", "slice_by", WHOLE), has("comparisons", "compared", "slice")
        )
        if job.config.needs.schedule:  # its periods are shown as the gate sees them
            is_gated = pl.col("calibrator") == job.config.gate.calibrator
            is_kept = pl.DataFrame(metrics).select(~IS_OF_A_PERIOD | is_gated | ~is_gated.any())
            metrics = metrics.filter(is_kept.to_series().to_arrow())
        shown |= {"metrics": metrics, "comparisons": tables["comparisons"].filter(is_main)}
    return shown


def failure(job: Job, folder: Folder, error: Exception) -> Outcome:
    """A failed outcome. Complete earlier results are kept, and partial ones are removed."""
    # Its frames would keep the job's rows and batches alive for the rest of the sweep.
    traceback.clear_frames(error.__traceback__)
    had_results = False
    with contextlib.suppress(OSError, InputError):
        had_results = folder.read_job(job.id, ()) is not None
        if not had_results:
            folder.withdraw(job.id)
    return Outcome(job, "failed", {}, [], error, had_results)


def record_failure(outcome: Outcome, folder: Folder) -> bool:
    """Write the failure to the table `jobs`. False if that fails too, as on a full disk."""
    assert outcome.error is not None
    job = outcome.job
    row = failed_job(job.whole_config, describe(outcome.error)).build(job.identity)["jobs"]
    try:
        folder.write_failure(job.id, row)
    except (OSError, InputError):
        return False
    return True
