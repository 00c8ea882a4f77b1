"""Every metric of a slice under one calibrator, from the statistics that they declare."""

from collections.abc import Iterator, Mapping
from typing import Any

from calsweep.stats.metrics.baselines import Labels, TrueLabels
from calsweep.stats.metrics.classwise import ClassBins
from calsweep.stats.metrics.estimate import Metric, MetricKey, MetricValues
from calsweep.stats.metrics.floor import BinnedRows
from calsweep.stats.metrics.means import Means
from calsweep.stats.metrics.ranking import Ranking, Selection
from calsweep.stats.metrics.separation import ByOutcome
from calsweep.stats.statistics.bins import Bins
from calsweep.stats.statistics.levels import Levels
from calsweep.stats.statistics.statistic import Statistic
from calsweep.stats.statistics.view import SliceView
from calsweep.stats.summary.rows import Calibrator

Metrics = Mapping[str, Metric[Any]]

# In the order of the tables' rows. Any other statistic comes after these.
_ORDER = (
    Means,
    Bins,
    BinnedRows,
    ClassBins,
    Levels,
    Ranking,
    Selection,
    TrueLabels,
    Labels,
    ByOutcome,
)


def statistics_of(metrics: Metrics, with_bins: bool = False) -> list[type[Statistic]]:
    """List the statistics that the metrics need. The table `bins` may need one more."""
    needed = [metric.statistic for metric in metrics.values()]
    if with_bins:
        needed.append(Bins)
    return [one for one in dict.fromkeys([*_ORDER, *needed]) if one in needed]


def by_view(
    part: SliceView,
    calibrator: Calibrator,
    metrics: Metrics,
    *,
    joint: bool,
    with_bins: bool = False,
) -> Iterator[tuple[Statistic, MetricValues]]:
    """Yield the joint views of the statistics, or else their other views, each with its metrics."""
    for statistic in statistics_of(metrics, with_bins):
        views = statistic.joint_views if joint else statistic.views
        own = {name: metric for name, metric in metrics.items() if metric.statistic is statistic}
        for view in views(part, calibrator):
            binning = view.binning[:2] if view.binning else ()
            yield view, {MetricKey(name, *binning): own[name].compute(view) for name in own}


def of_slice(part: SliceView, calibrator: Calibrator, metrics: Metrics) -> MetricValues:
    """Compute all of these metrics for one slice."""
    values: MetricValues = {}
    for joint in True, False:
        for _, of_view in by_view(part, calibrator, metrics, joint=joint):
            values |= of_view
    return values
