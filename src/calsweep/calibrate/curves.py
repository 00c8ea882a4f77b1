"""Calibrators of the confidence alone. Each is a curve from c to the rate of y, as plain data."""

import functools
import math
from collections.abc import Callable
from fractions import Fraction
from typing import Any, NamedTuple

import numpy as np

from calsweep.core.arrays import Floats
from calsweep.core.lazy import Tensor, scipy, torch
from calsweep.core.settings import HistogramSettings
from calsweep.kernels.interface import expit, log_expit
from calsweep.stats import binning

Parameters = dict[str, Any]

_EDGE_SLACK = 2e-7  # so that float32 0.3 lies on the edge 0.3
_NO_LOSS = 1e-6


class Stated(NamedTuple):
    """Log-odds keep the digits that a confidence near 1 has lost."""

    confidence: Tensor
    log_odds: Tensor

    @classmethod
    def from_log_odds(cls, log_odds: Tensor) -> "Stated":
        return cls(expit(log_odds), log_odds)

    @classmethod
    def from_confidence(cls, confidence: Tensor) -> "Stated":
        return cls(confidence, confidence.log() - (-confidence).log1p())


class Fit(NamedTuple):
    parameters: Parameters
    rows: int
    converged: bool = True
    at_bound: bool = False


class Curve(NamedTuple):
    """It is fitted on levels: rows, or the weighted means of rows that have been merged."""

    fit: Callable[
        [Floats, Floats, Floats, Floats, HistogramSettings], Fit
    ]  # c, log-odds, y and weight
    apply: Callable[[Parameters, Stated], Stated]  # with lists as tensors


def _logistic(names: list[str], features: Callable[[Tensor], list[Tensor]], least: float) -> Curve:
    """Logistic regression on features of the log-odds, with slopes of at least `least`."""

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
        scales = np.sqrt(columns**2 @ share).clip(min=1e-9)
        columns *= (1 - 2 * outcome) / scales[:, None]

        def loss(coefficients: Floats) -> tuple[float, Floats]:
            against = coefficients @ columns
            return -scipy.special.log_expit(-against) @ share, columns @ (
                share * scipy.special.expit(against)
            )

        bounds = [(least, None)] * (len(names) - 1) + [(None, None)]
        options = {"ftol": 0, "gtol": 1e-9, "maxiter": 500}
        optimum = scipy.optimize.minimize(
            loss, np.zeros(len(names)), jac=True, method="L-BFGS-B", bounds=bounds, options=options
        )
        pull = (
            np.where((optimum.x <= least) & (optimum.jac > 0), 0, optimum.jac)[:-1],
            optimum.jac[-1],
        )
        converged = bool(np.abs(np.hstack(pull)).max() < 1e-6)
        parameters = dict(zip(names, (optimum.x / scales).tolist(), strict=True))
        return Fit(
            parameters | {"certain": certain}, len(weight), converged, bool(optimum.fun < _NO_LOSS)
        )

    def apply(parameters: Parameters, stated: Stated) -> Stated:
        columns = design(stated.log_odds, parameters["certain"])
        terms = (parameters[name] * column for name, column in zip(names, columns, strict=True))
        return Stated.from_log_odds(functools.reduce(torch.add, terms))

    return Curve(fit, apply)


def _tidied(rates: Floats) -> list[float]:
    """Snaps rates to simple fractions, so that rounding breaks no tie and crosses no bin edge."""
    exact = rates.clip(0, 1).tolist()
    simple = (float(Fraction(rate).limit_denominator(10_000)) for rate in exact)
    return [
        near if math.isclose(near, rate, rel_tol=1e-13) else rate
        for near, rate in zip(simple, exact, strict=True)
    ]


def _fit_isotonic(
    confidence: Floats, _: Floats, outcome: Floats, weight: Floats, __: HistogramSettings
) -> Fit:
    levels, of_row = np.unique(confidence, return_inverse=True)
    weights = np.bincount(of_row, weight)
    rates = scipy.optimize.isotonic_regression(
        np.bincount(of_row, weight * outcome) / weights, weights=weights
    )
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
    weights, right = (
        np.bincount(of_row, terms, len(edges) + 1) for terms in (weight, weight * outcome)
    )
    middles = (np.append(0, edges) + np.append(edges, 1)) / 2  # for bins with no fit row
    rates = np.divide(right, weights, out=middles, where=weights > 0)
    return Fit({"edges": edges.tolist(), "to": _tidied(rates)}, len(weight))


def _apply_histogram(parameters: Parameters, stated: Stated) -> Stated:
    of_row = torch.searchsorted(parameters["edges"], stated.confidence.contiguous())
    return Stated.from_confidence(parameters["to"][of_row])


CURVES = {
    "platt": _logistic(["slope", "intercept"], lambda log_odds: [log_odds], -math.inf),
    "beta": _logistic(["a", "b", "c"], lambda odds: [log_expit(odds), -log_expit(-odds)], 0),
    "isotonic": Curve(_fit_isotonic, _apply_isotonic),
    "histogram": Curve(_fit_histogram, _apply_histogram),
}
