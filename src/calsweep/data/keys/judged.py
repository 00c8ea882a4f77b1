"""The keys under data.judge: a verdict on every row, and the chance that each had of a label."""

import dataclasses

import numpy as np
import pyarrow as pa

from calsweep.core.arrays import Floats, Mask
from calsweep.data.keys import NO_VERDICT, BatchKeys, Role
from calsweep.data.kinds.confidence import Confidence
from calsweep.data.kinds.labels import RowFilter
from calsweep.io.read.columns import floats, missing
from calsweep.io.read.source import RawBatch, Source

GRADED = Role.EVALUATED, Role.UNSCORED  # the roles of the rows that a judge has seen
_LEAST_PROPENSITY = 1e-12


def read_verdicts(
    column: pa.Array, kind: Confidence, rows: RowFilter, is_due: Mask, blank: Mask | None
) -> np.ndarray:
    """Read the verdicts [n] on the rows that are due one. A `blank` row may have none."""
    has_none = ~is_due if blank is None else ~is_due | (blank & missing(column))
    spared = has_none & rows.kept
    rows.ignore(spared)
    verdicts = kind.read_verdicts(column, rows).view(np.int8)
    rows.kept |= spared
    return np.where(has_none, np.int8(NO_VERDICT), verdicts) if has_none.any() else verdicts


def read_propensities(
    column: pa.Array, name: str, rows: RowFilter, is_labelled: Mask, blank: Mask | None
) -> Floats:
    """Read each labelled row's chance of a label [n], and give 1 for the others."""
    chance = floats(column)
    is_known, is_possible = ~np.isnan(chance), (chance > _LEAST_PROPENSITY) & (chance <= 1)
    has_answer = np.True_ if blank is None else ~blank
    rows.reject(
        is_labelled & has_answer & ~is_known,
        name,
        "the row has a true label, and no propensity. Give it the chance that it had of a label.",
        may_drop=False,
    )
    rows.reject(
        ~is_labelled & has_answer & (chance == 0),
        name,
        "the propensity is 0, so no labelled row can stand for this one. Label a random draw of "
        "such rows too. If it had a chance and was not drawn, write that chance, or null.",
        may_drop=False,
    )
    rows.reject(
        is_known & ~is_possible & (has_answer | (chance != 0)),
        name,
        lambda row: f"the propensity {chance[row]:g} is not a chance above 0 and up to 1.",
        may_drop=False,
    )
    return np.where(is_labelled & is_possible, chance, 1)


def weights_of_the_absent(
    source: Source, batch: RawBatch, propensity: str | None, weights: Floats | None
) -> Floats | None:
    """Weigh a sample's rows that have no prediction [n]. Each stands for others that have none."""
    assert source.listing
    if (share := source.listing.listed_share) >= 1:
        return weights
    chance = floats(batch.keys[propensity]) if propensity else np.full(batch.rows, share)
    chance = np.where((chance > _LEAST_PROPENSITY) & (chance <= 1), chance, share)
    return (1 if weights is None else weights) / chance


def left_unlabelled(source: Source, keys: BatchKeys) -> Mask | None:
    """Mark the rows that a sample lists with no label. None if no file lists only a sample."""
    file = source.listing
    if not file or file.listed_share >= 1 or keys.verdict is None:
        return None
    return keys.has_role(Role.UNSCORED) & keys.has_answer & ~file.unlisted(keys.numbers)


def is_graded(keys: BatchKeys) -> Mask:
    """Mark the evaluated rows that have an answer, with a true label or without."""
    return keys.has_role(*GRADED) & keys.has_answer


def as_graded(keys: BatchKeys) -> BatchKeys:
    """Take the judge's verdicts for the labels, and each row at its own weight."""
    assert keys.verdict is not None
    labels = keys.verdict.astype(np.int32)
    return dataclasses.replace(keys, label=labels, weight=keys.own_weight, propensity=None)
