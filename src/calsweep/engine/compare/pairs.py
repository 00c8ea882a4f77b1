"""Which units two models share, once their labels are seen to agree."""

from collections.abc import Collection
from typing import NamedTuple

import numpy as np
import polars as pl

from calsweep.core.arrays import Floats, Units, concatenate, take
from calsweep.core.errors import InputError, counted
from calsweep.core.lazy import cpu
from calsweep.core.needs import Fate
from calsweep.stats.account import due_weights
from calsweep.stats.plan import Plan
from calsweep.stats.statistics.view import SliceView


class Lacking(NamedTuple):
    """The share of what was due that each side of a comparison lacks."""

    ours: float
    theirs: float


def pair_units(
    ours: SliceView, theirs: SliceView, by_id: bool, baseline: str
) -> tuple[Units | None, int]:
    """Return the shared units, or None if all are, and how many differ in rows or weight."""
    units, other = _units(ours), _units(theirs)
    both = units.join(other, on="unit", suffix="_other")
    is_whole = len(both) == len(units) == len(other)
    paired = "by data.id" if by_id else "by position"
    cannot = f"{ours.plan.source.name}: cannot pair rows {paired} with those of {baseline}:"
    to_sort = "Sort them alike, or name their key with data.id."
    way_out = "Check data.id, and its type." if by_id else to_sort
    same_rows = pl.col("rows") == pl.col("rows_other")
    if both.is_empty():
        raise InputError(f"{cannot} they have none in common. {way_out}")
    if _shows_the_truth(ours.plan) and _shows_the_truth(theirs.plan):
        # A unit may have more rows on one side, as with repeats. Its labels must then overlap.
        unequal = pl.col("labels") != pl.col("labels_other")
        apart = (pl.col("least") > pl.col("most_other")) | (pl.col("most") < pl.col("least_other"))
        differ = both.filter(pl.when(same_rows).then(unequal).otherwise(apart))
        if len(differ):
            row, other_row = differ.sort("row").select("row", "row_other").row(0)
            raise InputError(
                f"{cannot} the labels differ in {counted(len(differ), 'pair')}, first at row {row} "
                f"here and row {other_row} there (counting from 0). {way_out}"
            )
    elif not by_id and _rows_by_position(ours) != _rows_by_position(theirs):
        raise InputError(
            f"{cannot} they differ in number, and there are no labels to check. {way_out}"
        )
    is_even = same_rows & pl.col("weight").is_close(pl.col("weight_other"), rel_tol=1e-6)
    return None if is_whole else both["unit"].to_numpy(), len(both.filter(~is_even))


def _shows_the_truth(plan: Plan) -> bool:
    return (plan.has_truth and not plan.has_judge) or plan.kind.data.has_forecasts


def _units(whole: SliceView) -> pl.DataFrame:
    keys = whole.graded.keys
    truth = keys.truth if whole.plan.has_truth else None
    label = keys.label.astype(np.int64) if truth is None else truth
    if whole.plan.kind.data.has_forecasts:  # in the lesser precision that either may have
        label = (np.asarray(keys.observed, np.float32) + 0).view(np.int32).astype(np.int64)
    hashes = cpu.hash_pairs(label, label) >> 32  # their sum does not depend on the order of rows
    rows = pl.DataFrame({"unit": keys.unit, "row": keys.row, "label": label, "hash": hashes})
    by_unit = rows.with_columns(weight=due_weights(whole.plan, keys)).group_by("unit")
    labels = {"labels": pl.sum("hash"), "least": pl.min("label"), "most": pl.max("label")}
    return by_unit.agg(pl.min("row"), pl.sum("weight"), rows=pl.len(), **labels)


def _rows_by_position(whole: SliceView) -> int:
    return int(whole.plan.evaluated.reader.rows_by_model[whole.slice.model])


def lacking(ours: SliceView, theirs: SliceView, counted: Collection[Fate]) -> Lacking:
    """Find what each side lacks, for a figure that counts these fates beside the scored rows."""
    sides = [_accounted(side, Fate.UNANSWERED in counted) for side in (ours, theirs)]
    shares = [_absent(*sides), _absent(*sides[::-1])]
    if ours.bootstrap.clustered:
        shares[0] += (1 - shares[0]) * _shortfall(*sides)
    if not ours.plan.owes_all:
        shares[1] = 0
    own = (side.summary.account.missing_of_its_own(side.slice, counted) for side in (ours, theirs))
    return Lacking(*map(max, shares, own))


class _Side(NamedTuple):
    unit: Units
    weight: Floats


def _accounted(side: SliceView, counts_unanswered: bool) -> _Side:
    """The rows that a figure does not miss: those that it counts, and abstentions."""
    both = side.graded.keys, side.blanks.keys
    graded, blank = (_Side(keys.unit, due_weights(side.plan, keys)) for keys in both)
    return concatenate([graded, take(blank, ~both[1].answered | counts_unanswered)])


def _absent(ours: _Side, theirs: _Side) -> float:
    """The share of their weight that is in units that we have no rows of."""
    if np.array_equal(ours.unit, theirs.unit):
        return 0
    return float(np.average(~np.isin(theirs.unit, ours.unit), weights=theirs.weight))


def _shortfall(ours: _Side, theirs: _Side) -> float:
    """The share of their weight that we have too few rows for, in the units that both have.

    Units in which we have more rows offset it, as conversations differ in length by chance.
    """
    if np.array_equal(ours.unit, theirs.unit):
        return 0
    ours = take(ours, np.isin(ours.unit, theirs.unit))
    theirs = take(theirs, np.isin(theirs.unit, ours.unit))
    _, units, their_rows = np.unique(theirs.unit, return_inverse=True, return_counts=True)
    short = 1 - np.unique(ours.unit, return_counts=True)[1] / their_rows
    return max(0, round(float(np.average(short[units], weights=theirs.weight)), 12))
