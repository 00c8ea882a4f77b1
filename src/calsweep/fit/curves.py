"""Calibrators of the confidence alone. Each is a curve from c to the rate of y, as plain data."""

import math
from collections.abc import Callable
from fractions import Fraction
from typing import Any, NamedTuple

import numpy as np

from calsweep import binning
from calsweep.config.schema import Histogram
from calsweep.fit.newton import Floats
from calsweep.lazy import scipy

Parameters = dict[str, Any]

_EDGE_SLACK = 2e-7  # so that float32 0.3 lies on the edge 0.3
_NO_LOSS = 1e-6


class Stated(NamedTuple):
    """Log-odds keep the digits that a confidence near 1 has lost."""

    confidence: Floats
    log_odds: Floats

    @classmethod
    def from_log_odds(cls, log_odds: Floats) -> "Stated":
        return cls(scipy.special.expit(log_odds), log_odds)

    @classmethod
    def from_confidence(cls, confidence: Floats) -> "Stated":
        return cls(confidence, scipy.special.logit(confidence))


class Fit(NamedTuple):
    parameters: Parameters
    rows: int
    converged: bool = True
    at_bound: bool = False


class Curve(NamedTuple):
    """It is fitted on levels: rows, or the weighted means of rows that have been merged."""

    fit: Callable[[Stated, Floats, Floats, Histogram], Fit]  # given outcomes and weights
    apply: Callable[[Parameters, Stated], Stated]


def _logistic(names: list[str], features: Callable[[Floats], list[Floats]], least: float) -> Curve:
    """Logistic regression on features of the log-odds, with slopes of at least `least`."""

    def design(log_odds: Floats, certain: float) -> Floats:
        finite = np.nan_to_num(log_odds, posinf=certain, neginf=-certain)
        return np.array([*features(finite), np.ones(len(finite))])

    def fit(stated: Stated, outcome: Floats, weight: Floats, _: Histogram) -> Fit:
        # A confidence of 0 or 1 has no log-odds. It counts as twice as sure as the surest other.
        sizes = np.abs(stated.log_odds)
        certain = float(sizes.max(initial=0, where=np.isfinite(sizes))) + math.log(2)
        share, columns = weight / weight.sum(), design(stated.log_odds, certain)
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
        coefficients = np.array([parameters[name] for name in names])
        return Stated.from_log_odds(coefficients @ design(stated.log_odds, parameters["certain"]))

    return Curve(fit, apply)


def _tidied(rates: Floats) -> list[float]:
    """Rounding must not part rates that are one simple fraction, or move one off a bin's edge."""
    exact = rates.clip(0, 1).tolist()
    simple = (float(Fraction(rate).limit_denominator(10_000)) for rate in exact)
    return [
        near if math.isclose(near, rate, rel_tol=1e-13) else rate
        for near, rate in zip(simple, exact, strict=True)
    ]


def _fit_isotonic(stated: Stated, outcome: Floats, weight: Floats, _: Histogram) -> Fit:
    levels, of_row = np.unique(stated.confidence, return_inverse=True)
    weights = np.bincount(of_row, weight)
    rates = scipy.optimize.isotonic_regression(
        np.bincount(of_row, weight * outcome) / weights, weights=weights
    )
    ends = np.union1d(rates.blocks[:-1], rates.blocks[1:] - 1)
    return Fit({"from": levels[ends].tolist(), "to": _tidied(rates.x[ends])}, len(weight))


def _apply_isotonic(parameters: Parameters, stated: Stated) -> Stated:
    return Stated.from_confidence(
        np.interp(stated.confidence, parameters["from"], parameters["to"])
    )


def _fit_histogram(stated: Stated, outcome: Floats, weight: Floats, settings: Histogram) -> Fit:
    bins = settings.bins
    edges = np.arange(1, bins) / bins
    if settings.scheme == "mass":
        order = np.argsort(stated.confidence)
        reached = np.cumsum(weight[order], dtype=np.longdouble)
        edges = np.unique(stated.confidence[order[binning.mass_stops(reached, bins)]])
    else:
        edges *= 1 + _EDGE_SLACK
    of_row = edges.searchsorted(stated.confidence)
    weights, right = (
        np.bincount(of_row, terms, len(edges) + 1) for terms in (weight, weight * outcome)
    )
    middles = (np.append(0, edges) + np.append(edges, 1)) / 2  # for bins with no fit row
    rates = np.divide(right, weights, out=middles, where=weights > 0)
    return Fit({"edges": edges.tolist(), "to": _tidied(rates)}, len(weight))


def _apply_histogram(parameters: Parameters, stated: Stated) -> Stated:
    of_row = np.searchsorted(parameters["edges"], stated.confidence)
    return Stated.from_confidence(np.array(parameters["to"])[of_row])


CURVES = {
    "platt": _logistic(["slope", "intercept"], lambda log_odds: [log_odds], -math.inf),
    "beta": _logistic(
        ["a", "b", "c"],
        lambda odds: [scipy.special.log_expit(odds), -scipy.special.log_expit(-odds)],
        0,
    ),
    "isotonic": Curve(_fit_isotonic, _apply_isotonic),
    "histogram": Curve(_fit_histogram, _apply_histogram),
}
