"""Logs that gain rows every day."""

from typing import Any, NamedTuple

import numpy as np
import polars as pl

from common.trials import DESIGNS, answers

MONITOR = ["studies=monitor", "data.time=day"]
FIRST_DAY = np.datetime64("2026-01-01")
SPAN = 0.5, 0.9  # of the confidences, which leaves room for a day's shift


class Log(NamedTuple):
    design: str = "plain"  # of DESIGNS
    rows: int = 200  # a day
    slices: int = 1
    spread: float = 0  # the standard deviation of a shift of accuracy that a day's rows share

    @property
    def settings(self) -> list[str]:
        return [*DESIGNS[self.design].settings, *(["slices=topic"] if self.slices > 1 else [])]

    def draw(self, rng: np.random.Generator, days: int, gap: Any) -> pl.DataFrame:
        """Draw rows in the order of their days. `gap` may be a function of the day and slice."""
        day, place = np.divmod(np.arange(days * self.rows), self.rows)
        unit = day * self.rows + place // DESIGNS[self.design].rows_a_unit
        topic = unit % self.slices
        gaps = (gap(day, topic) if callable(gap) else gap) + rng.normal(0, self.spread, days)[day]
        return answers(rng, unit, gaps, SPAN, day=FIRST_DAY + day, topic=topic)


def clicks(rng: np.random.Generator, rows: int, slope: float = 1, times: Any = 1) -> pl.DataFrame:
    """Draw a click model's rows, with a mean prediction of 0.3% and 1.3% in its top tenth.

    The true log-odds have this `slope` in the predicted ones, and about the same mean rate.
    """
    centre, spread = -6.3, 1.05
    odds = rng.normal(centre, spread, rows)
    true = centre + slope * (odds - centre) + spread**2 * (1 - slope**2) / 2
    label = rng.random(rows) < times / (1 + np.exp(-true))
    return pl.DataFrame({"probs": 1 / (1 + np.exp(-odds)), "label": label})
