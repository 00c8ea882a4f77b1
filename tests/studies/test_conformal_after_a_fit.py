"""Conformal sets of calibrated probabilities."""

import numpy as np
import polars as pl

from helpers import evaluate, overconfident


def test_conformal_sets_cover_under_a_calibrator_that_overfits():
    covered = []
    for seed in range(6):
        logits, label = overconfident(2300, 30, seed)
        split = np.where(np.arange(2300) < 300, "val", "test")
        settings = "studies=conformal", "calibrators=vector", "bootstrap.resamples=0"
        metrics = evaluate(*settings, logits=logits, label=label, split=split).metrics
        covered += metrics.filter(pl.col("calibrator") == "vector", metric="lac_coverage")[
            "value"
        ].to_list()
    assert len(covered) == 6
    assert np.mean(covered) > 0.875
