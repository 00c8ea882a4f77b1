"""Binary scorers whose true figures are known, also after a calibrator and on dropped rows.

Each sees its own normal signal of the label. The log-odds that this warrants are stretched and
shifted before it states them. True figures are sums over a fine grid of signals.
"""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
import polars as pl
from scipy.special import expit, logit
from scipy.stats import norm

_DISTANCE = 1.5  # between the two classes' signals
_SIGNALS = np.linspace(-6, 6, 2400)
_LOG_ODDS_A_BIN = 0.05


class Scorer(NamedTuple):
    sharpness: float = 1
    shift: float = 0
    in_one_slice: float = 0  # a further shift, in the slice 0


class Truth(NamedTuple):
    gap: float
    ece: float  # in bins so fine that they hide nothing
    brier: float
    nll: float
    accuracy: float


class World(NamedTuple):
    scorers: list[Scorer]
    rows: int = 4000
    slices: int = 20
    rate: float = 0.4  # of class 1
    kept: tuple[float, float] = (1, 1)  # the chance that a row of each class keeps its label
    fit_sharpness: float | None = None  # of a split to fit on. Without one, it cross-fits

    def _stated(self, scorer: Scorer, signal: np.ndarray, part: np.ndarray) -> np.ndarray:
        warranted = logit(self.rate) + _DISTANCE * signal
        return scorer.sharpness * warranted + scorer.shift + scorer.in_one_slice * (part == 0)

    def sample(self, rng: np.random.Generator) -> pl.DataFrame:
        label, rows = (rng.random(self.rows) < self.rate).astype(int), np.arange(self.rows)
        known = pl.Series(label).scatter(
            rows[rng.random(self.rows) > np.take(self.kept, label)], None
        )
        shared = {"id": rows, "part": rows % self.slices, "label": known}
        is_fit = rows < self.rows // 4
        if self.fit_sharpness:
            shared["split"] = np.where(is_fit, "val", "test")
        frames = []
        for model, scorer in enumerate(self.scorers):
            odds = self._stated(scorer, rng.normal(_DISTANCE * (label - 0.5)), shared["part"])
            if self.fit_sharpness:
                odds[is_fit] *= self.fit_sharpness / scorer.sharpness
            frames.append(pl.DataFrame(shared | {"model": model, "logits": odds}))
        return pl.concat(frames)

    def truth(
        self,
        model: int,
        fit: Mapping[str, float],
        part: str,
        is_of_scored: bool,
        within: tuple[float, float] = (0, 1),
    ) -> Truth:
        """Give a model's figures under a fit's parameters, in a slice and a range of scores."""
        parts = [0, 1] if part == "all" else [int(part)]
        signal, label, place = map(np.ravel, np.meshgrid(_SIGNALS, [0, 1], parts))
        odds = self._stated(self.scorers[model], signal, place)
        odds = odds * fit.get("slope", 1 / fit.get("temperature", 1)) + fit.get("intercept", 0)
        weight = norm.pdf(signal, _DISTANCE * (label - 0.5)) * np.where(
            label, self.rate, 1 - self.rate
        )
        weight *= np.where(place == 0, 1, self.slices - 1)
        weight *= np.take(self.kept, label) if is_of_scored else 1
        stated = expit(odds)
        weight *= (within[0] <= stated) & (stated <= within[1])
        weight /= weight.sum()
        bins = ((odds - odds.min()) / _LOG_ODDS_A_BIN).astype(int)
        return Truth(
            gap=weight @ (stated - label),
            ece=np.abs(np.bincount(bins, weight * (stated - label))).sum(),
            brier=weight @ (stated - label) ** 2,
            nll=weight @ np.logaddexp(0, np.where(label, -odds, odds)),
            accuracy=weight @ ((odds > 0) == label),
        )
