"""Accuracy with each unit counted once, by which the leaderboard ranks: repeats then gain nothing.

A unit weighs what its rows do on average. A row that was due and has no score is not right.
"""

from __future__ import annotations

import numpy as np
import polars as pl

from calsweep.calibrate.calibrators import Calibrators
from calsweep.calibrate.score import Scorer
from calsweep.core.arrays import Floats, Mask
from calsweep.core.fold import added
from calsweep.data.batch import Batch
from calsweep.data.keys import BatchKeys, Role
from calsweep.data.keys.pairs import Paired, Pairs, sum_over_units
from calsweep.data.passes import Passes
from calsweep.stats.account import DUE, due_weights
from calsweep.stats.plan import Plan
from calsweep.stats.summary import Summary
from calsweep.stats.summary.rows import Calibrator, Rows
from calsweep.stats.summary.sums import on_host


def accuracy_by_unit(
    plan: Plan, passes: Passes, fits: Calibrators | None, summary: Summary | None
) -> Floats | None:
    """Compute each model's accuracy by unit and its units, [2, models]. All ranks must call it.

    None where the plain accuracy is the same, and on ranks but the first.
    """
    ranks = plan.source.ranks
    if not (plan.gate.is_set and plan.ids and plan.kind.has_outcome):
        return None
    if plan.source.is_part:
        return None
    if plan.needs.unlabelled or plan.is_fractional or passes.census.has_distinct_units:
        return None
    if ranks.least(summary is None or _are_even(plan, summary), "whether units are even"):
        return None
    scorer = Scorer(plan, fits)
    judged = next(one for one in plan.calibrators if one.name == plan.gate.calibrator)

    def collect(parts: range) -> dict[int, Pairs] | None:
        def signed(keys: BatchKeys, is_right: Mask) -> dict[int, Pairs] | None:
            weights = due_weights(plan, keys) * np.where(is_right, 1, -1)
            rows = Paired(keys.units, keys.model, weights)
            return {0: Pairs(rows, parts, plan.budget_bytes // 3)} if len(keys) else None

        def of_scored(batch: Batch) -> dict[int, Pairs] | None:
            scored = scorer.score(batch)
            correct = on_host(scored.scores[judged.scored_as].correct)
            is_right = correct & batch.valid_rows(scored.invalid)
            return signed(batch.compact, is_right & (batch.keys.answered | plan.credits_handoffs))

        def of_the_rest(keys: BatchKeys) -> dict[int, Pairs] | None:
            has_classes, credits = plan.kind.has_classes, plan.credits_handoffs
            return signed(keys, keys.expanded().successes_without_scores(has_classes, credits))

        scored = passes.fold([Role.EVALUATED], of_scored, "accuracy by unit", everywhere=False)
        return added(scored, passes.fold_keys(DUE[1:], of_the_rest, "the rows with no score"))

    def of_units(_: int, rows: Paired) -> Floats:
        firsts = rows.firsts()
        models = np.zeros(len(rows.unit), int) if rows.code is None else rows.code
        share = 1 / np.bincount(firsts)[firsts]
        terms = share * rows.value.clip(min=0), share * np.abs(rows.value), share
        return np.array([np.bincount(models, term, plan.models.size) for term in terms])

    if (totals := sum_over_units(collect, of_units, ranks).get(0)) is None:
        return None
    right, weight, units = totals
    return np.array([right / np.where(weight > 0, weight, np.nan), units.round()])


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
