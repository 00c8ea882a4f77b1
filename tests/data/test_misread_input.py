"""Input that could be misread is read rightly, or refused with a way out that works."""

import json
import math
from pathlib import Path

import numpy as np
import polars as pl
import pytest
import torch
from scipy.special import log_softmax, softmax

import calsweep
from calsweep import InputError
from helpers import assert_same, evaluate, overconfident, row, rule, stated, value, warnings_of

PLAIN = "calibrators=none"
LOGITS, LABELS = overconfident(600, 3, dtype=np.float64)
PROBS, ACCURACY = softmax(LOGITS, axis=1), (LOGITS.argmax(1) == LABELS).mean()
NAMES = np.array(["Iris-setosa", "Iris-virginica", "Iris-versicolor"])
AT = np.arange(3000)


def test_probabilities_as_logits_are_refused_unless_that_was_typed():
    with pytest.raises(InputError, match=r"Name those with data\.probs"):
        evaluate(PLAIN, logits=PROBS, label=LABELS)
    followed = evaluate(PLAIN, "data.probs=logits", logits=PROBS, label=LABELS)
    assert_same(followed, evaluate(PLAIN, logits=LOGITS, label=LABELS), 1e-6)
    typed = evaluate(PLAIN, "data.logits=logits", logits=PROBS, label=LABELS)
    assert value(typed, "confidence") == pytest.approx(softmax(PROBS, axis=1).max(1).mean())
    assert not warnings_of(evaluate(PLAIN, logits=log_softmax(LOGITS, axis=1), label=LABELS))


def test_one_misread_model_among_several():
    logits, model = np.vstack([LOGITS, LOGITS, PROBS]), np.repeat([*"abc"], 600)
    with pytest.raises(InputError, match=r"'c'.* sums to 1"):
        evaluate("data.by=model", logits=logits, label=np.tile(LABELS, 3), model=model)


def test_a_gpu_gets_the_same_check(gpu, write, run):
    with pytest.raises(InputError, match="sums to 1"):
        run(write(logits=PROBS, label=LABELS), "device=cuda")


@pytest.mark.parametrize("mark", [-9999, -3.4e38])
def test_a_label_with_an_apis_mark_has_probability_0(mark):
    logits, labels = overconfident(5000)
    marked, masked = logits.copy(), logits.copy()
    marked[10, labels[10]], masked[10, labels[10]] = mark, -math.inf
    found = evaluate(logits=marked, label=labels)
    assert_same(found, evaluate(logits=masked, label=labels), 1e-6)
    assert value(found, "temperature") == pytest.approx(2, abs=0.1)


def answers(given, labels, *settings):
    columns = {
        "confidence": PROBS.max(1),
        "answer": given[LOGITS.argmax(1)],
        "label": labels[LABELS],
    }
    pl.DataFrame(columns).write_csv("answers.csv")
    return calsweep.run("answers.csv", "out", [PLAIN, "data.prediction=answer", *settings])


def test_answers_match_labels_but_for_spaces_and_case():
    results = answers(np.array([" A", "b", "C "]), np.array([*"ABC"]))
    assert value(results, "accuracy") == pytest.approx(ACCURACY)


def test_answers_in_words_against_numbered_labels():
    with pytest.raises(InputError, match=r"no answer .*data\.classes"):
        answers(NAMES, np.arange(3))
    followed = answers(NAMES, np.arange(3), f"data.classes=[{','.join(NAMES)}]")
    assert value(followed, "accuracy") == pytest.approx(ACCURACY)


@pytest.mark.parametrize("is_listed", [False, True])
@pytest.mark.parametrize(
    ("prefix", "names"),
    [
        ("p_", NAMES),
        (".pred_", np.array(["class_2", "class_1", "class_3"])),
        ("score_", np.array(["LABEL_1", "LABEL_0", "LABEL_2"])),
        ("p", np.array(["Class3", "Class1", "Class2"])),
    ],
)
def test_class_columns_are_paired_with_labels_by_name(prefix, names, is_listed):
    columns = {f"{prefix}{name}": column for name, column in zip(names, PROBS.T, strict=True)}
    listed = [f"data.classes=[{','.join(sorted(names))}]"] * is_listed
    results = evaluate(PLAIN, f"data.probs={prefix}*", *listed, **columns, label=names[LABELS])
    assert value(results, "accuracy") == pytest.approx(ACCURACY)


def test_a_single_column_is_of_the_class_that_it_names():
    columns = {".pred_churn": PROBS[:, 0], "label": np.where(LABELS == 0, "churn", "stay")}
    settings = PLAIN, "metrics=auroc", "data.probs=.pred_churn"
    found = evaluate(*settings, "data.classes=[churn,stay]", **columns)
    expected = evaluate(*settings[:2], probs=PROBS[:, 0], label=LABELS == 0)
    assert value(found, "auroc") == pytest.approx(value(expected, "auroc"))


def test_json_keys_in_another_order_than_the_labels(run):
    with Path("a.jsonl").open("w") as file:
        for (cat, dog, eel), label in zip(LOGITS.tolist(), LABELS.tolist(), strict=True):
            print(
                json.dumps({"s": {"dog": dog, "cat": cat, "eel": eel}, "label": label}), file=file
            )
    with pytest.raises(InputError, match=r"'data\.logits=\[s\.cat,s\.dog,s\.eel\]'"):
        run("a.jsonl", "data.logits=s.*")
    followed = run("a.jsonl", "data.logits=[s.cat,s.dog,s.eel]")
    assert value(followed, "accuracy") == pytest.approx(ACCURACY)


def test_lists_of_tensors_that_their_shapes_do_not_settle():
    rows, hot = list(torch.from_numpy(LOGITS)), list(torch.eye(3)[LABELS])
    with pytest.raises(InputError, match=r"Join rows with torch\.stack"):
        calsweep.evaluate(rows, hot)
    followed = calsweep.evaluate(torch.stack(rows), torch.stack(hot))
    assert value(followed, "accuracy") == pytest.approx(ACCURACY)


@pytest.mark.parametrize(
    "columns",
    [
        {"probs": np.c_[1 - PROBS[:, 0], PROBS[:, 0]], "label": (LABELS == 0).astype(int)},
        stated(600) | {"confidence": stated(600)["confidence"].round(1)},
    ],
    ids=["predict_proba", "stated as certain"],
)
def test_sound_input_gets_no_warning(columns):
    assert not warnings_of(evaluate(rule("metric:accuracy,min:0.1"), **columns))


def test_splits_in_another_case_or_with_none():
    split = np.array(["val", "test.", " Test"], object)[AT % 3]
    assert row(evaluate(**stated(3000), split=split))["n"] == 2000
    split[5] = None
    with pytest.raises(InputError, match=r"'split', row 5"):
        evaluate(**stated(3000), split=split)
