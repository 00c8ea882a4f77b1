"""Slow and obvious float64 versions of everything. Nothing here imports calsweep."""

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
    """[n, 4]: each row's NLL, and β^k times its k-th derivative in β."""
    scaled = np.asarray(logits, np.float64) * np.reshape(beta, (-1, 1))
    scaled = scaled - scaled.max(axis=1, keepdims=True)
    probabilities = special.softmax(scaled, axis=1)
    finite = np.where(probabilities > 0, scaled, 0)
    mean = (probabilities * finite).sum(axis=1)
    central = [(probabilities * (finite - mean[:, None]) ** k).sum(axis=1) for k in (2, 3)]
    of_label = scaled[np.arange(len(labels)), labels]
    return np.stack([special.logsumexp(scaled, axis=1) - of_label, mean - of_label, *central], 1)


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
