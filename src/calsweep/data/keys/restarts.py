"""Detect ids that restart, as where each subject numbers its own questions."""

from typing import Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from calsweep.core.arrays import Indices, Mask, Units
from calsweep.data.keys.batch import BatchKeys
from calsweep.data.keys.units import identify

_SAMPLE = 256
_MOSTLY = 0.75  # the share of steps that must increase; for shuffled ids it is a half


class Restarts:
    """Looks for ids that mostly increase, of which one recurs with a different label.

    That excludes the tokens of a document, repeats of a question, and shuffled rows.
    """

    def __init__(self, keys: BatchKeys, ids: pa.Array, labels: pa.Array, chosen: Mask) -> None:
        units = keys.units
        starts = 1 + np.flatnonzero((units[1:] != units[:-1]) & chosen[1:])
        some = starts[:_SAMPLE]
        after, before = (_decoded(ids.take(rows)) for rows in (some, some - 1))
        self._steps = len(some)
        self._rises = int(pc.sum(pc.greater(after, before)).as_py() or 0) if len(some) else 0
        if len(starts) > _SAMPLE:  # keep the smallest ids, so batches' samples overlap
            starts = starts[_smallest(units[starts])]
        label = identify(labels.take(starts))
        self._seen = np.unique(np.c_[units[starts], keys.models[starts], label], axis=0)

    def __iadd__(self, other: Self) -> Self:
        self._steps, self._rises = self._steps + other._steps, self._rises + other._rises
        self._seen = np.unique(np.concatenate([self._seen, other._seen]), axis=0)[:_SAMPLE]
        return self

    def are_seen(self) -> bool:
        has_two_labels = len(np.unique(self._seen[:, :2], axis=0)) < len(self._seen)
        return has_two_labels and self._rises > _MOSTLY * self._steps


def _smallest(units: Units) -> Indices:
    """Where the least _SAMPLE are. A bound from a few rows rules out most of the others."""
    few = units[:: max(1, len(units) // (16 * _SAMPLE))]
    rows = np.flatnonzero(units <= np.partition(few, _SAMPLE)[_SAMPLE])
    return rows[np.argpartition(units[rows], _SAMPLE)[:_SAMPLE]]


def _decoded(ids: pa.Array) -> pa.Array:
    ids = ids.dictionary_decode() if pa.types.is_dictionary(ids.type) else ids
    return ids.cast(pa.float32()) if pa.types.is_float16(ids.type) else ids
