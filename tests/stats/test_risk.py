"""Cox's regression and Spiegelhalter's test. test_every_metric.py holds them to the reference."""

import numpy as np
import pytest
from scipy.special import expit, logit
from sklearn.linear_model import LogisticRegression

from helpers import covers, evaluate, row, rule, value, verdicts, width

RISK = "sweep=risk", "calibrators=none"
FITTED = "cox_slope", "cox_intercept", "calibration_in_the_large"


def risks(rows=4000, slope=0.6, intercept=-0.4):
    rng = np.random.default_rng(0)
    odds = rng.normal(-1, 1.5, rows)
    return {"probs": expit(odds), "label": rng.random(rows) < expit(intercept + slope * odds)}


def test_each_slice_has_scikit_learns_regression():
    sound, wrong = risks(slope=1, intercept=0), risks()
    columns = {name: np.append(sound[name], wrong[name]) for name in sound}
    results = evaluate(*RISK, "slices=site", **columns, site=np.repeat(["a", "b"], 4000))
    for site, own, truths in ("a", sound, (1, 0)), ("b", wrong, (0.6, -0.4)):
        peer = LogisticRegression(C=np.inf, tol=1e-10).fit(
            logit(own["probs"])[:, None], own["label"]
        )
        for metric, fit, truth in zip(FITTED, (peer.coef_, peer.intercept_), truths, strict=False):
            assert value(results, metric, slice=site) == pytest.approx(fit.item(), abs=1e-5)
            assert covers(results, metric, truth, slice=site)
    assert value(results, "spiegelhalter_p", slice="a") > 0.05
    assert value(results, "spiegelhalter_p", slice="b") < 0.001
    assert row(results, "spiegelhalter_p")["ci_low"] is None


@pytest.mark.parametrize(
    ("probs", "label", "given"),
    [
        ([0.1, 0.3, 0.6, 0.9], [0, 0, 1, 1], ["calibration_in_the_large"]),
        ([0.1, 0.5, 0.5, 0.9], [0, 0, 1, 1], ["calibration_in_the_large"]),
        ([0.3, 0.3, 0.3, 0.3], [0, 1, 0, 1], ["calibration_in_the_large"]),
        ([0.1, 0.3, 0.6, 0.9], [1, 1, 1, 1], []),
        ([0.1, 0.3, 0.6, 0.9, 1.0], [0, 1, 0, 1, 0], []),
        ([0.1, 0.3, 0.6, 0.9, 1.0], [0, 1, 0, 1, 1], FITTED),
    ],
    ids=["separable", "all but", "one value", "one class", "sure and wrong", "sure and right"],
)
def test_a_fit_that_does_not_exist_is_null(probs, label, given):
    results = evaluate(*RISK, probs=probs, label=label)
    for metric in FITTED:
        found = row(results, metric)
        assert {found[end] is not None for end in ("value", "ci_low")} == {metric in given}, metric


def test_a_clip_gives_a_sure_error_log_odds():
    probs, label = np.array([0.1, 0.3, 0.6, 0.9, 1.0]), [0, 1, 0, 1, 0]
    clipped = evaluate(*RISK, "data.clip=0.01", probs=probs, label=label)
    by_hand = evaluate(*RISK, probs=probs.clip(max=0.99), label=label)
    assert value(clipped, "cox_slope") == pytest.approx(value(by_hand, "cox_slope"))


def test_copies_of_a_unit_add_no_certainty():
    once = risks(600, 0.8, 0)
    copies = {name: column.repeat(10) for name, column in once.items()}
    alone = evaluate(*RISK, **once)
    copied = evaluate(*RISK, "data.id=unit", **copies, unit=np.arange(600).repeat(10))
    assert width(copied, "cox_slope") == pytest.approx(width(alone, "cox_slope"), rel=0.15)
    assert value(copied, "spiegelhalter_p") > value(alone, "spiegelhalter_p") / 2
    assert value(evaluate(*RISK, **copies), "spiegelhalter_p") < 1e-5
    few = evaluate(*RISK, "data.id=unit", **copies, unit=np.arange(6000) % 10)
    assert value(few, "spiegelhalter_p") is None


@pytest.mark.parametrize(
    ("text", "verdict"),
    [
        ("metric:cox_slope,min:0.8", "fail"),
        ("metric:cox_slope,min:0.4", "pass"),
        ("metric:cox_intercept,max:0.1", "fail"),  # which bounds both signs
    ],
)
def test_rules(text, verdict):
    assert verdicts(evaluate(*RISK, rule(text), **risks())) == {"all": verdict}


def test_a_negative_slope_is_not_taken_for_a_large_one():
    results = evaluate(*RISK, rule("metric:cox_slope,max:0.5"), **risks(slope=-1))
    assert verdicts(results) == {"all": "pass"}


def test_cross_fitting_gives_one_score_no_slope():
    label = np.random.default_rng(0).random(500) < 0.2
    results = evaluate("sweep=risk", probs=np.full(500, 0.3), label=label)
    assert results.metrics.filter(metric="cox_slope")["value"].to_list() == [None, None]
