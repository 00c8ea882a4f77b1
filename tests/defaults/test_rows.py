"""Rows that leave do not flatter a model, and rows that repeat do not count twice."""

import shutil
from pathlib import Path

import numpy as np
import polars as pl
import pytest

import calsweep
from calsweep import InputError
from helpers import (
    assert_same,
    covers,
    evaluate,
    row,
    rule,
    stated,
    value,
    verdicts,
    warnings_of,
    width,
)

PLAIN, GATE = "calibrators=none", "gate.epsilon=0.1"
AT = np.arange(3000)


def test_the_account_has_every_row_that_was_due():
    fate = np.repeat(["scored", "abstained", "unanswered", "invalid", "absent"], [60, 20, 10, 6, 4])
    full = pl.DataFrame(stated(100) | {"id": AT[:100], "model": "full"})
    short = full.with_columns(
        model=pl.lit("short"),
        confidence=pl.when(pl.Series(fate == "scored")).then("confidence"),
        correct=pl.when(pl.Series(fate == "scored")).then(True),
        abstained=fate == "abstained",
        unanswered=fate == "unanswered",
    ).filter(fate != "absent")
    settings = [PLAIN, GATE, "data={by:model,invalid:drop}"]
    results = calsweep.evaluate(data=pl.concat([full, short], how="diagonal"), overrides=settings)
    names = "due", "scored", "abstained", "unanswered", "invalid", "absent"
    counts = results.account.select(f"rows_{name}" for name in names).rows()
    assert counts == [(100, 100, 0, 0, 0, 0), (100, 60, 20, 10, 6, 4)]
    assert value(results, "accuracy", model="short") == pytest.approx(60 / 90)
    assert results.account["accuracy_by_unit"][1] == pytest.approx(0.6)


@pytest.mark.parametrize(("dropped", "verdict"), [(3, "pass"), (2100, "inconclusive")])
def test_a_gate_takes_dropped_rows_at_their_worst(dropped, verdict):
    columns = stated(3000)
    columns["confidence"][:dropped] = np.nan
    assert verdicts(evaluate(PLAIN, GATE, "data.invalid=drop", **columns)) == {"all": verdict}


def test_a_model_that_lacks_the_hard_slice_in_another_file(write, command):
    is_hard = AT % 2 == 0
    columns = stated(3000, gap=0.3 * is_hard) | {"topic": np.where(is_hard, "hard", "easy")}
    write("full.parquet", **columns)
    write("shy.parquet", **{name: column[~is_hard] for name, column in columns.items()})
    words = "run", "{model}.parquet", PLAIN, GATE, "slices=topic", "-o"
    command(*words, "out")
    board = calsweep.leaderboard("out").select("model", "rank", "verdict").rows()
    assert board == [("shy", None, "inconclusive"), ("full", None, "fail")]
    command(*words, "apart", "data.due=own")
    assert calsweep.leaderboard("apart").filter(model="shy")["verdict"].item() == "pass"


def test_splits_in_another_case_or_with_none():
    split = np.array(["val", "test.", " Test"], object)[AT % 3]
    assert row(evaluate(**stated(3000), split=split))["n"] == 2000
    split[5] = None
    with pytest.raises(InputError, match=r"'split', row 5"):
        evaluate(**stated(3000), split=split)


def test_a_shard_in_another_format(write, run):
    write("shards/0.parquet", **stated(100))
    pl.DataFrame(stated(101)).write_csv("shards/1.csv")
    with pytest.raises(InputError, match="Save it like the others"):
        run("shards")
    pl.read_csv("shards/1.csv").write_parquet("shards/1.parquet")
    Path("shards/1.csv").unlink()
    assert row(run("shards"))["n"] == 201


def checked_where_sure(rows=20_000):
    """Confidences that are right where they are high, which is where most rows get a label."""
    rng = np.random.default_rng(0)
    confidence = rng.uniform(0.5, 1, rows)
    correct = rng.random(rows) < np.where(confidence > 0.85, confidence, 0.45)
    propensity = np.where(confidence > 0.85, 0.9, 0.05)
    label = pl.Series(correct).scatter(np.flatnonzero(rng.random(rows) > propensity), None)
    return {"confidence": confidence, "correct": label, "propensity": propensity}, correct


def test_under_verification_a_rule_judges_all_rows():
    columns, correct = checked_where_sure()
    results = evaluate(PLAIN, "studies=verification", rule("metric:accuracy,min:0.8"), **columns)
    assert value(results, "accuracy") > 0.85
    assert covers(results, "weighted_accuracy", correct.mean())
    assert verdicts(results) == {"all": "fail"}


def test_a_threshold_for_escalation_allows_for_who_was_checked():
    columns, correct = checked_where_sure()
    settings = "studies=[verification,abstention]", "abstention.error_rates=[0.15]"
    threshold = value(evaluate(PLAIN, *settings, **columns), "escalation_threshold", param=0.15)
    assert 0.05 < 1 - correct[columns["confidence"] >= threshold].mean() < 0.15


def questions(name="question_id"):
    once = stated(100)
    return {key: column[AT // 30] for key, column in once.items()} | {name: AT // 30}


@pytest.mark.parametrize("name", ["question_id", "id", "conversation", "patient_id"])
def test_a_column_of_ids_is_found_and_named(name):
    found = evaluate(PLAIN, **questions(name))
    assert_same(found, evaluate(PLAIN, f"data.id={name}", **questions(name)))
    assert f"data.id is taken to be {name!r}" in warnings_of(found)
    independent = evaluate(PLAIN, "data.id=null", **questions(name))
    assert width(independent, "accuracy") < 0.25 * width(found, "accuracy")


@pytest.mark.parametrize(
    "column", [{"task": AT % 5}, {"id": AT}, {"row_group": AT // 30}], ids=",".join
)
def test_what_is_no_unit(column):
    found = evaluate(PLAIN, **stated(3000), **column)
    assert_same(found, evaluate(PLAIN, **stated(3000)))
    assert not warnings_of(found)


def test_of_nested_ids_the_coarsest_and_of_crossed_ones_none():
    nested = questions() | {"document": AT // 90}
    assert_same(evaluate(PLAIN, **nested), evaluate(PLAIN, "data.id=document", **nested))
    crossed = questions() | {"user": AT % 30}
    with pytest.raises(InputError, match=r"as in data\.id=question_id"):
        evaluate(PLAIN, **crossed)
    assert_same(evaluate(PLAIN, "data.id=question_id", **crossed), evaluate(PLAIN, **questions()))


def test_sources_in_another_order_are_paired_by_their_ids(write, run):
    columns = stated(3000) | {"id": AT}
    write("old.parquet", **columns)
    write("new.parquet", **{name: column[::-1] for name, column in columns.items()})
    compared = run("new.parquet", PLAIN, "compare.baseline=old.parquet").comparisons
    (found,) = compared.filter(metric="accuracy").to_dicts()
    assert found["ci_high"] - found["ci_low"] < 0.005


@pytest.mark.parametrize("trick", ["twice", "swapped"])
def test_nobody_gains_a_rank_by_copies(trick, write, run):
    honest, sly = (
        pl.DataFrame({"id": AT, "confidence": share, "correct": 100 * share > AT % 100})
        for share in (0.78, 0.68)
    )
    right = sly.filter("correct")
    tricks = {"twice": [sly, sly], "swapped": [right, right[:960]]}
    honest.write_parquet("honest.parquet"), pl.concat(tricks[trick]).write_parquet("sly.parquet")
    results = run("{model}.parquet", PLAIN, rule("metric:accuracy,min:0.5"))
    board = calsweep.leaderboard(results.path).select("model", "rank", "ranked_accuracy").rows()
    assert board == [("honest", 1, 0.78), ("sly", 2, pytest.approx(0.68))]


@pytest.mark.parametrize("name", ["3 (1).parquet", "part-00012.parquet"])
def test_a_copy_of_a_shard(name, folder_of_shards, run):
    shutil.copy("big/3.parquet", f"big/{name}")
    with pytest.raises(InputError, match="is a copy of"):
        run("big")


def test_the_phantom_is_as_heavy_as_the_heaviest_units():
    """Every row is right, so the lower end is the phantom's alone."""
    sizes = np.array([300] * 2 + [10] * 300)
    unit = np.arange(len(sizes)).repeat(sizes)
    results = evaluate(
        PLAIN, "data.id=unit", correct=unit >= 0, confidence=unit * 0 + 0.9, unit=unit
    )
    phantom = np.log(40) * (sizes**3).sum() / (sizes**2).sum()
    expected = sizes.sum() / (sizes.sum() + phantom)
    assert row(results, "accuracy")["ci_low"] == pytest.approx(expected, abs=0.02)


def test_grouped_rows_are_debiased_by_unit():
    once, settings = stated(100), (PLAIN, "metrics=debiased_rmsce", "binning.bins=2")
    by_row = evaluate(*settings, "data.id=null", **questions())
    grouped, expected = evaluate(*settings, **questions()), evaluate(*settings, **once)
    found, wrong, right = (value(each, "debiased_rmsce") for each in (grouped, by_row, expected))
    assert abs(found**2 - right**2) < 0.3 * abs(wrong**2 - right**2)


def board(run, *settings, **frames):
    """Each frame is a model, in a CSV file of its own."""
    for name, frame in frames.items():
        frame.write_csv(f"{name}.csv")
    results = run("{model}.csv", PLAIN, GATE, *settings)
    return dict(calsweep.leaderboard(results.path).select("model", "verdict").rows())


FULL = pl.DataFrame(stated(3000) | {"question_id": AT})


def test_a_file_with_no_ids_does_not_hide_what_the_others_lack(run, command):
    FULL.write_csv("full.csv"), FULL[:2000].write_csv("part.csv")
    FULL[:2000].drop("question_id").write_csv("bare.csv")
    status, _, err = command("run", "{model}.csv", PLAIN, GATE, "-o", "out")
    assert (status, "bare.csv: it lacks the column 'question_id'" in err) == (2, True)
    gates = calsweep.load("out").gates
    assert dict(gates.select("model", "verdict").rows()) == {"full": "pass", "part": "inconclusive"}
    assert set(board(run, "data.id=null").values()) == {"pass"}


def test_ids_that_are_numbers_in_one_file_and_text_in_another(run):
    full = FULL.with_columns(question_id=pl.Series([*map(str, AT[:-1]), "2999b"]))
    assert board(run, full=full, part=full[:2000]) == {"full": "pass", "part": "inconclusive"}


def test_a_model_does_not_owe_a_slice_that_another_model_makes(run):
    cut = FULL.with_columns(finish=np.where(AT % 2, "stop", "length"))
    whole = FULL.with_columns(finish=pl.lit("stop"))
    assert board(run, "slices=finish", cut=cut, whole=whole) == {"cut": "pass", "whole": "pass"}


def test_rows_with_no_id_are_units_of_their_own_that_nobody_owes(run):
    some = FULL.with_columns(pl.when(pl.col("question_id") % 5 > 0).then("question_id"))
    assert board(run, a=some, b=some.reverse()) == {"a": "pass", "b": "pass"}
    names = np.where(AT < 1000, "", (AT // 2).astype(str))
    assert width(evaluate(PLAIN, **stated(3000), question=names), "accuracy") < 0.04
