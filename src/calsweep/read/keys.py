"""Everything about the rows but their predictions, read whole before any prediction is."""

import dataclasses
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import numpy.typing as npt
import pyarrow as pa

from calsweep import limits
from calsweep.config.schema import Data
from calsweep.errors import InputError
from calsweep.read import types
from calsweep.read.coded import Coded, Codes, Groups, encode, group, texts
from calsweep.read.labels import label_columns, missing, read_labels
from calsweep.read.layout import Layout, require_column
from calsweep.read.screen import Mask, RowFilter
from calsweep.read.source import Source
from calsweep.read.units import Folds, Units, units_by_id, units_by_position

# Beyond these, the squares that intervals need would leave float64.
_LEAST_WEIGHT, _GREATEST_WEIGHT = 1e-100, 1e100


@dataclass(frozen=True)
class Keys:
    row: npt.NDArray[np.int32]  # ascending places in the source
    label: Codes
    model: Codes
    unit: Units
    weight: npt.NDArray[np.float64] | None
    fold: Folds | None = None
    truth: Units | None = None  # beside a confidence, whose `label` is being right: the true class
    abstained: Mask | None = None
    slices: dict[str, Coded] = dataclasses.field(default_factory=dict)

    def __len__(self) -> int:
        return len(self.row)

    def where(self, chosen: Mask) -> "Keys":
        if chosen.all():
            return self
        rows = np.flatnonzero(chosen)
        is_run = len(rows) and rows[-1] - rows[0] == len(rows) - 1
        index = slice(rows[0], rows[-1] + 1) if is_run else rows
        arrays = {
            name: array[index]
            for name, array in vars(self).items()
            if isinstance(array, np.ndarray)
        }
        slices = {
            name: Coded(codes[index], values) for name, (codes, values) in self.slices.items()
        }
        return dataclasses.replace(self, **arrays, slices=slices)

    def followed_by(self, others: "Keys | None") -> "Keys":
        """With more rows of the same source, to be sliced. Their places no longer ascend."""
        if not others:
            return self
        arrays = {
            name: np.concatenate([array, getattr(others, name)])
            for name, array in vars(self).items()
            if isinstance(array, np.ndarray) and name not in ("fold", "truth")
        }
        slices = {
            name: Coded(np.concatenate([codes, others.slices[name].codes]), values)
            for name, (codes, values) in self.slices.items()
        }
        return dataclasses.replace(self, **arrays, fold=None, truth=None, slices=slices)


def key_columns(layout: Layout, data: Data) -> dict[str, Sequence[str | None]]:
    """The columns that `read_keys` needs, by the settings that name them."""
    labels = {key: [column] for key, column in label_columns(layout, data).items()}
    return {**labels, "data.weight": [data.weight], "data.id": data.id or [], "data.by": data.by}


def read_columns(
    source: Source, named: Mapping[str, Sequence[str | None]]
) -> dict[str, pa.ChunkedArray]:
    """The columns that these settings name, once each is seen to hold plain values."""
    wanted = [(key, column) for key, columns in named.items() for column in columns if column]
    for key, column in wanted:
        kind = require_column(source, column, key)
        needs_number = key == "data.weight" and kind != pa.bool_()
        if (
            kind.num_fields
            or isinstance(kind, pa.BaseExtensionType)
            or (needs_number and not types.is_number(kind))
        ):
            raise InputError(
                f"{source.name}: column {column!r} is {kind}, but {key} needs a single "
                f"{'number' if needs_number else 'value'} in each row. Convert it, or name "
                "another column."
            )
    return source.read(list(dict.fromkeys(column for _, column in wanted)))


def read_keys(
    columns: Mapping[str, pa.ChunkedArray],
    layout: Layout,
    data: Data,
    screen: RowFilter,
    abstained: Mask | None = None,
    unlabelled: Mask | None = None,
) -> tuple[Keys, Groups]:
    """Keys for all of a source's rows, and its models. The screen says which rows count."""
    rows = np.arange(screen.source.rows, dtype=np.int32)
    if unlabelled is None:
        labels = read_labels(columns, layout, data, screen)
    else:
        with screen.sparing(unlabelled):
            labels = np.where(unlabelled, np.int32(0), read_labels(columns, layout, data, screen))
        for name in filter(None, [data.prediction]):
            is_blank = missing(columns[name]) & (True if abstained is None else ~abstained)
            screen.reject(is_blank, name, lambda _: "the value is null or NaN.")
    weights = _read_weights(columns, data, screen)
    if data.by:
        models = group([encode(columns[name]) for name in data.by])
        what = f"{screen.source.name}: models under data.by={data.by}"
        limits.enforce(models.size, limits.MODELS, what, "Name columns with fewer values.")
    else:
        models = Groups(np.zeros(len(rows), np.int32), [], 1)
    if data.id:
        units = _read_ids(columns, data.id, screen)
    else:
        units = units_by_position(models) if models.size > 1 else rows
    return Keys(rows, labels, models.codes, units, weights, abstained=abstained), models


def _read_weights(
    columns: Mapping[str, pa.ChunkedArray], data: Data, screen: RowFilter
) -> npt.NDArray[np.float64] | None:
    if data.weight is None:
        return None
    column = columns[data.weight]
    weights = np.array(column.cast(pa.float64(), safe=False).to_numpy())
    screen.ignore((weights >= 0) & (weights < _LEAST_WEIGHT))

    def complaint(row: int) -> str:
        fault = "negative" if weights[row] < 0 else "not a number from 0 to 1e100"
        return f"the weight {'null' if column[row].as_py() is None else weights[row]} is {fault}."

    screen.reject(~((weights > 0) & (weights <= _GREATEST_WEIGHT)), data.weight, complaint)
    return weights


def _read_ids(
    columns: Mapping[str, pa.ChunkedArray], names: Sequence[str], screen: RowFilter
) -> Units:
    for name in names:
        screen.reject(missing(columns[name]), name, lambda _: "the id is null or NaN.")
    return units_by_id([columns[name] for name in names])


def read_folds(column: pa.ChunkedArray, name: str, screen: RowFilter) -> tuple[Folds, list[str]]:
    """Each row's fold, and the folds' names."""
    screen.reject(missing(column), name, lambda _: "the fold is null or NaN.")
    codes, values = encode(column)
    folds = group([Coded(codes[screen.kept], values)])
    where = f"{screen.source.name}, column {name!r}"
    limits.enforce(folds.size, limits.FOLDS, f"{where}: folds", "Use data.id to keep units whole.")
    if folds.size == 1:
        raise InputError(f"{where}: cross-fitting needs two folds or more, and all rows share one.")
    numbers = np.zeros(len(column), np.int8)
    numbers[screen.kept] = folds.codes
    return numbers, texts(folds.values[0]).to_pylist()
