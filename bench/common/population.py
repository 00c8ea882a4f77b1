"""Each metric in a simulated population, with the labels averaged out. It uses none of calsweep."""

import numpy as np
import numpy.typing as npt
from scipy import ndimage, optimize, special

Floats = npt.NDArray[np.float64]

BINS = 15
_GRID = 2000


def metrics(
    true: Floats, stated: Floats, top: Floats, confidence: Floats, clip: float
) -> dict[str, float]:
    """Return each metric by name, where labels follow the probabilities `true` [n, K].

    A model states probabilities [n, K], and a confidence [n] in its class `top` [n].
    "ece mass" has equal-mass bins, and "bin 3 width" is a bin's accuracy.
    """
    right, frequencies = true[np.arange(len(true)), top], true.mean(axis=0)
    brier = ((stated * (stated - 2 * true)).sum(axis=1) + 1).mean()
    inner = np.arange(1, BINS) / BINS
    by_class = [
        np.bincount(inner.searchsorted(p), p - q) for p, q in zip(stated.T, true.T, strict=True)
    ]
    values = {
        "accuracy": right.mean(),
        "confidence": confidence.mean(),
        "gap": (confidence - right).mean(),
        "observed_expected": right.mean() / confidence.mean(),
        "nll": -(true * np.log(np.maximum(stated, clip))).sum(axis=1).mean(),
        "brier": brier,
        "entropy": special.entr(stated).sum(axis=1).mean(),
        "classwise_ece width": np.mean([np.abs(sums).sum() for sums in by_class]) / len(true),
        "majority_accuracy": frequencies.max(),
        "brier_skill": 1 - brier / (1 - frequencies @ frequencies),
        "uncertainty": right.mean() * (1 - right.mean()),
        "smooth_ece": _smooth_ece(confidence, right),
        **_ranked(confidence, right),
        **_cox(confidence, right, clip),
    }
    for scheme, edges in {"width": inner, "mass": np.quantile(confidence, inner)}.items():
        bins = edges.searchsorted(confidence)
        counts = np.bincount(bins)
        means = [np.bincount(bins, each) / np.maximum(counts, 1) for each in (confidence, right)]
        share, gap = counts / len(true), np.abs(means[0] - means[1])
        values[f"ece {scheme}"] = share @ gap
        values[f"rmsce {scheme}"] = values[f"debiased_rmsce {scheme}"] = (share @ gap**2) ** 0.5
        values[f"mce {scheme}"] = gap.max()
        values |= {f"bin {index} {scheme}": means[1][index] for index in np.flatnonzero(counts)}
    return {name: float(value) for name, value in values.items()}


def _ranked(confidence: Floats, right: Floats) -> dict[str, float]:
    levels, of_row = np.unique(confidence, return_inverse=True)
    share, ones = np.bincount(of_row) / len(right), np.bincount(of_row, right) / len(right)
    zeros, accuracy = share - ones, ones.sum()
    best = optimize.isotonic_regression(ones / share, weights=share).x
    stated, recalibrated = (share @ each**2 - 2 * ones @ each + accuracy for each in (levels, best))
    wrong, accepted = (each[::-1].cumsum()[::-1] for each in (zeros, share))
    return {
        "ks": np.abs((share * levels - ones).cumsum()).max(),
        "miscalibration": stated - recalibrated,
        "discrimination": accuracy * (1 - accuracy) - recalibrated,
        "separation": levels @ (ones / accuracy - zeros / (1 - accuracy)),
        "auroc": ones @ (zeros.cumsum() - zeros / 2) / (accuracy * (1 - accuracy)),
        "aurc": share @ (wrong / accepted),
        "augrc": share @ (wrong - zeros / 2),
    }


def _cox(confidence: Floats, right: Floats, clip: float) -> dict[str, float]:
    """Fit Cox's line. Under a tiny clip, log-odds end where float64's probabilities do."""
    odds = special.logit(confidence.clip(clip, 1 - max(clip, 1e-16)))

    def scores(intercept: float, slope: float) -> tuple[float, float]:
        residuals = right - special.expit(intercept + slope * odds)
        return residuals.mean(), (residuals * odds).mean()

    intercept, slope = optimize.fsolve(lambda both: scores(*both), [0, 0])
    in_the_large = optimize.brentq(lambda shift: scores(shift, 1)[0], -50, 50)
    return {
        "cox_slope": slope,
        "cox_intercept": intercept,
        "calibration_in_the_large": in_the_large,
    }


def _smooth_ece(confidence: Floats, right: Floats) -> float:
    sums = np.histogram(confidence, _GRID, (0, 1), weights=(confidence - right) / len(right))[0]

    def surplus(bandwidth: float) -> float:
        return np.abs(ndimage.gaussian_filter1d(sums, bandwidth * _GRID)).sum() - bandwidth

    return optimize.brentq(surplus, 1e-7, 1) if surplus(1e-7) > 0 else 0
