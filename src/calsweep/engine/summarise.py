"""The pass that scores the evaluated rows, and keeps of them what the plan asks for."""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np
import polars as pl

from calsweep.calibrate.calibrators import Calibrators
from calsweep.calibrate.score import PerRow, ScoredBatch, Scorer
from calsweep.core.arrays import Codes, Indices, Mask, as_index, map_arrays, take
from calsweep.core.errors import InputError, counted
from calsweep.core.fold import added
from calsweep.core.monitor import Monitor
from calsweep.core.transfer import fetch
from calsweep.data.batch import Batch
from calsweep.data.keys import Keys, Role
from calsweep.data.passes import Passes
from calsweep.engine.score_sums import ScoreSums
from calsweep.stats.plan import LevelLimits, Plan
from calsweep.stats.summary import Sizes, SlicingSummary, Summary
from calsweep.stats.summary.classes import ClassSums
from calsweep.stats.summary.levels import Histogram, MergedLevels, merged_warning
from calsweep.stats.summary.rows import NONE, Calibrator, Rows, Scored
from calsweep.stats.summary.sums import on_host
from calsweep.stats.unit_sizes import count_units

_UNLABELLED = Role.UNSCORED, Role.UNLABELLED


def summarise(
    plan: Plan,
    passes: Passes,
    fits: Calibrators | None,
    per_row: Sequence[PerRow],
    monitor: Monitor,
) -> Summary | None:
    """Score the evaluated rows and give their summary, or None on a rank but the first."""
    summary = fold_summary(plan, passes, fits, per_row)
    if plan.source.ranks.rank:
        return None
    passes.check_classes()
    check_summary(summary, plan, monitor)
    return summary


def fold_summary(
    plan: Plan, passes: Passes, fits: Calibrators | None, per_row: Sequence[PerRow] = ()
) -> Summary:
    scorer, keeps = Scorer(plan, fits, per_row), plan.keeps
    sums = ScoreSums(plan, scorer)
    is_fused = sums.is_fused and not (keeps.rows or keeps.merged or keeps.class_sums)
    summary = passes.fold(
        [Role.EVALUATED, *(_UNLABELLED if keeps.rows else ())],
        functools.partial(summarise_batch, plan, scorer, fits, sums, is_fused),
        "score",
        everywhere=False,
        in_place=is_fused,
        rest=sums.rest,
    )
    summary = summary or Summary()
    if plan.bootstrap.clustered or plan.config.data.weight:
        has_dropped = plan.source.ranks.total(summary.dropped, "the dropped rows")
        sizes = [part.sizes for part in summary.slicings.values()]
        sizes = sizes or [Sizes.empty(len(slicing)) for slicing in plan.slicings]
        count_units(plan, passes, Role.EVALUATED, sizes, _valid_rows if has_dropped else None)
        passes.release()
    return summary


def _valid_rows(batch: Batch) -> Mask:
    return batch.valid_rows(batch.stated_scores().invalid)


def stated_fit_rows(plan: Plan, passes: Passes) -> Rows | None:
    """The valid fit rows, with their uncalibrated scores, on the first rank."""
    scorer = Scorer(plan, None)

    def of_batch(batch: Batch) -> list[Rows]:
        scores, invalid, *_ = scorer.with_levels(fetch(scorer.score(batch)))
        valid = batch.valid_rows(invalid)
        rows = Rows(batch.keys, _on_host({NONE: scores[NONE]}), valid, {}, np.arange(len(valid)))
        return [rows[valid]]

    parts = passes.fold([plan.fit_role], of_batch, "fit rows", again=True, everywhere=False)
    return None if plan.source.ranks.rank else Rows.joined(parts)


def summarise_batch(
    plan: Plan,
    scorer: Scorer,
    fits: Calibrators | None,
    sums: ScoreSums,
    is_fused: bool,
    batch: Batch,
) -> Summary | None:
    if is_fused:
        return sums.of_predictions(batch)
    scored, keeps = scorer.score(batch), plan.keeps
    is_evaluated = is_due = batch.compact.has_role(Role.EVALUATED)
    if not (keeps.rows or keeps.merged or keeps.class_sums):
        return sums.of_scores(batch, scored, is_evaluated)

    on_device, scored, keys = scored, scorer.with_levels(fetch(scored)), batch.keys
    if keeps.unlabelled:  # an abstention may have no prediction either
        is_due = is_evaluated | (keys.has_role(*keeps.unlabelled) & keys.has_answer)
    valid = batch.valid_rows(scored.invalid, is_due)
    summary = Summary(dropped_unlabelled=int(np.count_nonzero(~valid & is_due & ~is_evaluated)))
    if keeps.rows:
        notes = {n: v for note in keeps.notes for n, v in note(plan, fits, batch).items()}
        rows = keys, _on_host(scored.scores), valid & is_due, _on_host(notes), _places(len(keys))
        summary.rows.append(Rows(*rows, batch.columns()))
    if (keeps.merged or keeps.class_sums) and (chosen := valid & is_evaluated).any():
        _add_classes_and_levels(summary, plan, keys, scored, chosen)
    return added(sums.of_scores(batch, on_device, is_evaluated), summary)


def _add_classes_and_levels(
    summary: Summary, plan: Plan, keys: Keys, scored: ScoredBatch, chosen: Mask
) -> None:
    rows, keeps, count = as_index(chosen), plan.keeps, plan.bootstrap.buckets
    keys, scores = take((keys, scored.scores), rows)
    buckets = plan.bootstrap.buckets_of(keys.unit)
    slicings = []
    for slicing in plan.slicings:
        part = summary.slicings[slicing.number] = SlicingSummary(Sizes.empty(len(slicing)))
        slicings.append((part, keys.slice_codes(slicing.number), len(slicing)))
    for calibrator in scores:
        if keeps.class_sums and calibrator in plan.scored_calibrators:
            probabilities, slack = scored.probabilities(calibrator)[rows], plan.class_edge_slack
            by_class = ClassSums(keys, probabilities, plan.widths(calibrator), slack)
            for part, codes, size in slicings:
                places = codes * np.int64(count) + buckets
                for name, sums in by_class.by(codes, places, size, count).items():
                    part.sums[name, calibrator] = sums
        if keeps.merged:
            levels = _levels(plan, keys, scores[calibrator], buckets, calibrator)
            for part, codes, size in slicings:
                part.levels[calibrator] = _merged(
                    levels.with_columns(group=codes), size, keeps.merged
                )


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


@functools.lru_cache(2)
def _places(rows: int) -> Indices:
    """Shared between batches, as fresh memory costs more than the scores that fill it."""
    return np.arange(rows)


def _on_host(columns: Any) -> Any:
    return map_arrays(on_host, columns)


def check_summary(summary: Summary, plan: Plan, monitor: Monitor) -> None:
    source, is_vector = plan.source, plan.kind.is_vector
    if not (summary.slicings and summary.slicings[0].sizes.rows.any()):
        raise InputError(
            f"{source.name}: no rows are left to evaluate, as all {summary.dropped:,} are "
            "invalid. Run with data.invalid=error to see why."
        )
    # A stated confidence of 100% that is wrong is ordinary. A label that a vector rules out is not.
    if is_vector and (rows := summary.infinite_nll.get(NONE)):
        monitor.warn(
            f"In {counted(rows, 'row')} the label has probability 0, so NLL is infinite, and the "
            "temperature is fitted without such rows. Set data.clip, as in data.clip=1e-12, for a "
            "finite value, which then depends on that choice."
        )
    if summary.far:
        monitor.warn(summary.far.warning(source))
    if summary.dropped_unlabelled:
        monitor.warn(
            f"Dropped {counted(summary.dropped_unlabelled, 'invalid row')} without a label."
        )
    merged = [levels for part in summary.slicings.values() for levels in part.levels.values()]
    if share := max((levels.fine.largest_merged_share() for levels in merged), default=0):
        monitor.warn(merged_warning("Rank metrics, tails and equal-mass bins", share))
