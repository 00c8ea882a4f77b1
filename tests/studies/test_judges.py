import numpy as np
import polars as pl
import pytest
from scipy.special import expit, logit, softmax

import calsweep
from calsweep import InputError
from helpers import value, warnings_of

STUDY = ["sweep=judges", "data.id=item"]
ITEMS, LABELLED = 2500, 2000
TRUTH = np.random.default_rng(0).integers(2, size=ITEMS)


def judged(**judges):
    """Each judge has a skill, multiplies its true log-odds by something, and skips a tenth."""
    rng, parts = np.random.default_rng(1), []
    for name, (skill, boast) in judges.items():
        odds = 2 * skill * (skill * (2 * TRUTH - 1) + rng.normal(size=ITEMS))
        columns = {
            "item": range(ITEMS),
            "agent": name,
            "probs": expit(boast * odds),
            "label": TRUTH,
        }
        parts.append(pl.DataFrame(columns).filter(rng.random(ITEMS) < 0.9))
    return pl.concat(parts).with_columns(label=pl.when(pl.col("item") < LABELLED).then("label"))


PANEL = judged(a=(1, 1), b=(0.8, 1), c=(0.9, 1), loud=(0.3, 15))


def evaluate(frame, *settings):
    return calsweep.evaluate(data=frame, overrides=[*STUDY, *settings])


def test_an_overconfident_judge_is_left_out_which_improves_the_panel(command):
    PANEL.write_parquet("votes.parquet")
    status, _, err = command("run", "votes.parquet", *STUDY, "-o", "out")
    assert (status, "do not pass: 'loud'" in err) == (0, True)
    results = calsweep.load("out")
    assert results.gates.filter("binding")["metric"].to_list() == ["panel_size", "panel_ece"]
    assert value(results, "panel_size", calibrator="temperature") == 3
    screened = value(results, "panel_accuracy", calibrator="temperature")
    assert screened > value(results, "unscreened_accuracy") + 0.05

    rest = pl.read_parquet("out/panel").filter(pl.col("reference").is_null(), pl.col("n") > 0)
    right = rest["verdict"].cast(int).to_numpy() == TRUTH[rest["unit"].cast(int)]
    assert len(rest) > 490
    assert right.mean() == pytest.approx(rest["confidence"].mean(), abs=0.03)
    assert right.mean() > 0.9
    assert calsweep.leaderboard("out")["agent"].to_list() == ["a", "c", "b", "loud"]


def test_votes_add_up_as_calibrated_log_odds():
    frame = PANEL.with_columns(
        split=pl.when(pl.col("item") < 500)
        .then(pl.lit("val"))
        .when(pl.col("item") < LABELLED)
        .then(pl.lit("test"))
    )
    results = evaluate(frame)
    fits = results.metrics.filter(metric="temperature").select("agent", t="value")
    votes = frame.filter(pl.col("agent") != "loud", pl.col("item") >= 500).join(fits, "agent")
    odds = votes.with_columns(z=pl.Series(logit(votes["probs"].to_numpy())) / pl.col("t"))
    sums = odds.group_by(unit=pl.col("item").cast(str)).agg(pl.sum("z"), count=pl.len())
    both = results.panel.join(sums, "unit")
    assert len(both) == len(sums)
    assert both["n"].to_list() == both["count"].to_list()
    assert both["verdict"].to_list() == (both["z"] > 0).cast(int).cast(str).to_list()
    # The sum is scaled down by the panel's own fit, which for independent judges is near 1.
    scale = logit(both["confidence"].to_numpy()) / both["z"].abs().to_numpy()
    assert 0.8 < scale.min() <= scale.max() < 1 + 1e-4
    assert len(np.unique(scale.round(3))) <= 6


def test_answers_with_a_confidence_give_the_same_panel():
    def words(is_one):
        return pl.when(is_one).then(pl.lit("yes")).when(~is_one).then(pl.lit("no"))

    frame = PANEL.select(
        "item",
        "agent",
        label=words(pl.col("label") == 1),
        answer=words(pl.col("probs") > 0.5),
        confidence=pl.max_horizontal("probs", 1 - pl.col("probs")),
    )
    settings = "judges.calibrator=none", "calibrators=none"
    found, expected = (
        evaluate(frame, *settings, "data.prediction=answer"),
        evaluate(PANEL, *settings),
    )
    assert found.panel["verdict"].replace({"no": "0", "yes": "1"}).equals(expected.panel["verdict"])
    np.testing.assert_allclose(found.panel["confidence"], expected.panel["confidence"])
    is_stray = (pl.col("agent") == "loud") & (pl.col("item") >= LABELLED)
    stray = frame.with_columns(
        answer=pl.when(is_stray).then(pl.col("item").cast(str)).otherwise("answer")
    )
    assert evaluate(stray, *settings, "data.prediction=answer").panel.equals(found.panel)
    with pytest.raises(InputError, match=r"Set data\.prediction"):
        evaluate(frame.with_columns(correct=pl.col("label") == pl.col("answer")))


def test_several_classes_ties_and_repeats():
    rows = [("a", "x", 0.6), ("a", "x", 0.6), ("b", "y", 0.6), ("b", "z", 0.8)]
    frame = pl.DataFrame(rows, ["agent", "answer", "confidence"], orient="row")
    frame = frame.with_columns(item=pl.Series([1, 1, 1, 2]), label=pl.Series(["x", "x", "x", "z"]))
    settings = "gate.epsilon=1", "calibrators=none", "judges.calibrator=none"
    panel = evaluate(frame, *settings, "data.prediction=answer").panel
    tied = softmax(np.log([1.5, 1.5, 1]))[0]
    assert panel.select("unit", "n", "verdict", "confidence").rows() == [
        ("1", 2, None, pytest.approx(tied)),
        ("2", 1, "z", pytest.approx(0.8)),
    ]


def test_with_no_judge_left_there_are_no_verdicts_and_the_gate_fails(command):
    unchecked = PANEL.filter(agent="a").with_columns(label=pl.lit(None, pl.Int64))
    pl.concat([PANEL.filter(agent="loud"), unchecked]).write_parquet("votes.parquet")
    assert command("run", "votes.parquet", *STUDY, "-o", "out")[0] == 3
    assert pl.read_parquet("out/panel").is_empty()


def test_each_model_has_a_panel_and_rules_may_bind_it():
    tasks = [
        PANEL.with_columns(task=pl.lit("x")),
        PANEL.filter(agent="b").with_columns(task=pl.lit("y")),
    ]
    results = evaluate(
        pl.concat(tasks), "data.by=task", "gate.rules=[{metric:panel_accuracy,min:0.88}]"
    )
    gates = results.gates.filter("binding", pl.col("metric") != "panel_ece")
    assert gates.select("task", "agent", "metric", "verdict").rows() == [
        ("x", None, "panel_size", "pass"),
        ("y", None, "panel_size", "pass"),
        ("x", None, "panel_accuracy", "pass"),
        ("y", None, "panel_accuracy", "fail"),
    ]


def test_a_bad_row_without_a_label_is_no_silent_abstention():
    is_bad = (pl.col("item") == ITEMS - 1) & (pl.col("agent") == "a")
    frame = PANEL.with_columns(probs=pl.when(~is_bad).then("probs"))
    with pytest.raises(InputError, match="NaN or null"):
        evaluate(frame)
    assert "Dropped 1 invalid row without" in warnings_of(evaluate(frame, "data.invalid=drop"))


@pytest.mark.parametrize(
    ("frame", "settings", "words"),
    [
        (PANEL, ["gate.epsilon=null"], "needs a gate"),
        (PANEL, ["calibrators=none"], r"judges\.calibrator must be"),
        (PANEL.drop("agent"), [], r"no column 'agent'.*Set data\.agent"),
        (PANEL.with_columns(pl.col("item") // 2), [], "another reference label"),
    ],
)
def test_what_is_lacking_is_named(frame, settings, words):
    with pytest.raises(InputError, match=words):
        evaluate(frame, *settings)


def test_copies_of_one_judge_are_no_surer_than_it():
    one = judged(a=(0.5, 1))
    echoes = pl.concat(one.with_columns(agent=pl.lit(name)) for name in "abcde")
    results = evaluate(echoes, "gate.epsilon=0.1")
    assert abs(value(results, "panel_gap", calibrator="temperature")) < 0.02
    assert results.gates.filter("binding", metric="panel_ece")["verdict"].to_list() == ["pass"]


def test_a_panel_of_one_has_its_judges_brier_score():
    rng = np.random.default_rng(0)
    label, sure = rng.integers(100, size=600), rng.uniform(0.3, 0.99, 600)
    answer = np.where(rng.random(600) < sure, label, (label + 1) % 100)
    probs = np.where(np.arange(100) == answer[:, None], sure[:, None], (1 - sure[:, None]) / 99)
    frame = pl.DataFrame({"item": range(600), "agent": "a", "probs": probs, "label": label})
    results = evaluate(frame, "gate.epsilon=0.2", "judges.calibrator=none")
    assert value(results, "panel_brier") == pytest.approx(
        value(results, "brier", agent="a"), abs=0.005
    )


def test_a_judge_that_abstains_has_no_vote():
    judge, item = np.divmod(np.arange(4000), 2000)
    label = item % 2
    columns = {"probs": np.where(item % 10 < 8, 0.2 + 0.6 * label, 0.8 - 0.6 * label)}
    columns |= {"label": label, "agent": judge, "item": item, "abstained": judge * item >= 1000}
    settings = "studies=[judges,abstention]", "data.id=item", "gate.epsilon=0.2"
    votes = calsweep.evaluate(data=columns, overrides=settings).panel["n"]
    assert dict(votes.value_counts().rows()) == {1: 1000, 2: 1000}


@pytest.mark.parametrize("is_blank", [False, True])
def test_items_on_which_every_judge_abstains_count_against_the_panel(is_blank):
    held = pl.col("item") % 3 == 0
    frame = PANEL.with_columns(
        pl.when(~(held & is_blank)).then(pl.col("probs", "label")), abstained=held
    )
    for votes, verdict in (PANEL, "pass"), (frame, "inconclusive"):
        gates = evaluate(votes, "gate={epsilon:0.1,rules:[{metric:panel_accuracy,min:0.8}]}").gates
        assert gates.filter("binding", metric="panel_accuracy")["verdict"].to_list() == [verdict]
