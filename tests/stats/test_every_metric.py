"""Every metric against the reference, under one table of invariants, and at the extremes."""

import math

import numpy as np
import polars as pl
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats
from scipy.special import softmax

import reference
from calsweep import InputError
from calsweep.config.compose import compose
from calsweep.stats import bootstrap
from helpers import METRICS, assert_same, evaluate, overconfident, row, value, warnings_of
from simulations import paired_coverage

EVERY = f"metrics=[{','.join(METRICS)}]"
LOGITS, LABELS = overconfident(150, dtype=np.float64)
WEIGHTS = np.random.default_rng(0).integers(0, 4, 150)


def values(results, **where):
    figures = results.metrics.filter(**{"calibrator": "none", "slice": "all", **where})
    return dict(figures.select("metric", "value").rows())


def near(number, **tolerance):
    return None if number is None else pytest.approx(number, **tolerance)


def assert_as_the_reference(found, expected, is_weighted):
    assert found.keys() == {*expected, "calibration_p"} == METRICS.keys()
    loose = {"smooth_ece": {"abs": 1e-4}, "ece_floor": {"rel": 0.05 if is_weighted else 1e-8}}
    for name, number in expected.items():
        assert found[name] == near(
            number, **loose.get(name, {"abs": 1e-7, "rel": 1e-6 * ("cox" in name)})
        ), name


def test_the_presets_have_them_all():
    both = (compose([f"sweep={name}"])[0].config.metrics for name in ("metrics", "risk"))
    assert {"separation", "observed_expected", "entropy"}.union(*both) == METRICS.keys()


@settings(max_examples=40)
@given(
    kind=st.sampled_from(["logits", "probs", "scalar"]),
    rows=st.integers(1, 40),
    classes=st.sampled_from([2, 3, 30]),
    positive=st.booleans(),
    tied=st.booleans(),
    weighted=st.booleans(),
    bins=st.integers(1, 20),
    seed=st.integers(0, 2**31),
)
def test_any_input(kind, rows, classes, positive, tied, weighted, bins, seed):
    rng, classes = np.random.default_rng(seed), 2 if positive or kind == "scalar" else classes
    logits, labels = overconfident(rows, classes, seed, temperature=0.8, dtype=np.float64)
    logits = logits[rng.integers(min(rows, 4), size=rows)] if tied else logits
    weights, probs = (
        rng.integers(1, 5, rows) if weighted else np.ones(rows),
        softmax(logits, axis=1),
    )
    column = {
        "logits": {"logits": logits},
        "probs": {"probs": probs},
        "scalar": {"probs": probs[:, 1]},
    }
    results = evaluate(
        *(
            EVERY,
            f"binning.bins={bins}",
            "calibrators=none",
            "bootstrap={resamples:200,buckets:64}",
        ),
        f"data={{target:{'positive' if positive else 'top'},weight:{'w' if weighted else 'null'}}}",
        **column[kind],
        label=labels,
        w=weights,
    )
    expected = reference.every_metric(probs, labels, weights, bins, positive, kind == "scalar")
    assert_as_the_reference(values(results), expected, weighted)
    for each in results.metrics.to_dicts():
        has_interval = each["value"] is not None and METRICS[each["metric"]].draws is not None
        assert (each["ci_low"] is not None) == has_interval
        assert not has_interval or -math.inf < each["ci_low"] <= each["value"] <= each["ci_high"]


def test_slices_of_ragged_rows_some_dropped_under_a_temperature(block_bytes, threads):
    block_bytes(200)
    threads(2)
    lengths = np.maximum(LABELS[:60] + 1, np.arange(60) // 15 + 2)
    padded = np.where(np.arange(5) < lengths[:, None], LOGITS[:60], -np.inf)
    ragged = [[np.nan, 0] if at % 9 == 0 else own[own > -np.inf] for at, own in enumerate(padded)]
    columns = {"logits": ragged, "label": LABELS[:60], "odd": np.arange(60) % 2, "w": WEIGHTS[:60]}
    words = "data={invalid:drop,weight:w}", "calibrators=none", "temperatures=3", "slices=odd"
    own = (np.arange(60) % 9 > 0) & (np.arange(60) % 2 == 1) & (WEIGHTS[:60] > 0)
    expected = reference.every_metric(
        softmax(padded / 3, axis=1)[own], LABELS[:60][own], WEIGHTS[:60][own]
    )
    found = values(evaluate(EVERY, *words, **columns), calibrator="fixed", slice="1")
    assert_as_the_reference(found, expected, True)


ORDER, REPEATS = np.random.default_rng(1).permutation(150), np.arange(150).repeat(WEIGHTS)
# To these, a weight of 2 is not two rows.
BY_ROW_COUNT = {"debiased_rmsce", "ece_floor", "calibration_p", "spiegelhalter_p"}
# What is changed, and the metrics that may then change.
INVARIANTS = {
    "row order": ((LOGITS[ORDER], LABELS[ORDER], WEIGHTS[ORDER]), set()),
    "zero weight is deletion": ([each[WEIGHTS > 0] for each in (LOGITS, LABELS, WEIGHTS)], set()),
    "tiny weights": ((LOGITS, LABELS, WEIGHTS * 2.0**-130), set()),
    "huge weights": ((LOGITS, LABELS, WEIGHTS * 1e40), set()),
    "weights are repeats": (
        (LOGITS[REPEATS], LABELS[REPEATS], np.ones(len(REPEATS))),
        BY_ROW_COUNT,
    ),
    "class order": ((LOGITS[:, ::-1].copy(), 4 - LABELS, WEIGHTS), set()),
}


@pytest.mark.parametrize("name", INVARIANTS)
def test_invariants(name):
    def figures(logits, labels, weights):
        words = "data.weight=w", "split.fold_column=fold", "binning.scheme=[width,mass]"
        words += (
            "calibrators=[none,temperature,platt,beta,isotonic,histogram,vector]",
            "bootstrap.resamples=0",
        )
        fold = (logits.sum(axis=1) > 0).astype(int)
        found = evaluate(EVERY, *words, logits=logits, label=labels, w=weights, fold=fold).metrics
        return found.filter(~pl.col("metric").is_in(exempt))

    changed, exempt = INVARIANTS[name]
    before, after = figures(LOGITS, LABELS, WEIGHTS), figures(*changed)
    assert set(before["metric"]) == {*METRICS, "temperature"} - exempt
    for ours, theirs in zip(before.to_dicts(), after.to_dicts(), strict=True):
        is_searched = ours["calibrator"] in ("vector", "platt", "beta")
        tolerance = 2e-3 if is_searched else 1e-9
        assert theirs["value"] == near(ours["value"], abs=tolerance, rel=tolerance), ours


def test_batches_threads_and_memory_for_cells_change_nothing(block_bytes, threads, monkeypatch):
    columns = {"logits": LOGITS, "label": LABELS, "w": WEIGHTS, "odd": np.arange(150) % 2}
    words = "data.weight=w", "slices=odd", "calibrators=[none,isotonic]", "bootstrap.buckets=64"
    usual = evaluate(EVERY, *words, **columns)
    block_bytes(500)
    threads(3)
    assert_same(usual, evaluate(EVERY, *words, **columns), 1e-9)

    monkeypatch.setattr(bootstrap, "_CELL_DRAWS", 20_000)
    in_runs = row(evaluate("metrics=classwise_ece", *words, **columns), "classwise_ece")
    for name in "value", "ci_high", "stderr":
        assert in_runs[name] == pytest.approx(row(usual, "classwise_ece")[name])


@pytest.mark.parametrize("form", ["bootstrap.buckets=2048", "bootstrap.buckets=null"])
@pytest.mark.parametrize(
    ("probs", "label", "expected"),
    [
        (
            [0.7],
            [1],
            {"auroc": None, "debiased_rmsce": None, "brier_skill": None, "ece_floor": 0.42},
        ),
        (
            [0.6, 0.9, 0.8],
            [1, 1, 1],
            {"auroc": None, "aurc": 0, "uncertainty": 0, "majority_accuracy": 1},
        ),
        ([0.2, 0.1], [1, 1], {"aurc": 1, "augrc": 0.5, "discrimination": 0, "brier_skill": None}),
        (
            [0.75] * 8,
            [1, 1, 1, 0] * 2,
            {
                "auroc": 0.5,
                "ks": 0,
                "smooth_ece": 0,
                "sweep_ece": 0,
                "aurc": 0.25,
                "calibration_p": 1,
            },
        ),
        (
            [1.0, 0.0] * 3,
            [1, 0] * 3,
            {"auroc": 1, "ece_floor": 0, "calibration_p": 1, "brier_skill": 1},
        ),
        (
            [1.0] * 4,
            [0] * 4,
            {"smooth_ece": 1, "ks": 1, "miscalibration": 1, "calibration_p": 0.0005},
        ),
    ],
    ids=["one row", "all right", "all wrong", "constant", "certain", "certain and wrong"],
)
def test_extremes(probs, label, expected, form, command, write):
    path = write(probs=probs, label=label)
    status, out, err = command("run", path, "-o", "out", EVERY, "calibrators=none", form)
    assert status == 0, err
    found = pl.read_parquet("out/metrics")
    assert dict(
        found.filter(pl.col("metric").is_in(expected)).select("metric", "value").rows()
    ) == pytest.approx(expected, abs=1e-9)
    assert not found.select(pl.col(pl.Float64).is_nan().any()).row(0).count(True)
    assert out.count("undefined") == found["value"].null_count()


@pytest.mark.parametrize(
    ("overrides", "words"),
    [
        (["metrics=classwise_ece"], "classwise_ece needs every class's probability"),
        (
            ["metrics=majority_accuracy"],
            "needs every row's true class, and there is no column 'label'",
        ),
        (["calibrators=vector"], "vector needs every class's probability"),
        (["metrics=classwise_ece", "binning.scheme=mass"], "include width"),
        (["metrics=classwise_ece", "binning.bins=500"], "over the limit"),
    ],
)
def test_what_a_confidence_cannot_support(overrides, words):
    with pytest.raises(InputError, match=words):
        evaluate(*overrides, confidence=[0.6, 0.7], correct=[True, False])


def test_baselines_of_a_confidence():
    columns = {"confidence": [0.9, 0.6, 0.6, 0.7], "said": list("abba"), "label": list("abaa")}
    found = values(
        evaluate("metrics=[majority_accuracy,brier_skill]", "data.prediction=said", **columns)
    )
    assert found == pytest.approx({"majority_accuracy": 0.75, "brier_skill": 1 - 0.155 / 0.1875})


def test_the_floor_needs_independent_rows():
    columns = {
        "logits": LOGITS,
        "label": LABELS,
        "own": np.arange(150),
        "shared": np.arange(150) // 2,
    }
    plain, own, shared = (
        values(evaluate("metrics=[ece_floor,calibration_p]", f"data.id={id}", **columns))
        for id in ("null", "own", "shared")
    )
    assert (own, list(shared.values())) == (plain, [None, None])


@pytest.mark.parametrize(("rows", "surprise"), [(300_000, 1e-5), (1000, 0.1), (3000, 0.3)])
def test_the_floor_of_one_large_bin(rows, surprise):
    wrong = stats.binom(rows, surprise)
    expected = wrong.expect(lambda count: np.abs(count - rows * surprise), maxcount=10_000) / rows
    columns = {"confidence": np.full(rows, 1 - surprise), "correct": np.ones(rows, bool)}
    words = "metrics=ece_floor", "sweep=quick"
    assert value(evaluate(*words, **columns), "ece_floor") == pytest.approx(expected, rel=1e-3)
    uneven = evaluate(*words, "data.weight=w", **columns, w=1 + np.arange(rows) % 2 * 1e-6)
    assert value(uneven, "ece_floor") == pytest.approx(expected, rel=0.05)


@pytest.mark.parametrize("design", ["plain", "weights"])
def test_calibration_p_is_uniform_for_a_calibrated_model(design):
    assert stats.kstest(paired_coverage.p_values(design, 200, 150), "uniform").pvalue > 0.01


@pytest.mark.parametrize(
    "setting", [("calibrated", "plain", 200, "isotonic"), ("overconfident", "both", 300, "vector")]
)
@pytest.mark.slow
def test_coverage_alone_and_in_pairs(setting):
    """80 trials show only gross faults. bench/simulations/paired_coverage.py measures it."""
    found = paired_coverage.measure(*setting, trials=80, everyone=50_000)
    assert set(found["compared"]) == {"alone", "calibrator", "model"}
    assert found["name"].str.replace(" .*", "").n_unique() == len(METRICS) - 4
    assert found["coverage"].min() >= 0.87
    assert found["coverage"].mean() >= 0.96


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("target", ["top", "positive"])
def test_a_probability_ties_with_its_mirror(target, dtype):
    for low in 0.07, 0.2:
        probs = np.array([low, round(1 - low, 2)], dtype)
        settings = "sweep=quick", "metrics=aurc", f"data.target={target}"
        assert value(evaluate(*settings, probs=probs, label=[0, 0]), "aurc") == 0.5


@pytest.mark.parametrize("unknown", [None, -100])
def test_a_missing_label_is_no_class(unknown):
    columns = {"confidence": [0.7] * 4, "correct": [1, 0, 1, 1], "label": [unknown] * 3 + [1]}
    with pytest.raises(InputError, match="every row's true class"):
        evaluate("metrics=majority_accuracy", **columns)


@pytest.mark.parametrize(
    ("sweep", "name"), [("metrics", "classwise_ece"), ("calibrators", "vector")]
)
def test_a_preset_goes_without_what_a_confidence_cannot_give(sweep, name):
    results = evaluate(f"sweep={sweep}", confidence=[0.6, 0.8] * 50, correct=[1, 1, 0, 1, 0] * 20)
    assert not warnings_of(results)
    assert name not in {*results.metrics["metric"], *results.metrics["calibrator"]}
