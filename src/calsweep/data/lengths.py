"""Checks of how many classes a source's plain lists have, which their type does not say."""

import math
import os
from collections.abc import Mapping, Sequence

import numpy as np

from calsweep.core import limits
from calsweep.core.errors import InputError
from calsweep.data.keys.counts import Largest
from calsweep.data.keys.reader import KeyReader


def check_mean_length(reader: KeyReader) -> None:
    """Refuse far too many classes at once, and too few before they look like a bad label."""
    source, kind = reader.source, reader.kind
    stored = (p for p in reader.partitions if not source.is_absent(p.start))
    ours = np.array([(p.size, p.stop - p.start) for p in stored])
    size, rows = source.ranks.total(ours.reshape(-1, 2).sum(axis=0), "the mean length")
    mean = size / kind.dtype.itemsize / max(rows, 1)
    if (mean <= 1 and not source.is_part) or mean > limits.CLASSES:
        kind.check_classes(math.ceil(mean))


def check_shards(lengths: Mapping[str, Largest], columns: Sequence[str]) -> None:
    """Refuse shards whose lists differ in length, given each one's longest and minus its shortest.

    Hive partitions may differ, as tasks with their own numbers of choices do.
    """
    if any(sum(seen.values) for seen in lengths.values()):  # the rows are ragged
        return
    first_in: dict[str, str] = {}
    for file in sorted(lengths):
        other = first_in.setdefault(os.path.dirname(file), file)
        here, there = (lengths[name].values[0] for name in (file, other))
        if here != there:
            raise InputError(
                f"{file}: the shards disagree: column {columns[0]!r} has {here:,} classes here, "
                f"but {there:,} in {other}. Run each as a source of its own with a glob, or put "
                "them in partitions if they belong together."
            )
