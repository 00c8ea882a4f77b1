import math

import numpy as np
import polars as pl
import pytest

import calsweep
from calsweep.gate.looks import Looks
from helpers import evaluate, row, rule, stated, verdicts

MANY, PLAIN = "gate.looks=many", "calibrators=none"


def kappa(n, family=1):
    tuned = 3000 / (2 * math.log(20) + math.log(1 + 2 * math.log(20)))
    return (
        math.sqrt(2 * (1 + tuned / n) * math.log(1 + math.sqrt(1 + n / tuned) * family / 0.05))
        / 1.959964
    )


@pytest.mark.parametrize(
    "demand",
    ["metric:ece,max:0.1", "metric:accuracy,min:0.6", "metric:gap,max:0.1", "metric:auroc,min:0.5"],
)
@pytest.mark.parametrize("gap", [0.15, -0.15])
def test_both_ends_are_stretched(demand, gap):
    results = evaluate(MANY, PLAIN, rule(demand), **stated(3000, gap=gap))
    check = results.gates.row(0, named=True)
    once = row(results, check["metric"])
    ends = (
        abs(once["value"] + kappa(3000) * (once[end] - once["value"]))
        for end in ("ci_low", "ci_high")
    )
    assert [check["ci_low"], check["ci_high"]] == pytest.approx(sorted(ends))


def test_repeats_count_once():
    frame = pl.DataFrame(stated(300)).with_row_index("question")
    results = calsweep.evaluate(
        data=pl.concat([frame] * 10), overrides=[MANY, PLAIN, rule("metric:accuracy,min:0.5")]
    )
    once, check = row(results, "accuracy"), results.gates.row(0, named=True)
    assert (check["value"] - check["ci_low"]) / (once["value"] - once["ci_low"]) == pytest.approx(
        kappa(300)
    )


def test_a_fail_among_slices_is_stretched_further():
    topic = np.arange(20_000) % 10
    results = evaluate(
        MANY,
        PLAIN,
        "gate.epsilon=0.05",
        "slices=topic",
        topic=topic,
        **stated(20_000, gap=0.3 * (topic == 3)),
    )
    check, once = results.gates.filter(slice="3").row(0, named=True), row(results, slice="3")
    assert check["verdict"] == "fail"
    assert check["ci_strict"] == pytest.approx(
        once["value"] - kappa(2000, 10) * (once["value"] - once["ci_low"])
    )


def test_a_walk_seldom_crosses_the_boundary():
    sizes = np.arange(1, 366) * 200
    walks = np.random.default_rng(0).normal(size=(4000, 365)).cumsum(axis=1) / np.sqrt(sizes / 200)
    limits = 1.96 * np.array([Looks(0.025, size).to_pass() for size in sizes])
    assert 0.005 < (walks > limits).any(axis=1).mean() < 0.025
    assert (walks > 1.96).any(axis=1).mean() > 0.2


def test_a_pool_needs_more_rows_too():
    def high(*settings):
        pooled = "gate.epsilon=0.05", "slices=topic", "gate.slices=pooled"
        results = evaluate(PLAIN, *pooled, *settings, topic=np.arange(9000) % 30, **stated(9000))
        return results.gates.filter(metric="pooled_ece")["ci_high"].item()

    assert 1.1 < high(MANY) / high() < 2


def test_a_flag_is_tested_at_a_stricter_level():
    def flagged(slope, *settings):
        turn = np.arange(3000) % 10
        columns = {"turn": turn, "chat": np.arange(3000) // 10, **stated(3000, gap=slope * turn)}
        demand = rule("metric:drift_growing,max:0")
        results = evaluate(PLAIN, "studies=drift", "data.id=chat", demand, *settings, **columns)
        return verdicts(results, metric="drift_growing")["all"]

    slopes = np.arange(2, 30, 2) / 1000
    once, many = ([flagged(slope, *more) for slope in slopes] for more in ([], [MANY]))
    assert 0 < many.count("fail") < once.count("fail")
    assert many.count("pass") == once.count("pass")
