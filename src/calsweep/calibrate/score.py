"""From a batch's predictions to a few numbers for each row and calibrator."""

import dataclasses
import functools
import math
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from calsweep.calibrate import fractional
from calsweep.calibrate.calibrators import Calibrators
from calsweep.calibrate.maps import Calibrated, Uncalibrated, calibrate, picked
from calsweep.core.arrays import Floats, Indices, map_arrays, send
from calsweep.core.lazy import Tensor, cpu, torch
from calsweep.data.batch import Batch
from calsweep.data.kinds.kind import top_log_odds
from calsweep.kernels.rows import RowKeys, Scores
from calsweep.stats.plan import Plan
from calsweep.stats.summary.levels import level_of, level_of_score
from calsweep.stats.summary.rows import BEST, NONE, Calibrator, Scored, ScoredBatch
from calsweep.stats.summary.sums import on_host

_Column = Callable[[Calibrator], "Tensor"]


class Scorer:
    """Scores batches under each calibrator."""

    def __init__(
        self, plan: Plan, fits: Calibrators | None, learned: Mapping[str, Any] | None = None
    ) -> None:
        """Without fits, it leaves out the calibrators that need one. Once the studies have
        `learned`, it adds the statistics' own columns."""
        self.plan, self._learned = plan, learned or {}
        statistics = () if learned is None else plan.keeps.statistics
        self._per_row = [one.per_row for one in statistics if one.per_row]
        others = [c for c in plan.calibrators if not c.is_identity and (fits or not c.is_fitted)]
        # Temperatures share one kernel with the uncalibrated scores.
        self._scaled = [c for c in others if c.is_scaling]
        mapped = [c for c in others if not c.is_scaling and c != BEST]
        self._best = _Best(plan, fits) if fits and BEST in others else None
        self._mapped = {c: fits.by_group(c.name, plan.device) for c in mapped if fits}
        groups = plan.models.size * plan.fold_count
        fitted = fits.temperature.betas_by_group() if fits else np.ones(groups)
        betas = [np.full(groups, 1 / c.fixed_t) if c.fixed_t else fitted for c in self._scaled]
        self.betas = send(np.stack([np.ones(groups), *betas], axis=1), plan.device)
        self._which = {calibrator: at for at, calibrator in enumerate([NONE, *self._scaled])}
        apart = [*self._mapped, BEST] if self._best else self._mapped
        self.calibrators = [NONE, *self._scaled, *apart]
        # Whether one kernel gives all of the scores, and so can sum them too.
        self.is_fused = plan.kind.is_fused and not (apart or plan.is_fractional)

    def score(self, batch: Batch) -> ScoredBatch:
        observed = batch.row_keys.observed
        if observed is None or not self.plan.is_fractional:
            scored = self._score(batch, batch.row_keys)
        else:
            sides = fractional.both_labels(batch.row_keys)
            failure, scored = (self._score(batch, keys) for keys in sides)
            for calibrator, success in scored.scores.items():
                mixed = fractional.mixed_scores(observed, failure.scores[calibrator], success)
                scored.scores[calibrator] = mixed
        for calibrator in self.plan.scored_calibrators:
            if calibrator in scored.scores:
                more = scored.scores[calibrator].more
                betas = self.betas[:, self._which.get(calibrator, 0)]
                more.update(batch.kind.row_columns(batch.predictions, batch.row_keys, betas))
                for columns_of in self._per_row:
                    more.update(columns_of(self.plan, batch, scored, calibrator, self._learned))
        return scored

    def _score(self, batch: Batch, keys: RowKeys) -> ScoredBatch:
        kind, plain = batch.kind, batch.kind.score(batch.predictions, keys, self.betas)
        which = self._which
        groups = functools.cache(lambda: self.plan.fit_groups(batch.keys))
        mapped = {}
        if self._mapped:
            seen = Uncalibrated(kind, batch.prepared, batch.lengths, plain.confidence[0])
            for calibrator, fits in self._mapped.items():
                mapped[calibrator] = calibrate(calibrator.name, fits, groups(), seen)

        def log_odds(calibrator: Calibrator, rows: Indices) -> Floats:
            if calibrator in which:
                betas = self.betas.index_select(0, batch.send(groups()[rows]))
                return on_host(kind.log_odds(batch.prepared[rows], betas, which[calibrator]))
            logits, _, _, stated = mapped[calibrator]
            return on_host(top_log_odds(logits[rows]) if stated is None else stated[rows])

        def probabilities(calibrator: Calibrator) -> Tensor:
            if calibrator in mapped:
                return _probabilities(mapped[calibrator])
            if calibrator == NONE:
                return kind.probabilities(batch.prepared)
            betas = self.betas[:, which[calibrator]].index_select(0, batch.send(groups()))
            return kind.scaled_logits(batch.prepared, betas).softmax(1)

        def entropy(calibrator: Calibrator) -> Tensor:
            is_of_logits = calibrator in which and kind.stores_logits and kind.is_fused
            if is_of_logits and self.plan.device.type == "cpu":  # several times as fast
                return cpu.entropy(batch.prepared, self.betas[groups(), which[calibrator]])
            every = probabilities(calibrator)
            logs = every.clamp(min=torch.finfo(every.dtype).tiny).log_()
            return logs.mul_(every).sum(1).neg_().double()

        scored = {calibrator: self._scored(batch, plain, at) for calibrator, at in which.items()}
        for calibrator, (logits, _, confidence, _) in mapped.items():
            scores = kind.score_logits(logits, RowKeys(keys.labels), self.betas[:1, :1])
            if confidence is not None:  # a curve calibrates the class that was on top before
                top = scores if kind.positive else plain
                scores = scores._replace(confidence=confidence[None])
                scores = scores._replace(outcome=top.outcome, correct=top.correct)
            scored[calibrator] = self._scored(batch, scores, 0)
        result = ScoredBatch(scored, plain.invalid, probabilities, log_odds, entropy)
        return self._best.added_to(result, batch, keys) if self._best else result

    def with_levels(self, scored: ScoredBatch) -> ScoredBatch:
        """Add each row's sort key, which rank metrics need. The scores must be on the host."""
        if not self.plan.keeps.levels:
            return scored
        for calibrator, scores in scored.scores.items():
            knows_more = calibrator != NONE or self.plan.kind.stores_logits
            exact = functools.partial(scored.log_odds, calibrator) if knows_more else None
            if calibrator == NONE and self.plan.kind.has_only_order:
                level = level_of_score(scored.log_odds(NONE, np.arange(len(scores.confidence))))
            else:
                level = level_of(on_host(scores.confidence), exact)
            scored.scores[calibrator] = dataclasses.replace(scores, level=level)
        return scored

    def _scored(self, batch: Batch, scores: Scores, which: int) -> Scored:
        nll, clip = scores.nll[which], self.plan.kind.data.clip
        if (among_others := batch.compact.nll_among_others) is not None:
            nll = nll + batch.send(among_others)
        if clip is not None:
            nll = nll.double().clamp(max=-math.log(clip))
        confidence, brier = scores.confidence[which], scores.brier[which]
        return Scored(confidence, scores.outcome, scores.correct, nll, brier)


class _Best:
    """Scores each row under the calibrator that `best` has chosen for its group."""

    def __init__(self, plan: Plan, fits: Calibrators) -> None:
        by_group, own = fits.choices()
        self._chosen = list(dict.fromkeys(by_group))
        self._places = np.array(list(map(self._chosen.index, by_group)))
        self._scorer = Scorer(dataclasses.replace(plan, calibrators=self._chosen), own)

    def added_to(self, others: ScoredBatch, batch: Batch, keys: RowKeys) -> ScoredBatch:
        every, chosen = self._scorer._score(batch, keys), self._chosen
        which = self._places[self._scorer.plan.fit_groups(batch.keys)]
        pick = functools.partial(picked, batch.send(which))

        def either(ours: _Column, theirs: _Column) -> _Column:
            return lambda one: pick(*map(ours, chosen)) if one == BEST else theirs(one)

        def log_odds(calibrator: Calibrator, rows: Indices) -> Floats:
            if calibrator != BEST:
                return others.log_odds(calibrator, rows)
            return np.asarray(np.choose(which[rows], [every.log_odds(c, rows) for c in chosen]))

        scores = others.scores | {BEST: map_arrays(pick, *(every.scores[one] for one in chosen))}
        probabilities = either(every.probabilities, others.probabilities)
        entropy = either(every.entropy, others.entropy)
        return ScoredBatch(scores, others.invalid, probabilities, log_odds, entropy)


def _probabilities(calibrated: Calibrated) -> Tensor:
    logits, chosen, confidence, _ = calibrated
    if chosen is None or confidence is None:
        return logits.softmax(1)
    # A curve's own value may lie on a bin's edge, which softmax would move it off.
    return logits.softmax(1).double().scatter_(1, chosen[:, None], confidence[:, None])
