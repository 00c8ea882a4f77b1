"""A file of labels says which rows were due: of the predictions, some are absent and some extra."""

import numpy as np
import polars as pl
import pytest
from polars.testing import assert_frame_equal

import calsweep
from helpers import assert_same, rule, stated, value, verdicts, warnings_of
from ranks import on_ranks

ROWS = 4000
EVERY = pl.DataFrame({"id": np.arange(ROWS), "topic": np.arange(ROWS) // 1000, **stated(ROWS)})
LABELS, SAID = EVERY.select("id", "correct", "topic"), EVERY.select("id", "confidence")
SETTINGS = "data.labels_path=labels.parquet", "calibrators=none", "bootstrap.resamples=200"
GATE = "gate.epsilon=0.06"


@pytest.fixture
def joined(run):
    def joined(said, *settings, labels=LABELS):
        said.write_parquet("said.parquet")
        labels.write_parquet("labels.parquet")
        return run("said.parquet", *SETTINGS, *settings)

    return joined


def account(results, **where):
    (row,) = results.account.filter(**{"slice": "all"} | where).to_dicts()
    return row


def test_a_question_with_no_prediction_is_missing_and_keeps_a_gate_from_passing(joined):
    assert verdicts(joined(SAID, GATE)) == {"all": "pass"}
    results = joined(SAID[:3600], GATE)
    assert verdicts(results) == {"all": "inconclusive"}
    assert account(results).items() >= {"rows_due": ROWS, "rows_absent": 400}.items()
    assert account(results)["missing_share"] == pytest.approx(0.1)
    assert results.jobs.select("rows_read", "rows_ignored", "rows_dropped").row(0) == (3600, 0, 0)
    assert "lists 400 rows with no prediction" in warnings_of(results)
    assert value(results, "accuracy") == EVERY[:3600]["correct"].mean()
    assert verdicts(joined(SAID[:3600], GATE, "data.due=own")) == {"all": "pass"}


def test_the_absent_rows_are_counted_in_their_slices_by_their_weights(joined):
    labels = LABELS.with_columns(w=pl.when(pl.col("id") >= 2900).then(3.0).otherwise(1.0))
    results = joined(
        SAID[:2900], "gate.epsilon=0.2", "slices=topic", "data.weight=w", labels=labels
    )
    shares = dict(results.account.select("slice", "missing_share").rows())
    assert shares == pytest.approx({"all": 3300 / 6200, "0": 0, "1": 0, "2": 0.25, "3": 1})
    assert [verdicts(results)[name] for name in "03"] == ["pass", "inconclusive"]


def test_repeats_do_not_dilute_what_is_absent(joined):
    results = joined(pl.concat([SAID[:3600]] * 20), GATE)
    assert account(results)["missing_share"] == pytest.approx(0.1)
    assert account(results)["units_due"] == ROWS


def test_rows_of_other_splits_and_ignored_ones_were_not_due(joined):
    labels = LABELS.with_columns(
        split=pl.when(pl.col("topic") == 3).then(pl.lit("train")).otherwise(pl.lit("test")),
        correct=pl.when(pl.col("topic") == 2).then(-100).otherwise(pl.col("correct").cast(int)),
    )
    assert account(joined(SAID[:1990], GATE, labels=labels))["rows_absent"] == 10


def test_a_prediction_that_the_file_lacks_is_counted_and_not_scored(joined):
    said = SAID.with_columns(id=pl.when(pl.col("id") < 3999).then("id"))
    results = joined(said, GATE, "slices=topic", labels=LABELS[:3000])
    assert_same(results, joined(SAID[:3000], GATE, "slices=topic", labels=LABELS[:3000]))
    counts = {"rows_due": 3000, "rows_scored": 3000, "rows_unlabelled": 1000, "missing_share": 0}
    assert account(results).items() >= counts.items()
    assert "Not scored: 1,000 predictions with no label" in warnings_of(results)
    assert account(joined(SAID, labels=LABELS[:3000]))["rows_unlabelled"] == 1000


@pytest.mark.parametrize("calibrators", ["none", "[none,temperature,isotonic]"])
def test_a_label_that_is_still_null_was_due(calibrators, joined):
    labels = LABELS.with_columns(correct=pl.when(pl.col("id") < 3000).then("correct"))
    results = joined(SAID, GATE, f"calibrators={calibrators}", labels=labels)
    expected = joined(SAID[:3000], GATE, f"calibrators={calibrators}", labels=LABELS[:3000])
    assert results.metrics["value"].to_list() == pytest.approx(expected.metrics["value"].to_list())
    assert account(results).items() >= {"rows_due": ROWS, "rows_unlabelled": 1000}.items()
    assert verdicts(results) == {"all": "inconclusive"}


def test_verification_takes_the_rows_that_the_file_lacks_as_unverified(joined, run):
    is_verified = pl.col("id") % 4 == 0
    EVERY.with_columns(correct=pl.when(is_verified).then("correct")).write_parquet("one.parquet")
    expected = run("one.parquet", *SETTINGS[1:], "studies=verification")
    assert_same(joined(SAID, "studies=verification", labels=LABELS.filter(is_verified)), expected)


@pytest.mark.parametrize("in_one_file", [False, True])
def test_leaving_out_hard_questions_loses_on_the_leaderboard(in_one_file, run):
    hard = EVERY.filter(~pl.col("correct"))["id"][:40]
    LABELS.write_parquet("labels.parquet")
    SAID.write_parquet("whole.pq")
    SAID.filter(~pl.col("id").is_in(hard.implode()))[40:].write_parquet("picky.pq")
    results = run("{model}.pq", *SETTINGS, "gate.epsilon=0.1", *["data.by=model"] * in_one_file)
    whole, picky = calsweep.leaderboard(results).to_dicts()
    assert (whole["model"], whole["rank"], picky["rank"]) == ("whole", 1, 2)
    assert picky["accuracy"] > whole["accuracy"]
    assert (whole["rows_omitted"], picky["rows_omitted"]) == (0, 80)
    right = picky["accuracy"] * (ROWS - 80) / ROWS
    assert picky["ranked_accuracy"] == pytest.approx(right)


def test_absent_and_extra_rows_on_ranks(joined):
    said = pl.concat([SAID[100:].with_columns(model=pl.lit("a"))] * 2)
    said = pl.concat([said, SAID[:3300].with_columns(model=pl.lit("b"))])
    settings = GATE, "slices=topic", "data.by=model"
    expected = joined(said, *settings, labels=LABELS[:3500])
    assert expected.account.filter(slice="all")["rows_absent"].to_list() == [100, 200]
    said.write_parquet("said.parquet", row_group_size=700)
    _, found, _ = on_ranks(3, "said.parquet", *SETTINGS, *settings)
    assert_same(found, expected, 1e-9)
    assert_frame_equal(found.account, expected.account)


def test_absent_examples_of_several_labels(write, run):
    logits = np.random.default_rng(0).normal(size=(50, 3))
    write("labels.parquet", id=np.arange(50), label=logits > 0)
    results = run(write(id=np.arange(5, 55), logits=logits), *SETTINGS, "data.multilabel=true")
    assert account(results).items() >= {"rows_absent": 15, "rows_unlabelled": 15}.items()
    assert account(results, slice="2")["rows_absent"] == 5


def test_an_unanswered_row_keeps_a_weight_that_no_scored_one_has(run):
    is_lost = pl.col("id") == 0
    EVERY.with_columns(unanswered=is_lost, w=1 + 3998 * is_lost).write_parquet("one.parquet")
    results = run("one.parquet", *SETTINGS[1:], GATE, "data.weight=w")
    assert verdicts(results) == {"all": "inconclusive"}


def test_repeats_of_easy_rows_pass_no_gate(joined):
    floor, right = rule("metric:accuracy,min:0.8"), SAID.filter(EVERY["correct"])
    assert verdicts(joined(SAID, floor)) == {"all": "fail"}
    padded = pl.concat([SAID, right, right])
    results = joined(padded, floor)
    assert value(results, "accuracy") > 0.85
    assert verdicts(results) == {"all": "inconclusive"}
    assert "as often as the most repeated" in warnings_of(results)
    assert verdicts(joined(padded, floor, "data.due=own")) == {"all": "pass"}
    assert verdicts(joined(pl.concat([SAID, SAID[10:]]), GATE)) == {"all": "pass"}


def test_absent_rows_count_against_every_slice_that_they_might_be_in(joined):
    said = SAID.with_columns(half=pl.col("id") % 2).filter(EVERY["correct"] | (pl.col("half") == 1))
    results = joined(said, "slices=half", rule('metric:accuracy,min:0.9,slices:["half=0"]'))
    assert verdicts(results) == {"0": "inconclusive"}


def test_a_row_with_no_label_yet_is_left_out_of_accuracy_even_if_it_abstained(joined):
    labels = LABELS.select(
        "id", label=pl.when(pl.col("id") < 1000).then(pl.col("correct").cast(int))
    )
    said = SAID.select("id", probs="confidence", abstained=pl.col("id") % 10 == 0)
    expected = value(joined(said, labels=labels[:1000]), "accuracy")
    assert value(joined(said, labels=labels), "accuracy") == expected


def test_an_extra_prediction_is_no_model_of_its_own(joined):
    settings = "data.by=topic", "gate.epsilon=0.2"
    extra = pl.concat([SAID[:1].with_columns(id=pl.lit(-1, pl.Int64)), SAID])
    results = joined(extra, *settings)
    assert_same(results, joined(SAID, *settings))
    assert calsweep.leaderboard(results)["verdict"].to_list() == ["pass"] * 4


def test_a_model_with_no_row_in_the_file_is_not_ranked(joined):
    strays = SAID.with_columns(pl.col("id") + ROWS, model=pl.lit("b"))
    said = pl.concat([SAID.with_columns(model=pl.lit("a")), strays])
    for due in "all", "own":
        board = calsweep.leaderboard(joined(said, GATE, "data.by=model", f"data.due={due}"))
        assert board.select("model", "verdict").rows() == [("a", "pass"), ("b", "inconclusive")]
