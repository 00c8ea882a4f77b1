"""Which units two models share, once their labels are seen to agree."""

from typing import NamedTuple

import numpy as np
import polars as pl

from calsweep.errors import InputError, counted
from calsweep.grouping.slices import Slice
from calsweep.kernels.cpu.hashing import hash_pairs
from calsweep.read.units import Units
from calsweep.score import Rows

Side = tuple[Rows, Slice]


class Pairing(NamedTuple):
    shared: Units | None  # None if they share all
    uneven: int  # shared units whose rows or weights differ between the sides


def pair_units(ours: Side, theirs: Side, by_id: bool, baseline: str) -> Pairing:
    own, other = _units(*ours), _units(*theirs)
    both = own.join(other, on="unit", suffix="_other")
    is_whole = len(both) == len(own) == len(other)
    paired = "by data.id" if by_id else "by position"
    cannot = f"{ours[0].source}: cannot pair rows {paired} with those of {baseline}:"
    way_out = (
        "Check data.id, and its type."
        if by_id
        else "Sort them alike, or name their key with data.id."
    )
    if both.is_empty():
        raise InputError(f"{cannot} they have none in common. {way_out}")
    if has_labels(ours[0]) and has_labels(theirs[0]):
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
    elif not by_id and own["unit"].max() != other["unit"].max():
        raise InputError(
            f"{cannot} they differ in number, and there are no labels to check. {way_out}"
        )
    is_even = (pl.col("rows") == pl.col("rows_other")) & pl.col("weight").is_close(
        pl.col("weight_other"), rel_tol=1e-6
    )
    return Pairing(None if is_whole else both["unit"].to_numpy(), len(both.filter(~is_even)))


def has_labels(rows: Rows) -> bool:
    return rows.layout.role != "confidence" or rows.keys.truth is not None


def _units(rows: Rows, whole: Slice) -> pl.DataFrame:
    keys = rows.keys
    label = (keys.label if keys.truth is None else keys.truth)[whole.members].astype(np.int64)
    columns = {
        "unit": keys.unit[whole.members].astype(np.int64),
        "row": keys.row[whole.members],
        "label": label,
        "weight": np.ones(len(label)) if keys.weight is None else keys.weight[whole.members],
        "hash": hash_pairs(label, label) >> 32,  # its sum does not depend on the order of rows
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
