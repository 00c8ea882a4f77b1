"""`data.members=COLUMN`: each member has a row of its own, or a file whose path gives the column.

An example is the rows that its members have for one input. The key columns say which those are.
Rows are then read in their stored order, and held until their batch of examples is whole. That is
a batch or two if members have a file each, or follow one another example by example.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np
import pyarrow as pa

from calsweep.core import machine
from calsweep.core.arrays import Indices, as_index
from calsweep.core.errors import InputError
from calsweep.core.lazy import Tensor
from calsweep.core.settings import Config
from calsweep.data.members.ensemble import Ensemble
from calsweep.data.members.examples import find_examples
from calsweep.io.read import types
from calsweep.io.read.cells import ShapeError
from calsweep.io.read.columns import decoded, first_unequal
from calsweep.io.read.source import Buffers, Partition, RawBatch, Source, key_step, pooled_bytes
from calsweep.io.read.tensors import as_tensor, first_shape, to_blocks


@dataclass
class _Gathering:
    """A batch of examples, as far as it has been read. A slot is example·M + member."""

    values: Tensor | None  # [slots, ...]
    slots: list[Indices] = field(default_factory=list)
    keys: list[dict[str, pa.Array]] = field(default_factory=list)  # of those slots
    decoder: str | None = None


class ByRow(Ensemble):
    def __init__(self, stored: Source, config: Config) -> None:
        super().__init__(stored, config)
        if stored.is_part:
            raise InputError(
                "An Accumulator takes an example's members together. Stack them as [rows, members, "
                "classes], and set data.members=true."
            )
        column = self._columns[0]
        if types.depth(stored.type_of(column)) > 1:
            raise InputError(
                f"{self.name}: column {column!r} has an axis of members, and data.members names a "
                "column of them too. Set data.members=true."
            )
        self._stored = stored.whole([])  # an example's rows may be in any rank's share
        self._rows = find_examples(self._stored, config)  # [examples, M]
        self.rows, members = self._rows.shape
        self._slots = np.empty(stored.rows, np.int64)
        self._slots[self._rows.ravel()] = np.arange(stored.rows)
        self._settle(members, self._first_rows())

    def _first_rows(self) -> Tensor:
        """Find the number of classes in the first row that has any, and give that batch."""
        kind = self._stored.type_of(self._columns[0])
        for batch in self._first_batches():
            if self._columns[1:]:
                self._shape = (len(self._columns),)
            elif types.depth(kind):
                self._shape = first_shape(batch.predictions[0], kind)
                if not self._shape:
                    continue
            return self._as_tensor(batch)
        raise self.bad_row(self._columns[0], 0, "no row has any classes. Fix the rows.")

    def _as_tensor(self, batch: RawBatch) -> Tensor:
        if self._columns[1:]:
            return next(to_blocks(batch.start, batch.predictions)).values
        try:
            return as_tensor(batch.predictions[0], self._shape)
        except ShapeError as fault:
            row, _, length = fault.args
            complaint = (
                f"it has {length:,} classes, and the first row has {self._shape[0]:,}. Give all "
                "members the same classes."
            )
            raise self._stored.bad_row(self._columns[0], batch.start + row, complaint) from None

    def _on_host(self, batch: RawBatch) -> Tensor:
        return self._as_tensor(batch).cpu().to(self.dtype_of(self._columns))

    def locate(self, row: int) -> tuple[str, int]:
        return self._stored.locate(int(self._rows[row].min()))

    def bad_row(self, column: str, row: int, complaint: str) -> InputError:
        if column in self._columns:
            complaint = f"in one of the members of this row's example, {complaint}"
        return super().bad_row(column, row, complaint)

    def first_members(self) -> Indices:
        """Give the first stored row of each example."""
        return np.asarray(self._rows.min(axis=1))

    def _of_members(
        self, predictions: Sequence[str], step: int, apart: str | None
    ) -> list[Partition]:
        are_adjacent = np.ptp(self._rows[0]) < self.members
        rows = step * self.members if are_adjacent else step
        stored = self._stored.partitions(predictions, Buffers(rows=rows))
        examples = [self._slots[part.start : part.stop] // self.members for part in stored]
        if predictions:
            self._require_room(examples)
        # Within this rank's share, cut wherever that decodes no stored partition twice.
        start, stop = (self.rows * (self.ranks.rank + end) // self.ranks.size for end in (0, 1))
        firsts, lasts = np.array(sorted((own.min(), own.max()) for own in examples)).T
        cuts = np.maximum.accumulate(lasts)[:-1] + 1
        cuts = cuts[cuts - firsts[1:] <= 1]
        bounds = sorted({start, stop, *cuts[(start < cuts) & (cuts < stop)].tolist()})
        return [
            Partition(*ends, 0, functools.partial(self._gathered, stored, range(*ends, step)))
            for ends in itertools.pairwise(bounds)
        ]

    def _require_room(self, examples: list[Indices]) -> None:
        """Refuse an order in which too many examples wait for their last member."""
        waiting = max(int((np.maximum.accumulate(own) - own).max()) for own in examples)
        row_bytes = math.prod(self._shape) * self.dtype_of(self._columns).itemsize
        size, free = waiting * self.members * row_bytes, machine.available_memory()
        if size > free:
            raise InputError(
                f"{self.name}: in this order, gathering the members takes about {size / 1e9:.2g} "
                f"GB of memory, over the limit of the {free / 1e9:.2g} GB that are free. Sort the "
                "rows by example, or give each member a file with the same order."
            )

    def _gathered(
        self, stored: list[Partition], examples: range, keys: Sequence[str], with_scores: bool
    ) -> Iterator[RawBatch]:
        """Yield a batch for each step of `examples`."""
        if not with_scores:
            examples = range(examples.start, examples.stop, key_step(examples.step))
        reached, stops = np.array([(part.start, part.stop) for part in stored]).T
        readers = [part.read(keys, with_scores) for part in stored]
        pending: dict[int, _Gathering] = {}
        for number, start in enumerate(examples):
            rows = self._rows[start : min(start + examples.step, examples.stop)].ravel()
            rows = np.append(-1, np.sort(rows))
            lasts = rows[rows.searchsorted(stops) - 1]  # that are needed, up to each one's end
            for place in np.flatnonzero(lasts >= reached).tolist():
                while reached[place] <= lasts[place]:
                    batch = next(readers[place])
                    self._scatter(batch, examples, pending)
                    reached[place] += batch.rows
            yield self._as_batch(start, pending.pop(number))

    def _scatter(self, batch: RawBatch, examples: range, pending: dict[int, _Gathering]) -> None:
        """Put stored rows into their batches of examples."""
        size, count = examples.step * self.members, (examples.stop - examples.start) * self.members
        slots = self._slots[batch.start : batch.start + batch.rows] - examples.start * self.members
        numbers = np.where((slots >= 0) & (slots < count), slots // size, -1)
        values = self._on_host(batch) if batch.predictions else None
        for number in np.flatnonzero(np.bincount(numbers + 1)[1:]).tolist():
            if number not in pending:
                pending[number] = _Gathering(self._room(min(size, count - number * size), values))
            gathering, rows = pending[number], as_index(numbers == number)
            own = slots[rows] - number * size
            gathering.slots.append(own)
            gathering.keys.append({n: _taken(column, rows) for n, column in batch.keys.items()})
            gathering.decoder = batch.decoder
            if values is not None and gathering.values is not None:
                gathering.values.numpy()[own] = values.numpy()[rows]  # torch takes twice as long

    def _room(self, slots: int, like: Tensor | None) -> Tensor | None:
        if like is None:
            return None
        return pooled_bytes(slots * like[0].nbytes).view(like.dtype).view(slots, *like.shape[1:])

    def _as_batch(self, start: int, gathering: _Gathering) -> RawBatch:
        slots = np.concatenate(gathering.slots)
        places, keys = np.empty((len(slots) // self.members, self.members), np.int64), {}
        places.ravel()[slots] = np.arange(len(slots))
        for name in gathering.keys[0]:
            column = pa.concat_arrays([some[name] for some in gathering.keys])
            keys[name] = self._agreed(name, column, places, start)
        values = gathering.values
        predictions = [] if values is None else [values.view(*places.shape, *self._shape)]
        return RawBatch(start, len(places), keys, predictions, gathering.decoder)

    def _agreed(self, name: str, column: pa.Array, places: Indices, start: int) -> pa.Array:
        """Give each example's value of a key column, which all of its members must have."""
        first = column.take(places[:, 0])
        for member in range(1, self.members):
            own = column.take(places[:, member])
            if (example := first_unequal(own, first)) is None:
                continue
            file, row = self._stored.locate(int(self._rows[start + example, 0]))
            raise self._stored.bad_row(
                name,
                self._rows[start + example, member],
                f"the members disagree: this one has {own[example].as_py()!r}, and row {row} of "
                f"{file} has {first[example].as_py()!r}. Give all of an example's members the "
                "same. Or if those are different examples, name the examples' column with data.id.",
            )
        return first


def _taken(column: pa.Array, rows: slice | Indices) -> pa.Array:
    return decoded(column[rows] if isinstance(rows, slice) else column.take(rows))
