"""The sources that one job reads, and what a sweep carries from one job to the next."""

import hashlib
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from calsweep import storage
from calsweep.config.schema import Config
from calsweep.read.files import FileSource, Parsed
from calsweep.read.paths import Match, find_one
from calsweep.read.source import Source


@dataclass
class Reuse:
    """A sweep's jobs often share a text file or a baseline, so the last of each stays."""

    parsed: Parsed = field(default_factory=dict)
    baselines: dict[object, Any] = field(default_factory=dict)


class Inputs(NamedTuple):
    source: Source
    fit_source: Source | None
    baseline: "Inputs | None" = None
    is_baseline: bool = False

    @property
    def sources(self) -> list[Source]:
        ours = [source for source in (self.source, self.fit_source) if source]
        return ours + (self.baseline.sources if self.baseline else [])

    @property
    def fingerprint(self) -> str | None:
        every = [source.fingerprint for source in self.sources]
        return self.source.fingerprint and hashlib.sha256(str(every).encode()).hexdigest()[:32]


def open_inputs(
    source: Source, captures: dict[str, str], baseline: Match | None, config: Config, reuse: Reuse
) -> Inputs:
    """A baseline in another source is fitted as its own job would be, under its own captures."""
    path, fit_source = config.split.fit_path, None
    if path and config.fits_any():
        fit_source = FileSource(find_one("split.fit_path", path, captures), config, reuse.parsed)
    if baseline is None:
        return Inputs(source, fit_source)
    if storage.locate(baseline.path).absolute == storage.locate(source.name).absolute:
        return Inputs(source, fit_source, is_baseline=True)
    theirs = FileSource(baseline.path, config, reuse.parsed)
    return Inputs(source, fit_source, open_inputs(theirs, baseline.captures, None, config, reuse))
