"""The files that the ranks of one run have written with `calsweep.Writer`."""

import collections
import os
from collections.abc import Callable, Sequence

from calsweep.core.errors import InputError, listing
from calsweep.core.limits import ROWS_BEYOND_CHANCE
from calsweep.io.read import types
from calsweep.io.read.shards import ParquetShard
from calsweep.io.read.written import UNFINISHED
from calsweep.io.storage.location import Location

_ByRank = dict[int, list[ParquetShard]]


def of_whole_runs(
    shards: Sequence[ParquetShard], root: Location, warnings: list[str]
) -> list[ParquetShard]:
    """Refuse a run that lacks a file, as after a failure. Leave out ranks that repeat another."""
    by_folder = collections.defaultdict(list)
    for shard in shards:
        if shard.written.ranks > 1 or shard.written.part or not shard.written.is_last:
            by_folder[os.path.dirname(shard.relative)].append(shard)
    copies: list[ParquetShard] = []
    for folder, of_folder in by_folder.items():
        runs = {shard.written.run: shard.relative for shard in of_folder}
        if len(runs) > 1:
            complaint = f"{listing(runs.values())} were written by different runs."
            way_out = "Write them again, or keep each run in a folder of its own."
            raise InputError(f"{root}: {complaint} {way_out}")
        by_rank: _ByRank = collections.defaultdict(list)
        for shard in sorted(of_folder, key=lambda shard: (shard.written.rank, shard.written.part)):
            by_rank[shard.written.rank].append(shard)
        _require_all(by_rank, root, root / folder)
        for first, *others in _alike(by_rank):
            copies += (shard for files in others for shard in files)
            warnings += _doubts_about(first, others[0])
    left_out = set(map(id, copies))
    return [shard for shard in shards if id(shard) not in left_out]


def _require_all(by_rank: _ByRank, root: Location, folder: Location) -> None:
    first = by_rank[min(by_rank)][0]
    ranks = first.written.ranks
    names = folder.entries() if len(by_rank) < ranks else {}
    for rank in range(ranks):
        if rank not in by_rank and first.written._replace(rank=rank).name_if_empty not in names:
            raise InputError(
                f"{root}: {first.relative} is from one of {ranks:,} ranks, and the file of rank "
                f"{rank} is missing. Write them again. If only one rank writes, pass "
                "per_rank=False."
            )
    for files in by_rank.values():
        last, numbers = files[-1], {one.written.part for one in files}
        is_last = last.written.is_last or last.relative.endswith(UNFINISHED)
        if not is_last or len(numbers) <= last.written.part:
            raise InputError(
                f"{root}: {last.relative} is one part of a Writer's rows, and another is missing. "
                "Write them again."
            )


def _alike(by_rank: _ByRank) -> list[list[list[ParquetShard]]]:
    """Group the ranks with the same rows. Only files that begin alike are read whole."""
    marks: list[Callable[[ParquetShard], object]] = [
        lambda shard: (shard.rows, shard.data_bytes, shard.first_bytes),
        lambda shard: shard.path.digest(shard.data_bytes),
    ]
    groups = [[files for files in by_rank.values() if files[0].rows]]
    for mark in marks:
        found = collections.defaultdict(list)
        for files in (files for group in groups for files in group):
            found[tuple(map(mark, files))].append(files)
        groups = [group for group in found.values() if len(group) > 1]
    return groups


def _doubts_about(first: Sequence[ParquetShard], copy: Sequence[ParquetShard]) -> list[str]:
    """Warn of a copy that could be one by chance."""
    has_vectors = any(types.is_vector(types.plain(kind)) for kind in first[0].schema.types)
    if has_vectors and first[0].rows >= ROWS_BEYOND_CHANCE:
        return []
    return [
        f"{first[0].relative} and {copy[0].relative} hold the very same rows, which count once. If "
        "they are different examples, write a column that tells them apart."
    ]
