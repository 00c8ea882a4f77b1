"""One slice's sums over the periods of a log, and how many independent rows each is worth.

Shapes: T periods, B bins and G buckets.
"""

import numpy as np

from calsweep.core.arrays import Floats

# How much counts what a variance is taken to be before it is seen: in units, and in periods.
_UNSEEN_UNITS, _UNSEEN_STEPS = 3, 2
_LEAST_VARIANCE = 1e-12  # of a row


class Series:
    def __init__(self, sums: Floats, weights: tuple[float, Floats, Floats] | None) -> None:
        """Take the sums [3, T, B, G] of the weight, c and y. Every period must have rows.

        `weights` has the least weight of a row, and each period's Σw²/Σw over its rows and over its
        units. It is None if each unit is one row of weight 1.
        """
        self.by_bucket, self.weights = sums, weights
        weight, confidence, outcome = sums.sum(axis=-1)
        self.total, self.residuals = weight.sum(axis=1), confidence - outcome
        mean = confidence / np.where(weight > 0, weight, np.inf)
        # Σ(c − y)², and what it would be for a calibrated model if that is more.
        self.squares = (outcome * (1 - mean) ** 2 + (weight - outcome) * mean**2).sum(axis=1)
        expected = (confidence * (1 - mean)).sum(axis=1) + _LEAST_VARIANCE * self.total
        self.usual_squares = np.maximum(self.squares, expected)
        # Signs [2, B]: all alike, and the lower half of the weight against the upper.
        reached = weight.sum(axis=0).cumsum()
        is_low = np.arange(len(reached)) <= np.abs(reached - reached[-1] / 2).argmin()
        self.patterns = np.array([np.ones(len(reached)), np.where(is_low, 1, -1)])


def design_effects(series: Series, tolerance: float) -> tuple[Floats, Floats]:
    """Estimate each period's design effect [T], and the variance [T] of its Σ(c − y)."""
    effect, variance = _within_periods(series)
    between = _between_periods(series, variance, tolerance) * series.total**2 / series.usual_squares
    return effect + between, variance + between * series.squares


def _within_periods(series: Series) -> tuple[Floats, Floats]:
    """Estimate both for weights and units, from the spread between buckets in the periods so far.

    Until enough outcomes of either kind have been seen, a unit's rows are taken to be all alike,
    and as heavy whatever their outcome. A period's own spread counts where it is greater.
    """
    if series.weights is None:
        return np.ones(len(series.total)), series.squares
    lightest, row_weight, unit_weight = series.weights
    weight, confidence, outcome = series.by_bucket
    shares = weight.sum(axis=1) / series.total[:, None]
    sums = np.einsum("pb,tbg->ptg", series.patterns, confidence - outcome)
    spread = np.square(sums - shares * sums.sum(axis=-1, keepdims=True)).sum(axis=-1)
    buckets = 1 / np.square(shares).sum(axis=1)
    shown = np.maximum(1 - 1 / buckets, 1e-9)  # the share of the variance that a spread shows

    if_alike = (series.squares * unit_weight * shown).cumsum()
    seen = spread.cumsum(axis=1).max(axis=0) / np.where(if_alike > 0, if_alike, np.inf)
    count = np.minimum((buckets - 1).cumsum(), (series.squares / row_weight).cumsum())
    effect = unit_weight * (count * seen + _UNSEEN_UNITS) / (count + _UNSEEN_UNITS)
    effect = np.maximum(effect, lightest)
    return effect, np.maximum(effect * series.squares, spread.max(axis=0) / shown)


def _between_periods(series: Series, variances: Floats, tolerance: float) -> Floats:
    """Estimate for each period [T], from the earlier ones, the variance of true gaps by chance.

    Steps from one period to the next show it, and a lasting change is only one of them. A standard
    deviation above the tolerance is no chance.
    """
    if not (most := tolerance**2):
        return np.zeros(len(variances))
    gaps, errors = series.patterns @ series.residuals.T / series.total, variances / series.total**2
    noise = errors[1:] + errors[:-1]
    of_steps = (np.square(np.diff(gaps)) - noise) / 2  # each estimates it, for each pattern
    precision = np.square(most / (noise + 2 * most))
    seen, steps = sums_before(precision), np.arange(len(variances))
    unseen = _UNSEEN_STEPS * np.where(seen > 0, seen / steps.clip(1), 1)
    so_far = (sums_before((precision * of_steps).T).max(axis=1) + unseen * most) / (seen + unseen)
    return np.append(most, so_far[:-1].clip(0, most))


def sums_before(terms: Floats) -> Floats:
    """Sum the terms [T, ...] before each period, and before one more: [T + 1, ...]."""
    return np.concatenate([np.zeros((1, *terms.shape[1:])), terms.cumsum(axis=0)])
