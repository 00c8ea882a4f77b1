"""Each row's resampling unit and cross-fitting fold, and a check on the ids that name units."""

import functools
import itertools
from collections.abc import Sequence
from typing import NamedTuple, Self

import numpy as np
import numpy.typing as npt
import polars as pl
import pyarrow as pa
import pyarrow.compute as pc

from calsweep.core.arrays import Codes, Indices, Mask, Units
from calsweep.core.lazy import cpu
from calsweep.data.keys import BatchKeys
from calsweep.data.kinds.labels import Columns
from calsweep.io.read import types
from calsweep.io.read.columns import (
    as_mask,
    decoded,
    encode,
    integers,
    missing,
    order_by_code,
    texts,
)
from calsweep.io.read.source import Source

_SAMPLE = 256
_MOSTLY = 0.75  # the share of steps that must increase; for shuffled ids it is a half


class Identifier:
    """Unit ids from the values of some columns. Integers are kept, and others are hashed."""

    def __init__(self, source: Source, names: Sequence[str]) -> None:
        def holds_integers(name: str) -> bool:
            batches = itertools.chain(*source.scan([name]))
            ours = all(_as_integers(batch.keys[name]) is not None for batch in batches)
            return source.ranks.least(ours, f"the type of {name}")

        self._names = list(dict.fromkeys(names))
        of_floats = [name for name in names if pa.types.is_floating(source.type_of(name))]
        self._whole = {name for name in of_floats if holds_integers(name)}

    def __call__(self, columns: Columns) -> Units:
        typed = (_as_integers(columns[n]) if n in self._whole else columns[n] for n in self._names)
        return functools.reduce(cpu.hash_pairs, map(identify, typed))


def _as_integers(column: pa.Array) -> pa.Array | None:
    """Cast floats to integers, if they all are. pandas stores ids so, once one has been missing."""
    try:
        return pc.if_else(pc.is_nan(column), None, column).cast(pa.int64())
    except pa.ArrowException:
        return None


def have_unlike_ids(sources: Sequence[Source], names: Sequence[str] | None) -> bool:
    """Whether ids are numbers in some sources and text in others, as in CSV files they may be."""
    return any(
        len({types.is_number(one.type_of(name)) for one in sources if name in one.names}) > 1
        for name in names or []
    )


def has_no_id(column: pa.Array) -> Mask:
    """Mark the rows [n] that hold null, NaN or empty text."""
    if types.plain(column.type) != pa.string():
        return missing(column)
    if not pa.types.is_dictionary(column.type):
        return as_mask(pc.equal(texts(column).fill_null(""), ""))
    codes, values = encode(column)
    return has_no_id(values).take(codes)


def identify(column: pa.Array) -> Units:
    """Number each row [n] by its value: an integer as it is, and any other by its text's hash."""
    if pa.types.is_integer(column.type):
        return integers(column).astype(np.int64)
    if pa.types.is_large_string(column.type):  # encoding ids would cost more than hashing them
        return _hashed(column)
    codes, values = encode(column)
    return _hashed(texts(values)).take(codes)


def _hashed(words: pa.Array) -> Units:
    words = pa.concat_arrays([words.fill_null("")])  # a copy starts at offset 0
    _, offsets, data = words.buffers()
    bounds = np.frombuffer(offsets, np.int64, len(words) + 1)
    return cpu.hash_texts(np.frombuffer(data or b"", np.uint8).copy(), bounds.copy())


def with_models(units: Units, models: Codes | None) -> Units:
    """Hash each pair of a unit and a model into one number."""
    return units if models is None else cpu.hash_pairs(units, models.astype(np.int64))


def units_by_position(models: Codes, seen: npt.NDArray[np.int64]) -> Units:
    """Number the rows within each model. `seen` counts each model's rows, and is updated."""
    order, bounds = order_by_code(models, len(seen))
    positions = np.empty(len(models), np.int64)
    positions[order] = np.arange(len(models)) + (seen - bounds[:-1]).repeat(np.diff(bounds))
    seen += np.diff(bounds)
    return positions


class RandomFolds:
    """Assigns whole units to folds by hash.

    If that leaves one of a model's folds empty, its units are assigned round-robin instead. Only
    the units of such models are stored, and they are few.
    """

    _few: pl.DataFrame

    def __init__(self, models: Codes, units: Units, shape: tuple[int, int], seed: int) -> None:
        """Start from one batch of rows. `shape` is (models, folds)."""
        self._seed, self._folds, self._is_filled = seed, shape[1], np.zeros(shape, np.bool_)
        self._is_filled[models, cpu.hash_into(units, seed, self._folds)] = True
        self._keep(models, units)

    @classmethod
    def by_hash_alone(cls, shape: tuple[int, int], seed: int) -> Self:
        """Assign every unit by its hash, even if that leaves a fold empty."""
        return cls(np.empty(0, np.int32), np.empty(0, np.int64), shape, seed)

    @property
    def is_hash(self) -> bool:
        """Whether every unit so far has the fold that its hash gives."""
        return not len(self._few)

    def __iadd__(self, other: Self) -> Self:
        self._is_filled |= other._is_filled
        if not (self.is_hash and other.is_hash):
            self._keep(*pl.concat([self._few, other._few]).to_numpy().T)
        self._has_gap = np.asarray(~self._is_filled.all(axis=1))
        return self

    def _keep(self, models: npt.NDArray[np.integer], units: Units) -> None:
        self._has_gap = np.asarray(~self._is_filled.all(axis=1))
        few = self._has_gap[models]
        self._few = pl.DataFrame({"model": models[few].astype(int), "unit": units[few]}).unique()

    @functools.cached_property
    def _dealt(self) -> pl.DataFrame:
        units = self._few["unit"].to_numpy(writable=True)
        lots = pl.lit(cpu.hash_pairs(np.full(len(units), self._seed), units))
        turn = pl.col("lot").rank("dense").over("model") - 1
        return self._few.with_columns(lot=lots).with_columns(fold=turn % self._folds)

    def assign(self, models: Codes, units: Units) -> npt.NDArray[np.int8]:
        folds = cpu.hash_into(units, self._seed, self._folds).astype(np.int8)
        if len(self._few) and self._has_gap[models].any():
            few = self._has_gap[models]
            rows = pl.DataFrame({"model": models[few].astype(int), "unit": units[few]})
            dealt = rows.join(self._dealt, ["model", "unit"], "left", maintain_order="left")
            folds[few] = dealt["fold"].fill_null(0)
        return folds


class Restarts(NamedTuple):
    """Looks for ids that mostly increase, of which one recurs with a different label.

    That excludes the tokens of a document, repeats of a question, and shuffled rows.
    """

    steps: int  # from one id to another
    rises: int
    seen: Units  # [n, 3]: a sample of units, each with its model and its label

    @classmethod
    def of(cls, keys: BatchKeys, ids: pa.Array, labels: pa.Array, chosen: Mask) -> Self:
        units = keys.units
        starts = 1 + np.flatnonzero((units[1:] != units[:-1]) & chosen[1:])
        some = starts[:_SAMPLE]
        after, before = (_comparable(ids.take(rows)) for rows in (some, some - 1))
        rises = int(pc.sum(pc.greater(after, before)).as_py() or 0) if len(some) else 0
        if len(starts) > _SAMPLE:  # keep the smallest ids, so batches' samples overlap
            starts = starts[_smallest(units[starts])]
        label = identify(labels.take(starts))
        seen = np.unique(np.c_[units[starts], keys.models[starts], label], axis=0)
        return cls(len(some), rises, seen)

    def __iadd__(self, other: Self) -> Self:  # type: ignore[misc,override]
        seen = np.unique(np.concatenate([self.seen, other.seen]), axis=0)[:_SAMPLE]
        return type(self)(self.steps + other.steps, self.rises + other.rises, seen)

    def renumbered(self, models: Codes) -> Self:
        """Give model i the number models[i]."""
        units, codes, labels = self.seen.T
        return self._replace(seen=np.c_[units, models[codes], labels])

    def are_seen(self) -> bool:
        has_two_labels = len(np.unique(self.seen[:, :2], axis=0)) < len(self.seen)
        return has_two_labels and self.rises > _MOSTLY * self.steps


def _smallest(units: Units) -> Indices:
    """Find the least _SAMPLE units. A bound from a few rows rules out most of the others."""
    few = units[:: max(1, len(units) // (16 * _SAMPLE))]
    rows = np.flatnonzero(units <= np.partition(few, _SAMPLE)[_SAMPLE])
    return rows[np.argpartition(units[rows], _SAMPLE)[:_SAMPLE]]


def _comparable(ids: pa.Array) -> pa.Array:
    ids = decoded(ids)
    return ids.cast(pa.float32()) if pa.types.is_float16(ids.type) else ids
