"""A prediction's entropy, and the part of it in which an ensemble's members disagree, in nats."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from calsweep.core.arrays import Floats
from calsweep.core.lazy import Tensor
from calsweep.core.needs import CONFIDENCE, EVERY_CLASS, MEMBERS
from calsweep.data.batch import Batch
from calsweep.stats.metrics.estimate import Draws, Metric, draws_of_mean
from calsweep.stats.plan import Plan
from calsweep.stats.statistics.sample import replicates_first
from calsweep.stats.statistics.statistic import JointStatistic
from calsweep.stats.statistics.view import SliceView
from calsweep.stats.summary.rows import Calibrator, ScoredBatch


def _entropies(
    plan: Plan, batch: Batch, scored: ScoredBatch, calibrator: Calibrator, _: Mapping[str, Any]
) -> dict[str, Tensor]:
    entropy = scored.entropy(calibrator)
    most = batch.send(np.log(batch.classes.clip(min=1), dtype=float))
    return {"entropy": entropy, "most_entropy": most.expand(len(entropy))}


def _information(
    plan: Plan, batch: Batch, scored: ScoredBatch, calibrator: Calibrator, _: Mapping[str, Any]
) -> dict[str, Tensor]:
    return {"mutual_information": batch.information}


class Entropy(JointStatistic):
    """The sums of the entropy, and of the greatest that each row could have."""

    name = "entropy"
    per_row = _entropies

    @classmethod
    def columns(cls, plan: Plan) -> tuple[str, ...]:
        return "entropy", "most_entropy"

    def mean(self, term: int = 1) -> Floats:
        totals = self.tally.totals[..., 0]
        return np.asarray(totals[term] / totals[0])

    def most(self) -> Any:
        return self.mean(2)


class Information(Entropy):
    """The sum of the mutual information, which is of the members, and so of no calibrator."""

    name = "mutual_information"
    per_row = _information

    def __init__(self, part: SliceView, calibrator: Calibrator) -> None:
        super().__init__(part, calibrator)
        self._members = part.plan.source.members

    @classmethod
    def columns(cls, plan: Plan) -> tuple[str, ...]:
        return ("mutual_information",)

    def mean(self, term: int = 1) -> Floats:
        return super().mean(term) * (1 if self._members > 1 else math.nan)

    def most(self) -> Any:
        return math.log(self._members)


def _draws(view: Entropy, _: Floats) -> Draws:
    weight, total = replicates_first(view.tally.resample(slice(2))[..., 0, :])
    return draws_of_mean(total / weight, weight, (0, view.most()), view.sample)


def _metric(statistic: type[Entropy], **more: Any) -> Metric[Entropy]:
    return Metric(statistic, lambda view: view.mean(), _draws, (0, math.inf), is_mean=True, **more)


ENTROPY = _metric(Entropy, needs=(CONFIDENCE, EVERY_CLASS))
MUTUAL_INFORMATION = _metric(Information, needs=(CONFIDENCE, MEMBERS))
