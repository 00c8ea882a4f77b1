"""The Parquet metadata of a file from `calsweep.Writer`. docs/internals.md has the format."""

import json
from collections.abc import Mapping
from typing import NamedTuple

import pyarrow as pa

from calsweep.core.errors import InputError
from calsweep.io.read.source import SKETCH_COLUMN, Reduction

SKETCH_VERSION = 1
UNFINISHED = "-unfinished.parquet"  # ends the name of a file that was saved after a failure
_SKETCH_KEY, _SHARD_KEY = b"calsweep.sketch", b"calsweep.shard"


class Written(NamedTuple):
    """What `calsweep.Writer` recorded in a file. Other files get the defaults."""

    classes: int | None = None  # if it holds sketches
    sequences: int = 0  # that its column `sequence_id` numbers from 0
    run: str = ""  # what the files of one run's ranks share
    rank: int = 0
    ranks: int = 1
    part: int = 0  # of its rank's rows
    is_last: bool = True

    @property
    def name_if_empty(self) -> str:
        """The name of the empty file that its rank leaves if it has no rows."""
        return f"_rank-{self.rank:05}-{self.run}.empty"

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
        part, is_last = int(shard.get("part", 0)), bool(shard.get("is_last", True))
        return Written(classes, sequences, str(shard["run"]), rank, ranks, part, is_last)
    except InputError:
        raise
    except (ValueError, TypeError, KeyError, RecursionError):
        raise InputError(f"{file}: its calsweep metadata is damaged. Write it again.") from None
