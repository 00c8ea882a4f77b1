"""Run one job into a results folder, or skip it if done. A failure stops no other job."""

import contextlib
import dataclasses
import json
import traceback
from collections.abc import Callable, Iterable
from datetime import UTC, datetime
from typing import Literal, NamedTuple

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
from calsweep.data.kinds import choose_kind
from calsweep.engine.inputs import Inputs, Reuse, open_inputs
from calsweep.engine.job_tables import failed_job
from calsweep.engine.pipeline import run_job
from calsweep.io.results.folder import Folder
from calsweep.io.results.schema import WHOLE
from calsweep.io.results.tables import JobTables
from calsweep.sweep.jobs.plan import Job


class Outcome(NamedTuple):
    job: Job
    status: Literal["done", "skipped", "failed"]
    shown: dict[str, pa.Table]  # the tables that the terminal sums up, unless it failed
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
    job: Job, folder: Folder | None, monitor: Monitor, reuse: Reuse
) -> JobTables | Outcome | None:
    """Compute a job's tables, or skip it. Ranks other than 0 have no folder, and get None."""

    @devices.explaining_lack_of_memory()
    def work() -> JobTables | Outcome | None:
        inputs = inputs_of(job, reuse)
        config = with_found_id(job.config, inputs.evaluated)
        skipped = already_done(job, inputs, folder, config) if folder else None
        if reuse.ranks.least(skipped is None, "whether to skip the job"):
            return run_job(inputs, config, monitor, reuse)
        return skipped

    return reuse.ranks.together(work)


def attempt(job: Job, folder: Folder, progress: Progress | None, reuse: Reuse) -> Outcome:
    """Compute a job and write its tables. An error is returned in the outcome, not raised."""
    monitor = Monitor(reuse.ranks.progress(progress))
    try:
        # The other ranks need nothing of a launcher's commands, which may hold secrets.
        launcher = Cluster(job.config.cluster.launcher)
        reuse.ranks.begin(job._replace(config=dataclasses.replace(job.config, cluster=launcher)))
        computed = compute(job, folder, monitor, reuse)
        if isinstance(computed, Outcome):
            return computed
        assert computed
        tables = computed.build(job.identity)
        had_results = folder.has(job.id)
        folder.write(job.id, tables)
    except Exception as error:
        # Its frames would keep the job's rows and batches alive for the rest of the sweep.
        traceback.clear_frames(error.__traceback__)
        return failure(job, folder, error)
    shown = _shown(job, tables)
    return Outcome(job, "done", shown, monitor.warnings, None, had_results, tuple(monitor.notes))


def already_done(job: Job, inputs: Inputs, folder: Folder, config: Config) -> Outcome | None:
    """Return a skipped outcome if the job's stored results stand. `config` has data.id settled."""
    is_queued = job.config.cluster.launcher == "slurm"
    tables = folder.read_job(job.id) if job.config.resume or is_queued else None
    if not tables:
        return None
    (row,) = tables["jobs"].to_pylist()
    role = choose_kind(inputs.source, job.config).role
    warnings = row["warnings"]
    if (
        not job.config.resume
        or json.loads(row["versions"]).get(machine.REVISION_KEY) != machine.REVISION
        or row["fingerprint"] != inputs.fingerprint
        or any(row.get(name) != value for name, value in job.identity.constants.items())
        or not record.gives_the_same(row["config"], config, role)
    ):
        # A task may have waited in the queue for hours, and must not undo what came after it.
        if not (is_queued and job.identity.planned < row["planned"] < datetime.now(UTC)):
            return None
        warnings = [*warnings, "A later command has written this job, so its results stay."]
    else:
        folder.forget_failure(job.id)
    return Outcome(job, "skipped", _shown(job, tables), warnings)


def _shown(job: Job, tables: dict[str, pa.Table]) -> dict[str, pa.Table]:
    gates, comparisons = tables["gates"], tables["comparisons"]
    # Given a plain string, pyarrow takes long to find its type.
    judged = pa.scalar(job.config.gate.calibrator, pa.string())
    is_judged = pc.or_(gates["binding"], pc.equal(gates["calibrator"], judged))
    is_whole = pc.equal(comparisons["slice_by"], pa.scalar(WHOLE, pa.string()))
    is_of_slices = pc.equal(comparisons["compared"], pa.scalar("slice", pa.string()))
    whole = comparisons.filter(pc.or_(is_whole, is_of_slices))
    return {"metrics": tables["metrics"], "comparisons": whole, "gates": gates.filter(is_judged)}


def failure(job: Job, folder: Folder, error: Exception) -> Outcome:
    """A failed outcome. Complete earlier results are kept, and partial ones are removed."""
    had_results = False
    with contextlib.suppress(OSError, InputError):
        had_results = folder.read_job(job.id) is not None
        if not had_results:
            folder.withdraw(job.id)
    return Outcome(job, "failed", {}, [], error, had_results)


def record_failure(outcome: Outcome, folder: Folder) -> bool:
    """Write the failure to the table `jobs`. False if that fails too, as on a full disk."""
    assert outcome.error is not None
    job = outcome.job
    row = failed_job(job.config, describe(outcome.error)).build(job.identity)["jobs"]
    try:
        folder.write_failure(job.id, row)
    except (OSError, InputError):
        return False
    return True
