"""Ways to route an item to one of the tools that answered it, replayed over their logged answers.

Each gives the traffic of every answer: its chance of being the one that is used.
"""

from typing import Any

import numpy as np
import numpy.typing as npt
import polars as pl

from calsweep.core.arrays import Floats
from calsweep.core.lazy import cpu

_BINS, _DRAWS = 10, 1 << 30
_DECIMALS = 9  # scores that differ by less are tied


class Contests:
    """Answers, grouped by item and repeat. The tools' answers in one group compete."""

    def __init__(self, answers: pl.DataFrame) -> None:
        """Group answers with the columns unit and tool. An answer with no rival is left out."""
        runs = answers.with_columns(run=pl.int_range(pl.len()).over("unit", "tool"))
        self.answers = runs.filter(pl.len().over("unit", "run") > 1).sort("unit", "run", "tool")
        self.of_answer = self.answers.select(pl.struct("unit", "run").rle_id())[:, 0].to_numpy()
        self.firsts = np.flatnonzero(np.diff(self.of_answer.astype(int), prepend=-1))

    def __getitem__(self, column: str) -> npt.NDArray[Any]:
        return self.answers[column].to_numpy(writable=True)

    def total(self, values: npt.ArrayLike) -> Floats:
        """Sum the answers' values for each contest."""
        return np.add.reduceat(np.asarray(values, float), self.firsts)

    def highest(self, scores: npt.ArrayLike) -> Floats:
        """Route each contest to its highest score. Ties share the traffic."""
        rounded = np.round(np.asarray(scores, float), _DECIMALS)
        is_highest = rounded == np.maximum.reduceat(rounded, self.firsts)[self.of_answer]
        return np.asarray(is_highest / self.total(is_highest)[self.of_answer])

    def explored(self, scores: Floats, policy: str, share: float) -> Floats:
        """Route to the highest, but a share at random (exploring) or to the lowest (probing)."""
        if not policy:
            return self.highest(scores)
        otherwise = self.highest(-scores if policy == "probing" else np.zeros(len(scores)))
        return (1 - share) * self.highest(scores) + share * otherwise


class Rounds:
    """Items are dealt into rounds, and a selector learns only from the answers that it used."""

    def __init__(self, contests: Contests, rounds: int, seed: int) -> None:
        self._contests, self._rounds = contests, rounds
        units, runs = contests["unit"].astype(np.int64), contests["run"].astype(np.int64)
        self.of_answer = cpu.hash_into(units, seed, rounds)
        self._draws = (cpu.hash_into(cpu.hash_pairs(units, runs), seed, _DRAWS) + 0.5) / _DRAWS

    def learned_scores(self, policy: str, share: float) -> Floats:
        """Score each answer: in the first round by its stated confidence, then by the tool's record
        at about that confidence, by Laplace's rule, under which no record counts as even odds."""
        contests, stated = self._contests, self._contests["stated"].astype(float)
        bins = np.minimum(np.round(stated * _BINS, 5).astype(int), _BINS - 1)
        cells = np.unique(contests["tool"], return_inverse=True)[1] * _BINS + bins
        used, right = np.zeros((2, cells.max() + 1))
        scores = stated.copy()
        for number in range(self._rounds):
            is_due = self.of_answer == number
            if number:
                scores[is_due] = ((right + 1) / (used + 2))[cells[is_due]]
            traffic = contests.explored(scores, policy, share)
            reached = traffic.cumsum() - traffic
            before = reached - reached[contests.firsts][contests.of_answer]
            is_used = is_due & (before <= self._draws) & (self._draws < before + traffic)
            used += np.bincount(cells[is_used], minlength=len(used))
            right += np.bincount(cells[is_used], contests["correct"][is_used], len(used))
        return scores
