"""The pass that scores the evaluated rows, and keeps of them what the plan asks for."""

import functools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import polars as pl

from calsweep.batches import Batch, Passes
from calsweep.errors import InputError, counted
from calsweep.fit.calibrators import Calibrators
from calsweep.keys import Keys, Role, as_index, map_arrays, take
from calsweep.keys.counts import Largest
from calsweep.keys.slices import Slicing
from calsweep.lazy import Tensor
from calsweep.monitor import Monitor
from calsweep.plan import LevelLimits, Plan
from calsweep.read.columns import Codes, Indices, Mask
from calsweep.read.source import Source
from calsweep.score import PerRow, ScoredBatch, Scorer
from calsweep.summary import Sizes, SlicingSummary, Summary
from calsweep.summary.classes import ClassSums
from calsweep.summary.far import FarLabels
from calsweep.summary.levels import Histogram, MergedLevels, merged_warning
from calsweep.summary.rows import NONE, Calibrator, Rows, Scored
from calsweep.summary.sums import BatchSums, on_host
from calsweep.transfer import fetch

_UNLABELLED = Role.UNSCORED, Role.UNLABELLED


def summarise(
    plan: Plan,
    passes: Passes,
    fits: Calibrators | None,
    per_row: Sequence[PerRow],
    monitor: Monitor,
) -> Summary | None:
    """Only the first rank gets it."""
    summary = fold_summary(plan, passes, fits, per_row)
    if plan.source.ranks.rank:
        return None
    passes.check_classes()
    check_summary(summary, plan.source, monitor)
    monitor.warn(*passes.doubts())
    return summary


def fold_summary(
    plan: Plan, passes: Passes, fits: Calibrators | None, per_row: Sequence[PerRow] = ()
) -> Summary:
    roles = [Role.EVALUATED, *(_UNLABELLED if plan.keeps.rows else ())]
    of_batch = functools.partial(summarise_batch, plan, Scorer(plan, fits, per_row), fits)
    return passes.fold(roles, of_batch, "score", everywhere=False) or Summary({}, [], 0, 0, {})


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


def summarise_batch(plan: Plan, scorer: Scorer, fits: Calibrators | None, batch: Batch) -> Summary:
    scored, keys, keeps = scorer.score(batch), batch.keys, plan.keeps
    is_evaluated = is_due = keys.has_role(Role.EVALUATED)
    # Rows are tallied before they are known to be valid, so that a GPU is waited for only once.
    scored, tallied = fetch((scored, _tally(plan, keys, scored, is_evaluated)))
    scored = scorer.with_levels(scored)
    if keeps.unlabelled:  # an abstention may have no prediction either
        is_due = is_evaluated | (keys.has_role(*keeps.unlabelled) & keys.answered)
    valid = batch.valid_rows(scored.invalid, is_due)
    dropped, in_all = (int(np.count_nonzero(~valid & rows)) for rows in (is_evaluated, is_due))
    summary = Summary({}, [], dropped, in_all - dropped, {})
    if keeps.rows:
        notes = {n: v for note in keeps.notes for n, v in note(plan, fits, batch).items()}
        rows = keys, _on_host(scored.scores), valid & is_due, _on_host(notes), np.arange(len(keys))
        summary.rows.append(Rows(*rows, batch.columns()))
    if dropped:
        tallied = _tally(plan, keys, scored, valid & is_evaluated)
    if tallied:
        _sum_by_slice(summary, plan, keys, scored, tallied)
    return summary


class _Tallied(NamedTuple):
    """The rows of a batch that count, and the sums that their device has made of them."""

    rows: slice | Indices
    buckets: Codes
    places: dict[int, Codes]  # by slicing: each row's slice·buckets + bucket
    tables: dict[tuple[int, str, Calibrator | None], Tensor | None]


def _tally(plan: Plan, keys: Keys, scored: ScoredBatch, chosen: Mask) -> _Tallied | None:
    if not chosen.any():
        return None
    rows, count = as_index(chosen), plan.bootstrap.buckets
    keys, scores = take((keys, scored.scores), rows)
    tallied = _Tallied(rows, buckets := plan.bootstrap.buckets_of(keys.unit), {}, {})
    for slicing in plan.slicings:
        number, codes = slicing.number, keys.slice_codes(slicing.number)
        tallied.places[number] = buckets if len(slicing) == 1 else codes * np.int64(count) + buckets
    for key, sums, slicings in _declared(plan, keys, scores):
        for slicing in slicings:
            places = tallied.places[slicing.number]
            tallied.tables[slicing.number, *key] = sums.table(places, len(slicing) * count)
    return tallied


def _declared(
    plan: Plan, keys: Keys, scores: dict[Calibrator, Scored]
) -> Iterator[tuple[tuple[str, Calibrator | None], BatchSums, list[Slicing]]]:
    """The sums that the plan keeps, each with the slicings that it keeps them under."""
    for (name, calibrator), summed in () if plan.bootstrap.is_exact else plan.keeps.sums.items():
        sums = BatchSums(summed, keys, summed.columns_of(keys, calibrator and scores[calibrator]))
        yield (name, calibrator), sums, plan.slicings[: 1 if summed.only_wholes else None]


def _sum_by_slice(
    summary: Summary, plan: Plan, keys: Keys, scored: ScoredBatch, tallied: _Tallied
) -> None:
    (rows, buckets, places_by, tables), bootstrap, keeps = tallied, plan.bootstrap, plan.keeps
    (keys, scores), count = take((keys, scored.scores), rows), bootstrap.buckets
    by_unit = bootstrap.clustered and not bootstrap.is_exact
    slicings: list[tuple[SlicingSummary, Codes, Codes, int]] = []
    for slicing in plan.slicings:
        codes, size = keys.slice_codes(slicing.number), len(slicing)
        part = summary.slicings[slicing.number] = SlicingSummary(
            Sizes.of(keys, codes, size, by_unit)
        )
        if not plan.config.data.id:  # an example's classes are all in one batch
            part.sizes.close_units()
        slicings.append((part, codes, places_by[slicing.number], size))

    for key, declared, under in _declared(plan, keys, scores):
        for number, (part, _, places, size) in enumerate(slicings[: len(under)]):
            part.sums[key] = declared.by(places, size, count, tables[number, *key])
    for calibrator in scores:
        if "nll" in plan.config.metrics:
            nll = on_host(scores[calibrator].nll)
            for part, codes, _, size in slicings:
                part.worst_nll[calibrator] = Largest.by_code(codes, size, nll)
            summary.infinite_nll[calibrator] = int(np.count_nonzero(nll == np.inf))
            if calibrator == NONE:
                summary.far = FarLabels.among(keys.row, nll)
        if keeps.class_sums and calibrator in plan.scored_calibrators:
            probabilities, slack = scored.probabilities(calibrator)[rows], plan.class_edge_slack
            by_class = ClassSums(keys, probabilities, plan.widths(calibrator), slack)
            for part, codes, places, size in slicings:
                for name, sums in by_class.by(codes, places, size, count).items():
                    part.sums[name, calibrator] = sums
        if keeps.merged:
            levels = _levels(plan, keys, scores[calibrator], buckets, calibrator)
            for part, codes, _, size in slicings:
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


def _on_host(columns: Any) -> Any:
    return map_arrays(on_host, columns)


def check_summary(summary: Summary, source: Source, monitor: Monitor) -> None:
    if not summary.slicings:
        raise InputError(
            f"{source.name}: no rows are left to evaluate, as all {summary.dropped:,} are "
            "invalid. Run with data.invalid=error to see why."
        )
    said = {0}
    for calibrator, rows in summary.infinite_nll.items():
        if rows not in said:
            said.add(rows)
            under = "" if calibrator == NONE else f" under {calibrator.name}"
            monitor.warn(
                f"NLL{under} is infinite and has no interval: in {counted(rows, 'row')} the label "
                "has probability 0. Set data.clip, as in data.clip=1e-12, for a finite value, "
                "which then depends on that choice."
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
