"""A metric: how much less often than promised the central 80% interval holds the outcome."""

from calsweep.core.needs import Offer
from calsweep.stats.metrics import METRICS
from calsweep.stats.metrics.estimate import Metric, draws_of_mean
from calsweep.stats.statistics.statistic import Statistic


class Misses(Statistic):
    name = "misses"

    @classmethod
    def columns(cls, plan):
        return ("misses",)

    @staticmethod
    def per_row(plan, batch, scored, calibrator, learned):
        pit = scored.scores[calibrator].column("pit")
        return {"misses": (pit - 0.5).abs() > 0.4}


def value(misses):
    weight, missed = misses.tally.totals[:, 0]
    return missed / weight - 0.2


def draws(misses, _):
    weight, missed = misses.tally.resample()[:, 0]
    return draws_of_mean(missed / weight - 0.2, weight, (-0.2, 0.8), misses.sample)


METRICS["coverage_gap"] = Metric(
    Misses,
    value,
    draws,
    bounds=(-0.2, 0.8),
    needs=(Offer("a forecast's distribution"),),
    better="zero",
    is_signed=True,
)
