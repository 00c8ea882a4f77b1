"""Which units two models share, once their labels are seen to agree."""

from typing import NamedTuple

import numpy as np
import polars as pl

from calsweep.errors import InputError, counted
from calsweep.keys import Keys, Units
from calsweep.lazy import cpu
from calsweep.tally.view import SliceView


class Pairing(NamedTuple):
    shared: Units | None  # None if they share all
    uneven: int  # shared units whose rows or weights differ between the sides


def pair_units(ours: SliceView, theirs: SliceView, by_id: bool, baseline: str) -> Pairing:
    units, other = _units(ours), _units(theirs)
    both = units.join(other, on="unit", suffix="_other")
    is_whole = len(both) == len(units) == len(other)
    paired = "by data.id" if by_id else "by position"
    cannot = f"{ours.plan.source.name}: cannot pair rows {paired} with those of {baseline}:"
    way_out = (
        "Check data.id, and its type."
        if by_id
        else "Sort them alike, or name their key with data.id."
    )
    if both.is_empty():
        raise InputError(f"{cannot} they have none in common. {way_out}")
    if ours.plan.has_truth and theirs.plan.has_truth:
        # A unit may have more rows on one side, as with repeats. Its labels must then overlap.
        differ = both.filter(
            pl.when(pl.col("rows") == pl.col("rows_other"))
            .then(pl.col("labels") != pl.col("labels_other"))
            .otherwise(
                (pl.col("least") > pl.col("most_other")) | (pl.col("most") < pl.col("least_other"))
            )
        )
        if len(differ):
            row, other_row = differ.sort("row").select("row", "row_other").row(0)
            raise InputError(
                f"{cannot} the labels differ in {counted(len(differ), 'pair')}, first at row {row} "
                f"here and row {other_row} there (counting from 0). {way_out}"
            )
    elif not by_id and units["unit"].max() != other["unit"].max():
        raise InputError(
            f"{cannot} they differ in number, and there are no labels to check. {way_out}"
        )
    is_even = (pl.col("rows") == pl.col("rows_other")) & pl.col("weight").is_close(
        pl.col("weight_other"), rel_tol=1e-6
    )
    return Pairing(None if is_whole else both["unit"].to_numpy(), len(both.filter(~is_even)))


def _units(whole: SliceView) -> pl.DataFrame:
    keys = whole.rows.keys
    truth = keys.truth if whole.plan.has_truth else None
    label = keys.label.astype(np.int64) if truth is None else truth
    columns = {
        "unit": keys.unit,
        "row": keys.row,
        "label": label,
        "weight": whole.rows.weights,
        "hash": cpu.hash_pairs(label, label) >> 32,  # its sum does not depend on the order of rows
    }
    return (
        pl.DataFrame(columns)
        .group_by("unit")
        .agg(
            pl.min("row"),
            pl.sum("weight"),
            rows=pl.len(),
            labels=pl.sum("hash"),
            least=pl.min("label"),
            most=pl.max("label"),
        )
    )


def shortfall(ours: Keys, theirs: Keys) -> float:
    """Of sides with the same units: the share of their weight that we have too few rows for.

    Units in which we have more rows offset it, as conversations differ in length by chance.
    """
    if np.array_equal(ours.unit, theirs.unit):
        return 0
    _, units, their_rows = np.unique(theirs.unit, return_inverse=True, return_counts=True)
    lacking = 1 - np.unique(ours.unit, return_counts=True)[1] / their_rows
    return max(0, round(float(np.average(lacking[units], weights=theirs.weight)), 12))
