import json

import numpy as np
import polars as pl
import pytest
from scipy.special import expit, logit

from calsweep import InputError
from helpers import assert_same, evaluate, rule, stated, value, verdicts, width

FRACTIONAL = "data.fractional=true"
_rng = np.random.default_rng(0)
CHANCE = _rng.uniform(0.05, 0.95, 1500)
STATED, SHARE = expit(2 * logit(CHANCE)), _rng.binomial(4, CHANCE) / 4
SPLIT = np.where(np.arange(1500) < 700, "val", "test")
CALIBRATORS = "calibrators=[none,temperature,platt,beta,isotonic,histogram]"
LINEAR = "accuracy,confidence,gap,nll,ece,rmsce,mce,ks,smooth_ece,auroc,aurc,cox_slope,separation"


@pytest.mark.parametrize(("role", "outcome"), [("confidence", "correct"), ("probs", "label")])
def test_a_share_counts_as_a_success_and_a_failure_of_those_weights(role, outcome):
    settings = f"metrics=[{LINEAR}]", CALIBRATORS, "studies=tail", "data.clip=1e-9"
    settings += "binning.scheme=[width,mass]", "data.weight=w", "bootstrap.resamples=0"
    w = _rng.lognormal(size=1500)
    found = evaluate(FRACTIONAL, *settings, **{role: STATED, outcome: SHARE}, split=SPLIT, w=w)
    twice = {role: np.tile(STATED, 2), outcome: np.repeat([1, 0], 1500), "split": np.tile(SPLIT, 2)}
    expected = evaluate(*settings, **twice, w=np.append(w * SHARE, w * (1 - SHARE)))
    assert found.metrics["metric"].equals(expected.metrics["metric"])
    np.testing.assert_allclose(found.metrics["value"], expected.metrics["value"], atol=1e-6)
    fit = found.calibrators.filter(calibrator="temperature").row(0, named=True)
    assert (fit["n"], json.loads(fit["parameters"])["temperature"]) == (700, pytest.approx(2, 0.15))


def test_brier_is_the_squared_distance_and_shares_narrow_the_interval():
    shares = evaluate(FRACTIONAL, confidence=STATED, correct=SHARE)
    assert value(shares, "brier") == pytest.approx(np.mean((STATED - SHARE) ** 2))
    single = evaluate(confidence=STATED, correct=_rng.random(1500) < CHANCE)
    assert width(shares, "gap") < 0.7 * width(single, "gap")


def test_whole_outcomes_give_what_they_gave():
    columns = stated(500)
    assert_same(
        evaluate(FRACTIONAL, "sweep=thorough", **columns),
        evaluate("sweep=thorough", **columns),
        1e-7,
    )


def test_a_gate_on_ties_in_a_csv(run):
    ties = pl.DataFrame({"confidence": np.repeat([0.5, 0.9], 400), "correct": 0.5})
    ties.with_columns(judge=pl.col("confidence").cast(str)).write_csv("ties.csv")
    with pytest.raises(InputError, match=r"a share of votes, set data\.fractional=true"):
        run("ties.csv")
    results = run("ties.csv", FRACTIONAL, "slices=judge", "gate.epsilon=0.05", "calibrators=none")
    assert verdicts(results) == {"all": "fail", "0.5": "pass", "0.9": "fail"}


def test_a_preset_leaves_out_what_needs_whole_outcomes():
    results = evaluate(FRACTIONAL, "sweep=metrics", confidence=STATED, correct=SHARE)
    assert "ece" in results.metrics["metric"]
    assert "calibration_p" not in results.metrics["metric"]


@pytest.mark.parametrize(
    ("settings", "columns", "message"),
    [
        ([], {"confidence": [0.5, 0.5], "correct": [0.5, 1.5]}, "row 1 .*1.5 is not a number from"),
        ([], {"logits": np.eye(3), "label": [0, 1, 2]}, "data.fractional does not apply"),
        (["metrics=calibration_p"], stated(9), "calibration_p.* outcomes of 0 or 1"),
        ([rule("metric:debiased_rmsce,max:0.1")], stated(9), "needs outcomes of 0 or 1"),
        (["studies=abstention"], stated(9), "abstention does not go with data.fractional"),
        (["data.pass_mark=0.5"], stated(9), "not go with data.prediction"),
    ],
)
def test_refused(settings, columns, message):
    with pytest.raises(InputError, match=message):
        evaluate(FRACTIONAL, *settings, **columns)
