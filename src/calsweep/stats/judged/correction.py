"""Prediction-powered inference: PPI++ (Angelopoulos, Duchi and Zrnic 2023), centred within bins.

With f the verdict and m_b its mean over all rows of a bin, f − m_b has the mean 0 over all rows.
Its mean over the labelled ones shows their luck, and λ times that is taken off their outcomes.
"""

import numpy as np

from calsweep.core.arrays import Floats
from calsweep.stats.judged.strata import Strata, Totals
from calsweep.stats.metrics.binned import draws_of_ece
from calsweep.stats.metrics.estimate import Draws, MetricValue, draws_of_mean
from calsweep.stats.statistics.sample import FEWEST_UNITS


class Correction:
    """The corrected figures of one slice. λ and m_b stay fixed in the replicates."""

    def __init__(self, strata: Strata) -> None:
        self._strata, self._sample = strata, strata.sample
        (graded, approved, _), labelled = strata.observed, strata.observed.labelled
        self._approval = graded.mean(graded.outcome)  # m_b
        share = labelled.mean(approved.weight)
        covariance = (approved.outcome - share * labelled.outcome).sum()
        variance = (approved.weight * (1 - share)).sum()
        self._trust = float(np.clip(covariance / variance, 0, 1)) if variance > 0 else 0  # λ

    def _luck(self, totals: Totals) -> Floats:
        """Give what the verdicts show each bin's Σy/n [..., B] to be too high by."""
        graded, labelled = totals.graded, totals.labelled.weight
        of_labelled = _share(totals.approved.weight - self._approval * labelled, labelled)
        of_all = _share(graded.outcome - self._approval * graded.weight, graded.weight)
        return self._trust * (of_labelled - of_all)

    def _deltas(self, totals: Totals) -> Floats:
        """Give each bin's δ [..., B], its part of the gap."""
        return _share(totals.labelled.residual, totals.labelled.weight) + self._luck(totals)

    def _accuracy(self, totals: Totals) -> Floats:
        terms = _share(totals.labelled.outcome, totals.labelled.weight) - self._luck(totals)
        return np.asarray(terms.sum(axis=-1))

    def _outcomes(self) -> tuple[Floats, Floats]:
        """Give the least and the greatest y − λ(f − m_b) [B] that one more label could have."""
        return -self._trust * (1 - self._approval), 1 + self._trust * self._approval

    def _residuals(self) -> tuple[float, float]:
        """Give the least and the greatest residual of one more label, at least 1 in size."""
        graded, (least, most) = self._strata.observed.graded, self._outcomes()
        confidence, is_filled = graded.mean(graded.confidence), graded.weight > 0
        low = (confidence - most).min(where=is_filled, initial=-1)
        return low, (confidence - least).max(where=is_filled, initial=1)

    @property
    def _weight(self) -> Floats:
        return np.asarray(self._strata.replicates.labelled.weight.sum(axis=-1))

    def accuracy(self) -> MetricValue:
        strata, draws = self._strata, None
        if self._sample.bootstrap.resamples:
            least, most = self._outcomes()
            ends = least.min(), most.max()
            draws = draws_of_mean(
                self._accuracy(strata.replicates), self._weight, ends, self._sample
            )
        return self._value(self._accuracy(strata.observed), draws, 0)

    def gap(self) -> MetricValue:
        strata, draws = self._strata, None
        if self._sample.bootstrap.resamples:
            gaps = self._deltas(strata.replicates).sum(axis=-1)
            draws = draws_of_mean(gaps, self._weight, self._residuals(), self._sample)
        return self._value(self._deltas(strata.observed).sum(), draws, -1)

    def ece(self) -> MetricValue:
        strata, draws = self._strata, None
        delta = self._deltas(strata.observed)
        if self._sample.bootstrap.resamples:
            replicates, worst = self._deltas(strata.replicates), max(map(abs, self._residuals()))
            draws = draws_of_ece(
                delta, replicates, self._weight, self._noise(), self._sample, worst
            )
        return self._value(np.abs(delta).sum(), draws, 0)

    def _noise(self) -> Floats:
        """Draw one unit's noise [R, B] in each bin where the judge has seldom erred either way."""
        (_, approved, rejected), sample = self._strata.observed, self._sample
        errors = np.minimum(approved.weight - approved.outcome, rejected.outcome)
        is_thin = (errors < FEWEST_UNITS * sample.unit_weight) & (
            approved.weight + rejected.weight > 0
        )
        return np.asarray(
            sample.bootstrap.normals(len(errors)).T * is_thin / sample.effective_units
        )

    def _value(self, value: Floats, draws: Draws | None, least: float) -> MetricValue:
        rows = int(self._strata.counts.sum())
        return MetricValue(float(np.clip(value, least, 1)), draws, (least, 1), rows)


def _share(sums: Floats, weights: Floats) -> Floats:
    return np.asarray(sums / weights.sum(axis=-1, keepdims=True))
