"""Conformal scores of labels, and the sets of classes whose score is within a threshold.

LAC's score is 1 − p (Sadinle, Lei and Wasserman 2019). APS's is the mass of the likelier classes,
plus a random share of the class's own (Romano, Sesia and Candès 2020).
"""

from __future__ import annotations

import functools
import math

import numpy as np

from calsweep.core.arrays import Floats, Units, send
from calsweep.core.lazy import Tensor, cpu, torch
from calsweep.core.seeds import Purpose, seed_for

METHODS = "lac", "aps"
THRESHOLDS = "thresholds"  # among a calibrator's stored parameters: by method, α and perhaps class

_STEPS = 1 << 30
_SLACK = 2e-7  # so that rows that tie with a threshold stay in, however float32 rounds them


class Sets:
    """The conformal scores and prediction sets of some rows' probabilities [n, K]."""

    def __init__(self, probabilities: Tensor, rows: Units, seed: int, is_fit: bool = False) -> None:
        """A row's random share follows from its number. Another source's fit rows get others."""
        self._probabilities, self._rows = probabilities, -1 - rows if is_fit else rows
        self._seed = seed_for(Purpose.CONFORMAL, seed)

    @functools.cached_property
    def _shares(self) -> Tensor:
        shares = (cpu.hash_into(self._rows, self._seed, _STEPS) + 0.5) / _STEPS
        return send(shares, self._probabilities.device)[:, None].to(self._probabilities.dtype)

    def scores(self, method: str, labels: Tensor) -> Tensor:
        every = self._probabilities
        own = every.gather(1, labels.long()[:, None])
        if method == "lac":
            return 1 - own[:, 0].double()
        above = (every * (every > own)).sum(1, keepdim=True)
        return (above + self._shares * own).masked_fill_(own == 0, 1).clamp_(max=1)[:, 0].double()

    @functools.cached_property
    def _ranked(self) -> tuple[Tensor, Tensor]:
        """The probabilities from the likeliest down, and their APS scores if none tied."""
        every = self._probabilities
        if every.device.type == "cpu":  # numpy is many times as fast
            falling = torch.from_numpy(np.sort(every.neg().numpy(), axis=1)).neg_()
        else:
            falling = every.sort(1, descending=True).values
        return falling, falling.cumsum(1).addcmul_(falling, self._shares - 1)

    def members(self, method: str, thresholds: Tensor) -> Tensor:
        """Mark the classes in each row's set [n, K], given thresholds [n], or by class [n, K]."""
        return self._probabilities >= self._least(method, thresholds)

    def coverage_and_sizes(
        self, method: str, thresholds: Tensor, labels: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Say whether each row's set has its label, and how many classes it has."""
        every, least = self._probabilities, self._least(method, thresholds)
        own, is_by_class = labels.long()[:, None], least.shape[1] > 1
        covers = (every.gather(1, own) >= (least.gather(1, own) if is_by_class else least))[:, 0]
        if every.device.type == "cpu" and not is_by_class:
            # torch would first widen a mask of every class.
            return covers, cpu.count_at_least(every, least[:, 0])
        return covers, (every >= least).sum(1, dtype=torch.int32)

    def _least(self, method: str, thresholds: Tensor) -> Tensor:
        """Find the least probability that is in each row's set: [n, 1], or by class [n, K]."""
        every = self._probabilities
        limit = thresholds.reshape(len(every), -1)[:, : every.shape[1]] + _SLACK
        if method == "lac":
            return (1 - limit).to(every.dtype)
        falling, scores = self._ranked
        count = torch.searchsorted(scores, limit.to(every.dtype), right=True)
        # Classes that tie have the score of the first of them, so the least that is in decides.
        least = falling.gather(1, (count - 1).clamp_(min=0)).masked_fill_(count == 0, math.inf)
        return least.masked_fill_(limit >= 1, 0)


def threshold(scores: Floats, weights: Floats | None, alpha: float) -> float:
    """Find the ⌈(n + 1)(1 − α)⌉-th smallest score, or infinity if there are too few.

    With weights, the row to come is taken to have their mean.
    """
    needed = round((len(scores) + 1) * (1 - alpha), 9)
    if needed > len(scores):
        return math.inf
    if weights is None:
        place = math.ceil(needed) - 1
        return float(np.partition(scores, place)[place])
    order = np.argsort(scores)
    reached = weights[order].cumsum() / weights.mean()
    return float(scores[order[reached[:-1].searchsorted(needed * (1 - 1e-12))]])
