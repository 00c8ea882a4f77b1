"""The calibrator best, and comparisons between any two calibrators."""

import json

import numpy as np
import polars as pl
import pytest
import torch
from polars.testing import assert_frame_equal

import calsweep
from calsweep import InputError
from helpers import evaluate, overconfident, stated, value

ROWS = 1200
LOGITS, LABELS = overconfident(ROWS, 3, dtype=np.float64)
BIASED = LOGITS + np.array([4, 0, 0])
SPLIT = np.where(np.arange(ROWS) < 700, "val", "test")
SOME = "calibrators=[none,temperature,vector,platt,best]"


def choices(results, **where):
    fits = results.calibrators.filter(calibrator="best", **where)
    return [json.loads(text)["choice"] for text in fits["parameters"]]


def figures(results, calibrator, **where):
    rows = results.metrics.filter(pl.col("metric") != "temperature", calibrator=calibrator, **where)
    return rows.drop("calibrator")


def test_each_model_gets_the_figures_of_its_own_choice(command):
    columns = {
        "logits": np.r_[LOGITS, BIASED],
        "label": np.tile(LABELS, 2),
        "split": np.tile(SPLIT, 2),
    }
    frame = pl.DataFrame(columns | {"model": np.repeat(["even", "biased"], ROWS)})
    frame.write_parquet("e.parquet")
    more = "metrics=[ece,nll,accuracy,auroc,entropy,classwise_ece]"
    results = calsweep.run("e.parquet", "fits", [SOME, "data.by=model", more])
    assert command("apply", "fits", "e.parquet", "-o", "best.parquet")[0] == 0
    for model, choice in ("even", "temperature"), ("biased", "vector"):
        assert choices(results, model=model) == [choice]
        assert_frame_equal(*(figures(results, one, model=model) for one in ("best", choice)))
        command("apply", "fits", "e.parquet", "-o", "own.parquet", "--calibrator", choice)
        ours, theirs = (
            pl.read_parquet(f"{one}.parquet").filter(model=model) for one in ("best", "own")
        )
        assert_frame_equal(ours, theirs)
        modules = (calsweep.calibrator(results, one, model=model) for one in ("best", choice))
        torch.testing.assert_close(*(module(torch.from_numpy(LOGITS)) for module in modules))


def test_it_records_each_candidates_held_out_nll():
    results = evaluate("calibrators=best", logits=BIASED, label=LABELS, split=SPLIT)
    (text,) = results.calibrators["parameters"]
    record = json.loads(text)
    losses = record["held_out_nll"]
    assert {"none", "temperature", "matrix", "dirichlet", "isotonic"} < losses.keys()
    assert record["choice"] == min(losses, key=losses.get) != "temperature"
    as_it_is = evaluate("calibrators=none", logits=BIASED[:700], label=LABELS[:700])
    assert losses["none"] == pytest.approx(value(as_it_is, "nll"))


@pytest.mark.parametrize("is_cross_fitted", [False, True])
def test_no_evaluated_row_has_a_say_in_what_scores_it(is_cross_fitted):
    fold = np.arange(ROWS) // 400
    columns = {"fold": fold} if is_cross_fitted else {"split": np.where(fold == 2, "test", "val")}
    settings = [SOME, "split.fold_column=fold"] if is_cross_fitted else [SOME]
    records = []
    for labels in LABELS, np.where(fold == 2, 0, LABELS):
        fits = evaluate(*settings, logits=LOGITS, label=labels, **columns).calibrators
        records.append([json.loads(one) for one in fits.filter(calibrator="best")["parameters"]])
    assert records[0][-1]["held_out_nll"] == pytest.approx(records[1][-1]["held_out_nll"], 1e-5)
    assert records[0][-1]["choice"] == records[1][-1]["choice"] == "temperature"
    assert (records[1][0]["choice"] == "vector") == is_cross_fitted


def test_a_curve_that_it_chooses_is_never_certain():
    rng = np.random.default_rng(0)
    confidence = rng.uniform(0.5, 1, 6000)
    correct = rng.random(6000) < np.select([confidence < 0.6, confidence < 0.95], [0.1, 0.6], 1)
    correct[-1], confidence[-1] = False, 0.99
    split = np.where(np.arange(6000) < 5000, "val", "test")
    results = evaluate(
        "calibrators=[temperature,isotonic,best]",
        confidence=confidence,
        correct=correct,
        split=split,
    )
    assert choices(results) == ["isotonic"]
    assert value(results, "nll", calibrator="isotonic") == np.inf
    assert value(results, "nll", calibrator="best") < value(
        results, "nll", calibrator="temperature"
    )


def test_an_uncertainty_has_its_curves_to_choose_from():
    rows = stated(400)
    results = evaluate(
        "data.uncertainty=u", "calibrators=best", u=-rows["confidence"], correct=rows["correct"]
    )
    assert json.loads(results.calibrators["parameters"][0])["held_out_nll"].keys() == {
        "platt",
        "isotonic",
    }


def test_conformal_sets_under_it():
    settings = "calibrators=[temperature,vector,best]", "studies=conformal", "metrics=nll"
    results = evaluate(*settings, logits=BIASED, label=LABELS, split=SPLIT)
    assert_frame_equal(figures(results, "best"), figures(results, "vector"))


def test_too_few_fit_rows():
    with pytest.raises(InputError, match="best needs 20 fit rows to choose by, and has 12"):
        evaluate("calibrators=best", logits=LOGITS[:12], label=LABELS[:12])
    with pytest.raises(InputError, match="best cross-validates within the fit rows"):
        evaluate("calibrators=best", "data.id=u", logits=LOGITS, label=LABELS, split=SPLIT, u=SPLIT)


@pytest.mark.parametrize("other", ["temperature", "platt", "fixed"])
def test_calibrators_are_compared_with_any_one(other, command):
    pl.DataFrame({"logits": BIASED, "label": LABELS}).write_parquet("e.parquet")
    settings = "calibrators=[none,vector]", "temperatures=2", f"compare.calibrator={other}"
    status, printed, _ = command("run", "e.parquet", "-o", "fits", *settings)
    results = calsweep.load("fits")
    assert (status, set(results.comparisons["baseline"])) == (0, {other})
    assert f"Difference from {other}" in printed
    for paired in results.comparisons.filter(pl.col("metric").is_in(["nll", "ece"])).to_dicts():
        ours, theirs = (
            value(results, paired["metric"], calibrator=one)
            for one in (paired["calibrator"], other)
        )
        assert paired["ci_low"] < paired["value"] == pytest.approx(ours - theirs)
    assert results.comparisons.filter(metric="nll", calibrator="vector")["verdict"][0] == "better"
    assert f"from {other}" in calsweep.plot(results, "differences").get_xlabel()


def test_a_comparison_that_cannot_be_made():
    with pytest.raises(InputError, match=r"Leave it out of `compare\.calibrator`"):
        evaluate("compare.calibrator=vector", **stated(50))
    with pytest.raises(InputError, match=r"have one value, for compare\.calibrator=fixed"):
        evaluate("compare.calibrator=fixed", "temperatures=[2,3]", **stated(50))
