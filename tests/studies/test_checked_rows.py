"""Rules and thresholds where only some rows were checked."""

import numpy as np
import polars as pl

from helpers import covers, evaluate, rule, value, verdicts

PLAIN = "calibrators=none"


def checked_where_sure(rows=20_000):
    """Confidences that are right where they are high, which is where most rows get a label."""
    rng = np.random.default_rng(0)
    confidence = rng.uniform(0.5, 1, rows)
    correct = rng.random(rows) < np.where(confidence > 0.85, confidence, 0.45)
    propensity = np.where(confidence > 0.85, 0.9, 0.05)
    label = pl.Series(correct).scatter(np.flatnonzero(rng.random(rows) > propensity), None)
    return {"confidence": confidence, "correct": label, "propensity": propensity}, correct


def test_under_verification_a_rule_judges_all_rows():
    columns, correct = checked_where_sure()
    results = evaluate(PLAIN, "studies=verification", rule("metric:accuracy,min:0.8"), **columns)
    assert value(results, "accuracy") > 0.85
    assert covers(results, "weighted_accuracy", correct.mean())
    assert verdicts(results) == {"all": "fail"}


def test_a_threshold_for_escalation_allows_for_who_was_checked():
    columns, correct = checked_where_sure()
    settings = "studies=[verification,abstention]", "abstention.error_rates=[0.15]"
    threshold = value(evaluate(PLAIN, *settings, **columns), "escalation_threshold", param=0.15)
    assert 0.05 < 1 - correct[columns["confidence"] >= threshold].mean() < 0.15
