"""How well a score tells rows in distribution, the positives, from those outside it.

The levels rise with the score, and their outcome is being inside (Hendrycks and Gimpel 2017).
"""

import math

import numpy as np

from calsweep.core.arrays import Floats
from calsweep.stats.binning import first_to_reach
from calsweep.stats.metrics.estimate import Draws, Exposure, Metric, phantom_weight
from calsweep.stats.metrics.ranking import AUROC, Ranking, at_the_top, missing_pairs, zeros_of
from calsweep.stats.statistics.sample import replicates_first

_ACCEPTED = 0.95  # of the rows inside
_CUTS, _REACH = 128, 8  # the second in standard errors, on either side of that share


def _from_the_top(levels: Ranking) -> tuple[Floats, Floats]:
    """Give the weights inside and outside at each level, from the highest."""
    return levels.exact.outcome[::-1], zeros_of(levels.exact)[::-1]


def _in_cells(levels: Ranking, shares: Floats) -> tuple[Floats, Floats]:
    """Sum in cells that end where these shares of the rows inside are accepted, from the highest.

    It gives the weights inside and outside [1 + R, cells]: the observed ones, and replicates.
    """
    reached = _from_the_top(levels)[0].cumsum(dtype=np.longdouble)
    lowest = levels.distinct[::-1][first_to_reach(reached, shares * reached[-1])]
    tally = levels.tally_at(np.unique(lowest) - 1)
    replicates = replicates_first(tally.resample(slice(0, 3, 2)))
    weight, inside = np.concatenate([tally.totals[0:3:2, None], replicates], axis=1)[..., ::-1]
    return inside, (weight - inside).clip(min=0)


def _false_positives(levels: Ranking, accepted: float = _ACCEPTED) -> float:
    """The share of the rows outside that pass the first threshold to accept enough inside."""
    inside, outside = _from_the_top(levels)
    reached = inside.cumsum(dtype=np.longdouble)
    last = first_to_reach(reached, accepted * reached[-1])
    return float(outside[: last + 1].sum() / outside.sum())


def _false_positive_draws(levels: Ranking, _: float) -> Draws:
    """Make its draws. There are two phantoms: one inside, which moves the threshold, and one
    outside."""
    sample = levels.sample
    units = levels.exact.outcome.sum() / sample.heavy_weight
    reach = _REACH * (math.sqrt(_ACCEPTED * (1 - _ACCEPTED) / units) + 1 / units)
    shares = np.linspace(max(_ACCEPTED - reach, 1e-9), min(_ACCEPTED + reach, 1), _CUTS)
    inside, outside = (side[1:].cumsum(axis=1) for side in _in_cells(levels, shares))

    def rate(phantom: Floats | float, is_bad: bool) -> Floats:
        needed = _ACCEPTED * (inside[:, -1] + phantom) - phantom * (not is_bad)
        last = (inside[:, :-1] < needed[:, None]).sum(axis=1, keepdims=True)
        accepted = np.take_along_axis(outside, last, axis=1)[:, 0]
        return np.asarray((accepted + phantom * is_bad) / (outside[:, -1] + phantom))

    plain, phantom = rate(0, False), phantom_weight(sample)
    wider = sample.guard.widened(plain) - plain
    return Draws(plain, rate(phantom, False) + wider, rate(phantom, True) + wider)


def _missing_false_positives(levels: Ranking) -> Exposure:
    """Bound what missing rows add: as the least sure inside, and again as accepted outside."""

    def exposure(share: float) -> float:
        if not share:
            return 0
        of_a_side, rate = missing_pairs(levels)(share), _false_positives(levels)
        if of_a_side > 1 - _ACCEPTED or rate == 1:
            return 1
        rejected = (1 - _false_positives(levels, _ACCEPTED / (1 - of_a_side))) * (1 - of_a_side)
        return 1 - rejected / (1 - rate)

    return exposure


def average_precision(inside: Floats, outside: Floats) -> Floats:
    """The mean, over the rows inside, of their share among the rows that score as high."""
    accepted = (inside + outside).cumsum(axis=-1)
    precision = inside.cumsum(axis=-1) / np.where(accepted > 0, accepted, 1)
    return np.asarray((inside * precision).sum(axis=-1) / inside.sum(axis=-1))


def _precision_draws(levels: Ranking, value: float) -> Draws:
    """Make its draws. For the lower end, a phantom outside is first, and one inside last. For the
    upper end, one inside is first."""
    inside, outside = _in_cells(levels, np.arange(1, _CUTS + 1) / _CUTS)
    every = average_precision(inside, outside)
    plain, inside, outside = every[1:] + value - every[0], inside[1:], outside[1:]
    shift = levels.sample.guard.widened(plain) - every[1:]
    phantom = phantom_weight(levels.sample)[:, None]
    none = np.zeros_like(phantom)
    low = average_precision(np.hstack([none, inside, phantom]), np.hstack([phantom, outside, none]))
    high = average_precision(np.hstack([phantom, inside]), np.hstack([none, outside]))
    return Draws(plain, low + shift, high + shift)


DETECTION = {
    "ood_auroc": AUROC,
    "ood_fpr95": Metric(
        Ranking,
        _false_positives,
        _false_positive_draws,
        better="lower",
        exposure=_missing_false_positives,
    ),
    "ood_aupr": Metric(
        Ranking,
        lambda levels: average_precision(*_from_the_top(levels)),
        _precision_draws,
        better="higher",
        exposure=lambda levels: lambda share: at_the_top(missing_pairs(levels)(share)),
    ),
}
