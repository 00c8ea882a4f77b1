"""A confidence from prose, from sampled answers, from tokens, and from a score of uncertainty."""

import json
import math
from pathlib import Path

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import torch
from scipy.special import expit
from sklearn.metrics import roc_auc_score

import calsweep
from calsweep import InputError
from calsweep.calibrate import fit_rows
from calsweep.data.kinds.statements import Statements
from calsweep.engine import budget
from helpers import assert_same, evaluate, row, stated, value, verdicts, warnings_of

PLAIN = "calibrators=none"


def read(reply, pattern=None, scale=None, takes_bare=False):
    return Statements(pattern, scale, takes_bare).in_replies(pa.array([reply], pa.string())).item()


@pytest.mark.parametrize(
    "reply",
    [
        "Answer: B. Confidence: 85%",
        "I am 85% sure",
        "B, with 85 % confidence.",
        "**Confidence:** 0.85",
        "Confidence:\n85%",
        "<confidence>0.85</confidence>",
        '{"answer": "B", "confidence_score": 0.85}',
        "My confidence is about 85 percent.",
        "Confidence (0-100): 85%",
        "Confidence: high (85%)",
        "Confidence: 17/20",
        "Confidence: 0,85",
        "Confidence - 85\\%",
        "I'm 85% certain. Confidence: 0.85",
        "I'm not 100% sure. Confidence: 85%",
        "Answer: 25%\nConfidence: 85%",
        "The 95% confidence interval is 1 to 2. I am 85% confident.",
        "<think>I'm 60% sure.</think>Confidence: 85%",
        "<thinking>I'm 60% sure.</thinking><b>Confidence:</b> 85%",
        "Let me check, to be 100% sure. Confidence: \\boxed{85\\%}",
        "For a confidence level of 95%, z is 1.96. I don't know it but I'm 85% sure.",
        "Guess: Paris\nProbability: 0.85",
        "Answer and Confidence (0-100): 42, 85%",
        "Confidence (0-100): 85",
        "Confidence: **8.5** (out of 10)",
    ],
)
def test_a_stated_confidence_is_found(reply):
    assert read(reply) == 0.85


@pytest.mark.parametrize(
    "reply",
    [
        *(None, "", "B", "25%", "25% of people agree", "Confidence: high", "overconfidence: 30%"),
        *("I'm 80% sure. Confidence: 90%", "Confidence: 80-90%", "between 80 and 90% sure"),
        *("Confidence: 150%", "Confidence: -5%", "Confidence: 1/0", "Confidence: >90%"),
        *("less than 50% sure", "I can't be 100% sure", "<think>I'm 60% sure"),
        *("I cannot say with 100% certainty", "Nobody can be 100% sure", "Confidence: 50/50"),
        *("We are 95% confident that the mean is 3", "Confidence: 60% → 90%", "Confidence: 90%+"),
        *("Confidence: 10% for A, 90% for B", "Confidence (0-100): 0.9", "Probability: 0.25"),
        *("Confidence:\n1. First of all", "I lost confidence 1 time", "25% Confidence: 90%"),
    ],
)
def test_none_is_guessed(reply):
    assert math.isnan(read(reply))


def test_scales_and_patterns():
    assert [read(f"Confidence: {n}", scale=[0, 100]) for n in ("85", "85%", "1", "0")] == [
        0.85,
        0.85,
        0.01,
        0,
    ]
    assert math.isnan(read("Confidence: 0.9", scale=[0, 100]))
    assert [read(f"Confidence: {n}", scale=[1, 5]) for n in ("4", "4/5", "4/10")] == [
        0.75,
        0.75,
        0.4,
    ]
    assert read(" 85% ", takes_bare=True) == 0.85
    for pattern in r"P=(\d+)%", r"(?<=P=)(\d+)", r"P=(\S+)":
        assert read("Confidence: 10%. P=85%", pattern) == 0.85
        assert math.isnan(read("P=85% P=90%", pattern))


def replies(rows=300):
    columns = stated(rows, gap=0.1)
    percent = (columns["confidence"] * 20).round().astype(int) * 5
    forms = 'Answer: "B", surely.\nConfidence: {}%', "I am {}% sure"
    texts = [forms[at % 2].format(number) for at, number in enumerate(percent)]
    return pl.DataFrame(
        {"reply": texts, "confidence": percent / 100, "correct": columns["correct"]}
    )


@pytest.mark.parametrize("file", ["r.parquet", "r.csv", "r.jsonl", "r.xlsx"])
def test_prose_gives_the_figures_of_its_numbers(file, run):
    frame = replies()
    said = frame.select("correct", confidence="reply")
    writers = {".parquet": said.write_parquet, ".csv": said.write_csv, ".jsonl": said.write_ndjson}
    writers.get(Path(file).suffix, said.write_excel)(file)
    results = run(file)
    assert_same(results, calsweep.evaluate(data=frame))
    assert (results.jobs["input_kind"].item(), warnings_of(results)) == ("prose", "")


def test_prose_in_a_field_in_a_loop_and_on_a_gpu(gpu):
    frame, meter = replies(), calsweep.Accumulator(["data.confidence=reply", "device=cpu"])
    expected = calsweep.evaluate(data=frame, overrides=["device=cpu"])
    nested = frame.select("correct", out=pl.struct("reply").struct.json_encode())
    assert_same(
        calsweep.evaluate(data=nested, overrides=["data.confidence=out.reply"]), expected, 1e-7
    )
    for part in frame.iter_slices(100):
        meter.update(data=part)
    assert_same(meter.compute(), expected)


def test_a_reply_with_no_confidence_is_counted_and_holds_up_the_gate():
    frame = replies(2000)
    texts = ["B", "I am 60% sure. Confidence: 90%", None] * 100 + frame["reply"].to_list()[300:]
    results = calsweep.evaluate(
        confidence=texts, correct=frame["correct"], overrides=["gate.epsilon=0.2"]
    )
    assert "300 of 2,000 rows are unanswered" in warnings_of(results)
    assert results.account["rows_unanswered"].item() == 300
    assert value(results) == pytest.approx(value(calsweep.evaluate(data=frame[300:])))
    assert value(results, "accuracy") == pytest.approx(frame["correct"].mean())
    assert verdicts(results) == {"all": "inconclusive"}


@pytest.mark.parametrize(
    ("columns", "settings", "words"),
    [
        ({"confidence": ["high", "low"]}, [], "2 of 2 rows are unanswered.*confidence_pattern"),
        ({"confidence": ["Confidence: 85"] * 2}, [], "row 0 .* has no %.*data.scale"),
        ({"confidence": ["Confidence: 8"] * 2}, ["data.scale=[1,5]"], "outside data.scale"),
        ({"confidence": ["a", "b"]}, ["data.confidence_pattern='[0-9]+'"], "one group"),
        ({"confidence": ["a", "b"]}, ["data.confidence_pattern='('"], "no regular expression"),
        ({"confidence": [0.5, 1]}, ["data.confidence_pattern='(.)'"], "does not apply"),
        ({"confidence": [0.5, 1]}, ["data.sequence=mean"], "does not apply"),
        ({"t": [[-1, 0.5], [-1]]}, ["data.token_logprobs=t"], "row 0 .* no logprob"),
        ({"t": [[-1], [None, -1]]}, ["data.token_logprobs=t"], "row 1 .* no logprob"),
        ({"confidence": [2.5, 0.1]}, [], "entropy, name the column with data.uncertainty"),
        ({"t": [-1, -2]}, ["data.token_logprobs=t"], "a list of logprobs"),
        ({"a": ["['x' ... 'y']", "['x']"], "label": [*"xy"]}, ["data.answers=a"], "row 0"),
        ({"a": ["x", "y"], "label": [*"xy"]}, ["data.answers=a"], "row 0"),
        ({"a": [["A"], ["A"]], "label": [0, 0]}, ["data.answers=a"], "no answer in 'a'"),
        ({"u": [1, math.inf]}, ["data.uncertainty=u"], "row 1"),
        ({"u": [1, 2]}, ["data.uncertainty=u", "gate.epsilon=0.1"], "gate.calibrator=platt"),
        ({"u": [1, 2]}, ["data.uncertainty=u", "calibrators=temperature"], "platt and isotonic"),
        ({"u": [1, 2]}, ["data.uncertainty=u", PLAIN, "metrics=ece"], "platt and isotonic"),
        ({"u": [1, 2]}, ["data.uncertainty=u", "studies=tail"], "calsweep apply"),
    ],
)
def test_what_is_refused(columns, settings, words):
    with pytest.raises(InputError, match=words):
        evaluate(*settings, correct=[True, False], **columns)


SAMPLED = [
    (["a", "b", "a", "a"], "a", 0.75, True),
    (["b", "a", "a", "b"], "a", 0.5, False),  # the first seen on a tie
    (["", None, "a"], "a", 2 / 3, False),
    (["A ", "a", 'it\'s "b"'], "a", 2 / 3, True),
    (["70", "70.0", "7"], "70", 2 / 3, True),
    (["b"], "b", 1, True),
] * 5


def saved(frame, way):
    """Write lists as people do. pandas prints the arrays that it has read with no commas."""
    if way == "pandas.csv":
        pd.DataFrame(frame.to_dict(as_series=False)).to_csv(way)
    elif way == "numpy.csv":
        frame.to_pandas().to_csv(way)
    else:
        (frame.write_parquet if way.endswith("parquet") else frame.write_ndjson)(way)
    return way


@pytest.mark.parametrize("way", ["a.parquet", "a.jsonl", "pandas.csv", "numpy.csv"])
def test_the_commonest_answer_and_its_share(way, run):
    answers, labels, shares, right = zip(*SAMPLED, strict=True)
    frame = pl.DataFrame({"samples": answers, "label": labels})
    assert_same(
        run(saved(frame, way), "data.answers=samples"), evaluate(confidence=shares, correct=right)
    )


def test_answers_that_are_numbers_empty_or_absent():
    columns = {"a": [[1, 1, 2], [3, 2], [], None], "label": [1.0, 2.0, 1.0, 1.0]}
    results = evaluate("data.answers=a", PLAIN, "slices=predicted", **columns)
    assert (value(results, "accuracy"), value(results, "confidence")) == (
        0.25,
        pytest.approx(7 / 12),
    )
    assert value(results, "accuracy", slice="1") == 1
    assert "2 of 4 rows are unanswered" in warnings_of(results)
    assert (
        value(evaluate("data.answers=a", a=[["", ""], ["x"]], label=["", "x"]), "accuracy") == 0.5
    )


@pytest.mark.parametrize("way", ["a.parquet", "a.jsonl", "pandas.csv", "numpy.csv"])
@pytest.mark.parametrize("sequence", ["sum", "mean"])
def test_the_logprobs_of_an_answers_tokens(sequence, way, run):
    rng = np.random.default_rng(0)
    tokens = [(-rng.exponential(0.1, 1 + at % 30)).round(5).tolist() for at in range(60)]
    frame = pl.DataFrame({"t": tokens, "correct": rng.random(60) < 0.6})
    logprobs = [getattr(np, sequence)(own) for own in tokens]
    expected = evaluate("data.logprob=lp", lp=logprobs, correct=frame["correct"].to_list())
    settings = "data.token_logprobs=t", f"data.sequence={sequence}"
    assert_same(run(saved(frame, way), *settings), expected, 1e-9)
    entries = frame.with_columns(
        pl.col("t").list.eval(pl.struct(token=pl.lit("x"), logprob=pl.element()))
    )
    assert_same(run(saved(entries, way), *settings), expected, 1e-9)


def uncertain(rows=2000):
    rng = np.random.default_rng(0)
    entropy = rng.exponential(1, rows)
    return entropy, rng.random(rows) < expit(2 - 1.5 * entropy)


@pytest.mark.parametrize(("unit", "origin"), [(1, 0), (1e-20, 0), (1e6, -1e6), (1, 1e7)])
def test_an_uncertainty_of_any_range_is_ranked_and_then_calibrated(unit, origin):
    entropy, right = uncertain()
    results = evaluate("data.uncertainty=u", u=entropy * unit + origin, correct=right)
    plain = results.metrics.filter(calibrator="none")
    assert set(plain["metric"]) == {"accuracy", "auroc", "aurc", "augrc"}
    assert value(results, "auroc") == pytest.approx(roc_auc_score(right, -entropy))
    risks = np.cumsum(~right[np.argsort(entropy)]) / np.arange(1, len(right) + 1)
    assert value(results, "aurc") == pytest.approx(risks.mean())
    assert row(results, "auroc")["ci_low"] > 0.7
    assert value(results, calibrator="platt") < 0.03
    assert (set(results.bins["calibrator"]), warnings_of(results)) == ({"platt"}, "")
    fit = json.loads(results.calibrators["parameters"][0])
    assert fit["slope"] * unit == pytest.approx(1.5, abs=0.15)


def test_an_uncertainty_is_gated_reported_and_applied_once_calibrated(command, write, run):
    entropy, right = uncertain()
    path, settings = (
        write(u=entropy, correct=right),
        ("gate.epsilon=0.06", "gate.calibrator=isotonic"),
    )
    results = run(path, "data.uncertainty=u", "calibrators=[none,isotonic]", *settings)
    assert verdicts(results) == {"all": "pass"}
    assert (
        command("report", str(results.path))[0] == command("leaderboard", str(results.path))[0] == 0
    )
    assert command("apply", str(results.path), path, "-o", "new.parquet")[0] == 0
    written = pl.read_parquet("new.parquet")["confidence"].to_numpy()
    assert np.abs(written - expit(2 - 1.5 * entropy)).mean() < 0.03
    assert calsweep.calibrator(results, "isotonic")(torch.tensor(entropy)).numpy() == pytest.approx(
        written
    )


def test_an_uncertainty_keeps_its_order_when_rows_are_merged(monkeypatch):
    entropy, right = uncertain()
    settings = "data.uncertainty=u", "calibrators=[none,platt,isotonic]"
    exact = evaluate(*settings, u=entropy * 1000, correct=right)
    for module in budget, fit_rows:
        monkeypatch.setattr(module, "FEWEST_LEVELS", 500)
    merged = evaluate(*settings, "memory_gb=0", u=entropy * 1000, correct=right)
    assert "merged" in warnings_of(merged)
    for name, calibrator in ("auroc", "none"), ("brier", "platt"), ("brier", "isotonic"):
        expected = value(exact, name, calibrator=calibrator)
        assert value(merged, name, calibrator=calibrator) == pytest.approx(expected, abs=2e-3)


def test_apply_keeps_the_replies_and_marks_those_with_no_confidence(command, run):
    frame = replies().drop("confidence")
    frame.write_parquet("fit.parquet")
    frame.with_columns(pl.when(pl.row_index() > 0).then("reply")).write_csv("new.csv")
    results = run("fit.parquet", "data.confidence=reply")
    status, out, _ = command("apply", str(results.path), "new.csv", "-o", "new.parquet")
    written = pl.read_parquet("new.parquet")
    assert (status, "temperature" in out) == (0, True)
    assert written.columns == ["reply", "correct", "confidence", "unanswered"]
    assert written["unanswered"].to_list() == written["confidence"].is_null().to_list()
    assert row(run("new.parquet"))["n"] == 299


def test_apply_writes_the_commonest_answer(command, run):
    answers, labels, _, _ = zip(*SAMPLED, strict=True)
    pl.DataFrame({"samples": answers, "label": labels}).write_ndjson("a.jsonl")
    results = run("a.jsonl", "data.answers=samples")
    assert (
        command(
            "apply", str(results.path), "a.jsonl", "-o", "new.parquet", "--calibrator", "platt"
        )[0]
        == 0
    )
    written = pl.read_parquet("new.parquet")["top_answer"]
    assert written.to_list()[:6] == ["a", "b", "", "A", "70", "b"]


def test_labels_that_differ_in_case_have_no_say_in_the_share():
    columns = {"a": [["co", "CO", "CO", "N"], ["Co", "N"]], "label": ["CO", "Co"]}
    results = evaluate("data.answers=a", PLAIN, **columns)
    assert (value(results, "accuracy"), value(results, "confidence")) == (1, 0.625)
    swapped = evaluate("data.answers=a", PLAIN, **columns | {"label": ["Co", "CO"]})
    assert value(swapped, "accuracy") == 0
