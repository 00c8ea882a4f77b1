"""A job's result rows, gathered and then made into Arrow tables."""

import collections
import datetime
import hashlib
import itertools
import json
import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from calsweep.core.errors import InputError, listing
from calsweep.io.results import schema

_NUMBERS = pa.float64(), pa.int64()


class Identity(NamedTuple):
    """What every row of a job starts with."""

    job: str
    source: str
    keys: pa.Schema
    by: dict[str, str]  # the key columns that come from data.by, and their names in the source
    constants: dict[str, Any]  # the other key columns' values
    planned: datetime.datetime | None = None  # when its command began


class TableRows:
    def __init__(self, name: str) -> None:
        self.name = name
        self._runs: list[dict[str, Any]] = []

    def add(self, **columns: Any) -> None:
        """Add one row, or many if some values are arrays, which are broadcast against each other.

        `model` picks the data.by values. Rows are sorted by `order`, and those without one come
        last. A column that is left out is null, and so is NaN.
        """
        self._runs.append(columns)

    def build(self, identity: Identity, models: Mapping[str, pa.Array]) -> pa.Table:
        table_schema = schema.table_schema(self.name, identity.keys)
        if not self._runs:
            return pa.Table.from_batches([], table_schema)
        runs, with_arrays, sizes = self._runs, collections.defaultdict(list), []
        for number, run in enumerate(runs):
            arrays = {name: v for name, v in run.items() if isinstance(v, np.ndarray)}
            shape = np.broadcast_shapes(*(v.shape for v in arrays.values())) if arrays else ()
            sizes.append(math.prod(shape))
            for name in arrays:
                with_arrays[name].append((number, shape))
        starts, repeats = [0, *itertools.accumulate(sizes)], np.array(sizes)

        def gathered(name: str, dtype: type) -> np.ndarray:
            values = [run.get(name) for run in runs]
            for number, _ in with_arrays[name]:
                values[number] = None
            column: np.ndarray = np.fromiter(values, dtype, len(runs)).repeat(repeats)
            for number, shape in with_arrays[name]:
                column[starts[number] : starts[number + 1]].reshape(shape)[...] = runs[number][name]
            return column

        order = np.argsort(gathered("order", float), kind="stable")

        def column(name: str, kind: pa.DataType) -> pa.Array:
            if name == "planned":
                return pa.repeat(pa.scalar(identity.planned, kind), len(order))
            if kind not in _NUMBERS:
                return pa.array(gathered(name, object)[order], kind)
            numbers = gathered(name, float)[order]
            floats = pa.array(numbers, mask=np.isnan(numbers))
            return floats if kind == floats.type else floats.cast(kind)

        def key(field: pa.Field) -> pa.Array:
            if identity.by.get(field.name) in models:
                values = as_key(models[identity.by[field.name]], field)
                return values.take(column("model", pa.int64()))
            return pa.repeat(pa.scalar(identity.constants.get(field.name), field.type), len(order))

        texts = identity.job, identity.source
        leading = [pa.repeat(pa.scalar(text, pa.string()), len(order)) for text in texts]
        rest = [column(name, kind) for name, kind in schema.ALL_TABLES[self.name].items()]
        keys = [key(field) for field in identity.keys]
        return pa.Table.from_arrays([*leading, *keys, *rest], schema=table_schema)


class JobTables:
    def __init__(self, models: Mapping[str, pa.Array]) -> None:
        """Begin a job's tables. `models` has each data.by column's value for each model."""
        self._models = dict(models)
        tables = [TableRows(name) for name in schema.TABLES]
        self.metrics, self.bins, self.calibrators, self.comparisons, self.gates, self.jobs = tables
        self._tables = {rows.name: rows for rows in tables}

    def own(self, name: str) -> TableRows:
        """Return a study's table, and add it to the job's if it is new."""
        return self._tables.setdefault(name, TableRows(name))

    def add_model(self, like: int, without: str) -> int:
        """Add a model with the keys of `like`, but null in `without`; return its index."""
        for name, values in self._models.items():
            more = pa.nulls(1, values.type) if name == without else values.slice(like, 1)
            self._models[name] = pa.concat_arrays([values, more])
        return len(self._models[without]) - 1

    def build(self, identity: Identity) -> dict[str, pa.Table]:
        return {rows.name: rows.build(identity, self._models) for rows in self._tables.values()}


def as_key(values: pa.Array, field: pa.Field) -> pa.Array:
    """Cast values to the type of their key column, which must hold them exactly."""
    if values.type == field.type:
        return values
    try:
        converted = values.cast(field.type)
        if values.null_count == len(values) or converted.cast(values.type).equals(values):
            return converted
    except pa.ArrowException:
        pass
    raise InputError(
        f"the key column {field.name!r} is {field.type} in these results, which cannot hold "
        f"{listing(values.to_pylist(), 3)}. Rename that, or write it to another folder with -o."
    )


def job_id(source: str, swept: dict[str, Any]) -> str:
    return hashlib.sha256(json.dumps([source, swept], sort_keys=True).encode()).hexdigest()[:16]


def key_type(kind: pa.DataType) -> pa.DataType:
    """Give the type in which results store a key column of this type."""
    return {pa.null(): pa.string(), pa.float16(): pa.float32()}.get(kind, kind)
