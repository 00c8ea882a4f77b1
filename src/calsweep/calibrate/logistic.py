"""Logistic regression with two or three coefficients, by Newton's method.

It uses no BLAS, whose threads would cost more than so small a problem, and go on spinning.
"""

import itertools
from typing import NamedTuple

import numpy as np

from calsweep.core.arrays import Floats

_MOST_STEPS, _MOST_HALVINGS = 100, 40
_FLAT, _SETTLED = 1e-11, 1e-6  # gradients at which it stops, and counts as converged


class Optimum(NamedTuple):
    coefficients: Floats
    loss: float
    converged: bool


def minimise(against: Floats, share: Floats, rising: bool) -> Optimum:
    """Minimise the mean of log(1 + exp(coefficients · against)), with `against` [K, n].

    If `rising`, none but the last coefficient may be negative. The optimum then has some of them
    at 0 and the others free, so each such choice is tried.
    """
    optimum = _newton(against, share)
    if not rising or (optimum.coefficients[:-1] >= 0).all():
        return optimum
    choices = itertools.product((0, 1), repeat=len(against) - 1)
    held = ([*free, 1] for free in choices if not all(free))
    fits = (_newton(against * np.array(free)[:, None], share) for free in held)
    return min(
        (fit for fit in fits if (fit.coefficients[:-1] >= 0).all()), key=lambda fit: fit.loss
    )


def _newton(against: Floats, share: Floats) -> Optimum:
    def at(coefficients: Floats) -> tuple[float, Floats]:
        """Give the loss, and each row's chance of the outcome that it did not have."""
        odds = np.einsum("i,in->n", coefficients, against)
        lesser = np.exp(-np.abs(odds))
        losses = odds.clip(min=0) + np.log1p(lesser)
        return float(np.einsum("n,n", losses, share)), np.where(odds > 0, 1, lesser) / (1 + lesser)

    coefficients, is_free = np.zeros(len(against)), against.any(axis=1)
    loss, wrong = at(coefficients)
    for _ in range(_MOST_STEPS):
        gradient = np.einsum("in,n->i", against, share * wrong)
        if np.abs(gradient).max() < _FLAT:
            break
        curvature = np.einsum("in,jn->ij", against * (share * wrong * (1 - wrong)), against)
        step = np.linalg.lstsq(curvature, gradient, rcond=1e-12)[0] * is_free
        for halvings in range(_MOST_HALVINGS):
            moved = coefficients - step / 2**halvings
            there = at(moved)
            if there[0] <= loss * (1 + 1e-13):  # near the optimum, only rounding tells them apart
                break
        else:
            break
        coefficients, (loss, wrong) = moved, there
    return Optimum(coefficients, loss, bool(np.abs(gradient).max() < _SETTLED))
