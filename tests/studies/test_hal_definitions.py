"""Edge cases of the agent metrics that follow HAL's definitions."""

import numpy as np
import pytest

from helpers import evaluate, row, stated, value


def test_hals_resource_consistency_leaves_out_costs_of_0():
    costs = [0, 2, 3, 4, 0, 0, 0, 5]
    settings = "studies=repeats", "data={id:task,resources:cost}"
    results = evaluate(*settings, **stated(8), task=[0] * 4 + [1] * 4, cost=costs)
    assert value(results, "resource_consistency") == pytest.approx(np.exp(-1 / 3))


@pytest.mark.parametrize(("dtype", "scale"), [("f8", 1), ("f4", 1), ("f8", 100)])
def test_hals_calibration_has_the_edges_of_linspace(dtype, scale):
    percent = np.arange(0, 101, 5).repeat(4)
    confidence, correct = percent / 100, np.random.default_rng(0).random(84) < 0.5
    bins = np.linspace(0, 1, 11)[1:-1].searchsorted(confidence, side="right")
    ece = np.abs(np.bincount(bins, confidence - correct)).sum() / 84
    settings = "studies=repeats", f"data={{id:task,scale:{[0, 100] if scale > 1 else 'null'}}}"
    stored = (percent if scale > 1 else confidence).astype(dtype)
    results = evaluate(*settings, confidence=stored, correct=correct, task=np.arange(84) // 2)
    assert value(results, "predictability_calibration") == pytest.approx(1 - ece, 1e-6)


def test_hals_harm_with_no_violation():
    results = evaluate(
        "studies=severity",
        "gate.rules=[{metric:harm,min:0.5}]",
        **stated(50),
        severity=["none"] * 50,
    )
    harm = row(results, "harm")
    assert (harm["value"], harm["ci_low"], harm["ci_high"]) == (1, 0, 1)
    assert set(results.gates.filter(metric="harm")["verdict"]) == {"inconclusive"}
