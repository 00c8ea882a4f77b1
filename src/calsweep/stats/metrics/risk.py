"""The usual checks of a risk model: regression on the log-odds (Cox 1958), and a z-test."""

import functools
import math
from typing import Any

import numpy as np

from calsweep.core.arrays import Floats
from calsweep.core.lazy import scipy
from calsweep.core.needs import Keep
from calsweep.stats.metrics.estimate import (
    BEYOND_SEEN,
    COUNTED_OUTCOMES,
    Draws,
    Metric,
    phantom_weight,
)
from calsweep.stats.statistics.levels import Levels
from calsweep.stats.statistics.sample import Tally
from calsweep.stats.statistics.statistic import Statistic
from calsweep.stats.statistics.view import SliceView
from calsweep.stats.summary.levels import log_odds_of
from calsweep.stats.summary.rows import NONE, Calibrator

_CUTS = 32  # of equal width in the log-odds, and as many of equal mass
_MOST_STEPS, _SETTLED = 100, 1e-10
_ROUNDING = 1e-12
_FEWEST_UNITS = 20  # effective sample size, for a cluster-robust variance


class LogOdds(Statistic):
    """A slice's levels on the scale of log-odds."""

    keep = Keep.LEVELS

    def __init__(self, part: SliceView, calibrator: Calibrator) -> None:
        self.levels, clip = Levels.of(part, calibrator), part.plan.kind.data.clip
        self.sample, odds = self.levels.sample, log_odds_of(self.levels.distinct)
        odds = odds.clip(*scipy.special.logit([clip, 1 - clip])) if clip else odds
        weight, _, self.ones = self.levels.exact
        self.zeros = np.where(weight - self.ones > _ROUNDING * weight, weight - self.ones, 0)
        # A row that is certain and right adds nothing. One that is wrong leaves no likelihood.
        self.is_finite = np.isfinite(odds)
        self.is_impossible = self.ones[odds == -np.inf].any() or self.zeros[odds == np.inf].any()
        self.odds = np.where(self.is_finite, odds, 0)
        self.weight = np.where(self.is_finite, weight, 0)
        self.ones, self.zeros = self.ones * self.is_finite, self.zeros * self.is_finite
        # Cross-fitting turns one score into one for each fold, whose slope would mean nothing.
        is_cross_fitted = part.plan.fold_names and calibrator.is_fitted
        self.varies = not is_cross_fitted or len(Levels.of(part, NONE).distinct) > 1

    @functools.cached_property
    def cells(self) -> tuple[np.ndarray, Tally]:
        """Runs of levels, within which the log-odds differ little: their starts, and their sums."""
        reached, count = self.weight.cumsum(), min(_CUTS, self.sample.bootstrap.most_cells // 2)
        finite, shares = np.flatnonzero(self.is_finite), np.arange(1, count) / count
        odds = self.odds[finite]
        by_width = odds.searchsorted(odds[0] + shares * np.ptp(odds)).clip(max=len(odds) - 1)
        ends = 0, finite[0], finite[-1] + 1
        starts = np.unique([*ends, *finite[by_width], *reached.searchsorted(shares * reached[-1])])
        starts = starts[starts < len(reached)]
        return starts, self.levels.tally_at(self.levels.distinct[starts[1:] - 1])

    def by_cell(self, values: Floats) -> Floats:
        """Average values [..., levels] in each cell. A cell of certain rows has 0."""
        totals = np.add.reduceat(values * self.weight, self.cells[0], axis=-1)
        weight = np.add.reduceat(self.weight, self.cells[0])
        return np.asarray(totals / np.where(weight > 0, weight, np.inf))

    @functools.cached_property
    def with_slope(self) -> "_Regression":
        return _Regression(self, has_slope=True)

    @functools.cached_property
    def with_offset(self) -> "_Regression":
        return _Regression(self, has_slope=False)


class _Regression:
    """Logistic regression of y on the log-odds, for an intercept and perhaps a slope."""

    def __init__(self, rows: LogOdds, has_slope: bool) -> None:
        self._rows, self._offset = rows, 0 if has_slope else rows.odds
        self._features = np.array([np.ones(len(rows.odds)), rows.odds][: 1 + has_slope])
        self.coefficients = np.full(len(self._features), np.nan)
        ones, zeros = rows.odds[rows.ones > 0], rows.odds[rows.zeros > 0]
        if rows.is_impossible or not (len(ones) and len(zeros)):
            return
        overlap = ones[0] < zeros[-1] and zeros[0] < ones[-1]  # or they are separable
        if not has_slope or (overlap and rows.varies):
            self.coefficients = self._fitted()

    def _at(self, coefficients: Floats) -> tuple[Floats, Floats, Floats]:
        """Return each level's rate, and the loss's gradient and Hessian."""
        rows, features = self._rows, self._features
        rate = scipy.special.expit(coefficients @ features + self._offset)
        curvature = (features * (rows.weight * rate * (1 - rate))) @ features.T
        return rate, features @ (rows.weight * rate - rows.ones), curvature

    def _fitted(self) -> Floats:
        rows = self._rows
        if len(self._features) == 1:  # far from the root, its curvature may vanish
            reach = np.abs(rows.odds).max() + abs(math.log(rows.ones.sum() / rows.zeros.sum())) + 1
            shift = scipy.optimize.brentq(lambda at: self._at(np.array([at]))[1][0], -reach, reach)
            return np.array([shift])
        found = np.array([math.log(rows.ones.sum() / rows.zeros.sum()), 0])
        _, gradient, curvature = self._at(found)
        for _ in range(_MOST_STEPS):
            step = np.linalg.lstsq(curvature, gradient)[0]
            if np.abs(step).max() <= _SETTLED * (1 + np.abs(found).max()):
                return np.asarray(found - step)
            promised = gradient @ step
            # The loss is convex, so its slope along the step shows whether that went too far.
            _, gradient, curvature = self._at(found - step)
            while gradient @ step < -promised / 2:
                step, promised = step / 2, promised / 2
                _, gradient, curvature = self._at(found - step)
            found = found - step
        return np.full(2, np.nan)

    def draws(self, which: int) -> Draws:
        """Take one Newton step from the fit for each replicate. The phantom is the row that would
        move it most, or a unit that goes half as far again as any that was seen."""
        rows, sample = self._rows, self._rows.sample
        rate, _, curvature = self._at(self.coefficients)
        influence = rows.by_cell(np.linalg.pinv(curvature)[which] @ self._features)
        rate, tally = rows.by_cell(rate), rows.cells[1]
        weight, _, ones = tally.resample(slice(3)) - tally.totals[:3, :, None]
        errors, value = influence @ (ones - rate[:, None] * weight), self.coefficients[which]
        moves = np.append(influence * (1 - rate), -influence * rate)
        least, most = moves.min(), moves.max()
        if sample.bootstrap.clustered:  # a unit's rows are spread, and cannot all be that one
            weight, _, ones = tally.by_bucket[:3]
            seen = np.abs(influence @ (ones - rate[:, None] * weight)).max()
            of_row = sample.row_weight * max(-least, most)
            reach = max(BEYOND_SEEN * seen, of_row) / sample.unit_weight
            least, most = max(least, -reach), min(most, reach)
        phantom = phantom_weight(sample)
        centre = value + errors * sample.bootstrap.stretch(sample.effective_units)
        return Draws(value + errors, centre + phantom * least, centre + phantom * most)


def spiegelhalter_p(rows: LogOdds) -> float:
    """The two-sided p-value of z = Σ(y − c)(1 − 2c)/√Σ(1 − 2c)²·c(1 − c) (Spiegelhalter 1986)."""
    points, sample = rows.levels.points, rows.sample
    stated, weight = points.confidence, 1 if points.weight is None else points.weight
    total = np.sum(weight * (points.outcome - stated) * (1 - 2 * stated))
    squares = np.square(weight) if points.squares is None else points.squares
    variance = np.sum(squares * (1 - 2 * stated) ** 2 * stated * (1 - stated))
    if not variance:
        return 0 if total else math.nan
    if sample.units == sample.rows:
        return float(2 * scipy.special.ndtr(-abs(total) / math.sqrt(variance)))
    # Rows of a unit may be correlated, so take the cluster-robust variance if it is larger.
    units = min(sample.effective_units, sample.bootstrap.buckets)
    if units < _FEWEST_UNITS:
        return math.nan
    _, confidence, ones = rows.cells[1].by_bucket[:3]
    by_bucket = rows.by_cell(1 - 2 * rows.levels.values) @ (ones - confidence)
    seen = by_bucket @ by_bucket - by_bucket.sum() ** 2 / units
    return float(2 * scipy.special.stdtr(units - 1, -abs(total) / math.sqrt(max(seen, variance))))


def _coefficient(name: str, which: int, **traits: Any) -> Metric[LogOdds]:
    return Metric(
        LogOdds,
        lambda rows: getattr(rows, name).coefficients[which],
        lambda rows, _: getattr(rows, name).draws(which),
        bounds=(-math.inf, math.inf),
        of_calibration=True,
        **traits,
    )


COX_INTERCEPT = _coefficient("with_slope", 0, better="zero", is_signed=True)
COX_SLOPE = _coefficient("with_slope", 1)
CALIBRATION_IN_THE_LARGE = _coefficient("with_offset", 0, better="zero", is_signed=True)
SPIEGELHALTER_P = Metric(LogOdds, spiegelhalter_p, None, needs=COUNTED_OUTCOMES)
