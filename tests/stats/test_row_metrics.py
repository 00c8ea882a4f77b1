"""A user's own function of each row."""

import json
import math
import sys
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import pytest
import torch
from scipy.special import softmax

import calsweep
from calsweep import InputError
from calsweep.sweep.cluster.group import Group
from helpers import as_table, assert_same, evaluate, overconfident, row, stated, value
from loops import fed
from ranks import on_ranks

MODULE = """
import numpy as np

def cost(probabilities, labels, miss=1.0):
    return miss * (1 - probabilities[range(len(labels)), labels])

def wrong(probabilities, labels):
    return np.asarray(probabilities.cpu()).argmax(1) != np.asarray(labels.cpu())

class Scaled:
    def __init__(self, by):
        self.by = by

    def __call__(self, probabilities, labels):
        return self.by * cost(probabilities, labels)

def twice(probabilities, labels, inner):
    return 2 * inner(probabilities, labels)

def zero(probabilities, labels):
    return 0.0 * labels

def mean(probabilities, labels):
    return probabilities.mean()

def logged(probabilities, labels):
    return labels.log()
"""
LOGITS, LABELS = overconfident(600)
COSTS = 1 - softmax(LOGITS, axis=1)[range(600), LABELS]
ROWS = {"logits": LOGITS, "label": LABELS, "w": 1 + np.arange(600) % 3, "site": ["a", "b"] * 300}
COST = "row_metrics.cost._target_=costs.cost"


@pytest.fixture(autouse=True)
def _module(monkeypatch):
    Path("costs.py").write_text(MODULE)
    monkeypatch.setattr(sys, "path", list(sys.path))
    yield
    sys.modules.pop("costs", None)


def test_slices_weights_calibrators_and_the_gate():
    rule = "gate.rules=[{metric:cost,max:3},{metric:scaled,max:0.1}]"
    scaled = "row_metrics.scaled={_target_:costs.Scaled,by:2}"
    results = evaluate(
        COST, "row_metrics.cost.miss=3", scaled, rule, "slices=site", "data.weight=w", **ROWS
    )
    for name, rows in {"all": slice(None), "a": slice(0, None, 2)}.items():
        expected = np.average(COSTS[rows], weights=ROWS["w"][rows])
        found = row(results, "cost", slice=name)
        assert found["value"] == pytest.approx(3 * expected)
        assert found["ci_low"] < found["value"] < found["ci_high"]
        assert value(results, "scaled", slice=name) == pytest.approx(2 * expected)
    assert value(results, "cost", calibrator="temperature") > value(results, "cost")
    assert results.comparisons.filter(metric="cost", slice="all")["ci_low"].item() > 0
    verdicts = results.gates.filter("binding").select("metric", "verdict").unique()
    assert dict(verdicts.rows()) == {"cost": "pass", "scaled": "fail"}


@pytest.mark.parametrize("settings", [[], ["bootstrap.buckets=null"], ["data.id=unit"]])
def test_with_its_bounds_an_error_rate_has_the_interval_of_accuracy(settings):
    wrong = "row_metrics.wrong={_target_:costs.wrong,bounds:[0,1]}"
    results = evaluate(wrong, *settings, "slices=site", unit=np.arange(600) // 3, **ROWS)
    for name in "all", "b":
        ours, theirs = (row(results, metric, slice=name) for metric in ("wrong", "accuracy"))
        assert (ours["ci_low"], ours["ci_high"]) == pytest.approx(
            (1 - theirs["ci_high"], 1 - theirs["ci_low"])
        )


def test_models_are_paired_and_a_margin_needs_a_direction():
    both = {"logits": np.vstack([LOGITS, LOGITS / 3]), "label": np.tile(LABELS, 2)}
    both["model"] = ["old"] * 600 + ["new"] * 600
    settings = COST, "data.by=model", "compare.baseline=old", "calibrators=none"
    margin = "gate.rules=[{metric:cost,worse_by:0.01}]"
    difference = (1 - softmax(LOGITS / 3, axis=1)[range(600), LABELS] - COSTS).mean()
    paired = evaluate(*settings, **both).comparisons.filter(metric="cost")
    assert paired["value"].item() == pytest.approx(difference)
    with pytest.raises(InputError, match=r"Set row_metrics\.cost\.better"):
        evaluate(*settings, margin, **both)
    for better, verdict in ("lower", "fail"), ("higher", "pass"):
        results = evaluate(*settings, margin, f"row_metrics.cost.better={better}", **both)
        assert results.gates.filter(model="new")["verdict"].to_list() == [verdict]


def test_a_value_that_never_varies_passes_only_with_bounds():
    settings = "row_metrics.zero._target_=costs.zero", "gate.rules=[{metric:zero,max:0.1}]"
    for more, verdict in ([], "inconclusive"), (["row_metrics.zero.bounds=[0,1]"], "pass"):
        assert set(evaluate(*settings, *more, **ROWS).gates["verdict"]) == {verdict}


def test_a_confidence_is_a_binary_score_and_bad_rows_are_not_shown():
    columns = stated(300)
    confidence = np.where(np.arange(300) == 7, math.nan, columns["confidence"])
    results = evaluate(COST, "data.invalid=drop", **columns | {"confidence": confidence})
    expected = np.nanmean(np.abs(columns["correct"] - confidence))
    assert value(results, "cost") == pytest.approx(expected)


@pytest.mark.parametrize("calibrators", ["none", "temperature"])
def test_in_a_loop(calibrators, monkeypatch):
    monkeypatch.setattr("calsweep.stream.held.PART_BYTES", 8000)
    logits, labels = map(torch.tensor, overconfident(600, 50))
    settings = [COST, f"calibrators={calibrators}", "data.by=site"]
    arguments = {"logits": logits, "labels": labels, "data": {"site": list("b" * 400 + "a" * 200)}}
    meter = calsweep.Accumulator(settings)
    meter.load_state_dict(fed(settings, **arguments).state_dict())
    assert_same(meter.compute(), calsweep.evaluate(overrides=settings, **arguments), 1e-9)


def test_on_ranks_and_on_a_gpu(write, run, gpu):
    path, settings = write(options={"row_group_size": 100}, **ROWS), [COST, "slices=site"]
    expected = run(path, *settings, "device=cpu")
    assert_same(on_ranks(2, path, *settings, "device=cpu")[1], expected)
    assert_same(run(path, *settings, "device=cuda"), expected, 1e-5)


def test_a_rank_takes_no_code_from_a_message(write, monkeypatch):
    follow = Group.follow
    monkeypatch.setattr(Group, "follow", lambda group, _: follow(group))
    outcomes, _, _ = on_ranks(2, write(**ROWS), COST)
    assert "started with other row_metrics" in str(outcomes[0].error)


def test_a_changed_function_is_run_again(write, command):
    words = "run", write(**ROWS), COST, "-o", "out"
    assert ["1 skipped" in command(*words)[1] for _ in range(2)] == [False, True]
    Path("costs.py").write_text(MODULE.replace("miss=1.0", "miss=20.0"))
    del sys.modules["costs"]
    command(*words)
    assert value(calsweep.load("out"), "cost") == pytest.approx(20 * COSTS.mean())


@pytest.mark.parametrize(
    ("setting", "words"),
    [
        ("row_metrics.x=costs.cost", "must name a function"),
        ("row_metrics.x._target_=costs.cots", "cannot import costs.cots"),
        ("row_metrics.x._target_=absent.cost", "No module named 'absent'"),
        ("row_metrics.x._target_=math.pi", "be a function or a class"),
        ("row_metrics.ece._target_=costs.cost", "no metric of calsweep has"),
        ("row_metrics.x._target_=costs.mean", r"one value a row, and gave the shape \[\]"),
        ("row_metrics.x._target_=costs.logged", r"row \d+ .* gave -inf, which is not finite"),
        ("row_metrics.x={_target_:costs.cost,bounds:[0,0.5]}", "outside its bounds"),
        ("row_metrics.x={_target_:costs.cost,bounds:1}", r"\[low, high\]"),
        ("row_metrics.x={_target_:costs.cost,better:less}", "lower or higher"),
        ("row_metrics.x={_target_:costs.cost,miss:{0:1}}", "only text as keys"),
        ("row_metrics.x={_target_:costs.cost,mis:2}", "argument 'mis'"),
    ],
)
def test_bad_entries(setting, words):
    with pytest.raises(InputError, match=words):
        evaluate(setting, **ROWS)


def test_it_is_not_gated_on_rows_that_were_picked_to_be_verified():
    with pytest.raises(InputError, match="not weighted"):
        evaluate(COST, "studies=verification", "gate.rules=[{metric:cost,max:1}]", **ROWS)


@pytest.mark.parametrize(
    "settings",
    [
        {"row_metrics": {"x": {"_target_": "marks.cost"}}},
        {"row_metrics.x._target_": "marks"},
        {"slices": "${oc.create:{_target_:marks.cost}}"},
    ],
)
def test_a_data_file_cannot_name_code(settings, run):
    Path("marks.py").write_text("open('ran', 'w').close()")
    table = as_table(ROWS).replace_schema_metadata({"calsweep.settings": json.dumps(settings)})
    pq.write_table(table, "preds.parquet")
    with pytest.raises(InputError, match="carries settings"):
        run("preds.parquet")
    assert not Path("ran").exists()


def test_results_that_name_code_are_read_without_it(write, command):
    path = write(**ROWS)
    command("run", path, COST, "-o", "out")
    Path("costs.py").write_text("raise SystemExit")
    del sys.modules["costs"]
    assert command("report", "out")[0] == command("apply", "out", path, "-o", "new.parquet")[0] == 0


def test_an_argument_may_have_a_target_of_its_own():
    nested = "{_target_:costs.twice,_convert_:all,inner:{_target_:costs.Scaled,by:3},better:lower}"
    results = evaluate(f"row_metrics.x={nested}", "~row_metrics.x.better", **ROWS)
    assert value(results, "x") == pytest.approx(6 * COSTS.mean())
