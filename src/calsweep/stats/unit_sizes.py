"""How many units each slice has, and how uneven they are, which intervals need.

Units are counted from the keys alone, unless some rows have turned out not to count.
"""

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import numpy as np
import polars as pl

from calsweep.core.arrays import Codes, Floats, Mask, as_index, take
from calsweep.data.batch import Batch
from calsweep.data.keys import BatchKeys, Role
from calsweep.data.keys.counts import ByUnit
from calsweep.data.keys.judged import GRADED, as_graded
from calsweep.data.keys.pairs import Paired, Pairs, run_starts, sum_over_units
from calsweep.data.passes import Passes
from calsweep.io.read.columns import count_codes
from calsweep.stats.plan import Plan
from calsweep.stats.summary import Sizes, Summary, powers

Counts = Callable[[Batch], Mask] | None  # picks the rows that count, unless all do


def count_units(
    plan: Plan, passes: Passes, roles: tuple[Role, ...], sizes: Sequence[Sizes], counts: Counts
) -> None:
    """Fill in the units of the first slicings' `sizes`, on the first rank. All ranks must call it.

    Under the roles `GRADED`, rows are taken as a judge has them.
    """
    counter = _Counter(plan, passes, roles, counts, _own_codes)
    slices = {number: len(plan.slicings[number]) for number in range(len(sizes))}
    if plan.bootstrap.is_exact or counter.is_needless:
        return
    if plan.units_span_parts:
        by_unit = counter.fold(slices, lambda _, rows: ByUnit(_frame(rows)))
        for slicing, units in (by_unit or {}).items():
            sizes[slicing].units = units
        return
    if counts is None and roles in passes.whole_units:  # the fit has counted the same rows
        sizes[0].closed = passes.whole_units[roles]
        del slices[0]
    for slicing, total in counter.closed(slices).items():
        sizes[slicing].closed = total
    if counts is None:
        passes.whole_units[roles] = sizes[0].closed


def count_units_of_periods(plan: Plan, passes: Passes, by_period: Summary, counts: Counts) -> None:
    """Do the same for the slices of `plan.periods`."""
    assert plan.periods
    counter = _Counter(plan, passes, (Role.EVALUATED, Role.SHOWN), counts, plan.periods.codes)
    if not counter.is_needless:
        slices = {slicing.number: len(slicing) * len(plan.periods) for slicing in plan.slicings}
        totals = counter.closed(slices)
        for slicing, part in by_period.slicings.items():
            part.sizes.closed = totals[slicing]


class _Counter:
    def __init__(
        self,
        plan: Plan,
        passes: Passes,
        roles: tuple[Role, ...],
        counts: Counts,
        codes: Callable[[BatchKeys, int], Codes | None],
    ) -> None:
        """`codes` numbers the rows' slices under a slicing."""
        self._plan, self._passes, self._roles = plan, passes, roles
        self._counts, self._codes = counts, codes
        are_distinct = plan.ids and not plan.source.is_part and passes.census.has_distinct_units
        self._are_rows = not plan.bootstrap.clustered or bool(are_distinct)
        self.is_needless = self._are_rows and not passes.is_weighted

    def fold(self, slicings: Collection[int], of_runs: Callable[[int, Paired], Any]) -> Any:
        """Add up `of_runs` over the batches, for each of these slicings."""
        roles, counts = self._roles, self._counts

        def of_keys(keys: BatchKeys) -> dict[int, Any] | None:
            if roles == GRADED:
                keys = as_graded(keys[as_index(keys.has_answer)])
            if not len(keys):
                return None
            return {n: of_runs(n, _runs(keys, self._codes(keys, n))) for n in slicings}

        if counts is None:
            return self._passes.fold_keys(roles, of_keys, "the units")

        def of_batch(batch: Batch) -> dict[int, Any] | None:
            return of_keys(batch.compact[np.flatnonzero(counts(batch))])

        return self._passes.fold(roles, of_batch, "units", again=True, everywhere=False)

    def closed(self, slices: Mapping[int, int]) -> dict[int, Floats]:
        """Sum the sizes [3, slices] of whole units as `Sizes.unit_sizes` does, by slicing."""
        plan, are_rows = self._plan, self._are_rows

        def of_units(slicing: int, rows: Paired) -> Floats:
            totals = rows.value
            if not are_rows:
                totals = np.bincount(rows.firsts(), rows.value, len(rows.unit))
            size, terms = slices[slicing], powers(totals.astype(float))
            return np.array([count_codes(_codes(rows), size, term) for term in terms], np.float64)

        if not slices:
            return {}
        if are_rows or not plan.ids:  # a unit's rows are all in one batch
            return self.fold(slices, of_units) or {}
        room = plan.budget_bytes // (3 * len(slices))  # a third, as trimming copies

        def collect(parts: range) -> Any:
            return self.fold(slices, lambda _, rows: Pairs(rows, parts, room))

        return sum_over_units(collect, of_units, plan.source.ranks)


def _own_codes(keys: BatchKeys, slicing: int) -> Codes | None:
    return keys.slices[slicing - 1] if slicing else keys.model


def _runs(keys: BatchKeys, codes: Codes | None) -> Paired:
    """Pair the rows' units and slices, with weights. Where most repeat the last, sum each run."""
    rows = Paired(keys.units, codes, keys.weight)
    if 2 * np.count_nonzero(rows.unit[1:] != rows.unit[:-1]) > len(keys):
        return rows
    starts = run_starts(rows.unit, rows.code)
    weights = np.add.reduceat(np.ones(len(keys)) if rows.value is None else rows.value, starts)
    return take(rows._replace(value=None), starts)._replace(value=weights)


def _codes(rows: Paired) -> Codes:
    return np.zeros(len(rows.unit), np.int32) if rows.code is None else rows.code


def _frame(rows: Paired) -> pl.DataFrame:
    weights = 1.0 if rows.value is None else rows.value
    return pl.DataFrame({"group": _codes(rows), "unit": rows.unit, "weight": weights})
