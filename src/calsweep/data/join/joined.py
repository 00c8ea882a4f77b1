"""A source with the columns of a file of labels. Its predictions are read as they would be."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from calsweep.core.arrays import Codes
from calsweep.core.errors import InputError
from calsweep.core.lazy import Tensor, torch
from calsweep.core.settings import SOURCE_ROW
from calsweep.data.join.by_id import Matched
from calsweep.data.join.labels_file import LabelsFile
from calsweep.io.read import types
from calsweep.io.read.listing import Listing
from calsweep.io.read.source import BATCH_ROWS, Buffers, Partition, RawBatch, Source


class Joined(Source):
    listing: Listing

    def __init__(
        self, stored: Source, labels: LabelsFile, taken: Sequence[str], matched: Matched | None
    ) -> None:
        """`taken` are the columns that the file gives. `matched` is None by position."""
        self._stored, self._labels, self._matched = stored, labels, matched
        self._key_types = matched.key.types if matched else {}
        self._taken = set(taken) - self._key_types.keys()
        self.name, self.rows, self.ranks = stored.name, stored.rows, stored.ranks
        truth = labels.truth_stored_as if labels.has_truth_in(taken) else None
        own = (name for name in stored.names if not (truth and labels.has_truth_in([name])))
        self.names = list(dict.fromkeys([*own, *taken]))
        self.warnings = list(dict.fromkeys([*stored.warnings, *labels.source.warnings]))
        self.size, self.contents, self.is_mapped = stored.size, stored.contents, stored.is_mapped
        self.resident, self.reduction = stored.resident, stored.reduction
        self.members, self.levels = stored.members, stored.levels
        self.generated = [name for name in stored.generated if name not in self._taken]
        self.fingerprint = stored.fingerprint and stored.fingerprint + labels.source.fingerprint
        self.listing = Listing(labels.name, [*self._key_types], {*taken, *self._key_types}, truth)
        if matched:
            self.listing = self.listing._replace(
                key=matched.key.names or [SOURCE_ROW],
                absent=len(matched.absent),
                has_repeats=matched.has_repeats,
                repeats=matched.repeats,
                listed_share=matched.listed / stored.rows,
            )
        self._bounds: dict[tuple[str, range], pa.Array | None] = {}
        if labels.truth in taken and not labels.source.is_mapped:
            labels.held(labels.truth)  # now, with all threads

    def type_of(self, column: str) -> pa.DataType:
        if column in self._key_types:
            return self._key_types[column]
        return (self._labels if column in self._taken else self._stored).type_of(column)

    def dtype_of(self, columns: Sequence[str]) -> torch.dtype:
        return self._stored.dtype_of(columns)

    def frequency_of(self, column: str) -> str | None:
        return (self._labels.source if column in self._taken else self._stored).frequency_of(column)

    def require_unchanged(self) -> None:
        self._stored.require_unchanged()
        self._labels.source.require_unchanged()

    def on_card(self, column: str, rows: range) -> Tensor | None:
        return None if column in self.listing.columns else self._stored.on_card(column, rows)

    def bounds(self, column: str, rows: range) -> pa.Array | None:
        if self.listing.repeats is not None or self.is_absent(rows.start):
            return None  # such rows must be looked at one by one
        if column not in self._taken:
            is_cast = self.type_of(column) != self._stored.type_of(column)
            return None if is_cast else self._stored.bounds(column, rows)
        if (column, rows) not in self._bounds:
            self._bounds[column, rows] = self._bounds_in_the_file(column, rows)
        return self._bounds[column, rows]

    def _bounds_in_the_file(self, column: str, rows: range) -> pa.Array | None:
        kind, ends = self.type_of(column), set()
        if not (pa.types.is_integer(kind) or kind in (pa.bool_(), pa.string())):
            return None
        for first in range(0, len(rows), BATCH_ROWS):
            values = self._labels.take(column, self._places(rows[first : first + BATCH_ROWS]))
            if pa.types.is_dictionary(values.type):
                values = values.unique().dictionary_decode()
            if values.null_count:
                return None
            ends.update(pc.min_max(values).as_py().values())
        return pa.array([min(ends), max(ends)], kind)

    def locate(self, row: int) -> tuple[str, int]:
        return self._stored.locate(row)

    def bad_row(self, column: str, row: int, complaint: str) -> InputError:
        (place,) = self._places(range(row, row + 1))
        is_theirs = column in self._taken or self.is_absent(row)
        if is_theirs and place >= 0:
            return self._labels.bad_row(column, place, complaint)
        return self._stored.bad_row(column, row, complaint)

    def wrong_type(self, column: str, key: str, demand: str) -> InputError:
        if column in self._taken:
            return self._labels.source.wrong_type(self._labels.stored_name(column), key, demand)
        return super().wrong_type(column, key, demand)

    def partitions(
        self, predictions: Sequence[str], buffers: Buffers, apart: str | None = None
    ) -> list[Partition]:
        own = self._stored.partitions(predictions, buffers, None if apart in self._taken else apart)
        return [part._replace(read=functools.partial(self._read, part)) for part in own]

    def absent_partitions(self) -> list[Partition]:
        if self.ranks.rank or not self.listing.absent:
            return []
        return [Partition(self.rows, self.rows + self.listing.absent, 0, self._read_absent)]

    def _places(self, rows: range) -> range | Codes:
        """Find where the file has some consecutive rows."""
        if not self._matched:
            return rows
        if not self.is_absent(rows.start):
            return self._matched.places[rows.start : rows.stop]
        pairs = self._matched.absent[rows.start - self.rows : rows.stop - self.rows]
        return (pairs % self._labels.rows).astype(np.int32)

    def _read(self, part: Partition, keys: Sequence[str], with_scores: bool) -> Iterator[RawBatch]:
        taken = [name for name in keys if name in self._taken]
        for batch in part.read([name for name in keys if name not in taken], with_scores):
            places = self._places(batch.numbers)
            columns = batch.keys | {name: self._labels.take(name, places) for name in taken}
            yield batch._replace(keys=self._in_common_types(columns))

    def _read_absent(self, keys: Sequence[str], _with_scores: bool) -> Iterator[RawBatch]:
        assert self._matched
        by = dict(zip(self._matched.by, self._matched.models.values, strict=True))
        for first in range(0, self.listing.absent, BATCH_ROWS):
            models = self._matched.absent[first : first + BATCH_ROWS] // self._labels.rows
            start, columns = self.rows + first, {}
            for name in keys:
                if name in self.listing.columns:
                    places = self._places(range(start, start + len(models)))
                    columns[name] = self._labels.take(name, places)
                elif name in by:
                    columns[name] = by[name].take(models)
                else:
                    kind = self.type_of(name)
                    columns[name] = types.cast(pa.nulls(len(models), kind), kind)
            yield RawBatch(start, len(models), self._in_common_types(columns), [])

    def _in_common_types(self, columns: dict[str, pa.Array]) -> dict[str, pa.Array]:
        if not self._matched:
            return columns
        return {name: self._matched.key.cast(name, values) for name, values in columns.items()}
