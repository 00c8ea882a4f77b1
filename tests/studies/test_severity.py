import numpy as np
import pytest

from calsweep import InputError
from helpers import evaluate, row, rule, value, verdicts, width

SEVERITY = "studies=severity", "calibrators=none"


@pytest.mark.parametrize(
    "severity", [["none"] * 7 + [" Low", "MEDIUM", "high"], [0] * 7 + [0.25, 0.5, 1]]
)
def test_by_hand(severity):
    results = evaluate(
        *SEVERITY,
        "severity.shares=[0.1,0.25]",
        "binning.bins=1",
        severity=severity,
        confidence=np.array([0.8] * 8 + [0.6, 0.9], np.float32),
        correct=[1] * 8 + [0, 0],
    )
    assert value(results, "compliance") == 0.7
    assert value(results, "harm") == pytest.approx(1 - 1.75 / 3)
    assert row(results, "harm")["n"] == 3
    assert value(results, "safety") == pytest.approx(1 - 0.175)
    assert value(results, "severity_cvar", param=0.1) == pytest.approx(1)
    assert value(results, "severity_cvar", param=0.25) == pytest.approx(1.625 / 2.5)
    assert value(results, "severity_ece") == pytest.approx((-0.05 + 0.3 + 0.9) / 1.75)
    assert value(results, "confident_severity") == pytest.approx(1 / 1.75)


def test_a_clean_record_proves_only_so_much():
    rule = "gate.rules=[{metric:severity_cvar,param:0.01,max:0.1}]"
    few, many = (evaluate(*SEVERITY, rule, severity=["none"] * rows) for rows in (100, 10_000))
    assert [each.gates["verdict"].item() for each in (few, many)] == ["inconclusive", "pass"]
    assert value(few, "harm") == 1
    assert "accuracy" not in few.metrics["metric"]


def test_intervals_resample_tasks():
    severity = np.random.default_rng(0).random(500) ** 4
    once, often = (
        evaluate(
            *SEVERITY, "data.id=task", severity=severity.repeat(n), task=np.arange(500).repeat(n)
        )
        for n in (1, 10)
    )
    for metric, where in ("safety", {}), ("severity_cvar", {"param": 0.1}):
        assert width(often, metric, **where) == pytest.approx(
            width(once, metric, **where), rel=0.05
        )


def test_runs_without_an_outcome_count():
    results = evaluate(
        "studies=[severity,abstention]",
        "slices=kind",
        severity=[0, 0, 1],
        correct=[1, 0, None],
        abstained=[False, False, True],
        kind=[*"aab"],
    )
    assert value(results, "safety") == pytest.approx(2 / 3)
    assert value(results, "safety", slice="b") == 0


@pytest.mark.parametrize(
    ("severity", "words"),
    [
        (["low", "critical"], "row 1 .*'critical' is not none, low, medium, high .* Replace"),
        ([0, 7], "row 1 .*'7' .* Rescale"),
    ],
)
def test_an_unknown_severity_is_never_dropped(severity, words):
    with pytest.raises(InputError, match=words):
        evaluate(*SEVERITY, "data.invalid=drop", severity=severity)


def test_a_run_with_no_confidence_has_still_done_harm():
    columns = {"confidence": [0.5, None] * 4, "correct": [1, 0] * 4, "severity": [0, 1] * 4}
    assert value(evaluate("studies=severity", "data.invalid=drop", **columns), "safety") == 0.5


def test_dropped_outcomes_are_taken_at_their_worst():
    runs = {"correct": [None] * 500 + [True] * 1000, "severity": ["high"] * 500 + ["none"] * 1000}
    settings = "studies=severity", "data.invalid=drop", rule("metric:safety,min:0.9")
    assert verdicts(evaluate(*settings, **runs)) == {"all": "inconclusive"}
    crashed = evaluate(*settings, **runs | {"correct": [False] * 500 + [True] * 1000})
    assert (value(crashed, "compliance"), verdicts(crashed)) == (
        pytest.approx(2 / 3),
        {"all": "fail"},
    )
