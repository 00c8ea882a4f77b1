"""`ways`: several ways of getting a confidence for the same questions, compared in one run."""

import numpy as np
import polars as pl
import pytest
from polars.testing import assert_frame_equal

import calsweep
from calsweep import InputError
from helpers import assert_same, rule, value, verdicts
from ranks import on_ranks

WAYS = {
    "stated": {"confidence": "reply", "scale": [0, 100]},
    "tokens": {"token_logprobs": "logprobs"},
    "sampled": {"answers": "samples"},
    "entropy": {"uncertainty": "entropy"},
}
TWO = (
    "ways.stated.confidence=reply",
    "ways.stated.scale=[0,100]",
    "ways.tokens.token_logprobs=logprobs",
)


@pytest.fixture
def questions():
    rng = np.random.default_rng(0)
    chance = rng.uniform(0.3, 1, 1500)
    columns = {
        "reply": [f"Confidence: {n}" for n in rng.choice([90, 95], len(chance))],
        "logprobs": [[np.log(p) / 2] * 2 for p in chance],
        "samples": [np.where(rng.random(5) < p, "a", "b").tolist() for p in chance],
        "entropy": -np.log(chance),
        "correct": rng.random(len(chance)) < chance,
        "label": "a",
    }
    frame = pl.DataFrame(columns).with_columns(id=pl.row_index(), topic=pl.row_index() % 2)
    frame.write_ndjson("q.jsonl")
    frame.write_parquet("q.parquet", row_group_size=400)
    return frame


def test_each_way_has_its_own_figures_and_is_paired_with_the_first(questions, run):
    results = run("q.jsonl", config={"ways": WAYS})
    for name, way in WAYS.items():
        alone = run("q.jsonl", "metrics=[accuracy,auroc]", config={"data": way})
        assert value(results, "auroc", way=name) == value(alone, "auroc")
    paired = results.comparisons.filter(compared="model", calibrator="none")
    assert (set(paired["baseline"]), set(paired["way"])) == ({"stated"}, WAYS.keys() - {"stated"})
    tokens = {row["metric"]: row for row in paired.filter(way="tokens").to_dicts()}
    assert tokens["ece"]["verdict"] == tokens["auroc"]["verdict"] == "better"
    assert tokens["ece"]["value"] == pytest.approx(
        value(results, way="tokens") - value(results, way="stated")
    )
    assert tokens["accuracy"]["ci_high"] < 0.005  # as the outcomes' noise cancels
    assert set(paired.filter(way="entropy")["metric"]) == {"accuracy", "auroc"}
    in_memory = calsweep.evaluate(data=questions, config={"ways": WAYS})
    sides = (
        side.comparisons.drop("job", "source").sort("way", maintain_order=True)
        for side in (results, in_memory)
    )
    assert_frame_equal(*sides)


def test_a_gate_between_ways_also_on_ranks(questions, run, command):
    settings = *TWO, "compare.baseline=tokens", "slices=topic", rule("metric:brier,worse_by:0.01")
    results = run("q.parquet", *settings)
    assert [set(verdicts(results, way=name).values()) for name in ("stated", "tokens")] == [
        {"fail"},
        {"pass"},
    ]
    assert_same(on_ranks(2, "q.parquet", *settings)[1], results, 1e-8)
    assert "2 skipped" in command("run", "q.parquet", *settings, "-o", str(results.path))[1]
    assert command("report", str(results.path))[0] == 0
    changed = command(
        "run", "q.parquet", *settings, "ways.tokens.sequence=mean", "-o", str(results.path)
    )
    assert "2 jobs done" in changed[1]


def test_a_baseline_that_is_a_model_is_compared_within_each_way(questions):
    frame = pl.concat(questions.with_columns(model=pl.lit(name)) for name in "ab")
    results = calsweep.evaluate(data=frame, overrides=[*TWO, "data.by=model", "compare.baseline=a"])
    paired = results.comparisons.filter(compared="model")
    assert set(paired.select("way", "model", "baseline", "value").rows()) == {
        ("stated", "b", "a", 0),
        ("tokens", "b", "a", 0),
    }


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        (["ways.a=reply"], "ways.a must name its column"),
        (["ways.a.answers=samples", "ways.a.zzz=1"], "Beside answers, it takes(?!.*logits)"),
        (["ways.a.confidence=reply", "ways.a.answers=samples"], "ways.a must name its column"),
        (["ways.a.confidence=reply", "ways.a.weight=id"], "cannot set 'weight'"),
        ([*TWO, "ways.tokens.sequence=median"], "not one of"),
    ],
)
def test_what_is_refused(settings, words, questions):
    with pytest.raises(InputError, match=words):
        calsweep.evaluate(data=questions, overrides=settings)


def test_a_loop_takes_one_way():
    with pytest.raises(InputError, match="several jobs"):
        calsweep.Accumulator(TWO)


def test_the_terminal_shows_auroc_and_apply_takes_a_ways_name(questions, command):
    assert "auroc" in command("run", "q.parquet", *TWO, "-o", "out")[1]
    applied = "apply", "out", "q.parquet", "-o", "new.parquet"
    assert "'stated', 'tokens'" in command(*applied)[2]
    assert command(*applied, "--source", "tokens")[0] == 0
    assert pl.read_parquet("new.parquet")["confidence"].n_unique() == len(questions)
