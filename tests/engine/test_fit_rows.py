"""No calibrator is scored on rows that it has seen."""

import numpy as np
import polars as pl
import pytest

import calsweep
from calsweep import InputError
from helpers import assert_same, evaluate, overconfident, row, stated, value

AT = np.arange(2000)
ISOTONIC = "calibrators=[none,isotonic]"
LOGITS, LABELS = overconfident(2000)
ROWS = {"logits": LOGITS, "label": LABELS}


def test_beside_a_fit_source_only_the_test_rows_are_evaluated(write, run):
    split = np.where(AT < 1500, "train", "test")
    write("all.parquet", **stated(2000, gap=0.15 * (split == "test")), split=split)
    write("val.parquet", **stated(500))
    found = row(run("all.parquet", "split.fit_path=val.parquet"), "gap")
    assert (found["n"], found["value"]) == (500, pytest.approx(0.15, abs=0.05))


def test_a_source_that_is_its_own_fit_source_is_cross_fitted(write, run):
    path = write(**stated(2000))
    found = run(path, ISOTONIC, f"split.fit_path={path}")
    assert_same(found, run(path, ISOTONIC))
    assert value(found, calibrator="isotonic") > 0.005


def test_a_fit_source_that_holds_some_of_the_evaluated_rows(folder_of_shards, run):
    with pytest.raises(InputError, match=r"split\.fit_path"):
        run("big", "split.fit_path=big/3.parquet")


def test_units_on_both_sides_of_a_split_are_left_out_of_the_fit():
    split, unit = np.where(AT < 1000, "val", "test"), np.where(AT < 400, AT + 1000, AT)
    found = evaluate("data.id=unit", **ROWS, split=split, unit=unit)
    rest = {name: column[400:] for name, column in (ROWS | {"split": split, "unit": unit}).items()}
    assert_same(found, evaluate("data.id=unit", **rest), 1e-6)
    assert row(found, "temperature")["n"] == 600


def test_if_a_split_parts_every_unit_the_test_rows_are_cross_fitted():
    found = evaluate("data.id=unit", **ROWS, split=["val", "test"] * 1000, unit=AT // 2)
    alone = evaluate("data.id=unit", logits=LOGITS[1::2], label=LABELS[1::2], unit=AT[:1000])
    assert_same(found, alone, 1e-6)


def test_folds_that_part_units():
    with pytest.raises(
        InputError, match=r"parts the rows of 1,000 units.* Leave split\.fold_column"
    ):
        evaluate("data.id=unit", "split.fold_column=fold", **ROWS, fold=AT % 2, unit=AT // 2)


def test_folds_that_were_typed_win_over_a_column_split():
    columns = ROWS | {"fold": AT % 4}
    found = evaluate("split.fold_column=fold", **columns, split=np.where(AT < 500, "val", "test"))
    assert_same(found, evaluate("split.fold_column=fold", **columns))


@pytest.mark.parametrize("kind", ["confidence", "logits"])
@pytest.mark.parametrize("models", [["a"], ["a", "b"]])
def test_splits_that_each_number_their_own_rows_stay_apart(kind, models):
    columns = (ROWS if kind == "logits" else stated(2000)) | {"id": AT % 1000}
    frame = pl.DataFrame(columns | {"split": np.where(AT < 1000, "val", "test")})
    data = pl.concat(frame.with_columns(model=pl.lit(name)) for name in models)
    results = calsweep.evaluate(data=data, overrides=["data.by=model", "gate.epsilon=0.1"])
    assert set(results.calibrators.select("fitted_on", "n").rows()) == {("split=val", 1000)}


def test_found_units_that_are_all_in_both_splits():
    columns = stated(2000) | {
        "question": AT % 1000 // 5,
        "split": np.where(AT < 1000, "val", "test"),
    }
    with pytest.raises(InputError, match=r"set data\.id=question\. .*\[split,question\]"):
        evaluate(**columns)
    for ids, fitted_on in ("question", "other folds"), ("[split,question]", "split=val"):
        assert fitted_on in evaluate(f"data.id={ids}", **columns).calibrators["fitted_on"]
