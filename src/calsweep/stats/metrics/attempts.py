"""Accuracy where some rows abstained or went unanswered."""

import functools

import numpy as np

from calsweep.core.arrays import Indices
from calsweep.core.needs import OUTCOME
from calsweep.stats.metrics.estimate import Metric, MetricValue
from calsweep.stats.metrics.ratios import mean_of
from calsweep.stats.statistics.sample import RowSample
from calsweep.stats.statistics.statistic import Statistic
from calsweep.stats.statistics.view import SliceView
from calsweep.stats.summary.rows import Calibrator


class Attempts(Statistic):
    """Each attempt's success. An abstention is none, unless it is a credited hand-off.

    The plan keeps the rows wherever there are such attempts.
    """

    sample: RowSample

    def __init__(self, part: SliceView, calibrator: Calibrator) -> None:
        self._part = part = part.attempted
        plan, scored, blank = part.plan, part.rows.keys, part.blanks.keys
        credits = plan.credits_handoffs
        correct = part.scored(calibrator).correct * (scored.answered | credits)
        of_blanks = blank.successes_without_scores(plan.kind.has_classes, credits)
        self.success = np.append(correct, of_blanks)
        self.sample = part.row_sample
        if len(blank):
            weights = None if scored.weight is None else np.append(scored.weight, blank.weights)
            units = np.append(*map(part.bootstrap.units_of, (scored, blank)))
            self.sample = RowSample(part.bootstrap, units, weights)

    @functools.cached_property
    def places(self) -> Indices:
        """Where the attempts are among the summary's `all_rows`."""
        part = self._part
        return np.append(part.summary.places[part.rows.index], part.blanks.index)


def _share_right(attempts: Attempts) -> float:
    return float(np.average(attempts.success, weights=attempts.sample.weights))


class _Accuracy(Metric[Attempts]):
    def compute(self, view: Attempts) -> MetricValue:
        return mean_of(view.sample, view.success)


# It has the traits of ACCURACY.
ACCURACY_OF_ATTEMPTS = _Accuracy(Attempts, _share_right, None, needs=(OUTCOME,))
