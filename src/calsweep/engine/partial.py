"""The summary of a loop's rows so far, which takes their place if nothing is fitted.

A job numbers models and slices anew whenever it is planned. So their values go with the summary,
and by those it is renumbered before it is added to that of later rows.
"""

from __future__ import annotations

import copy
from collections.abc import Mapping
from dataclasses import replace
from typing import NamedTuple, Self

import numpy as np
import pyarrow as pa

from calsweep.core.arrays import Codes
from calsweep.data.keys import Role
from calsweep.data.keys.census import Census, Counts
from calsweep.data.keys.counts import Distinct, Largest
from calsweep.data.keys.units import Restarts
from calsweep.io.read.chunks import Chunk, in_type
from calsweep.io.read.columns import Coded, Groups
from calsweep.stats.binning import all_cuts
from calsweep.stats.plan import Plan
from calsweep.stats.summary import Summary
from calsweep.stats.summary.frames import renumbered
from calsweep.stats.summary.sums import Sums

_MADE_UP = ""  # the name of a column that is not one of the loop's: no setting can name it


class Partial(NamedTuple):
    """The census and the summary of some of a job's rows. Nothing changes it once it is made."""

    counts: Counts  # the rows of each role, and last the evaluated ones with the label 0
    # For each slicing: the values of data.by and of its own columns, and a count. That is of all
    # rows for the models, and as the census has it for the others.
    slices: list[pa.Table]
    summary: Summary
    has_ids: bool  # of the user's. If not, no unit has rows in another part
    restarts: Restarts | None = None  # of those ids
    span: tuple[int, int] | None = None  # the first and the last unit, if they rise from row to row
    # The rows that have been put before it. Its buckets are turned by as many, or units with the
    # same numbers as theirs would be resampled together.
    rows_before: int = 0
    remarks: Mapping[str, int] = {}  # as the census has them
    classes: int = 0  # in the longest row
    has_old_cells: bool = False  # whether its bins were summed before binning.add_logit

    @classmethod
    def of(cls, plan: Plan, summary: Summary, classes: int) -> Self:
        """Label a summary with the values of its models and slices."""
        reader, census = plan.evaluated
        slices, made_up = [], {*reader.cuts, *reader.made_up, *plan.source.generated}
        for slicing in plan.slicings:
            models = pa.array([where.model for where in slicing.slices], pa.int64())
            values = [column.take(models) for column in plan.models.values]
            values += slicing.keys
            count = census.slices[slicing.number].counts if slicing.number else reader.rows_by_model
            names = [name if name not in plan.source.generated else _MADE_UP for name in plan.by]
            names += (name if name not in made_up else _MADE_UP for name in slicing.columns)
            slices.append(pa.table([*values, count], [*names, _MADE_UP]))
        counts = np.append(census.rows, census.evaluated_zeros)
        has_ids = plan.units_span_parts
        restarts, span = census.restarts if has_ids else None, None
        if census.rising and census.has_distinct_units:
            spans = sorted(filter(None, census.rising))
            span = spans[0][0], spans[-1][1]
        return cls(counts, slices, summary, has_ids, restarts, span, 0, census.remarks, classes)

    def in_types(self, layout: Chunk) -> Self:
        """Cast the slices' values to the layout's types, which may have widened, as nulls do."""
        slices = []
        for table in self.slices:
            for at, name in enumerate(table.column_names):
                if name == _MADE_UP:
                    continue
                kind = layout.type_of(name)
                kind = pa.large_string() if kind in (pa.string(), pa.null()) else kind
                table = table.set_column(at, name, in_type(name, table[at].combine_chunks(), kind))
            slices.append(table)
        return self._replace(slices=slices)

    def models(self) -> Distinct | None:
        """Count the rows of each model, if any columns tell models apart."""
        *values, counts = _columns(self.slices[0])
        return Distinct(values, counts=counts.to_numpy()) if values else None

    def census(self, models: Groups) -> Census:
        """Give its part of the census of a job with these models. None of its rows can be read."""
        slices = {}
        for number in range(1, len(self.slices)):
            counts = self.slices[number].columns[-1].to_numpy()
            slices[number] = Distinct(self._crossed(number, models), counts=counts)
        roles = Role.EVALUATED, Role.FIT
        by_model, zeros = ({role: np.zeros(models.size, int) for role in roles} for _ in range(2))
        census = Census(self.counts[:-1].copy(), {}, by_model, zeros, slices, rising=[self.span])
        census.earlier_zeros, census.remarks = int(self.counts[-1]), dict(self.remarks)
        census.earlier_classes = Largest(self.classes)
        census.restarts = self.restarts and self.restarts.renumbered(self._models_in(models))
        return census

    def summary_in(self, plan: Plan) -> Summary:
        """Copy its summary, with the numbers that a plan gives its models and slices."""
        slicings, turn = {}, 0 if self.has_ids else self.rows_before
        for number, part in self.summary.slicings.items():
            if number:
                groups = plan.evaluated.census.slices[number].groups
                codes = groups.find(self._crossed(number, plan.models))
            else:
                groups, codes = plan.models, self._models_in(plan.models)
            if turn or len(codes) < groups.size:
                slicings[number] = renumbered(part, codes, groups.size, turn)
            else:
                slicings[number] = copy.deepcopy(part)
        summary = replace(copy.deepcopy(replace(self.summary, slicings={})), slicings=slicings)
        if self.has_old_cells and "logit" in plan.binning.scheme:
            _part_by_log_odds(summary, plan)
        return summary

    def _models_in(self, models: Groups) -> Codes:
        return models.find(_columns(self.slices[0])[:-1])

    def _crossed(self, slicing: int, models: Groups) -> list[pa.Array | Coded]:
        """Give the columns that tell a slicing's slices apart, as `slices.crossed` does."""
        values, by = _columns(self.slices[slicing])[:-1], len(models.values)
        if models.size == 1:
            return values[by:]
        return [Coded(models.find(values[:by]), pa.array(np.arange(models.size))), *values[by:]]


def _part_by_log_odds(summary: Summary, plan: Plan) -> None:
    """Move the sums of each equal-width cell to the first of the finer cells within it."""
    summary.lacks_log_odds = 1
    for part in summary.slicings.values():
        for calibrator in plan.scored_calibrators:
            finer = np.asarray(plan.keeps.cells["bins", calibrator].cuts)
            cuts = all_cuts([one for one in plan.widths(calibrator) if one.scheme == "width"])
            if sums := part.sums.get(("bins", calibrator)):
                entries = sums.all_entries()
                cell = np.append(0, finer.searchsorted(cuts, "right"))[entries.cell]
                moved = Sums.of_entries(entries._replace(cell=cell), sums.groups, sums.buckets)
                part.sums["bins", calibrator] = moved


def _columns(table: pa.Table) -> list[pa.Array]:
    return [column.combine_chunks() for column in table.columns]
