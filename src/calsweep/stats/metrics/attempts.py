"""Accuracy where some rows abstained or went unanswered."""

import numpy as np

from calsweep.stats.metrics.estimate import Metric, MetricValue
from calsweep.stats.metrics.ratios import mean_of
from calsweep.stats.tally.attempts import Attempts


def _share_right(attempts: Attempts) -> float:
    return float(np.average(attempts.success, weights=attempts.sample.weights))


class _Accuracy(Metric[Attempts]):
    def compute(self, tally: Attempts) -> MetricValue:
        return mean_of(tally.sample, tally.success)


ACCURACY_OF_ATTEMPTS = _Accuracy(Attempts, _share_right, None, "higher")
