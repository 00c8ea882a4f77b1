"""The study ood, and that rows from outside count nowhere else."""

import numpy as np
import polars as pl
import pytest
import torch
from polars.testing import assert_frame_equal
from scipy.special import entr, logsumexp, softmax
from sklearn.metrics import average_precision_score, roc_auc_score, roc_curve

import calsweep
from calsweep import InputError
from helpers import assert_same, overconfident, row, rule, value, verdicts, warnings_of
from ranks import on_ranks

INSIDE, OUTSIDE = 600, 300
FIGURES = "ood_auroc", "ood_fpr95", "ood_aupr"
OOD, PLAIN = ("studies=ood", "bootstrap.resamples=100"), "calibrators=none"


def mixed(seed=0, near=0.6):
    """Rows inside, and then those of two sources outside, whose logits are smaller."""
    logits, labels = overconfident(INSIDE + OUTSIDE, seed=0, dtype=np.float64)
    logits += np.random.default_rng(seed).normal(0, 0.5, logits.shape)
    source = np.repeat(["own", "near", "far"], [INSIDE, OUTSIDE // 2, OUTSIDE // 2])
    logits *= np.select([source == "near", source == "far"], [near, 0.15], 1)[:, None]
    frame = pl.DataFrame({"logits": logits, "label": labels, "source": source})
    number, is_outside = pl.int_range(pl.len()), pl.col("source") != "own"
    return frame.with_columns(
        ood=is_outside,
        label=pl.when(~is_outside).then("label"),
        site=number % 2,
        w=1.0 + number % 3,
    )


FRAME = mixed()
LOGITS, IS_INSIDE = FRAME["logits"].to_numpy(), ~FRAME["ood"].to_numpy()
SCORES = {
    "confidence": softmax(LOGITS, axis=1).max(axis=1),
    "entropy": -entr(softmax(LOGITS, axis=1)).sum(axis=1),
    "energy": logsumexp(LOGITS, axis=1),
}


def studied(frame, *settings):
    return calsweep.evaluate(data=frame, overrides=[*OOD, *settings])


def figures(results, **where):
    return [value(results, name, **where) for name in FIGURES]


def expected(scores, chosen=slice(None), weights=None):
    given, weighted = (IS_INSIDE[chosen], scores[chosen]), {"sample_weight": weights}
    false, true, _ = roc_curve(*given, drop_intermediate=False, **weighted)
    fpr = false[np.argmax(true >= 0.95 - 1e-12)]
    areas = roc_auc_score(*given, **weighted), average_precision_score(*given, **weighted)
    return pytest.approx([areas[0], fpr, areas[1]])


@pytest.mark.parametrize("score", SCORES)
@pytest.mark.parametrize("weights", [None, "w"])
def test_figures_are_those_of_scikit_learn(score, weights):
    results = studied(FRAME, f"ood.score={score}", f"data.weight={weights or 'null'}")
    assert figures(results) == expected(SCORES[score], weights=weights and FRAME["w"])
    for found in (row(results, name) for name in FIGURES):
        assert found["ci_low"] < found["value"] < found["ci_high"]


def test_and_those_of_torchmetrics():
    classification = pytest.importorskip("torchmetrics.functional.classification")
    given = torch.from_numpy(SCORES["confidence"]), torch.from_numpy(IS_INSIDE).long()
    specificity, _ = classification.binary_specificity_at_sensitivity(*given, 0.95 - 1e-6)
    areas = classification.binary_auroc(*given), classification.binary_average_precision(*given)
    assert figures(studied(FRAME)) == pytest.approx(
        torch.stack([areas[0], 1 - specificity, areas[1]]).tolist(), 1e-6
    )


def test_a_calibrator_changes_the_score():
    scores = softmax(LOGITS / 4, axis=1).max(axis=1)
    assert figures(studied(FRAME, "temperatures=4"), calibrator="fixed") == expected(scores)


def test_a_score_of_ones_own_with_ties():
    scores = SCORES["energy"].round()
    frame = FRAME.with_columns(distance=-scores, correct=pl.col("label") > 0)
    assert figures(studied(frame, "data.ood_score=distance")) == expected(scores)
    alone = frame.drop("logits", "label")
    assert figures(studied(alone, "data.uncertainty=distance", "ood.score=energy")) == expected(
        scores
    )


def test_a_binary_score_is_as_sure_as_its_likelier_class():
    frame = FRAME.with_columns(logits=LOGITS[:, 0], label=pl.col("label") == 0)
    assert figures(studied(frame)) == expected(np.abs(LOGITS[:, 0]))


def test_an_ensembles_mutual_information():
    members = np.stack([LOGITS, mixed(1)["logits"].to_numpy()], axis=1)
    chances = softmax(members, axis=2)
    information = entr(chances.mean(1)).sum(1) - entr(chances).sum(2).mean(1)
    settings = "data.members=true", "ood.score=mutual_information"
    assert figures(studied(FRAME.with_columns(logits=members), *settings)) == expected(-information)


@pytest.mark.parametrize("label", [None, -100, -1, 99, 2])
@pytest.mark.parametrize("study", ["ood,", ""])
def test_rows_from_outside_are_in_no_other_figure_or_fit(label, study):
    settings = [f"studies=[{study}tail,conformal]", "calibrators=[none,temperature,vector]"]
    settings += "gate.epsilon=0.05", "slices=site", "slice_bins.w=2", "bootstrap.resamples=100"
    frame = FRAME.with_columns(
        pl.col("label").fill_null(pl.lit(label)), pl.col("w") + 9 * pl.col("ood")
    )
    ours = calsweep.evaluate(data=frame, overrides=[*settings, "data.ood=ood"])
    settings[0] = "studies=[tail,conformal]"
    theirs = calsweep.evaluate(data=FRAME[:INSIDE], overrides=settings)
    for table in "metrics", "gates", "bins", "calibrators":
        first, second = (getattr(one, table).drop("job") for one in (ours, theirs))
        first = first.filter(~pl.col("metric").is_in(FIGURES)) if table == "metrics" else first
        assert_frame_equal(first, second)


def test_labels_that_are_words_and_a_split():
    words = pl.col("label").replace_strict(range(5), [*"abcde"], default="unknown")
    split = (
        pl.when(pl.col("site") == 0)
        .then(pl.lit("val"))
        .when(pl.col("source") != "far")
        .then(pl.lit("test"))
    )
    frame = FRAME.with_columns(label=words, split=split)
    results = studied(frame, "data.classes=[a,b,c,d,e]")
    assert figures(results) == expected(SCORES["confidence"], FRAME["site"].to_numpy() == 1)
    assert results.jobs["rows_fitted"][0] == INSIDE // 2


def test_a_file_of_labels_need_not_list_them(run):
    frame = FRAME.with_row_index("id")
    frame.drop("label").write_parquet("preds.parquet")
    frame[:INSIDE].select("id", "label").write_parquet("labels.parquet")
    results = run("preds.parquet", *OOD, "data.labels_path=labels.parquet")
    assert figures(results) == expected(SCORES["confidence"])
    assert "no label" not in warnings_of(results)


def test_slices_of_a_source_or_with_both_sides():
    results = studied(
        FRAME.with_columns(site=pl.when(pl.int_range(900) < 9).then(7).otherwise("site")),
        "slices=[source,site]",
        PLAIN,
    )
    source, site = FRAME["source"].to_numpy(), FRAME["site"].to_numpy()
    for name in "near", "far":
        assert figures(results, slice=name) == expected(
            SCORES["confidence"], IS_INSIDE | (source == name)
        )
    assert figures(results, slice="1") == expected(
        SCORES["confidence"], (site == 1) & (np.arange(900) >= 9)
    )
    assert figures(results, slice="7") == [None] * 3
    assert results.metrics.filter(slice="own", metric="ood_auroc").is_empty()
    assert set(results.metrics.filter(slice="far")["metric"]) == set(FIGURES)


def test_the_gate_judges_each_source():
    rules = "gate.rules=[{metric:ood_auroc,min:0.8},{metric:accuracy,min:0.3}]"
    results = studied(FRAME, "slices=source", rules, PLAIN)
    assert verdicts(results, metric="ood_auroc") == {
        "all": "inconclusive",
        "far": "pass",
        "near": "fail",
    }
    assert verdicts(results, metric="accuracy") == {"all": "pass", "own": "pass"}


def two_models(new):
    return pl.concat(
        one.with_columns(model=pl.lit(name))
        for name, one in {"old": FRAME.with_row_index("id"), "new": new}.items()
    )


@pytest.mark.parametrize("is_one_file", [True, False])
def test_models_are_paired(is_one_file, run):
    frame = two_models(mixed(1, near=0.9).with_row_index("id"))
    for (name,), own in frame.partition_by("model", as_dict=True).items():
        own.drop("model").write_parquet(f"{name}.parquet")
    settings = (
        *OOD,
        PLAIN,
        "slices=source",
        "compare.baseline=old",
        rule("metric:ood_auroc,worse_by:0.03"),
    )
    results = (
        studied(frame, *settings, "data.by=model")
        if is_one_file
        else run("{model}.parquet", *settings)
    )
    paired = results.comparisons.filter(metric="ood_auroc", slice="near").row(0, named=True)
    new, old = (row(results, "ood_auroc", slice="near", model=name) for name in ("new", "old"))
    assert paired["value"] == pytest.approx(new["value"] - old["value"])
    assert paired["verdict"] == "worse"
    assert paired["stderr"] < np.hypot(new["stderr"], old["stderr"]) * 0.8
    assert verdicts(results, model="new") == {"all": "fail", "near": "fail", "far": "pass"}


@pytest.mark.parametrize("bound", ["ood_auroc,min:0.85", "ood_fpr95,max:0.45", "ood_aupr,min:0.9"])
@pytest.mark.parametrize("how", ["invalid", "absent"])
def test_losing_the_hard_rows_passes_no_gate(how, bound):
    is_hard, whole = pl.col("source") == "near", FRAME.with_row_index("id")
    settings = rule(f"metric:{bound}"), "data.by=model", "data.invalid=drop", PLAIN
    easy = whole.filter(~is_hard)
    alone = studied(easy.with_columns(model=pl.lit("new")), *settings)
    assert verdicts(alone) == {"all": "pass"}
    lost = whole.with_columns(logits=pl.when(~is_hard).then("logits")) if how == "invalid" else easy
    assert verdicts(studied(two_models(lost), *settings), model="new") == {"all": "inconclusive"}


@pytest.mark.parametrize("has_ids", [True, False])
def test_a_source_that_a_model_lacks_is_inconclusive(has_ids):
    both = two_models(FRAME.with_row_index("id").filter(pl.col("source") != "near"))
    settings = rule("metric:ood_auroc,min:0.1,slices:source"), "slices=source", "data.by=model"
    results = studied(both if has_ids else both.drop("id"), *settings, PLAIN)
    assert verdicts(results, model="new") == {"far": "pass", "near": "inconclusive"}


@pytest.mark.parametrize("is_flat", [True, False])
def test_padding_is_no_row_from_outside(is_flat):
    logits, is_outside = LOGITS.reshape(90, 10, -1).copy(), ~IS_INSIDE[::10]
    labels = logits.argmax(axis=2)
    cut = calsweep.evaluate(logits[:, :5], labels[:, :5], [*OOD, PLAIN], data={"ood": is_outside})
    logits[:, 5:, 0], labels[:, 5:] = 20, -100
    if is_flat:
        logits, labels, is_outside = logits.reshape(900, -1), labels.ravel(), ~IS_INSIDE
    padded = calsweep.evaluate(logits, labels, [*OOD, PLAIN], data={"ood": is_outside})
    assert figures(padded) == pytest.approx(figures(cut))


def test_in_a_loop_on_ranks_and_in_a_csv_file(run):
    whole, meter = studied(FRAME, "slices=source"), calsweep.Accumulator([*OOD, "slices=source"])
    for batch in FRAME.iter_slices(250):
        meter.update(data=batch)
    assert_same(meter.compute(), whole)
    FRAME.write_parquet("e.parquet", row_group_size=200)
    FRAME.with_columns(logits=pl.Series([str(one) for one in LOGITS.tolist()])).write_csv("e.csv")
    assert_same(run("e.csv", *OOD, "slices=source"), whole, 1e-7)
    assert_same(on_ranks(2, "e.parquet", *OOD, "slices=source")[1], whole, 1e-7)


def test_on_a_gpu(gpu):
    settings = "ood.score=entropy", "bootstrap.buckets=16", "binning.bins=4", "metrics=entropy"
    assert_same(studied(FRAME[::4], *settings), studied(FRAME[::4], *settings, "device=cpu"), 1e-6)


LOGPROBS = FRAME.with_columns(logits=LOGITS - logsumexp(LOGITS, axis=1, keepdims=True))


@pytest.mark.parametrize(
    ("frame", "setting", "message"),
    [
        (FRAME[:INSIDE], PLAIN, "needs rows from outside, and column 'ood' marks none"),
        (FRAME[INSIDE:], PLAIN, "no rows are left to evaluate"),
        (FRAME.drop("ood"), PLAIN, "there is no column 'ood'.* Set data.ood"),
        (FRAME, "studies=[]", "the label is null. If column 'ood' marks"),
        (FRAME, "data.ood=source", "is not true, false, 0 or 1"),
        (FRAME, "ood.score=distance", "data.ood_score"),
        (FRAME, "ood.score=mutual_information", "data.members is not set"),
        (FRAME, "data.ood_score=label", "row 600.* the score is null"),
        (LOGPROBS, "ood.score=energy", "needs one model's raw logits"),
    ],
)
def test_what_is_refused(frame, setting, message):
    with pytest.raises(InputError, match=message):
        studied(frame, setting)
