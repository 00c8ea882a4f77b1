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
from calsweep.core.errors import InputError
from calsweep.core.fold import added
from calsweep.core.lazy import torch
from calsweep.core.monitor import Monitor
from calsweep.core.settings import Config
from calsweep.data.inputs import Inputs
from calsweep.data.keys import Role
from calsweep.data.keys.census import Census, Counts
from calsweep.data.keys.counts import Distinct
from calsweep.data.keys.find_id import candidates
from calsweep.data.keys.reader import KeyReader
from calsweep.data.kinds.multilabel import by_class
from calsweep.data.passes import Passes
from calsweep.engine import job_row
from calsweep.engine.measure import measure
from calsweep.engine.planner import make_plan, need_of
from calsweep.engine.summarise import check_summary, fold_summary
from calsweep.io.read.chunks import SEQUENCE, Chunk
from calsweep.io.read.columns import Coded, Groups
from calsweep.io.read.memory import MemorySource
from calsweep.io.read.source import Source
from calsweep.io.results.tables import JobTables
from calsweep.stats.account import Account, Fate
from calsweep.stats.plan import Plan
from calsweep.stats.summary import Need, Summary
from calsweep.stats.summary.frames import renumbered
from calsweep.stats.tally.view import SummaryView
from calsweep.studies import STUDIES

_COUNT = ""  # no setting can name this column


def plan_part(source: Source, config: Config, earlier: Folded | None = None) -> Plan:
    source.earlier_rows = earlier.rows_by_model() if earlier else {}
    return make_plan(Inputs(by_class(source, config), None), config, Monitor())


def can_fold(plan: Plan) -> bool:
    """Not if it needs every row, or something that only a whole column can settle."""
    config, reader, source = plan.config, plan.evaluated.reader, plan.source
    return not (
        config.fits_any()
        or need_of(config) == Need.ROWS
        or not all(STUDIES[name].takes_parts for name in config.studies)
        or plan.kind.classes is None
        or plan.kind.has_unclear_labels(source)
        or reader.truth_column
        or plan.evaluated.census.remarks
        or config.data.success
        or reader.abstained
        or reader.unanswered
        or (config.finds_id and candidates(source, config))
        or (config.is_gated() and _needs_an_account(config))
        or config.slice_bins
        or config.data.multilabel
        or config.data.fractional
        or any(pa.types.is_floating(source.type_of(name)) for name in config.data.id or [])
    )


def _needs_an_account(config: Config) -> bool:
    """Whether a gate must know more of the missing rows than their number."""
    data = config.data
    weighs_invalid = data.invalid == "drop" and bool(data.by or data.weight)
    return weighs_invalid or bool(data.by and (data.id or config.slices))


class Folded:
    def __init__(
        self,
        counts: Counts,
        slices: list[pa.Table],
        summary: Summary,
        has_ids: bool,
    ) -> None:
        """`counts` has the rows of each role, and last the evaluated ones with the label 0.

        `slices` has a table for each slicing, with the values of data.by and of its own columns,
        and a count: of all rows for the models, and as the census has it for the others. Unless
        it `has_ids` of the user's, no unit has rows in another part.
        """
        self.counts, self.slices, self.summary, self.has_ids = counts, slices, summary, has_ids

    @classmethod
    def of(cls, plan: Plan, layout: Chunk, earlier: Folded | None) -> Self:
        (reader, census), by, ids = plan.evaluated, plan.config.data.by, plan.config.data.id or []
        if plan.has_attempts:
            raise InputError(
                "This state has only sums, which cannot take rows that abstained or went "
                "unanswered. Give all batches to a new Accumulator."
            )
        has_ids = bool(ids) and not (SEQUENCE in ids and SEQUENCE in layout.generated)
        counts = np.append(census.rows, census.zeros[Role.EVALUATED].sum())
        census.zeros[Role.EVALUATED] += earlier.counts[-1] if earlier else 0
        passes = Passes(plan, plan.evaluated, Monitor())
        summary = fold_summary(plan, passes, None)
        for part in () if has_ids else summary.slicings.values():
            part.sizes.close_units()

        slices = []
        for slicing in plan.slicings:
            models = pa.array([where.model for where in slicing.slices], pa.int64())
            values = [
                *(column.take(models) for column in plan.models.values),
                *slicing.values.values(),
            ]
            count = census.slices[slicing.number].counts if slicing.number else reader.rows_by_model
            slices.append(pa.table([*values, count], [*by, *slicing.values, _COUNT]))
        return cls(counts, slices, summary, has_ids).in_types(layout)

    def rows_by_model(self) -> dict[tuple[str | None, ...], int]:
        *values, counts = _columns(self.slices[0])
        return dict(zip(Groups(values).names(), counts.to_pylist(), strict=True))

    def in_types(self, layout: Chunk) -> Self:
        """A column's type may have widened since, as one of nulls does."""
        for number, table in enumerate(self.slices):
            for at, name in enumerate(table.column_names[:-1]):
                kind = layout.type_of(name)
                kind = pa.large_string() if kind in (pa.string(), pa.null()) else kind
                table = table.set_column(at, name, table[at].cast(kind))
            self.slices[number] = table
        return self

    def copy(self, turn: int = 0) -> Folded:
        """`turn` rotates the buckets, so that generated unit numbers do not collide with ours."""
        slicings, turn = {}, 0 if self.has_ids else turn
        for number, part in self.summary.slicings.items():
            codes = np.arange(len(self.slices[number]), dtype=np.int32)
            slicings[number] = renumbered(part, codes, len(codes), turn)
        infinite = dict(self.summary.infinite_nll)
        summary = replace(self.summary, slicings=slicings, rows=[], infinite_nll=infinite)
        return Folded(self.counts, list(self.slices), summary, self.has_ids)

    def __iadd__(self, other: Self) -> Self:
        """Consumes `other`. If it raises, nothing has changed."""
        united = [_united(*pair) for pair in zip(self.slices, other.slices, strict=True)]
        sizes = [len(table) for table, _ in united]
        limits.enforce(sizes[0], limits.MODELS, "Models", "Name columns with fewer values.")
        limits.enforce(sum(sizes), limits.SLICES, "Slices", "Slice by columns with fewer values.")
        for number, (table, codes) in enumerate(united):
            ours, theirs = np.split(codes, [len(self.slices[number])])
            for side, own in (self, ours), (other, theirs):
                if len(own) < len(table) and (parts := side.summary.slicings):
                    parts[number] = renumbered(parts[number], own, len(table))
        self.counts, self.slices = self.counts + other.counts, [table for table, _ in united]
        self.summary = added(self.summary, other.summary)
        return self

    def measure(self, layout: Chunk, config: Config) -> tuple[JobTables, Source]:
        """Consumes the summary."""
        started, monitor = job_row.now(), Monitor()
        with monitor.stage("read"):
            source = self._stand_in(layout)
            plan = make_plan(Inputs(source, None), config, monitor, self._census)
            check_summary(self.summary, plan, monitor)
        account = Account(plan, self.summary, self._fates(plan), {})
        summary = SummaryView(
            plan, self.summary, account, np.zeros(plan.models.size, np.bool_), None
        )
        with monitor.stage("measure"):
            tables, _ = measure(summary, None, None, monitor)
        row = job_row.done_job(config, summary, None, plan.kind.classes or 0, set(), monitor)
        tables.jobs.add(started=started, **row)
        return tables, source

    def _fates(self, plan: Plan) -> dict[int, Floats] | None:
        """As `count_fates`, from counts alone. Any model may have had all the invalid rows."""
        if not (invalid := self.counts[Role.REJECTED] + self.summary.dropped):
            return None
        fates = {}
        for number, part in self.summary.slicings.items():
            rows, weight = part.sizes.rows, part.sizes.weight
            lost = plan.evaluated.census.slices[number].counts - rows if number else invalid
            fates[number] = np.zeros((2, len(rows), len(Fate) + 1))
            fates[number][..., Fate.INVALID] = lost * np.array(
                [np.ones(len(rows)), np.where(rows, weight, 1) / rows.clip(1)]
            )
        return fates

    def _stand_in(self, layout: Chunk) -> Source:
        """A stub source with all that a plan reads: the types, and a row for each model."""
        models = self.slices[0]
        columns = {
            name: column.new_zeros((1, *column.shape[1:])).expand(len(models), *column.shape[1:])
            if isinstance(column, torch.Tensor)
            else pa.nulls(len(models), column.type)
            for name, column in layout.columns.items()
        }
        columns |= dict(zip(models.column_names[:-1], _columns(models), strict=False))
        chunk = replace(layout, columns=columns, shapes=[(len(models),)])
        source = MemorySource(layout, [chunk], rows=sum(self.rows_by_model().values()))
        source.earlier_rows = {}
        return source

    def _census(self, reader: KeyReader) -> Census:
        by, slices = self.slices[0].num_columns - 1, {}
        for number, table in enumerate(self.slices[1:], 1):
            *values, counts = _columns(table)
            if (size := reader.models.size) > 1:
                values.insert(by, Coded(reader.models.find(values[:by]), pa.array(np.arange(size))))
            slices[number] = Distinct(values[by:], counts=counts.to_numpy())
        return Census(self.counts[:-1], {}, {}, {Role.EVALUATED: self.counts[-1:]}, slices)


def _columns(table: pa.Table) -> list[pa.Array]:
    return [column.combine_chunks() for column in table.columns]


def _united(ours: pa.Table, theirs: pa.Table) -> tuple[pa.Table, np.ndarray]:
    """The union of two tables of slices, sorted, and each input row's place in it."""
    *values, counts = _columns(pa.concat_tables([ours, theirs]))
    groups = Groups(values)
    codes = np.broadcast_to(groups.codes, len(counts))
    total = np.bincount(codes, counts.to_numpy(), groups.size).astype(np.int64)
    return pa.table([*groups.values, total], ours.column_names), codes
