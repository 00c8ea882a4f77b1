"""Forecasts with a row for each quantile or sample, as forecast hubs publish them.

A forecast is the rows that share data.by and data.id. Its columns in use are held in memory.
"""

from __future__ import annotations

import copy
import functools
import threading
from collections.abc import Iterator, Sequence

import numpy as np
import pyarrow as pa

from calsweep.core import machine
from calsweep.core.arrays import Codes, Floats, Indices
from calsweep.core.errors import InputError
from calsweep.core.lazy import torch
from calsweep.core.ranks import ALONE
from calsweep.core.settings import Config
from calsweep.data.kinds import choose_columns
from calsweep.data.kinds.forecasts import DECIMALS
from calsweep.io.read import types
from calsweep.io.read.columns import Groups, first_unequal, floats, order_by_code
from calsweep.io.read.source import Buffers, Partition, RawBatch, Source, key_step, rows_per_batch
from calsweep.io.read.uses import ColumnUses

_ROW_BYTES, _MOST_LEVELS = 120, 1000
_NUMBERING = "sample_id", "sample", "sample_index", "draw", "member", "output_type_id"
_NAME_THEM = "Name all the columns that tell forecasts apart, in data.by or data.id."


def by_forecast(stored: Source, config: Config) -> Source:
    data = config.data
    if not (isinstance(data.levels, str) or data.samples):
        return stored
    role, columns = choose_columns(stored, config) or ("", [])
    is_scalar = len(columns) == 1 and types.is_number(stored.require(columns[0], f"data.{role}"))
    if role == "quantiles" and not is_scalar:
        raise InputError(
            f"{stored.name}: data.levels names a column, which needs a row for each quantile. For "
            "lists or columns of quantiles, list the levels, as in 'data.levels=[0.05,0.5,0.95]'."
        )
    return Long(stored, columns[0], config) if is_scalar else stored


def _numbering_in(stored: Source, values: str) -> list[str]:
    """Name the columns that tell a forecast's samples apart, if it has any by a usual name."""
    names = [name for name in _NUMBERING if name in stored.names and name != values]
    return [*names, "chain"] if names and "chain" in stored.names else names


def _first_repeat(codes: Codes | Indices) -> int | None:
    is_repeat = np.ones(len(codes), np.bool_)
    is_repeat[np.unique(codes, return_index=True)[1]] = False
    return int(is_repeat.argmax()) if is_repeat.any() else None


class Long(Source):
    """Each forecast is one row, with a list in the column of its quantiles or samples."""

    def __init__(self, stored: Source, column: str, config: Config) -> None:
        data = config.data
        self._stored, self._column = stored, column
        self.name, self.names, self.warnings = stored.name, stored.names, [*stored.warnings]
        self.ranks, self.size, self.contents = stored.ranks, stored.size, stored.contents
        self.fingerprint, self.is_untyped = stored.fingerprint, stored.is_untyped
        self.is_part, self.is_scanned = stored.is_part, True  # a forecast may span a loop's batches
        self._require_keys(config)
        names = [*data.by, *(data.id or ()), *([data.levels] if data.quantiles else [])]
        numbering = [] if data.quantiles else _numbering_in(stored, column)
        self._held = stored.whole_columns([column, *self._in_use(config, [*names, *numbering])])
        keys = [self._held[name] for name in (*data.by, *(data.id or ()))]
        # Numbered in the order of their first rows.
        _, firsts, codes = np.unique(Groups(keys).codes, return_index=True, return_inverse=True)
        self._firsts, self._forecasts = np.sort(firsts), np.argsort(np.argsort(firsts))[codes]
        self.rows, values = len(firsts), floats(self._held[column])
        self._lists = self._by_level(values, data.levels) if data.quantiles else self._all(values)
        if numbering:
            samples = Groups([*keys, *(self._held[name] for name in numbering)]).codes
            if (row := _first_repeat(samples)) is not None:
                complaint = f"its forecast has this sample twice. {_NAME_THEM}"
                raise stored.bad_row(numbering[0], row, complaint)
        self._keys: dict[str, pa.Array] = {}
        self._lock = threading.Lock()

    def _require_keys(self, config: Config) -> None:
        data, stored = config.data, self._stored
        if not data.id or config.origins.finds_id:
            raise InputError(
                f"{self.name}: column {self._column!r} has one number a row. If each quantile or "
                "sample has a row, name the forecast's columns, as in 'data.id=[location,date]'."
            )
        for key, names in ("data.by", data.by), ("data.id", data.id):
            for name in names:
                stored.require_plain(name, key)
        if data.quantiles and not types.is_number(stored.require(data.levels, "data.levels")):
            raise stored.wrong_type(data.levels, "data.levels", "a number")
        size, free = stored.rows * _ROW_BYTES, machine.available_memory()
        if size > free:
            raise InputError(
                f"{self.name}: its {stored.rows:,} rows take about {size / 1e9:.2g} GB to be made "
                f"forecasts, over the limit of the {free / 1e9:.2g} GB that are free. Store each "
                "forecast as a list, which is streamed."
            )

    def _in_use(self, config: Config, names: list[str]) -> list[str]:
        """List the columns that a job may read. All ranks must read them together."""
        uses = ColumnUses.by(config)
        return [*names, *(name for name in self.names if uses.use_of(name) not in (None, "id"))]

    def _by_level(self, values: Floats, name: str) -> pa.Array:
        """Lay out the quantiles, with NaN for one that is lacking. A row with no level is a point
        forecast, and is left out."""
        stated = floats(self._held[name]).round(DECIMALS)
        rows = np.flatnonzero(~np.isnan(stated))
        levels, places = np.unique(stated[rows], return_inverse=True)
        if not (0 < len(levels) <= _MOST_LEVELS and 0 < levels[0] <= levels[-1] < 1):
            raise InputError(
                f"{self.name}: column {name!r} must hold up to {_MOST_LEVELS:,} levels between 0 "
                "and 1, such as 0.05. Check data.levels."
            )
        slots = self._forecasts[rows] * len(levels) + places
        if (repeat := _first_repeat(slots)) is not None:
            row = int(rows[repeat])
            complaint = f"its forecast has the level {stated[row]:g} twice. {_NAME_THEM}"
            raise self._stored.bad_row(name, row, complaint)
        # The rest of a forecast may come in a loop's later batch.
        table = np.full(self.rows * len(levels), 0.0 if self.is_part else np.nan)
        table[slots], self.levels = values[rows], tuple(levels.tolist())
        return pa.FixedSizeListArray.from_arrays(table, len(levels))

    def _all(self, values: Floats) -> pa.Array:
        order, bounds = order_by_code(self._forecasts, self.rows)
        if self.is_part:  # of which a forecast may have only one sample so far
            order, bounds = order.repeat(2), 2 * bounds
        return pa.LargeListArray.from_arrays(bounds, values[order])

    def _key(self, name: str) -> pa.Array:
        """Give each forecast's value of a column, which all of its rows must have."""
        with self._lock:
            if name not in self._keys:
                column = self._held[name]
                own = column.take(self._firsts)
                if (row := first_unequal(column, own.take(self._forecasts))) is not None:
                    first = own[self._forecasts[row]].as_py()
                    complaint = (
                        f"it has {column[row].as_py()!r}, and its forecast's first row {first!r}."
                    )
                    raise self._stored.bad_row(name, row, f"{complaint} {_NAME_THEM}")
                self._keys[name] = own
            return self._keys[name]

    def type_of(self, column: str) -> pa.DataType:
        return (
            types.plain(self._lists.type)
            if column == self._column
            else self._stored.type_of(column)
        )

    def dtype_of(self, columns: Sequence[str]) -> torch.dtype:
        return torch.float64

    def frequency_of(self, column: str) -> str | None:
        return self._stored.frequency_of(column)

    def require_unchanged(self) -> None:
        self._stored.require_unchanged()

    def whole(self, columns: Sequence[str]) -> Source:
        alone = copy.copy(self)
        alone.ranks = ALONE
        if lacking := [name for name in columns if name not in self._held]:
            alone._held = self._held | self._stored.whole(lacking).whole_columns(lacking)
        return alone

    def locate(self, row: int) -> tuple[str, int]:
        return self._stored.locate(int(self._firsts[row]))

    def partitions(
        self, predictions: Sequence[str], buffers: Buffers, apart: str | None = None
    ) -> list[Partition]:
        start, stop = (self.rows * (self.ranks.rank + end) // self.ranks.size for end in (0, 1))
        row_bytes = self._lists.nbytes // self.rows if predictions else 0
        rows = range(start, stop, rows_per_batch(len(predictions), row_bytes, buffers))
        read = functools.partial(self._read, rows, bool(predictions))
        return [Partition(start, stop, (stop - start) * row_bytes, read)] if rows else []

    def _read(
        self, rows: range, has_lists: bool, keys: Sequence[str], with_lists: bool
    ) -> Iterator[RawBatch]:
        step = rows.step if with_lists else key_step(rows.step)
        for start in range(rows.start, rows.stop, step):
            some = slice(start, min(start + step, rows.stop))
            lists = [self._lists[some]] if has_lists and with_lists else []
            yield RawBatch(start, some.stop - start, {n: self._key(n)[some] for n in keys}, lists)
