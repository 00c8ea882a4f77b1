"""The lowest confidence from which answers are wrong no more often than promised.

Candidates are tested from the highest down, each against a Clopper–Pearson limit. Each has an equal
part of the chance of a miss, and one that passes hands its part on to the next. That bounds the
chance that any bad candidate passes (Wiens 2003), whether or not errors fall as confidence rises.
"""

import math

import numpy as np
import polars as pl

from calsweep.lazy import scipy

_CANDIDATES = 50
_NEAR_THE_TOP = 0.01, 0.005, 0.002, 0.001


class Candidates:
    def __init__(self, answers: pl.DataFrame) -> None:
        """`answers` has the columns confidence, wrong, unit and weight."""
        weight, so_far = pl.col("weight"), pl.col("weight").cum_sum()
        from_each = (
            answers.sort("confidence", descending=True, maintain_order=True)
            .select(
                "confidence",
                weight=so_far,
                wrong=(weight * pl.col("wrong")).cum_sum(),
                squares=(weight * (2 * so_far.over("unit") - weight)).cum_sum(),
            )
            .unique("confidence", keep="last", maintain_order=True)
        )
        levels, total, wrong, squares = (column.to_numpy() for column in from_each)
        shares = np.append(_NEAR_THE_TOP, np.arange(1, _CANDIDATES + 1) / _CANDIDATES)
        chosen = np.unique(total.searchsorted(shares * total[-1])) if len(total) else slice(0)
        self._levels, self._rates = levels[chosen], (wrong / total)[chosen].clip(0, 1)
        # A unit's rows may stand or fall together, so it counts as one.
        self._units = (total**2 / squares)[chosen]

    def lowest(self, error_rate: float, chance: float) -> float:
        """Infinite if no candidate passes."""
        wrong = self._rates * self._units
        right = np.maximum(self._units - wrong, np.finfo(float).tiny)
        p_values = scipy.special.betaincc(wrong + 1, right, error_rate)
        # Those that would fail with no error at all get no part. Outcomes have no say in that.
        is_tried = (1 - error_rate) ** self._units <= chance / max(1, len(wrong))
        is_tried[-1:] = True
        lowest, parts = math.inf, 0
        for level, p_value in zip(self._levels[is_tried], p_values[is_tried], strict=True):
            parts += 1
            if p_value <= chance * parts / is_tried.sum():
                lowest = float(level)
            else:
                parts = 0
        return lowest
