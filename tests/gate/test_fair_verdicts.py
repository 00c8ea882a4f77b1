"""Verdicts and places on the leaderboard that a plain reading of the figures would get wrong."""

import numpy as np
import polars as pl
import pytest

import calsweep
from helpers import evaluate, rule, stated, verdicts

PLAIN, GATE = "calibrators=none", "gate.epsilon=0.1"
AT = np.arange(3000)


@pytest.mark.parametrize(("dropped", "verdict"), [(3, "pass"), (2100, "inconclusive")])
def test_a_gate_takes_dropped_rows_at_their_worst(dropped, verdict):
    columns = stated(3000)
    columns["confidence"][:dropped] = np.nan
    assert verdicts(evaluate(PLAIN, GATE, "data.invalid=drop", **columns)) == {"all": verdict}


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


def test_calibration_is_not_judged_on_slices_by_the_truth():
    columns = stated(8000)
    columns = {"probs": columns["confidence"], "label": columns["correct"]}
    results = evaluate(PLAIN, "slices=label", "gate.epsilon=0.05", **columns)
    assert verdicts(results) == {"all": "pass"}
