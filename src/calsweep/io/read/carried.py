"""Settings stored in the sources' Parquet metadata. The user's own override them."""

import contextlib
from collections.abc import Collection, Sequence
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from calsweep.core.errors import InputError
from calsweep.core.settings import Config
from calsweep.io import storage
from calsweep.io.read import paths
from calsweep.io.read.files import PARQUET, FileSource
from calsweep.io.read.formats import READ, suffix_of
from calsweep.io.storage.location import Location
from calsweep.io.storage.stored_settings import settings_in

_ADDED_UP = "slices", "studies"
_KEPT_IF_ANY = "data.resources", "data.pass_mark"


def carried_settings(typed_paths: Sequence[str], chosen: Collection[str]) -> dict[str, Any]:
    """The stored settings, except the `chosen` keys. All sources must agree on them."""
    sources = [match.path for typed in typed_paths for match in paths.matching(typed)]
    stored = storage.parallel_map(_of_source, sources, any(map(storage.is_uri, typed_paths)))
    readable = {s: theirs for s, theirs in zip(sources, stored, strict=True) if theirs is not None}
    keys = [key for theirs in readable.values() for key in theirs if key not in chosen]
    settings: dict[str, Any] = {}
    for key in dict.fromkeys(keys):
        first = next(source for source, theirs in readable.items() if key in theirs)
        value = readable[first][key]
        for source, theirs in readable.items():
            if key in _ADDED_UP and isinstance(value, list):
                value = list(dict.fromkeys([*value, *theirs.get(key, [])]))
            elif theirs.get(key, value if theirs and key in _KEPT_IF_ANY else None) != value:
                one, other = storage.locate(first), storage.locate(source)
                complaint = f"{one} carries the setting {key}={value}, and {other} does not."
                raise InputError(f"{complaint} Run them apart, or set it yourself.")
        settings[key] = value
    return settings


def columns_in(typed_paths: Sequence[str], defaults: Config) -> set[str]:
    """The column names of the first source that each path matches."""
    names: set[str] = set()
    for typed in typed_paths:
        with contextlib.suppress(InputError, OSError):  # its job will report that
            source = FileSource(paths.find_sources(typed)[0].path, defaults)
            names.update(source.names)
    return names


def _of_source(source: str) -> dict[str, Any] | None:
    """A source's stored settings. None if it cannot be read, which its job will report."""
    place = storage.locate(source)
    if suffix_of(place.name) in READ:
        return {}
    with contextlib.suppress(OSError, UnicodeError, pa.ArrowException):
        info = place.info()
        if not (info and info.is_folder):
            return settings_in(_footer(place).metadata, place)
        for name, _ in paths.files_under(place):
            if name.lower().endswith(PARQUET):
                footer = _footer(place / name)
                if footer.num_columns:  # a rank that had no rows knows no settings
                    return settings_in(footer.metadata, place / name)
        return {}
    return None


def _footer(file: Location) -> pq.FileMetaData:
    with file.open() as stream:
        return pq.read_metadata(stream)
