"""Detect ids that restart, as where each subject numbers its own questions."""

from typing import Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from calsweep.keys import Keys
from calsweep.keys.units import identify
from calsweep.read.columns import Mask

_SAMPLE = 256
_MOSTLY = 0.75  # the share of steps that must increase; for shuffled ids it is a half


class Restarts:
    """Looks for ids that mostly increase, of which one recurs with a different label.

    That excludes the tokens of a document, repeats of a question, and shuffled rows.
    """

    def __init__(self, keys: Keys, ids: pa.Array, labels: pa.Array, chosen: Mask) -> None:
        starts = 1 + np.flatnonzero((keys.unit[1:] != keys.unit[:-1]) & chosen[1:])
        some = starts[:_SAMPLE]
        after, before = (_decoded(ids.take(rows)) for rows in (some, some - 1))
        self._steps = len(some)
        self._rises = int(pc.sum(pc.greater(after, before)).as_py() or 0) if len(some) else 0
        if len(starts) > _SAMPLE:  # keep the smallest ids, so batches' samples overlap
            starts = starts[np.argpartition(keys.unit[starts], _SAMPLE)[:_SAMPLE]]
        label = identify(labels.take(starts))
        self._seen = np.unique(np.c_[keys.unit[starts], keys.model[starts], label], axis=0)

    def __iadd__(self, other: Self) -> Self:
        self._steps, self._rises = self._steps + other._steps, self._rises + other._rises
        self._seen = np.unique(np.concatenate([self._seen, other._seen]), axis=0)[:_SAMPLE]
        return self

    def are_seen(self) -> bool:
        has_two_labels = len(np.unique(self._seen[:, :2], axis=0)) < len(self._seen)
        return has_two_labels and self._rises > _MOSTLY * self._steps


def _decoded(ids: pa.Array) -> pa.Array:
    ids = ids.dictionary_decode() if pa.types.is_dictionary(ids.type) else ids
    return ids.cast(pa.float32()) if pa.types.is_float16(ids.type) else ids
