"""Which rows calibrators are fitted on, and which are evaluated."""

import unicodedata
from collections.abc import Sequence
from typing import Literal, NamedTuple

import numpy as np
import pyarrow as pa

from calsweep.core.arrays import Mask
from calsweep.core.errors import InputError, listing
from calsweep.core.settings import Config, Split
from calsweep.data.keys.counts import Distinct
from calsweep.io.read.columns import encode, texts
from calsweep.io.read.source import Source

# "whole" evaluates every row, and fits on none.
Method = Literal["path", "column", "folds", "whole"]


class Sides(NamedTuple):
    """How a source's rows are used. With no column, all are evaluated, or all fitted on."""

    method: Method
    column: str | None = None
    fit: tuple[str, ...] = ()  # the column's values in the rows that are only fitted on
    evaluated: tuple[str, ...] = ()

    def of(self, column: pa.Array, split: Split) -> tuple[Mask, Mask, Mask]:
        """Mark the rows to fit on, those to evaluate, and those that have no split."""
        codes, values = encode(column)
        sides = [_side_of(word, (split.fit, split.eval)) for word in texts(values).to_pylist()]
        to_fit = np.array([side in self.fit for side in sides])
        to_evaluate = np.array([side in self.evaluated for side in sides])
        is_null = np.array([side is None for side in sides])
        return to_fit.take(codes), to_evaluate.take(codes), is_null.take(codes)


def _side_of(value: str | None, sides: Sequence[str]) -> str | None:
    """Find the side that a value spells, whatever its spaces and letter case, or else the value."""
    if value is None or value in sides:
        return value
    for side in sides:
        if _plain(value) == _plain(side):
            return side
    return value.strip() or None


def _plain(word: str) -> str:
    return unicodedata.normalize("NFKC", word).casefold().strip().removesuffix(".")


def choose_sides(source: Source, config: Config) -> Sides:
    """Choose how the evaluated source's rows are used. What the user has set comes first."""
    split, fits = config.split, config.fits_any()
    if split.column and "split.column" in config.origins.changed and not split.fit_path:
        source.require(split.column, "split.column")
    if split.column not in source.names:
        changed = {"split.fit", "split.eval"} & config.origins.changed
        if changed and not split.fit_path:
            raise InputError(
                f"{source.name}: {min(changed)} is set, but there is no column {split.column!r}. "
                f"The columns are {listing(source.names)}. Set split.column to one of them."
            )
        return Sides("path" if split.fit_path else "folds" if fits else "whole")
    if split.fit_path:
        listed = source.listing  # whose absent rows may be of other splits
        may_differ = source.is_part or (listed and listed.absent and split.column in listed.columns)
        is_whole = not may_differ and len(values_of(source, split.column)) == 1
        return Sides("path") if is_whole else Sides("path", split.column, (), (split.eval,))
    if fits and {"split.fold_column", "split.folds"} & config.origins.changed:
        return Sides("folds", split.column, (), (split.fit, split.eval))
    return Sides("column", split.column, (split.fit,) if fits else (), (split.eval,))


def sides_of_fit_source(source: Source, config: Config) -> Sides:
    column = config.split.column
    if column not in source.names or len(values_of(source, column)) == 1:
        return Sides("path")
    return Sides("path", column, (config.split.fit,))


def values_of(source: Source, column: str) -> list[str | None]:
    source.require_plain(column, "split.column")
    partitions = source.scan([column])
    distinct = source.ranks.fold("the splits", partitions, lambda b: Distinct([b.keys[column]]), 1)
    return list(texts(distinct.groups.values[0]).to_pylist())


def require_sides(source: Source, sides: Sides, config: Config) -> None:
    """Refuse a split whose value for the fit rows, or for the evaluated ones, is in no row."""
    split = config.split
    assert sides.column
    present = values_of(source, sides.column)
    spelled = {_side_of(value, (split.fit, split.eval)) for value in present}
    for key, wanted in ("split.fit", sides.fit), ("split.eval", sides.evaluated):
        if wanted and spelled.isdisjoint(wanted):
            ways = [f"{key} to one of them"] if len(present) > 1 or key == "split.eval" else []
            if key == "split.fit":
                ways.append("calibrators=none to fit nothing")
            raise InputError(
                f"{source.name}, column {split.column!r}: no row has the value {wanted[-1]!r}. Its "
                f"values are {listing(present)}. Set {', '.join(ways)}, or split.column=null to "
                "use every row. Rows that the model was trained on would flatter it, and mislead a "
                "fit."
            )
