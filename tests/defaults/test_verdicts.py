"""Verdicts that a plain reading of the figures would get wrong."""

from pathlib import Path

import numpy as np
import pytest
from scipy.special import expit

import calsweep
from calsweep import InputError
from helpers import evaluate, row, stated, value, verdicts

PLAIN = "calibrators=none"


def test_calibration_is_not_judged_on_slices_by_the_truth():
    columns = stated(8000)
    columns = {"probs": columns["confidence"], "label": columns["correct"]}
    results = evaluate(PLAIN, "slices=label", "gate.epsilon=0.05", **columns)
    assert verdicts(results) == {"all": "pass"}


def test_confidence_that_grows_in_conversations_with_one_outcome_each():
    rng = np.random.default_rng(0)
    side, turn = np.divmod(np.arange(118 * 3), 3)
    start, has_won = rng.uniform(0.6, 0.8, 118), np.arange(118) % 2 == 0
    for rise, flag in (0.05, 1), (0, 0):
        confidence = start[side] + rise * turn + rng.normal(0, 0.03, len(turn))
        columns = {"confidence": confidence.clip(max=1), "correct": has_won[side], "turn": turn}
        results = evaluate(PLAIN, "studies=drift", "data.id=side", **columns, side=side)
        assert value(results, "drift_growing") == flag


def test_the_slope_of_a_calibrated_model_in_twenty_centres():
    rng = np.random.default_rng(0)
    risk = expit(rng.normal(-1, 1.5, 8000))
    columns = {"probs": risk, "label": rng.random(8000) < risk, "centre": np.arange(8000) % 20}
    found = row(evaluate(PLAIN, "metrics=cox_slope", "data.id=centre", **columns), "cox_slope")
    assert 0.8 < found["ci_low"] < 1 < found["ci_high"] < 1.2


def test_jobs_with_different_settings_are_not_averaged(write):
    for seed in range(3):
        write(f"{seed}.parquet", **stated(200, seed=seed))
    assert len(calsweep.table(calsweep.run("{seed}.parquet", "out", [PLAIN]), over="seed")) == 1
    Path("0.parquet").unlink()
    results = calsweep.run("{seed}.parquet", "out", [PLAIN, "binning.closed=left"])
    with pytest.raises(InputError, match=r"binning\.closed"):
        calsweep.table(calsweep.load(results.path), over="seed")
