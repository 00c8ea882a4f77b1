"""The pass that scores the evaluated rows, and keeps of them what the plan asks for."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from calsweep.calibrate.calibrators import Calibrators
from calsweep.calibrate.score import Scorer
from calsweep.core.arrays import Indices, Mask, fetch, map_arrays
from calsweep.core.errors import InputError, counted
from calsweep.core.fold import added
from calsweep.core.monitor import Monitor
from calsweep.data.batch import Batch
from calsweep.data.keys import Role
from calsweep.data.keys.judged import GRADED
from calsweep.data.passes import Passes
from calsweep.engine.confident_errors import errors_to_keep
from calsweep.engine.judged_sums import JudgedSums
from calsweep.engine.partial import Partial
from calsweep.engine.period_sums import PeriodSums
from calsweep.engine.score_sums import ScoreSums
from calsweep.engine.unit_accuracy import scores_by_unit
from calsweep.stats.account import fates_of_part
from calsweep.stats.plan import Plan
from calsweep.stats.summary import ALL, Sizes, Summary
from calsweep.stats.summary.levels import merged_warning
from calsweep.stats.summary.rows import NONE, Rows, ScoredBatch
from calsweep.stats.summary.sums import on_host
from calsweep.stats.unit_sizes import count_units, count_units_of_periods
from calsweep.studies import STUDIES

_UNLABELLED = Role.UNSCORED, Role.UNLABELLED


def summarise(
    plan: Plan,
    passes: Passes,
    fits: Calibrators | None,
    learned: Mapping[str, Any],
    earlier: Sequence[Partial],
) -> Summary:
    """Score the evaluated rows and return their summary, which is whole only on the first rank.

    `learned` has what each study has learned after the fit. The summaries of this rank's `earlier`
    rows are added.
    """
    if plan.source.is_part and plan.has_attempts:
        raise InputError(
            "This state has only sums, which cannot take rows that abstained or went "
            "unanswered. Give all batches to a new Accumulator."
        )
    summariser = Summariser(plan, fits, learned)
    roles = GRADED if plan.has_judge else (Role.EVALUATED,)
    summary = passes.fold(
        [Role.EVALUATED, *_UNLABELLED] if plan.keeps.rows else roles,
        summariser.of_batch,
        "score",
        everywhere=False,
        in_place=summariser.is_fused or not summariser.takes_all,
        rest=summariser.rest,
    )
    summary = summary or Summary()
    if plan.periods:
        summary = _with_all_periods(plan, passes, Summariser(plan, fits, learned), summary)
    if plan.bootstrap.clustered or plan.is_weighted:
        _count_units(plan, passes, (Role.EVALUATED,), summary)
        if plan.has_judge:
            _count_units(plan, passes, GRADED, summary.strata.get(ALL) or Summary())
        passes.release()
    if plan.source.is_part:
        summary = added(fates_of_part(plan, passes), added(scores_by_unit(plan, passes), summary))
        ours = functools.reduce(added, (part.summary_in(plan) for part in earlier), None)
        summary = added(
            plan.source.ranks.total(ours, "the earlier rows", everywhere=False), summary
        )
    return summary


def _with_all_periods(
    plan: Plan, passes: Passes, summariser: "Summariser", summary: Summary
) -> Summary:
    """Add the periods that are only shown, those of the whole models, and the periods' units."""
    assert plan.periods
    if passes.census.rows[Role.SHOWN]:
        shown = passes.fold(
            [Role.SHOWN],
            summariser.of_shown,
            "periods",
            everywhere=False,
            rest=summariser.rest_of_periods,
        )
        summary = added(summary, shown or Summary())
    by_period = summary.periods or Summary()
    if by_period.slicings and len(plan.slicings) > 1:
        by_period.slicings = {0: plan.periods.of_models(by_period.slicings[1])} | by_period.slicings
    if plan.bootstrap.clustered or plan.is_weighted:
        has_dropped = plan.source.ranks.total(by_period.dropped, "the dropped rows")
        count_units_of_periods(plan, passes, by_period, _valid_rows if has_dropped else None)
    return summary


def _count_units(plan: Plan, passes: Passes, roles: tuple[Role, ...], summary: Summary) -> None:
    has_dropped = plan.source.ranks.total(summary.dropped, "the dropped rows")
    sizes = [part.sizes for part in summary.slicings.values()]
    sizes = sizes or [Sizes.empty(len(slicing)) for slicing in plan.slicings]
    count_units(plan, passes, roles, sizes, _valid_rows if has_dropped else None)


def _valid_rows(batch: Batch) -> Mask:
    return batch.valid_rows(batch.stated_scores().invalid)


def stated_fit_rows(plan: Plan, passes: Passes) -> Rows | None:
    """Collect the valid fit rows with their uncalibrated scores; None on ranks other than 0."""
    scorer = Scorer(plan, None)

    def of_batch(batch: Batch) -> list[Rows]:
        scores, invalid, *_ = scorer.with_levels(fetch(scorer.score(batch)))
        valid = batch.valid_rows(invalid)
        rows = Rows(batch.keys, _on_host({NONE: scores[NONE]}), valid, {}, np.arange(len(valid)))
        return [rows[valid]]

    parts = passes.fold([plan.fit_role], of_batch, "fit rows", again=True, everywhere=False)
    return None if plan.source.ranks.rank else Rows.joined(parts)


class Summariser:
    """Makes the summary of each batch."""

    def __init__(self, plan: Plan, fits: Calibrators | None, learned: Mapping[str, Any]) -> None:
        self._plan, self._fits, self._scorer = plan, fits, Scorer(plan, fits, learned)
        rows = int(plan.evaluated.census.rows[Role.EVALUATED])
        self._sums = ScoreSums(plan, self._scorer, rows, errors_to_keep(plan))
        self._judged = JudgedSums(plan, fits) if plan.has_judge else None
        self._others = list(dict.fromkeys(s.of_batch for s in plan.keeps.statistics if s.of_batch))
        self._needs_rows = bool(plan.keeps.rows or self._others)
        self._periods = PeriodSums(plan, self._scorer) if plan.periods else None
        self.is_fused = self._sums.is_fused and not self._needs_rows
        self.is_fused &= not self._periods or self._periods.is_beside_the_rows
        self.takes_all = plan.keeps.rows or not plan.has_judge  # or only the rows with a label

    def of_batch(self, batch: Batch) -> Summary | None:
        """Summarise a batch. It gives None if all of the sums stay on the card."""
        ours: Batch | None = batch
        if not self.takes_all:
            ours = batch.narrowed(lambda keys: keys.has_role(Role.EVALUATED))
        summary = self._of_own(ours) if ours else None
        return added(summary, self._judged.of_batch(batch) if self._judged else None)

    def of_shown(self, batch: Batch) -> Summary | None:
        """Summarise rows that count only in the figures of their periods."""
        assert self._periods
        scored = self._scorer.score(batch)
        return self._periods.of_scores(
            batch, self._sums.stacked(batch, scored), scored.invalid, None
        )

    def rest(self) -> Summary | None:
        own = added(self._sums.rest(), self.rest_of_periods())
        return added(own, self._judged.rest() if self._judged else None)

    def rest_of_periods(self) -> Summary | None:
        return self._periods.rest() if self._periods else None

    def _of_own(self, batch: Batch) -> Summary | None:
        periods = self._periods
        if self.is_fused:
            rest = periods.of_predictions(batch) if periods else None
            return added(self._sums.of_predictions(batch), rest)
        scored = self._scorer.score(batch)
        is_evaluated = batch.compact.has_role(Role.EVALUATED)
        stacked = self._sums.stacked(batch, scored)
        rest = self._of_rows(batch, scored, is_evaluated) if self._needs_rows else None
        if periods:
            chosen = None if is_evaluated.all() else batch.send(is_evaluated)
            rest = added(rest, periods.of_scores(batch, stacked, scored.invalid, chosen))
        return added(self._sums.of_scores(batch, scored, is_evaluated, stacked), rest)

    def _of_rows(self, batch: Batch, scored: ScoredBatch, is_evaluated: Mask) -> Summary:
        """Fetch the scores, for the rows that are kept and for what is no sum of columns."""
        plan, keys = self._plan, batch.keys
        scored = self._scorer.with_levels(fetch(scored))
        is_due = is_evaluated
        if plan.unlabelled_roles:  # an abstention may have no prediction either
            is_due = is_evaluated | (keys.has_role(*plan.unlabelled_roles) & keys.has_answer)
        valid = batch.valid_rows(scored.invalid, is_due)
        summary = Summary(dropped_unlabelled=int(np.count_nonzero(~valid & is_due & ~is_evaluated)))
        if plan.keeps.rows:
            notes: dict[str, Any] = {}
            for name in plan.studies:
                notes |= STUDIES[name].annotate(plan, self._fits, batch)
            scores, notes = _on_host(scored.scores), _on_host(notes)
            places = _places(len(keys))
            summary.rows = [Rows(keys, scores, valid & is_due, notes, places, batch.columns())]
        chosen = valid & is_evaluated
        if chosen.any():
            for of_batch in self._others:
                summary = added(summary, of_batch(plan, keys, scored, chosen))
        return summary


@functools.lru_cache(2)
def _places(rows: int) -> Indices:
    """Number the rows. Batches share this, as fresh memory costs more than the scores in it."""
    return np.arange(rows)


def _on_host(columns: Any) -> Any:
    return map_arrays(on_host, columns)


def check_summary(summary: Summary, plan: Plan, monitor: Monitor) -> None:
    """Refuse a summary with no rows, and warn of what makes its figures doubtful."""
    if not (summary.slicings and summary.slicings[0].sizes.rows.any()):
        raise InputError(
            f"{plan.source.name}: no rows are left to evaluate, as all {summary.dropped:,} are "
            "invalid. Run with data.invalid=error to see why."
        )
    monitor.warn(*summary.warnings)
    # A stated confidence of 100% that is wrong is ordinary. A label that a vector rules out is not.
    rows = summary.infinite_nll.get(NONE)
    if rows and plan.kind.is_vector:
        monitor.warn(
            f"In {counted(rows, 'row')} the label has probability 0, so NLL is infinite, and the "
            "temperature is fitted without such rows. Set data.clip, as in data.clip=1e-12, for a "
            "finite value, which then depends on that choice."
        )
    if summary.far:
        monitor.warn(summary.far.warning(plan.source))
    if (dropped := summary.dropped_unlabelled) and not plan.has_judge:
        monitor.warn(f"Dropped {counted(dropped, 'invalid row')} without a label.")
    merged = [levels for part in summary.slicings.values() for levels in part.levels.values()]
    if share := max((levels.fine.largest_merged_share() for levels in merged), default=0):
        monitor.warn(merged_warning("Rank metrics, tails and equal-mass bins", share))
