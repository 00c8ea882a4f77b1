"""Small inputs that break other tools, with the right answers."""

import math

import numpy as np
import pyarrow as pa
import pytest

from helpers import assert_same, evaluate, row, value, warnings_of

approx = pytest.approx


@pytest.mark.parametrize(
    ("probs", "labels", "overrides", "expected"),
    [
        pytest.param([0.9, 1], [1, 0], ["binning.bins=5"], 0.45, id="1 has no bin of its own"),
        pytest.param([0, 0.2], [1, 0], ["binning.bins=2"], 0.4, id="0 is kept"),
        pytest.param([0.25, 0.5, 0.75], [0, 0, 1], ["binning.bins=2"], 1 / 3, id="closed right"),
        pytest.param(
            [0.25, 0.5, 0.75],
            [0, 0, 1],
            ["binning.bins=2", "binning.closed=left"],
            1 / 6,
            id="closed left",
        ),
        pytest.param(
            [0.9, 1], [1, 0], ["binning.bins=5", "binning.closed=left"], 0.45, id="1 is in the last"
        ),
        pytest.param([0.25, 0.75], [0, 1], ["binning.bins=1"], 0, id="positive class"),
        pytest.param(
            [0.25, 0.75], [0, 1], ["binning.bins=1", "data.target=top"], 0.25, id="top class"
        ),
        pytest.param(
            [[0.7, 0.2, 0.1], [0.2, 0.6, 0.2]],
            [0, 0],
            ["binning.bins=1"],
            0.15,
            id="K from the width",
        ),
    ],
)
def test_ece(probs, labels, overrides, expected):
    assert value(evaluate(*overrides, probs=probs, label=labels)) == approx(expected, abs=1e-12)


@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64])
@pytest.mark.parametrize("closed", ["right", "left"])
@pytest.mark.parametrize("form", ["scalar", "top of a scalar", "vector", "rating"])
def test_a_value_on_an_edge_in_its_own_precision_lies_on_it(dtype, closed, form):
    percents = np.arange(51, 100)
    columns, overrides = {
        "scalar": ({"probs": percents / 100}, []),
        "top of a scalar": ({"probs": (100 - percents) / 100}, ["data.target=top"]),
        "vector": ({"probs": np.stack([percents, 100 - percents], 1) / 100}, []),
        "rating": ({"probs": (100 + 4 * percents) / 100}, ["data.scale=[1,5]"]),
    }[form]
    settings = "binning.bins=100", f"binning.closed={closed}", "calibrators=none", "temperatures=1"
    results = evaluate(
        *settings, *overrides, probs=columns["probs"].astype(dtype), label=percents % 2
    )
    for calibrator in "none", "fixed":
        bins = results.bins.filter(calibrator=calibrator, n=1)["bin"].to_list()
        assert bins == list(percents - (closed == "right"))


def test_float32_on_an_edge():
    results = evaluate("binning.bins=10", probs=np.float32([0.3, 0.25]), label=[1, 0])
    assert value(results) == approx(0.225)


@pytest.mark.parametrize("size", [1, 1 << 20])
def test_scalar_logits_between_0_and_1_are_still_logits(size, block_bytes):
    block_bytes(size)
    assert value(evaluate("binning.bins=1", logits=[0.5, 2], label=[1, 1])) == approx(
        0.248372, abs=1e-6
    )


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_sums_do_not_drift(dtype):
    rows = 4_000_000
    results = evaluate(
        "calibrators=none", probs=np.full(rows, 0.9, dtype), label=np.arange(rows) % 10 > 0
    )
    assert value(results) < 1e-7


def test_float16_is_not_summed_in_float16():
    assert (
        value(evaluate(probs=np.full(100_000, 0.75, np.float16), label=np.arange(100_000) % 2))
        == 0.25
    )


def test_the_ignored_label():
    results = evaluate(
        "binning.bins=1", probs=[[0.8, 0.2], [0.6, 0.4], [0.99, 0.01]], label=[0, 1, -100]
    )
    assert (value(results), row(results)["n"]) == (approx(0.2), 2)
    assert results.jobs.select("rows_read", "rows_ignored", "rows_dropped").row(0) == (3, 1, 0)


def test_weights():
    assert value(evaluate("data.weight=w", probs=[0.8, 0.8], label=[1, 0], w=[4, 1])) == approx(0)


@pytest.mark.parametrize("bins", [2, 4])
@pytest.mark.parametrize("labels", [[1, 1, 0, 0], [1, 0, 1, 0], [0, 1, 1, 0]])
def test_equal_mass_bins_never_split_ties(bins, labels):
    assert (
        value(
            evaluate(f"binning.bins={bins}", "binning.scheme=mass", probs=[0.75] * 4, label=labels)
        )
        == 0.25
    )


def test_the_most_confident_bin_counts():
    settings = "binning.bins=2", "binning.scheme=mass", "metrics=rmsce"
    results = evaluate(*settings, probs=[0.5] * 100 + [0.9] * 100, label=[0, 1] * 50 + [0] * 100)
    assert value(results, "rmsce") == approx(0.636396, abs=1e-6)


def test_minus_infinity_is_a_masked_class():
    results = evaluate(logits=[[1e4, 0], [0, -math.inf]], label=[0, 0])
    assert (value(results, "accuracy"), value(results, "nll")) == (1, 0)


@pytest.mark.parametrize("size", [1, 1 << 20])
@pytest.mark.parametrize("clip", ["null", "0.1"])
@pytest.mark.parametrize("role", ["logits", "probs"])
def test_rows_of_unequal_length_are_as_if_padded(role, clip, size, block_bytes):
    block_bytes(size)
    rows = [[0.7, 0.3], [0.2, 0.5, 0.3], [0.05, 0.15, 0.2, 0.25, 0.35], [1.0]] * 3
    labels = [0, 1, 4, 0, 1, 1, 0, 0, 0, 2, 4, 0]
    padded = [list(np.log(each)) + [-math.inf] * (5 - len(each)) for each in rows]
    ragged = rows if role == "probs" else [list(np.log(each)) for each in rows]
    settings = f"data.clip={clip}", "binning.bins=7"
    assert_same(
        evaluate(*settings, label=labels, **{role: ragged}),
        evaluate(*settings, label=labels, logits=padded),
        1e-9,
    )


def test_a_label_of_probability_0_makes_nll_infinite():
    probs, labels = [[1.0, 0.0]] * 2 + [[0.8, 0.2]] * 4, [1, 1, 0, 0, 0, 1]
    results = evaluate(probs=probs, label=labels)
    for calibrator in "none", "temperature":
        nll = row(results, "nll", calibrator=calibrator)
        assert (nll["value"], nll["ci_low"], nll["ci_high"], nll["stderr"]) == (
            math.inf,
            None,
            None,
            None,
        )
    assert "In 2 rows" in warnings_of(results)
    assert (value(results, "temperature"), row(results, "temperature")["n"]) == (
        approx(math.log(4, 3)),
        4,
    )
    assert math.isfinite(row(results, "brier")["ci_high"])

    clipped = evaluate("data.clip=1e-6", probs=probs, label=labels)
    assert value(clipped, "nll") == approx(-np.log([1e-6, 1e-6, 0.8, 0.8, 0.8, 0.2]).mean())
    assert value(clipped, "confidence") == value(results, "confidence")
    assert row(clipped, "temperature")["n"] == 6


def test_probabilities_a_little_over_1():
    for probs in [1.00001, 0.5], [[0.00001, 1.00001], [0.5, 0.5]]:
        assert value(evaluate(probs=probs, label=[1, 0]), "confidence") == 0.75


def test_normalize():
    results = evaluate("data.normalize=true", probs=[[0.03, 0.01], [2.0, 6.0]], label=[0, 0])
    assert (value(results, "confidence"), value(results, "accuracy")) == (approx(0.75), 0.5)


def test_a_confidence_is_right_when_its_column_says_so():
    results = evaluate(
        "data.scale=[0,100]", confidence=pa.array([20, 30], pa.int8()), correct=[True, True]
    )
    assert [value(results, name) for name in ("accuracy", "gap", "brier")] == approx(
        [1, -0.75, 0.565]
    )
