"""The mean over classes of one-against-rest ECE (Kull and others 2019).

A row has only a few probabilities beyond the first bin. Those and its label's are summed by class,
bin and bucket. The others are in the first bin whatever the binning, and are pooled.
"""

from collections.abc import Iterable, Iterator, Sequence
from typing import Self

import numpy as np

from calsweep import kernels
from calsweep.core import limits
from calsweep.core.arrays import Codes, Floats, Mask, as_index, send, take
from calsweep.core.lazy import Tensor, torch
from calsweep.core.needs import EVERY_CLASS
from calsweep.data.keys import Keys
from calsweep.stats.binning import Binning, all_cuts
from calsweep.stats.metrics.estimate import (
    COUNTED_OUTCOMES,
    Draws,
    Metric,
    excess_of_sum,
    signs,
    stretch,
    with_phantom,
)
from calsweep.stats.plan import Plan
from calsweep.stats.statistics.statistic import Statistic
from calsweep.stats.statistics.view import SliceView
from calsweep.stats.summary import Summary
from calsweep.stats.summary.rows import Calibrator, ScoredBatch
from calsweep.stats.summary.sums import Sums, on_host

_MOST_POOLED = 1 / 16  # replicates take the pooled probabilities to vary little
_FEWEST_UNITS = 5  # with the rarer outcome in a cell, for its replicates to be trusted
_NORMALS = 512
# A cell of one row can be off by its standard deviation, and normal noise by 0.8 of it on average.
_LUMPINESS = 1.25


def _widths(plan: Plan, calibrator: Calibrator) -> list[Binning]:
    """Pick the binnings whose first bin holds all that is pooled."""
    return [binning for binning in plan.widths(calibrator) if binning.scheme == "width"]


class _ClassTerms:
    """One batch's rows, to be summed under any slicing."""

    def __init__(
        self, keys: Keys, probabilities: Tensor, binnings: Sequence[Binning], slack: float
    ) -> None:
        """Part probabilities [n, K] into large and pooled. `slack` moves the cuts for rounding."""
        cuts = all_cuts(binnings)
        least = 0.99 * min(_MOST_POOLED, 1 / max(binning.bins for binning in binnings))
        labels = send(keys.label, probabilities.device).long()
        places = (probabilities > least).scatter_(1, labels[:, None], True).nonzero().unbind(1)
        self._rows, classes = map(on_host, places)
        large = on_host(probabilities[places].double())
        self._cells = classes * (len(cuts) + 1) + (cuts + slack).searchsorted(large)
        weights = keys.weights
        residual, variance = large - (classes == keys.label[self._rows]), large * (1 - large)
        self._terms = weights[self._rows] * np.array([residual, variance])

        self._small = probabilities.to(torch.float64, copy=True)
        self._small[places] = 0
        if keys.weight is not None:
            self._small *= send(keys.weight, labels.device)[:, None]
        self._rest = np.array([weights, on_host(self._small.sum(1))])

    def by(self, codes: Codes, places: Codes, groups: int, buckets: int) -> dict[str, Sums]:
        """Sum the terms by slice. `codes` is each row's group, `places` group·buckets + bucket."""
        classes, what = self._small.shape[1], "classwise_ece: slices × classes"
        limits.enforce(groups * classes, limits.CLASS_SUMS, what, "Use fewer slices.")
        present, numbers = np.unique(codes, return_inverse=True)
        device = self._small.device
        places_there = send(numbers.astype(np.int32), device)
        pooled = kernels.for_device(device).sum_rows(self._small, places_there, len(present))
        pooled_slots = (present[:, None] + np.arange(classes) * groups).ravel()
        large = self._cells * (groups * buckets) + places[self._rows]
        return {
            "large": Sums(groups, buckets, large, self._terms),  # residual, variance
            "pooled": Sums(groups, 1, pooled_slots, on_host(pooled).reshape(1, -1)),
            "rest": Sums(groups, buckets, places.astype(np.int64), self._rest),  # weight, pooled
        }


def _class_sums(plan: Plan, keys: Keys, scored: ScoredBatch, chosen: Mask) -> Summary:
    rows, count = as_index(chosen), plan.bootstrap.buckets
    keys, summary = take(keys, rows), Summary.empty(plan.slicings)
    buckets = plan.bootstrap.buckets_of(keys.unit)
    for calibrator in plan.scored_calibrators:
        probabilities = scored.probabilities(calibrator)[rows]
        terms = _ClassTerms(keys, probabilities, _widths(plan, calibrator), plan.class_edge_slack)
        for slicing in plan.slicings:
            codes = keys.slice_codes(slicing.number)
            places = codes * np.int64(count) + buckets
            for name, sums in terms.by(codes, places, len(slicing), count).items():
                summary.slicings[slicing.number].sums[name, calibrator] = sums
    return summary


class ClassBins(Statistic):
    """Sums by class and bin. Cell k is class k's first bin, with all its pooled probabilities."""

    of_batch = _class_sums

    @classmethod
    def views(cls, part: SliceView, calibrator: Calibrator) -> Iterable[Self]:
        """Give a view for each binning; none of other rows, as no probabilities are kept."""
        widths = [] if part.has_other_rows else _widths(part.plan, calibrator)
        return (cls(part, calibrator, binning) for binning in widths)

    def __init__(self, part: SliceView, calibrator: Calibrator, binning: Binning) -> None:
        self.sample, self.binning = part.sample, binning
        group = range(part.slice.code, part.slice.code + 1)
        large, pooled = part.sums("large", calibrator), part.sums("pooled", calibrator)
        self._rest = part.sums("rest", calibrator)
        self.classes, self._group, weight = pooled.cells, group, self.sample.weight
        _, of_class, _, (sums,) = pooled.entries(group)
        self._pooled = np.bincount(of_class, sums, self.classes) / weight

        stored = all_cuts(_widths(part.plan, calibrator))
        _, cells, self._buckets, terms = large.entries(group)
        of_class, between = np.divmod(cells, len(stored) + 1)
        merged = np.append(0, binning.cuts.searchsorted(stored, "right"))
        cells = merged[between] * self.classes + of_class
        occurs = np.bincount(cells, minlength=self.classes) > 0
        occurs[: self.classes] = True
        self._cells, self._count = (occurs.cumsum() - 1)[cells], int(occurs.sum())
        self._residual, self._variance = terms / weight
        self.residuals = self._total(self._residual)

    def _total(self, terms: Floats) -> Floats:
        sums = np.bincount(self._cells, terms, self._count).astype(float)
        sums[: self.classes] += self._pooled
        return sums

    def resampled(self) -> tuple[Floats, Iterator[tuple[Floats, Floats, Floats]]]:
        """Return each replicate's weight [R], and the cells in runs, as all may not fit in memory.

        A run has means over rows: of the residual [C], of the p(1 − p) that a calibrated model's
        outcomes would have as their variance [C], and the residual's replicates [R, C].
        A replicate's pooled probability is split among the classes as the observed one is.
        """
        bootstrap = self.sample.bootstrap
        _, _, of_row, terms = self._rest.entries(self._group)
        filled, step = np.unique(of_row), bootstrap.most_cells
        listed, places, count = None, np.arange(bootstrap.buckets), bootstrap.buckets
        if len(filled) < bootstrap.buckets // 2:
            listed, places, count = filled, filled.searchsorted(places), len(filled)

        by_bucket = np.array([np.bincount(places[of_row], term, count) for term in terms], float)
        weight, rest = bootstrap.resample(by_bucket, listed) / self.sample.weight
        pooled = np.zeros(self._count)
        pooled[: self.classes] = self._pooled / (self._pooled.sum() or 1)
        variances = self._total(self._variance)

        def runs() -> Iterator[tuple[Floats, Floats, Floats]]:
            for first in range(0, self._count, step):
                run, size = slice(first, first + step), min(step, self._count - first)
                chosen = self._cells // step == first // step
                slots = (self._cells[chosen] - first) * count + places[self._buckets[chosen]]
                sums = np.bincount(slots, self._residual[chosen], size * count).astype(float)
                of_large = bootstrap.resample(sums.reshape(size, count), listed)
                replicates = of_large + pooled[run, None] * rest
                yield self.residuals[run], variances[run], (replicates / weight).T

        return weight * self.sample.weight, runs()


def _draws(bins: ClassBins, value: float) -> Draws:
    """Make draws as for ECE, over the bins of all classes. Sparse bins get normal noise."""
    sample = bins.sample
    unit = sample.unit_weight / sample.weight
    weight, runs = bins.resampled()
    plain, excess, high = np.zeros((3, len(weight)))
    for residual, variance, replicates in runs:
        errors = stretch(sample) * (replicates - residual)
        seen = errors.var(axis=0)
        thin = np.flatnonzero(seen < _FEWEST_UNITS * unit**2)
        scale = _LUMPINESS * np.sqrt(np.maximum(seen, unit * variance)[thin])
        normals = sample.bootstrap.normals(min(len(residual), _NORMALS)).T
        errors[:, thin] = scale * normals[:, thin % _NORMALS]
        excess += excess_of_sum(residual, errors) / bins.classes
        plain += np.abs(replicates).sum(axis=-1) / bins.classes
        high += replicates @ signs(residual) / bins.classes
    return Draws(plain, value - excess, with_phantom(high, weight, 2 / bins.classes, sample))


CLASSWISE_ECE = Metric(
    ClassBins,
    lambda bins: np.abs(bins.residuals).sum() / bins.classes,
    _draws,
    needs=(*COUNTED_OUTCOMES, EVERY_CLASS),
    better="lower",
    of_calibration=True,
    is_ece=True,
    fixes_signs=True,
)
