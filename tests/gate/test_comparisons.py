import itertools
from functools import partial

import numpy as np
import polars as pl
import pytest
import scipy.stats
from polars.testing import assert_frame_equal
from scipy import stats

import calsweep
import reference
from calsweep import InputError
from calsweep.engine import pipeline
from common.trials import simulate
from helpers import evaluate, overconfident, stated, value, warnings_of, width
from simulations import calibrator_power

ROWS = 3000
GOOD, LABELS = overconfident(ROWS, temperature=1, dtype=np.float64)
SHARP = GOOD * 1.5
IDS, TOPIC = np.array([f"q{number}" for number in range(ROWS)]), np.arange(ROWS) % 2
FIGURE = ["calibrator", "slice", "metric", "n", "value", "ci_low", "ci_high", "stderr", "verdict"]


def model(logits, rows=slice(None), **more):
    columns = {"logits": logits, "label": LABELS, "id": IDS, "topic": TOPIC, **more}
    return {name: column[rows] for name, column in columns.items()}


def together(**models):
    names = [name for name, columns in models.items() for _ in columns["id"]]
    first = next(iter(models.values()))
    return {"model": names} | {
        key: np.concatenate([each[key] for each in models.values()]) for key in first
    }


def difference(results, metric, **where):
    where = {"calibrator": "none", "compared": "model", "slice": "all", **where}
    (found,) = results.comparisons.filter(metric=metric, **where).to_dicts()
    return found


def test_did_scaling_help():
    results = evaluate("temperatures=1", **model(SHARP))
    for metric, verdict in {
        "ece": "better",
        "nll": "better",
        "accuracy": "inconclusive",
        "gap": None,
    }.items():
        found = difference(results, metric, calibrator="temperature", compared="calibrator")
        after, before = (
            value(results, metric, calibrator=each) for each in ("temperature", "none")
        )
        assert (found["value"], found["verdict"]) == (pytest.approx(after - before), verdict)
        assert (found["baseline"], found["n"]) == ("none", ROWS)
    same = results.comparisons.filter(calibrator="fixed")
    assert (set(same["value"]), set(same["verdict"])) == ({0}, {"inconclusive", None})
    assert evaluate("calibrators=temperature", **model(SHARP)).comparisons.is_empty()


def test_pairing_is_what_makes_the_interval_narrow():
    results = evaluate(
        "data.by=model", "compare.baseline=good", **together(good=model(GOOD), sharp=model(SHARP))
    )
    found = difference(results, "brier")
    by_row = reference.scores(SHARP, LABELS)["brier"] - reference.scores(GOOD, LABELS)["brier"]
    assert (found["model"], found["baseline"], found["verdict"]) == ("sharp", "good", "worse")
    assert (found["value"], found["stderr"]) == (
        pytest.approx(by_row.mean()),
        pytest.approx(stats.sem(by_row), rel=0.08),
    )
    assert found["ci_high"] - found["ci_low"] < 0.4 * width(results, "brier", model="good")


@pytest.mark.parametrize(
    "baseline", ["good", "m/good.parquet", "./m/../m/good.parquet", "outside.parquet"]
)
def test_a_file_each_is_as_one_file(baseline, write, run, monkeypatch):
    """Rows are in other orders, and each model has its own fit source."""
    order, words = np.random.default_rng(0).permutation(ROWS), ["data.id=id", "slices=topic"]
    models = {"good": model(GOOD, order), "sharp": model(SHARP), "flat": model(GOOD / 2)}
    for name, columns in models.items():
        write(f"m/{name}.parquet", **columns)
    write("outside.parquet", **models["good"])
    fit_path = []
    if baseline != "outside.parquet":
        fits = {
            name: {key: own[:500] for key, own in columns.items()}
            for name, columns in models.items()
        }
        for name, columns in {**fits, "all": together(**fits)}.items():
            write(f"val/{name}.parquet", **columns)
        fit_path = ["split.fit_path=val/{model}.parquet"]
    shared = evaluate(
        *words,
        "data.by=model",
        "compare.baseline=good",
        *(each.format(model="all") for each in fit_path),
        **together(**models),
    )
    scored, score = [], pipeline.summarise
    monkeypatch.setattr(pipeline, "summarise", lambda *given: scored.append(given) or score(*given))
    apart = run("m/{model}.parquet", *words, *fit_path, f"compare.baseline={baseline}")
    assert len(scored) == 4
    frames = (
        each.comparisons.filter(pl.col("model") != "good", compared="model")
        .select("model", *FIGURE)
        .sort("model", maintain_order=True)
        for each in (shared, apart)
    )
    first = next(frames)
    assert len(first) == 2 * 3 * 2 * 6
    assert_frame_equal(first, next(frames), abs_tol=1e-7)


def test_a_changed_baseline_is_a_changed_input(write, command):
    words = "run", write("b.parquet", **model(SHARP)), "-o", "out", "compare.baseline=a.parquet"
    for logits, totals in (GOOD, "1 job done"), (None, "1 skipped"), (GOOD * 3, "1 job done"):
        if logits is not None:
            write("a.parquet", **model(logits))
        out = command(*words)[1]
        assert totals in out
    found = difference(calsweep.load("out"), "ece")
    assert f"{found['value']:+.4f} [{found['ci_low']:+.4f}, {found['ci_high']:+.4f}] better" in out


def test_only_shared_units_are_compared():
    words = "data={by:model,id:id}", "compare.baseline=a", "slices=topic", "calibrators=none"
    words += ("metrics=[ece,auroc,classwise_ece]",)
    partly = evaluate(
        *words, **together(a=model(GOOD, slice(2000)), b=model(SHARP, slice(500, None)))
    )
    cut = evaluate(
        *words, **together(a=model(GOOD, slice(500, 2000)), b=model(SHARP, slice(500, 2000)))
    )
    whole = cut.comparisons.filter(pl.col("metric") != "classwise_ece")
    assert_frame_equal(partly.comparisons.drop("verdict"), whole.drop("verdict"))
    assert "better" not in partly.comparisons.filter(slice="all")["verdict"]
    assert "on the 1,500 units that both have" in warnings_of(partly)


def test_one_column_of_several_names_the_baseline():
    parts = {"a": model(GOOD, slice(400)), "b": model(SHARP, slice(400))}
    columns = together(**parts) | {"step": np.repeat([1.0, 2.5], 400)}
    for by, baseline, expected in [
        ("[topic,model]", "a", [(0, "b", "0,a"), (1, "b", "1,a")]),
        ("[topic,step]", "2.50", [(0, 1.0, "0,2.5"), (1, 1.0, "1,2.5")]),
        ("[step,model]", "[1,a]", [(2.5, "b", "1,a")]),
    ]:
        results = evaluate(
            f"data={{by:{by},id:id}}", f"compare.baseline={baseline}", "sweep=quick", **columns
        )
        found = results.comparisons.filter(metric="ece")
        assert found.select(*found.columns[2:4], "baseline").rows() == expected


SHUFFLED = np.random.default_rng(0).permutation(ROWS)


@pytest.mark.parametrize(
    ("other", "overrides", "words"),
    [
        (
            model(SHARP, SHUFFLED),
            ["data.id=null"],
            r"by position .* labels differ in [\d,]+ pairs, first at row",
        ),
        (model(SHARP, label=LABELS[::-1]), ["data.id=id"], "by data.id .* labels differ"),
        (model(SHARP, id=np.char.upper(IDS)), ["data.id=id"], "none in common"),
        (model(SHARP), ["compare.baseline=bb"], "Did you mean 'b'.* 'a', 'b'"),
        (model(SHARP), ["compare.baseline=[a,b]"], "one value for each column"),
        (
            model(SHARP),
            ["compare.baseline=gone.parquet"],
            "compare.baseline: gone.parquet: no such",
        ),
    ],
)
def test_refused(other, overrides, words):
    with pytest.raises(InputError, match=words):
        evaluate(
            "data.by=model", "compare.baseline=a", *overrides, **together(a=model(GOOD), b=other)
        )


def test_confidences_pair_by_their_labels_where_they_have_any(write, run):
    stated = {"confidence": [0.9, 0.6, 0.7], "correct": [1, 0, 1]}
    write("a.parquet", **stated, label=list("xyz"))
    words = "compare.baseline=a.parquet", "sweep=quick"
    assert not warnings_of(run(write(**stated), *words))
    assert not warnings_of(run(write(**stated | {"correct": [0, 0, 1]}, label=list("xyz")), *words))
    for columns, message in [
        (stated | {"label": list("xzy")}, "labels differ in 2 pairs, first at row 1"),
        ({"confidence": [0.5], "correct": [1]}, "differ in number"),
        (model(GOOD), "scored differently"),
    ]:
        with pytest.raises(InputError, match=message):
            run(write(**columns), *words)


BY_MODEL = "data={by:model,id:id}", "compare.baseline=a", "calibrators=none"


def test_slices_that_differ_by_model_are_compared_on_what_they_share():
    is_right = GOOD.argmax(axis=1) == LABELS
    both = together(a=model(GOOD), b=model(GOOD, topic=is_right.astype(int)))
    results = evaluate(*BY_MODEL, "slices=topic", **both)
    found = difference(results, "accuracy", slice="1")
    assert (found["value"], found["n"]) == (0, (is_right & (TOPIC == 1)).sum())
    assert warnings_of(results).count("different slices of topic") == 1


def test_units_with_other_rows_or_weights_are_pointed_out():
    ones, clusters = np.ones(ROWS), np.arange(ROWS) // 10
    a = model(GOOD, id=clusters, w=ones)
    others = {
        "1 unit": model(GOOD, slice(1, None), id=clusters, w=ones),
        "300 units": model(GOOD, id=clusters, w=ones + TOPIC),
    }
    for count, b in others.items():
        results = evaluate(*BY_MODEL, "data.weight=w", **together(a=a, b=b))
        assert f"other rows or weights in {count}." in warnings_of(results)
    alike = evaluate(*BY_MODEL, "data.weight=w", **together(a=a, b=a))
    assert "other rows" not in warnings_of(alike)


def test_whole_floats_pair_with_integers(write, run):
    for name, kind in ("a", int), ("b", float):
        keys = {"id": np.arange(ROWS).astype(kind), "label": LABELS.astype(kind)}
        write(f"{name}.parquet", confidence=np.full(ROWS, 0.6), correct=TOPIC, **keys)
    results = run("{model}.parquet", "data.id=id", "compare.baseline=a")
    assert difference(results, "ece")["n"] == ROWS


@pytest.mark.parametrize("levels", [[0.8], [0.7, 0.8, 0.9]], ids=str)
@pytest.mark.parametrize("role", ["confidence", "probs"])
def test_cross_fitting_does_not_rank_folds_against_their_outcomes(role, levels):
    rng = np.random.default_rng(0)
    stated = rng.choice(levels, ROWS)
    outcome = rng.random(ROWS) < stated - 0.05
    columns = {role: stated, "correct": outcome, "label": outcome}
    results = evaluate("metrics=[auroc,aurc,augrc]", "calibrators=[none,temperature]", **columns)
    assert results.comparisons.select("value", "verdict").rows() == [(0, "inconclusive")] * 3


@pytest.mark.parametrize("fit", ["held out", "cross-fitted"])
def test_a_small_fall_in_ece_is_found(fit):
    found = calibrator_power.falls("too high, from 0.5", fit, "plain", trials=40)
    assert found["found"] >= 70
    assert found["covered"] >= 92


@pytest.mark.parametrize("calibrator", ["temperature", "platt", "isotonic", "histogram", "beta"])
def test_no_calibrator_is_found_to_mend_what_is_calibrated(calibrator):
    model = calibrator_power.MODELS["calibrated"]
    draw = partial(calibrator_power.predictions, model=model, rows=500)
    found = simulate(draw, [f"calibrators=[none,{calibrator}]"], 20, "comparisons")
    assert len(found.filter(metric="ece", verdict="better")) <= 1 < len(found)


def test_a_difference_in_ece_covers_where_one_bin_has_all_rows_and_an_unclear_sign():
    rows, trials, accuracy, softened = 2000, 100, 0.68, 1 / (1 + 9 ** (-1 / 3))
    right = scipy.stats.binom.ppf((np.arange(trials) + 0.5) / trials, rows, accuracy)
    correct = np.random.default_rng(0).permuted(np.arange(rows) < right[:, None], axis=1).ravel()
    settings = "calibrators=none", "temperatures=3", "metrics=ece", "data.by=trial"
    columns = {"confidence": np.full(len(correct), 0.9), "trial": np.arange(len(correct)) // rows}
    found = evaluate(*settings, correct=correct, **columns).comparisons
    truth = (accuracy - softened) - (0.9 - accuracy)
    assert ((found["ci_low"] <= truth) & (truth <= found["ci_high"])).mean() >= 0.93
    assert set(found["verdict"]) == {"better"}


def test_a_baseline_that_fits_two_captures(write, command):
    for seed, epoch in itertools.product("01", ("1", "2", "003", "000")):
        write(f"s{seed}_e{epoch}.parquet", **stated(40))
    words = "run", "s{seed}_e{epoch}.parquet", "calibrators=none"
    status, _, err = command(*words, "compare.baseline=1")
    assert (status, "fits epoch=1 and seed=1. To choose" in err) == (2, True)
    status, _, err = command(*words, "compare.baseline=0")
    assert (status, "fits epoch=000 and seed=0. To choose" in err) == (2, True)
    status, _, err = command(*words, "compare.baseline=s{seed}_e1.parquet")
    assert (status, "fits" in err) == (0, False)
