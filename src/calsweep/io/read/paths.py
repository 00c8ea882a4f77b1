"""From what the user typed to sources: files, folders of shards, and globs with captures."""

import collections
import fnmatch
import os
import re
from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import NamedTuple
from urllib.parse import unquote

import pyarrow as pa

from calsweep.core.errors import InputError, listing
from calsweep.io import storage
from calsweep.io.read.formats import FORMATS, SELDOM_SHARDS, suffix_of
from calsweep.io.read.formats.delimited import NoHeaderError
from calsweep.io.read.formats.parsed_file import ParsedFile
from calsweep.io.read.shards import Shard
from calsweep.io.read.uses import ColumnUses
from calsweep.io.results.schema import ALL_TABLES
from calsweep.io.storage.location import Info, Location

_CAPTURE = re.compile(r"\{([^\W\d][\w.]*)\}")
_WILDCARD = re.compile(r"(\{[^\W\d][\w.]*\}|\*\*/|\*|\?|\[!?[^]/]+\])")
_WHOLE_NUMBER = re.compile(r"[+-]?[0-9]{1,18}")
_FRACTION = re.compile(r"[+-]?([0-9]{1,15}(\.[0-9]*)?|\.[0-9]+)([eE][+-]?[0-9]{1,2})?")
_RESULT_PART = re.compile(rf"(^|/)({'|'.join(ALL_TABLES)})/[0-9a-f]{{16}}[^/]*\.parquet$")
_HIVE_NULL = "__HIVE_DEFAULT_PARTITION__"
NOTES = ".txt", ".json"  # in a folder, these are more often about the data than the data
_FEWEST_COPIED_ROWS = 20  # fewer can be the same by chance


class Match(NamedTuple):
    path: str
    captures: dict[str, str]
    is_outside: bool = False  # of PATH, as a baseline may be


def find_sources(typed: str) -> list[Match]:
    """Find the sources that a PATH names, and refuse one that names none."""
    if matches := matching(typed):
        for match in matches:
            if re.search("[\ud800-\udfff]", match.path):
                raise InputError(f"{match.path!a}: this name is not UTF-8. Rename it.")
        return matches
    location = storage.locate(typed)
    if _WILDCARD.search(location.path):
        way_out = "Check the pattern and the folder."
        raise InputError(f"{location}: no file or folder matches. {way_out}")
    raise InputError(f"{location}: no such file or folder. Check the path.")


def matching(typed: str) -> list[Match]:
    """The sources that a PATH names, in natural order. One that exists is taken as it is."""
    location = storage.locate(typed)
    try:
        matches = [Match(location.typed, {})] if location.exists() else list(_expand(location))
    except OSError as error:
        way_out = "Check the credentials, region and endpoint."
        raise InputError(f"{location} cannot be listed ({error}). {way_out}") from None
    return sorted(matches, key=lambda match: natural_order(match.path))


def _expand(location: Location) -> Iterator[Match]:
    """What a glob matches, except marker files such as _SUCCESS and parts of results."""
    root, pattern = _split_at_pattern(location)
    names, expression = _as_regex(pattern)
    for path in dict.fromkeys(_glob(root, _CAPTURE.sub("?*", pattern).split("/"))):
        is_marker = os.path.basename(path).startswith("_") and not path.endswith(".parquet")
        is_marker |= bool(_RESULT_PART.search(path))
        match = expression.fullmatch(path)
        if path and match and not is_marker:
            yield Match((root / path).typed, dict(zip(names, match.groups(), strict=True)))


def _split_at_pattern(location: Location) -> tuple[Location, str]:
    """The deepest folder that is no pattern, and the rest of the path.

    A folder that exists is no pattern, whatever its name holds.
    """
    path = location.path
    for end in reversed([slash.end() for slash in re.finditer("/", path)]):
        folder = location.with_path(path[:end])
        if not _WILDCARD.search(folder.path) or folder.exists():
            return folder, path[end:]
    return (location, "") if location.is_remote else (Location(""), path)


def _glob(folder: Location, segments: list[str]) -> Iterator[str]:
    """Relative paths that match. It lists level by level, and only where the pattern leads."""
    first, *rest = segments
    if not _WILDCARD.search(first):
        if rest:
            yield from (f"{first}/{path}" for path in _glob(folder / first, rest))
        elif (folder / first).exists():
            yield first
        return
    if first == "**" and rest:
        yield from _glob(folder, rest)
        rest = segments
    elif first == "**" and not folder.is_remote:
        yield from _glob(folder, [""])  # as in a shell, a last ** matches its folder too
    for name, is_folder in folder.children().items():
        is_hidden = name.startswith(".") and not first.startswith(".")
        if fnmatch.fnmatchcase(name, first) and not is_hidden:
            if not rest:
                yield name
            elif is_folder:
                yield from (f"{name}/{path}" for path in _glob(folder / name, rest))


def _as_regex(pattern: str) -> tuple[list[str], re.Pattern[str]]:
    names: list[str] = []
    parts = []
    for index, token in enumerate(_WILDCARD.split(pattern)):
        if index % 2 == 0:
            parts.append(re.escape(token))
        elif not token.startswith("{"):
            parts.append({"**/": "(?:.*/)?", "*": "[^/]*"}.get(token, "[^/]"))
        elif token[1:-1] in names:
            parts.append(f"(?P=capture{names.index(token[1:-1])})")
        else:
            parts.append(f"(?P<capture{len(names)}>[^/]+)")
            names.append(token[1:-1])
    return names, re.compile("".join(parts), re.DOTALL)


def filled_in(pattern: str, captures: dict[str, str]) -> str:
    """A pattern in which these captures have become plain text."""
    plain = {name: re.sub(r"[*?[{]", r"[\g<0>]", value) for name, value in captures.items()}
    return _CAPTURE.sub(lambda match: plain.get(match[1], match[0]), pattern)


def find_one(key: str, typed: str, job: Match) -> str:
    """The single source that a setting names for a job, with the job's captures filled in.

    A capture that joins several files into the job's source joins the setting's files too.
    """
    captures = job.captures
    joining = set(_CAPTURE.findall(job.path)) - captures.keys()
    used = [] if os.path.exists(typed) else _CAPTURE.findall(typed)
    if lacking := [name for name in used if name not in {*captures, *joining}]:
        lack = f"PATH's captures are {listing(captures)}"
        if job.is_outside:
            lack = f"the baseline {job.path} has no captures. Put it where PATH matches it"
        raise InputError(f"{key} uses {{{lacking[0]}}}, but {lack}.")
    if joins := joining & set(used):
        filled = filled_in(typed, captures)
    else:
        filled = _CAPTURE.sub(lambda match: captures[match[1]], typed) if used else typed
    try:
        matches = find_sources(filled)
    except InputError as error:
        raise InputError(f"{key}: {error}") from None
    if len(matches) > 1 and not joins:
        raise InputError(f"{key}={filled} matches {len(matches)} sources. Name one file or folder.")
    return filled if joins else matches[0].path


def natural_order(text: str) -> list[tuple[int, str]]:
    """A sort key under which step_2 comes before step_10."""
    parts = re.split(r"([0-9]+)", text)
    return [(int(part) if index % 2 else 0, part) for index, part in enumerate(parts)]


def files_under(folder: Location, seen: set[str] | None = None) -> Iterator[tuple[str, Info]]:
    """Every file once, even if several links lead to it. Hidden and marker files are skipped."""
    seen = {folder.resolved} if seen is None else seen
    for name, info in sorted(folder.entries().items(), key=lambda entry: natural_order(entry[0])):
        is_marker = name.startswith((".", "_")) or name.endswith(".crc")
        if (is_marker and not (info.is_folder and "=" in name)) or (folder / name).resolved in seen:
            continue
        seen.add((folder / name).resolved)
        if info.is_folder:
            yield from ((f"{name}/{path}", file) for path, file in files_under(folder / name, seen))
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


def is_parquet(file: Location) -> bool:
    with file.open() as stream:
        return bool(stream.read(4) == b"PAR1")


def refuse_other_shards(
    left_out: Iterable[Location], shards: Sequence[Shard], uses: ColumnUses
) -> None:
    """Raise for a file that has rows like the shards', but another format or name."""
    scored = uses.scored_among({name for shard in shards for name in shard.names})
    for file in left_out:
        if _holds(file, scored, uses):
            raise InputError(
                f"{file} looks like a shard, but is not in the format of {shards[0].path.name}, or "
                "not named so. Save it like the others, or move it out of the folder."
            )


def _holds(file: Location, columns: Collection[str], uses: ColumnUses) -> bool:
    suffix = suffix_of(file.name)
    if suffix not in FORMATS:
        return is_parquet(file)
    try:
        names = ParsedFile(file, FORMATS[suffix], uses, 0).names
    except NoHeaderError:
        return False
    except InputError:
        return suffix not in (*NOTES, *SELDOM_SHARDS)
    return any(name in names for name in columns)


def refuse_copies(shards: Sequence[Shard]) -> None:
    """Raise for two shards with the same bytes, unless their paths give them other columns."""
    alike = collections.defaultdict(list)
    for shard in shards:
        if shard.rows >= _FEWEST_COPIED_ROWS:
            alike[shard.info.size, shard.marks.content, repr(shard.constants)].append(shard)
    for suspects in alike.values():
        if len(suspects) == 1:
            continue
        first_with: dict[str, Shard] = {}
        for shard in suspects:
            first = first_with.setdefault(shard.path.digest(), shard)
            if first is not shard:
                complaint = f"is a copy of {first.relative}, and its rows would count twice"
                raise InputError(f"{shard.path} {complaint}. Remove one of them.")
