"""slices=predicted gives what a column of the predicted classes would."""

import numpy as np
import pytest
import torch

import calsweep
from calsweep import InputError
from helpers import assert_same, evaluate, overconfident, stated
from mixes import KINDS, LETTERS
from ranks import on_ranks

LOGITS, LABELS = overconfident(400, 3)
TOP = LOGITS.argmax(1)
SLICED = "slices=predicted", "bootstrap.resamples=100"


@pytest.mark.parametrize("kind", sorted(KINDS.keys() - {"confidence", "logprob"}))
def test_each_kind(kind, write, run, block_bytes):
    block_bytes(900)
    make, settings = KINDS[kind]
    columns = make(LOGITS, LABELS)
    own = LETTERS[TOP] if kind in ("answers", "tokens") else TOP
    own = (columns["logits"] > 0).astype(int) if kind == "log-odds" else own
    expected = run(write("own.parquet", **columns, predicted=own), *SLICED, *settings)
    assert_same(run(write(**columns), *SLICED, *settings), expected)


def test_the_likeliest_token():
    columns, setting = KINDS["tokens"][0](LOGITS, LABELS), "data.top_logprobs=top"
    expected = evaluate(*SLICED, setting, **columns, predicted=LETTERS[TOP])
    assert_same(evaluate(*SLICED, setting, **columns), expected)


def test_a_column_of_that_name_comes_first():
    results = evaluate(*SLICED, logits=LOGITS, label=LABELS, predicted=["x"] * len(TOP))
    assert set(results.metrics["slice"]) == {"all", "x"}


def test_crossed_with_the_label_beside_invalid_rows_and_on_ranks(write, run):
    logits = np.where(np.arange(len(TOP))[:, None] % 50, LOGITS, np.nan)
    own = [None if row % 50 == 0 else top for row, top in enumerate(TOP.tolist())]
    settings = "slices=[[predicted,label]]", "data.invalid=drop", SLICED[1]
    expected = run(write("own.parquet", logits=logits, label=LABELS, predicted=own), *settings)
    path = write(options={"row_group_size": 30}, logits=logits, label=LABELS)
    assert_same(on_ranks(2, path, *settings)[1], expected, 1e-9)


def test_several_labels_a_row_are_each_predicted_or_not(block_bytes):
    block_bytes(900)
    results = evaluate(*SLICED, "data.multilabel=true", logits=LOGITS, label=LOGITS > 1)
    rows = results.metrics.filter(slice_by="predicted", metric="accuracy", calibrator="none")
    assert rows["n"].to_list() == [(LOGITS <= 0).sum(), (LOGITS > 0).sum()]


@pytest.mark.parametrize("calibrators", ["none", "[none,temperature]"])
def test_a_loop_with_wide_logits(calibrators):
    logits, labels = map(torch.from_numpy, overconfident(300, 40))
    settings = [*SLICED, f"calibrators={calibrators}", "metrics=[accuracy,ece]"]
    meter = calsweep.Accumulator(settings)
    for rows in np.split(np.arange(300), 3):
        meter.update(logits[rows], labels[rows])
    own = {"predicted": logits.argmax(1)}
    assert_same(
        meter.compute(), calsweep.evaluate(logits, labels, data=own, overrides=settings), 1e-3
    )


def test_logits_on_a_gpu(gpu):
    on_card = (torch.from_numpy(values).to("cuda:0") for values in (LOGITS, LABELS))
    expected = evaluate(*SLICED, logits=LOGITS, label=LABELS, predicted=TOP)
    assert_same(calsweep.evaluate(*on_card, overrides=SLICED), expected, 1e-4)


def test_a_model_owes_no_class_that_only_others_predict():
    logits = np.r_[LOGITS, LOGITS - [0, 0, 99]]
    columns = {"label": np.tile(LABELS, 2), "model": np.repeat([*"ab"], len(TOP))}
    results = evaluate(*SLICED, "data.by=model", "gate.epsilon=0.5", logits=logits, **columns)
    assert results.account["rows_absent"].sum() == 0
    assert calsweep.leaderboard(results)["verdict"].to_list() == ["pass", "pass"]


def test_without_answers_it_is_refused():
    with pytest.raises(InputError, match="needs each row's answer"):
        evaluate(*SLICED, **stated(50))
