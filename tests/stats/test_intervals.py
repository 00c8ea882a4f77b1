import numpy as np
import polars as pl
import pytest
from scipy import stats

import reference
from helpers import BASIC_METRICS, assert_same, evaluate, overconfident, row, warnings_of, width
from simulations import interval_coverage

FORMS = ["bootstrap.buckets=2048", "bootstrap.buckets=null"]


@pytest.mark.parametrize("form", FORMS)
def test_ten_right_of_ten(form):
    results = evaluate(
        form, "bootstrap.resamples=20000", "calibrators=none", probs=[0.95] * 10, label=[1] * 10
    )
    accuracy, (filled,) = row(results, "accuracy"), results.bins.filter(n=10).to_dicts()
    assert (accuracy["ci_low"], accuracy["ci_high"]) == (pytest.approx(0.6915, abs=0.01), 1)
    assert (filled["ci_low"], filled["ci_high"]) == (pytest.approx(0.6915, abs=1e-4), 1)
    assert accuracy["stderr"] is None
    assert row(results, "nll")["ci_high"] > 0.5


def test_accuracy_has_the_clopper_pearson_limits():
    results = evaluate(
        "bootstrap.resamples=20000",
        "bootstrap.level=0.9",
        confidence=[0.7] * 60,
        correct=[1, 1, 0] * 20,
    )
    exact, accuracy = stats.binomtest(40, 60).proportion_ci(0.9), row(results, "accuracy")
    assert (accuracy["ci_low"], accuracy["ci_high"]) == pytest.approx(exact, abs=0.006)
    assert results.bins.filter(calibrator="none", n=60).select("ci_low", "ci_high").row(
        0
    ) == pytest.approx(exact)


@pytest.mark.parametrize("confidence", [0.99, 1.0])
@pytest.mark.parametrize("metric", ["ece", "rmsce", "mce"])
def test_three_confident_right_rows_settle_nothing(confidence, metric):
    found = row(evaluate(BASIC_METRICS, confidence=[confidence] * 3, correct=[True] * 3), metric)
    assert found["ci_low"] < 0.05 < found["ci_high"]


@pytest.mark.parametrize("metric", ["ece", "rmsce", "mce"])
def test_an_accurate_but_miscalibrated_model_is_clearly_so(metric):
    found = row(
        evaluate(BASIC_METRICS, confidence=[0.65] * 10_000, correct=np.arange(10_000) % 20 > 0),
        metric,
    )
    assert 0.28 < found["ci_low"] < 0.3 < found["ci_high"] < 0.32


@pytest.mark.parametrize("form", FORMS)
def test_repeats_under_one_id_add_nothing(form):
    logits, labels = overconfident(400)
    once = evaluate(form, BASIC_METRICS, logits=logits, label=labels)
    rows = np.tile(np.arange(400), 20)
    repeated = {"logits": logits[rows], "label": labels[rows], "id": rows, "name": rows.astype(str)}
    by_number, by_name = (
        evaluate(form, BASIC_METRICS, f"data.id={id}", **repeated) for id in ("id", "name")
    )
    unclustered = evaluate(form, BASIC_METRICS, "data.id=null", **repeated)
    for metric in "accuracy", "gap", "nll", "brier", "ece", "rmsce", "temperature":
        assert width(by_number, metric) == pytest.approx(width(once, metric), rel=0.04)
        # Names get other draws, and a root near 0 magnifies their noise.
        power = 2 if metric == "rmsce" else 1
        ends = (row(each, metric) for each in (by_name, once))
        named, plain = (each["ci_high"] ** power - each["ci_low"] ** power for each in ends)
        assert named == pytest.approx(plain, rel=0.2)
        assert width(unclustered, metric) < 0.4 * width(once, metric)
    spans = [(each.bins["ci_high"] - each.bins["ci_low"]).mean() for each in (once, by_number)]
    assert spans[1] == pytest.approx(spans[0], rel=0.15)


def test_an_id_of_several_columns_and_row_order():
    logits, labels = overconfident(600)
    columns = {
        "logits": logits,
        "label": labels,
        "a": np.arange(600) % 20,
        "b": (np.arange(600) // 60).astype(str),
    }
    order = np.random.default_rng(0).permutation(600)
    results = evaluate("data.id=[a,b]", **columns)
    assert_same(
        results,
        evaluate("data.id=[a,b]", **{name: each[order] for name, each in columns.items()}),
        1e-9,
    )
    assert width(results, "accuracy") < 0.75 * width(evaluate("data.id=b", **columns), "accuracy")


@pytest.mark.parametrize("form", FORMS)
def test_standard_errors(form):
    logits, labels = overconfident(20_000)
    results = evaluate(form, logits=logits, label=labels)
    scored = reference.scores(logits, labels)
    residuals = scored["confidence"] - scored["correct"]
    for metric, rows in {
        "accuracy": scored["correct"],
        "nll": scored["nll"],
        "ece": residuals,
    }.items():
        assert row(results, metric)["stderr"] == pytest.approx(stats.sem(rows), rel=0.08)
    temperature = row(results, "temperature")
    _, slope, curvature, *_ = reference.derivatives(logits, labels, 1 / temperature["value"]).T
    sandwich = temperature["value"] * stats.sem(slope) / curvature.mean()
    assert temperature["stderr"] == pytest.approx(sandwich, rel=0.08)
    assert width(results, "temperature") == pytest.approx(3.92 * sandwich, rel=0.12)


def test_seed_level_and_no_resamples():
    columns = dict(zip(("logits", "label"), overconfident(), strict=True))
    usual, other = evaluate(**columns), evaluate("bootstrap.seed=1", **columns)
    assert usual.metrics.equals(evaluate(**columns).metrics)
    assert usual.metrics["value"].to_list() == pytest.approx(other.metrics["value"].to_list())
    assert row(usual)["ci_high"] != row(other)["ci_high"]
    assert width(evaluate("bootstrap.level=0.5", **columns)) < 0.7 * width(usual)

    without = evaluate("bootstrap.resamples=0", **columns)
    assert without.metrics["value"].to_list() == pytest.approx(usual.metrics["value"].to_list())
    for table in without.metrics, without.bins:
        assert table["ci_low"].is_null().all()
    assert "too few" in warnings_of(evaluate("bootstrap.resamples=20", **columns))


def test_a_calibrated_model_has_an_interval_from_zero():
    rng = np.random.default_rng(0)
    confidence = rng.beta(5, 1, 200 * 1000)
    columns = {"confidence": confidence, "correct": rng.random(200 * 1000) < confidence}
    results = evaluate(
        "data.by=trial",
        "calibrators=none",
        "metrics=ece",
        trial=np.arange(200).repeat(1000),
        **columns,
    )
    assert (results.metrics["ci_low"] == 0).mean() >= 0.95


@pytest.mark.parametrize(
    ("model", "design", "rows", "form"),
    [
        ("calibrated", "plain", 200, FORMS[0]),
        ("nearly calibrated", "both", 200, FORMS[0]),
        ("overconfident", "weights", 200, FORMS[1]),
        ("calibrated", "5% heavy", 2000, FORMS[0]),
        ("calibrated", "10 clusters", 1000, FORMS[0]),
        ("95% right, overconfident", "clusters", 500, FORMS[0]),
    ],
)
@pytest.mark.slow
def test_coverage(model, design, rows, form):
    """300 trials cannot tell 93% from 95%, so each interval gets 2.5 standard errors of grace."""
    found = interval_coverage.measure(model, design, rows, 300, form).filter(
        pl.col("name") != "percentile"
    )
    assert len(found) == 13
    assert found["coverage"].min() >= 0.915
    assert found["coverage"].mean() >= 0.95


@pytest.mark.slow
def test_ece_is_not_much_wider_than_the_percentile_interval():
    found = interval_coverage.measure("overconfident", "plain", 2000, 50)
    widths = dict(found.select("name", "width").rows())
    assert 1 <= widths["ece width"] / widths["percentile"] <= 1.3
