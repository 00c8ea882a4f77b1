"""Accuracy with each unit counted once, by which the leaderboard ranks: repeats then gain nothing.

A unit weighs what its rows do on average. A row that was due and has no score is not right.
"""

from __future__ import annotations

from collections.abc import Callable

import numpy as np
import polars as pl

from calsweep.calibrate.calibrators import Calibrators
from calsweep.calibrate.score import Scorer
from calsweep.core.arrays import Codes, Floats, Mask
from calsweep.core.fold import Part, added
from calsweep.data.batch import Batch
from calsweep.data.keys import BatchKeys, Role
from calsweep.data.keys.counts import ByUnit
from calsweep.data.keys.pairs import Paired, Pairs, sum_over_units
from calsweep.data.passes import Passes
from calsweep.stats.account import DUE, due_weights
from calsweep.stats.plan import Plan
from calsweep.stats.summary import Sizes, SlicingSummary, Summary
from calsweep.stats.summary.rows import Calibrator, Rows
from calsweep.stats.summary.sums import on_host

# A unit's mean weight of right rows, and of all; 1 for each unit; and 1 for each row.
_TOTALS = "right", "weight", "units", "rows"


def accuracy_by_unit(
    plan: Plan, passes: Passes, fits: Calibrators | None, summary: Summary | None
) -> Floats | None:
    """Compute each model's accuracy by unit and its units, [2, models]. All ranks must call it.

    None where the plain accuracy is the same, and on ranks but the first.
    """
    ranks = plan.source.ranks
    if not _is_ranked_by_unit(plan) or passes.census.has_distinct_units:
        return None
    if ranks.least(summary is None or _are_even(plan, summary), "whether units are even"):
        return None
    if plan.source.is_part:
        totals = _totals_of_parts(plan, summary) if summary else None
    else:
        totals = _totals(plan, passes, fits)
    if totals is None:
        return None
    right, weight, units, _ = totals
    return np.array([right / np.where(weight > 0, weight, np.nan), units.round()])


def count_units_due(plan: Plan, passes: Passes) -> Floats | None:
    """Count each model's units, where some are absent and `accuracy_by_unit` does not count them.

    All ranks must call it, and the first gets the counts.
    """
    if _is_ranked_by_unit(plan) or not (plan.gate.is_set and plan.ids and passes.census.absent):
        return None

    def collect(parts: range) -> dict[int, Pairs] | None:
        def of_keys(keys: BatchKeys) -> dict[int, Pairs]:
            return {0: Pairs(Paired(keys.units, keys.model, None), parts, plan.budget_bytes // 3)}

        return passes.fold_keys(DUE, of_keys, "the units that were due")

    def of_units(_: int, rows: Paired) -> Floats:
        is_first = rows.firsts() == np.arange(len(rows.unit))
        return np.bincount(_models(rows), is_first, plan.models.size).astype(float)

    return sum_over_units(collect, of_units, plan.source.ranks).get(0)


def scores_by_unit(plan: Plan, passes: Passes) -> Summary | None:
    """Keep what `accuracy_by_unit` needs of a loop's part. All ranks must call it.

    That is each unit's sums, or each model's `_totals` if no unit has rows in another part.
    """
    if not _is_ranked_by_unit(plan):
        return None

    def of_rows(rows: Paired) -> ByUnit:
        columns = {"right": rows.value.clip(min=0), "weight": np.abs(rows.value), "units": 0.0}
        frame = pl.DataFrame({"group": _models(rows), "unit": rows.unit, **columns, "rows": 1.0})
        return ByUnit(frame)

    by_unit = None
    if plan.units_span_parts:
        by_unit = _fold_signed(plan, passes, None, of_rows)
    elif (totals := _totals(plan, passes, None)) is not None:
        models = np.arange(plan.models.size, dtype=np.int32)
        columns = {"group": models, "unit": np.zeros(len(models), np.int64)}
        by_unit = ByUnit(pl.DataFrame(columns | dict(zip(_TOTALS, totals, strict=True))))
    if by_unit is None:
        return None
    return Summary({0: SlicingSummary(Sizes.empty(plan.models.size), by_unit=by_unit)})


def _is_ranked_by_unit(plan: Plan) -> bool:
    has_units = plan.gate.is_set and plan.ids and plan.kind.has_outcome
    return bool(has_units) and not (plan.needs.unlabelled or plan.is_fractional)


def _fold_signed(
    plan: Plan, passes: Passes, fits: Calibrators | None, of_rows: Callable[[Paired], Part]
) -> Part | None:
    """Add up `of_rows` over the rows that were due, whose weights are negative unless right."""
    scorer = Scorer(plan, fits)
    judged = next(one for one in plan.calibrators if one.name == plan.gate.calibrator)

    def signed(keys: BatchKeys, is_right: Mask) -> Part | None:
        weights = due_weights(plan, keys) * np.where(is_right, 1, -1)
        return of_rows(Paired(keys.units, keys.model, weights)) if len(keys) else None

    def of_scored(batch: Batch) -> Part | None:
        scored = scorer.score(batch)
        correct = on_host(scored.scores[judged.scored_as].correct)
        is_right = correct & batch.valid_rows(scored.invalid)
        return signed(batch.compact, is_right & (batch.keys.answered | plan.credits_handoffs))

    def of_the_rest(keys: BatchKeys) -> Part | None:
        has_classes, credits = plan.kind.has_classes, plan.credits_handoffs
        return signed(keys, keys.expanded().successes_without_scores(has_classes, credits))

    scored = passes.fold([Role.EVALUATED], of_scored, "accuracy by unit", everywhere=False)
    return added(scored, passes.fold_keys(DUE[1:], of_the_rest, "the rows with no score"))


def _totals(plan: Plan, passes: Passes, fits: Calibrators | None) -> Floats | None:
    """Sum `_TOTALS` over each model's units: [4, models]."""

    def collect(parts: range) -> dict[int, Pairs] | None:
        room = plan.budget_bytes // 3
        return _fold_signed(plan, passes, fits, lambda rows: {0: Pairs(rows, parts, room)})

    def of_units(_: int, rows: Paired) -> Floats:
        firsts = rows.firsts()
        share = 1 / np.bincount(firsts)[firsts]
        terms = share * rows.value.clip(min=0), share * np.abs(rows.value), share, None
        return np.array([np.bincount(_models(rows), term, plan.models.size) for term in terms])

    return sum_over_units(collect, of_units, plan.source.ranks).get(0)


def _totals_of_parts(plan: Plan, summary: Summary) -> Floats | None:
    """Give the same from `scores_by_unit`, unless some rows came in a state that lacks those."""
    by_unit, totals = summary.slicings[0].by_unit, np.zeros((len(_TOTALS), plan.models.size))
    for sums in by_unit.frames() if by_unit else ():
        if plan.units_span_parts:
            sums = sums.with_columns(pl.col("right", "weight") / pl.col("rows"), units=1.0)
        models = sums["group"].to_numpy()
        totals += [np.bincount(models, sums[name].to_numpy(), plan.models.size) for name in _TOTALS]
    return totals if totals[-1].sum() == plan.evaluated.census.rows[list(DUE)].sum() else None


def _models(rows: Paired) -> Codes:
    return np.zeros(len(rows.unit), np.int32) if rows.code is None else rows.code


def accuracy_of_labelled(plan: Plan, rows: Rows, stands_for: Floats | None) -> Floats:
    """As `accuracy_by_unit`, where labels may be missing. `stands_for` scales each row's weight.

    Invalid rows are left to the account.
    """
    keys, judged = rows.keys, Calibrator(plan.gate.calibrator).scored_as
    counts = rows.is_scored | keys.is_blank
    is_right = rows.is_scored & keys.answered & rows.scores[judged].correct.astype(bool)
    weights = due_weights(plan, keys) * counts * (1 if stands_for is None else stands_for)
    due = pl.DataFrame({"model": keys.model, "unit": keys.unit, "weight": weights})
    due = due.with_columns(right=weights * is_right).filter(keys.has_role(*DUE))
    units = due.group_by("model", "unit").mean().sort("model", "unit")
    right = np.bincount(units["model"], units["right"], plan.models.size)
    weight = np.bincount(units["model"], units["weight"], plan.models.size)
    count = np.bincount(units["model"], minlength=plan.models.size)
    return np.array([right / np.where(weight > 0, weight, np.nan), count])


def _are_even(plan: Plan, summary: Summary) -> bool:
    """Whether every row was scored, and each model's units have the same number of them."""
    census, sizes = plan.evaluated.census, summary.slicings[0].sizes
    if summary.dropped or census.rows[list(DUE[1:])].any() or plan.bootstrap.is_exact:
        return False
    units, squares, _ = sizes.unit_sizes()
    if plan.is_weighted:
        return bool((units == sizes.rows).all())
    return bool(np.allclose(units * squares, sizes.weight**2, rtol=1e-12))
