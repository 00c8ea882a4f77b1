"""The Parquet metadata of a file from `calsweep.Writer`. docs/accumulator.md has the format."""

import json
import os
from collections import defaultdict
from collections.abc import Mapping
from typing import NamedTuple

import pyarrow as pa

from calsweep.core.errors import InputError, listing
from calsweep.io.read.source import SKETCH_COLUMN, Reduction

SKETCH_VERSION = 1
_SKETCH_KEY, _SHARD_KEY = b"calsweep.sketch", b"calsweep.shard"


class Written(NamedTuple):
    """What `calsweep.Writer` recorded in a file. Other files get the defaults."""

    classes: int | None = None  # if it holds sketches
    sequences: int = 0  # that its column `sequence_id` numbers from 0
    run: str = ""  # what the files of one run's ranks share
    rank: int = 0
    ranks: int = 1

    @property
    def reduction(self) -> Reduction | None:
        return Reduction("sketches", SKETCH_COLUMN, self.classes, "label") if self.classes else None

    def shard_metadata(self) -> dict[bytes, str]:
        return {_SHARD_KEY: json.dumps({name: getattr(self, name) for name in self._fields[1:]})}


def sketch_metadata(reduction: Reduction | None) -> dict[bytes, str]:
    if reduction is None:
        return {}
    return {_SKETCH_KEY: json.dumps({"version": SKETCH_VERSION, "classes": reduction.classes})}


def written_in(metadata: Mapping[bytes, bytes] | None, schema: pa.Schema, file: object) -> Written:
    try:
        sketch = json.loads((metadata or {}).get(_SKETCH_KEY, "{}"))
        shard = json.loads((metadata or {}).get(_SHARD_KEY, "{}"))
        if sketch and sketch["version"] != SKETCH_VERSION:
            theirs = f"its sketches have the format version {sketch['version']}"
            ours = f"this calsweep reads {SKETCH_VERSION}"
            raise InputError(f"{file}: {theirs}, and {ours}. Upgrade it.")
        classes = int(sketch["classes"]) if sketch and SKETCH_COLUMN in schema.names else None
        if not shard:
            return Written(classes)
        sequences, rank, ranks = (int(shard[name]) for name in ("sequences", "rank", "ranks"))
        return Written(classes, sequences, str(shard["run"]), rank, ranks)
    except InputError:
        raise
    except (ValueError, TypeError, KeyError, RecursionError):
        raise InputError(f"{file}: its calsweep metadata is damaged. Write it again.") from None


def require_whole_runs(files: Mapping[str, Written], root: object) -> None:
    """Refuse a folder that lacks a rank's file, as after a failure, or that mixes runs."""
    by_folder: dict[str, dict[str, Written]] = defaultdict(dict)
    for name, written in files.items():
        if written.ranks > 1:
            by_folder[os.path.dirname(name)][name] = written
    for of_folder in by_folder.values():
        runs = {written.run: name for name, written in of_folder.items()}
        if len(runs) > 1:
            complaint = f"{listing(runs.values())} were written by different runs."
            way_out = "Write them again, or keep each run in a folder of its own."
            raise InputError(f"{root}: {complaint} {way_out}")
        (first,) = runs.values()
        ranks = of_folder[first].ranks
        present = {written.rank for written in of_folder.values()}
        if len(present) < ranks:
            lacking = next(rank for rank in range(ranks) if rank not in present)
            raise InputError(
                f"{root}: {first} is from one of {ranks:,} ranks, and the file of rank {lacking} "
                "is missing. Write them again. If only one rank writes, pass per_rank=False."
            )
