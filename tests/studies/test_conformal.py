import json
import math

import numpy as np
import polars as pl
import pytest
from scipy.special import softmax

import calsweep
from calsweep import InputError
from helpers import covers, evaluate, overconfident, row, rule, stated, value, verdicts, warnings_of
from speed.conformal_speed import mapies

STUDY = "sweep=conformal"
LOGITS, LABELS = overconfident(12_000, 8, dtype=np.float64)
PROBS, IS_FIT = softmax(LOGITS, axis=1), np.arange(12_000) < 5999
COLUMNS = {"logits": LOGITS, "label": LABELS, "split": np.where(IS_FIT, "val", "test")}


def thresholds(results, calibrator="none"):
    fits = results.calibrators.filter(pl.col("held_out_fold").is_null(), calibrator=calibrator)
    return json.loads(fits["parameters"].item())["thresholds"]


def as_matrix(sets):
    return np.array([np.isin(np.arange(8), members) for members in sets.to_list()])


@pytest.fixture
def applied(write, run, command):
    results = run(write(**COLUMNS), STUDY)
    words = "apply", results.path, "preds.parquet", "-o", "sets.parquet", "--calibrator", "none"
    assert command(*map(str, words))[0] == 0
    return results, pl.read_parquet("sets.parquet").filter(split="test")


def test_lac_has_mapies_threshold_and_sets(applied):
    results, written = applied
    threshold, sets = mapies("lac", PROBS, LABELS, IS_FIT.sum())
    scores = np.sort(1 - PROBS[IS_FIT, LABELS[IS_FIT]])
    ours = thresholds(results)["lac"]["0.1"]
    assert ours == pytest.approx(scores[math.ceil(6000 * 0.9) - 1], abs=1e-12)
    assert ours == pytest.approx(threshold, abs=1e-12)
    np.testing.assert_array_equal(as_matrix(written["lac_set_0.1"]), sets)


def test_aps_has_mapies_but_for_its_random_shares(applied):
    results, written = applied
    threshold, sets = mapies("aps", PROBS, LABELS, IS_FIT.sum())
    assert thresholds(results)["aps"]["0.1"] == pytest.approx(threshold, abs=0.003)
    ours = as_matrix(written["aps_set_0.1"])
    assert (ours != sets).sum(axis=1).max() <= 2
    assert ours.sum(axis=1).mean() == pytest.approx(sets.sum(axis=1).mean(), rel=0.03)


def test_apply_writes_the_sets_that_were_measured(applied, command):
    results, _ = applied
    for calibrator, choice in ("none", ["--calibrator", "none"]), ("temperature", []):
        command("apply", str(results.path), "preds.parquet", "-o", f"{calibrator}.parquet", *choice)
        written = pl.read_parquet(f"{calibrator}.parquet").filter(split="test")
        for method in "lac", "aps":
            sets = written[f"{method}_set_0.1"]
            holds = as_matrix(sets)[np.arange(len(sets)), written["label"].to_numpy()]
            seen = {"set_size": sets.list.len(), "coverage": holds}
            for name, values in seen.items():
                found = row(results, f"{method}_{name}", calibrator=calibrator, param=0.1)
                assert found["value"] == pytest.approx(values.mean())
                assert found["ci_low"] < found["value"] < found["ci_high"]


@pytest.mark.parametrize("settings", [[], ["split.column=null"], ["data={id:unit,weight:w}"]])
def test_every_alpha_and_calibrator_covers_as_promised(settings):
    more = {"unit": np.arange(12_000) // 3, "w": np.random.default_rng(0).uniform(1, 3, 12_000)}
    own = "conformal.alphas=[0.05,0.3]", "calibrators=[none,temperature,vector]", "temperatures=3"
    found = evaluate(STUDY, *own, *settings, **COLUMNS, **more).metrics
    coverage = found.filter(pl.col("metric").str.ends_with("coverage"))
    assert len(coverage) == 2 * 2 * 4
    np.testing.assert_allclose(coverage["value"], 1 - coverage["param"], atol=0.025)


def test_weights_move_the_threshold_as_repeats_do():
    weights = np.where(LOGITS.argmax(axis=1) == LABELS, 1, 4)
    repeated = {name: column.repeat(weights, axis=0) for name, column in COLUMNS.items()}
    weighted, plain = (
        evaluate(STUDY, "data.weight=w", **COLUMNS, w=weights),
        evaluate(STUDY, **repeated),
    )
    assert value(weighted, "lac_set_size") == pytest.approx(value(plain, "lac_set_size"), abs=0.01)
    assert value(weighted, "lac_set_size") > 1.2 * value(evaluate(STUDY, **COLUMNS), "lac_set_size")


def test_a_slice_can_fail_where_the_whole_covers():
    is_hard = np.arange(12_000) % 10 == 0
    columns = COLUMNS | {"label": np.where(is_hard, np.roll(LABELS, 1), LABELS), "hard": is_hard}
    results = evaluate(STUDY, "slices=hard", rule("metric:lac_coverage,min:0.85"), **columns)
    assert covers(results, "lac_coverage", 0.9)
    assert verdicts(results) == {"all": "pass", "false": "pass", "true": "fail"}


def test_each_model_has_thresholds_of_its_own():
    both = {name: np.concatenate([column, column]) for name, column in COLUMNS.items()}
    both["logits"][12_000:] *= 0.25
    settings = STUDY, "data.by=model", "compare.baseline=a", "calibrators=none"
    results = evaluate(*settings, **both, model=np.repeat(["a", "b"], 12_000))
    assert all(covers(results, "lac_coverage", 0.9, model=model) for model in "ab")
    assert results.calibrators["parameters"].n_unique() == 2
    assert "lac_set_size" in results.comparisons["metric"]


@pytest.mark.parametrize(("fit_rows", "is_full"), [(8, True), (9, False)])
def test_too_few_fit_rows_give_every_class(fit_rows, is_full):
    split = np.where(np.arange(100) < fit_rows, "val", "test")
    results = evaluate(STUDY, logits=LOGITS[:100], label=LABELS[:100], split=split)
    assert (value(results, "lac_set_size") == value(results, "aps_set_size") == 8) == is_full
    assert (thresholds(results)["lac"]["0.1"] is None) == is_full
    assert ("a threshold needs 9 fit rows" in warnings_of(results)) == is_full


def test_a_full_set_has_only_its_rows_classes():
    split = ["val"] * 3 + ["test"] * 2
    logits = [[0.0, 1.0]] * 4 + [[0.0, 1.0, 2.0, 3.0]]
    results = evaluate(STUDY, "calibrators=none", logits=logits, label=[0] * 5, split=split)
    assert value(results, "lac_set_size") == value(results, "aps_set_size") == 3


def test_a_binary_score_has_two_classes():
    rng = np.random.default_rng(0)
    chance = rng.random(4000)
    scalar, vector = (
        evaluate(STUDY, "calibrators=none", probs=probs, label=label)
        for label in [rng.random(4000) < chance]
        for probs in (chance, np.stack([1 - chance, chance], 1))
    )
    for metric in "lac_set_size", "aps_set_size", "aps_coverage":
        assert value(scalar, metric) == pytest.approx(value(vector, metric))


def test_an_accumulator_keeps_every_class():
    logits, labels = overconfident(400, 300)
    meter = calsweep.Accumulator([STUDY])
    for start in 0, 200:
        meter.update(logits[start : start + 200], labels[start : start + 200])
    expected = value(evaluate(STUDY, logits=logits, label=labels), "aps_set_size")
    assert value(meter.compute(), "aps_set_size") == pytest.approx(expected)


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("conformal.alphas=[0.1,1]", "values between 0 and 1"),
        ("conformal.methods=raps", "be lac, aps or both"),
        (STUDY, "needs every class's probability, and .* is only a confidence"),
    ],
)
def test_refused(setting, message):
    with pytest.raises(InputError, match=message):
        evaluate("studies=conformal", setting, **stated(50))
