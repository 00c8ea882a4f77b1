"""data.judge: the corrected figures, against the recipe written out, and what meets them."""

import re

import numpy as np
import polars as pl
import pytest
from polars.testing import assert_frame_equal

import calsweep
from calsweep import InputError
from calsweep.report.page import render
from helpers import assert_same, covers, row, rule, value, verdicts, warnings_of, width
from ranks import on_ranks

JUDGED = "data.judge=judge", "calibrators=none"
CORRECTED = "accuracy", "gap", "ece"


def graded(rows=6000, share=0.1, gap=0.08, seed=0):
    """A lenient judge's verdicts, with the truth in `truth`, and some of it in `correct`."""
    rng = np.random.default_rng(seed)
    confidence = rng.uniform(0.4, 1, rows)
    truth = rng.random(rows) < confidence - gap
    judge = truth | (rng.random(rows) < 0.22)
    columns = {"confidence": confidence, "truth": truth, "judge": judge, "lot": rng.random(rows)}
    columns |= {"w": rng.uniform(0.5, 2, rows), "topic": np.array([*"xyz"])[np.arange(rows) % 3]}
    return labelled(pl.DataFrame(columns), pl.col("lot") < share)


def labelled(frame, chosen):
    return frame.with_columns(correct=pl.when(chosen).then("truth"))


def judged(frame, *overrides):
    return calsweep.evaluate(data=frame, overrides=[*JUDGED, *overrides])


def by_recipe(frame, bins, is_weighted=False):
    """Each bin's δ, and the accuracy if there is one bin."""
    c, f, y = (
        frame[name].cast(pl.Float64).to_numpy() for name in ("confidence", "judge", "correct")
    )
    w = frame["w"].to_numpy() if is_weighted else np.ones(len(c))
    v = np.where(
        np.isnan(y), 0, w / frame.get_column("propensity", default=pl.Series([1])).to_numpy()
    )
    y, place = np.nan_to_num(y), np.ceil(c * bins).astype(int)
    cells = [place == b for b in np.unique(place[v > 0])]
    centred = [f[b] - np.average(f[b], weights=v[b]) for b in cells]
    covariance = sum(v[b] @ (own * y[b]) for b, own in zip(cells, centred, strict=True))
    variance = sum(v[b] @ own**2 for b, own in zip(cells, centred, strict=True))
    trust = np.clip(covariance / variance, 0, 1)
    luck = [trust * v[b] @ (f[b] - np.average(f[b], weights=w[b])) for b in cells]
    deltas = np.array([v[b] @ (c[b] - y[b]) for b in cells]) + luck
    return deltas / v.sum(), (v @ y - sum(luck)) / v.sum()


@pytest.mark.parametrize("settings", [(), ("bootstrap.buckets=null",), ("bootstrap.resamples=0",)])
@pytest.mark.parametrize(
    ("is_weighted", "has_propensities"), [(False, False), (True, True), (False, True)]
)
def test_the_figures_are_the_recipes(is_weighted, has_propensities, settings):
    frame = graded()
    if has_propensities:
        frame = frame.with_columns(propensity=0.3 - 0.25 * pl.col("confidence") * pl.col("judge"))
        frame = labelled(frame, pl.col("lot") < pl.col("propensity"))
    more = "slices=topic", "binning.bins=[10,4]", *["data.weight=w"] * is_weighted
    results = judged(frame, *more, *settings)
    for topic, rows in ("all", frame), ("y", frame.filter(topic="y")):
        for bins in 10, 4:
            expected = np.abs(by_recipe(rows, bins, is_weighted)[0]).sum()
            assert value(results, slice=topic, bins=bins) == pytest.approx(expected)
        weights = rows["w"] if is_weighted else None
        expected = {
            "gap": by_recipe(rows, 10, is_weighted)[0].sum(),
            "accuracy": by_recipe(rows, 1, is_weighted)[1],
            "confidence": np.average(rows["confidence"], weights=weights),
            "true_labels": rows["correct"].count(),
        }
        assert {name: value(results, name, slice=topic) for name in expected} == pytest.approx(
            expected
        )
        assert row(results, "accuracy", slice=topic)["n"] == len(rows)


def test_a_lenient_judge_passes_a_model_that_its_correction_fails():
    frame, gate = graded(30_000, 0.1), "gate.epsilon=0.05"
    trusting = calsweep.evaluate(data=frame, overrides=["data.correct=judge", gate])
    results = judged(frame, gate)
    assert (verdicts(trusting), verdicts(results)) == ({"all": "pass"}, {"all": "fail"})
    assert all(
        covers(results, name, truth)
        for name, truth in zip(CORRECTED, (0.62, 0.08, 0.08), strict=True)
    )
    assert results.jobs.select("rows_evaluated", "rows_ignored").row(0) == (30_000, 0)
    assert results.account.select("rows_scored", "missing_share").row(0) == (30_000, 0)
    assert not warnings_of(results)


def test_it_says_how_the_judge_does_and_what_that_saves():
    frame = graded(20_000, 0.05)
    few = frame.drop_nulls("correct")
    results, alone = judged(frame), calsweep.evaluate(data=few)
    assert value(results, "judge_agreement") == pytest.approx(
        (few["judge"] == few["correct"]).mean()
    )
    narrower = (width(alone, "gap") / width(results, "gap")) ** 2
    assert narrower > 1.7
    assert value(results, "labels_saved") == pytest.approx(len(few) * (narrower - 1), rel=0.25)
    useless = judged(frame.with_columns(pl.col("judge").shuffle(0)))
    assert value(useless, "labels_saved") < 50
    assert width(useless, "gap") == pytest.approx(width(alone, "gap"), rel=0.15)


def test_with_every_label_the_judge_changes_nothing():
    frame = graded(share=1)
    results, plain = judged(frame), calsweep.evaluate(data=frame)
    for name in *CORRECTED, "confidence", "brier":
        assert value(results, name) == pytest.approx(value(plain, name))
        assert width(results, name) == pytest.approx(width(plain, name), rel=0.1)
    assert_frame_equal(
        *(side.bins.filter(calibrator="none").select("n", "accuracy") for side in (results, plain))
    )
    assert value(results, "labels_saved") == 0


def test_all_else_is_of_the_true_labels_alone_at_their_propensities():
    frame = graded().with_columns(id=pl.row_index(), propensity=0.5 - 0.4 * pl.col("confidence"))
    frame = labelled(frame, pl.col("lot") < pl.col("propensity"))
    settings = "metrics=[nll,brier,auroc,mce,ece]", "binning.scheme=[width,mass]", "studies=tail"
    settings += "calibrators=[none,temperature,isotonic]", "data.id=id"
    few = frame.drop_nulls("correct").with_columns(w=1 / pl.col("propensity"))
    sides = (
        judged(frame, *settings),
        calsweep.evaluate(data=few, overrides=[*settings, "data.weight=w"]),
    )
    is_corrected = (pl.col("metric") == "ece") & (pl.col("scheme") == "width")
    is_own = is_corrected | pl.col("metric").str.contains("judge|labels")
    figures = (side.metrics.filter(~is_own).drop("job").sort(pl.all()) for side in sides)
    assert_frame_equal(*figures)
    assert len(sides[0].bins) == len(sides[1].bins)


def test_a_bins_accuracy_is_stratified_by_the_verdict():
    frame = labelled(graded(), (pl.col("lot") < 0.1) & (pl.col("confidence") > 0.4005))
    frame = pl.concat(
        [frame, frame[:1].with_columns(confidence=0.1, correct=pl.lit(None, pl.Boolean))]
    )
    bins = judged(frame, "binning.bins=5").bins
    for one in bins.filter(pl.col("low") >= 0.4).to_dicts():
        rows = frame.filter(pl.col("confidence").is_between(one["low"], one["high"], "right"))
        sides = rows.group_by("judge").agg(pl.len() * pl.mean("correct"))
        assert (one["n"], one["accuracy"]) == (
            len(rows),
            pytest.approx(sides["len"].sum() / len(rows)),
        )
        assert one["ci_low"] < one["accuracy"] < one["ci_high"] < one["ci_low"] + 0.2
    assert bins.select("n", "confidence", "accuracy", "ci_low").row(0) == (1, 0.1, None, None)


def test_too_few_labels_give_a_wide_interval_or_null():
    frame = graded(300).with_columns(judge="truth")
    frame = labelled(frame, (pl.row_index() < 6) & (pl.col("topic") != "z"))
    results = judged(frame, "slices=topic", "gate.epsilon=0.3", rule("metric:brier,max:0.99"))
    assert min(width(results, name) for name in CORRECTED) > 0.5
    assert [value(results, name, slice="z") for name in (*CORRECTED, "true_labels")] == [
        None
    ] * 3 + [0]
    assert results.gates.filter(slice="z")["verdict"].to_list() == ["inconclusive"] * 2
    with pytest.raises(InputError, match=r"no row has a true label.*calsweep audit"):
        judged(labelled(frame, pl.lit(False)))


@pytest.mark.parametrize(
    ("favoured", "words"),
    [
        (~pl.col("judge"), "the judge calls"),
        (pl.col("confidence") < 0.6, "with a confidence from"),
        (pl.col("topic") == "x", "topic=x"),
    ],
)
def test_labels_that_are_no_random_draw_give_no_pass_unless_weighted(favoured, words):
    frame = graded(20_000, gap=0).with_columns(chance=pl.when(favoured).then(0.6).otherwise(0.15))
    frame = labelled(frame, pl.col("lot") < pl.col("chance"))
    settings = "slices=topic", "gate.epsilon=0.2", "calibrators=[none,temperature]", "studies=tail"
    results = judged(frame, *settings, "tail.shares=0.5")
    assert set(results.gates.filter("binding")["verdict"]) <= {"inconclusive", "skipped"}
    assert words in warnings_of(results)
    assert set(results.metrics.drop_nulls("value")["metric"]) <= {
        "confidence",
        "true_labels",
        "units",
    }
    assert results.bins["accuracy"].count() == len(results.calibrators) == 0
    assert "give each label" in render(results)
    weighted = judged(frame, *settings, "tail.shares=0.5", "data.propensity=chance")
    assert set(weighted.gates.filter("binding")["verdict"]) <= {"pass", "skipped"}
    assert covers(weighted, "gap", 0)
    assert "Check the propensities" in warnings_of(
        judged(frame.with_columns(propensity=0.3), *settings)
    )


def test_models_are_paired_on_all_rows_whichever_have_labels():
    old = graded(8000)
    new = old.with_columns(pl.col("confidence") - 0.07)
    settings = "data.by=model", "compare.baseline=old", rule("metric:gap,worse_by:0.02")

    def difference(new, *more):
        both = (
            frame.with_columns(model=pl.lit(n), id=pl.row_index())
            for n, frame in (("old", old), ("new", new))
        )
        results = judged(pl.concat(both), *settings, *more)
        return results.comparisons.filter(metric="gap").row(0, named=True), results

    same, results = difference(new)
    assert (
        same["ci_low"]
        < -0.07
        < same["ci_high"]
        < same["ci_low"] + width(results, "gap", model="old") / 2
    )
    assert (verdicts(results, model="new"), warnings_of(results)) == ({"all": "pass"}, "")
    apart, results = difference(labelled(new, pl.col("lot") > 0.9))
    assert (apart["ci_low"] < -0.07 < apart["ci_high"], apart["n"], warnings_of(results)) == (
        True,
        8000,
        "",
    )
    part, results = difference(new[:6000])
    expected = by_recipe(new[:6000], 15)[0].sum() - by_recipe(old[:6000], 15)[0].sum()
    assert part["value"] == pytest.approx(expected)
    assert verdicts(results, model="new") == {"all": "inconclusive"}


def test_rows_with_no_answer_count_in_accuracy_and_against_the_gate():
    frame = graded(20_000, 0.2, gap=0)
    kind = pl.row_index() % 10
    failed, mute, abstained = kind == 0, kind == 1, kind == 2
    frame = frame.with_columns(
        pl.when(kind > 2).then("confidence"),
        judge=pl.when(~(failed | abstained)).then("judge"),
        correct=pl.when(failed).then(False).otherwise("correct"),
        unanswered=failed | mute,
        abstained=abstained,
    )
    results = judged(frame, "gate.epsilon=0.1", "abstention.credit_handoffs=false")
    assert covers(results, "accuracy", 0.8 * 0.7)
    assert width(results, "accuracy") < 0.03
    assert (row(results, "accuracy")["n"], row(results)["n"]) == (20_000, 14_000)
    assert results.account["missing_share"].item() == 0
    assert results.gates["ci_high"].item() > 2 / 9
    unknown = judged(frame.with_columns(pl.when(~mute).then("correct")))
    assert 0.1 < width(unknown, "accuracy") < 0.13


def test_dropped_rows_count_at_their_share_of_all():
    frame = graded(10_000, gap=0).with_columns(propensity=0.1)
    is_lost = pl.row_index() % 50
    frame = frame.with_columns(
        pl.when(is_lost != 0).then("confidence"), pl.when(is_lost != 1).then("judge")
    )
    results = judged(frame, "data.invalid=drop", "gate.epsilon=0.2", "data.weight=propensity")
    assert results.account.select("rows_invalid", "missing_share").row(0) == (
        400,
        pytest.approx(0.04),
    )
    assert "Dropped 400 invalid rows" in warnings_of(results)
    assert value(results) == pytest.approx(value(judged(frame.drop_nulls(["confidence", "judge"]))))


def test_an_audit_is_drawn_labelled_and_joined(command, run):
    frame = graded(3000).with_columns(question=pl.row_index() // 3).drop("correct")
    frame.write_parquet("graded.parquet")
    assert command("audit", "graded.parquet", "-o", "sample.parquet", "--size", "400")[0] == 0
    sample = (
        pl.read_parquet("sample.parquet")
        .with_columns(correct="truth")
        .sample(fraction=1, shuffle=True)
    )
    sample.write_csv("done.csv")
    settings = *JUDGED, "slices=topic", "data.weight=w", "gate.epsilon=0.3"
    whole = labelled(frame, pl.row_index().is_in(sample["source_row"].implode()))
    expected = judged(whole.with_columns(propensity=400 / 3000), *settings)
    assert_same(run("graded.parquet", *settings, "data.labels_path=done.csv"), expected)
    frame.reverse().write_parquet("reversed.parquet")
    with pytest.raises(InputError, match="differs from row"):
        run("reversed.parquet", *settings, "data.labels_path=done.csv")
    pl.concat([sample, sample[:1]]).write_csv("twice.csv")
    with pytest.raises(InputError, match=r"row 400 .* is listed twice"):
        run("graded.parquet", *settings, "data.labels_path=twice.csv")


def test_it_is_the_same_in_any_batches_on_ranks_and_in_a_loop(run, block_bytes):
    frame = graded(3000).with_columns(unit=pl.row_index() // 2, propensity=0.1)
    frame.write_parquet("graded.parquet", row_group_size=500)
    settings = "data.judge=judge", "slices=topic", "data.id=unit", "gate.epsilon=0.1"
    expected, meter = run("graded.parquet", *settings), calsweep.Accumulator(settings)
    for part in frame.iter_slices(700):
        meter.update(data=part)
    assert_same(meter.compute(), expected, 1e-8)
    block_bytes(4000)
    assert_same(run("graded.parquet", *settings), expected, 1e-8)
    assert_same(on_ranks(3, "graded.parquet", *settings)[1], expected, 1e-8)


def test_a_gpu_gives_the_same(gpu):
    frame = graded(600, 0.3).with_columns(propensity=0.3)
    settings = "slices=topic", "calibrators=[none,platt]", "bootstrap={resamples:50,buckets:16}"
    assert_same(
        judged(frame, *settings, "device=cuda"), judged(frame, *settings, "device=cpu"), 1e-7
    )


def test_calibrators_are_fitted_on_true_labels_that_need_no_verdict(write, run):
    frame = graded(20_000)
    frame[:3000].select("confidence", correct="truth").write_parquet("fit.parquet")
    frame[3000:].with_columns(propensity=0.1).write_parquet("test.parquet")
    results = run("test.parquet", "data.judge=judge", "split.fit_path=fit.parquet")
    assert set(results.calibrators["n"]) == {3000}
    assert (
        results.comparisons.filter(calibrator="platt", metric="ece")["verdict"].item() == "better"
    )


def test_the_terminal_and_the_report_count_in_labels(command):
    graded(3000, gap=0).with_columns(pl.col("judge").cast(pl.Int8)).write_csv("graded.csv")
    status, out, _ = command(
        "run", "graded.csv", "data.judge=judge", "gate.epsilon=0.05", "-o", "out"
    )
    assert status == 4
    for words in (
        "Rows: 3,000, of which 2",
        "judge_agreement",
        "labels_saved",
        "labelled rows, and about",
    ):
        assert words in out
    status, out, _ = command("report", "out", "--format", "markdown")
    assert (status, "More true labels can settle it" in out) == (0, True)
    assert re.search(r"The judge agrees with 9\d% of 2\d\d true labels", out)


def test_verdicts_are_read_as_outcomes_are():
    frame = graded(1000, 0.3)
    words = pl.col("judge", "correct").replace_strict({True: "Pass", False: "fail"})
    assert_same(judged(frame.with_columns(words), "data.success=pass"), judged(frame))
    answers = frame.with_columns(
        answer=pl.lit("a"), label=pl.col("correct").replace_strict({True: "a", False: "b"})
    )
    assert_same(judged(answers.drop("correct"), "data.prediction=answer"), judged(frame))


@pytest.mark.parametrize(
    ("change", "settings", "words"),
    [
        ({"judge": pl.when(pl.row_index() != 7).then("judge")}, [], "row 7 .* verdict is null"),
        ({"judge": pl.col("judge") * 8}, [], "the verdict 8 is not true"),
        ({"correct": pl.col("correct") * 2}, [], "'correct', row .* the label 2"),
        ({"propensity": pl.when(pl.row_index() < 3).then(0.5)}, [], "and no propensity"),
        ({"propensity": pl.col("correct").is_not_null() * 0.5}, [], "the propensity is 0"),
        ({"propensity": pl.lit(2.0)}, [], "the propensity 2 is not a chance"),
        (
            {"logits": pl.col("confidence"), "label": "correct"},
            ["data.logits=logits"],
            "every class",
        ),
        ({}, ["data.correct=judge"], "another column"),
        ({"judge": pl.lit("RIGHT")}, ["data.success=true"], "Add the judge's word"),
        ({}, ["data.fractional=true"], "not go with"),
        ({}, ["studies=verification"], "every row's true outcome"),
        ({}, ["data.judge=null", rule("metric:judge_agreement,min:0.9")], "needs data.judge"),
    ],
)
def test_what_is_refused(change, settings, words):
    with pytest.raises(InputError, match=words):
        judged(graded(200, 0.5).with_columns(**change), *settings)


def test_blank_rows_are_taken_by_their_verdict():
    frame = graded(20_000, gap=0).with_columns(unanswered=pl.row_index() % 5 < 2)
    frame = frame.with_columns(truth=pl.col("truth") & ~(pl.col("unanswered") & (pl.col("w") > 1)))
    frame, truth = frame.with_columns(judge="truth"), frame["truth"].mean()
    is_drawn, has_answer = pl.col("lot") < 0.1, ~pl.col("unanswered")
    only_approved = judged(labelled(frame, is_drawn & (has_answer | pl.col("judge"))))
    assert row(only_approved, "accuracy")["ci_low"] == pytest.approx(truth, abs=0.015)
    no_verdicts = labelled(frame.with_columns(pl.when(has_answer).then("judge")), is_drawn)
    for rows, settings in (no_verdicts, ()), (no_verdicts[:3000], ["bootstrap.buckets=null"]):
        results = judged(rows, *settings)
        assert covers(results, "accuracy", truth)
        assert width(results, "accuracy") < 0.1


def test_slices_by_the_verdict_the_truth_or_abstention_hold_up_no_gate():
    frame = graded(20_000, 0.3, gap=0).with_columns(abstained=pl.row_index() % 50 == 0)
    settings = "gate.epsilon=0.1", "abstention.credit_handoffs=false"
    assert set(verdicts(judged(frame, "slices=[judge,abstained]", *settings)).values()) == {"pass"}
    by_truth = judged(frame, "slices=correct", rule("metric:accuracy,max:1"))
    assert None not in verdicts(by_truth)


def test_a_large_slice_with_few_labels_is_not_skipped():
    results = judged(graded(6000, 0.03), "slices=topic", "gate.epsilon=0.3", "gate.min_units=100")
    assert "skipped" not in set(results.gates["verdict"])


def test_biased_labels_are_shown_in_the_terminal(command):
    labelled(graded(), ~pl.col("judge") | (pl.col("lot") < 0.05)).write_parquet("biased.parquet")
    status, _, err = command(
        "run", "biased.parquet", "data.judge=judge", "slices=topic", "gate.epsilon=0.5"
    )
    assert (status, "no random draw" in err) == (4, True)


def test_the_report_finds_no_fault_in_slices_by_the_verdict():
    page = render(judged(graded(20_000, 0.3, gap=0), "slices=judge"))
    assert "No miscalibration is shown" in page


def test_verdicts_with_no_column_of_true_labels_are_pointed_to_an_audit():
    with pytest.raises(InputError, match=r"no column 'correct' of true labels.*calsweep audit"):
        judged(graded(50).drop("correct"))


def test_a_sample_of_a_text_file_may_keep_columns_that_are_not_in_use(command, run):
    frame = graded(600).drop("correct")
    frame.write_csv("graded.csv")
    frame.write_parquet("graded.parquet")
    assert command("audit", "graded.csv", "-o", "sample.csv", "--size", "200")[0] == 0
    pl.read_csv("sample.csv").with_columns(correct="truth").write_csv("done.csv")
    settings = *JUDGED, "data.labels_path=done.csv"
    assert_same(run("graded.csv", *settings), run("graded.parquet", *settings))
