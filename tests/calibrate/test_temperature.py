import json
import math

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.special import expit

import reference
from calsweep import InputError
from calsweep.calibrate import temperature
from calsweep.core.errors import ResultWarning
from helpers import BASIC_METRICS, assert_same, evaluate, overconfident, row, value, warnings_of


@pytest.mark.parametrize(
    ("columns", "expected"),
    [
        ({"logits": [[10.0, 0]] * 4, "label": [0, 0, 0, 1]}, 9.102392),
        ({"logits": [[0.2, 0]] * 4, "label": [0, 0, 0, 1]}, 0.182048),
        ({"logits": [2.0] * 4, "label": [1, 1, 1, 0]}, 1.820478),
        ({"probs": [expit(2)] * 4, "label": [1, 1, 1, 0]}, 1.820478),
        ({"confidence": [expit(2)] * 4, "correct": [1, 1, 1, 0]}, 1.820478),
    ],
)
def test_known_temperatures(columns, expected):
    results = evaluate(**columns)
    assert value(results, "temperature") == pytest.approx(expected, abs=1e-6)
    assert results.calibrators.select("converged", "at_bound").row(0) == (True, False)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize(
    ("logits", "labels", "bound", "which"),
    [
        ([[2, 0]] * 4, [1, 1, 1, 0], 1000, "upper"),
        ([[2, 0]] * 4, [1, 1, 0, 0], 1000, "upper"),
        ([[2, 0], [0, 2]], [0, 1], 0.001, "lower"),
        ([[1e4, 0], [0, 1e4]], [0, 1], 0.001, "lower"),
    ],
)
def test_bounds(logits, labels, bound, which, dtype):
    with pytest.warns(ResultWarning, match=f"The temperature is at its {which} bound"):
        results = evaluate(logits=np.array(logits, dtype), label=labels)
    assert (value(results, "temperature"), row(results, "temperature")["ci_low"]) == (bound, None)
    assert results.calibrators["at_bound"][0]


def test_a_loss_that_no_temperature_changes():
    results = evaluate(probs=[0.5] * 4 + [1.0] * 2, label=[0, 1, 1, 1, 1, 1])
    assert (value(results, "temperature"), row(results, "temperature")["ci_low"]) == (1, None)
    assert "is left at 1" in warnings_of(results)


@settings(max_examples=80)
@given(
    rows=st.sampled_from([2, 5, 30, 400]),
    classes=st.sampled_from([2, 5, 70]),
    log_scale=st.floats(-8, 8),
    dtype=st.sampled_from([np.float32, np.float64]),
    seed=st.integers(0, 2**31),
)
def test_any_rows(rows, classes, log_scale, dtype, seed):
    logits, labels = overconfident(rows, classes, seed, math.exp(log_scale), dtype)
    weights = np.random.default_rng(seed).lognormal(size=rows)
    results = evaluate(
        "data.weight=w", "bootstrap.resamples=0", logits=logits, label=labels, w=weights
    )
    fitted = value(results, "temperature")
    assert results.calibrators["converged"].all()
    tolerance = 1e-6 if dtype == np.float64 else 1e-4  # near chance, the slope is all cancellation
    assert fitted == pytest.approx(reference.temperature(logits, labels, weights), rel=tolerance)
    before, after = (
        reference.scores(logits, labels, beta)["nll"] @ weights for beta in (1, 1 / fitted)
    )
    assert after <= before * (1 + 1e-12)


def test_rows_sorted_by_label_give_the_same(block_bytes):
    block_bytes(4000)
    logits, labels = overconfident(2000)
    order = labels.argsort()
    in_order, by_label = (
        evaluate(logits=logits, label=labels),
        evaluate(logits=logits[order], label=labels[order]),
    )
    assert value(by_label, "temperature") == pytest.approx(value(in_order, "temperature"), rel=1e-9)


@pytest.mark.parametrize(
    ("true", "memory"),
    [(t, "auto") for t in (0.5, 0.8, 1.4, 2.9, 4.5)] + [(t, 0) for t in (0.07, 0.18, 1.4, 11, 30)],
)
def test_two_passes_are_usual(true, memory, monkeypatch):
    monkeypatch.setattr(temperature, "_MOST_PASSES", 2)
    logits, labels = overconfident(20_000, 10, temperature=true)
    fitted = value(
        results := evaluate(
            "sweep=quick",
            "calibrators=temperature",
            f"memory_gb={memory}",
            logits=logits,
            label=labels,
        ),
        "temperature",
    )
    assert results.calibrators["converged"].all()
    assert fitted == pytest.approx(reference.temperature(logits, labels), rel=1e-6)


def test_running_out_of_passes_is_reported(monkeypatch):
    monkeypatch.setattr(temperature, "_MOST_PASSES", 2)
    logits, labels = overconfident(temperature=200)
    results = evaluate(logits=logits, label=labels)
    assert not results.calibrators["converged"].any()
    assert "did not converge" in warnings_of(results)


def test_a_split_column():
    logits, labels = overconfident(900, dtype=np.float64)
    split = np.array(["val", "test", "train"] * 300)
    logits[split == "train"] = np.nan
    results = evaluate(BASIC_METRICS, logits=logits, label=labels, split=split)
    fitted = reference.temperature(logits[::3], labels[::3])
    assert value(results, "temperature") == pytest.approx(fitted)
    for name, expected in reference.metrics(
        reference.scores(logits[1::3], labels[1::3], 1 / fitted)
    ).items():
        assert value(results, name, calibrator="temperature") == pytest.approx(expected, abs=1e-6)
    assert results.calibrators.select("fitted_on", "n").rows() == [("split=val", 300)]
    assert results.jobs.select("^rows_.*$").row(0) == (900, 300, 0, 300, 300)

    renamed = {"logits": logits, "label": labels, "part": np.arange(900) % 3}
    assert_same(results, evaluate(BASIC_METRICS, "split={column:part,fit:0,eval:1}", **renamed))


def test_cross_fitting_scores_no_row_with_a_fit_that_saw_it():
    logits, labels = overconfident(600, dtype=np.float64)
    folds = np.array(["x", "y", "z"] * 200)
    logits[folds == "x"] *= 3
    results = evaluate("split.fold_column=fold", logits=logits, label=labels, fold=folds)
    fits = {
        name: reference.temperature(logits[folds != name], labels[folds != name])
        for name in (None, *"xyz")
    }
    stored = results.calibrators.select("held_out_fold", "parameters").rows()
    assert {fold: json.loads(text)["temperature"] for fold, text in stored} == pytest.approx(fits)
    assert results.calibrators["n"].to_list() == [600, 400, 400, 400]
    assert value(results, "temperature") == pytest.approx(fits[None])
    held_out = reference.scores(logits, labels, [1 / fits[name] for name in folds])
    assert value(results, "nll", calibrator="temperature") == pytest.approx(held_out["nll"].mean())


def test_random_folds_keep_units_whole_and_follow_their_seed():
    logits, labels = overconfident(700)
    columns = {"logits": logits, "label": labels, "id": np.arange(700) % 100}
    sizes = evaluate("data.id=id", "split.folds=3", **columns).calibrators["n"]
    assert len(sizes) == 4
    assert (sizes % 7 == 0).all()
    assert (700 - sizes).sum() == 700
    assert not sizes.equals(
        evaluate("data.id=id", "split.folds=3", "split.seed=1", **columns).calibrators["n"]
    )


def test_one_validation_file_for_many_test_files(write, run):
    for model, scale in {"a": 2, "b": 3}.items():
        for seed, name in enumerate(["val", "test_fog", "test_snow"]):
            logits, labels = overconfident(300, seed=seed, temperature=scale)
            write(f"runs/{model}/{name}.parquet", logits=logits, label=labels)
    results = run("runs/{model}/test_{shift}.parquet", "split.fit_path=runs/{model}/val.parquet")
    for model, scale in {"a": 2, "b": 3}.items():
        fitted = reference.temperature(*overconfident(300, temperature=scale))
        scored = reference.scores(*overconfident(300, seed=2, temperature=scale), 1 / fitted)
        assert value(results, "temperature", model=model, shift="fog") == pytest.approx(fitted)
        assert value(
            results, "nll", calibrator="temperature", model=model, shift="snow"
        ) == pytest.approx(scored["nll"].mean())
    assert results.calibrators["fitted_on"].unique().sort().to_list() == [
        "runs/a/val.parquet",
        "runs/b/val.parquet",
    ]
    assert not warnings_of(results)


def test_models_are_matched_by_value_in_the_fit_source(write):
    logits, labels = overconfident(600)
    write("val.parquet", logits=logits, label=labels, model=["c", "b", "a"] * 200)
    settings = "data.by=model", "split.fit_path=val.parquet"
    results = evaluate(*settings, logits=logits, label=labels, model=["b", "c"] * 300)
    assert value(results, "temperature", model="b") == pytest.approx(
        reference.temperature(logits[1::3], labels[1::3])
    )
    with pytest.raises(InputError, match=r"val\.parquet: no valid rows of the model 'd'"):
        evaluate(*settings, logits=logits, label=labels, model=["b", "d"] * 300)


def test_too_few_rows_leave_out_the_default_and_refuse_a_choice():
    columns = {"logits": [[1.0, 0.0]] * 4, "label": [0, 0, 1, 0], "model": ["a", "a", "a", "b"]}
    results = evaluate("data.by=model", **columns)
    assert results.metrics.filter(model="b")["calibrator"].unique().to_list() == ["none"]
    assert value(results, "temperature", model="a") == pytest.approx(1 / math.log(2))
    assert "left out: the valid rows of the model 'b'" in warnings_of(results)
    with pytest.raises(InputError, match="too few to cross-fit"):
        evaluate("data.by=model", "calibrators=[none,temperature]", **columns)


def test_bad_values_are_reported_before_too_few_rows():
    with pytest.raises(InputError, match="NaN"):
        evaluate("calibrators=temperature", logits=[[math.nan, 0.0]], label=[0])
