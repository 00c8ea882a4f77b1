"""Which rows calibrators are fitted on, and which are evaluated."""

import re
from typing import Literal

import pyarrow as pa

from calsweep.config.schema import Config, Split
from calsweep.errors import InputError, listing
from calsweep.monitor import Monitor
from calsweep.read.columns import Mask, encode, texts
from calsweep.read.source import Source

Method = Literal["path", "column", "folds", "whole"]

_FLOAT = re.compile(r"(0|[1-9]\d*)\.\d*[1-9]")  # as Python prints one that is not whole


def choose_method(source: Source, config: Config, monitor: Monitor) -> Method:
    """The first split method that applies. "whole" evaluates every row and fits on none."""
    split, fits = config.split, config.fits_any()
    if split.column and "split.column" in config.changed and not split.fit_path:
        source.require(split.column, "split.column")
    has_column = split.column in source.names
    if split.fit_path:
        if has_column:
            monitor.warn(
                f"split.fit_path comes before the column {split.column!r}, so every row of both "
                "sources is used. Set split.column=null if that is what you mean."
            )
        return "path"
    if has_column:
        if fits and {"split.fold_column", "split.folds"} & config.changed:
            monitor.warn(
                f"The column {split.column!r} comes before folds, so there is no cross-fitting. "
                "Set split.column=null to cross-fit."
            )
        return "column"
    for key in sorted({"split.fit", "split.eval"} & config.changed):
        raise InputError(
            f"{source.name}: {key} is set, but there is no column {split.column!r}. The columns "
            f"are {listing(source.names)}. Set split.column to one of them."
        )
    return "folds" if fits else "whole"


def split_by_column(column: pa.Array, split: Split) -> tuple[Mask, Mask]:
    """The rows that have the value split.fit, and those that have split.eval."""
    codes, values = encode(column)
    numbers = {word: code for code, word in enumerate(texts(values).to_pylist())}
    fit, evaluated = (numbers.get(_as_stored(s, column.type), -1) for s in (split.fit, split.eval))
    return codes == fit, codes == evaluated


def require_sides(values: pa.Array, config: Config, source: str) -> None:
    """Refuse a split whose fit or eval value is not among the column's distinct `values`."""
    split, present = config.split, texts(values).to_pylist()
    sides = {"split.fit": split.fit} if config.fits_any() else {}
    for key, side in (sides | {"split.eval": split.eval}).items():
        if _as_stored(side, values.type) not in present:
            ways = [f"{key} to one of them"] * (len(present) > 1 or key == "split.eval")
            ways += ["calibrators=none to fit nothing"] * (key == "split.fit")
            raise InputError(
                f"{source}, column {split.column!r}: no row has the value {side!r}. Its values "
                f"are {listing(present)}. Set {', '.join(ways)}, or split.column=null to use "
                "every row. Rows that the model was trained on would flatter it, and mislead a fit."
            )


def sides_as_floats(split: Split) -> dict[str, float]:
    """The sides that may have been typed as floats, which the config has since made text."""
    sides = {"split.fit": split.fit, "split.eval": split.eval}
    return {key: float(side) for key, side in sides.items() if _FLOAT.fullmatch(side)}


def _as_stored(side: str, kind: pa.DataType) -> str:
    return side.lower() if pa.types.is_boolean(kind) else side
