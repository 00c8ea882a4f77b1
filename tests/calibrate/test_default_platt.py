"""Platt scaling as a default for confidences, and its fit on many rows."""

import json

import numpy as np
import pytest
from scipy.special import expit, logit

from calsweep.calibrate import fit_rows
from helpers import assert_same, evaluate, overconfident, stated, value, verdicts


def test_a_confidence_gets_platt_scaling_which_can_shift_it():
    rng = np.random.default_rng(0)
    confidence = rng.uniform(0.5, 1, 6000)
    columns = {"confidence": confidence, "correct": rng.random(6000) < expit(logit(confidence) - 2)}
    results = evaluate("gate.epsilon=0.05", "gate.calibrator=platt", **columns)
    platt, temperature = (value(results, calibrator=name) for name in ("platt", "temperature"))
    assert platt < 0.03 < 0.15 < temperature
    assert verdicts(results) == {"all": "pass"}


def test_logits_and_a_users_own_list_do_not():
    logits, labels = overconfident()
    for results in (
        evaluate(logits=logits, label=labels),
        evaluate("calibrators=[none,temperature]", **stated(99)),
    ):
        assert set(results.metrics["calibrator"]) == {"none", "temperature"}


def test_a_job_is_redone_when_the_default_is_written_out_without_it(write, command):
    path = write(**stated(100))
    for settings, words in (
        ([], "1 job done"),
        ([], "1 skipped"),
        (["calibrators=[none,temperature]"], "1 job done"),
    ):
        assert words in command("run", path, "-o", "out", *settings)[1]


def columns_for_a_grid(rows):
    rng, columns = np.random.default_rng(0), stated(rows, gap=0.1)
    columns["confidence"][:40] = [0, 1, 1, 1e-9, 1 - 1e-9, 0.5, 1, np.nan] * 5
    return columns | {"w": rng.uniform(0.5, 2, rows), "model": np.arange(rows) % 2}


@pytest.mark.parametrize("weights", [(), ("data.weight=w",)])
def test_a_fit_on_the_grid_is_that_on_the_rows(weights, monkeypatch):
    settings = (
        "calibrators=[platt,beta]",
        "data.by=model",
        "data.invalid=drop",
        "metrics=[brier,nll]",
        *weights,
    )
    exact = evaluate(*settings, **columns_for_a_grid(20_000))
    monkeypatch.setattr(fit_rows, "FEWEST_LEVELS", 100)
    monkeypatch.delattr(fit_rows, "by_row")
    gridded = evaluate(*settings, **columns_for_a_grid(20_000))
    assert gridded.calibrators["n"].equals(exact.calibrators["n"])
    for ours, theirs in zip(
        *(side.calibrators["parameters"] for side in (gridded, exact)), strict=True
    ):
        assert json.loads(ours) == pytest.approx(json.loads(theirs), abs=1e-5)


def test_the_grid_on_a_gpu(gpu, monkeypatch):
    monkeypatch.setattr(fit_rows, "FEWEST_LEVELS", 100)
    settings = "calibrators=platt", "split.folds=2", "data.invalid=drop", "bootstrap.resamples=0"
    sides = (
        evaluate(*settings, f"device={name}", **columns_for_a_grid(400)) for name in ("cuda", "cpu")
    )
    assert_same(*sides, 1e-7)


def test_apply_serves_the_calibrator_that_was_gated(write, command):
    path = write(**stated(500, gap=0.1))
    command("run", path, "gate.epsilon=0.5", "gate.calibrator=platt", "-o", "out")
    status, out, _ = command("apply", "out", path, "-o", "new.parquet")
    assert (status, "platt" in out) == (0, True)
