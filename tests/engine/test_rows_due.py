"""Every row that a model owes is accounted for."""

import numpy as np
import polars as pl
import pytest

import calsweep
from helpers import evaluate, stated, value, width

PLAIN, GATE = "calibrators=none", "gate.epsilon=0.1"
AT = np.arange(3000)
FULL = pl.DataFrame(stated(3000) | {"question_id": AT})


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


def board(run, *settings, **frames):
    """Each frame is a model, in a CSV file of its own."""
    for name, frame in frames.items():
        frame.write_csv(f"{name}.csv")
    results = run("{model}.csv", PLAIN, GATE, *settings)
    return dict(calsweep.leaderboard(results.path).select("model", "verdict").rows())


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
