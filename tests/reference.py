"""Slow and obvious float64 versions of everything. Nothing here imports calsweep."""

import collections
import itertools
import math
from fractions import Fraction

import numpy as np
from scipy import optimize, special

_MASK = 2**64 - 1


def scores(logits, labels, beta=1.0):
    """Confidence, correctness, NLL and Brier score of each row. beta may differ by row."""
    logits = np.asarray(logits, np.float64)
    logs = special.log_softmax(logits * np.reshape(beta, (-1, 1)), axis=1)
    onehot = np.arange(logits.shape[1]) == np.asarray(labels)[:, None]
    return {
        "confidence": np.exp(logs).max(axis=1),
        "correct": logits.argmax(axis=1) == labels,
        "nll": -logs[onehot],
        "brier": ((np.exp(logs) - onehot) ** 2).sum(axis=1),
    }


def derivatives(logits, labels, beta):
    """[n, 5]: each row's NLL, and β^k times its k-th derivative in β."""
    scaled = np.asarray(logits, np.float64) * np.reshape(beta, (-1, 1))
    scaled = scaled - scaled.max(axis=1, keepdims=True)
    probabilities = special.softmax(scaled, axis=1)
    finite = np.where(probabilities > 0, scaled, 0)
    mean = (probabilities * finite).sum(axis=1)
    central = [(probabilities * (finite - mean[:, None]) ** k).sum(axis=1) for k in (2, 3, 4)]
    central[2] -= 3 * central[0] ** 2
    of_label = scaled[np.arange(len(labels)), labels]
    return np.stack([special.logsumexp(scaled, axis=1) - of_label, mean - of_label, *central], 1)


def sketch(logits, labels):
    rows = []
    for row, label in zip(np.asarray(logits, np.float64), labels, strict=True):
        top = int(row.argmax())
        others = np.delete(row, top)
        if (second := others.max()) == -math.inf:
            rows.append(
                [top, math.inf, math.inf if label == top else 0, *[math.log(len(others))] * 25]
            )
            continue
        nodes = [special.logsumexp(2 ** (k / 4) * (others - second)) for k in range(-12, 13)]
        of_label = -math.inf if row[label] <= -9984 else row[label]  # a mark for "not listed"
        rows.append([top, row[top] - second, of_label - second, *nodes])
    return np.array(rows)


def temperature(logits, labels, weights=None):
    def slope(log_t):
        return np.average(derivatives(logits, labels, math.exp(-log_t))[:, 1], weights=weights)

    if slope(math.log(1000)) >= 0:
        return 1000.0
    if slope(math.log(0.001)) <= 0:
        return 0.001
    return math.exp(optimize.brentq(slope, math.log(0.001), math.log(1000), xtol=1e-13))


def bin_numbers(confidence, bins, scheme="width", closed="right", weights=None):
    if scheme == "width":
        edges = [k / bins for k in range(1, bins)]
        passed = (lambda c, edge: c > edge) if closed == "right" else (lambda c, edge: c >= edge)
        return np.array([sum(passed(c, edge) for edge in edges) for c in confidence])
    # A row's bin follows from the weight that lies strictly below its confidence.
    weights = np.ones(len(confidence)) if weights is None else np.asarray(weights, float)
    total = Fraction(weights.sum())
    return np.array(
        [int(Fraction(weights[confidence < c].sum()) * bins / total) for c in confidence]
    )


def binned(confidence, outcome, bins, scheme="width", closed="right", weights=None):
    confidence = np.asarray(confidence, np.float64)
    weights = np.ones(len(confidence)) if weights is None else np.asarray(weights, float)
    numbers = bin_numbers(confidence, bins, scheme, closed, weights)
    members = [numbers == number for number in np.unique(numbers)]
    shares = np.array([weights[rows].sum() / weights.sum() for rows in members])
    gaps = np.array(
        [np.average((confidence - outcome)[rows], weights=weights[rows]) for rows in members]
    )
    return {
        "ece": shares @ np.abs(gaps),
        "rmsce": math.sqrt(shares @ gaps**2),
        "mce": np.abs(gaps).max(),
    }


def metrics(rows, bins=15, scheme="width", closed="right", weights=None):
    """Every metric of rows as `scores` gives them, with `outcome` where it is not `correct`."""
    outcome = rows.get("outcome", rows["correct"])
    means = {
        "accuracy": rows["correct"],
        "confidence": rows["confidence"],
        "gap": rows["confidence"] - outcome,
        "nll": rows["nll"],
        "brier": rows["brier"],
    }
    averages = {name: np.average(column, weights=weights) for name, column in means.items()}
    return averages | binned(rows["confidence"], outcome, bins, scheme, closed, weights)


def every_metric(probabilities, labels, weights, bins=15, positive=False, scalar=False):
    """All but calibration_p. Undefined ones are None. The floor is exact, so keep rows few."""
    rows, classes = probabilities.shape
    share, onehot = weights / weights.sum(), np.eye(classes)[labels]
    top, right = probabilities.max(axis=1), probabilities.argmax(axis=1) == labels
    c, y = (probabilities[:, 1], labels) if positive else (top, right.astype(int))
    scale = 0.5 if scalar else 1
    brier = scale * ((probabilities - onehot) ** 2).sum(axis=1)
    nll = -np.log(probabilities[np.arange(rows), labels])
    found = metrics(
        {"confidence": c, "outcome": y, "correct": right, "nll": nll, "brier": brier},
        bins,
        weights=weights,
    )

    found["entropy"] = share @ -np.log(probabilities**probabilities).sum(axis=1)
    found["observed_expected"] = share @ y / (share @ c) if share @ c else None
    numbers = bin_numbers(c, bins)
    members = [numbers == number for number in np.unique(numbers)]
    squares = []
    for own in (each for each in members if each.sum() > 1):
        accuracy, gap = (np.average(each[own], weights=share[own]) for each in (y, c - y))
        effective = share[own].sum() ** 2 / (share[own] ** 2).sum()
        squares.append(share[own].sum() * (gap**2 - accuracy * (1 - accuracy) / (effective - 1)))

    at_least = top[None, :] >= top[:, None]
    at_least_half = (at_least + (top[None, :] > top[:, None]).astype(float)) / 2
    pairs = np.outer(share * y, share * (1 - y))
    recalibrated, uncertainty = (
        share @ (isotonic(c, y, weights) - y) ** 2,
        (share @ y) * (share @ (1 - y)),
    )
    frequencies = share @ onehot
    of_frequencies = scale * share @ ((frequencies - onehot) ** 2).sum(axis=1)
    terms = share * (1 - 2 * c)
    z = terms @ (y - c) / math.sqrt(terms**2 @ (c * (1 - c)))
    return (
        found
        | cox(np.log(c / (1 - c)), y, share)
        | {
            "spiegelhalter_p": math.erfc(abs(z) / math.sqrt(2)),
            "debiased_rmsce": math.sqrt(max(0, sum(squares))) if squares else None,
            "ece_floor": sum(expected_residual(c[own], share[own]) for own in members),
            "classwise_ece": np.mean(
                [
                    binned(p, hits, bins, weights=weights)["ece"]
                    for p, hits in zip(probabilities.T, onehot.T, strict=True)
                ]
            ),
            "sweep_ece": sweep_ece(c, y, weights),
            "smooth_ece": smooth_ece(c, y, share),
            "ks": max(abs(share[c <= level] @ (c - y)[c <= level]) for level in c),
            "miscalibration": share @ (c - y) ** 2 - recalibrated,
            "discrimination": uncertainty - recalibrated,
            "uncertainty": uncertainty,
            "separation": (pairs * (c[:, None] - c)).sum() / pairs.sum() if pairs.any() else None,
            "auroc": (pairs * (1 + np.sign(c[:, None] - c)) / 2).sum() / pairs.sum()
            if pairs.any()
            else None,
            "aurc": share @ (at_least @ (share * ~right) / (at_least @ share)),
            "augrc": share @ at_least_half @ (share * ~right),
            "majority_accuracy": frequencies.max(),
            "brier_skill": 1 - share @ brier / of_frequencies if len(set(labels)) > 1 else None,
        }
    )


def cox(odds, y, share):
    """By one search for a root within another."""

    def intercept(slope):
        def score(at):
            return share @ (y - special.expit(at + slope * odds))

        return optimize.brentq(score, -1e9, 1e9, xtol=1e-14, maxiter=500)

    def slope_score(slope):
        return (share * odds) @ (y - special.expit(intercept(slope) + slope * odds))

    ones, zeros = odds[y == 1], odds[y == 0]
    found = dict.fromkeys(["cox_slope", "cox_intercept", "calibration_in_the_large"])
    if len(ones) and len(zeros):
        found["calibration_in_the_large"] = intercept(1)
        if ones.min() < zeros.max() and zeros.min() < ones.max():
            slope = optimize.brentq(slope_score, -1e5, 1e5, xtol=1e-14, maxiter=500)
            found |= {"cox_slope": slope, "cox_intercept": intercept(slope)}
    return found


def isotonic(c, y, weights):
    """By the formula of the largest least mean."""
    levels = np.unique(c)

    def mean(low, high):
        return np.average(y[(c >= low) & (c <= high)], weights=weights[(c >= low) & (c <= high)])

    means = {(low, high): mean(low, high) for low in levels for high in levels[levels >= low]}
    fit = {
        at: max(
            min(means[low, high] for high in levels[levels >= at]) for low in levels[levels <= at]
        )
        for at in levels
    }
    return np.array([fit[each] for each in c])


def expected_residual(c, share):
    """E|Σ share·(c − y)| for y ~ Bernoulli(c), by following every value of the sum."""
    chances = {0.0: 1.0}
    for p, w in zip(c, share, strict=True):
        before, chances = chances, collections.defaultdict(float)
        for total, chance in before.items():
            chances[total] += chance * (1 - p)
            chances[round(total + w, 13)] += chance * p
    return sum(chance * abs(total - share @ c) for total, chance in chances.items())


def sweep_ece(c, y, weights):
    def rises(numbers):
        rates = [
            np.average(y[numbers == n], weights=weights[numbers == n]) for n in np.unique(numbers)
        ]
        return (np.diff(rates) > -1e-10).all()

    if rises(c):
        return (
            sum(abs(weights[c == level] @ (c - y)[c == level]) for level in np.unique(c))
            / weights.sum()
        )
    broken = next(
        b for b in itertools.count(2) if not rises(bin_numbers(c, b, "mass", weights=weights))
    )
    return binned(c, y, broken - 1, "mass", weights=weights)["ece"]


def smooth_ece(c, y, share):
    grid = (np.arange(1500) + 0.5) / 1500
    images = np.array([2 * turn + side * c for turn in range(-3, 4) for side in (1, -1)])

    def surplus(bandwidth):
        kernel = np.exp(-(((grid[:, None, None] - images) / bandwidth) ** 2) / 2).sum(axis=1)
        return (
            np.abs(kernel @ (share * (c - y))).mean() / (bandwidth * math.sqrt(2 * math.pi))
            - bandwidth
        )

    if surplus(0.002) < 0:  # the grid is too coarse for less, and a lone row needs no smoothing
        return surplus(0.002) + 0.002
    return optimize.brentq(surplus, 0.002, 1.01, xtol=1e-7)


def tally(columns, weights, cuts, buckets, bucket_count):
    sums = np.zeros((1 + len(columns), len(cuts) + 1, bucket_count))
    cells = (np.asarray(columns[0], np.float64)[:, None] > cuts).sum(axis=1)
    for index, column in enumerate([1, *columns]):
        np.add.at(sums[index], (cells, buckets), weights * np.asarray(column, np.float64))
    return sums, np.bincount(cells, minlength=len(cuts) + 1)


def seeded_hash(key, seed):
    def mix(x):
        x = ((x ^ x >> 30) * 0xBF58476D1CE4E5B9) & _MASK
        x = ((x ^ x >> 27) * 0x94D049BB133111EB) & _MASK
        return x ^ x >> 31

    golden = 0x9E3779B97F4A7C15
    return mix((mix((seed + golden) & _MASK) + int(key) * golden) & _MASK)


def draws(keys, seed, resamples):
    """[keys, R] Exp(1) weights."""

    def scramble(x):
        x = (x ^ x >> 16) * np.uint32(0x7FEB352D)
        x = (x ^ x >> 15) * np.uint32(0x846CA68B)
        return x ^ x >> 16

    states = np.array([seeded_hash(key, seed) for key in keys], np.uint64)[:, None]
    counters = np.arange(resamples, dtype=np.uint32) * np.uint32(0x9E3779B9) + states.astype(
        np.uint32
    )
    bits = scramble(scramble(counters) ^ (states >> 32).astype(np.uint32))
    return -np.log(((bits >> 9) + 0.5) / 2**23)
