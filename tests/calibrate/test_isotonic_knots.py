"""Isotonic calibration between knots that lie very close together."""

import polars as pl
import pytest
import torch

import calsweep


def test_isotonic_between_subnormal_knots(write, run, command):
    results = run(
        write(probs=[1e-310, 3e-310, 3e-310, 0.9], label=[0, 1, 0, 1]),
        "calibrators=isotonic",
        "split.fit_path=preds.parquet",
    )
    command("apply", "out0", write("new.parquet", probs=[2e-310]), "-o", "applied.parquet")
    assert pl.read_parquet("applied.parquet")["probs"].item() == pytest.approx(0.25)
    module = calsweep.calibrator(results, "isotonic")
    assert module(torch.tensor([2e-310], dtype=torch.float64)).item() == pytest.approx(0.25)
