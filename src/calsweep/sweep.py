"""Run jobs one after another into a results folder. One that fails does not stop the rest."""

import contextlib
import os
import traceback
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import pyarrow as pa

from calsweep import devices
from calsweep.config.compose import compose
from calsweep.config.schema import Config
from calsweep.errors import InputError
from calsweep.jobs import Job, plan_jobs
from calsweep.kernels.interface import DeviceError
from calsweep.monitor import Monitor, Progress
from calsweep.pipeline import failed_job, run_job
from calsweep.read.parquet import ParquetSource
from calsweep.read.paths import find_fit_source
from calsweep.read.source import Source
from calsweep.results.folder import Folder, new_dated_folder

StrPath = str | os.PathLike[str]


class Outcome(NamedTuple):
    job: Job
    tables: dict[str, pa.Table]  # only `jobs` after a failure
    warnings: list[str]
    error: Exception | None
    had_results: bool  # from an earlier run: they are replaced, or after a failure kept


def open_fit_source(config: Config, captures: dict[str, str]) -> Source | None:
    path = config.split.fit_path
    needed = path and "temperature" in config.calibrators
    return ParquetSource(find_fit_source(path, captures)) if path and needed else None


def describe(error: Exception) -> str:
    if isinstance(error, InputError | DeviceError):
        return str(error)
    return f"{type(error).__name__}: {error}"


class Sweep:
    def __init__(
        self,
        paths: Sequence[str],
        out: StrPath | None,
        overrides: Sequence[str],
        config: StrPath | None,
        multirun: bool,
    ) -> None:
        """Whatever can be refused before any job starts is refused here."""
        variants = compose(overrides, config, multirun)
        for name in {variant.config.device for variant in variants}:
            devices.choose_device(name)
        if out is not None and "://" in os.fspath(out):
            raise InputError("Results can only be written to a local folder. Give one with -o.")
        self._folder = None if out is None else Folder(Path(out).expanduser())
        (self._folder or Folder(Path("outputs"))).check_writable()
        existing = self._folder.key_columns() if self._folder else None
        self._has_results = existing is not None
        self.jobs = plan_jobs(paths, variants, existing)

    @property
    def folder(self) -> Folder:
        """Without -o, it is made when there first is something to put in it."""
        self._folder = self._folder or Folder(new_dated_folder())
        return self._folder

    def run(self, progress: Progress | None = None) -> Iterator[Outcome]:
        unrecorded: list[Outcome] = []
        for job in self.jobs:
            outcome = self._run(job, Monitor(progress))
            if outcome.error:
                unrecorded.append(outcome)
            else:
                self._has_results = True
            # Failures alone do not start a results folder: a mistyped command leaves no trace.
            while self._has_results and unrecorded:
                failure = unrecorded.pop()
                with contextlib.suppress(OSError):  # as on a full disk; the caller still reports it
                    self.folder.write_failure(failure.job.identity.job, failure.tables["jobs"])
            yield outcome

    def _run(self, job: Job, monitor: Monitor) -> Outcome:
        identity, config = job.identity, job.config
        had_results = self._folder is not None and self._folder.has(identity.job)
        try:
            source, fit_source = (
                ParquetSource(identity.source),
                open_fit_source(config, job.captures),
            )
            tables = run_job(source, fit_source, config, monitor).build(identity)
            self.folder.write(identity.job, tables)
        except Exception as error:
            # Its frames would keep the job's rows and batches alive for the rest of the sweep.
            traceback.clear_frames(error.__traceback__)
            tables = failed_job(config, describe(error)).build(identity)
            return Outcome(job, tables, [], error, had_results)
        return Outcome(job, tables, monitor.warnings, None, had_results)
