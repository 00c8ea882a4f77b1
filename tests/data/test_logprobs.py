"""A language model's output as it comes, against figures that are worked out here."""

import json
import math
from pathlib import Path

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import scipy.special
import torch

import calsweep
from helpers import assert_same, evaluate, overconfident, row, stated, value, warnings_of

pytestmark = pytest.mark.filterwarnings("ignore::calsweep.core.errors.ResultWarning")

VOCABULARY = [" the", "the", 'a"b', "\n", "\\", "NA", "7", "é"]
TOP, PLAIN = "data.top_logprobs=top", "calibrators=none"


def listed(most, rows=300):
    logits, labels = overconfident(rows, len(VOCABULARY), dtype=np.float64)
    logs = scipy.special.log_softmax(logits, axis=1)
    # Not in order, as some servers give them.
    mappings = [{VOCABULARY[k]: float(r[k]) for k in sorted(np.argsort(-r)[:most])} for r in logs]
    return logs, labels, mappings, [VOCABULARY[label] for label in labels]


def entries(mappings):
    return [[{"token": t, "logprob": v, "bytes": [1]} for t, v in m.items()] for m in mappings]


def test_a_logprob_gives_what_its_confidence_does():
    data, every = stated(500, gap=0.1), "calibrators=[none,temperature,platt,isotonic]"
    logs = evaluate("data.logprob=p", every, p=np.log(data["confidence"]), correct=data["correct"])
    assert_same(logs, evaluate(every, **data), 1e-5)


def test_logprobs_near_0_keep_their_order_and_their_nll():
    results = evaluate(
        "data.logprob=p", "metrics=[auroc,nll]", PLAIN, p=[-1e-20, -1e-30], correct=[False, True]
    )
    assert value(results, "auroc") == 1
    assert value(results, "nll") == pytest.approx(-math.log(1e-20) / 2)


def test_a_logprob_on_an_edge_stays_in_its_bin():
    columns = {"p": np.log([0.3, 0.6, 0.7, 0.9]).astype(np.float32), "correct": [0, 1, 1, 1]}
    bins = evaluate("data.logprob=p", "binning.bins=10", PLAIN, **columns).bins
    assert bins.filter(pl.col("n") > 0)["bin"].to_list() == [2, 5, 6, 8]


def test_what_is_no_logprob():
    for bad, words in (0.7, "above 0"), (None, "NaN or null"):
        with pytest.raises(calsweep.InputError, match=f"row 1.*{words}"):
            evaluate("data.logprob=p", PLAIN, p=[-0.1, bad], correct=[1, 0])
    masked = evaluate("data.logprob=p", PLAIN, p=[0, -9999], correct=[1, 0])
    assert value(masked, "confidence") == 0.5


def test_the_top_tokens_give_the_whole_vocabularys_accuracy_and_ece():
    logs, labels, mappings, tokens = listed(3)
    results, whole = (
        evaluate(TOP, top=entries(mappings), label=tokens),
        evaluate(logits=logs, label=labels),
    )
    for metric in "accuracy", "confidence", "ece":
        assert value(results, metric) == pytest.approx(value(whole, metric), abs=1e-7)
    unlisted = sum(token not in mapping for token, mapping in zip(tokens, mappings, strict=True))
    assert f"In {unlisted} rows the label is not among" in warnings_of(results)
    assert row(results, "nll")["value"] is row(results, "nll")["ci_high"] is None


def test_nll_is_the_labels_own_where_every_label_is_listed():
    logs, labels, mappings, tokens = listed(3)
    is_listed = [token in mapping for token, mapping in zip(tokens, mappings, strict=True)]
    results = evaluate(TOP, "slices=has", top=entries(mappings), label=tokens, has=is_listed)
    nll = -logs[np.arange(len(labels)), labels]
    assert value(results, "nll", slice="true") == pytest.approx(nll[is_listed].mean())
    assert value(results, "nll", slice="false") is None

    results = evaluate(TOP, "temperatures=2", top=entries(listed(8)[2]), label=tokens)
    top, is_right = np.exp(logs.max(axis=1)), logs.argmax(axis=1) == labels
    scaled = scipy.special.expit(scipy.special.logit(top) / 2)
    expected = np.where(is_right, -np.log(scaled), nll - np.log((1 - scaled) / (1 - top)))
    assert value(results, "nll", calibrator="fixed") == pytest.approx(expected.mean(), rel=1e-6)


def test_an_unknown_nll_passes_no_gate():
    _, _, mappings, tokens = listed(2)
    gate = "gate.rules=[{metric: nll, max: 100}]"
    results = evaluate(TOP, gate, top=entries(mappings), label=tokens)
    assert "pass" not in results.gates["verdict"]


def test_a_top_logprob_that_is_rounded_to_0():
    top = [[{"token": "A", "logprob": 0.0}, {"token": "B", "logprob": -20.0}]] * 2
    results = evaluate(TOP, PLAIN, top=top, label=["A", "B"])
    assert value(results, "nll") == pytest.approx(10)


def as_position(mappings):
    return [{"token": "x", "logprob": -1.0, "top_logprobs": some} for some in entries(mappings)]


FORMS = {
    "entries": entries,
    "mapping": list,
    "pairs": lambda mappings: [list(map(list, mapping.items())) for mapping in mappings],
    "one position": lambda mappings: [[position] for position in as_position(mappings)],
    "old completions": lambda mappings: [[mapping] for mapping in mappings],
    "marked": lambda mappings: [dict.fromkeys(VOCABULARY, -9999.0) | m for m in mappings],
}


@pytest.mark.parametrize("form", FORMS)
def test_every_form_in_every_format(form, write, run):
    _, _, mappings, tokens = listed(3, 60)
    expected, cells = evaluate(TOP, top=entries(mappings), label=tokens), FORMS[form](mappings)
    lines = (json.dumps({"in": {"top": c}, "label": t}) for c, t in zip(cells, tokens, strict=True))
    Path("a.jsonl").write_text("\n".join(lines) + "\n")
    assert_same(run("a.jsonl", "data.top_logprobs=in.top"), expected)
    pd.DataFrame({"top": cells, "label": tokens}).to_csv("a.csv")
    assert_same(run("a.csv", TOP), expected)
    assert_same(run(write(top=list(map(json.dumps, cells)), label=tokens), TOP), expected)
    if form != "pairs":
        assert_same(run(write(top=cells, label=tokens), TOP), expected)


def test_a_parquet_map_and_an_accumulator(write, run):
    _, _, mappings, tokens = listed(3, 60)
    expected = evaluate(TOP, PLAIN, top=entries(mappings), label=tokens)
    maps = pa.array([list(m.items()) for m in mappings], pa.map_(pa.string(), pa.float64()))
    assert_same(run(write(top=maps, label=tokens), TOP, PLAIN), expected)
    meter = calsweep.Accumulator([TOP, PLAIN])
    for start in range(0, 60, 20):
        meter.update(
            data={"top": mappings[start : start + 20], "label": tokens[start : start + 20]}
        )
    assert_same(meter.compute(), expected)


@pytest.mark.parametrize(
    ("cell", "words"),
    [
        ([], "no token is listed"),
        ({"A": 0.7, "B": 0.3}, "sum to more than 1"),
        ([{"token": "It", "logprob": -0.01}, {"token": " is", "logprob": -0.02}], "whole reply"),
        (as_position([{"A": -0.1}] * 2), "2 positions"),
        ([-0.1, -3], "neither a list"),
        ({"A": "sure"}, "neither a list"),
    ],
)
def test_what_is_no_list_of_tokens(cell, words):
    with pytest.raises(calsweep.InputError, match=f"row 1.*{words}"):
        evaluate(TOP, PLAIN, top=['{"A": -0.1}', json.dumps(cell)], label=["A", "A"])


def test_logprobs_without_their_tokens_are_refused():
    with pytest.raises(calsweep.InputError, match=r"needs a list of \{token"):
        evaluate(TOP, top=np.log([[0.7, 0.2]] * 2), label=[0, 1])


def test_options_are_merged_and_the_absent_ones_masked():
    chances = [{" A": 0.3, "a": 0.2, "B": 0.4, "The": 0.05}, {" B": 0.5, "C": 0.3}]
    top = [{token: math.log(p) for token, p in some.items()} for some in chances]
    assert value(evaluate(TOP, PLAIN, top=top, label=["A", "B"]), "accuracy") == 0.5
    results = evaluate(TOP, PLAIN, "data.classes=[A,B,C]", top=top, label=["A", "B"])
    vectors = np.array([[5 / 9, 4 / 9, 0], [0, 5 / 8, 3 / 8]])
    assert_same(results, evaluate(PLAIN, probs=vectors, label=[0, 1]), 1e-6)
    with pytest.raises(calsweep.InputError, match=r"row 1.*none of data\.classes"):
        evaluate(TOP, PLAIN, "data.classes=[A,D]", top=top, label=["A", "A"])


def test_a_fit_on_top_tokens_is_applied(write, run, command):
    logs, _, mappings, tokens = listed(3)
    results = run(write(top=entries(mappings), label=tokens), TOP)
    fitted = json.loads(results.calibrators["parameters"][0])["temperature"]
    expected = scipy.special.expit(scipy.special.logit(np.exp(logs.max(axis=1))) / fitted)
    assert command("apply", "out0", write("new.parquet", top=mappings), "-o", "a.parquet")[0] == 0
    applied = pl.read_parquet("a.parquet")
    np.testing.assert_allclose(applied["confidence"], expected)
    assert applied["top_token"].to_list() == [VOCABULARY[k] for k in logs.argmax(axis=1)]
    module = calsweep.calibrator(results, "temperature")
    np.testing.assert_allclose(module(torch.tensor(logs.max(axis=1))), expected)


def test_on_a_gpu(gpu):
    _, _, mappings, tokens = listed(8)
    columns = {"top": entries(mappings), "label": tokens}
    assert_same(*(evaluate(TOP, f"device={on}", **columns) for on in ("cuda", "cpu")), 1e-5)


@pytest.mark.parametrize("role", ["logits", "probs"])
def test_absent_classes_are_masked(role, run):
    chances = np.array([[0.9, 0.1, 0, 0], [0.2, 0.3, 0.5, 0], [0, 0.6, 0.4, 0]])
    with np.errstate(divide="ignore"):
        stored = np.log(chances) if role == "logits" else chances
    frame = pd.DataFrame(np.where(chances > 0, stored, np.nan)).add_prefix("p")
    frame.assign(label=[0, 1, 1]).to_csv("a.csv")
    settings = f"data.{role}=p*", PLAIN
    with pytest.raises(calsweep.InputError, match=r"row 0.*data\.absent=mask"):
        run("a.csv", *settings)
    expected = evaluate(PLAIN, **{role: stored}, label=[0, 1, 1])
    assert_same(run("a.csv", *settings, "data.absent=mask"), expected)
    with pytest.raises(calsweep.InputError, match="row 1"):
        evaluate("data.absent=mask", PLAIN, **{role: [[1.0, None], [None, None]]}, label=[0, 0])


def test_outcomes_as_words(run):
    data = stated(50)
    words = np.where(data["correct"], "Correct", "Wrong").astype(object)
    words[np.flatnonzero(data["correct"])[0]] = " correct"
    pd.DataFrame(data | {"correct": words}).to_csv("a.csv")
    with pytest.raises(calsweep.InputError, match=r"data\.success"):
        run("a.csv")
    assert_same(run("a.csv", "data.success=Correct"), evaluate(**data), 1e-9)
    with pytest.raises(calsweep.InputError, match="Choose among 'correct', 'wrong'"):
        run("a.csv", "data.success=Right")

    def of(success, *outcomes):
        columns = {"confidence": [0.5] * len(outcomes), "correct": list(outcomes)}
        return evaluate(f"data.success={success}", PLAIN, **columns)

    results = of("[win,2]", "win", "2", "tie", "loss")
    assert value(results, "accuracy") == 0.5
    assert "failures: 'loss' in 1 row, 'tie' in 1 row" in warnings_of(results)
    assert value(of("true", "Yes", "No"), "accuracy") == value(of(0, 0.0, 1.0), "accuracy") == 0.5
    assert "every row counts as a failure" in warnings_of(of("win", "loss", "loss"))
    with pytest.raises(calsweep.InputError, match="row 1"):
        of("win", "win", None)


def test_as_pandas_prints_what_it_read_from_parquet(write, run):
    _, _, mappings, tokens = listed(3, 20)
    expected = run(path := write(top=entries(mappings), label=tokens), TOP)
    pd.read_parquet(path).to_csv("a.csv")
    assert_same(run("a.csv", TOP), expected)
    scalars = [{"z": -math.inf} | {t: np.float64(v) for t, v in m.items()} for m in mappings]
    pd.DataFrame({"top": scalars, "label": tokens}).to_csv("b.csv")
    assert_same(run("b.csv", TOP), expected)


def test_labels_and_options_that_are_no_tokens(run):
    top = [{"Pos": -0.6, "Neg": -1.0, "▁neutral": -3.0}] * 40
    with pytest.raises(calsweep.InputError, match="no label is among"):
        evaluate(TOP, PLAIN, top=top, label=[0, 1] * 20)
    with pytest.raises(calsweep.InputError, match="no row lists 'Positive' among"):
        evaluate(
            TOP,
            PLAIN,
            "data.classes=[Positive,Neutral]",
            top=top,
            label=["Positive", "Neutral"] * 20,
        )
    followed = evaluate(
        TOP, PLAIN, "data.classes=[Pos,Neutral]", top=top, label=["Pos", "Neutral"] * 20
    )
    assert value(followed, "accuracy") == 0.5
    Path("a.jsonl").write_text('{"label": "A"}\n')
    with pytest.raises(calsweep.InputError, match="no column 'top'"):
        run("a.jsonl", TOP)
