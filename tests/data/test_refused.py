"""Bad input gets one message with the file, the column, the row and the way out, and no table."""

import math
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import calsweep
from calsweep import InputError
from calsweep.core import limits, machine
from helpers import assert_same, evaluate, overconfident, warnings_of

NAN, INF = math.nan, math.inf
GOOD = [[2.0, 1.0, 0.0], [0.0, 1.0, 0.5]]
FIXED = pa.list_(pa.float32(), 3)


def logits(third, kind=None):
    return {"logits": pa.array([*GOOD, third, *GOOD], kind), "label": [0, 1, 0, 2, 1]}


def labels(third):
    return {"logits": [*GOOD, *GOOD, GOOD[0]], "label": [0, 1, third, 2, 1]}


def probs(third):
    return {
        "probs": [[0.5, 0.5], [0.2, 0.8], third, [0.9, 0.1], [0.3, 0.7]],
        "label": [0, 1, 0, 1, 1],
    }


def scalars(role, third, correct=1):
    return {
        role: [0.1, 0.8, third, 0.7, 0.4],
        "correct" if role == "confidence" else "label": [0, 1, correct, 0, 1],
    }


def extra(third):
    return labels(0) | {"x": [1, 2, third, 1, 2]}


# In each, row 2 is the bad one.
BAD_ROWS = {
    "NaN": (logits([0, NAN, 0]), [], "logits", "NaN"),
    "+inf": (logits([0, INF, 0]), [], "logits", "+inf"),
    "null element": (logits([0, None, 0]), [], "logits", "null"),
    "null element, fixed size": (logits([0, None, 0], FIXED), [], "logits", "null"),
    "null row": (logits(None), [], "logits", "null or empty"),
    "null row, fixed size": (logits(None, FIXED), [], "logits", "null or empty"),
    "empty row": (logits([]), [], "logits", "null or empty"),
    "all -inf": (logits([-INF] * 3), [], "logits", "every logit is -inf"),
    "NaN beside a clip": (logits([0, NAN, 0]), ["data.clip=0.01"], "logits", "NaN"),
    "null in one column": (
        {"z0": [1.0] * 5, "z1": [0, 1, None, 2, 0], "label": [0, 1, 0, 1, 1]},
        ["data.logits=z*"],
        "z1",
        "null",
    ),
    "null label": (labels(None), [], "label", "null"),
    "NaN label": (labels(NAN), [], "label", "nan"),
    "fractional label": (labels(0.5), [], "label", "0.5"),
    "label too high": (labels(3), [], "label", "outside 0..2"),
    "label beyond int32": (labels(2**32), [], "label", "4294967296"),
    "negative label": (labels(-1), [], "label", "data.ignore_label=-1"),
    "label beyond a short row": (
        logits([1.0, 0.0]) | {"label": [0, 1, 2, 2, 1]},
        [],
        "label",
        "outside 0..1",
    ),
    "stray word": (labels(0) | {"label": ["0", "1", "n/a", "2", "1"]}, [], "label", "n/a"),
    "unlisted label": (labels(7), ["data.classes=[0,1,2]"], "label", "data.classes"),
    "negative weight": (extra(-1), ["data.weight=x"], "x", "negative"),
    "NaN weight": (extra(NAN), ["data.weight=x"], "x", "nan"),
    "infinite weight": (extra(INF), ["data.weight=x"], "x", "inf"),
    "null weight": (extra(None), ["data.weight=x"], "x", "null"),
    "null id": (extra(None), ["data.id=x"], "x", "null"),
    "null fold": (extra(None), ["split.fold_column=x"], "x", "null"),
    "probability over 1": (probs([1.2, -0.2]), [], "probs", "outside [0, 1]"),
    "-inf as a probability": (probs([1.0, -INF]), [], "probs", "outside [0, 1]"),
    "sum off 1": (probs([0.5, 0.4]), [], "probs", "data.normalize"),
    "sum of 0": (probs([0.0, 0.0]), ["data.normalize=true"], "probs", "sum to 0"),
    "NaN probability": (probs([NAN, 1]), [], "probs", "NaN"),
    "NaN binary logit": (scalars("logits", NAN), [], "logits", "NaN"),
    "binary label of 2": (scalars("logits", 0.5, 2), [], "label", "outside 0..1"),
    "negative probability": (scalars("probs", -0.1), [], "probs", "outside [0, 1]"),
    "percent": (scalars("confidence", 85), [], "confidence", "data.scale"),
    "off the scale": (
        scalars("confidence", 101),
        ["data.scale=[0,100]"],
        "confidence",
        "outside data.scale",
    ),
    "null confidence": (scalars("confidence", None), [], "confidence", "null"),
    "half right": (scalars("confidence", 0.5, 0.5), [], "correct", "0.5"),
}


@pytest.fixture
def refusal(command):
    def refusal(*words):
        status, out, err = command("run", *words)
        assert (status, out) == (2, "")
        assert err.startswith("error: ")
        assert err.count("\n") == 1
        assert not Path("outputs").exists()
        return err

    return refusal


@pytest.mark.parametrize("calibrators", ["none", "temperature"])
@pytest.mark.parametrize("size", [1, 1 << 20])
@pytest.mark.parametrize("case", BAD_ROWS)
def test_a_bad_row_is_named(case, size, calibrators, write, refusal, block_bytes):
    block_bytes(size)
    columns, overrides, column, words = BAD_ROWS[case]
    calibrators = "temperature" if case == "null fold" else calibrators
    message = refusal(write(**columns), *overrides, f"calibrators={calibrators}")
    assert f"preds.parquet, column {column!r}, row 2 " in message
    assert words in message
    assert "data." in message


@pytest.mark.parametrize("size", [1, 1 << 20])
@pytest.mark.parametrize("case", BAD_ROWS)
def test_or_dropped_and_counted(case, size, write, run, block_bytes):
    block_bytes(size)
    columns, overrides, _, _ = BAD_ROWS[case]
    columns = {"id": [0, 1, 2, 3, 4], "fold": [0, 1, 0, 0, 1]} | columns
    overrides = ["data.id=id", "split.fold_column=fold", "bootstrap.resamples=200", *overrides]
    results = run(write(**columns), *overrides, "data.invalid=drop")
    assert results.jobs.select("rows_read", "rows_ignored", "rows_dropped", "rows_evaluated").row(
        0
    ) == (5, 0, 1, 4)
    assert "Dropped 1 invalid row of 5" in warnings_of(results)
    assert_same(
        results,
        evaluate(
            *overrides,
            **{name: pa.array(each).take([0, 1, 3, 4]) for name, each in columns.items()},
        ),
        1e-6,
    )


@pytest.mark.parametrize(
    ("columns", "overrides", "words"),
    [
        (
            {"logits": GOOD * 2, "label": [1, 2, 3, 1]},
            [],
            ["'label', row 2", "run 1..3", "data.classes=[1,2,3]"],
        ),
        ({"logits": GOOD * 2, "label": [1, 2, 3, 1]}, ["data.invalid=drop"], ["run 1..3"]),
        (
            {"logits": GOOD, "label": ["cat", "dog"]},
            ["data.invalid=drop"],
            ["'cat'", "data.classes"],
        ),
        ({"logits": GOOD, "label": [0, 1]}, ["data.classes=[0,1]"], ["3 classes", "lists 2"]),
        (
            {"logits": GOOD, "labels": [0, 1]},
            [],
            ["no column 'label'", "'logits', 'labels'", "data.label"],
        ),
        (
            {"s_0": [0.1], "s_1": [0.2], "label": [0]},
            [],
            ["'s_0', 's_1', 'label'", "data.logits=s_*"],
        ),
        ({"logits": GOOD, "label": [0, 1]}, ["data.probs=probs"], ["no column 'probs'"]),
        ({"z0": [0.1], "label": [0]}, ["data.logits=z*"], ["matches only 'z0'"]),
        (
            {"z0": [0.1], "z1": [0.1], "zone": [1], "label": [0]},
            ["data.logits=z*"],
            ["also 'zone'"],
        ),
        ({"logits": GOOD, "label": [0, 1]}, ["slices=topic"], ["no column 'topic'", "slices"]),
        ({"logits": GOOD, "label": [0, 1]}, ["split.column=part"], ["no column 'part'"]),
        ({"logits": GOOD, "label": [0, 1]}, ["split.fit=dev"], ["no column 'split'"]),
        (
            {"logits": GOOD, "confidence": [0.5, 0.5], "label": [0, 1]},
            [],
            ["data.logits=logits or data.confidence=confidence"],
        ),
        (
            {"logits": GOOD, "label": [0, 1], "split": ["dev", "test"]},
            [],
            ["'val'", "'dev', 'test'", "split.fit"],
        ),
        (
            {"logits": GOOD, "label": [0, 1], "split": ["val", "dev"]},
            [],
            ["'test'", "'dev', 'val'", "split.eval"],
        ),
        ({"logits": GOOD, "label": [-100, 1], "split": ["val", "test"]}, [], ["no valid rows"]),
        ({"logits": GOOD, "label": [0, 1], "f": [3, 3]}, ["split.fold_column=f"], ["two folds"]),
        ({"logits": GOOD * 2, "label": [1, 2, 3, -1]}, ["data.invalid=drop"], ["run 1..3"]),
        (
            {"logits": GOOD * 2, "label": [0, 2, 3, 1], "m": [0, 0, 1, 1]},
            ["data.by=m", "data.invalid=drop"],
            ["run 1..3"],
        ),
        (
            {"z1": [0.1], "z2": [0.2], "label": [1]},
            ["data.logits=z*"],
            ["run 1..2", "data.classes=[1,2]"],
        ),
        (
            {"z0": [0], "z1": [0], "zmax": [0], "zmin": [0], "label": [1]},
            ["data.logits=z*"],
            ["also 'zmax', 'zmin'"],
        ),
        ({"z0": [0], "z0_raw": [0], "label": [1]}, ["data.logits=z*"], ["share a number"]),
        ({"probs": [[0.331, 0.331, 0.331]], "label": [1]}, [], ["sum to 0.993"]),
        ({"logits": [0.5], "label": [1]}, ["metrics=temperature"], ["too few"]),
        ({"logits": [], "label": []}, [], ["no rows"]),
        ({"logits": GOOD, "label": [-100, -100]}, [], ["no rows are left"]),
        ({"logits": [NAN, NAN], "label": [0, 1]}, ["data.invalid=drop"], ["all 2 are invalid"]),
        ({"logits": [[[[0.5, 1.0]]]], "label": [0]}, [], ["flat list"]),
        (
            {
                "logits": pa.FixedShapeTensorArray.from_numpy_ndarray(np.ones((1, 2, 2))),
                "label": [0],
            },
            [],
            ["flat list"],
        ),
        ({"logits": ["[1, 2]"], "label": [0]}, [], ["is string"]),
        ({"confidence": [[0.5, 0.5]], "correct": [0]}, [], ["needs a number in each row"]),
        ({"logits": GOOD, "label": [["a", "b"], ["c", "d"]]}, [], ["single value"]),
        ({"logits": GOOD, "label": [0, 1], "w": ["1", "2"]}, ["data.weight=w"], ["single number"]),
        ({"logits": GOOD, "label": [0, 1]}, ["data.target=positive"], ["needs 2 classes, not 3"]),
        ({"logits": GOOD, "label": [0, 1]}, ["data.normalize=true"], ["does not apply"]),
        ({"logits": GOOD, "label": [0, 1]}, ["data.scale=[0,100]"], ["does not apply"]),
        (
            {"confidence": [0.5], "guess": ["a"], "label": [0]},
            ["data.prediction=guess"],
            ["cannot be compared"],
        ),
    ],
)
def test_a_bad_file(columns, overrides, words, write, refusal):
    message = refusal(write(**columns), *overrides)
    assert [each for each in ["preds.parquet", *words] if each not in message] == []


def test_a_choice_between_two_prediction_columns():
    columns = {"logits": GOOD, "confidence": [0.5, 0.5], "label": [0, 1], "correct": [1, 1]}
    for choice, kind in {
        "logits=logits": "logits",
        "confidence=confidence": "confidence",
        "logits=null": "confidence",
    }.items():
        assert evaluate(f"data.{choice}", **columns).jobs["input_kind"].item() == kind


@pytest.mark.parametrize(
    ("second", "words"),
    [
        ({"logits": np.float32(GOOD)}, "'label' is missing"),
        ({"logits": np.float32(GOOD), "label": ["0", "1"]}, "'label' is string"),
        ({"logits": np.float64(GOOD), "label": [0, 1]}, "'logits' is"),
        ({"logits": np.float32(GOOD)[:, :2], "label": [0, 1]}, "'logits' is"),
        ({"logits": np.float32([GOOD[0], [NAN] * 3]), "label": [0, 1]}, "'logits', row 1 "),
    ],
)
def test_the_shard_at_fault_is_named(second, words, write, refusal):
    write("shards/0.parquet", logits=np.float32(GOOD), label=[0, 1], unused=[1, 2])
    write("shards/1.parquet", **second)
    message = refusal("shards")
    assert "shards/1.parquet" in message
    assert words in message


def test_shards_of_plain_lists_that_differ_in_length(write, refusal):
    write("shards/0.parquet", logits=GOOD, label=[0, 1])
    write("shards/1.parquet", logits=[[1.0, 0.0]], label=[0])
    assert "shards/1.parquet: the shards disagree: column 'logits' has 2" in refusal("shards")


def test_a_fit_source_that_does_not_match(preds, write, refusal):
    fit = "split.fit_path=val.parquet"
    assert "val.parquet: no such file" in refusal(preds, fit)
    assert "uses {step}" in refusal(preds, "split.fit_path={step}.parquet")
    write("val.parquet", logits=GOOD, label=[0, 1])
    assert "has 3 classes, but preds.parquet has 5" in refusal(preds, fit)
    assert "matches 2 sources" in refusal(preds, "split.fit_path=*.parquet")
    write("val.parquet", confidence=[0.5], correct=[1])
    assert "alike" in refusal(preds, fit)


def test_paths_that_lead_to_no_parquet(preds, refusal):
    assert "no file or folder matches" in refusal("ckpt/*.parquet")
    assert "no such file" in refusal(preds, "missing.parquet")
    assert "secret" not in refusal("s3://key:secret@bucket/file.parquet")
    assert "no such file" in refusal("model=a/missing.parquet")
    assert "nothing to read" in refusal()
    Path("empty").mkdir()
    assert "holds no Parquet file" in refusal("empty")
    whole = Path(preds).read_bytes()
    for content in b"", b"logits,label\n1,0\n", whole[: len(whole) // 2], whole[len(whole) // 2 :]:
        Path("bad.parquet").write_bytes(content)
        assert "bad.parquet: cannot be read as Parquet" in refusal("bad.parquet")


@pytest.mark.slow
@settings(max_examples=150)
@given(place=st.floats(0, 1, exclude_max=True), byte=st.integers(1, 255))
def test_damage_to_pages_with_checksums_is_never_misread(place, byte, write):
    logits, label = overconfident(20, 3)
    path = Path(write(logits=logits, label=label, options={"write_page_checksum": True}))
    content = bytearray(path.read_bytes())
    content[int(place * len(content))] ^= byte
    path.write_bytes(content)
    try:
        results = calsweep.run(path, "out", ["sweep=quick"])
    except InputError:
        return
    assert_same(results, calsweep.evaluate(logits, label, ["sweep=quick"]))


def test_the_first_bad_row_is_reported_whichever_thread_meets_it(
    write, refusal, block_bytes, threads
):
    block_bytes(2000)
    threads(4)
    logits, label = overconfident(5000)
    logits[1999:] = NAN
    assert "row 1999 " in refusal(
        write(logits=logits, label=label, options={"row_group_size": 1000})
    )


@pytest.mark.parametrize(
    ("limit", "overrides"),
    [
        ("CLASSES", []),
        ("MODELS", ["data.by=x"]),
        ("SLICES", ["slices=x"]),
        ("FOLDS", ["split.fold_column=x", "split.folds=2"]),
        ("RESULT_ROWS", []),
    ],
)
def test_limits_are_enforced_before_predictions_are_read(
    limit, overrides, write, refusal, monkeypatch
):
    monkeypatch.setattr(limits, limit, 2)
    path = write(logits=[[NAN] * 3] * 5, label=[0] * 5, x=list(range(5)))
    assert "over the limit of 2." in refusal(path, *overrides)


def test_rows_that_would_not_fit_in_memory(preds, refusal, monkeypatch):
    monkeypatch.setattr(machine, "available_memory", lambda: 10_000)
    assert "that are free" in refusal(preds)


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ({}, "no rows"),
        ({"logits": np.ones((3, 2))}, "no column 'label'"),
        ({"logits": np.ones((3, 2)), "labels": [0, 1]}, "differ in their number of rows"),
        ({"logits": np.ones((2, 3, 4)), "labels": [0, 1]}, r"need \[2, 3\]"),
        ({"logits": np.ones((2, 0)), "labels": [0, 1]}, "two classes"),
        ({"logits": np.ones((2, 2)), "labels": np.ones((2, 2), int)}, "not one-hot"),
        ({"logits": np.ones((2, 2), complex), "labels": [0, 1]}, "Cannot read"),
        ({"logits": np.ma.masked_equal([[1.0, 2.0]], 2), "labels": [0]}, "null"),
        ({"logits": [0.5], "probs": [0.5], "labels": [0]}, "only one"),
        ({"logits": torch.eye(2).to_sparse(), "labels": [0, 1]}, "sparse"),
        ({"data": "preds.parquet"}, "Cannot read"),
        ({"logits": [0.5], "labels": [0], "overrides": {"a": 1}}, "list of strings"),
    ],
)
def test_bad_arguments_in_memory(arguments, words):
    with pytest.raises(InputError, match=words):
        calsweep.evaluate(**arguments)
