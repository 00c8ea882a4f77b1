"""From what the user typed to sources: files, folders of shards, and globs with captures."""

import fnmatch
import glob
import os
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple
from urllib.parse import unquote

import pyarrow as pa

from calsweep import storage
from calsweep.errors import InputError, listing
from calsweep.results.schema import ALL_TABLES
from calsweep.storage.location import Info, Location
from calsweep.storage.remote import RemoteLocation

_CAPTURE = re.compile(r"\{([^\W\d][\w.]*)\}")
_WILDCARD = re.compile(r"(\{[^\W\d][\w.]*\}|\*\*/|\*|\?|\[!?[^]/]+\])")
_WHOLE_NUMBER = re.compile(r"[+-]?[0-9]{1,18}")
_FRACTION = re.compile(r"[+-]?([0-9]{1,15}(\.[0-9]*)?|\.[0-9]+)([eE][+-]?[0-9]{1,2})?")
_RESULT_PART = re.compile(rf"(^|/)({'|'.join(ALL_TABLES)})/[0-9a-f]{{16}}(-failed)?\.parquet$")
_HIVE_NULL = "__HIVE_DEFAULT_PARTITION__"


class Match(NamedTuple):
    path: str
    captures: dict[str, str]


def find_sources(typed: str) -> list[Match]:
    if matches := matching(typed):
        for match in matches:
            if re.search("[\ud800-\udfff]", match.path):
                raise InputError(f"{match.path!a}: this name is not UTF-8. Rename it.")
        return matches
    place = storage.locate(typed)
    if _WILDCARD.search(place.path):
        raise InputError(f"{place}: no file or folder matches. Check the pattern and the folder.")
    raise InputError(f"{place}: no such file or folder. Check the path.")


def matching(typed: str) -> list[Match]:
    """The sources that a PATH names, in natural order. One that exists is taken as it is."""
    place = storage.locate(typed)
    try:
        matches = _in_store(place) if isinstance(place, RemoteLocation) else _on_disk(place.path)
    except OSError as error:
        raise InputError(
            f"{place} cannot be listed ({error}). Check the credentials, region and endpoint."
        ) from None
    return sorted(matches, key=lambda match: natural_order(match.path))


def _on_disk(pattern: str) -> list[Match]:
    if os.path.exists(pattern):
        return [Match(pattern, {})]
    # Folders that exist are not patterns, whatever their names hold.
    slashes = [found.end() for found in re.finditer("/", pattern)]
    literal = max((end for end in slashes if os.path.isdir(pattern[:end])), default=0)
    root, rest = pattern[:literal], pattern[literal:]
    found = glob.glob(_CAPTURE.sub("?*", rest), root_dir=root or None, recursive=True)
    return [Match(root + path, captures) for path, captures in _captured(rest, found)]


def _in_store(place: RemoteLocation) -> list[Match]:
    if place.info():
        return [Match(place.typed, {})]
    bucket, _, rest = place.path.partition("/")
    root = place.at(bucket)
    found = dict.fromkeys(_glob(root, _CAPTURE.sub("?*", rest).split("/")))
    return [Match((root / path).typed, captures) for path, captures in _captured(rest, found)]


def _glob(folder: Location, segments: list[str]) -> Iterator[str]:
    """A store cannot glob, so it is listed level by level, and only where the pattern leads."""
    first, *rest = segments
    if not _WILDCARD.search(first):
        if rest:
            yield from (f"{first}/{path}" for path in _glob(folder / first, rest))
        elif first and (folder / first).info():
            yield first
        return
    if first == "**" and rest:
        yield from _glob(folder, rest)
        rest = segments
    for name, info in folder.entries().items():
        if fnmatch.fnmatchcase(name, first) and name.startswith(".") <= first.startswith("."):
            if not rest:
                yield name
            elif info.is_folder:
                yield from (f"{name}/{path}" for path in _glob(folder / name, rest))


def _captured(pattern: str, paths: Iterable[str]) -> Iterator[tuple[str, dict[str, str]]]:
    names, expression = _as_regex(pattern)
    for path in paths:
        is_marker = os.path.basename(path).startswith("_") and not path.endswith(".parquet")
        is_marker |= bool(_RESULT_PART.search(path))
        if (found := expression.fullmatch(path)) and not is_marker:
            yield path, dict(zip(names, found.groups(), strict=True))


def _as_regex(pattern: str) -> tuple[list[str], re.Pattern[str]]:
    names: list[str] = []
    parts = []
    for index, token in enumerate(_WILDCARD.split(pattern)):
        if index % 2 == 0:
            parts.append(re.escape(token))
        elif not token.startswith("{"):
            parts.append({"**/": "(?:.*/)?", "*": "[^/]*"}.get(token, "[^/]"))
        elif (name := token[1:-1]) in names:
            parts.append(f"(?P=capture{names.index(name)})")
        else:
            parts.append(f"(?P<capture{len(names)}>[^/]+)")
            names.append(name)
    return names, re.compile("".join(parts), re.DOTALL)


def find_one(key: str, typed: str, captures: dict[str, str]) -> str:
    """The one source that a setting names for a job with these captures."""

    def captured(found: re.Match[str]) -> str:
        if found[1] not in captures:
            raise InputError(f"{key} uses {found[0]}, but PATH's captures are {listing(captures)}.")
        return captures[found[1]]

    filled = typed if os.path.exists(typed) else _CAPTURE.sub(captured, typed)
    try:
        matches = find_sources(filled)
    except InputError as error:
        raise InputError(f"{key}: {error}") from None
    if len(matches) > 1:
        raise InputError(f"{key}={filled} matches {len(matches)} sources. Name one file or folder.")
    return matches[0].path


def natural_order(text: str) -> list[tuple[int, str]]:
    """A sort key under which step_2 comes before step_10."""
    parts = re.split(r"([0-9]+)", text)
    return [(int(part) if index % 2 else 0, part) for index, part in enumerate(parts)]


def files_under(folder: Location, seen: set[str] | None = None) -> Iterator[tuple[str, Info]]:
    """Every file once, whatever links lead to it, but for hidden ones and writers' markers."""
    seen = {folder.resolved} if seen is None else seen
    for name, info in sorted(folder.entries().items(), key=lambda entry: natural_order(entry[0])):
        is_marker = name.startswith((".", "_")) or name.endswith(".crc")
        if (is_marker and not (info.is_folder and "=" in name)) or (folder / name).resolved in seen:
            continue
        seen.add((folder / name).resolved)
        if info.is_folder:
            yield from ((f"{name}/{path}", own) for path, own in files_under(folder / name, seen))
        else:
            yield name, info


def hive_partitions(relative: str) -> dict[str, str | None]:
    pairs = (part.split("=", 1) for part in relative.split("/")[:-1] if "=" in part)
    return {unquote(key): None if value == _HIVE_NULL else unquote(value) for key, value in pairs}


def typed_texts(texts: Sequence[str | None]) -> pa.Array:
    """Parts of paths as a column: numeric if they always read as numbers.

    Text that numbers would not keep apart, such as the versions 1.1 and 1.10, stays text.
    """
    present = {text for text in texts if text is not None}
    for expression, number in ((_WHOLE_NUMBER, int), (_FRACTION, float)):
        is_numeric = present and all(map(expression.fullmatch, present))
        if is_numeric and len(set(map(number, present))) == len(present):
            return pa.array([None if text is None else number(text) for text in texts])
    return pa.array(texts, pa.string())
