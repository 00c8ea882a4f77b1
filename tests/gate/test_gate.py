import re

import numpy as np
import pytest
from scipy import stats

import calsweep
from calsweep import InputError
from calsweep.stats.bootstrap import Bootstrap
from helpers import evaluate, overconfident, row, rule, stated, verdicts
from simulations import gate_errors

GATE = "gate.epsilon=0.05"


@pytest.mark.parametrize(
    ("columns", "verdict", "status"),
    [
        (stated(10_000, 0.65, gap=-0.3), "fail", 3),
        (stated(10_000, 0.95), "pass", 0),
        ({"confidence": [0.99] * 3, "correct": [True] * 3}, "inconclusive", 4),
        ({"confidence": [1.0] * 3, "correct": [True] * 3}, "inconclusive", 4),
    ],
)
def test_verdicts_set_the_exit_status_also_when_resumed(columns, verdict, status, write, command):
    path = write(**columns)
    for done in "1 job done", "1 skipped":
        found, out, _ = command("run", path, "-o", "out", "sweep=gate")
        assert (found, done in out, f"Gate: {verdict}" in out) == (status, True, True)
    assert verdicts(calsweep.run(path, "out", [GATE])) == {"all": verdict}


def test_the_lowest_status_of_several_jobs(write, command):
    write("runs/a.parquet", **stated(30, 0.9))
    assert command("run", "runs/*.parquet", GATE)[0] == 4
    write("runs/b.parquet", **stated(3000, 0.9, gap=0.3))
    assert command("run", "runs/*.parquet", GATE)[0] == 3
    write("runs/c.parquet", other=[1])
    assert command("run", "runs/*.parquet", GATE)[0] == 2


def test_a_bad_slice_of_two_percent_inside_a_passing_whole(write, command):
    is_bad = np.arange(30_000) < 600
    path = write(**stated(30_000, 0.9, gap=0.3 * is_bad), topic=np.where(is_bad, "law", "rest"))
    status, out, _ = command("run", path, GATE, "slices=topic", "-o", "out")
    results = calsweep.load("out")
    assert (status, verdicts(results)) == (3, {"all": "pass", "law": "fail", "rest": "pass"})
    (line,) = [line for line in out.splitlines() if "fail: " in line]
    assert "topic=law" in line
    assert f"fail: {row(results, slice='law')['value'] - 0.05:.3g} beyond the bound" in line


def test_every_calibrator_has_verdicts_and_one_binds():
    logits, label = overconfident(8000)
    for name, verdict in ("none", "fail"), ("temperature", "pass"):
        results = evaluate(GATE, f"gate.calibrator={name}", logits=logits, label=label)
        assert results.gates["verdict"].to_list() == ["fail", "pass"]
        assert verdicts(results) == {"all": verdict}


@pytest.mark.parametrize(
    ("text", "verdict"),
    [
        ("metric:accuracy,min:0.85", "pass"),
        ("metric:accuracy,min:0.9", "inconclusive"),
        ("metric:accuracy,min:0.95", "fail"),
        ("metric:gap,max:0.05", "fail"),
        ("metric:gap,max:0.15", "pass"),
        ("metric:gap,min:0.05", "pass"),
        ("metric:gap,min:0.15", "fail"),
        ("metric:auroc,min:0.9", "fail"),
        ("metric:mce,max:0.2", "pass"),
        ("metric:brier_skill,min:0", "fail"),
        ("metric:temperature,min:0.9", "fail"),
    ],
)
def test_ceilings_and_floors_on_an_underconfident_model(text, verdict):
    columns = {"confidence": [0.8] * 2000, "correct": np.arange(2000) % 10 > 0}
    assert verdicts(evaluate(rule(text), "metrics=nll", **columns)) == {"all": verdict}


def test_an_infinite_nll_fails_and_an_undefined_figure_does_not_pass():
    certain = {"confidence": [1.0] * 500, "correct": np.arange(500) > 0}
    assert verdicts(evaluate(rule("metric:nll,max:5"), **certain)) == {"all": "fail"}
    certain["correct"][0] = True
    assert verdicts(evaluate(rule("metric:auroc,min:0"), **certain)) == {"all": "inconclusive"}


def with_slices(count, right_of_first, rows=100):
    right = [right_of_first] + [rows * 9 // 10] * (count - 1)
    correct = np.concatenate([np.arange(rows) < each for each in right])
    return {
        "confidence": [0.9] * len(correct),
        "correct": correct,
        "s": np.arange(count).repeat(rows),
    }


@pytest.mark.parametrize(("right", "verdict"), [(80, "inconclusive"), (72, "fail")])
def test_failing_allows_for_the_number_of_slices(right, verdict, monkeypatch):
    asked, stricter = [], Bootstrap.stricter
    monkeypatch.setattr(
        Bootstrap, "stricter", lambda *given: asked.append(given[2]) or stricter(*given)
    )
    settings = rule("metric:accuracy,min:0.89"), "slices=s", "calibrators=none"
    results = evaluate(*settings, "bootstrap.buckets=null", **with_slices(40, right))
    (found,) = results.gates.filter(slice="0").to_dicts()
    assert (found["ci_high"] < 0.89, found["verdict"]) == (True, verdict)
    exact = stats.beta.isf(0.025 / 40, right + 1, 100 - right)
    assert found["ci_strict"] == pytest.approx(exact, abs=0.008)
    assert asked == [pytest.approx(16_000, abs=1)]


def test_a_clear_fail_needs_no_more_replicates_and_its_limit_errs_on_the_safe_side(monkeypatch):
    monkeypatch.setattr(Bootstrap, "stricter", lambda *_: pytest.fail("it drew again"))
    settings = rule("metric:accuracy,min:0.8"), "slices=s", "calibrators=none"
    (found,) = evaluate(*settings, **with_slices(40, 200, 400)).gates.filter(slice="0").to_dicts()
    assert stats.beta.isf(0.025 / 40, 201, 200) < found["ci_strict"] < 0.65
    assert found["verdict"] == "fail"


def test_about_as_many_rows_as_it_says_settle_it():
    (found,) = evaluate(GATE, **stated(300)).gates.filter("binding").to_dicts()
    assert (found["verdict"], 2000 < found["rows_needed"] < 10_000) == ("inconclusive", True)
    assert verdicts(evaluate(GATE, **stated(found["rows_needed"]))) == {"all": "pass"}


def test_small_slices_are_skipped_by_name_and_by_units(write, command):
    topic, unit = np.where(np.arange(6000) < 60, "rare", "common"), np.arange(6000) // 3
    path = write(**stated(6000, 0.95), topic=topic, unit=unit)
    words = "run", path, GATE, "slices=topic", "data.id=unit"
    assert command(*words, "gate.min_units=20")[0] == 4
    status, out, _ = command(*words, "gate.min_units=21")
    assert (status, "Skipped, for too few units: 'topic=rare'" in out) == (0, True)
    assert command(*words, "gate.min_units=9999", rule("metric:gap,max:1,slices:topic"))[0] == 4


@pytest.mark.parametrize(
    ("slices", "judged"),
    [("all", {"all"}), ("false", {"all"}), ("s", {"0", "1"}), ("[all,'s=1']", {"all", "1"})],
)
def test_a_rule_for_some_slices(slices, judged):
    results = evaluate(rule(f"metric:ece,max:1,slices:{slices}"), "slices=s", **with_slices(2, 90))
    assert set(verdicts(results)) == judged


def test_a_named_slice_that_a_model_lacks_does_not_pass():
    columns = with_slices(3, 90) | {
        "s": [0] * 100 + [1] * 100 + [0] * 100,
        "m": ["a"] * 200 + ["b"] * 100,
    }
    results = evaluate(
        rule("metric:ece,max:1,slices:[all,'s=1']"), "slices=s", "data.by=m", **columns
    )
    assert verdicts(results, m="a") == {"all": "pass", "1": "pass"}
    assert verdicts(results, m="b") == {"all": "pass", "1": "inconclusive"}


@pytest.mark.parametrize("column", ["confidence", "correct"])
def test_a_slice_that_was_dropped_whole_does_not_pass(column):
    columns = with_slices(2, 90)
    columns[column] = [*np.array(columns[column], float)[:100], *[None] * 100]
    results = evaluate("gate.epsilon=1", "slices=s", "data.invalid=drop", **columns)
    assert verdicts(results) == {"all": "pass", "0": "pass", "1": "inconclusive"}


def test_a_model_with_nothing_to_judge_does_not_pass():
    columns = stated(4000, 0.95) | {"model": ["a"] * 3999 + ["b"], "w": [1.0] * 3999 + [0.0]}
    gates = evaluate(GATE, "data={by:model,weight:w}", **columns).gates.filter("binding")
    assert gates.select("model", "verdict").rows() == [("a", "pass"), ("b", "inconclusive")]


@pytest.mark.parametrize(
    ("overrides", "words"),
    [
        (["gate.epsilon=5"], "outside the limits"),
        ([GATE, "bootstrap.resamples=0"], "needs intervals"),
        ([GATE, "calibrators=temperature"], "not among the calibrators"),
        ([GATE, "bootstrap.resamples=10"], "to 40 or more"),
        ([rule("metric:gap,min:-0.02")], "absolute value"),
        (["gate.rules=ece"], "is no rule"),
        ([rule("metric:ece")], "needs a max"),
        ([rule("metric:ece,max:low")], "needs a number"),
        ([rule("metric:ece,max:0.1,min:0.2")], "min below max"),
        ([rule("metric:ece,maxx:1")], "Did you mean 'max'"),
        ([rule("metric:brierr,max:1")], "Did you mean 'brier'"),
        ([rule("metric:sweep_ece,max:1")], "has no interval"),
        ([rule("metric:tail_gap,max:1")], "Add studies=tail"),
        ([rule("metric:ece,max:1,slices:s")], "Add it to `slices`"),
        ([rule("metric:ece,max:1,slices:['s=0','s=9']"), "slices=s"], "matches no result on s=9"),
        ([rule("metric:tail_gap,max:1,param:0.2"), "studies=tail"], "matches no result"),
    ],
)
def test_a_gate_that_could_judge_nothing_is_refused(overrides, words):
    with pytest.raises(InputError, match=words):
        evaluate(*overrides, **with_slices(2, 90))


def test_false_verdicts_are_rare():
    assert gate_errors.false_passes("always 0.99", "plain", 100, trials=100)["%"] <= 5
    assert gate_errors.false_fails("0.4 to 1", "plain", 30, trials=10)["%"] == 0


def test_under_an_id_it_says_how_many_units_would_settle_it(write, command):
    path = write(**stated(600), unit=np.arange(600) // 4)
    out = command("run", path, GATE, "data.id=unit", "-o", "out")[1]
    (needed,) = calsweep.load("out").gates.filter("binding")["rows_needed"]
    said = int(
        re.search(r"150 values of data.id, and about ([\d,]+) would", out)[1].replace(",", "")
    )
    assert said == pytest.approx(needed / 4, rel=0.05)


@pytest.mark.parametrize("slices", ["", ",slices:'topic=b'"])
def test_no_pass_without_the_slice_that_another_model_fails(slices):
    columns = {"model": np.repeat(["full", "full", "shy"], 500), "confidence": [0.9] * 1500}
    columns |= {"topic": np.repeat(["a", "b", "a"], 500), "correct": np.arange(1500) // 500 != 1}
    settings = "data.by=model", "slices=topic", "calibrators=none"
    results = evaluate(*settings, rule(f"metric:accuracy,min:0.4{slices}"), **columns)
    assert verdicts(results, model="shy")["b"] == "inconclusive"
