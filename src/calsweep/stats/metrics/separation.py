"""How much surer a model is where it is right: the discrimination slope (Tjur 2009).

Like AUROC it measures discrimination, but it needs only sums, so every gated job computes it.
"""

import numpy as np

from calsweep.core.arrays import Floats
from calsweep.stats.metrics.estimate import Draws, Metric, phantom_weight
from calsweep.stats.plan import Plan
from calsweep.stats.statistics.statistic import Statistic

_ROUNDING = 1e-12


class ByOutcome(Statistic):
    """Sums of the confidence in the rows with each outcome."""

    name = "by outcome"

    @classmethod
    def columns(cls, plan: Plan) -> tuple[str, ...]:
        return "confidence", "outcome", "confidence_if_so"


def _difference(sums: Floats, phantom: Floats | float = 0, favours: int = 0) -> Floats:
    """Subtract the two means, with phantoms at the ends that favour the model (1) or not (0)."""
    weight, confidence, ones, of_ones = sums
    first = (of_ones + favours * phantom) / (ones + phantom)
    second = (confidence - of_ones + (1 - favours) * phantom) / (weight - ones + phantom)
    return np.asarray(first - second)


def _separation(sides: ByOutcome) -> float:
    weight, _, ones, _ = totals = sides.tally.totals[:, 0]
    return float(_difference(totals)) if 0 < ones < weight * (1 - _ROUNDING) else np.nan


def _draws(sides: ByOutcome, _: float) -> Draws:
    sums, phantom = sides.tally.resample()[:, 0], phantom_weight(sides.sample)
    plain = _difference(sums)
    wider = sides.sample.guard.widened(plain) - plain
    return Draws(plain, *(_difference(sums, phantom, favours) + wider for favours in (0, 1)))


SEPARATION = Metric(ByOutcome, _separation, _draws, bounds=(-1, 1), better="higher")
