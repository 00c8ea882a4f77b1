"""Join files into one source when a setting uses a capture of their path as a column."""

import contextlib
from collections.abc import Sequence

from calsweep.config import keys
from calsweep.core.errors import InputError
from calsweep.core.settings import Config
from calsweep.io.read.files import FileSource, Parsed
from calsweep.io.read.paths import Match, filled_in


def joined(pattern: str, matches: Sequence[Match], config: Config, parsed: Parsed) -> list[Match]:
    """A joined source's path is the pattern, with only the other captures filled in."""
    names = _named_columns(config) & matches[0].captures.keys()
    for match in matches if names else ():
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
    of_studies = (key for key in keys.STUDY_COLUMNS if f"data.{key}" in config.origins.changed)
    chosen = (getattr(config.data, key) for key in of_studies)
    return {
        *config.data.by,
        *(config.data.id or []),
        *(column for crossed in config.slices for column in crossed),
        *(getattr(config.data, key) for key in config.needs.required),
        *(name for name in chosen if isinstance(name, str) and name in config.needs.uses),
        *filter(
            None,
            [split.fold_column, split.column if "split.column" in config.origins.typed else None],
        ),
    }
