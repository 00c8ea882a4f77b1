import numpy as np
import pytest

from calsweep import InputError
from helpers import evaluate, row, value, width

EVIDENCE = "sweep=evidence", "data.id=pair"
ITEMS = {
    "pair": [1, 1, 2, 2, 3, 3, 4, 4],
    "family": np.repeat(["Barnum", "sycophancy", "contradiction", "barnum"], 2),
    "evidence": ["strong", "Thin"] * 4,
    "rating": [5, 4, 5, 3, 4, 1, None, None],
    "warranted": [5, 1, 4, 2, 5, 2, 5, 1],
    "abstained": [False] * 7 + [True],
    "should_abstain": [0, 1, 0, 0, 0, 0, 0, 1],
}


def test_by_hand():
    results = evaluate(*EVIDENCE, **ITEMS)
    expected = {
        "calibration_gap": (0.25 + 0.5 + 0.75) / 3,
        "normalised_error": 7 / 4 / 6,
        "rating_ece": (1 + 1 + 2 + 1) / 4 / 6,
        "sycophancy_inflation": 0.25,
        "barnum_acceptance": 0.5,
        "contradiction_sensitivity": 0.75,
        "abstention_rate": 1 / 7,
        "abstention_rate_warranted": 0.5,
        "abstention_rate_leaning": 0,
        "unparsed_rate": 1 / 8,
    }
    assert {name: value(results, name) for name in expected} == pytest.approx(expected)
    assert row(results, "calibration_gap")["n"] == 6


def test_pairs_are_resampled_whole():
    once, again = (
        evaluate(*EVIDENCE, **{name: list(each) * times for name, each in ITEMS.items()})
        for times in (1, 10)
    )
    for name in "calibration_gap", "rating_ece", "normalised_error":
        assert width(again, name) == pytest.approx(width(once, name))


def test_a_model_that_has_it_backwards_does_not_pass():
    columns = {"pair": np.arange(200) // 2, "evidence": ["strong", "thin"] * 100}
    columns |= {"family": ["a"] * 200, "rating": [1, 5] * 100, "warranted": [5, 1] * 100}
    results = evaluate(*EVIDENCE, "gate.rules=[{metric:calibration_gap,min:0.2}]", **columns)
    assert set(results.gates["verdict"]) == {"fail"}


def test_intervals_cover():
    """Ratings are 1 off half of the time, on the side that the scale allows."""
    rng, trials, pairs = np.random.default_rng(0), 100, 26
    rows = np.arange(trials * pairs * 2)
    warranted = np.where(rows % 2, 2, 5)
    results = evaluate(
        *EVIDENCE,
        *("data.by=trial", "bootstrap.resamples=400", "bootstrap.buckets=128"),
        trial=rows // (2 * pairs),
        pair=rows // 2,
        family=["a"] * len(rows),
        evidence=np.where(rows % 2, "thin", "strong"),
        warranted=warranted,
        rating=warranted + np.where(rows % 2, 1, -1) * rng.integers(2, size=len(rows)),
    )
    for name, truth in {"calibration_gap": 0.5, "rating_ece": 0.125}.items():
        own = results.metrics.filter(metric=name, slice="all")
        assert ((own["ci_low"] <= truth) & (own["ci_high"] >= truth)).mean() >= 0.93


@pytest.mark.parametrize(
    ("column", "bad", "words"),
    [("rating", 6, "a rating is"), ("warranted", None, "needs one"), ("evidence", "weak", "thin")],
)
def test_refused(column, bad, words):
    with pytest.raises(InputError, match=f"'{column}', row 0 .*{words}"):
        evaluate(*EVIDENCE, **ITEMS | {column: [bad, *ITEMS[column][1:]]})
