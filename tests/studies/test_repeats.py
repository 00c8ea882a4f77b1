import itertools
import math

import numpy as np
import pytest
from scipy.spatial.distance import jensenshannon

from calsweep import InputError
from calsweep.kernels.cpu.trajectories import likeness
from helpers import evaluate, row, rule, stated, value, verdicts, warnings_of, width

REPEATS = "studies=repeats", "data.id=task"


def edit_distance(ours, theirs):
    above = list(range(len(theirs) + 1))
    for place, one in enumerate(ours, 1):
        current = [place]
        for at, other in enumerate(theirs):
            current.append(min(above[at] + (one != other), above[at + 1] + 1, current[-1] + 1))
        above = current
    return above[-1]


@pytest.mark.parametrize("longest", [1, 5, 63, 64, 65, 128, 200])
@pytest.mark.parametrize("kinds", [2, 30])
def test_likeness_is_the_textbooks(longest, kinds):
    rng = np.random.default_rng(longest)
    lengths = longest, longest, *rng.integers(1, longest + 1, 3)
    runs = [rng.integers(kinds, size=length, dtype=np.int32) for length in lengths]
    bounds = np.cumsum([0, *lengths])
    found = likeness(np.concatenate(runs), bounds[:-1], bounds[1:], np.array([0, 2, 5]), kinds)
    for task, own in enumerate([runs[:2], runs[2:]]):
        pairs = list(itertools.combinations(own, 2))
        counts = [[np.bincount(run, minlength=kinds) for run in pair] for pair in pairs]
        divergence = np.mean([jensenshannon(*pair, base=2) ** 2 for pair in counts])
        distance = np.mean([edit_distance(a, b) / max(len(a), len(b)) for a, b in pairs])
        assert found[:, task] == pytest.approx([1 - divergence, 1 - distance])


def test_unequal_runs_and_what_is_left_out():
    results = evaluate(
        *REPEATS,
        "data.resources=[cost,errors]",
        task=[*"aaaabbc"],
        correct=[1, 1, 1, 0, 1, 1, 0],
        actions=[["x", "y"], ["x"], [], ["z"], ["x"], None, ["x"]],
        cost=[1.0, 3.0, None, None, 2.0, None, 5.0],
        errors=[0, 0, 0, 0, 1, 1, 0],
    )

    def found(metric, **where):
        return pytest.approx(value(results, metric, **where)), row(results, metric, **where)["n"]

    assert found("pass_hat_k", param=1) == ((3 / 4 + 1 + 0) / 3, 7)
    assert found("pass_hat_k", param=2) == ((3 / 6 + 1 + 0) / 3, 7)
    assert found("pass_hat_k", param=4) == (0, 7)
    assert found("pass_at_k", param=2) == (1, 7)
    assert found("outcome_consistency") == ((0.25 + 1) / 2, 6)
    assert found("trajectory_sequence") == (0.5, 2)
    assert found("resource_consistency") == ((math.exp(-(2**0.5) / 2) + 1) / 2, 4)
    assert set(results.metrics["calibrator"]) == {"none"}
    assert results.bins.is_empty()
    assert results.jobs["input_kind"].item() == "outcome"
    assert value(results, "reliability") is None


def test_single_runs_have_no_consistency():
    results = evaluate(*REPEATS, task=[1, 2], correct=[1, 0], actions=[["x"], ["y"]])
    for metric in "outcome_consistency", "trajectory_sequence", "reliability":
        assert [row(results, metric)[name] for name in ("value", "n")] == [None, 0]


def test_the_whole_profile():
    rng = np.random.default_rng(0)
    task, condition = np.arange(1200) // 6, ["Baseline"] * 4 + ["fault", "prompt"]
    correct = rng.random(1200) < np.tile([0.8] * 4 + [0.4, 0.95], 200)
    confidence = rng.integers(5, 11, 1200) / 10
    columns = {"correct": correct, "confidence": confidence, "cost": rng.random(1200)}
    results = evaluate(
        *REPEATS,
        "data.resources=cost",
        task=task,
        condition=condition * 200,
        actions=rng.integers(3, size=(1200, 4)).tolist(),
        **columns,
    )
    usual = {name: column.reshape(200, 6)[:, :4] for name, column in columns.items()}
    alone = evaluate(
        "binning.bins=10",
        "binning.closed=left",
        "metrics=[ece,auroc,brier]",
        **{name: column.ravel() for name, column in usual.items()},
    )
    spread = usual["confidence"].std(axis=1, ddof=1) / usual["confidence"].mean(axis=1)

    def mean(*names):
        return np.mean([value(results, name) for name in names])

    trajectory = mean("trajectory_sequence", "trajectory_distribution")
    expected = {
        "confidence_consistency": np.exp(-spread).mean(),
        "predictability": 1 - value(alone, "brier"),
        "predictability_calibration": 1 - value(alone, "ece"),
        "predictability_auroc": value(alone, "auroc"),
        "robustness": (correct[4::6].mean() / usual["correct"].mean() + 1) / 2,
        "consistency": (2 * mean("outcome_consistency", "resource_consistency") + trajectory) / 3,
        "reliability": mean("consistency", "predictability", "robustness"),
    }
    assert {name: value(results, name) for name in expected} == pytest.approx(expected)
    assert all(0 < width(results, name) < 0.2 for name in expected)
    assert row(results, "pass_hat_k", param=4)["n"] == 800
    assert "goes without" not in warnings_of(results)


def test_intervals_resample_tasks():
    correct = np.random.default_rng(0).random(300) < 0.5
    few, many = (
        evaluate(*REPEATS, task=np.arange(300).repeat(runs), correct=correct.repeat(runs))
        for runs in (2, 20)
    )
    assert width(many, "pass_hat_k", param=2) == pytest.approx(width(few, "pass_hat_k", param=2))


def test_models_slices_gates_and_comparisons():
    rng = np.random.default_rng(0)
    task = np.tile(np.arange(1600) // 4, 2)
    steady = (rng.random(400) < 0.7).repeat(4)
    results = evaluate(
        *REPEATS,
        "data.by=model",
        "slices=part",
        "compare.baseline=steady",
        "gate.rules=[{metric:pass_hat_k,param:4,min:0.5}]",
        task=task,
        part=task % 2,
        model=np.repeat(["steady", "erratic"], 1600),
        correct=np.append(steady, rng.random(1600) < 0.7),
    )
    verdicts = results.gates.group_by("model").agg("verdict").rows()
    assert dict(verdicts) == {"steady": ["pass"] * 3, "erratic": ["fail"] * 3}
    fourth = results.comparisons.filter(metric="pass_hat_k", param=4)
    assert fourth["verdict"].to_list() == ["worse"] * 3


def test_a_pass_mark_reads_rewards():
    rewards = np.array([0.7, 0.5, 1, 0], np.float32)
    results = evaluate(*REPEATS, "data.pass_mark=0.7", task=[1, 1, 2, 2], correct=rewards)
    assert value(results, "accuracy") == 0.5


def test_a_finished_job_is_skipped(write, command):
    path = write(task=[1, 1, 2, 2], correct=[1, 0, 1, 1])
    outputs = [command("run", path, "-o", "out", *REPEATS)[1] for _ in range(2)]
    assert "pass_hat_k (k=2)" in outputs[0]
    assert "1 skipped" in outputs[1]


@pytest.mark.parametrize(
    ("overrides", "columns", "words"),
    [
        ([], {"correct": [1, 0.5]}, "row 1 .* 0.5 is not true.* data.pass_mark"),
        (["data.actions=actions"], {}, "no column 'actions'"),
        ([], {"actions": ["a", "b"]}, "needs a list"),
        (["data.resources=cost"], {"cost": [1, -2]}, "row 1 .* cannot use -2"),
        (["data.resources=cost"], {"cost": ["a", "b"]}, "needs a number"),
        (["metrics=[ece]"], {}, "ece needs a confidence.* out of `metrics`"),
        (["gate.epsilon=0.1"], {}, "ece needs a confidence.* out of `gate`"),
        (["calibrators=[platt]"], {}, "needs a confidence"),
        (["studies=[repeats,tail]"], {}, "no column 'logits'"),
        (["data.confidence=sure"], {}, "no column 'sure'"),
        ([], {"condition": ["a", "b"]}, "robustness.baseline"),
    ],
)
def test_refused(overrides, columns, words):
    with pytest.raises(InputError, match=words):
        evaluate(*REPEATS, *overrides, **{"task": [1, 1], "correct": [1, 0]} | columns)


def test_reliability_is_null_without_one_of_its_parts():
    at = np.arange(400)
    runs = stated(400) | {"task": at // 8, "cost": 1 + at % 3, "actions": [["a", "b"], ["b"]] * 200}
    runs["condition"] = np.where(at % 8 < 4, "baseline", "noise")
    assert 0 < value(evaluate(*REPEATS, "data.resources=cost", **runs), "reliability") < 1
    del runs["actions"]
    assert value(evaluate(*REPEATS, "data.resources=cost", **runs), "reliability") is None


@pytest.mark.parametrize("withheld", [True, None])
def test_abstaining_under_noise_lowers_robustness(withheld):
    runs = {"id": [*range(20)] * 4, "condition": ["baseline"] * 40 + ["noise"] * 40}
    runs |= {"correct": [True] * 50 + [withheld] * 30, "abstained": [False] * 50 + [True] * 30}
    results = evaluate("studies=[repeats,abstention]", "data.id=id", **runs)
    assert value(results, "robustness") == 0.25
    assert value(results, "pass_hat_k", param=2) == 1


@pytest.mark.parametrize(
    ("column", "settings", "accuracy"),
    [
        ("held", ["studies=repeats", "data.abstained=held"], 0.5),
        ("abstained", [], 0.5),
        ("abstained", ["studies=abstention"], 0.5),
        ("abstained", ["data.abstained=null"], 1),
    ],
)
def test_a_column_of_abstentions_is_always_used(column, settings, accuracy):
    runs = {"id": [0, 0, 1, 1], "correct": [True] * 4, "confidence": [0.9] * 4}
    results = evaluate("data.id=id", "calibrators=none", *settings, **runs, **{column: [1, 0] * 2})
    assert value(results, "accuracy") == accuracy


def test_tasks_that_were_not_run_again_stay_in():
    rng = np.random.default_rng(0)
    chance = rng.beta(1.2, 0.8, 4000)
    correct = rng.random((4000, 4)) < chance[:, None]
    was_run = (np.arange(4) == 0) | correct[:, :1]
    runs = {"task": np.nonzero(was_run)[0], "correct": correct[was_run]}
    results = evaluate(*REPEATS, rule("metric:pass_hat_k,param:4,min:0.4"), **runs)
    assert value(results, "pass_hat_k", param=4) == pytest.approx(correct.all(1).mean())
    assert verdicts(results) == {"all": "fail"}


def test_ids_that_restart_are_refused():
    label = np.random.default_rng(0).integers(2, size=200)
    columns = {
        "probs": np.full(400, 0.8),
        "label": label.repeat(2),
        "suite": np.repeat([*"ab"], 200),
    }
    columns["task"] = np.arange(400) % 200 // 2
    for ids in "task", "auto":
        with pytest.raises(InputError, match=r"data\.id=\[subject,task\]"):
            evaluate("studies=repeats", f"data.id={ids}", **columns)
    followed = evaluate("studies=repeats", "data.id=[suite,task]", **columns)
    assert value(followed, "pass_hat_k", param=2) == pytest.approx(label.mean())
