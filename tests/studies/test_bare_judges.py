"""Judges that give only a verdict, on a panel."""

import numpy as np
import polars as pl
import pytest

import calsweep
from calsweep import InputError
from helpers import rule, value, warnings_of

PANEL = "sweep=judges", "data.id=item", "data.prediction=answer"
SKILLS = {"good": 0.9, "weak": 0.6, "weaker": 0.58, "coin": 0.5}


def votes(items=3000, skills=SKILLS):
    rng = np.random.default_rng(0)
    truth = rng.random(items) < 0.5
    known = pl.DataFrame({"item": range(items), "label": truth})
    known = known.with_columns(pl.when(pl.col("item") < items * 2 // 3).then("label"))
    return pl.concat(
        known.with_columns(agent=pl.lit(name), answer=truth ^ (rng.random(items) > skill))
        for name, skill in skills.items()
    )


def panel(results, metric):
    return results.metrics.filter(metric=f"panel_{metric}")["value"].item()


def test_votes_are_weighted_by_measured_accuracy():
    frame = votes()
    results = calsweep.evaluate(data=frame, overrides=PANEL)
    majority = (
        frame.drop_nulls().group_by("item").agg(right=(pl.col("answer") == pl.col("label")).mean())
    )
    assert (
        (majority["right"] >= 0.5).mean()
        < panel(results, "accuracy")
        == pytest.approx(0.9, abs=0.015)
    )
    assert (panel(results, "size"), len(results.panel), warnings_of(results)) == (4, 3000, "")
    assert results.panel["confidence"].mean() == pytest.approx(0.9, abs=0.02)
    assert set(results.gates.filter("binding").select("metric", "verdict").rows()) == {
        ("panel_size", "pass"),
        ("panel_ece", "pass"),
    }
    own = results.metrics.drop_nulls("agent")
    assert set(own["metric"]) <= {"accuracy", "majority_accuracy", "units"}
    assert results.bins.is_empty()
    assert results.calibrators.is_empty()


def test_a_rule_on_accuracy_screens_them():
    results = calsweep.evaluate(data=votes(), overrides=[*PANEL, rule("metric:accuracy,min:0.54")])
    assert panel(results, "size") == 3
    assert "do not pass: 'coin'" in warnings_of(results)


def test_no_vote_is_weighted_by_its_own_reference():
    """With one item, nothing else is known of the judge, whose vote then decides nothing."""
    results = calsweep.evaluate(
        data=votes(2, {"a": 1}), overrides=[*PANEL, "calibrators=none", "judges.calibrator=none"]
    )
    assert results.panel.select("verdict", "confidence").row(0) == (None, 0.5)
    assert results.panel["confidence"][1] == pytest.approx(2 / 3)


@pytest.mark.parametrize("as_prose", [False, True])
def test_they_sit_beside_judges_with_a_confidence(as_prose, command):
    frame = votes(skills={"bare": 0.8, "honest": 0.8, "loud": 0.6, "other": 0.8})
    stated = pl.col("agent").replace_strict({"honest": 0.8, "loud": 0.99}, default=None)
    said = pl.format("Confidence: {}", stated) if as_prose else stated
    frame.with_columns(confidence=said).write_csv("votes.csv")
    status, _, err = command("run", "votes.csv", *PANEL, "-o", "out")
    results = calsweep.load("out")
    assert (status, panel(results, "size")) == (0, 3)
    assert "give no confidence: 'bare', 'other'" in err
    assert panel(results, "accuracy") == pytest.approx(0.896, abs=0.02)
    assert value(results, "confidence", agent="honest") == pytest.approx(0.8)
    assert set(results.bins["agent"]) == {"honest", "loud"}
    assert command("report", "out")[0] == 0


def test_a_judge_that_gives_a_confidence_must_give_all():
    frame = votes().with_columns(confidence=pl.when(pl.col("item") != 5, agent="good").then(0.9))
    with pytest.raises(InputError, match=r"row 5 .* gives one in other rows"):
        calsweep.evaluate(data=frame, overrides=PANEL)
    frame = frame.with_columns(confidence=pl.when(agent="good").then(0.9))
    with pytest.raises(InputError, match="Run the other studies apart"):
        calsweep.evaluate(data=frame, overrides=[*PANEL, "studies=[judges,tail]"])


def test_a_confidence_that_cannot_be_read_is_unanswered():
    said = pl.when(agent="good").then(pl.lit("Confidence: 90%")).otherwise(pl.lit("Sicher: 99"))
    results = calsweep.evaluate(data=votes().with_columns(confidence=said), overrides=PANEL)
    assert panel(results, "size") == 1
    assert "unanswered" in warnings_of(results)


@pytest.mark.parametrize(
    ("labels", "settings"), [(["No", "Yes"], []), ([0, 1], ["data.classes=[no,yes]"])]
)
def test_a_vote_matches_its_reference_as_an_answer_does(labels, settings):
    frame = votes().with_columns(
        pl.col("answer").replace_strict([False, True], ["no", "yes"]),
        pl.col("label").replace_strict([False, True], labels),
    )
    results = calsweep.evaluate(data=frame, overrides=[*PANEL, *settings])
    assert panel(results, "accuracy") == pytest.approx(0.9, abs=0.015)
    assert set(results.panel["verdict"]) == set(map(str, labels))
