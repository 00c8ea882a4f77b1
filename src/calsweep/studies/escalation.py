"""The lowest confidence from which the error rate is shown to be within a target.

Each candidate gets a binomial test, and the lowest that passes is taken. The tests share one level,
which controls their family-wise error rate. docs/methods.md has the formulas.
"""

import functools
import math

import numpy as np
import polars as pl

from calsweep.core.lazy import scipy

_MOST_CANDIDATES = 4096
_EXACT_ERRORS = 200  # beyond which the walk is approximated by Brownian motion
_HALVINGS, _LEAST_LEVEL = 14, 1e-4  # as a share of the chance


class Candidates:
    """Thresholds to test, from answers with the columns confidence, wrong, unit and weight."""

    def __init__(self, answers: pl.DataFrame) -> None:
        weight, so_far = pl.col("weight"), pl.col("weight").cum_sum()
        running = answers.sort("confidence", descending=True, maintain_order=True).select(
            "confidence",
            weight=so_far,
            wrong=(weight * pl.col("wrong")).cum_sum(),
            squares=(weight * (2 * so_far.over("unit") - weight)).cum_sum(),
        )
        from_each = running.unique("confidence", keep="last", maintain_order=True)
        thresholds, total, wrong, squares = (column.to_numpy() for column in from_each)
        places = np.geomspace(1, max(1, len(total)), _MOST_CANDIDATES).round().astype(int)
        chosen = np.unique(places - 1)[: len(total)]
        self._thresholds, self._rates = thresholds[chosen], (wrong / total)[chosen].clip(0, 1)
        # The effective sample size over units, as a unit's rows may be correlated.
        self._units = (total**2 / squares)[chosen]

    def lowest(self, error_rate: float, chance: float) -> float:
        """Find the lowest threshold that passes its test, or infinity if none does."""
        if not len(self._thresholds):
            return math.inf
        wrong = self._rates * self._units
        right = np.maximum(self._units - wrong, np.finfo(float).tiny)
        p_values = scipy.special.betaincc(wrong + 1, right, error_rate)
        steps = math.ceil(round(self._units.max(), 6))
        steps += -steps % 10 ** max(0, len(str(steps)) - 2)  # so that folds share their level
        # Ties leave few candidates, for which Bonferroni's level is the higher.
        level = max(shared_level(steps, error_rate, chance), chance / len(wrong))
        return float(self._thresholds[p_values <= level].min(initial=math.inf))


@functools.lru_cache(1024)
def shared_level(steps: int, rate: float, chance: float) -> float:
    """Find the highest level per test at which a Bernoulli walk passes any with up to `chance`."""
    low, high = _LEAST_LEVEL * chance, chance
    for _ in range(_HALVINGS):
        level = math.sqrt(low * high)
        low, high = (level, high) if _ever_passes(steps, rate, level) <= chance else (low, level)
    return low


def _ever_passes(steps: int, rate: float, level: float) -> float:
    """Compute the chance that a walk passes some test.

    With k errors, it can first pass only at the step n_k where BinCDF(k) falls to the level.
    The chance to be there is the sum, over the earlier such points, of passing first at that one
    and walking on. Solved for those first passes, that is a triangular system.
    """
    errors = np.arange(_EXACT_ERRORS)
    places = errors + np.ceil(scipy.special.btdtrib(errors + 1, 1 - level, rate))
    errors, places = errors[places <= steps], places[places <= steps]
    if not len(errors):
        return 0

    def binomial(count: np.ndarray, trials: np.ndarray) -> np.ndarray:
        ways = -np.log1p(trials) - scipy.special.betaln(count + 1, trials - count + 1)
        log_chance = ways + count * math.log(rate) + (trials - count) * math.log1p(-rate)
        return np.asarray(np.exp(log_chance))

    between = binomial(np.abs(errors[:, None] - errors), np.abs(places[:, None] - places))
    exact = np.linalg.solve(np.tril(between), binomial(errors, places)).sum()
    z, beyond = -scipy.special.ndtri(level), math.log(steps / places[-1])
    by_log_step = z * math.exp(-z * z / 2) / math.sqrt(8 * math.pi)
    return float(exact + by_log_step * beyond if len(errors) == _EXACT_ERRORS else exact)
