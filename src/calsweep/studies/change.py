"""A detector of miscalibration that begins at some period, from each period's sums by bin.

It is the mean of two e-detectors: a Shiryaev–Roberts one for four patterns of signs, and one over
the last few periods for any pattern. "The alarm" in docs/methods.md has the formulas.

Shapes: T periods, B bins and G buckets.
"""

import math
from typing import NamedTuple

import numpy as np

from calsweep.core.arrays import Floats
from calsweep.core.lazy import scipy

_BETS = np.array([0.4, 0.2, 0.1, 0.05])  # λ, each the best for another size of change
_PENALTIES = -np.log1p(-_BETS) - _BETS  # ψ
_THRESHOLD = 1000  # about the fewest days to a false alarm, on average
_LONGEST_WINDOW, _YEAR = 64, 365
# What the variances are taken to be before they are seen: in buckets, and in pairs of periods.
_UNSEEN_BUCKETS, _UNSEEN_STEPS = 3, 2


class Series(NamedTuple):
    """One slice's weighted sums in the periods in which it has rows."""

    weight: Floats  # [T, B, G], like the next two
    confidence: Floats
    outcome: Floats
    row_weight: Floats  # [T] Σw²/Σw over its rows
    unit_weight: Floats | None  # the same over its units, unless each is one row of weight 1


class Change(NamedTuple):
    """Places among the periods of a series."""

    since: int  # the likeliest first one
    raised: int


def find_change(series: Series, tolerance: float, days: float, family: int) -> Change | None:
    """Find the first alarm, given the days of a period and how many series are watched."""
    weight, confidence, outcome = (sums.sum(axis=-1) for sums in series[:3])
    mean = confidence / np.where(weight > 0, weight, np.inf)
    squares = (outcome * (1 - mean) ** 2 + (weight - outcome) * mean**2).sum(axis=1)
    halves, total = _halves(weight.sum(axis=0)), weight.sum(axis=1)
    patterns = np.array([np.ones_like(halves), halves])
    residuals = confidence - outcome

    # Each period counts as the independent rows that it is worth.
    within = _design_effects(series, patterns, squares)
    between = _between_periods(
        patterns @ residuals.T / total, within * squares / total**2, tolerance
    )
    expected = np.maximum(squares, (confidence * (1 - mean)).sum(axis=1)) + np.finfo(float).tiny
    worth = 1 / (within + between * total**2 / expected)
    gains = _before(residuals * worth[:, None])
    costs = _before(
        np.outer(worth * total * tolerance, _BETS) + np.outer(worth * squares, _PENALTIES)
    )
    by_pattern = (gains @ np.vstack([patterns, -patterns]).T)[..., None] * _BETS - costs[:, None]

    share = min(1, days)  # of a day's chance of a false alarm
    from_any = by_pattern[1:] + np.logaddexp.accumulate(-by_pattern[:-1])
    evidence = np.logaddexp(_log_mean(from_any, (1, 2)), _over_windows(gains, costs, share))
    years = np.maximum(1, share * np.arange(1, len(total) + 1) / _YEAR)  # or time alone would do
    alarms = np.flatnonzero(evidence + math.log(share / 2) >= np.log(_THRESHOLD * family * years))
    if not len(alarms):
        return None
    stop = int(alarms[0]) + 1
    of_patterns = _log_mean(by_pattern[stop] - by_pattern[:stop], (1, 2))
    of_any = _of_any_pattern(gains[stop] - gains[:stop], costs[stop] - costs[:stop])
    return Change(int(np.logaddexp(of_patterns, of_any).argmax()), stop - 1)


def _halves(weights: Floats) -> Floats:
    """Give +1 to the bins [B] of the lower half of the weight, and −1 to the others."""
    last_low = np.abs(weights.cumsum() - weights.sum() / 2).argmin()
    return np.where(np.arange(len(weights)) <= last_low, 1.0, -1.0)


def _design_effects(series: Series, patterns: Floats, squares: Floats) -> Floats:
    """Estimate by how much weights and units multiply the variance of each period's sum [T].

    Where few buckets show it, the rows of a unit are taken to be all alike.
    """
    if series.unit_weight is None:
        return np.ones(len(squares))
    weights = series.weight.sum(axis=1)
    shares = weights / weights.sum(axis=1, keepdims=True)
    sums = np.einsum("pb,tbg->ptg", patterns, series.confidence - series.outcome)
    seen = np.square(sums - shares * sums.sum(axis=-1, keepdims=True)).sum(axis=-1).max(axis=0)
    seen /= np.where(squares > 0, squares, np.inf)
    buckets = 1 / np.square(shares).sum(axis=1)
    blend = (buckets * seen + _UNSEEN_BUCKETS * series.unit_weight) / (
        buckets - 1 + _UNSEEN_BUCKETS
    )
    return np.asarray(np.maximum(blend, series.row_weight))


def _between_periods(gaps: Floats, variances: Floats, tolerance: float) -> Floats:
    """Estimate for each period [T], from the earlier ones, how much true gaps vary by chance.

    Steps from one period to the next show that, and a lasting change is only one of them. A
    standard deviation above the tolerance is no chance. `gaps` is [patterns, T].
    """
    if not (most := tolerance**2):
        return np.zeros(len(variances))
    noise = variances[1:] + variances[:-1]
    precision = np.square(most / (noise + 2 * most))
    excess = precision * (np.square(np.diff(gaps)) - noise) / 2
    typical = _before(precision) / np.arange(len(variances)).clip(1)
    unseen = _UNSEEN_STEPS * np.where(typical > 0, typical, 1)
    so_far = (_before(excess.T).max(axis=1) + unseen * most) / (_before(precision) + unseen)
    return np.append(most, so_far[:-1].clip(0, most))


def _over_windows(gains: Floats, costs: Floats, share: float) -> Floats:
    """Sum the evidence [T] of the last 1, 2, 4 … periods, as a logarithm."""
    stops, total = np.arange(1, len(gains)), np.full(len(gains) - 1, -np.inf)
    for power in range(round(math.log2(_LONGEST_WINDOW / share)) + 1):
        starts = (stops - 2**power).clip(0)
        of_window = _of_any_pattern(gains[stops] - gains[starts], costs[stops] - costs[starts])
        total = np.logaddexp(total, of_window)
    return total


def _of_any_pattern(gains: Floats, costs: Floats) -> Floats:
    """Average the evidence of gains [T, B] over all patterns of signs, as a logarithm [T]."""
    sizes = np.abs(gains[..., None] * _BETS)
    log_cosh = sizes + np.log1p(np.exp(-2 * sizes)) - math.log(2)
    return _log_mean(log_cosh.sum(axis=1) - costs, (1,))


def _log_mean(logarithms: Floats, axes: tuple[int, ...]) -> Floats:
    count = math.prod(logarithms.shape[axis] for axis in axes)
    return np.asarray(scipy.special.logsumexp(logarithms, axes) - math.log(count))


def _before(terms: Floats) -> Floats:
    """Sum the terms [T, ...] before each period, and before one more: [T + 1, ...]."""
    return np.concatenate([np.zeros((1, *terms.shape[1:])), terms.cumsum(axis=0)])
