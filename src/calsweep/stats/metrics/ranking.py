"""Rank metrics: how well confidence sorts right rows from wrong ones.

Their levels must keep ties, and put all folds on one scale. Totals ascend in confidence.
"""

import functools
import math
from collections.abc import Callable, Iterable
from dataclasses import replace

import numpy as np

from calsweep.core.arrays import Floats, Indices
from calsweep.core.fold import fold
from calsweep.core.lazy import cpu, torch
from calsweep.core.needs import ORDER
from calsweep.data.keys.pairs import run_starts
from calsweep.data.kinds import InputKind
from calsweep.stats.binning import Ascending
from calsweep.stats.metrics.estimate import Draws, Exposure, Metric, draws_of_mean, phantom_weight
from calsweep.stats.plan import Plan
from calsweep.stats.statistics.bins import BinTotals
from calsweep.stats.statistics.levels import Levels, Points
from calsweep.stats.statistics.view import SliceView
from calsweep.stats.summary.levels import EXTREME, Level, confidence_of, level_of, level_of_score
from calsweep.stats.summary.rows import NONE, Calibrator

_DECIMALS, _FLOAT32_ROUNDING = 4, 6e-8
_ROWS_FOR_THREADS = 1 << 18


class Ranking(Levels):
    """The levels of c, against y."""

    of_top_class = False

    @classmethod
    def of(cls, part: SliceView, calibrator: Calibrator) -> "Ranking":
        kind = part.plan.kind
        is_mirrored = kind.ties_complements and (cls.of_top_class or not kind.positive)

        def levels(under: Calibrator) -> Levels:
            return answer_levels(part, under) if cls.of_top_class else Levels.of(part, under)

        if is_mirrored:
            calibrator = ranked_as(part.plan, calibrator)
        ours = levels(calibrator)
        if part.plan.fold_names and calibrator.is_fitted:
            scale = levels(NONE)
            scale = Levels.like(scale, _with_complements_tied) if is_mirrored else scale
            return cls.like(ours, functools.partial(_on_one_scale, ours.points, scale.points))
        return cls.like(ours, _with_complements_tied if is_mirrored else None)

    @classmethod
    def views(cls, part: SliceView, calibrator: Calibrator) -> Iterable["Ranking"]:
        """Give the order of the rank metrics, which `rank_by` may take from another column."""
        name = part.plan.rank_by
        if name == "confidence":
            return [cls.of(part, calibrator)]
        ours = by_uncertainty(part, calibrator, name)
        if not (part.plan.fold_names and calibrator.is_fitted):
            return [cls.like(ours)]
        scale = by_uncertainty(part, NONE, name).points
        return [cls.like(ours, functools.partial(_on_one_scale, ours.points, scale))]


class Selection(Ranking):
    """The levels of the top class's probability, against being right, whatever the target is."""

    of_top_class = True


def by_uncertainty(part: SliceView, calibrator: Calibrator, column: str) -> Levels:
    """Return the levels of a column in which higher is less sure, against being right."""
    keys, scored = part.rows.keys, part.scored(calibrator)
    level, correct = level_of_score(-scored.column(column)), scored.correct
    points = Points(level, scored.confidence, correct, correct, keys.weight, keys.fold)
    return Levels(part.row_sample, points)


def ranked_as(plan: Plan, calibrator: Calibrator) -> Calibrator:
    """Return `none` for a single temperature, which keeps the order but would round ties apart."""
    is_single = calibrator.is_scaling and not (calibrator.is_fitted and plan.fold_names)
    return NONE if is_single and plan.kind.data.clip is None else calibrator


def answer_levels(part: SliceView, calibrator: Calibrator) -> Levels:
    """Return the levels of the top class's probability, against being right."""
    kind, levels = part.plan.kind, Levels.of(part, calibrator)
    if kind.target != "positive":
        return levels

    def of_top_class(points: Points) -> Points:
        top = answer_confidence(confidence_of(points.level), kind, calibrator)
        level = np.where(np.abs(points.level) >= EXTREME, np.abs(points.level), level_of(top))
        confidence = answer_confidence(points.confidence, kind, calibrator)
        return replace(points, level=level, confidence=confidence, outcome=points.correct)

    return Levels.like(levels, of_top_class)


def answer_confidence(confidence: Floats, kind: InputKind, calibrator: Calibrator) -> Floats:
    """Return the top class's probability, whatever the target is."""
    if kind.target != "positive":
        return confidence
    top = np.maximum(confidence, 1 - confidence)
    return _as_printed(top) if kind.ties_complements and calibrator.is_identity else top


def _as_printed(confidence: Floats) -> Floats:
    """Round to four decimals where only float error is lost, so 1 − 0.07 ties with 0.93."""
    printed = confidence.round(_DECIMALS)
    is_printed = (np.abs(confidence - printed) <= _FLOAT32_ROUNDING) & (printed > 0) & (printed < 1)
    return np.where(is_printed, printed, confidence)


def _with_complements_tied(points: Points) -> Points:
    tied = level_of(_as_printed(confidence_of(points.level)))
    return replace(points, level=np.where(np.abs(points.level) >= EXTREME, points.level, tied))


def _on_one_scale(calibrated: Points, uncalibrated: Points, points: Points) -> Points:
    """Quantile-map each fold's calibrated scores onto its uncalibrated ones.

    A fold with many right rows is scored by a fit on the others, which is lower. Pooled as they
    are, the folds would be ranked against their outcomes.
    """
    placed = np.empty_like(points.level)
    folds = 1 + int(calibrated.fold.max())

    def in_order(side: Points, rows: Indices) -> tuple[Level, Floats | None, Indices]:
        level = side.level[rows]
        order = np.argsort(level)
        rows = rows[order]
        return level[order], None if side.weight is None else side.weight[rows], rows

    def place(number: int) -> None:
        ours, theirs = (np.flatnonzero(side.fold == number) for side in (calibrated, uncalibrated))
        if not len(ours):
            return
        if uncalibrated.weight is None:  # sorting values is several times as fast as sorting rows
            scale = Ascending(np.sort(uncalibrated.level[theirs]), None)
        else:
            scale = Ascending(*in_order(uncalibrated, theirs)[:2])
        level, weight, rows = in_order(calibrated, ours)
        stops = np.append(run_starts(level)[1:], len(rows))
        moved = scale.level_at(Ascending(level, weight).middles(stops))
        if points is calibrated:
            placed[rows] = moved.repeat(np.diff(stops, prepend=0))
        else:
            rows = np.flatnonzero(points.fold == number)
            placed[rows] = moved[level[stops[:-1] - 1].searchsorted(points.level[rows])]

    is_large = len(points.level) > _ROWS_FOR_THREADS
    fold([iter(range(folds))], place, min(folds, torch.get_num_threads()) if is_large else 1)
    return replace(points, level=placed, confidence=confidence_of(placed))


def zeros_of(totals: BinTotals) -> Floats:
    zeros = totals.weight - totals.outcome
    return np.maximum(zeros, 0, out=zeros)


def auroc(totals: BinTotals) -> Floats:
    """Area under the ROC curve: P(c where y = 1 > c where y = 0), ties counting half."""
    ones, zeros = totals.outcome, zeros_of(totals)
    dot = functools.partial(np.einsum, "...i,...i->...")
    pairs = dot(ones, zeros.cumsum(axis=-1)) - dot(ones, zeros) / 2
    with np.errstate(invalid="ignore"):  # undefined without both outcomes
        return np.asarray(np.minimum(pairs / (ones.sum(axis=-1) * zeros.sum(axis=-1)), 1))


def _auroc_of_rows(levels: Ranking) -> float:
    """Compute AUROC. Plain rows are counted in their order, which saves summing each level."""
    if not levels.is_plain:
        return float(auroc(levels.exact))
    ordered, ones = cpu.count_ordered_pairs(levels.packed)
    pairs = ones * (len(levels.packed) - ones)
    return ordered / pairs if pairs else np.nan


def _auroc_draws(levels: Ranking, value: float) -> Draws:
    """Make AUROC's draws. The phantom has the rarer outcome, and lies beyond every row."""
    replicates = levels.outcome_replicates
    plain = np.nan_to_num(auroc(replicates) - auroc(levels.cells)) + value
    rarer = np.minimum(replicates.outcome.sum(axis=-1), zeros_of(replicates).sum(axis=-1))
    return draws_of_mean(plain, rarer, (0, 1), levels.sample)


def missing_pairs(levels: Ranking) -> Exposure:
    """Bound the share of pairs with a missing row, by giving those rows the rarer outcome."""

    def exposure(share: float) -> float:
        ones = float(levels.cells.outcome.sum() / levels.cells.weight.sum())
        return share and share / (share + (1 - share) * min(ones, 1 - ones))

    return exposure


def aurc(weight: Floats, wrong: Floats) -> Floats:
    """The mean over rows of the error rate among those at least as confident (Geifman, Uziel and
    El-Yaniv 2019). Here the most confident come first."""
    risk = wrong.cumsum(axis=-1) / weight.cumsum(axis=-1)
    return np.asarray((weight * risk).sum(axis=-1) / weight.sum(axis=-1))


def augrc(weight: Floats, wrong: Floats) -> Floats:
    """The area, by trapezoids, under the share of all rows that is accepted and wrong (Traub and
    others 2024)."""
    total = weight.sum(axis=-1)
    return np.asarray((weight * (wrong.cumsum(axis=-1) - wrong / 2)).sum(axis=-1) / total**2)


def _area(under: Callable[[Floats, Floats], Floats]) -> Metric[Selection]:
    def descending(totals: BinTotals) -> tuple[Floats, Floats]:
        return totals.weight[..., ::-1], zeros_of(totals)[..., ::-1]

    def draws(selection: Selection, value: float) -> Draws:
        """Make the area's draws. The phantom is the most confident of all, and right or wrong."""
        weight, wrong = descending(selection.outcome_replicates)
        shift = value - under(*descending(selection.cells))
        phantom = phantom_weight(selection.sample)[:, None]
        joined = np.hstack([phantom, weight])
        low, high = (under(joined, np.hstack([phantom * is_wrong, wrong])) for is_wrong in (0, 1))
        plain = under(weight, wrong) + shift
        shift = shift + selection.sample.guard.widened(plain) - plain
        return Draws(plain, low + shift, high + shift)

    def value(levels: Selection) -> Floats:
        return under(*descending(levels.exact))

    return Metric(
        Selection, value, draws, better="lower", exposure=lambda _: at_the_top, needs=(ORDER,)
    )


def at_the_top(share: float) -> float:
    """Return what wrong rows add to AURC as the most confident, which is more than to AUGRC."""
    return share and share * (1 - math.log(share))


AUROC = Metric(
    Ranking, _auroc_of_rows, _auroc_draws, better="higher", exposure=missing_pairs, needs=(ORDER,)
)
AURC, AUGRC = _area(aurc), _area(augrc)
