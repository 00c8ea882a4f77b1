"""A batch's levels, merged so that they fit the memory budget."""

import numpy as np
import polars as pl

from calsweep.core.arrays import Codes, Mask, as_index, take
from calsweep.data.keys import Keys
from calsweep.stats.plan import LevelLimits, Plan
from calsweep.stats.summary import Summary
from calsweep.stats.summary.levels import Histogram, MergedLevels
from calsweep.stats.summary.rows import NONE, Calibrator, Scored, ScoredBatch
from calsweep.stats.summary.sums import on_host


def merged_levels(plan: Plan, keys: Keys, scored: ScoredBatch, chosen: Mask) -> Summary:
    """Summarise the chosen rows as levels, unless the plan keeps the rows themselves."""
    if plan.keeps.merged is None:
        return Summary()
    summary = Summary.empty(plan.slicings)
    keys, scores = take((keys, scored.scores), as_index(chosen))
    buckets = plan.bootstrap.buckets_of(keys.unit)
    for calibrator in scores:
        levels = _levels(plan, keys, scores[calibrator], buckets, calibrator)
        for slicing in plan.slicings:
            rows = levels.with_columns(group=keys.slice_codes(slicing.number))
            merged = _merged(rows, len(slicing), plan.keeps.merged)
            summary.slicings[slicing.number].levels[calibrator] = merged
    return summary


def _levels(
    plan: Plan, keys: Keys, scored: Scored, buckets: Codes, calibrator: Calibrator
) -> pl.DataFrame:
    weight = keys.weights
    by_fold = plan.keeps.ranks_by_fold and (calibrator.is_fitted or calibrator == NONE)
    columns = {
        "level": scored.level,
        "fold": keys.fold if by_fold else np.zeros(len(keys), np.int8),
        "bucket": buckets,
        "outcome": on_host(scored.outcome),
        "correct": on_host(scored.correct),
        "weight": weight,
        "confidence": weight * on_host(scored.confidence),
    }
    return pl.DataFrame(columns)


def _merged(rows: pl.DataFrame, groups: int, most: LevelLimits) -> MergedLevels:
    weight = pl.col("weight")
    fine = rows.drop("bucket").with_columns(count=pl.lit(1, pl.Int64), squares=weight**2)
    coarse = rows.with_columns(pl.col("outcome", "correct") * weight)
    return MergedLevels(
        Histogram(fine, ["fold", "outcome", "correct"], groups, most.fine),
        Histogram(coarse, ["fold", "bucket"], groups, most.coarse),
    )
