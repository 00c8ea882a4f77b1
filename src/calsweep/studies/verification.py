"""Whether checking depends on confidence, and the metrics corrected for who was checked."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from calsweep.core.arrays import Floats, Mask, Units
from calsweep.core.errors import InputError, require
from calsweep.core.lazy import cpu, scipy
from calsweep.core.monitor import Monitor
from calsweep.core.needs import CONFIDENCE, PLAIN_ANSWER, Fate, Keep, Needs, Traits
from calsweep.core.settings import Config
from calsweep.data.keys.slices import slices_of
from calsweep.gate.rules import WORSE_BY, Rule, has_margins, rules_of
from calsweep.stats.metrics import METRICS, by_cell, compute
from calsweep.stats.metrics.by_cell import CellMeans
from calsweep.stats.metrics.estimate import Draws, MetricKey, MetricValue, MetricValues
from calsweep.stats.metrics.ratios import UNDEFINED, mean_of
from calsweep.stats.plan import Plan
from calsweep.stats.statistics.view import SliceView, SummaryView
from calsweep.stats.summary.rows import NONE, Calibrator
from calsweep.studies.propensities import Propensities
from calsweep.studies.study import Column, Measured, Study, reweighted, setting

# The range of what a row that was never verified can add to each metric, per unit of weight.
_UNSEEN = {
    "accuracy": (0, 1),
    "confidence": (0, 1),
    "gap": (-1, 1),
    "brier": (0, 2),
    "ece": (-1, 1),
}
_MOST_BINS = 100
_MOST_GROUPS, _FEWEST_EXPECTED, _BUCKETS = 10, 10, 1 << 16


def _weighted(name: str) -> Traits:
    """Give the traits of a metric once it is corrected for who was checked."""
    plain = METRICS[name]
    return Traits(
        better="higher" if name == "accuracy" else None,
        is_signed=plain.is_signed,
        is_gated=name in _UNSEEN,
        is_ece=plain.is_ece,
        of_calibration=plain.of_calibration,
        counts=(Fate.UNLABELLED, *plain.counts),
    )


class Verification(Study):
    name = "verification"

    @dataclass(frozen=True)
    class Settings:
        bins: int = setting(20, "equal-width bins of confidence, for shares and propensities")

    columns: ClassVar = {
        "propensity": Column(
            "auto", "each row's chance of being verified, also under data.judge", "number"
        )
    }
    metrics: ClassVar = {
        "verified_share": Traits(better="higher", counts=(Fate.UNLABELLED,)),
        "verification_bias": Traits(is_signed=True, counts=(Fate.UNLABELLED,)),
        "never_verified_share": Traits(counts=(Fate.UNLABELLED,)),
        **{f"weighted_{name}": _weighted(name) for name in METRICS},
    }
    highlights = "verification_p", "weighted_accuracy", "weighted_gap", "weighted_ece"

    @classmethod
    def needs(cls, config: Config) -> Needs:
        epsilon, gated = config.gate.epsilon, {rule.metric for rule in rules_of(config.gate)}
        if epsilon is not None:
            gated.add("weighted_ece")
        return Needs(
            offers=(CONFIDENCE, *PLAIN_ANSWER),
            keep=Keep.ROWS,
            reads=("propensity",),
            unlabelled=True,
            propensity_bins=cls.settings_in(config).bins,
            rules=() if epsilon is None else ({"metric": "weighted_ece", "max": epsilon},),
            metrics=tuple(name for name in _UNSEEN if f"weighted_{name}" in gated),
        )

    @classmethod
    def check_settings(cls, config: Config) -> None:
        bins = cls.settings_in(config).bins
        require(1 <= bins <= _MOST_BINS, "verification.bins", f"be from 1 to {_MOST_BINS}")
        if has_margins(rules_of(config.gate)):
            raise InputError(
                f"{WORSE_BY} does not go with the study verification: it would judge the verified "
                "rows alone, which can hide a loss. Give a weighted metric a bound, as in "
                "{metric: weighted_accuracy, min: 0.8}."
            )

    def __init__(self, summary: SummaryView, monitor: Monitor) -> None:
        super().__init__(summary, monitor)
        found = Propensities(self)
        self._rows, self._binning, self._bins = found.rows, found.binning, found.bins
        keys, weight, self._is_verified = self._rows.keys, self._rows.weights, self._rows.is_scored
        self._confidence, self._is_unseen = self._rows.scores[NONE].confidence, found.is_unseen
        self._name_unseen(found.by_cell(weight * self._is_unseen), found.by_cell(weight))
        self._unseen = {
            where: np.average(self._is_unseen[members], weights=weight[members])
            for where, members in slices_of(keys, self.plan.slicings)
        }
        self._corrected = found.weights[self._is_verified]
        self.stands_for = np.ones(len(summary.all_rows))
        self.stands_for[found.is_chosen] = found.weights / weight

    @classmethod
    def judged_by(cls, plan: Plan, rules: list[Rule]) -> list[Rule]:
        """Judge the weighted metrics. On rows that were picked by their confidence, a plain one
        could pass a bad model."""
        return [
            rule._replace(metric=f"weighted_{rule.metric}") if rule.metric in METRICS else rule
            for rule in rules
        ]

    def _name_unseen(self, unseen: Floats, totals: Floats) -> None:
        edges = self._binning.edges
        for model in np.flatnonzero(unseen.any(axis=1)).tolist():
            # Empty bins between two unseen ones do not part them.
            filled = np.flatnonzero(totals[model])
            changes = np.diff(unseen[model, filled] > 0, prepend=False, append=False)
            ranges = " and ".join(
                f"{edges[filled[first]]:g} to {edges[filled[stop - 1] + 1]:g}"
                for first, stop in np.flatnonzero(changes).reshape(-1, 2)
            )
            self.monitor.warn(
                f"{unseen[model].sum() / totals[model].sum():.1%} of the rows"
                f"{self.plan.models.describe(model)}, with a confidence from {ranges}, were never "
                "verified. Weighted metrics are of the rest. `calsweep audit` draws a fair sample."
            )

    def compute(self, part: SliceView, calibrator: Calibrator) -> MetricValues:
        weighted = part.with_rows(reweighted(part.rows, self._corrected[part.rows.index]))
        values = {}
        for key, value in compute.of_slice(weighted, calibrator, self.plan.metrics).items():
            widened = _allowing_for(self._unseen[part.slice], key.metric, value)
            values[key._replace(metric=f"weighted_{key.metric}")] = widened
        return values

    def conclude(self) -> Iterator[Measured]:
        yield from self.by_slice(self._rows, self._of_checking, only=NONE)

    def _of_checking(self, part: SliceView, _: Calibrator) -> MetricValues:
        sample, rows = part.row_sample, part.rows.index
        is_verified, confidence = self._is_verified[rows], self._confidence[rows]
        bias = UNDEFINED
        if is_verified.any():
            bias = mean_of(sample, confidence, among=is_verified).minus(mean_of(sample, confidence))
        p_value = independence_p(is_verified, confidence, sample.row_units, sample.weights)
        is_unseen = self._is_unseen[rows] | ~is_verified.any()
        values = {
            MetricKey("verified_share"): mean_of(sample, is_verified),
            MetricKey("verification_p"): MetricValue(p_value),
            MetricKey("verification_bias"): bias,
            MetricKey("never_verified_share"): mean_of(sample, is_unseen),
        }
        (scheme, count, edges), bins = self._binning[:3], self._bins[rows]
        cells = CellMeans.of(sample, bins, count, is_verified)
        for at, share in by_cell.means(cells, (0, 1)).items():
            values[MetricKey("verified_share", scheme, count, float(edges[at + 1]))] = share
        return values


def _allowing_for(unseen: float, metric: str, value: MetricValue) -> MetricValue:
    """Widen the interval to hold whatever the rows that were never verified would have shown."""
    if not unseen or value.draws is None:
        return value
    if metric not in _UNSEEN:  # then only a gate allows for them
        return value.exposed(beside=unseen)
    (plain, low, high), (least, most) = value.draws, _UNSEEN[metric]
    low, high = (1 - unseen) * low + unseen * least, (1 - unseen) * high + unseen * most
    return value._replace(draws=Draws(plain, low, high))


def independence_p(
    happens: Mask, confidence: Floats, units: Units, weights: Floats | None
) -> float:
    """Test by Pearson's χ² over equal-sized groups, scaled to the variance under units and weights
    (Rao and Scott 1981). NaN if it always or never happens, or if confidence hardly varies."""
    rarer = len(np.unique(units[happens])), len(np.unique(units[~happens]))
    groups = _groups(confidence, min(_MOST_GROUPS, max(2, min(rarer) // _FEWEST_EXPECTED)))
    if not min(rarer) or not groups.any():
        return math.nan
    count = int(groups.max()) + 1
    weights = np.ones(len(units)) if weights is None else weights / weights.mean()
    rate, sizes = np.average(happens, weights=weights), np.bincount(groups, weights)
    terms = weights * (happens - rate)
    cells = cpu.hash_into(units, 0, _BUCKETS) * count + groups
    sums = np.bincount(cells, terms, _BUCKETS * count).reshape(_BUCKETS, count)
    shares = sizes / sizes.sum()
    centred = (sums - sums.sum(axis=1, keepdims=True) * shares) / np.sqrt(sizes)
    covariance = centred.T @ centred
    # A group in which it never happened shows no variance, so that of independent rows is a floor.
    squares = np.bincount(groups, weights**2) * rate * (1 - rate)
    floor = (squares * (1 - 2 * shares) + squares.sum() * shares**2) / sizes
    np.fill_diagonal(covariance, np.maximum(covariance.diagonal(), floor))
    mean, half_variance = covariance.trace(), np.square(covariance).sum()
    statistic = np.square(centred.sum(axis=0)).sum()
    return float(scipy.special.chdtrc(mean**2 / half_variance, statistic * mean / half_variance))


def _groups(confidence: Floats, most: int) -> np.ndarray:
    """Group by confidence. Ties stay together, and a group left small joins its neighbour."""
    levels, counts = np.unique(confidence, return_counts=True)
    reached, fewest = counts.cumsum(), len(confidence) / most / 4
    crossing = reached.searchsorted(np.arange(1, most) * len(confidence) / most)
    cuts, taken = [], 0
    for last in np.unique(np.append(crossing, crossing[counts[crossing] > fewest] - 1).clip(min=0)):
        if min(reached[last] - taken, reached[-1] - reached[last]) >= fewest:
            cuts.append(levels[last])
            taken = reached[last]
    return np.searchsorted(cuts, confidence)
