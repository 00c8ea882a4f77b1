"""A file of true labels under data.judge must be of the source's own rows."""

import numpy as np
import polars as pl
import pytest

from calsweep import InputError
from helpers import assert_same, covers, stated, value, verdicts, warnings_of
from ranks import on_ranks

JUDGED = "data.judge=judge", "data.labels_path=sample.csv", "calibrators=none"


def answers(seed=0):
    frame = pl.DataFrame(stated(10_000, seed=seed))
    return frame.with_columns(id=pl.row_index(), judge=pl.col("correct").cast(pl.Int8), w=1.0)


@pytest.fixture
def sample():
    answers().drop("correct").write_parquet("old.parquet")
    answers(1).drop("correct").write_parquet("new.parquet")
    return answers().with_columns(source_row="id", propensity=0.2)[::5]


@pytest.mark.parametrize("left_out", [[], ["source_row"], ["judge"], ["confidence"]])
def test_another_models_sample_is_refused(left_out, sample, run):
    sample.drop(left_out).write_csv("sample.csv")
    with pytest.raises(InputError, match=r"differs from row \d+ of new.parquet"):
        run("new.parquet", *JUDGED)


def test_what_a_spreadsheet_changes_is_no_difference(sample, run):
    sample.write_csv("sample.csv")
    expected = run("old.parquet", *JUDGED)
    words = pl.col("judge").replace_strict({0: "FALSE", 1: "TRUE"})
    for shown in pl.col("confidence").round(2), pl.format("{}%", pl.col("confidence") * 100):
        sample.with_columns(words, confidence=shown).write_csv("sample.csv")
        assert_same(run("old.parquet", *JUDGED), expected)


def test_one_file_of_outcomes_serves_one_model(sample, run):
    sample.select("id", "correct").write_csv("sample.csv")
    for paths, more in (
        (["old.parquet", "new.parquet"], []),
        ("new.parquet", ["compare.baseline=old.parquet"]),
    ):
        with pytest.raises(InputError, match="Give each its own"):
            run(paths, *JUDGED, *more)
    both = (answers(seed).drop("correct").with_columns(model=seed) for seed in (0, 1))
    pl.concat(both).write_parquet("both.parquet")
    with pytest.raises(InputError, match="Give it the column 'model'"):
        run("both.parquet", *JUDGED, "data.by=model")


def test_a_gold_answer_serves_any_model(sample, run):
    for seed, name in enumerate(("old", "new")):
        answers(seed).with_columns(answer=pl.format("{}", "correct")).drop("correct").write_parquet(
            f"{name}.parquet"
        )
    sample.drop("correct").with_columns(label=True).write_csv("sample.csv")
    results = run(["old.parquet", "new.parquet"], *JUDGED, "data.prediction=answer")
    assert results.metrics.filter(metric="judge_agreement")["value"].to_list() == [1, 1]


def test_the_predictions_cannot_bring_other_weights(sample, run):
    sample.with_columns(w=np.arange(len(sample)) + 1).write_csv("sample.csv")
    with pytest.raises(InputError, match=r"column 'w', row 1 .* differs"):
        run("old.parquet", *JUDGED, "data.weight=w")


@pytest.mark.parametrize(("column", "settings"), [("split", []), ("kind", ["slices=kind"])])
def test_a_key_that_only_the_sample_has_is_refused(column, settings, sample, run):
    sample.with_columns(pl.lit("test").alias(column)).write_csv("sample.csv")
    with pytest.raises(InputError, match=f"all need the column '{column}'"):
        run("old.parquet", *JUDGED, *settings)


@pytest.mark.parametrize("left_out", [[], ["propensity"]])
def test_an_absent_row_of_a_sample_stands_for_others(left_out, sample, run):
    sample.drop("source_row", *left_out).write_csv("sample.csv")
    pl.read_parquet("old.parquet")[:9000].write_parquet("short.parquet")
    results = run("short.parquet", *JUDGED, "gate.epsilon=0.1")
    assert results.account["missing_share"].item() == pytest.approx(0.1)
    assert verdicts(results) == {"all": "inconclusive"}


def test_rows_of_a_sample_that_are_left_empty_are_missing(sample, run):
    sample.with_columns(pl.when(pl.col("id") < 7500).then("correct")).write_csv("sample.csv")
    results = run("old.parquet", *JUDGED, "gate.epsilon=0.1")
    assert results.account["missing_share"].item() == pytest.approx(0.25)
    assert "no true label for 500 rows of its sample" in warnings_of(results)
    assert (value(results), "Label the whole sample" in warnings_of(results)) == (None, True)
    assert verdicts(results) == {"all": "inconclusive"}


def test_a_sample_with_no_judge_names_the_setting(sample, run):
    sample.drop("id").write_csv("sample.csv")
    with pytest.raises(InputError, match=r"with data\.judge"):
        run("old.parquet", *JUDGED[1:])


@pytest.mark.parametrize("left_out", ["id", "source_row"])
def test_ranks_join_a_sample_alike(left_out, sample, run):
    frame = pl.read_parquet("old.parquet").with_columns(model=pl.col("id") % 2)
    frame.write_parquet("old.parquet", row_group_size=2000)
    sample.with_columns(pl.when(pl.col("id") > 99).then("correct")).drop(left_out).write_csv(
        "sample.csv"
    )
    settings = *JUDGED, "data.by=model", "data.due=own", "gate.epsilon=0.1"
    assert_same(on_ranks(2, "old.parquet", *settings)[1], run("old.parquet", *settings), 1e-8)


def test_a_few_empty_rows_leave_the_figures(sample, run):
    sample.with_columns(pl.when(pl.col("id") % 100 > 0).then("correct")).write_csv("sample.csv")
    results = run("old.parquet", *JUDGED)
    assert results.account["missing_share"].item() == pytest.approx(0.05)
    assert covers(results, "accuracy", 0.75)
