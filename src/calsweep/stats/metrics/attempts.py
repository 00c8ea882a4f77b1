"""Accuracy where some rows abstained or went unanswered."""

import numpy as np

from calsweep.stats.metrics.estimate import Metric, MetricValue
from calsweep.stats.metrics.ratios import mean_of
from calsweep.stats.statistics.attempts import Attempts


def _share_right(attempts: Attempts) -> float:
    return float(np.average(attempts.success, weights=attempts.sample.weights))


class _Accuracy(Metric[Attempts]):
    def compute(self, view: Attempts) -> MetricValue:
        return mean_of(view.sample, view.success)


ACCURACY_OF_ATTEMPTS = _Accuracy(Attempts, _share_right, None)  # with the traits of ACCURACY
