"""The unit that each row is resampled with, as an integer that is the same in every file."""

import contextlib
import functools
from collections.abc import Sequence

import numpy as np
import numpy.typing as npt
import polars as pl
import pyarrow as pa
import pyarrow.compute as pc

from calsweep.kernels.cpu.hashing import hash_into, hash_pairs, hash_texts
from calsweep.read.coded import Codes, Groups, count_codes, encode, rows_by_code, texts
from calsweep.seeds import Purpose, seed_for

Units = npt.NDArray[np.int32] | npt.NDArray[np.int64]
Folds = npt.NDArray[np.int8]


def units_by_id(columns: Sequence[pa.ChunkedArray]) -> Units:
    return functools.reduce(hash_pairs, map(_identify, columns))


def units_by_position(models: Groups) -> Units:
    positions = np.empty(len(models.codes), np.int32)
    for rows in rows_by_code(models.codes, models.size):
        positions[rows] = np.arange(len(rows))
    return positions


def _identify(column: pa.ChunkedArray) -> npt.NDArray[np.int64]:
    if pa.types.is_floating(column.type):  # pandas stores integers so, once one has been missing
        with contextlib.suppress(pa.ArrowException):
            column = pc.if_else(pc.is_nan(column), None, column).cast(pa.int64())
    if pa.types.is_integer(column.type):
        return np.asarray(column.fill_null(0).to_numpy()).astype(np.int64)
    coded = encode(column)
    words = pa.concat_arrays([texts(coded.values).fill_null("")])  # a copy starts at offset 0
    _, offsets, data = words.buffers()
    bounds = np.frombuffer(offsets, np.int64, len(words) + 1)
    return hash_texts(np.frombuffer(data or b"", np.uint8).copy(), bounds.copy()).take(coded.codes)


def count_straddlers(units: Units, models: Codes, sides: npt.NDArray[np.generic]) -> int:
    """The units that have rows on more than one side, within a model."""
    rows = pl.DataFrame({"unit": units, "model": models, "side": sides})
    spans = rows.group_by("model", "unit").agg(pl.min("side") != pl.max("side"))
    return int(spans["side"].sum())


def random_folds(units: Units, models: Codes, model_count: int, folds: int, seed: int) -> Folds:
    """Folds of whole units, by hash. Where chance leaves one empty, units are dealt in turn."""
    seed = seed_for(Purpose.FOLDS, seed)
    chosen: Codes = hash_into(units, seed, folds)
    sizes = count_codes(models * folds + chosen if model_count > 1 else chosen, model_count * folds)
    has_gap = (sizes.reshape(model_count, folds) == 0).any(axis=1)
    if has_gap.any():
        rows = np.flatnonzero(has_gap[models])
        order = hash_pairs(np.full(len(rows), seed), units[rows].astype(np.int64))
        frame = pl.DataFrame({"model": models[rows], "order": order})
        ranks = frame.select(pl.col("order").rank("dense").over("model")).to_series().to_numpy()
        chosen[rows] = (ranks - 1) % folds
    return chosen.astype(np.int8)
