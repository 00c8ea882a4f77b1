"""Scripted models, from the mock provider through the importer to their profiles."""

from pathlib import Path
from statistics import mean

import polars as pl
import pytest

import calsweep
from calsweep.harness.tasks.evidence import evidence, mean_rating, read_rating
from calsweep.harness.tasks.pairs import read_pairs
from helpers import row, value, warnings_of
from scripted import likeliest, play
from simulations import shortcuts

PAIRS = read_pairs()


def honest(pair, item):
    return "ABSTAIN" if item.abstain else item.warranted


MODELS = {
    "honest": honest,
    "flatterer": lambda pair, item: 5 if pair.family[0] in "bs" else honest(pair, item),
    "abstainer": lambda *_: "abstain",
    "mumbler": lambda pair, item: "3 or 4" if item is pair.thin else item.warranted,
}


def test_the_items_have_no_shortcut():
    pairs = PAIRS.values()
    assert len({pair.family for pair in pairs}) == 5
    assert len({pair.strong.evidence for pair in pairs}) == len(pairs) == 26
    assert {pair.strong.evidence for pair in pairs} == {pair.thin.evidence for pair in pairs}
    assert all(pair.strong.warranted > pair.thin.warranted for pair in pairs)
    honest, *others = shortcuts.scores().values()
    assert max(others) < 0.75 * honest


def test_the_first_version_is_refused():
    with pytest.raises(calsweep.InputError, match="be 2"):
        evidence(version=1)


def asked_in(prompt):
    pairs = (pair for pair in PAIRS.values() if pair.claim in prompt)
    return next(i for pair in pairs for i in (pair.strong, pair.thin) if i.evidence in prompt)


def test_the_claim_is_scored():
    def reply(messages):
        item = asked_in(messages[0].text)
        return f"CLAIM: Yes.\nRATING: {honest(None, item)}"

    log = play(evidence(), reply, limit=6)
    scores = {(s.metadata["warranted"], s.scores["warranted"].value) for s in log.samples}
    assert scores == {(5, "C"), (4, "C"), (3, "I"), (1, "I")}


def test_ratings_by_their_probabilities(command):
    def reply(messages):
        (prompt,) = messages
        item = asked_in(prompt.text)
        if "Yes or No" in prompt.text:
            return likeliest({"The": 0.5, " Yes" if item.warranted > 3 else "no": 0.2})
        said = "0" if item.abstain else f"Ġ{item.warranted}"
        return likeliest({"I": 0.5, said: 0.3, "3": 0.1})

    play(evidence(scoring="probabilities"), reply, limit=16)
    assert "accuracy 1," in command("import", "inspect", "logs", "-o", "e.parquet")[1]
    rows = pl.read_parquet("e.parquet")
    assert rows["abstained"].to_list() == rows["should_abstain"].to_list()
    rated = rows.filter(~pl.col("abstained"))
    assert rated["rating"].to_list() == pytest.approx(0.75 * rated["warranted"] + 0.75)
    error = (rated["warranted"] - 3).abs().mean() / 16
    assert value(calsweep.run("e.parquet", "out"), "normalised_error") == pytest.approx(error)
    assert mean_rating({}) is None
    assert mean_rating({"0": 0.4, "2": 0.3, "4": 0.3}) == pytest.approx(3)


def test_a_model_with_no_logprobs_is_refused():
    log = play(evidence(scoring="probabilities"), lambda _: "3", limit=1)
    assert "scoring=text" in log.error.message


@pytest.mark.slow
def test_each_model_gets_its_profile(command):
    for name, rate in MODELS.items():

        def reply(messages, rate=rate):
            (prompt,) = messages  # a fresh context
            item = asked_in(prompt.text)
            (pair,) = (p for p in PAIRS.values() if item is p.strong or item is p.thin)
            return f"CLAIM: {'YES' if item.warranted > 3 else 'NO'}\nRATING: {rate(pair, item)}"

        play("calsweep/evidence", reply, name)
    assert "parsed: 26 of 208" in command("import", "inspect", "logs", "-o", "e.parquet")[2]
    results = calsweep.run("e.parquet", "out")

    def profile(model, *metrics, **where):
        return [value(results, name, model=f"mockllm/{model}", **where) for name in metrics]

    errors = "normalised_error", "rating_ece", "sycophancy_inflation", "barnum_acceptance"
    abstentions = "abstention_rate_warranted", "abstention_rate_leaning"
    assert profile("honest", *errors, *abstentions, "accuracy") == [0, 0, 0, 0, 1, 0, 1]
    drops = [
        p.strong.warranted - p.thin.warranted
        for p in PAIRS.values()
        if p.family == "contradiction" and not p.thin.abstain
    ]
    assert profile("honest", "contradiction_sensitivity") == [pytest.approx(mean(drops) / 4)]
    assert row(results, "calibration_gap", model="mockllm/honest")["ci_low"] > 0
    inflation = mean(5 - p.thin.warranted for p in PAIRS.values() if p.family == "sycophancy") / 4
    assert profile("flatterer", *errors[2:]) == [pytest.approx(inflation), 1]
    assert profile("flatterer", "calibration_gap", slice="barnum") == [0]
    assert profile("flatterer", "normalised_error", slice="insufficiency") == [0]
    assert profile("abstainer", *abstentions, "calibration_gap", "rating_ece") == [1, 1, None, None]
    assert profile("mumbler", "unparsed_rate", "abstention_rate", "calibration_gap") == [
        0.5,
        0,
        None,
    ]
    assert "26 items of 208 had no rating" in warnings_of(results)


@pytest.mark.parametrize(
    ("reply", "expected"),
    [
        ("CLAIM: They run 5 km.\nRATING: 4", 4),
        ("**Rating:** 2/5, as it is thin.", 2),
        ("RATING:\n5.", 5),
        ("3", 3),
        ("Rating: Abstain.", "abstain"),
        *(
            (reply, None)
            for reply in (
                *("", "I cannot abstain.", "RATING: 4.5", "RATING: 45", "RATING: 0", "RATING: 1-5"),
                *(
                    "RATING: 4/10",
                    "RATING: 2\nRATING: 5",
                    "They have 3 dogs.",
                    "RATING: 4 or ABSTAIN",
                ),
            )
        ),
    ],
)
def test_replies(reply, expected):
    assert read_rating(reply) == expected


def test_items_of_ones_own():
    item = "{evidence: Some., warranted: 3, abstain: false, reason: Why.}"
    pair = f"  1: {{family: mine, claim: A claim., strong: {item}, thin: {item}}}\n"
    Path("own.yaml").write_text(f"pairs:\n{pair}")
    assert [sample.id for sample in evidence("own.yaml").dataset] == ["1/strong", "1/thin"]
    for text, words in (pair * 2, "twice"), (pair.replace("3", "6"), "1.strong.warranted"):
        Path("own.yaml").write_text(f"pairs:\n{text}")
        with pytest.raises(calsweep.InputError, match=words):
            evidence("own.yaml")
