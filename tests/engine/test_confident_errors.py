import numpy as np
import polars as pl
import pytest
from scipy.special import expit, softmax

import calsweep
from helpers import evaluate, overconfident, stated

LOGITS, LABELS = overconfident(600, 4)
CONFIDENCE = softmax(LOGITS.astype(float), axis=1).max(axis=1)


def surest(confidence, is_wrong, count=10):
    return [row for row in np.argsort(-confidence, kind="stable") if is_wrong[row]][:count]


@pytest.mark.parametrize("more", [[], ["calibrators=isotonic"], ["metrics=auroc"]])
def test_each_models_errors_have_their_file_row_and_id(more, write, run, block_bytes, threads):
    block_bytes(800)
    threads(2)
    rows = np.arange(600)
    model, names = np.array(["a", "b"])[rows % 2], np.char.add("q", (rows // 2).astype(str))
    for part, own in enumerate(np.split(rows, 3)):
        columns = {"logits": LOGITS[own], "label": LABELS[own], "m": model[own], "q": names[own]}
        write(f"all/{part}.parquet", {"row_group_size": 70}, **columns)
    errors = run("all", "data={by:m,id:q}", *more).confident_errors
    for name in "ab":
        expected = surest(CONFIDENCE, (LOGITS.argmax(axis=1) != LABELS) & (model == name))
        found = errors.filter(m=name)
        assert found["error_file", "error_row", "unit"].rows() == [
            (f"all/{row // 200}.parquet", row % 200, names[row]) for row in expected
        ]
        np.testing.assert_allclose(1 - found["confidence"], 1 - CONFIDENCE[expected], rtol=1e-4)


@pytest.mark.parametrize("classes", [4, 100])
def test_a_gpu_lists_the_same_rows(gpu, classes):
    logits, label = overconfident(300, classes)
    settings = "calibrators=none", "bootstrap.resamples=0", "confident_errors=40"
    on_card, on_host = (
        evaluate(*settings, f"device={name}", logits=logits, label=label).confident_errors
        for name in ("cuda", "cpu")
    )
    assert len(on_card) == 40
    assert on_card["error_row"].equals(on_host["error_row"])


def test_a_score_of_class_1_can_be_wrong_at_either_end():
    rng = np.random.default_rng(0)
    odds = rng.normal(0, 4, 500)
    label = rng.random(500) < expit(odds / 4)
    errors = evaluate(logits=odds, label=label).confident_errors
    expected = surest(abs(odds), (odds > 0) != label)
    assert errors["error_row"].to_list() == expected
    np.testing.assert_allclose(errors["confidence"], expit(odds[expected]), rtol=1e-4)
    assert errors["confidence"].min() < 0.5 < errors["confidence"].max()


def test_only_evaluated_wrong_answers_count_and_ties_go_to_the_first():
    columns = {
        "confidence": [1.0, 0.9, 0.01, None, 0.9, 1.0, 0.2],
        "correct": [False, False, True, False, False, True, False],
        "split": ["val"] + ["test"] * 6,
    }
    errors = evaluate("data.invalid=drop", "calibrators=none", **columns).confident_errors
    assert errors["error_row", "unit", "confidence"].rows() == [
        (1, None, 0.9),
        (4, None, 0.9),
        (6, None, pytest.approx(0.2)),
    ]


@pytest.mark.parametrize("form", ["parquet", "csv", "ndjson"])
def test_an_id_that_no_rows_share_names_them_unless_there_is_to_be_none(form, run):
    frame = pl.DataFrame(stated(100) | {"question_id": [f"q{row}" for row in range(100)]})
    getattr(frame, f"write_{form}")(path := f"log.{form}")
    errors = run(path).confident_errors
    assert errors["unit"].to_list() == [f"q{row}" for row in errors["error_row"]] != []
    assert run(path, "data.id=null").confident_errors["unit"].null_count() == 10


def test_none_are_kept_if_none_are_wanted_or_defined(write, run):
    path = write(**stated(100), id=np.arange(100))
    assert len(pl.read_parquet(f"{run(path).path}/confident_errors")) == 10
    assert run(path, "confident_errors=0").confident_errors.is_empty()
    shares = evaluate("data.fractional=true", logits=LOGITS[:, 0], label=LABELS / 4)
    assert shares.confident_errors.is_empty()


def test_a_loop_that_has_let_rows_go_lists_none_rather_than_some():
    meter = calsweep.Accumulator(["calibrators=none", "bootstrap.resamples=0"])
    meter.update(LOGITS, LABELS)
    assert len(meter.compute().confident_errors) == 10
    meter.update(np.tile(LOGITS, (1000, 1)), np.tile(LABELS, 1000))
    meter.update(LOGITS, LABELS)
    assert meter.compute().confident_errors.is_empty()
