import numpy as np
import polars as pl
import pytest

import calsweep
from calsweep import InputError
from calsweep.report.formats import as_markdown
from helpers import overconfident, rule, verdicts, warnings_of
from simulations import margin_errors
from simulations.margin_errors import Change

AGAINST = "data={by:release,id:id}", "compare.baseline=old", "calibrators=none"
WORSE, SAME = Change(0.06, 0.21, 0.05), Change(0.06, 0.06, 0)
IS_NEW = pl.col("release") == "new"


def releases(change, rows=6000, **more):
    return margin_errors.releases(np.random.default_rng(0), rows, change, **more)


def judged(frame, text, *settings):
    return calsweep.evaluate(data=frame, overrides=[*AGAINST, rule(text), *settings])


@pytest.mark.parametrize("metric", margin_errors.METRICS)
@pytest.mark.parametrize(("times", "verdict"), [(0.5, "fail"), (1, "inconclusive"), (2, "pass")])
def test_a_margin_beside_the_truth(metric, times, verdict):
    truth = margin_errors.worsening(WORSE)[metric]
    results = judged(releases(WORSE), f"metric:{metric},worse_by:{times * truth}")
    assert verdicts(results, release="old") == {"all": "pass"}
    (found,) = results.gates.filter(release="new").to_dicts()
    assert (found["verdict"], found["rule"]) == (verdict, "worse_by")
    assert found["ci_low"] < truth < found["ci_high"]


def test_a_signed_figure_is_worse_the_further_it_is_from_zero():
    for change, verdict in (Change(0.02, -0.15, 0), "fail"), (Change(-0.15, 0.02, 0), "pass"):
        results = judged(releases(change), "metric:gap,worse_by:0.05")
        assert verdicts(results, release="new") == {"all": verdict}


def test_noise_in_a_calibrated_baseline_earns_no_allowance():
    results = judged(releases(Change(0, 0.02, 0)), "metric:gap,worse_by:0.02")
    (paired,) = results.comparisons.filter(metric="gap").to_dicts()
    (found,) = results.gates.filter(release="new").to_dicts()
    assert found["ci_high"] == pytest.approx(paired["ci_high"])


@pytest.mark.parametrize(("change", "status"), [(WORSE, 3), (SAME, 0)])
def test_a_file_against_the_last_release(change, status, command):
    for (name,), own in releases(change).group_by("release"):
        own.write_parquet(f"{name}.parquet")
    words = "run", "new.parquet", "compare.baseline=old.parquet", "data.id=id"
    found, out, _ = command(*words, rule("metric:ece,worse_by:0.05"))
    assert (found, "worse by ≤ 0.05" in out) == (status, bool(status))


def test_one_slice_that_got_worse():
    is_spoilt = IS_NEW & (pl.col("topic") == 3)
    frame = releases(SAME, 20_000, slices=10).with_columns(pl.col("confidence") + 0.12 * is_spoilt)
    results = judged(frame, "metric:brier,worse_by:0.012", "slices=topic")
    found = verdicts(results, release="new")
    assert (found.pop("3"), set(found.values())) == ("fail", {"pass"})


def test_a_figure_of_a_study():
    runs = releases(WORSE).with_columns(pl.col("id") // 2)
    results = judged(runs, "metric:pass_hat_k,worse_by:0.02,param:2", "studies=repeats")
    assert verdicts(results, release="new") == {"all": "fail"}


def test_leaving_out_the_rows_that_went_badly_is_no_way_to_pass():
    frame = releases(WORSE)
    lost = frame.pivot("release", index="id", values="correct").filter(
        pl.col("old") & ~pl.col("new")
    )
    shy = frame.filter(~(IS_NEW & pl.col("id").is_in(lost["id"].implode())))
    results = judged(shy, "metric:accuracy,worse_by:0.01")
    assert verdicts(results, release="new") == {"all": "inconclusive"}
    assert "Score every row" in warnings_of(results)
    assert results.gates["rows_needed"].is_null().all()


def test_nor_is_leaving_out_a_slice():
    frame = releases(SAME, slices=50).filter(~(IS_NEW & (pl.col("topic") == 3)))
    results = judged(frame, "metric:brier,worse_by:0.5", "slices=topic")
    found = verdicts(results, release="new")
    assert (found.pop("3"), set(found.values())) == ("inconclusive", {"pass"})


@pytest.mark.parametrize(
    ("text", "settings", "words"),
    [
        ("metric:ece,worse_by:0.1", ["compare.baseline=null"], "Set compare.baseline"),
        ("metric:accuracy,worse_by:-0.1", [], "0 or more"),
        ("metric:confidence,worse_by:0.1", [], "neither a higher nor a lower"),
        ("metric:drift_growing,worse_by:0", ["studies=drift", "data.turn=topic"], "not compared"),
    ],
)
def test_a_margin_that_could_judge_nothing_is_refused(text, settings, words):
    with pytest.raises(InputError, match=words):
        judged(releases(SAME, 100), text, *settings)


def test_a_baseline_alone_is_no_gate(command):
    old = releases(SAME, 100).filter(~IS_NEW)
    with pytest.raises(InputError, match="no model besides"):
        judged(old, "metric:ece,worse_by:0.1")
    old.write_parquet("old.parquet")
    words = "run", "old.parquet", "compare.baseline=old.parquet", rule("metric:ece,worse_by:0.1")
    status, _, err = command(*words)
    assert (status, "nothing besides" in err) == (2, True)


@pytest.mark.slow
def test_false_verdicts_are_rare():
    found = margin_errors.verdicts("0.06 to 0.21", "both", 300, 1, trials=100)
    assert max(share for name, share in found.items() if name.startswith("false")) <= 5
    assert found["pass at twice/gap"] > 20


@pytest.mark.parametrize(("kept", "verdict"), [([3, 4, 5, 6], "inconclusive"), (range(8), "pass")])
def test_nor_is_leaving_out_some_runs_of_each_task(kept, verdict):
    task, run = np.divmod(np.arange(8000), 8)
    old = pl.DataFrame({"id": task, "confidence": 0.75, "correct": run < 6})
    sides = {"old": old, "new": old.filter(np.isin(run, kept))}
    frame = pl.concat(side.with_columns(release=pl.lit(name)) for name, side in sides.items())
    results = judged(frame, "metric:accuracy,worse_by:0.01")
    assert verdicts(results, release="new") == {"all": verdict}


def test_a_margin_does_not_miss_unverified_or_withheld_answers():
    frame, margin = releases(SAME), "metric:accuracy,worse_by:0.01"
    with pytest.raises(InputError, match="verified rows alone"):
        judged(frame, margin, "studies=verification")
    shy = frame.with_columns(abstained=(pl.col("id") % 2 == 0) & (pl.col("release") == "new"))
    results = judged(shy, margin, "abstention.credit_handoffs=false")
    assert verdicts(results, release="new") == {"all": "fail"}


def test_a_baseline_is_not_calibrated_on_another_models_rows(write, command):
    logits, label = overconfident(6000, temperature=1)
    noisier = 2.5 * (logits + np.random.default_rng(1).normal(0, 0.8, logits.shape))
    split = ["val", "test"] * 3000
    for name, own in ("last", logits), ("new", noisier):
        write(f"{name}.parquet", logits=own[1::2], label=label[1::2])
        write(f"{name}_both.parquet", logits=own, label=label, split=split)
    write("val.parquet", logits=noisier[::2], label=label[::2])
    gate = rule("metric:brier,worse_by:0.01"), "gate.calibrator=temperature"
    words = "new.parquet", "compare.baseline=last.parquet", "split.fit_path=val.parquet"
    doubt = "would fit the calibrators of both"
    for settings in gate, gate[:1], ():
        status, _, err = command("run", *words, *settings)
        assert (status, doubt in err) == (2, True)
    assert command("run", "last.parquet", *words, *gate)[0] == 2
    # The two ways out that it names.
    assert command("run", "new_both.parquet", "compare.baseline=last_both.parquet", *gate)[0] == 3
    assert command("run", "last.parquet", *words)[0] == 0
    err = command("run", "{name}_both.parquet", words[1], "split.fit_path={name}.parquet")[2]
    assert "the baseline last.parquet has no captures" in err


def test_a_slice_that_the_baseline_lacks_is_not_blamed_on_its_size():
    frame = releases(SAME).with_columns(topic=pl.lit("old"))
    extra = frame.filter(IS_NEW).with_columns(pl.col("id") + 10_000, topic=pl.lit("fresh"))
    results = judged(pl.concat([frame, extra]), "metric:accuracy,worse_by:0.05", "slices=topic")
    assert verdicts(results, release="new")["fresh"] == "inconclusive"
    assert "pooled" not in warnings_of(results)
    said = as_markdown(results)
    assert "either it or the baseline has no accuracy" in said
    assert ("same slices as the baseline" in said, "More rows" in said) == (True, False)
