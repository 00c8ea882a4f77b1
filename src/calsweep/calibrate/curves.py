"""Calibrators of the confidence alone. Each is a curve from c to the rate of y, as plain data.

They are Platt scaling (Platt 1999), beta calibration (Kull, Silva Filho and Flach 2017), histogram
binning (Zadrozny and Elkan 2001) and isotonic regression (Zadrozny and Elkan 2002).
"""

import functools
import math
from collections.abc import Callable
from fractions import Fraction
from typing import Any, NamedTuple

import numpy as np

from calsweep.calibrate import logistic
from calsweep.core.arrays import Floats
from calsweep.core.lazy import Tensor, scipy, torch
from calsweep.core.settings import HistogramSettings
from calsweep.kernels.interface import expit, log_expit
from calsweep.stats import binning

Parameters = dict[str, Any]
# What `best` stores beside the parameters of its choice: that one's name, and each candidate's NLL.
CHOICE, HELD_OUT = "choice", "held_out_nll"

_EDGE_SLACK = 2e-7  # so that float32 0.3 lies on the edge 0.3
_NO_LOSS = 1e-6


class Stated(NamedTuple):
    """Confidences [n] with their log-odds, which keep the digits that are lost near 1."""

    confidence: Tensor
    log_odds: Tensor

    @classmethod
    def from_confidence(cls, confidence: Tensor) -> "Stated":
        return cls(confidence, confidence.log() - (-confidence).log1p())


class Fit(NamedTuple):
    parameters: Parameters
    rows: int
    converged: bool = True
    at_bound: bool = False


Fits = dict[tuple[int, int], Fit]  # by model, and by 0 for all rows or 1 + the fold left out


class Curve(NamedTuple):
    """How to fit a curve to rows, or to the weighted means of merged ones, and how to apply it."""

    fit: Callable[[Floats, Floats, Floats, Floats, HistogramSettings], Fit]  # c, log-odds, y, w
    apply: Callable[[Parameters, Stated], Stated]  # with lists as tensors
    is_smooth: bool = False  # if so, its parameters are numbers, and each row may have its own


def _logistic(names: list[str], features: Callable[[Tensor], list[Tensor]], rising: bool) -> Curve:
    """Make a logistic regression on features of the log-odds, with no slope below 0 if `rising`."""

    def design(log_odds: Tensor, certain: Tensor | float) -> list[Tensor]:
        finite = torch.where(log_odds.isinf(), log_odds.sign() * certain, log_odds)
        return [*features(finite), torch.ones_like(finite)]

    def fit(
        _: Floats, log_odds: Floats, outcome: Floats, weight: Floats, __: HistogramSettings
    ) -> Fit:
        # A confidence of 0 or 1 has no log-odds. It counts as twice as sure as the surest other.
        sizes = np.abs(log_odds)
        certain = float(sizes.max(initial=0, where=np.isfinite(sizes))) + math.log(2)
        share = weight / weight.sum()
        columns = torch.stack(design(torch.tensor(log_odds), certain)).numpy()
        # Standardised, as a score of uncertainty may have any origin and unit.
        centres, rounding = np.einsum("in,n->i", columns, share), 1e-9 * np.abs(columns).max(axis=1)
        centres[-1] = 0
        columns -= centres[:, None]
        scales = np.sqrt(np.einsum("in,in,n->i", columns, columns, share))
        scales = np.where(scales > rounding, scales, np.inf)
        columns *= (1 - 2 * outcome) / scales[:, None]
        optimum = logistic.minimise(columns, share, rising)
        coefficients = optimum.coefficients / scales
        coefficients[-1] -= coefficients @ centres
        parameters = dict(zip(names, coefficients.tolist(), strict=True))
        parameters["certain"] = certain
        return Fit(parameters, len(weight), optimum.converged, optimum.loss < _NO_LOSS)

    def apply(parameters: Parameters, stated: Stated) -> Stated:
        columns = design(stated.log_odds, parameters["certain"])
        terms = (parameters[name] * column for name, column in zip(names, columns, strict=True))
        log_odds = functools.reduce(torch.add, terms)
        return Stated(expit(log_odds), log_odds)

    return Curve(fit, apply, is_smooth=True)


def _tidied(rates: Floats) -> list[float]:
    """Snap rates to simple fractions, so that rounding breaks no tie and crosses no bin edge."""
    tidied = []
    for rate in rates.clip(0, 1).tolist():
        near = float(Fraction(rate).limit_denominator(10_000))
        tidied.append(near if math.isclose(near, rate, rel_tol=1e-13) else rate)
    return tidied


def _fit_isotonic(
    confidence: Floats, _: Floats, outcome: Floats, weight: Floats, __: HistogramSettings
) -> Fit:
    levels, of_row = np.unique(confidence, return_inverse=True)
    weights = np.bincount(of_row, weight)
    means = np.bincount(of_row, weight * outcome) / weights
    rates = scipy.optimize.isotonic_regression(means, weights=weights)
    ends = np.union1d(rates.blocks[:-1], rates.blocks[1:] - 1)
    return Fit({"from": levels[ends].tolist(), "to": _tidied(rates.x[ends])}, len(weight))


def _apply_isotonic(parameters: Parameters, stated: Stated) -> Stated:
    knots, rates = parameters["from"], parameters["to"]
    confidence = stated.confidence.clamp(knots[:1], knots[-1:])
    after = torch.searchsorted(knots, confidence, right=True)
    left, right = after - 1, after.clamp(max=len(knots) - 1)
    # A power of two changes no digit, and keeps the slope between tiny knots finite.
    run, beyond = ((end - knots[left]) * 2.0**200 for end in (knots[right], confidence))
    rise = torch.where(beyond == 0, 0, (rates[right] - rates[left]) / run * beyond)
    return Stated.from_confidence(rates[left] + rise)


def _fit_histogram(
    confidence: Floats, _: Floats, outcome: Floats, weight: Floats, settings: HistogramSettings
) -> Fit:
    bins = settings.bins
    edges = np.arange(1, bins) / bins
    if settings.scheme == "mass":
        order = np.argsort(confidence)
        reached = np.cumsum(weight[order], dtype=np.longdouble)
        edges = np.unique(confidence[order[binning.mass_stops(reached, bins)]])
    else:
        edges *= 1 + _EDGE_SLACK
    of_row = edges.searchsorted(confidence)
    weights = np.bincount(of_row, weight, len(edges) + 1)
    right = np.bincount(of_row, weight * outcome, len(edges) + 1)
    middles = (np.append(0, edges) + np.append(edges, 1)) / 2  # for bins with no fit row
    rates = np.divide(right, weights, out=middles, where=weights > 0)
    return Fit({"edges": edges.tolist(), "to": _tidied(rates)}, len(weight))


def _apply_histogram(parameters: Parameters, stated: Stated) -> Stated:
    of_row = torch.searchsorted(parameters["edges"], stated.confidence.contiguous())
    return Stated.from_confidence(parameters["to"][of_row])


CURVES = {
    "platt": _logistic(["slope", "intercept"], lambda log_odds: [log_odds], rising=False),
    "beta": _logistic(
        ["a", "b", "c"], lambda odds: [log_expit(odds), -log_expit(-odds)], rising=True
    ),
    "isotonic": Curve(_fit_isotonic, _apply_isotonic),
    "histogram": Curve(_fit_histogram, _apply_histogram),
}
