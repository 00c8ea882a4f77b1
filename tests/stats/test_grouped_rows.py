"""Estimates and intervals from rows that come in units."""

import numpy as np
import pytest
from scipy.special import expit

from helpers import evaluate, row, stated, value

PLAIN = "calibrators=none"
AT = np.arange(3000)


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


def questions(name="question_id"):
    once = stated(100)
    return {key: column[AT // 30] for key, column in once.items()} | {name: AT // 30}


def test_grouped_rows_are_debiased_by_unit():
    once, settings = stated(100), (PLAIN, "metrics=debiased_rmsce", "binning.bins=2")
    by_row = evaluate(*settings, "data.id=null", **questions())
    grouped, expected = evaluate(*settings, **questions()), evaluate(*settings, **once)
    found, wrong, right = (value(each, "debiased_rmsce") for each in (grouped, by_row, expected))
    assert abs(found**2 - right**2) < 0.3 * abs(wrong**2 - right**2)


def test_the_slope_of_a_calibrated_model_in_twenty_centres():
    rng = np.random.default_rng(0)
    risk = expit(rng.normal(-1, 1.5, 8000))
    columns = {"probs": risk, "label": rng.random(8000) < risk, "centre": np.arange(8000) % 20}
    found = row(evaluate(PLAIN, "metrics=cox_slope", "data.id=centre", **columns), "cox_slope")
    assert 0.8 < found["ci_low"] < 1 < found["ci_high"] < 1.2
