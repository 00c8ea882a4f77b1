"""Vector scaling and the curves, against scikit-learn and a plain optimiser."""

import json

import numpy as np
import pytest
from scipy import optimize
from scipy.special import expit, log_softmax, logit, softmax
from sklearn.isotonic import IsotonicRegression
from sklearn.linear_model import LogisticRegression

import reference
from calsweep import InputError
from calsweep.calibrate.curves import CURVES
from helpers import evaluate, overconfident, value, warnings_of

NAMES = ["vector", *CURVES]
LOGITS, LABELS = overconfident(900, 4, dtype=np.float64)
LOGITS = log_softmax(np.add(LOGITS, [1, 0, 0, -2]), axis=1)  # as calibrators see probabilities
MARGIN = (LOGITS[:, 0] - LOGITS[:, 1:].mean(axis=1)) / 2
WEIGHTS = np.random.default_rng(0).integers(1, 4, 900).astype(float)
IS_FIT = np.arange(900) < 500
SPLIT = np.where(IS_FIT, "val", "test")


def curve(name, c, y, weights):
    """The calibrator as another library fits it."""
    if name == "isotonic":
        return IsotonicRegression(out_of_bounds="clip").fit(c, y, weights).predict
    if name == "histogram":
        bins = reference.bin_numbers(c, 15)
        rates = [
            np.average(y[bins == b], weights=weights[bins == b]) if b in bins else (b + 0.5) / 15
            for b in range(15)
        ]
        return lambda new: np.array(rates)[reference.bin_numbers(new, 15)]

    def features(c):
        return np.column_stack([logit(c)] if name == "platt" else [np.log(c), -np.log1p(-c)])

    model, kept = LogisticRegression(C=np.inf, tol=1e-10, solver="newton-cholesky"), slice(None)
    if (model.fit(features(c), y, weights).coef_ < 0).any():  # beta calibration then drops that one
        kept = model.coef_[0] > 0
        model.fit(features(c)[:, kept], y, weights)
    return lambda new: model.predict_proba(features(new)[:, kept])[:, 1]


def vector_scaling(logits, labels, weights):
    def loss(pairs):
        logs = log_softmax(logits * pairs[:4] + pairs[4:], axis=1)
        return -np.average(logs[np.arange(len(labels)), labels], weights=weights)

    pairs = optimize.minimize(loss, np.repeat([1.0, 0.0], 4), tol=1e-9).x
    return lambda new: softmax(new * pairs[:4] + pairs[4:], axis=1)


def calibrated(name, fit, scored):
    """The probabilities of the scored rows, and the class that each is about."""
    if name == "vector":
        probs = vector_scaling(LOGITS[fit], LABELS[fit], WEIGHTS[fit])(LOGITS[scored])
        return probs, probs.argmax(axis=1)
    probs, top = softmax(LOGITS, axis=1), LOGITS.argmax(axis=1)
    c = probs.max(axis=1)
    new = curve(name, c[fit], (top == LABELS)[fit].astype(int), WEIGHTS[fit])(c)
    probs *= ((1 - new) / (1 - c))[:, None]
    probs[np.arange(900), top] = new
    return probs[scored], top[scored]


def assert_scores(results, name, probs, top, scored):
    rows, labels, weights = np.arange(len(top)), LABELS[scored], WEIGHTS[scored]
    with np.errstate(divide="ignore"):
        nll = -np.log(probs[rows, labels])
    brier = ((probs - np.eye(4)[labels]) ** 2).sum(axis=1)
    columns = {"confidence": probs[rows, top], "correct": top == labels, "nll": nll, "brier": brier}
    expected = reference.metrics(columns, 1, weights=weights)
    for metric in "accuracy", "confidence", "nll", "brier":
        assert value(results, metric, calibrator=name) == pytest.approx(expected[metric], abs=2e-5)


@pytest.mark.parametrize("kind", ["logits", "probs"])
@pytest.mark.parametrize("name", NAMES)
def test_on_a_split(name, kind, block_bytes):
    block_bytes(4000)
    column = {"logits": LOGITS} if kind == "logits" else {"probs": softmax(LOGITS, axis=1)}
    results = evaluate(
        f"calibrators={name}", "data.weight=w", **column, label=LABELS, w=WEIGHTS, split=SPLIT
    )
    (fit,) = results.calibrators.to_dicts()
    assert (fit["calibrator"], fit["n"], fit["converged"], fit["at_bound"]) == (
        name,
        500,
        True,
        False,
    )
    assert_scores(results, name, *calibrated(name, IS_FIT, ~IS_FIT), ~IS_FIT)


@pytest.mark.parametrize("name", NAMES)
def test_no_row_is_scored_by_a_fit_that_saw_it(name):
    """Two models that are the same, but for the order of their rows."""
    fold, both = np.arange(900) % 3, np.concatenate([np.arange(900), np.arange(900)[::-1]])
    columns = {"logits": LOGITS, "label": LABELS, "w": WEIGHTS, "fold": fold}
    words = f"calibrators={name}", "data={weight:w,by:model}", "split.fold_column=fold"
    results = evaluate(
        *words, model=["a"] * 900 + ["b"] * 900, **{k: v[both] for k, v in columns.items()}
    )
    assert results.calibrators["n"].to_list() == [900, 600, 600, 600] * 2
    parts = [calibrated(name, fold != each, fold == each) for each in range(3)]
    for model in "ab":
        own = type("Some", (), {"metrics": results.metrics.filter(model=model)})
        assert_scores(
            own,
            name,
            *map(np.concatenate, zip(*parts, strict=True)),
            np.argsort(fold, kind="stable"),
        )


@pytest.mark.parametrize("name", CURVES)
@pytest.mark.parametrize("kind", ["logits", "probs", "confidence"])
def test_a_binary_score(name, kind):
    c, y = expit(MARGIN), (LABELS == 0).astype(int)
    columns = {kind: MARGIN if kind == "logits" else c, "label": y, "correct": y}
    results = evaluate(f"calibrators={name}", split=SPLIT, **columns)
    new, y = curve(name, c[IS_FIT], y[IS_FIT], np.ones(500))(c[~IS_FIT]), y[~IS_FIT]
    accuracy = y.mean() if kind == "confidence" else ((new > 0.5) == y).mean()
    found = [value(results, metric, calibrator=name) for metric in ("accuracy", "gap", "brier")]
    assert found == pytest.approx([accuracy, (new - y).mean(), ((new - y) ** 2).mean()], abs=1e-6)


def test_platt_keeps_the_digits_of_huge_logits():
    figures = [
        value(
            evaluate("calibrators=platt", logits=MARGIN * scale, label=LABELS == 0),
            "nll",
            calibrator="platt",
        )
        for scale in (1, 1000)
    ]
    assert figures[1] == pytest.approx(figures[0], rel=1e-6)


def test_stated_certainty_is_one_more_level():
    confidence, correct = (
        np.repeat([0.6, 0.8, 0.9, 1], 100),
        np.arange(400) % 100 < np.repeat([50, 60, 65, 70], 100),
    )
    results = evaluate(
        "calibrators=[platt,beta,isotonic,histogram]",
        "metrics=[nll,ks]",
        confidence=confidence,
        correct=correct,
    )
    assert results.metrics.filter(metric="nll")["value"].max() < 0.68
    assert results.metrics.filter(metric="ks")["value"].max() < 0.03


def test_certain_rows_share_the_rest_evenly():
    probs, label = [[1.0, 0, 0], [1.0, 0]] * 4, [0, 0, 0, 0, 0, 0, 1, 1]
    results = evaluate(
        "calibrators=isotonic", "split.fold_column=f", probs=probs, label=label, f=[0, 1] * 4
    )
    expected = -(6 * np.log(0.75) + np.log(0.125) + np.log(0.25)) / 8
    assert value(results, "nll", calibrator="isotonic") == pytest.approx(expected)


def test_histograms_bins():
    columns = {"confidence": np.float32([0.3, 0.3, 0.35, 0.9] * 2), "correct": [1, 0, 0, 1] * 2}
    found = {}
    for bins in "{bins:10}", "{bins:2,scheme:mass}":
        results = evaluate(
            "calibrators=histogram",
            f"histogram={bins}",
            **columns,
            split=["val"] * 4 + ["test"] * 4,
        )
        found[bins] = json.loads(results.calibrators["parameters"].item())["to"]
    assert found["{bins:10}"][1:5] == pytest.approx([0.15, 0.5, 0, 0.45], abs=1e-6)
    assert found["{bins:2,scheme:mass}"] == [0.5, 0.5]


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize(
    ("logits", "label", "confidence", "at_bound"),
    [
        ([[2.0, 0], [0, 1.0]] * 4, [0, 1] * 4, 1, True),
        ([[1.0, 0]] * 8, [0, 0, 0, 1] * 2, 0.75, False),
        ([[0.0, 0, -np.inf]] * 8, [0, 0, 0, 1] * 2, 0.75, False),
    ],
    ids=["all right", "constant", "masked"],
)
def test_extremes(name, logits, label, confidence, at_bound):
    results = evaluate(
        f"calibrators={name}", logits=logits, label=label, split=["val"] * 4 + ["test"] * 4
    )
    assert value(results, "confidence", calibrator=name) == pytest.approx(confidence, abs=1e-3)
    assert results.calibrators.select("converged", "at_bound").row(0) == (True, at_bound)
    assert ("goes to certainty" in warnings_of(results)) == at_bound


def test_a_label_that_no_fit_row_has():
    labels = np.where(IS_FIT & (LABELS == 3), 0, LABELS)
    results = evaluate("calibrators=vector", logits=LOGITS, label=labels, split=SPLIT)
    assert "all but rules out 1 label" in warnings_of(results)
    assert 2 < value(results, "nll", calibrator="vector") < 10


@pytest.mark.parametrize("name", NAMES)
def test_bad_fit_rows_are_dropped_and_too_few_are_refused(name):
    bad = np.where(np.arange(900)[:, None] % 10 == 0, np.nan, LOGITS)
    good = np.arange(900) % 10 > 0
    dropping = evaluate(
        f"calibrators={name}", "data.invalid=drop", logits=bad, label=LABELS, split=SPLIT
    )
    clean = evaluate(
        f"calibrators={name}", logits=LOGITS[good], label=LABELS[good], split=SPLIT[good]
    )
    assert dropping.metrics["value"].to_list() == pytest.approx(clean.metrics["value"].to_list())
    with pytest.raises(InputError, match="too few to cross-fit"):
        evaluate(f"calibrators={name}", logits=LOGITS[:1], label=LABELS[:1])


def test_vector_scaling_streams_in_few_passes(write, run, monkeypatch):
    logits, labels = overconfident(5000, 30)
    path, passes = write(logits=logits, label=labels), []
    monkeypatch.setattr(
        "calsweep.core.monitor.Monitor.task", lambda _, name, __: passes.append(name) or id
    )
    cached = run(path, "calibrators=vector")
    assert 3 < sum("vector" in name for name in passes) < 40
    streamed = run(path, "calibrators=vector", "memory_gb=0")
    assert streamed.metrics["value"].to_list() == pytest.approx(cached.metrics["value"].to_list())
