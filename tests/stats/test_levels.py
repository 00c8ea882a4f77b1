"""Levels keep the order of log-odds, and merge with a stated error where rows would not fit."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from polars.testing import assert_frame_equal
from sklearn.metrics import roc_auc_score

from calsweep.calibrate import fit_rows
from calsweep.engine import budget
from calsweep.stats.summary.levels import FEWEST_LEVELS, confidence_of, level_of, rounded
from helpers import evaluate, overconfident, stated, value, warnings_of

RANKED = [
    "metrics=[ece,rmsce,auroc,aurc,augrc,ks,smooth_ece,miscalibration]",
    "binning.scheme=mass",
    "studies=tail",
    "bootstrap.resamples=400",
]


@given(st.lists(st.floats(2**-30, 1 - 2**-30) | st.sampled_from([0.0, 1.0]), min_size=2))
def test_levels_keep_the_order_and_give_the_confidence_back(confidences):
    ascending = np.unique(confidences)
    levels = level_of(ascending)
    assert (np.diff(levels) > 0).all()
    assert confidence_of(levels).tolist() == ascending.tolist()


@given(st.floats(0, 1), st.integers(0, 30), st.integers(30, 60))
def test_rounding_twice_is_rounding_once(confidence, few, many):
    level = level_of(np.array([confidence]))
    assert rounded(rounded(level, few), many) == rounded(level, many)


@pytest.mark.parametrize("scale", [1, 30, 1000])
@pytest.mark.parametrize("classes", [1, 2, 6])
def test_large_logits_do_not_tie(classes, scale):
    logits, labels = overconfident(3000, max(2, classes), temperature=scale)
    ordered = np.sort(logits.astype(float), axis=1)
    margin = ordered[:, -1] - np.logaddexp.reduce(ordered[:, :-1], axis=1)
    expected = roc_auc_score(logits.argmax(axis=1) == labels, margin)
    if classes == 1:
        logits = logits[:, 1] - logits[:, 0]
        expected = roc_auc_score(labels, logits)
    results = evaluate("metrics=auroc", "calibrators=none", logits=logits, label=labels)
    assert value(results, "auroc") == pytest.approx(expected, abs=2e-5)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("temperature", "extra"),
    [(2, ["data.weight=w", "split.column=null"]), (8, ["calibrators=[none,isotonic,platt]"])],
)
def test_beyond_the_budget_figures_are_within_the_promise_and_say_so(temperature, extra):
    rows, rng = 3 * FEWEST_LEVELS, np.random.default_rng(0)
    logits, labels = overconfident(rows, 3, temperature=temperature)
    split = np.where(rng.random(rows) < 0.5, "val", "test")
    columns = {"logits": logits, "label": labels, "w": rng.random(rows), "split": split}
    exact, merged = (evaluate(*RANKED, *extra, f"memory_gb={gb}", **columns) for gb in (4, 0))
    assert not warnings_of(exact)
    assert "equal-mass bins are within 0.0001, and not exact" in warnings_of(merged)
    errors = (merged.metrics["value"] - exact.metrics["value"]).abs()
    assert 0 < errors.max() < 1e-4
    widths = [side.metrics["ci_high"] - side.metrics["ci_low"] for side in (merged, exact)]
    assert (widths[0] / widths[1]).drop_nans().is_between(0.85, 2).all()


def test_few_distinct_confidences_stay_exact_in_any_budget(monkeypatch):
    columns = stated(5000, gap=0.05)
    columns["confidence"] = columns["confidence"].round(2)
    settings = *RANKED, "calibrators=[none,isotonic]", "split.folds=2"
    exact = evaluate(*settings, **columns)
    for module in budget, fit_rows:
        monkeypatch.setattr(module, "FEWEST_LEVELS", 200)
    merged = evaluate(*settings, "memory_gb=0", **columns)
    assert not warnings_of(merged)
    assert_frame_equal(*(side.metrics.select("metric", "n", "value") for side in (merged, exact)))


def test_a_merged_level_with_much_weight_voids_the_promise(monkeypatch):
    monkeypatch.setattr(budget, "FEWEST_LEVELS", 30)
    results = evaluate("metrics=auroc", "memory_gb=0", **stated(2000))
    assert "may be off by about" in warnings_of(results)
