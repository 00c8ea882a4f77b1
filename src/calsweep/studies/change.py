"""A detector of miscalibration that begins at some period, from each period's sums by bin.

It is the mean of two e-detectors: a Shiryaev–Roberts one for four patterns of signs, and one over
the last few periods for any pattern. "The alarm" in docs/methods.md has the formulas.

Shapes: T periods.
"""

import math
from typing import NamedTuple

import numpy as np

from calsweep.core.arrays import Floats, Indices, Mask
from calsweep.core.lazy import scipy
from calsweep.studies.series import Series, design_effects, sums_before

_BETS = np.array([0.4, 0.2, 0.1, 0.05])  # λ, each the best for another size of change
_PENALTIES = -np.log1p(-_BETS) - _BETS  # ψ
_THRESHOLD = 1000  # about the fewest days to a false alarm, on average
_RECOVERY = 20  # the likelihood ratio that shows a change to have ended
_LONGEST_WINDOW, _YEAR = 64, 365  # days


class Change(NamedTuple):
    raised: int  # the place of the period with the first alarm
    is_changed: Mask  # [T] the periods that are most likely off


class _Evidence(NamedTuple):
    """Running sums [T + 1, ...] over the periods, from 0. A stretch's are a difference of two."""

    gains: Floats  # by bin: Σ(c − y), in independent rows
    costs: Floats  # by bet
    by_pattern: Floats  # the log-evidence, by pattern and bet

    @classmethod
    def of(cls, series: Series, tolerance: float) -> "_Evidence":
        effect, variance = design_effects(series, tolerance)
        gains = sums_before(series.residuals / effect[:, None])
        allowed = np.outer(tolerance * series.total / effect, _BETS)
        costs = sums_before(allowed + np.outer(variance / effect**2, _PENALTIES))
        signed = gains @ np.vstack([series.patterns, -series.patterns]).T
        by_pattern = signed[..., None] * _BETS - costs[:, None]
        return cls(gains, costs, by_pattern.reshape(len(gains), -1))

    def from_any_start(self) -> Floats:
        """Sum the evidence [T] of all stretches that end at each period, as a logarithm."""
        return _log_mean(self.by_pattern[1:] + np.logaddexp.accumulate(-self.by_pattern[:-1]))

    def over_windows(self, longest: float) -> Floats:
        """Sum the evidence [T] of the last 1, 2, 4 … periods, as a logarithm."""
        stops = np.arange(1, len(self.gains))
        lengths = 2 ** np.arange(round(math.log2(longest)) + 1)
        of_each = [self.of_any_pattern((stops - length).clip(0), stops) for length in lengths]
        return np.asarray(np.logaddexp.reduce(of_each))

    def of_any_pattern(self, starts: Indices, stops: Indices | int) -> Floats:
        """Average the evidence of some stretches over all patterns of signs, as a logarithm."""
        sizes = np.abs((self.gains[stops] - self.gains[starts])[..., None] * _BETS)
        log_cosh = sizes + np.log1p(np.exp(-2 * sizes)) - math.log(2)
        return _log_mean(log_cosh.sum(axis=1) - (self.costs[stops] - self.costs[starts]))

    def likeliest_start(self, stop: int) -> int:
        of_patterns = _log_mean(self.by_pattern[stop] - self.by_pattern[:stop])
        return int(np.logaddexp(of_patterns, self.of_any_pattern(np.arange(stop), stop)).argmax())


def find_change(series: Series, tolerance: float, days: float, family: int) -> Change | None:
    """Find the first alarm, given the days of a period and how many series are watched."""
    evidence = _Evidence.of(series, tolerance)
    share = min(1, days)  # of a day's chance of a false alarm
    both = np.logaddexp(evidence.from_any_start(), evidence.over_windows(_LONGEST_WINDOW / share))
    # Even with no evidence, R grows by 1 a period.
    years = np.maximum(1, share * np.arange(1, len(both) + 1) / _YEAR)
    threshold = np.log(2 * _THRESHOLD * family * years / share)
    alarms = np.flatnonzero(both >= threshold)
    if not len(alarms):
        return None
    raised = int(alarms[0])
    first = np.arange(raised + 1) >= evidence.likeliest_start(raised + 1)
    steps = np.diff(evidence.by_pattern[raised + 1 :], axis=0)
    later = _likeliest_states(steps, threshold[-1] + math.log(steps.shape[1]))
    return Change(raised, np.append(first, later))


def _likeliest_states(steps: Floats, to_begin: float) -> Mask:
    """Mark the periods after an alarm that are off, by the Viterbi algorithm.

    `steps` [T, K] is the log-evidence of each in K ways to be off. A new change costs `to_begin`.
    """
    to_end, sound, off = math.log(_RECOVERY), -math.inf, np.zeros(steps.shape[1])
    came_from = np.empty((len(steps), len(off) + 1), np.intp)  # the last state is the sound one
    for at, step in enumerate(steps):
        best = int(off.argmax())
        rival = best if off[best] > sound else len(off)
        anew = max(off[best], sound) - to_begin
        came_from[at, :-1] = np.where(off >= anew, np.arange(len(off)), rival)
        came_from[at, -1] = best if off[best] - to_end > sound else len(off)
        sound, off = max(sound, off[best] - to_end), np.maximum(off, anew) + step
    state, is_off = int(np.append(off, sound).argmax()), np.zeros(len(steps), np.bool_)
    for at in reversed(range(len(steps))):
        is_off[at], state = state < len(off), came_from[at, state]
    return is_off


def _log_mean(logarithms: Floats) -> Floats:
    return np.asarray(scipy.special.logsumexp(logarithms, -1) - math.log(logarithms.shape[-1]))
