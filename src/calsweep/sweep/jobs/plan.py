"""A run's jobs: one for each source and -m point."""

import contextlib
import datetime
import functools
import os
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

import pyarrow as pa

from calsweep.config import keys
from calsweep.config.compose import Variant
from calsweep.core import limits
from calsweep.core.errors import InputError
from calsweep.core.settings import Config, column_of_members
from calsweep.engine.compare.find import Sources
from calsweep.gate.rules import WORSE_BY, has_margins, rules_of
from calsweep.io import storage
from calsweep.io.read import paths
from calsweep.io.read.files import PARQUET, FileSource, Parsed
from calsweep.io.read.paths import Match, filled_in
from calsweep.io.results.folder import Folder
from calsweep.io.results.tables import Identity, as_key, job_id
from calsweep.stats.account import Absences
from calsweep.sweep.jobs.key_columns import Draft, plan_keys

_MOST_SHOWN, _FIRST_SHOWN = 200, 12  # of more jobs than the one, the terminal shows the other


class Job(NamedTuple):
    identity: Identity
    path: str  # of its source, with any credentials that were typed
    config: Config  # with no data.path, so that many jobs can share it
    captures: dict[str, str]
    swept: dict[str, Any]
    baseline: paths.Match | None  # if it is a source
    refusal: str | None  # why it must fail, where that is known already
    absences: Absences | None = None  # if the run has set its source beside others
    is_shown: bool = True  # whether the terminal has its figures, and not only its verdicts

    @property
    def id(self) -> str:
        return self.identity.job

    @property
    def whole_config(self) -> Config:
        return keys.with_values(self.config, {"data.path": [self.path]})

    @property
    def reads_only_parquet(self) -> bool:
        """Whether another thread may open it. Text and labels are read into shared caches."""
        paths = self.path, self.config.split.fit_path, self.baseline and self.baseline.path
        are_parquet = all(path.endswith(PARQUET) for path in paths if path)
        return are_parquet and not self.config.data.labels_path

    @property
    def title(self) -> str:
        settings = (f"{key}={value}" for key, value in self.swept.items())
        return " ".join([self.identity.source, *settings])

    def titled(self, message: str) -> str:
        """Prefix a message with the parts of the title that it does not already name."""
        source = self.identity.source
        if not re.search(rf"(^|\s){re.escape(source.rstrip('/'))}([:,/\s]|\.(\s|$))", message):
            return f"{self.title}: {message}"
        return f"{self.title.removeprefix(source).strip()}: {message}" if self.swept else message


def plan_jobs(
    typed_paths: Sequence[str], variants: Sequence[Variant], folder: Folder | None, parsed: Parsed
) -> list[Job]:
    """Make a job for each source and variant. `folder` is None if the results go to a new one."""
    drafts = _drafts(typed_paths, variants, parsed)
    now = datetime.datetime.now(datetime.UTC)
    columns = plan_keys(drafts, folder.key_columns() if folder else None, parsed)
    jobs: list[Job] = []
    everyone = Sources(list({draft.match.path: draft.match for draft in drafts}.values()))
    configs = {id(one): keys.with_values(one.config, {"data.path": None}) for one in variants}
    locate = functools.cache(storage.locate)

    @functools.lru_cache(None, typed=True)
    def as_stored(name: str, value: object) -> object:
        return as_key(pa.array([value]), columns.fields.field(name))[0].as_py()

    for (match, variant), constants in zip(drafts, columns.constants, strict=True):
        location, config, refusal = locate(match.path), configs[id(variant)], None
        for name, value in constants.items():
            try:
                constants[name] = as_stored(name, value)
            except InputError as error:
                constants[name], refusal = None, f"{location}: {error}"
        job = job_id(location.identity, variant.swept)
        identity = Identity(job, str(location), columns.fields, columns.by, constants, now)
        given = match.captures, variant.swept, everyone.baseline_of(match, config), refusal
        is_shown = len(drafts) <= _MOST_SHOWN or len(jobs) < _FIRST_SHOWN
        jobs.append(Job(identity, match.path, config, *given, is_shown=is_shown))
    _require_a_challenger(jobs)
    _refuse_shared_true_labels(jobs)
    return _under_earlier_ids(jobs, folder) if folder else jobs


def _require_a_challenger(jobs: Sequence[Job]) -> None:
    """Refuse a run that compares only the baseline with itself, as its gate cannot fail."""
    judged = [
        job for job in jobs if job.config.gate.rules and has_margins(rules_of(job.config.gate))
    ]
    if judged and all(
        job.baseline
        and not job.config.baseline_way
        and storage.locate(job.baseline.path).absolute == storage.locate(job.path).absolute
        for job in judged
    ):
        raise InputError(
            f"A rule has {WORSE_BY}, but PATH names nothing besides compare.baseline to be judged."
        )


def _refuse_shared_true_labels(jobs: Sequence[Job]) -> None:
    """Refuse one file of outcomes for several judged sources, whose answers may differ."""
    owners: dict[str, str] = {}
    for job in jobs:
        data = job.config.data
        if not (data.judge and data.labels_path) or data.prediction or data.answers:
            continue
        for source in filter(None, (Match(job.path, job.captures), job.baseline)):
            file = filled_in(data.labels_path, source.captures)
            own = storage.locate(source.path).absolute
            if owners.setdefault(file, own) != own:
                raise InputError(
                    f"{storage.locate(file)}: its true labels are of one source's answers, and "
                    "would be joined to several. Give each its own, by a capture in "
                    "data.labels_path."
                )


def _drafts(typed_paths: Sequence[str], variants: Sequence[Variant], parsed: Parsed) -> list[Draft]:
    """Pair each source with each variant. A source that two PATHs name is run once."""
    drafts: dict[tuple[str, str], Draft] = {}
    matches: dict[str, list[paths.Match]] = {}
    absolute = functools.cache(lambda path: storage.locate(path).absolute)
    for variant in variants:
        point = job_id("", variant.swept)
        typed = typed_paths or variant.config.data.path
        if not typed:
            advice = "Give a PATH, or set data.path in the config."
            raise InputError(f"There is nothing to read. {advice}")
        for pattern in typed:
            if pattern not in matches:
                matches[pattern] = paths.find_sources(pattern)
            found, labels = matches[pattern], variant.config.data.labels_path
            if labels:  # which a glob may match beside the predictions
                found = [one for one in found if absolute(one.path) != absolute(labels)] or found
            for match in joined(pattern, found, variant.config, parsed):
                drafts.setdefault((absolute(match.path), point), Draft(match, variant))
        limits.enforce(len(drafts), limits.JOBS, "Jobs", "Split the run.")
    return list(drafts.values())


def _under_earlier_ids(jobs: list[Job], folder: Folder) -> list[Job]:
    """Reuse a stored job's id if it has the same source under another spelling.

    Ids hash the path as typed, so that a project can move.
    """
    stored, planned = folder.job_ids(), {job.id for job in jobs}
    if planned <= stored or stored <= planned:
        return jobs
    earlier: dict[str, list[dict[str, Any]]] = {}
    for row in folder.job_rows(stored - planned):
        earlier.setdefault(_canonical_path(row["source"]), []).append(row)

    def adopted(job: Job) -> Job:
        rows = [] if job.id in stored else earlier.get(_canonical_path(job.identity.source), [])
        for row in rows:
            if job.identity.constants.items() <= row.items():
                rows.remove(row)
                return job._replace(identity=job.identity._replace(job=row["job"]))
        return job

    return list(map(adopted, jobs)) if earlier else jobs


def _canonical_path(source: str) -> str:
    """Resolve links in the folder only, so a link such as best.parquet is its own source."""
    location = storage.locate(source)
    folder, name = os.path.split(location.absolute)
    return location.path if location.is_remote else os.path.join(os.path.realpath(folder), name)


def joined(pattern: str, matches: Sequence[Match], config: Config, parsed: Parsed) -> list[Match]:
    """Join matches that differ only in captures needed as columns. Those stay in the path."""
    names = _named_columns(config) & matches[0].captures.keys()
    if not names:
        return list(matches)
    for match in matches:
        with contextlib.suppress(InputError, OSError):  # its job will report that
            names -= FileSource(match.path, config, parsed).own_names
            break
    if not names:
        return list(matches)
    others = ({k: v for k, v in match.captures.items() if k not in names} for match in matches)
    by_path = {filled_in(pattern, captures): captures for captures in others}
    return [Match(path, captures) for path, captures in by_path.items()]


def _named_columns(config: Config) -> set[str]:
    """The columns that a job requires."""
    split = config.split
    split_column = split.column if "split.column" in config.origins.typed else None
    of_studies = (key for key in keys.STUDY_COLUMNS if f"data.{key}" in config.origins.changed)
    chosen = (getattr(config.data, key) for key in of_studies)
    return {
        *config.data.by,
        *(config.data.id or []),
        *(column for crossed in config.slices for column in crossed),
        *(getattr(config.data, key) for key in config.needs.required),
        *(name for name in chosen if isinstance(name, str) and name in config.needs.uses),
        *filter(None, [split.fold_column, split_column, column_of_members(config)]),
    }
