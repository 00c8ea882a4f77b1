import numpy as np
import pandas as pd
import polars as pl
import pytest
import torch
from scipy.special import expit

import calsweep
from calsweep import InputError
from helpers import assert_same, covers, evaluate, row, rule, value, verdicts, warnings_of, width

MULTI, NAMES = "data.multilabel=true", ["cat", "dog", "eel"]
_rng = np.random.default_rng(0)
TRUE = _rng.normal(-1, 2, (3000, 3))
LOGITS, LABELS = TRUE + np.array([0, 1, -1]), (_rng.random(TRUE.shape) < expit(TRUE)).astype(int)


def test_it_is_a_binary_score_for_each_example_and_class():
    weights, site = _rng.lognormal(size=3000), _rng.choice(["a", "b"], 3000)
    shared = "data.weight=w", "binning.scheme=[width,mass]", "gate.epsilon=0.07"
    shared += "metrics=[accuracy,ece,nll,auroc,cox_slope]", "data.id=id", "slices=[site,class]"
    keys = {"w": weights, "site": site, "id": np.arange(3000)}
    wide = evaluate(MULTI, *shared, logits=LOGITS, label=LABELS, **keys)
    keys = {name: column.repeat(3) for name, column in keys.items()} | {"class": [0, 1, 2] * 3000}
    assert_same(wide, evaluate(*shared, logits=LOGITS.ravel(), label=LABELS.ravel(), **keys))
    assert [verdicts(wide, slice_by="class")[name] for name in "01"] == ["pass", "fail"]


def test_macro_ece_shows_errors_that_cancel_in_the_pooled_one():
    results = evaluate(MULTI, rule("metric:macro_ece,max:0.05"), logits=LOGITS, label=LABELS)
    for calibrator in "temperature", "none":
        each = [value(results, slice=name, calibrator=calibrator) for name in "012"]
        assert value(results, "macro_ece", calibrator=calibrator) == pytest.approx(np.mean(each))
    assert value(results, "macro_ece") > 2 * value(results)
    assert covers(results, "macro_ece", np.abs(expit(LOGITS) - expit(TRUE)).mean())
    assert verdicts(results) == {"all": "fail"}


def test_an_example_is_a_unit():
    copies = evaluate(MULTI, logits=LOGITS[:, [0] * 9], label=LABELS[:, [0] * 9])
    one = evaluate(logits=LOGITS[:, 0], label=LABELS[:, 0])
    assert width(copies, "gap") == pytest.approx(width(one, "gap"), rel=0.1)


def test_every_form_gives_the_same(write, run):
    named = MULTI, f"data.classes=[{','.join(NAMES)}]"
    expected = evaluate(*named, logits=LOGITS, label=LABELS)
    assert set(expected.metrics["slice"]) == {"all", *NAMES}
    wide = {f"z_{name}": LOGITS[:, at] for at, name in enumerate(NAMES)}
    wide |= {f"is_{NAMES[at]}": LABELS[:, at] == 1 for at in (2, 0, 1)}
    pl.DataFrame(wide).write_csv("wide.csv")
    lists = {"logits": LOGITS.tolist(), "label": LABELS.tolist()}
    pl.DataFrame(lists | {"label": (LABELS == 1).tolist()}).write_ndjson("lists.jsonl")
    pd.DataFrame(lists | {"label": (LABELS == 1).tolist()}).to_csv("lists.csv")
    meter = calsweep.Accumulator(named)
    for logits, labels in zip(
        *(torch.from_numpy(x).split(700) for x in (LOGITS, LABELS)), strict=True
    ):
        meter.update(logits, labels)
    for found in (
        run("wide.csv", MULTI, "data.logits=z_*", "data.label=is_*"),
        run("lists.jsonl", *named),
        run("lists.csv", *named),
        run(write(options={"row_group_size": 700}, **lists), *named),
        calsweep.evaluate(LOGITS, LABELS, named),
        meter.compute(),
    ):
        assert_same(found, expected, 1e-6)


def test_a_label_that_is_not_known_is_left_out_of_its_class_alone():
    labels = np.where(np.arange(9000).reshape(-1, 3) % 6 == 1, -100, LABELS)
    results = evaluate(MULTI, probs=expit(LOGITS), label=labels)
    assert [row(results, slice=name)["n"] for name in "012"] == [3000, 1500, 3000]


def test_apply_writes_a_probability_for_each_class(write, command):
    results = calsweep.run(write(logits=2 * TRUE, label=LABELS), "out", [MULTI])
    command("apply", "out", write("new.parquet", logits=TRUE[:5]), "-o", "applied.parquet")
    expected = expit(TRUE[:5] / value(results, "temperature"))
    np.testing.assert_allclose(pl.read_parquet("applied.parquet")["probs"].to_list(), expected)


def test_each_class_may_have_its_own_calibrator(write, command):
    path = write(logits=TRUE * [1, 2, 3], label=LABELS)
    results = calsweep.run(path, "out", [MULTI, "data.by=class", "gate.epsilon=0.5"])
    assert set(results.metrics.filter(metric="units")["value"]) == {3000}
    fitted = [value(results, "temperature", **{"class": name}) for name in "012"]
    assert fitted == pytest.approx([1, 2, 3], rel=0.1)
    command("apply", "out", write("new.parquet", logits=TRUE[:5]), "-o", "applied.parquet")
    applied = pl.read_parquet("applied.parquet")["probs"].to_list()
    np.testing.assert_allclose(applied, expit(TRUE[:5] / fitted))
    with pytest.raises(InputError, match="macro_ece"):
        calsweep.run(path, "other", [MULTI, "data.by=class", "metrics=macro_ece"])


@pytest.mark.parametrize(
    ("settings", "columns", "message"),
    [
        ([], {"label": [[0, 1, 1], [2]]}, "row 1 .*1 values.*not the numbers of those that apply"),
        ([], {"label": [[0, 1, 1], [0, 2, 1]]}, "row 1 .*for the class 1, "),
        ([], {"label": [0, 1]}, "a list with a value for each class"),
        (["data.classes=[a,b]"], {}, "3 classes, but data.classes lists 2"),
        (["studies=conformal"], {}, "conformal does not go with data.multilabel"),
        (["data.multilabel=false", "metrics=macro_ece"], {}, "macro_ece needs data.multilabel"),
        (["data.multilabel=false"], {}, "data.multilabel=true"),
    ],
)
def test_refused(settings, columns, message):
    columns = {"logits": LOGITS[:2], "label": [[0, 1, 1], [1, 0, 0]]} | columns
    with pytest.raises(InputError, match=message):
        evaluate(MULTI, *settings, **columns)


def test_classes_along_the_first_dimension():
    labels = np.triu(np.ones((6, 6), int))
    settings = ["data.multilabel=true", "calibrators=none"]
    results = calsweep.evaluate(None, labels, settings, probs=0.1 + 0.8 * labels, class_dim=0)
    assert value(results, "accuracy") == 1


def test_columns_that_are_numbered_from_0_are_paired_by_their_numbers():
    zero, one = np.random.default_rng(0).integers(0, 2, (2, 200))
    columns = {"p_0": 0.1 + 0.8 * zero, "p_1": 0.2 + 0.6 * one, "y_0": zero, "y_1": one}
    settings = "data.multilabel=true", "calibrators=none", "data.label=y_*"
    results = evaluate(*settings, "data.probs=[p_1,p_0]", **columns, **{"class": one})
    assert value(results, "accuracy") == 1
    assert value(results, "brier", slice="0") == pytest.approx(0.01)
    assert "your own column of that name" in warnings_of(results)


@pytest.mark.parametrize("named", ["probs", "label"])
def test_named_columns_follow_the_listed_classes(named):
    label = np.random.default_rng(0).integers(0, 2, (200, 2))
    columns = {"probs": np.abs(label - [0.1, 0.2]), "label": label}
    dog, cat = columns.pop(named).T
    settings = "data.multilabel=true", "calibrators=none", "data.classes=[dog,cat]"
    results = evaluate(*settings, f"data.{named}=of_*", **columns, of_cat=cat, of_dog=dog)
    assert value(results, "brier", slice="dog") == pytest.approx(0.1**2)
    assert value(results, "brier", slice="cat") == pytest.approx(0.2**2)
