"""L-BFGS (Liu and Nocedal 1989) for convex problems that are evaluated together, in one pass.

Each problem takes its own steps, and stops by itself. It uses no BLAS, whose threads would go on
spinning beside those of the next pass: with scipy's L-BFGS-B, fits took up to seven times as long.
"""

import collections
from collections.abc import Callable, Mapping
from typing import TypeVar

import numpy as np

from calsweep.core.arrays import Floats

Name = TypeVar("Name")

_ENOUGH_DESCENT, _FLATTER = 1e-4, 0.9  # of the slope at a step's start, as in Wolfe's conditions
_ROUNDING = 1e-6  # of a loss that was summed from float32
_SHORTEST_STEP = 1e-10
_HISTORY_VALUES, _FEWEST_PAIRS, _MOST_PAIRS = 1 << 23, 4, 30


class Search:
    """One problem's search from 0, in coordinates whose curvature is about 1."""

    def __init__(self, size: int, goal: float) -> None:
        self.point = self.trial = np.zeros(size)
        self.steepest = np.inf  # the largest entry of the gradient at `point`
        self._goal, self._loss, self._step = goal, np.inf, 1.0
        self.gradient = self._direction = np.zeros(size)
        pairs = min(max(_HISTORY_VALUES // size // 2, _FEWEST_PAIRS), _MOST_PAIRS)
        self._history: collections.deque[tuple[Floats, Floats, float]]
        self._history = collections.deque(maxlen=pairs)

    @property
    def is_over(self) -> bool:
        return self.steepest < self._goal or self._step < _SHORTEST_STEP

    def tell(self, loss: float, gradient: Floats) -> None:
        """Take the loss and its gradient at `trial`, and choose the next trial."""
        before, after = (_dot(one, self._direction) for one in (self.gradient, gradient))
        descends = loss <= self._loss + _ENOUGH_DESCENT * self._step * before
        # Near the minimum rounding hides the descent, and only the slope shows it.
        flattens = loss <= self._loss + _ROUNDING and abs(after) <= _FLATTER * -before
        if descends or flattens:
            self._move(loss, gradient)
        else:
            to_zero_slope = before / (before - after) if after > 0 else 0.5
            self._step *= min(max(to_zero_slope, 0.1), 0.5)
        self.trial = self.point + self._step * self._direction

    def _move(self, loss: float, gradient: Floats) -> None:
        moved, turned = self.trial - self.point, gradient - self.gradient
        if (curvature := _dot(moved, turned)) > 0:
            self._history.append((moved, turned, curvature))
        self.point, self._loss, self.gradient = self.trial, loss, gradient
        self.steepest = float(np.abs(gradient).max())
        self._direction, self._step = -self._over_the_hessian(gradient), 1.0

    def _over_the_hessian(self, gradient: Floats) -> Floats:
        """Multiply by the inverse Hessian that the history suggests: the two-loop recursion."""
        if not self._history:
            return gradient / max(1.0, _dot(gradient, gradient) ** 0.5)
        result, shares = gradient.copy(), []
        for moved, turned, curvature in reversed(self._history):
            shares.append(_dot(moved, result) / curvature)
            result -= shares[-1] * turned
        _, turned, curvature = self._history[-1]
        result *= curvature / _dot(turned, turned)
        for moved, turned, curvature in self._history:
            result += (shares.pop() - _dot(turned, result) / curvature) * moved
        return result


def minimise(
    searches: Mapping[Name, Search],
    evaluate: Callable[[dict[Name, Floats]], Mapping[Name, tuple[float, Floats]]],
    most_passes: int,
) -> None:
    """Run the searches to their ends. `evaluate` gives the loss and the gradient at each point."""
    for _ in range(most_passes):
        trials = {name: one.trial for name, one in searches.items() if not one.is_over}
        if not trials:
            return
        for name, (loss, gradient) in evaluate(trials).items():
            searches[name].tell(loss, gradient)


def _dot(first: Floats, second: Floats) -> float:
    return float(np.einsum("i,i", first, second))
