"""Every metric of a slice under one calibrator, from the tallies that they declare."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

from calsweep.stats.metrics import METRICS
from calsweep.stats.metrics.attempts import ACCURACY_OF_ATTEMPTS
from calsweep.stats.metrics.estimate import Metric, MetricKey, MetricValues
from calsweep.stats.metrics.floor import BinnedRows
from calsweep.stats.metrics.separation import ByOutcome
from calsweep.stats.plan import Plan
from calsweep.stats.summary.rows import Calibrator
from calsweep.stats.tally.bins import Bins, equal_width_bins
from calsweep.stats.tally.classes import ClassBins
from calsweep.stats.tally.labels import Labels, TrueLabels
from calsweep.stats.tally.levels import Levels
from calsweep.stats.tally.means import Means
from calsweep.stats.tally.ranks import Ranking, Selection
from calsweep.stats.tally.view import SliceView

Metrics = Mapping[str, Metric[Any]]
OnBins = Callable[[Bins, MetricValues], None] | None  # given the values so far
Computation = Callable[[SliceView, Calibrator, Metrics, OnBins], MetricValues]

_FIRST = Levels, Ranking, Selection, TrueLabels, Labels, ByOutcome  # in the tables' order


def metrics_of(plan: Plan, is_whole: bool) -> dict[str, Metric[Any]]:
    """The configured metrics. A gated model's whole also gets two for the leaderboard."""
    beside = ["majority_accuracy"] * plan.has_truth + ["separation"] * plan.kind.has_confidence
    names = [*plan.config.metrics, *beside * (is_whole and plan.config.is_gated())]
    known = METRICS | {"accuracy": ACCURACY_OF_ATTEMPTS} if plan.has_attempts else METRICS
    return {name: known[name] for name in names if name in known}


def of_many_slices(
    part: SliceView, calibrator: Calibrator, metrics: Metrics, on_bins: OnBins = None
) -> MetricValues:
    """The metrics that can be computed for many slices at once: means and equal-width bins."""

    def tallies() -> Iterator[Any]:
        if _needs(metrics, Means):
            yield Means(part, calibrator)
        if on_bins or _needs(metrics, Bins):
            yield from equal_width_bins(part, calibrator)

    return _compute(tallies(), metrics, on_bins)


def of_one_slice(
    part: SliceView, calibrator: Calibrator, metrics: Metrics, on_bins: OnBins = None
) -> MetricValues:
    """The metrics that `of_many_slices` leaves out."""
    widths, masses = part.plan.widths(calibrator), part.plan.mass_counts

    def tallies() -> Iterator[Any]:
        if masses and (on_bins or _needs(metrics, Bins)):
            yield from Levels.of(part, calibrator).bins([], masses)
        if _needs(metrics, BinnedRows):
            levels = Levels.of(part, calibrator)
            yield from (BinnedRows(levels, binning) for binning in levels.binnings(widths, masses))
        if _needs(metrics, ClassBins) and not part.has_other_rows:
            yield from (ClassBins(part, calibrator, binning) for binning in widths)
        for kind in dict.fromkeys([*_FIRST, *(metric.tally for metric in metrics.values())]):
            if kind in (Means, Bins, BinnedRows, ClassBins) or not _needs(metrics, kind):
                continue
            if hasattr(kind, "each"):  # one for each binning
                yield from kind.each(part, calibrator)
            else:
                yield getattr(kind, "of", kind)(part, calibrator)

    return _compute(tallies(), metrics, on_bins)


def has_others(plan: Plan, metrics: Metrics) -> bool:
    """Whether `of_one_slice` has anything to do."""
    return bool(plan.mass_counts) or any(m.tally not in (Means, Bins) for m in metrics.values())


def of_slice(part: SliceView, calibrator: Calibrator, metrics: Metrics) -> MetricValues:
    return of_many_slices(part, calibrator, metrics) | of_one_slice(part, calibrator, metrics)


def _needs(metrics: Metrics, tally: type) -> bool:
    return any(metric.tally is tally for metric in metrics.values())


def _compute(tallies: Iterable[Any], metrics: Metrics, on_bins: OnBins) -> MetricValues:
    values = {}
    for tally in tallies:
        binning = getattr(tally, "binning", ())[:2]
        for name, metric in metrics.items():
            if type(tally) is metric.tally:
                values[MetricKey(name, *binning)] = metric.compute(tally)
        if on_bins and isinstance(tally, Bins):
            on_bins(tally, values)
    return values
