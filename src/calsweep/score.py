"""From a batch's predictions to a few numbers for each row and calibrator."""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from calsweep import fractional
from calsweep.batches import Batch
from calsweep.fit.calibrators import Calibrators
from calsweep.fit.maps import Calibrated, Uncalibrated, calibrate
from calsweep.kernels.interface import Scores
from calsweep.keys import Floats
from calsweep.kinds.kind import top_log_odds
from calsweep.lazy import Tensor
from calsweep.plan import Plan
from calsweep.read.columns import Indices
from calsweep.summary.levels import level_of
from calsweep.summary.rows import NONE, Calibrator, Scored
from calsweep.summary.sums import on_host
from calsweep.transfer import send


class ScoredBatch(NamedTuple):
    scores: dict[Calibrator, Scored]  # always with the uncalibrated ones
    invalid: Tensor
    probabilities: Callable[[Calibrator], Tensor]  # of every class, [n, K]
    log_odds: Callable[[Calibrator, Indices], Floats]  # of some rows' confidence


PerRow = Callable[[Batch, ScoredBatch, Calibrator], dict[str, Tensor]]  # a study's own columns


class Scorer:
    def __init__(
        self, plan: Plan, fits: Calibrators | None, per_row: Sequence[PerRow] = ()
    ) -> None:
        """Without fits, it leaves out the calibrators that need one."""
        self._plan, self._per_row = plan, per_row
        others = [c for c in plan.calibrators if not c.is_identity and (fits or not c.is_fitted)]
        # Temperatures share one kernel with the uncalibrated scores.
        self._scaled = [c for c in others if c.name in ("temperature", "fixed")]
        self._mapped = {
            c: fits.by_group(c.name, plan.device) for c in others if fits and c not in self._scaled
        }
        groups = plan.models.size * max(1, len(plan.fold_names))
        fitted = fits.temperature.betas_by_group() if fits else np.ones(groups)
        betas = [np.full(groups, 1 / c.fixed_t) if c.fixed_t else fitted for c in self._scaled]
        self._betas = send(np.stack([np.ones(groups), *betas], axis=1), plan.device)

    def score(self, batch: Batch) -> ScoredBatch:
        if batch.keys.share is None:
            scored = self._score(batch, batch.labels)
        else:
            failure, scored = (self._score(batch, one) for one in fractional.both_labels(batch))
            for calibrator, success in scored.scores.items():
                sides = failure.scores[calibrator], success
                scored.scores[calibrator] = fractional.mixed_scores(
                    fractional.share_of(batch), *sides
                )
        for calibrator in self._plan.scored_calibrators:
            for columns_of in self._per_row:
                scored.scores[calibrator].of_studies.update(columns_of(batch, scored, calibrator))
        return scored

    def _score(self, batch: Batch, labels: Tensor) -> ScoredBatch:
        kind, prepared, host_groups = batch.kind, batch.prepared, self._plan.fit_groups(batch.keys)
        groups = send(host_groups, self._plan.device)
        plain, *scaled = kind.scores(prepared, labels, self._betas, groups)
        seen = functools.cache(
            lambda: Uncalibrated(kind, prepared, batch.lengths, plain.confidence)
        )
        mapped = {
            calibrator: calibrate(calibrator.name, fits, host_groups, seen())
            for calibrator, fits in self._mapped.items()
        }

        which = {NONE: 0} | {calibrator: at for at, calibrator in enumerate(self._scaled, 1)}

        def log_odds(calibrator: Calibrator, rows: Indices) -> Floats:
            if calibrator in which:
                betas = self._betas[groups[rows]]
                return on_host(kind.log_odds(prepared[rows], betas, which[calibrator]))
            logits, _, _, stated = mapped[calibrator]
            return on_host(top_log_odds(logits[rows]) if stated is None else stated[rows])

        def probabilities(calibrator: Calibrator) -> Tensor:
            if calibrator in mapped:
                return _probabilities(mapped[calibrator])
            if calibrator == NONE:
                return kind.probabilities(prepared)
            return kind.scaled_logits(prepared, self._betas[groups, which[calibrator]]).softmax(1)

        every = {NONE: plain}
        for calibrator, scores in zip(self._scaled, scaled, strict=True):
            every[calibrator] = scores._replace(correct=plain.correct)
        for calibrator, (logits, _, confidence, _) in mapped.items():
            every[calibrator] = scores = kind.scores_of(logits, labels)
            if confidence is not None:  # a curve calibrates the class that was on top before
                correct = scores.correct if kind.positive else plain.correct
                every[calibrator] = scores._replace(confidence=confidence, correct=correct)
        scored = {
            calibrator: self._scored(batch, labels, scores) for calibrator, scores in every.items()
        }
        return ScoredBatch(scored, plain.invalid, probabilities, log_odds)

    def with_levels(self, scored: ScoredBatch) -> ScoredBatch:
        """If the plan keeps them. The scores must be on the host."""
        for calibrator, scores in scored.scores.items() if self._plan.keeps.levels else ():
            knows_more = calibrator != NONE or self._plan.kind.stores_logits
            exact = functools.partial(scored.log_odds, calibrator) if knows_more else None
            level = level_of(on_host(scores.confidence), exact)
            scored.scores[calibrator] = dataclasses.replace(scores, level=level)
        return scored

    def _scored(self, batch: Batch, labels: Tensor, scores: Scores) -> Scored:
        confidence, nll, brier, correct, _ = scores
        clip = self._plan.config.data.clip
        if (among_others := batch.keys.nll_among_others) is not None:
            nll = nll + send(among_others, nll.device)
        return Scored(
            confidence,
            *batch.kind.outcomes(correct, labels),
            nll if clip is None else nll.double().clamp(max=-math.log(clip)),
            brier,
        )


def _probabilities(calibrated: Calibrated) -> Tensor:
    logits, chosen, confidence, _ = calibrated
    if chosen is None or confidence is None:
        return logits.softmax(1)
    # A curve's own value may lie on a bin's edge, which softmax would move it off.
    return logits.softmax(1).double().scatter_(1, chosen[:, None], confidence[:, None])
