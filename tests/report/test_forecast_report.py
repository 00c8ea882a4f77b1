"""What the report and the leaderboard say of forecasts."""

import numpy as np
import polars as pl
import pytest
from matplotlib.figure import Figure
from scipy import stats

import calsweep
from calsweep.report.page import render
from calsweep.report.verdict import verdict_of
from calsweep.report.view import View

ROWS, NORMAL = 3000, ("data.mean=mu", "data.std=sd", "bootstrap={resamples:200,buckets:256}")
RNG = np.random.default_rng(0)
SPREAD, Z, OTHER = RNG.lognormal(0, 0.5, ROWS), *RNG.standard_normal((2, ROWS))


def normal(scale=1.0, bias=0.0, noise=0.0):
    columns = {"mu": bias * SPREAD + noise * OTHER, "sd": scale * np.hypot(SPREAD, noise)}
    return pl.DataFrame(columns | {"label": SPREAD * Z, "id": np.arange(ROWS)})


def evaluated(frame, *settings):
    return calsweep.evaluate(data=frame, overrides=[*NORMAL, *settings])


def told(results):
    return verdict_of(results, View(results))


@pytest.mark.parametrize(
    ("frame", "headline", "remedy"),
    [
        (normal(), "No miscalibration is shown overall", ""),
        (normal()[30:60], "There are too few rows to tell", ""),
        (normal(0.7), "The forecasts are too narrow.", "Yes"),
        (normal(1.4), "The forecasts are too wide.", "Yes"),
        (normal(bias=0.4), "The forecasts are off centre (too high).", "That is not shown"),
        (normal(0.5, 1), "The forecasts are too narrow and off centre (too high).", "Partly"),
        (normal(0.4, -0.3), "The forecasts are too narrow and off centre (too low).", "Partly"),
    ],
)
def test_the_fault_in_words(frame, headline, remedy):
    verdict = told(evaluated(frame))
    assert verdict.headline.startswith(headline)
    assert verdict.findings.get("Can a calibrator fix it?", "").partition(".")[0] == remedy
    assert ("Serve it" in verdict.findings["What to do next"]) == (remedy == "Yes")


def test_counts_on_their_quantiles_are_not_called_too_wide():
    levels, rates = [0.05, 0.25, 0.5, 0.75, 0.95], 2 * SPREAD
    data = {"q": stats.poisson.ppf(levels, rates[:, None]), "label": RNG.poisson(rates)}
    results = calsweep.evaluate(data=data, overrides=["data.quantiles=q", f"data.levels={levels}"])
    assert results.metrics.filter(metric="interval_coverage", param=0.9)["ci_low"].item() > 0.9
    assert told(results).headline.startswith("No miscalibration is shown")


def test_errors_that_cancel_over_the_spread_or_slices():
    frame = normal().with_columns(sd=pl.col("sd") ** 1.7, is_wide=pl.col("sd") > 1)
    where = told(evaluated(frame, "slices=is_wide")).findings["Where"]
    assert "Where their width is about" in where
    assert "Where is_wide is false, the 90% intervals hold 7" in where


def test_the_pictures():
    results = evaluated(normal(0.7), "calibrators=none")
    page = render(results)
    for title in "Calibration curve", "PIT histogram", "Coverage by predicted spread":
        assert title in page
    pit = stats.norm.cdf(Z / 0.7)
    (_, curve) = calsweep.plot(results, "calibration_curve", ax=Figure().add_subplot()).lines
    np.testing.assert_allclose(curve.get_ydata(), stats.ecdf(pit).cdf.evaluate(curve.get_xdata()))
    steps = calsweep.plot(results, "pit", ax=Figure().add_subplot()).patches[0].get_data()
    np.testing.assert_allclose(steps.values, np.histogram(pit, 20, (0, 1), density=True)[0])


@pytest.mark.parametrize("how", ["absent", "unanswered", "abstained"])
def test_those_that_pass_are_ranked_by_their_score(how):
    models = {"blunt": normal(noise=2), "sharp": normal(), "narrow": normal(0.7)}
    models["partial"] = normal()
    frame = pl.concat(own.with_columns(model=pl.lit(name)) for name, own in models.items())
    is_left = (pl.col("model") == "partial") & (pl.col("id") < 10)
    blank = frame.with_columns(pl.when(~is_left).then(pl.col("mu", "label")), is_left.alias(how))
    frame = frame.filter(~is_left) if how == "absent" else blank
    results = evaluated(frame, "data.by=model", "gate.epsilon=0.05")
    board = calsweep.leaderboard(results)
    assert board.select("model", "rank", "worst_rank", "verdict").rows() == [
        ("sharp", 1, 1, "pass"),
        ("blunt", 2, 2, "pass"),
        ("partial", None, None, "pass"),
        ("narrow", None, None, "fail"),
    ]
    assert set(board["scoring_rule"]) == {"crps"}
    assert told(results).headline.startswith("3 of 4 models passed the gate.")
    assert "10 rows omitted, so not ranked" in render(results)
