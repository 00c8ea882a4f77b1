"""The metrics that a job with data.judge corrects, and those of the judge itself."""

import dataclasses
import functools
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from calsweep.core.arrays import Floats
from calsweep.core.needs import CONFIDENCE
from calsweep.stats.judged.attempts import accuracy_of_attempts
from calsweep.stats.judged.correction import Correction
from calsweep.stats.judged.strata import JudgedBins, Strata, Totals, first_bins, stratum
from calsweep.stats.metrics.binned import ECE
from calsweep.stats.metrics.estimate import Draws, Metric, MetricValue, draws_of_mean
from calsweep.stats.metrics.means import ACCURACY, GAP, MEAN_CONFIDENCE, Means
from calsweep.stats.statistics.bins import Bins
from calsweep.stats.statistics.statistic import Statistic
from calsweep.stats.statistics.view import SliceView
from calsweep.stats.summary import ALL
from calsweep.stats.summary.rows import Calibrator


class Judged(Statistic):
    """One slice under one calibrator."""

    def __init__(self, part: SliceView, calibrator: Calibrator) -> None:
        self.sample, self._part, self._calibrator = part.sample, part, calibrator
        self.strata = Strata.of(part, calibrator)

    def accuracy(self) -> MetricValue:
        if self._part.plan.has_attempts:
            return accuracy_of_attempts(self._part.attempted, self._calibrator)
        return Correction(self.strata).accuracy()

    def confidence(self) -> MetricValue:
        graded = stratum(self._part, ALL)
        assert graded
        mean = MEAN_CONFIDENCE.compute(Means(graded, self._calibrator))
        return mean._replace(rows=int(graded.sample.rows))

    def gap(self) -> MetricValue:
        return Correction(first_bins(self._part, self._calibrator)).gap()

    def labels_saved(self) -> float:
        """Estimate how many more labels would give as narrow an interval with no judge."""
        part, labels = self._part, int(self.sample.rows)
        means = Means(part, self._calibrator)
        if CONFIDENCE in part.plan.lacks(part.slice.model, self._calibrator):
            alone, corrected = ACCURACY.compute(means), Correction(self.strata).accuracy()
        else:
            alone, corrected = GAP.compute(means), self.gap()
        if not (alone.draws and corrected.draws):
            return math.nan
        theirs, ours = (
            draws.low.var() + draws.high.var() for draws in (alone.draws, corrected.draws)
        )
        saved = float(f"{labels * (theirs / ours - 1):.2g}")
        return min(max(0, round(saved)), int(self.strata.counts.sum()) - labels)


def _agreement(totals: Totals) -> Floats:
    _, approved, rejected = totals
    agreeing = approved.outcome + rejected.weight - rejected.outcome
    return np.asarray((agreeing / totals.labelled.weight)[..., 0])


def _agreement_draws(judged: Judged, _: float) -> Draws:
    replicates = judged.strata.replicates
    weight = replicates.labelled.weight[..., 0]
    return draws_of_mean(_agreement(replicates), weight, (0, 1), judged.sample)


_count = functools.partial(Metric, Judged, draws=None, needs=(), is_compared=False, is_gated=False)

OF_THE_JUDGE: dict[str, Metric[Any]] = {
    "judge_agreement": Metric(
        Judged,
        lambda judged: _agreement(judged.strata.observed),
        _agreement_draws,
        needs=(),
        is_compared=False,
    ),
    "true_labels": _count(lambda judged: judged.sample.rows),
    "labels_saved": _count(Judged.labels_saved),
}


@dataclass(frozen=True)
class _Corrected(Metric[Any]):
    """A metric with the traits of a plain one, and a function that gives its value and draws."""

    corrected: Callable[[Any], MetricValue] = dataclasses.field(kw_only=True)

    @classmethod
    def of(
        cls, plain: Metric[Any], statistic: type[Statistic], corrected: Callable[[Any], MetricValue]
    ) -> Self:
        members: dict[str, Any] = vars(plain) | {"statistic": statistic}
        return cls(**members, corrected=corrected)

    def compute(self, view: Any) -> MetricValue:
        return self.corrected(view)


def _ece(view: Strata | Bins) -> MetricValue:
    return ECE.compute(view) if isinstance(view, Bins) else Correction(view).ece()


CORRECTED: dict[str, Metric[Any]] = {
    "accuracy": _Corrected.of(ACCURACY, Judged, Judged.accuracy),
    "confidence": _Corrected.of(MEAN_CONFIDENCE, Judged, Judged.confidence),
    "gap": _Corrected.of(GAP, Judged, Judged.gap),
    "ece": _Corrected.of(ECE, JudgedBins, _ece),
}
