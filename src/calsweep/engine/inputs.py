"""The sources that one job reads, and what a sweep carries from one job to the next."""

import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import pyarrow as pa

from calsweep.core.ranks import ALONE, Ranks
from calsweep.core.settings import Config
from calsweep.data.join import LabelsFile, Last, join
from calsweep.data.kinds.multilabel import CLASS, by_class
from calsweep.data.long import by_forecast
from calsweep.data.members import averaged
from calsweep.engine.partial import Partial
from calsweep.io import storage
from calsweep.io.read.files import FileSource, Parsed
from calsweep.io.read.paths import Match, find_one
from calsweep.io.read.source import Source
from calsweep.stats.metrics.own import code_marks


@dataclass
class Reuse:
    """What a process keeps between jobs: its fellow ranks, and its last files and baseline."""

    ranks: Ranks = ALONE
    parsed: Parsed = field(default_factory=dict)
    labels: Last = field(default_factory=lambda: Last({}, {}))
    baselines: dict[object, Any] = field(default_factory=dict)

    def open(self, path: str, config: Config) -> FileSource:
        return FileSource(path, config, self.parsed, self.ranks)


class Inputs(NamedTuple):
    """The sources of one job: the evaluated one, the one to fit on, and its baseline's."""

    source: Source
    fit_source: Source | None
    baseline: "Inputs | None" = None
    is_baseline: bool = False
    is_outside: bool = False  # a baseline that PATH does not name
    absences: Mapping[Any, Any] | None = None  # see absences.py; None until they are known
    # In a loop: the summaries of this rank's rows before the source's, which have been dropped.
    earlier: tuple[Partial, ...] = ()
    more_may_follow: bool = False
    code: Sequence[str] = ()  # marks of the user's functions

    @property
    def sources(self) -> list[Source]:
        ours = [source for source in (self.source, self.fit_source) if source]
        return ours + (self.baseline.sources if self.baseline else [])

    @property
    def evaluated(self) -> list[Source]:
        """The source, and its baseline's if that has other rows."""
        is_apart = self.baseline and self.baseline.source.name != self.source.name
        return [self.source, self.baseline.source] if self.baseline and is_apart else [self.source]

    @property
    def fingerprint(self) -> str | None:
        every: list[object] = [source.fingerprint for source in self.sources]
        every += [self.absences] if self.absences else []
        every += self.code
        return self.source.fingerprint and hashlib.sha256(str(every).encode()).hexdigest()[:32]


def open_inputs(
    source: Source,
    captures: dict[str, str],
    baseline: Match | None,
    config: Config,
    reuse: Reuse,
    of_baseline_way: Source | None = None,
) -> Inputs:
    """Open a job's other sources. A baseline is fitted as its own job is, with its captures.

    `of_baseline_way` has rows in memory, as `config.baseline_way` reads them.
    """

    def with_fit_source(source: Source, match: Match, config: Config = config) -> Inputs:
        match = match._replace(path=source.name)
        fit_source: Source | None = None
        if config.split.fit_path and config.fits_any():
            path = find_one("split.fit_path", config.split.fit_path, match)
            fit_source = reuse.open(path, config)
        source, fit_source = as_evaluated(source, match, config, reuse, fit_source)
        code = code_marks(config.row_metrics)
        return Inputs(source, fit_source, is_outside=match.is_outside, code=code)

    ours = with_fit_source(source, Match(source.name, captures))
    if baseline is None:
        return ours
    if way := config.baseline_way:
        theirs = of_baseline_way or reuse.open(baseline.path, way)
        return ours._replace(baseline=with_fit_source(theirs, baseline, way))
    if storage.locate(baseline.path).absolute == storage.locate(source.name).absolute:
        return ours._replace(is_baseline=True)
    return ours._replace(baseline=with_fit_source(reuse.open(baseline.path, config), baseline))


def as_evaluated(
    source: Source, match: Match, config: Config, reuse: Reuse, fit_source: Source | None = None
) -> tuple[Source, Source | None]:
    """Give stored sources a row for each prediction, with the columns of data.labels_path."""
    source, fit_source = by_example(source, config), fit_source and by_example(fit_source, config)
    if config.data.labels_path:
        labels = _open_labels(source, match, config, reuse)
        source, fit_source = join(source, labels, config, match.captures, fit_source)
    return by_class(source, config), fit_source and by_class(fit_source, config)


def by_example(source: Source, config: Config) -> Source:
    """Give a source one row for each example's members, quantiles or samples."""
    return by_forecast(averaged(source, config), config)


def types_of_models(source: Source, match: Match, config: Config) -> dict[str, pa.DataType]:
    """Give the types of the columns of data.by, which a stored source may lack."""
    by = config.data.by
    if config.data.multilabel and CLASS in by:
        source, _ = as_evaluated(source, match, config, Reuse())
    elif config.data.labels_path and not set(by) <= set(source.names):
        labels = _open_labels(source, match, config, Reuse()).source
        sides = {column: source if column in source.names else labels for column in by}
        return {column: side.require(column, "data.by") for column, side in sides.items()}
    return {column: source.require(column, "data.by") for column in by}


def _open_labels(source: Source, match: Match, config: Config, reuse: Reuse) -> LabelsFile:
    path = find_one("data.labels_path", str(config.data.labels_path), match)
    return LabelsFile.open(path, source, config, reuse.labels)
