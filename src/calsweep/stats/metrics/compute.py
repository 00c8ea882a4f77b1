"""Every metric of a slice under one calibrator, from the statistics that they declare."""

import math
from collections.abc import Iterator, Mapping
from typing import Any

from calsweep.stats.metrics.baselines import Labels, TrueLabels
from calsweep.stats.metrics.classwise import ClassBins
from calsweep.stats.metrics.estimate import Metric, MetricKey, MetricValue, MetricValues
from calsweep.stats.metrics.floor import BinnedRows
from calsweep.stats.metrics.means import Means
from calsweep.stats.metrics.ranking import Ranking, Selection
from calsweep.stats.metrics.separation import ByOutcome
from calsweep.stats.statistics.bins import Bins
from calsweep.stats.statistics.levels import Levels
from calsweep.stats.statistics.statistic import Statistic
from calsweep.stats.statistics.view import SliceView, SummaryView
from calsweep.stats.summary.rows import Calibrator

Metrics = Mapping[str, Metric[Any]]

_FREE_OF_LABELS = "confidence", "true_labels"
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


def statistics_of(
    metrics: Metrics, diagram: type[Statistic] | None = None
) -> list[type[Statistic]]:
    """List the statistics that the metrics need, with that of the table `bins` if it is given."""
    needed = [metric.statistic for metric in metrics.values()]
    if diagram:
        needed.append(diagram)
    return [one for one in dict.fromkeys([*_ORDER, *needed]) if one in needed]


def by_view(
    part: SliceView,
    calibrator: Calibrator,
    metrics: Metrics,
    *,
    joint: bool,
    diagram: type[Statistic] | None = None,
) -> Iterator[tuple[type[Statistic], Statistic, MetricValues]]:
    """Yield each statistic's joint views, or else its other views, each with its metrics."""
    for statistic in statistics_of(metrics, diagram):
        views = statistic.joint_views if joint else statistic.views
        own = {name: metric for name, metric in metrics.items() if metric.statistic is statistic}
        for view in views(part, calibrator):
            scheme, bins = view.binning[:2] if view.binning else (None, None)
            values = {MetricKey(n, scheme, bins, view.param): own[n].compute(view) for n in own}
            yield statistic, view, trusted(part.summary, part.slice.model, values)


def trusted(summary: SummaryView, model: int, values: MetricValues) -> MetricValues:
    """Make null what rests on a model's true labels, if those are plainly no random draw."""
    if model not in summary.biased:
        return values
    return {
        key: value if key.metric in _FREE_OF_LABELS else MetricValue(math.nan, rows=value.rows)
        for key, value in values.items()
    }


def of_slice(part: SliceView, calibrator: Calibrator, metrics: Metrics) -> MetricValues:
    """Compute all of these metrics for one slice."""
    values: MetricValues = {}
    for joint in True, False:
        for _, _, of_view in by_view(part, calibrator, metrics, joint=joint):
            values |= of_view
    return values
