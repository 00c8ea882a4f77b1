import numpy as np
import polars as pl
import pytest

from calsweep import InputError
from helpers import evaluate, row, stated, value

TAIL = "sweep=tail", "calibrators=none"


def test_a_confident_tail_that_is_wrong():
    columns = stated(20_000)
    columns["correct"] &= (columns["confidence"] < 0.99) | (np.arange(20_000) % 2 == 0)
    rules = (
        "gate.rules=[{metric:tail_gap,param:0.01,max:0.1},{metric:confident_error_rate,max:0.3}]"
    )
    gates = evaluate(*TAIL, "gate.epsilon=0.05", rules, **columns).gates
    assert gates.filter(pl.col("metric") != "tail_ece").select(
        "metric", "param", "verdict"
    ).rows() == [
        ("ece", None, "pass"),
        ("tail_gap", 0.01, "fail"),
        ("confident_error_rate", 0.9, "pass"),
        ("confident_error_rate", 0.99, "fail"),
    ]


def test_epsilon_bounds_the_tails():
    columns, is_sure = stated(20_000), np.arange(20_000) % 12 == 0
    assert set(evaluate(*TAIL, "gate.epsilon=0.05", **stated(200_000)).gates["verdict"]) == {"pass"}
    columns["confidence"] = np.where(is_sure, 0.99, columns["confidence"].clip(max=0.98))
    columns["correct"][is_sure] = np.arange(is_sure.sum()) % 10 < 6
    gates = evaluate(*TAIL, "gate.epsilon=0.05", **columns).gates
    assert gates.filter(metric="ece")["verdict"].to_list() == ["pass"]
    assert "fail" in gates.filter("binding", metric="tail_ece")["verdict"]


def test_against_the_rows_themselves_with_ties_and_weights():
    columns, weight = stated(999), np.random.default_rng(1).lognormal(size=999)
    c, y = columns["confidence"].round(2), columns["correct"]
    results = evaluate(*TAIL, "data.weight=w", confidence=c, correct=y, w=weight)
    for share in 0.5, 0.1, 0.01:
        top = c >= max(least for least in c if weight[c >= least].sum() >= share * weight.sum())
        gap = row(results, "tail_gap", param=share)
        expected = np.average((c - y)[top], weights=weight[top])
        assert (gap["value"], gap["n"]) == (pytest.approx(expected), top.sum())
        alone = evaluate("data.weight=w", confidence=c[top], correct=y[top], w=weight[top])
        assert value(results, "tail_ece", param=share) == pytest.approx(value(alone))
    expected = np.average(~y[c >= 0.9], weights=weight[c >= 0.9])
    assert value(results, "confident_error_rate", param=0.9) == pytest.approx(expected)


@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64])
def test_a_binary_score_is_confident_at_either_end(dtype):
    probs = np.array([0.1, 0.9, 0.9, 0.6], dtype)
    results = evaluate(*TAIL, probs=probs, label=[1, 1, 1, 0])
    sure, surer = (row(results, "confident_error_rate", param=each) for each in (0.9, 0.99))
    assert (sure["value"], sure["n"], surer["value"], surer["n"]) == (1 / 3, 3, None, 0)


def test_the_worst_slice_allows_for_having_been_picked():
    topic = np.arange(30_000) % 30
    results = evaluate(*TAIL, "slices=topic", **stated(30_000, 0.8, 0.05), topic=topic)
    worst = row(results, "worst_slice_ece")
    slices = results.metrics.filter(metric="ece", slice_by="topic")
    assert (worst["value"], worst["ci_high"]) == (slices["value"].max(), slices["ci_high"].max())
    assert 0.02 < worst["ci_low"] < min(0.05, slices["ci_low"].max() - 0.01)


def test_shares_are_checked():
    with pytest.raises(InputError, match=r"tail\.shares must lie"):
        evaluate(*TAIL, "tail.shares=10", **stated(10))


@pytest.mark.parametrize("target", ["top", "positive"])
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("ends", [(0.07, 0.93), (0.1, 0.9)])
def test_p_and_its_complement_stay_tied(ends, dtype, target):
    probs = np.repeat([*ends, 0.4, 0.6], 250).astype(dtype)
    label = np.r_[[1, 0] * 125, [1] * 250, [1, 0] * 250]
    settings = "studies=tail", "tail.shares=0.1", "metrics=aurc", f"data.target={target}"
    results = evaluate(*settings, "calibrators=none", "temperatures=2", probs=probs, label=label)
    assert results.metrics.filter(metric="tail_gap")["n"].to_list() == [500, 500]
    assert value(results, "tail_gap") == pytest.approx(ends[1] - 0.75)
    assert value(results, "aurc", calibrator="fixed") == value(results, "aurc")
