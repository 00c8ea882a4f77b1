"""The files of a folder that must not be passed over, and those that must not count twice."""

import collections
from collections.abc import Collection, Iterable, Sequence

from calsweep.core.errors import InputError
from calsweep.io.read.formats import FORMATS, suffix_of
from calsweep.io.read.formats.parsed_file import ParsedFile
from calsweep.io.read.shards import Shard
from calsweep.io.read.uses import ColumnUses
from calsweep.io.storage.location import Location

NOTES = ".txt", ".json"  # in a folder, these are more often about the data than the data
_FEWEST_COPIED_ROWS = 20  # fewer can be the same by chance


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
    except InputError:
        return suffix not in NOTES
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
                raise InputError(
                    f"{shard.path} is a copy of {first.relative}, and its rows "
                    "would count twice. Remove one of them."
                )
