"""Rows of a job that fits nothing, summarised part by part, so that they need not be kept.

Each part has a plan of its own, and so its own numbers for models and slices. Their values go with
the summary, and by those two summaries are renumbered before they are added.
"""

from __future__ import annotations

from dataclasses import replace
from typing import Self

import numpy as np
import pyarrow as pa

from calsweep.core import limits
from calsweep.core.arrays import Floats
from calsweep.core.fold import added
from calsweep.core.needs import Fate
from calsweep.data.keys import Role
from calsweep.data.keys.census import Census, Counts
from calsweep.data.keys.counts import Distinct
from calsweep.io.read.chunks import SEQUENCE, Chunk
from calsweep.io.read.columns import Coded, Groups
from calsweep.stats.plan import Plan
from calsweep.stats.summary import Summary
from calsweep.stats.summary.frames import renumbered

_COUNT = ""  # no setting can name this column


class Partial:
    """The summary of some of a job's rows. Two of them add up, whatever slices each has."""

    def __init__(
        self, counts: Counts, slices: list[pa.Table], summary: Summary, has_ids: bool
    ) -> None:
        """`counts` has the rows of each role, and last the evaluated ones with the label 0.

        `slices` has a table for each slicing, with the values of data.by and of its own columns,
        and a count: of all rows for the models, and as the census has it for the others. Unless
        it `has_ids` of the user's, no unit has rows in another part.
        """
        self.counts, self.slices, self.summary, self.has_ids = counts, slices, summary, has_ids

    @classmethod
    def of(cls, plan: Plan, counts: Counts, summary: Summary, layout: Chunk) -> Self:
        """Label a part's summary with the values of its models and slices."""
        reader, census = plan.evaluated
        has_ids = bool(plan.ids) and not (SEQUENCE in plan.ids and SEQUENCE in layout.generated)
        if not has_ids:
            for part in summary.slicings.values():
                part.sizes.close_units()
        slices = []
        for slicing in plan.slicings:
            models = pa.array([where.model for where in slicing.slices], pa.int64())
            values = [column.take(models) for column in plan.models.values]
            values += slicing.values.values()
            count = census.slices[slicing.number].counts if slicing.number else reader.rows_by_model
            slices.append(pa.table([*values, count], [*plan.by, *slicing.values, _COUNT]))
        return cls(counts, slices, summary, has_ids).in_types(layout)

    def models(self) -> tuple[Groups, Counts]:
        """The models so far, and the rows of each."""
        *values, counts = _columns(self.slices[0])
        return Groups(values), counts.to_numpy()

    def rows_by_model(self) -> dict[tuple[str | None, ...], int]:
        models, counts = self.models()
        return dict(zip(models.names(), counts.tolist(), strict=True))

    def in_types(self, layout: Chunk) -> Self:
        """Cast the slices' values to the layout's types, which may have widened, as nulls do."""
        for number, table in enumerate(self.slices):
            for at, name in enumerate(table.column_names[:-1]):
                kind = layout.type_of(name)
                kind = pa.large_string() if kind in (pa.string(), pa.null()) else kind
                table = table.set_column(at, name, table[at].cast(kind))
            self.slices[number] = table
        return self

    def copy(self, turn: int = 0) -> Partial:
        """Copy it, with buckets rotated by `turn` so that generated unit numbers do not collide."""
        slicings, turn = {}, 0 if self.has_ids else turn
        for number, part in self.summary.slicings.items():
            codes = np.arange(len(self.slices[number]), dtype=np.int32)
            slicings[number] = renumbered(part, codes, len(codes), turn)
        infinite = dict(self.summary.infinite_nll)
        summary = replace(self.summary, slicings=slicings, rows=[], infinite_nll=infinite)
        return Partial(self.counts, list(self.slices), summary, self.has_ids)

    def __iadd__(self, other: Self) -> Self:
        """Add `other`, which is consumed. If it raises, nothing has changed."""
        united = [_united(*pair) for pair in zip(self.slices, other.slices, strict=True)]
        sizes = [len(table) for table, _ in united]
        limits.enforce(sizes[0], limits.MODELS, "Models", "Name columns with fewer values.")
        limits.enforce(sum(sizes), limits.SLICES, "Slices", "Slice by columns with fewer values.")
        for number, (table, codes) in enumerate(united):
            ours, theirs = np.split(codes, [len(self.slices[number])])
            for side, own in (self, ours), (other, theirs):
                parts = side.summary.slicings
                if parts and len(own) < len(table):
                    parts[number] = renumbered(parts[number], own, len(table))
        self.counts, self.slices = self.counts + other.counts, [table for table, _ in united]
        self.summary = added(self.summary, other.summary)
        return self

    def fates(self, plan: Plan) -> dict[int, Floats] | None:
        """Count the fates as `count_fates` does. Any model may have had all the invalid rows."""
        if not (invalid := self.counts[Role.REJECTED] + self.summary.dropped):
            return None
        fates = {}
        for number, part in self.summary.slicings.items():
            rows, weight = part.sizes.rows, part.sizes.weight
            lost = plan.evaluated.census.slices[number].counts - rows if number else invalid
            fates[number] = np.zeros((2, len(rows), len(Fate) + 1))
            mean_weight = np.where(rows, weight, 1) / rows.clip(1)
            fates[number][..., Fate.INVALID] = lost * np.array([np.ones(len(rows)), mean_weight])
        return fates

    def census(self, models: Groups) -> Census:
        """The census of all the rows so far."""
        by, slices = self.slices[0].num_columns - 1, {}
        for number, table in enumerate(self.slices[1:], 1):
            *values, counts = _columns(table)
            if models.size > 1:
                values.insert(by, Coded(models.find(values[:by]), pa.array(np.arange(models.size))))
            slices[number] = Distinct(values[by:], counts=counts.to_numpy())
        to_read = dict.fromkeys((Role.EVALUATED, Role.FIT), np.zeros(models.size, np.int64))
        return Census(self.counts[:-1], {}, to_read, {Role.EVALUATED: self.counts[-1:]}, slices)


def _columns(table: pa.Table) -> list[pa.Array]:
    return [column.combine_chunks() for column in table.columns]


def _united(ours: pa.Table, theirs: pa.Table) -> tuple[pa.Table, np.ndarray]:
    """The union of two tables of slices, sorted, and each input row's place in it."""
    *values, counts = _columns(pa.concat_tables([ours, theirs]))
    groups = Groups(values)
    codes = np.broadcast_to(groups.codes, len(counts))
    total = np.bincount(codes, counts.to_numpy(), groups.size).astype(np.int64)
    return pa.table([*groups.values, total], ours.column_names), codes
