import numpy as np
import pytest
from scipy import stats

import calsweep
from helpers import assert_same, evaluate, rule, stated, verdicts, warnings_of
from simulations import gate_errors

EACH = "gate.epsilon=0.05", "slices=topic", "calibrators=none"
POOLED = *EACH, "gate.slices=pooled"
TOPIC = np.arange(57).repeat(gate_errors.MMLU)


def subjects(gap=0.0, confidence=None):
    return stated(len(TOPIC), confidence, gap) | {"topic": TOPIC}


def mean_of_slices(results):
    (found,) = results.gates.filter(metric="pooled_ece").to_dicts()
    return found


def test_an_inconclusive_run_names_the_way_out_and_it_works(write, command):
    path = write(**subjects())
    status, _, err = command("run", path, *EACH)
    assert (len(TOPIC), status, "gate.slices=pooled" in err) == (14_042, 4, True)
    assert "would not prove that each slice" in " ".join(err.split())
    status, out, err = command("run", path, *POOLED, "-o", "out")
    assert (status, "more pooled" in out, "gate.slices" in err) == (0, True, False)
    results = calsweep.load("out")
    assert set(results.gates.filter(binding=False)["verdict"]) == {"pooled"}
    assert (mean_of_slices(results)["verdict"], mean_of_slices(results)["n"]) == ("pass", 14_042)
    assert "pooled over the slices by topic" in calsweep.leaderboard(results)["gate"][0]


def test_gaps_that_cancel_in_the_whole_do_not_pass():
    results = evaluate(*POOLED, **subjects(np.where(TOPIC < 38, 0.06, -0.06), 0.7))
    assert verdicts(results, slice_by="all") == {"all": "pass"}
    assert mean_of_slices(results)["verdict"] == "inconclusive"
    assert mean_of_slices(results)["ci_high"] > 0.06


def test_a_slice_that_is_shown_to_fail_still_fails():
    results = evaluate(*POOLED, **subjects(0.3 * (TOPIC == 4)))
    assert verdicts(results, slice_by="all") == {"all": "pass"}
    assert verdicts(results, verdict="fail") == {"4": "fail"}


def test_its_limit_is_where_the_documented_test_turns():
    columns = subjects(confidence=0.7)
    bound = mean_of_slices(evaluate(*POOLED, "bootstrap.buckets=65536", **columns))["ci_high"]
    residual, rows = 0.7 - columns["correct"], gate_errors.MMLU
    sums, squares = np.bincount(TOPIC, residual), np.bincount(TOPIC, residual**2)

    def passes(epsilon):
        variance = (0.3 + epsilon) * (0.7 - epsilon)
        x = 57 + ((sums**2 - squares) / ((rows - 1) * variance)).sum()
        shift = epsilon**2 * len(TOPIC) / variance
        return stats.ncx2.cdf(x, 57, shift) <= 0.025 and x < 57 + shift - 3.92 * shift**0.5

    assert (passes(bound * 0.99), passes(bound)) == (False, True)


def test_under_1000_rows_only_the_slices_own_limits_count():
    columns = stated(900, 0.99) | {"topic": np.arange(900) % 30}
    results = evaluate(*POOLED, **columns)
    own = results.metrics.filter(metric="ece", slice_by="topic")["value"].mean()
    assert mean_of_slices(results)["value"] == pytest.approx(own)


@pytest.mark.parametrize(
    ("text", "is_pooled"),
    [
        ("metric:accuracy,min:0.7", True),
        ("metric:accuracy,min:0.7,slices:topic", False),
        ("metric:ece,max:0.05,slices:[all,'topic=0']", False),
        ("metric:mce,max:0.1", False),
    ],
)
def test_what_has_no_mean_over_slices_must_pass_in_each(text, is_pooled):
    results = evaluate(*POOLED[1:], rule(text), **subjects())
    assert ("inconclusive" not in verdicts(results).values()) == is_pooled
    assert ("must still pass one by one" in warnings_of(results)) != is_pooled


def test_each_model_has_its_own_pool():
    good, bad = subjects(confidence=0.7), subjects(np.where(TOPIC < 38, 0.06, -0.06), 0.7)
    both = {name: np.append(good[name], bad[name]) for name in good}
    gates = evaluate(*POOLED, "data.by=m", **both, m=np.repeat([0, 1], len(TOPIC))).gates
    alone = [mean_of_slices(evaluate(*POOLED, **each))["ci_high"] for each in (good, bad)]
    assert gates.filter(metric="pooled_ece")["ci_high"].to_list() == pytest.approx(alone)


def test_batches_change_nothing(block_bytes):
    whole = evaluate(*POOLED, **subjects())
    block_bytes(10_000)
    assert_same(whole, evaluate(*POOLED, **subjects()), 1e-8)


@pytest.mark.slow
def test_by_simulation():
    assert gate_errors.pooled_passes("calibrated, 0.5 to 1", "plain", trials=40)["%"] >= 90
    assert gate_errors.pooled_passes("beyond, always 0.5", "clusters", trials=60)["%"] <= 5
