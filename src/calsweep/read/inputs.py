"""The sources that one job reads."""

import hashlib
from typing import NamedTuple

from calsweep import storage
from calsweep.config.schema import Config
from calsweep.read.files import FileSource
from calsweep.read.paths import Match, find_one
from calsweep.read.source import Source
from calsweep.read.uses import ColumnUses


class Inputs(NamedTuple):
    source: Source
    fit_source: Source | None
    baseline: "Inputs | None" = None
    is_baseline: bool = False

    @property
    def sources(self) -> list[Source]:
        own = [each for each in (self.source, self.fit_source) if each]
        return own + (self.baseline.sources if self.baseline else [])

    @property
    def fingerprint(self) -> str | None:
        every = [source.fingerprint for source in self.sources]
        return self.source.fingerprint and hashlib.sha256(str(every).encode()).hexdigest()[:32]


def open_inputs(
    source: Source, captures: dict[str, str], baseline: Match | None, config: Config
) -> Inputs:
    """A baseline in another source is fitted as its own job would be, under its own captures."""
    path, fit_source = config.split.fit_path, None
    if path and config.fits_any():
        fit_source = FileSource(find_one("split.fit_path", path, captures), ColumnUses.by(config))
    if baseline is None:
        return Inputs(source, fit_source)
    if storage.locate(baseline.path).absolute == storage.locate(source.name).absolute:
        return Inputs(source, fit_source, is_baseline=True)
    theirs = FileSource(baseline.path, ColumnUses.by(config))
    other = open_inputs(theirs, baseline.captures, None, config)
    return Inputs(source, fit_source, other)
