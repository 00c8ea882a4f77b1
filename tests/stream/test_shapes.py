"""Tensors as models give them."""

import numpy as np
import polars as pl
import pytest
import torch

import calsweep
from calsweep import InputError
from helpers import assert_same, row
from loops import predictions

LOGITS, LABELS = predictions(240, 7, (20, 12))
LABELS[::3, 8:] = -100
FLAT = {"sequence": np.arange(240) // 12, "position": np.arange(240) % 12}


def flat(*overrides, **data):
    settings = ["data.id=sequence", *overrides]
    return calsweep.evaluate(LOGITS.view(240, 7), LABELS.view(240), settings, data=FLAT | data)


@pytest.mark.parametrize(
    ("logits", "labels", "class_dim"),
    [
        (LOGITS, LABELS, -1),
        (LOGITS.numpy(), LABELS.tolist(), 2),
        (LOGITS.transpose(1, 2), LABELS.numpy(), 1),
        (LOGITS.view(20, 3, 4, 7).permute(0, 3, 1, 2).contiguous(), LABELS.view(20, 3, 4), 1),
        (LOGITS.clone().requires_grad_(), LABELS.to(torch.int8), -1),
    ],
)
def test_the_sequence_or_image_is_the_unit(logits, labels, class_dim):
    found = calsweep.evaluate(logits, labels, ["slices=position"], class_dim=class_dim)
    assert_same(found, flat("slices=position"), 0)
    assert found.jobs["rows_ignored"].item() == 28


def test_another_unit():
    questions = np.arange(20) // 2
    found = calsweep.evaluate(LOGITS, LABELS, ["data.id=question"], data={"question": questions})
    assert_same(found, flat(sequence=questions.repeat(12)), 0)
    assert_same(calsweep.evaluate(LOGITS, LABELS, ["data.id=null"]), flat("data.id=null"), 0)


LANGUAGES = ["de", "en"] * 10
BY_TOKEN = np.repeat(LANGUAGES, 12)


@pytest.mark.parametrize(
    ("data", "expected"),
    [
        ({"x": "de"}, ["de"] * 240),
        ({"x": torch.tensor(3)}, [3] * 240),
        ({"x": LANGUAGES}, BY_TOKEN),
        (pl.DataFrame({"x": LANGUAGES}), BY_TOKEN),
        (pl.DataFrame({"x": BY_TOKEN}), BY_TOKEN),
        ({"x": BY_TOKEN.reshape(20, 12)}, BY_TOKEN),
        ({"x": BY_TOKEN.reshape(20, 12).tolist()}, BY_TOKEN),
        ({"x": torch.arange(20) % 2 == 0}, np.arange(240) // 12 % 2 == 0),
        ({"x": torch.arange(12)[None] // 6}, np.arange(240) % 12 // 6),
    ],
)
def test_a_column_for_the_batch_each_sequence_or_each_token(data, expected):
    found = calsweep.evaluate(LOGITS, LABELS, ["slices=x"], data=data)
    assert_same(found, flat("slices=x", x=expected), 0)


def test_predictions_among_the_columns():
    data = FLAT | {"logits": LOGITS.view(240, 7), "label": LABELS.view(240)}
    assert_same(calsweep.evaluate(data=data, overrides=["data.id=sequence"]), flat(), 0)


def test_the_users_own_position_comes_first():
    found = calsweep.evaluate(LOGITS, LABELS, ["slices=position"], data={"position": "head"})
    assert set(found.metrics["slice"]) == {"all", "head"}


def test_drift_over_positions():
    settings = "studies=drift", "data.turn=position"
    assert_same(calsweep.evaluate(LOGITS, LABELS, settings), flat(*settings), 0)


def test_scores_with_no_dimension_of_classes():
    scores, is_one = LOGITS[..., 0], LABELS == 0
    columns = {"data": FLAT, "overrides": ["data.id=sequence"]}
    expected = calsweep.evaluate(scores.reshape(-1), is_one.view(-1), **columns)
    assert_same(calsweep.evaluate(scores, is_one, class_dim=None), expected, 0)
    found = calsweep.evaluate(confidence=scores.sigmoid(), correct=is_one)
    assert row(found)["n"] == 240
    assert row(found)["value"] == pytest.approx(row(expected)["value"])


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ({"logits": LOGITS.transpose(1, 2)}, "pass class_dim=1"),
        ({"labels": LABELS.T}, r"\[12, 20\].* need \[20, 12\]"),
        ({"labels": LABELS[:, 1:]}, r"need \[20, 12\]"),
        ({"labels": LABELS.view(-1)}, r"need \[20, 12\]"),
        ({"labels": torch.zeros_like(LOGITS)}, "not one-hot.* class_dim=None"),
        ({"logits": {"logits": LOGITS}}, "a mapping of 'logits'"),
        ({"logits": LOGITS > 0}, "true and false"),
        ({"class_dim": 3}, "no dimension"),
        ({"data": {"x": range(12)}}, r"x has the shape \[12\].* \[20\] for each sequence"),
        ({"data": {"x": ["a"]}}, r"x has the shape \[1\]"),
        (
            {"labels": LABELS.where(torch.arange(240).view(20, 12) != 29, 9)},
            r"row 29 .*at \[2, 5\]",
        ),
    ],
)
def test_what_does_not_fit(arguments, words):
    with pytest.raises(InputError, match=words):
        calsweep.evaluate(**{"logits": LOGITS, "labels": LABELS} | arguments)
