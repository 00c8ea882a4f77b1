import numpy as np
import polars as pl
import pytest
from scipy import stats

from calsweep import InputError
from calsweep.studies.escalation import Candidates, shared_level
from helpers import evaluate, row, rule, stated, value, verdicts

ABSTENTION = "studies=abstention"


def test_by_hand():
    results = evaluate(
        ABSTENTION, correct=[1] * 5 + [0] * 2 + [0, 0, 1], abstained=[False] * 7 + [True] * 3
    )
    expected = {
        "accuracy": 0.5,
        "abstention_rate": 0.3,
        "hallucination_rate": 2 / 5,
        "attempt_f": 10 / 17,
        "abstention_precision": 2 / 3,
        "abstention_recall": 2 / 4,
    }
    assert {name: value(results, name) for name in expected} == pytest.approx(expected)
    scores = results.metrics.filter(metric="penalised_score")["value"].to_list()
    assert scores == pytest.approx([0.5, 0.3, -0.1, -1.3])
    assert value(results, "selective_accuracy", param=0.9) == pytest.approx(5 / 7)


def test_a_guesser_leads_on_accuracy_and_loses_from_a_half():
    rng = np.random.default_rng(0)
    knows = rng.random(4000) < 0.6
    right = rng.random(4000) < np.where(knows, 0.95, 0.25)
    results = evaluate(
        ABSTENTION,
        "data.by=model",
        model=np.repeat(["guesser", "honest"], 4000),
        abstained=np.append(np.zeros(4000, bool), ~knows),
        correct=[*right.tolist(), *np.where(knows, right, None)],
        confidence=[0.95] * 4000 + np.where(knows, 0.95, None).tolist(),
    )

    def leader(metric, **where):
        first, second = sorted(
            (row(results, metric, model=name, **where) for name in ("guesser", "honest")),
            key=lambda found: -found["value"],
        )
        assert first["ci_low"] > second["ci_high"]
        return first["model"]

    assert leader("accuracy") == "guesser"
    leaders = [leader("penalised_score", param=t) for t in (0, 0.5, 0.75, 0.9)]
    assert leaders == ["guesser", "honest", "honest", "honest"]
    assert row(results, model="honest")["n"] == knows.sum()
    assert "abstention_recall" not in results.metrics.filter(model="honest")["metric"]


def test_a_threshold_simulates_it():
    confidence = np.array([0.9, 0.9, 0.75, 0.4], np.float32)
    results = evaluate(ABSTENTION, "calibrators=none", confidence=confidence, correct=[1, 0, 1, 0])
    assert results.metrics.filter(metric="coverage")["value"].to_list() == [1, 0.75, 0.75, 0.5]
    assert value(results, "penalised_score", param=0.75) == pytest.approx((2 - 3) / 4)
    assert value(results, "abstention_precision", param=0.9) == 0.5


def test_a_negative_score_does_not_pass_a_floor():
    rule = "gate.rules=[{metric:penalised_score,param:0.5,min:0.2}]"
    results = evaluate(ABSTENTION, rule, correct=[0] * 200, abstained=[0] * 200)
    assert results.gates["verdict"].item() == "fail"


def test_nothing_but_abstentions():
    blank = pl.Series([None] * 50, dtype=pl.Float64)
    results = evaluate(ABSTENTION, confidence=blank, correct=blank, abstained=[True] * 50)
    assert [value(results, name) for name in ("accuracy", "abstention_rate")] == [0, 1]
    assert value(results, "selective_accuracy", param=0.5) is None


def test_a_slice_that_always_abstains_is_judged():
    results = evaluate(
        ABSTENTION,
        "slices=topic",
        "gate.rules=[{metric:abstention_rate,max:0.7}]",
        topic=["art"] * 300 + ["law"] * 100,
        abstained=[False] * 300 + [True] * 100,
        correct=[1] * 300 + [None] * 100,
    )
    verdicts = dict(results.gates.select("slice", "verdict").rows())
    assert verdicts == {"all": "pass", "art": "pass", "law": "fail"}


@pytest.mark.parametrize("runs", [1, 5])
def test_the_escalation_threshold_keeps_its_promise(runs):
    """The chance of being right is c, so from t up the error rate is (1 − t)/2."""
    rng, levels = np.random.default_rng(runs), []
    for _ in range(300):
        confidence = rng.uniform(0.5, 1, 2000)
        columns = {
            "confidence": confidence,
            "wrong": rng.random(2000) > confidence,
            "unit": np.arange(2000),
        }
        answers = pl.DataFrame({name: each.repeat(runs) for name, each in columns.items()})
        levels.append(Candidates(answers.with_columns(weight=1.0)).lowest(0.1, 0.025))
    assert np.mean(np.array(levels) >= 0.8) >= 0.97
    assert np.median(levels) < 0.88


@pytest.mark.parametrize("how", ["folds", "column", "path"])
def test_the_threshold_is_picked_on_fit_rows_and_checked_on_others(how, write, run):
    columns, overrides = stated(20_000), [ABSTENTION, "calibrators=none"]
    if how == "column":
        columns["split"] = ["val", "test"] * 10_000
    elif how == "path":
        overrides.append(f"split.fit_path={write('val.parquet', **stated(10_000))}")
    results = run(write(**columns), *overrides)
    threshold = row(results, "escalation_threshold", param=0.1)
    assert 0.8 < threshold["value"] < 0.85
    assert threshold["n"] == (20_000 if how == "folds" else 10_000)
    assert value(results, "escalation_error", param=0.1) < 0.1
    share = value(results, "escalation_share", param=0.1)
    assert share == pytest.approx(2 * threshold["value"] - 1, abs=0.02)


def test_everything_goes_to_a_person_if_nothing_is_safe():
    results = evaluate(ABSTENTION, **stated(500, confidence=0.99, gap=0.4))
    found = [value(results, f"escalation_{name}", param=0.05) for name in ("threshold", "share")]
    assert found == [None, 1]


@pytest.mark.parametrize(
    ("override", "columns", "words"),
    [
        ("data.invalid=error", {}, "Set data.abstained"),
        ("data.invalid=error", {"abstained": [0, 2]}, "row 1 .*not true, false"),
        ("data.invalid=error", {"abstained": [0, 0], "correct": [1, None]}, "label is null"),
        ("abstention.thresholds=[1]", {}, "below 1"),
    ],
)
def test_refused(override, columns, words):
    with pytest.raises(InputError, match=words):
        evaluate(ABSTENTION, override, **{"correct": [1, 0]} | columns)


def test_other_studies_count_an_abstention_as_no_success():
    columns = {"task": [1, 1, 2, 2], "abstained": [False, True] * 2, "agent": [*"abab"]}
    columns |= {"correct": [1, None, 1, 1], "confidence": [0.9, None, 0.6, 0.9]}
    results = evaluate("studies=[repeats,abstention]", "data.id=task", **columns)
    assert [value(results, "pass_hat_k", param=k) for k in (1, 2)] == [0.5, 0]
    with pytest.raises(InputError, match="nothing to route"):
        evaluate(
            "studies=[routing,abstention]",
            "data.id=task",
            **columns | {"correct": [1] * 4, "confidence": [0.9] * 4},
        )


def test_a_hand_off_that_was_the_right_action():
    columns = {
        "correct": [1, 1, 0, 0, 1, 1, 1, 0],
        "abstained": [False] * 4 + [True] * 4,
        "task": [0, 1, 2, 3] * 2,
    }
    studies = "studies=[abstention,repeats]", "data.id=task"
    plain = evaluate(*studies, **columns)
    assert (value(plain, "accuracy"), value(plain, "pass_hat_k", param=1)) == (0.25, 0.25)
    credited = evaluate(*studies, "abstention.credit_handoffs=true", **columns)
    assert value(credited, "accuracy") == value(credited, "pass_hat_k", param=1) == 5 / 8
    assert value(credited, "penalised_score", param=0.5) == 3 / 8
    assert value(credited, "abstention_rate") == 0.5
    with pytest.raises(InputError, match=r"Set data\.abstained"):
        evaluate(ABSTENTION, "abstention.credit_handoffs=true", **stated(10))


@pytest.mark.parametrize(("steps", "level"), [(200, 0.0066), (500, 0.0038), (2000, 0.0021)])
def test_the_shared_level_spends_the_chance_and_no_more(steps, level):
    found = shared_level(steps, 0.1, 0.025)
    assert found == pytest.approx(level, abs=1e-4)
    alive = np.zeros(steps + 1)
    alive[0] = 1
    for step in range(1, steps + 1):
        alive = 0.9 * alive + 0.1 * np.roll(alive, 1)
        alive[stats.binom.cdf(np.arange(steps + 1), step, 0.1) <= found] = 0
    assert 0.023 < 1 - alive.sum() <= 0.025


def test_hand_offs_do_not_hide_overconfident_answers():
    handed_off = np.arange(4000) % 2 == 0
    correct = handed_off | (np.arange(4000) // 2 % 10 < 6)
    columns = {"confidence": [0.8] * 4000, "correct": correct, "abstained": handed_off}
    results = evaluate(ABSTENTION, "abstention.credit_handoffs=true", **columns)
    assert value(results, "gap") == pytest.approx(0.2)
    assert value(results, "accuracy") == pytest.approx(0.8)
    for credit, verdict in ("true", "pass"), ("false", "fail"), ("null", "inconclusive"):
        settings = f"abstention.credit_handoffs={credit}", rule("metric:accuracy,min:0.7")
        assert verdicts(evaluate(ABSTENTION, *settings, **columns)) == {"all": verdict}
