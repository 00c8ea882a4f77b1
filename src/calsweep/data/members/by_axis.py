"""`data.members=true`: each row's prediction has an axis of members first."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Sequence

import pyarrow as pa

from calsweep.core.errors import InputError
from calsweep.core.lazy import Tensor, torch
from calsweep.core.settings import Config
from calsweep.data.kinds import misread
from calsweep.data.members.ensemble import Ensemble
from calsweep.data.members.mean import INFORMATION
from calsweep.io.read import types
from calsweep.io.read.cells import ShapeError
from calsweep.io.read.columns import floats
from calsweep.io.read.source import Buffers, Partition, RawBatch, Source
from calsweep.io.read.tensors import as_tensor, first_shape

BY_ROW = (
    "If each member has a row or a file of its own, name their column, as in data.members=seed."
)


class _RowForRow(Ensemble):
    """An ensemble whose rows are the stored ones."""

    def bounds(self, column: str, rows: range) -> pa.Array | None:
        return self._stored.bounds(column, rows)

    def on_card(self, column: str, rows: range) -> Tensor | None:
        return self._stored.on_card(column, rows)

    def locate(self, row: int) -> tuple[str, int]:
        return self._stored.locate(row)

    def bad_row(self, column: str, row: int, complaint: str) -> InputError:
        return self._stored.bad_row(column, row, complaint)


class ByAxis(_RowForRow):
    def __init__(self, stored: Source, config: Config) -> None:
        super().__init__(stored, config)
        column = self._columns[0]
        if self._columns[1:] or not 1 <= types.depth(stored.type_of(column)) <= 2:
            raise InputError(
                f"{self.name}: data.members=true needs one column of lists: [members, classes], or "
                f"[members] for binary scores. Column {column!r} is {stored.type_of(column)}. "
                + BY_ROW
            )
        self._whole_shape, first = self._first_rows()
        members, *classes = self._whole_shape
        self._shape = tuple(classes) if classes != [1] else ()
        if not classes and self._role == "probs" and _are_vectors(first):
            raise InputError(
                f"{self.name}: column {column!r} sums to 1 in every row, as one model's classes "
                f"do, and so has no axis of members. {BY_ROW}"
            )
        self._settle(members, first.reshape(-1, *self._shape))

    def _first_rows(self) -> tuple[tuple[int, ...], Tensor]:
        """Find the shape of the first row that has one, and give it with that batch."""
        ours = []
        for batch in self._first_batches():
            if shape := first_shape(batch.predictions[0], self._stored.type_of(self._columns[0])):
                ours = [(shape, self._as_tensor(batch, shape).cpu())]
                break
        if not (every := self.ranks.total(ours, "the members' shape")):
            raise self.bad_row(self._columns[0], 0, "no row has any members. Fix the rows.")
        return tuple(every[0][0]), every[0][1]

    def _as_tensor(self, batch: RawBatch, shape: tuple[int, ...]) -> Tensor:
        try:
            return as_tensor(batch.predictions[0], shape)
        except ShapeError as fault:
            row, axis, length = fault.args
            has = f"a member has {length:,} classes" if axis else f"it has {length:,} members"
            raise self.bad_row(
                self._columns[0],
                batch.start + row,
                f"{has}, and the first row has the shape {list(shape)}. Give all rows the same "
                "members and classes, and run each ensemble as a source of its own.",
            ) from None

    def _of_members(
        self, predictions: Sequence[str], step: int, apart: str | None
    ) -> list[Partition]:
        stored = self._stored.partitions(predictions, Buffers(rows=step), apart)
        return [part._replace(read=functools.partial(self._tensors, part)) for part in stored]

    def _tensors(
        self, part: Partition, keys: Sequence[str], with_scores: bool
    ) -> Iterator[RawBatch]:
        for batch in part.read(keys, with_scores):
            if batch.predictions:
                members = self._as_tensor(batch, self._whole_shape)
                batch = batch._replace(
                    predictions=[members.reshape(-1, self.members, *self._shape)]
                )
            yield batch


def _are_vectors(first: Tensor) -> bool:
    is_enough = len(first) >= misread.FEWEST_ROWS and first.shape[1] > 1
    return is_enough and bool(misread.of_probabilities(first.double().numpy()))


class Averaged(_RowForRow):
    """The rows of a loop, which has averaged each batch as it came."""

    def __init__(self, stored: Source, config: Config) -> None:
        super().__init__(stored, config)
        classes = types.width(stored.type_of(self._columns[0]))
        self._shape = (classes,) if classes else ()
        self._settle(stored.members, None)

    def _of_members(
        self, predictions: Sequence[str], step: int, apart: str | None
    ) -> list[Partition]:
        return self._stored.partitions(predictions, Buffers(), apart)

    def _read(self, part: Partition, keys: Sequence[str], with_scores: bool) -> Iterator[RawBatch]:
        for batch in part.read([*keys, INFORMATION] if with_scores else keys, with_scores):
            if with_scores:
                kept = batch.keys[INFORMATION]
                flat = kept.flatten() if types.is_vector(kept.type) else kept
                information = torch.from_numpy(floats(flat)).view(batch.rows, -1).squeeze(1)
                batch = batch._replace(information=information)
            yield batch
