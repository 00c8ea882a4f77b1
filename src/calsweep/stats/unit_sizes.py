"""How many units each slice has, and how uneven they are, which intervals need.

Units are counted from the keys alone, unless some rows have turned out not to count.
"""

from collections.abc import Callable, Sequence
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
from calsweep.stats.summary import Sizes, powers


def count_units(
    plan: Plan,
    passes: Passes,
    roles: tuple[Role, ...],
    sizes: Sequence[Sizes],
    counts: Callable[[Batch], Mask] | None,
) -> None:
    """Fill in the units of the first slicings' `sizes`, on the first rank. All ranks must call it.

    `counts` picks the rows that count, if not all with these roles do. Under the roles `GRADED`,
    rows are taken as a judge has them.
    """
    slicings = range(len(sizes))
    is_part, has_ids = plan.source.is_part, bool(plan.ids)
    has_distinct_ids = has_ids and not is_part and passes.census.has_distinct_units
    are_rows = not plan.bootstrap.clustered or has_distinct_ids
    if plan.bootstrap.is_exact or (are_rows and not passes.is_weighted):
        return

    def fold(of_runs: Callable[[int, Paired], Any]) -> Any:
        def of_keys(keys: BatchKeys) -> dict[int, Any] | None:
            if roles == GRADED:
                keys = as_graded(keys[as_index(keys.has_answer)])
            return {n: of_runs(n, _runs(keys, n)) for n in slicings} if len(keys) else None

        if counts is None:
            return passes.fold_keys(roles, of_keys, "the units")

        def of_batch(batch: Batch) -> dict[int, Any] | None:
            return of_keys(batch.compact[np.flatnonzero(counts(batch))])

        return passes.fold(roles, of_batch, "units", again=True, everywhere=False)

    def closed(slicing: int, rows: Paired) -> Floats:
        """Sum the sizes [3, slices] of whole units, as `Sizes.unit_sizes` does."""
        totals = rows.value if are_rows else np.bincount(rows.firsts(), rows.value, len(rows.unit))
        slices, terms = len(plan.slicings[slicing]), powers(totals.astype(float))
        return np.array([count_codes(_codes(rows), slices, term) for term in terms], np.float64)

    if plan.units_span_parts:
        for slicing, units in (fold(lambda _, rows: ByUnit(_frame(rows))) or {}).items():
            sizes[slicing].units = units
        return
    if counts is None and roles in passes.whole_units:  # the fit has counted the same rows
        sizes[0].closed, slicings = passes.whole_units[roles], slicings[1:]
    totals = {}
    if slicings and has_ids and not are_rows:
        room = plan.budget_bytes // (3 * len(slicings))  # a third, as trimming copies
        totals = sum_over_units(
            lambda parts: fold(lambda _, rows: Pairs(rows, parts, room)), closed, plan.source.ranks
        )
    elif slicings:  # a unit's rows are all in one batch
        totals = fold(closed) or {}
    for slicing, total in totals.items():
        sizes[slicing].closed = total
    if counts is None:
        passes.whole_units[roles] = sizes[0].closed


def _runs(keys: BatchKeys, slicing: int) -> Paired:
    """Pair the rows' units and slices, with weights. Where most repeat the last, sum each run."""
    rows = Paired(keys.units, keys.slices[slicing - 1] if slicing else keys.model, keys.weight)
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
