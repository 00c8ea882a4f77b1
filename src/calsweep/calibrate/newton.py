"""Safeguarded Newton for many convex losses in β = 1/T at once, in as few passes as may be.

A pass over the data costs far more than an exponential, so the first tries several values of β
and steps use the third derivative (Halley's correction). Two passes are then usual. A step that
leaves the bracket or fails to shrink gives way to a bound or to bisection.

If the first pass has a single β within about 2% of the minimum, as a sample gives it, one step
that uses the fourth derivative too (Householder's) meets the tolerance, and no second pass is made.
"""

import numpy as np

from calsweep.core.arrays import Floats, Indices, Mask

FIRST_BETAS = np.array([1.0, 0.5, 0.25, 2.0])  # T = 1 comes first, and so wins a tie
# Where every pass decodes again, the first reaches from T = 1/16 to 32.
WIDE_BETAS = np.append(FIRST_BETAS, [1 / 8, 1 / 16, 1 / 32, 4, 8, 16])
_TOLERANCE = 1e-7  # of β, relative


class Search:
    """A search for many minima: `probes` is where to evaluate next, and `betas` the best guesses.

    A fit that has converged keeps its last probe, so what it gives owes nothing to slower ones.
    Sums are those of the temperature kernel: the loss and four derivatives on the last axis.
    """

    def __init__(self, first_sums: Floats, betas: Floats, bounds: tuple[float, float]) -> None:
        """Start from the sums [..., M, ORDERS] at betas [..., M], which may be broadcast."""
        slopes, self._bounds = first_sums[..., 1], bounds
        betas = np.broadcast_to(betas, slopes.shape)
        # The bracket: 0 and infinity stand for a side on which nothing has been seen.
        self._low = np.where(slopes < 0, betas, 0).max(axis=-1)
        self._high = np.where(slopes > 0, betas, np.inf).min(axis=-1)
        best = first_sums[..., 0].argmin(axis=-1)
        self.betas: Floats = _at(betas, best)
        self.probes = self.betas
        # Where the loss does not depend on β at all.
        self.flat: Mask = np.asarray(~first_sums[..., 1:3].any(axis=(-2, -1)))
        self.converged = self.flat.copy()
        self.at_bound = np.zeros_like(self.flat)
        self._last_steps = np.full((2, *best.shape), np.inf)
        self.long_steps = np.zeros(best.shape)  # from `probes` to `betas`, where one was taken
        if betas.shape[-1] == 1:
            self._take_long_steps(first_sums[..., 0, :])
        self.step(np.take_along_axis(first_sums, best[..., None, None], axis=-2)[..., 0, :])
        between = _from_both_sides(first_sums, betas)
        is_better = (self._low < between) & (between < self._high) & ~self.converged
        self.probes = np.where(is_better, between, self.probes)
        self.betas = np.where(is_better, between, self.betas)

    def _take_long_steps(self, sums: Floats) -> None:
        change, error = long_step(sums)
        least, greatest = self._bounds
        moved = self.betas * (1 + change)
        arrived = (error < _TOLERANCE) & (least < moved) & (moved < greatest) & ~self.converged
        self.betas = np.where(arrived, moved, self.betas)
        self.long_steps = np.where(arrived, change, 0)
        self.converged |= arrived

    def step(self, sums: Floats) -> None:
        """Move on from the sums [..., ORDERS] at `probes`."""
        beta, slope, (least, greatest) = self.probes, sums[..., 1], self._bounds
        low = self._low = np.where(slope < 0, np.maximum(self._low, beta), self._low)
        high = self._high = np.where(slope > 0, np.minimum(self._high, beta), self._high)
        with np.errstate(all="ignore"):
            change, bend = _halley(sums)
            halley = np.clip(beta * (1 + change), least, greatest)
            close = np.abs(change) * np.maximum(np.abs(change), np.abs(bend)) ** 2 < _TOLERANCE
            shrinks = np.abs(np.log(halley / beta)) <= self._last_steps[0] / 2
            trusted = close | ((low < halley) & (halley < high) & shrinks)
            cautious = np.clip(np.where(low == 0, 0, np.sqrt(low * high)), least, greatest)

        at_bound = (low >= greatest) | (high <= least)
        arrived = at_bound | (slope == 0) | (high <= low * (1 + _TOLERANCE))
        moved = np.where(arrived, beta, np.where(trusted, halley, cautious))
        self.betas = np.where(self.converged, self.betas, moved)
        self._last_steps = np.stack([self._last_steps[1], np.abs(np.log(self.betas / beta))])
        self.at_bound |= at_bound & ~self.converged
        self.converged |= arrived | (close & (halley > least) & (halley < greatest))
        self.probes = np.where(self.converged, beta, self.betas)


@np.errstate(all="ignore")
def long_step(sums: Floats) -> tuple[Floats, Floats]:
    """Give Householder's step of order three as a share of β, and a bound on its error, or NaN.

    The error is of the fourth order in the step. The fifth derivative, which it also depends on, is
    taken to grow as the third and fourth do, and no slower than those of log β. The factor has
    room for the worst that heavy-tailed logits gave in simulation.
    """
    _, slope, curvature, third, fourth = np.moveaxis(sums, -1, 0)
    newton = -slope / curvature
    bend, twist = newton * third / curvature, newton**2 * fourth / curvature
    change = newton * (1 + bend / 2) / (1 + bend + twist / 6)
    rate = np.maximum(2 * np.abs(newton), np.maximum(np.abs(bend), np.sqrt(np.abs(twist))))
    return change, np.abs(newton) * rate**3 / 8


def _at(values: Floats, places: Indices) -> Floats:
    """Take one entry of the last axis for each of the others."""
    return np.take_along_axis(values, places[..., None], -1)[..., 0]


def _halley(sums: Floats) -> tuple[Floats, Floats]:
    """Give Halley's step as a share of β, and how much the third derivative bends it."""
    _, slope, curvature, skew, _ = np.moveaxis(sums, -1, 0)
    newton = -slope / curvature
    bend = newton * skew / curvature
    return newton / np.clip(1 + bend / 2, 0.25, 4), bend


def _from_both_sides(sums: Floats, betas: Floats) -> Floats:
    """Blend the steps from the bracket's two ends. Each errs by the cube of its length, and
    so they err to opposite sides. NaN without a bracket."""
    slopes = sums[..., 1]
    ends = np.where(slopes < 0, betas, 0).argmax(-1), np.where(slopes > 0, betas, np.inf).argmin(-1)
    with np.errstate(all="ignore"):
        steps = np.log1p(_halley(sums)[0])
        up, down = (_at(steps, end) for end in ends)
        from_low, from_high = (_at(np.log(betas) + steps, end) for end in ends)
        blend = (from_low * -(down**3) + from_high * up**3) / (up**3 - down**3)
        return np.where((up > 0) & (down < 0), np.exp(blend), np.nan)
