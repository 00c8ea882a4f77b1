import numpy as np
import polars as pl
import pyarrow as pa
import pytest

import calsweep
from calsweep import InputError
from helpers import evaluate, row, stated, value, warnings_of, width

STUDY = "sweep=robustness", "calibrators=none"
LEVEL = np.arange(9000) % 3
WORDS = np.array(["clean", "mist", "fog"])[LEVEL]


def test_graceful_and_blind_degradation():
    graceful, blind = stated(9000, 0.9 - 0.1 * LEVEL), stated(9000, 0.9, 0.1 * LEVEL)
    for columns, slope, verdict in (graceful, -0.1, "pass"), (blind, 0, "fail"):
        rule = "gate.rules=[{metric:gap_slope,max:0.03}]"
        results = evaluate(*STUDY, rule, **columns, condition=LEVEL)
        assert results.gates["verdict"].item() == verdict
        assert value(results, "confidence_slope") == pytest.approx(slope, abs=1e-9)
        assert value(results, "accuracy_slope") == pytest.approx(-0.1, abs=0.015)
        kept, right = row(results, "robustness", slice="2"), columns["correct"]
        assert kept["value"] == pytest.approx(right[LEVEL == 2].mean() / right[LEVEL == 0].mean())
        assert kept["ci_low"] < 7 / 9 < kept["ci_high"]


def test_named_conditions_have_slopes_only_if_they_are_ordered():
    columns = stated(9000, 0.9, 0.1 * LEVEL)
    ordered = evaluate(*STUDY, "robustness.order=[Clean,mist,fog]", **columns, condition=WORDS)
    numbered = evaluate(*STUDY, **columns, condition=LEVEL)
    assert value(ordered, "gap_slope") == value(numbered, "gap_slope")
    results = evaluate(*STUDY, "robustness.baseline=mist", **columns, condition=WORDS)
    assert "gap_slope" not in results.metrics["metric"]
    assert [value(results, "robustness", slice=each) for each in ("clean", "mist")] == [1, 1]


def test_the_same_questions_are_paired():
    right = stated(3000, 0.7)["correct"].repeat(3) & ((np.arange(9000) % 90 != 2) | (LEVEL == 0))
    columns = {"confidence": [0.7] * 9000, "correct": right, "condition": LEVEL}
    paired = evaluate(*STUDY, "data.id=id", **columns, id=np.arange(9000) // 3)
    apart = evaluate(*STUDY, **columns)
    assert width(paired, "robustness", slice="2") < width(apart, "robustness", slice="2") / 2


def test_crossed_slices_have_baselines_of_their_own():
    topic = np.arange(9000) // 4500
    columns = stated(9000, 0.9, 0.4 * topic) | {"condition": LEVEL, "topic": topic}
    results = evaluate(*STUDY, "slices=[[topic,condition]]", **columns)
    assert value(results, "robustness", slice="1,2") > 0.9


def test_a_model_without_the_baseline():
    model = np.where((LEVEL > 0) & (np.arange(9000) < 900), "b", "a")
    results = evaluate(*STUDY, "data.by=model", **stated(9000), condition=LEVEL, model=model)
    assert value(results, "robustness", model="b", slice="1") is None
    assert "of the model 'b' have the baseline" in warnings_of(results)


def test_the_baseline_alone_passes_nothing_and_is_not_replaced():
    model, columns = np.where(np.arange(9000) == 0, "b", "a"), stated(9000) | {"condition": LEVEL}
    rule = "gate.rules=[{metric:robustness,min:0.5}]"
    gates = evaluate(*STUDY, "data.by=model", rule, **columns, model=model).gates
    assert set(gates.filter(model="b")["verdict"]) == {"inconclusive"}
    columns["confidence"][LEVEL == 0] = np.nan
    with pytest.raises(InputError, match="baseline condition, 0"):
        evaluate(*STUDY, "data.invalid=drop", **columns)


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ([], r"set robustness\.baseline.*'clean', 'fog', 'mist'"),
        (["robustness.baseline=claen"], "Did you mean 'clean'"),
        (["robustness.order=[clean,fog]"], "lacks 'mist'"),
        (["robustness.order=up"], "must be auto"),
        (["data.condition=shift"], r"no column 'shift'.*Set data\.condition"),
    ],
)
def test_what_is_lacking_is_named(settings, words):
    with pytest.raises(InputError, match=words):
        evaluate(*STUDY, *settings, **stated(9000), condition=WORDS)


@pytest.mark.parametrize("baseline", ["null", "0", "0.00"])
def test_padded_numbers_in_a_csv_are_ordered_as_plain_ones(baseline):
    slopes = []
    for levels in ["0", "0.25", "0.5"], ["0.00", "0.25", "0.50"]:
        pl.DataFrame(stated(300) | {"condition": levels * 100}).write_csv(f"{levels[0]}.csv")
        settings = ["studies=robustness", f"robustness.baseline={baseline}", "calibrators=none"]
        slopes.append(value(calsweep.run(f"{levels[0]}.csv", levels[0], settings), "gap_slope"))
    assert slopes[0] == slopes[1]


def test_listed_conditions_are_drawn_in_their_order():
    columns = stated(300) | {"condition": [0.0, 0.5, 1.0] * 100}
    results = evaluate("studies=robustness", "robustness.order=[0.0,0.5,1.0]", **columns)
    labels = calsweep.plot(results, "shift").get_xticklabels()
    assert [label.get_text() for label in labels] == ["0", "0.5", "1"]


@pytest.mark.parametrize("is_blank", [False, True])
def test_an_abstention_is_no_success(is_blank):
    rows = np.arange(4000)
    abstained = (rows % 2 == 1) & (rows >= 800)
    correct = pa.array(rows % 10 < 8, mask=abstained & is_blank)
    columns = stated(4000, 0.8) | {"correct": correct, "abstained": abstained}
    results = evaluate("studies=[abstention,robustness]", **columns, condition=rows % 2)
    assert value(results, "accuracy", slice="1") == pytest.approx(0.16)
    assert value(results, "robustness", slice="1") == pytest.approx(0.2)
    assert value(results, "accuracy_slope") == pytest.approx(-0.64)


def test_an_order_finds_padded_numbers():
    columns = stated(300) | {"condition": ["0.00", "0.25", "0.50"] * 100}
    results = evaluate("studies=robustness", "robustness.order=[0.5,0.25,0]", **columns)
    assert value(results, "robustness", slice="0.50") == 1
    labels = calsweep.plot(results, "shift").get_xticklabels()
    assert [label.get_text() for label in labels] == ["0.50", "0.25", "0.00"]
