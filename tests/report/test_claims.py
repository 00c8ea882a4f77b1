"""Results on which an opening could easily say too much, or a report leave out what was asked."""

import re

import numpy as np
import pytest
from scipy.special import expit

import calsweep
from calsweep.report import words
from calsweep.report.formats import as_junit, as_markdown
from calsweep.report.page import render
from calsweep.report.verdict import verdict_of
from calsweep.report.view import View
from helpers import evaluate, overconfident, rule, stated

FAST = "bootstrap={resamples:200,buckets:256}"
MEND, NEXT = "Can a calibrator fix it?", "What to do next"


def told(*settings, **columns):
    results = evaluate(FAST, *settings, **columns)
    return verdict_of(results, View(results))


def table_with(column, verdict):
    table = next(one for one in verdict.tables if column in one.header)
    return [dict(zip(table.header, map(str, row), strict=True)) for row in table.rows]


def clicks(rows=200_000, slope=1.0, times=1.0, centre=-4.45):
    rng = np.random.default_rng(0)
    z = rng.normal(0, 0.8, rows)
    return {
        "probs": expit(z + centre),
        "label": rng.random(rows) < times * expit(slope * z + centre),
    }


def test_rare_events_are_not_called_calibrated_from_one_bin():
    columns = clicks(slope=0.24, times=1.35, centre=-6)
    verdict = told(**columns)
    assert verdict.headline.startswith("The model is miscalibrated by 0.")
    assert (verdict.findings[MEND][:3], "Serve" in verdict.findings[NEXT]) != ("Yes", True)
    assert "share one bin" in told("binning.scheme=width", **columns).headline


def test_few_events_are_too_few_however_many_the_rows():
    assert told(**clicks(1500)).headline.startswith("There are too few rows to tell")


def test_a_segment_that_stays_off_is_no_fix():
    segment = np.arange(200_000) % 8
    columns = clicks(times=np.where(segment, 0.7, 0.38))
    findings = told("slices=segment", segment=segment, **columns).findings
    assert re.match(r"Partly\. .* where segment is 0\.", findings[MEND])
    assert "Serve" not in findings[NEXT]


@pytest.mark.parametrize(
    ("shares", "written"),
    [
        ((0.0159, 0.0144), ["1.59%", "1.44%"]),
        ((0.7504, 0.7524), ["75.0%", "75.2%"]),
        ((0.99996, 0.6), ["99.9960%", "60.0000%"]),
        ((0.79, 0.69), ["79%", "69%"]),
    ],
)
def test_shares_that_differ_are_written_apart(shares, written):
    assert words.percents(*shares) == written


def test_calibrators_are_ordered_by_a_proper_score_with_where_they_were_fitted():
    logits, label = overconfident(1500, classes=20)
    split = ["val"] * 500 + ["test"] * 1000
    settings = "calibrators=[none,histogram,isotonic,temperature]"
    verdict = told(settings, logits=logits, label=label, split=split)
    _, best, *others = table_with("Fitted on", verdict)
    assert best["Calibrator"].startswith("Temperature scaling, T = ")
    assert {row["NLL"] for row in others} == {"infinite"}
    assert {row["Fitted on"] for row in (best, *others)} == {"500 rows of split=val"}
    assert "ECE after temperature scaling" in verdict.tables[0].header


def test_nothing_is_said_of_a_calibrator_that_was_not_tried():
    verdict = told("calibrators=[none,temperature]", **stated(3000, gap=0.48))
    assert verdict.findings[MEND].startswith("That is not shown.")
    assert "platt" not in " ".join(verdict.findings.values()).lower()


def test_harm_to_another_model_is_told():
    logits, label = overconfident(8000, temperature=1)
    model, split = np.repeat(["far off", "harmed"], 4000), ["val", "test"] * 4000
    logits[:4000] *= 4
    logits[4000::2] *= 2
    findings = told("data.by=m", logits=logits, label=label, m=model, split=split).findings
    assert "The details are of far off" in findings["How far off"]
    assert re.fullmatch(
        r"Temperature scaling raises the ECE of harmed from 0\.0\d+ to 0\.1\d+ overall\.",
        findings["Where calibration does harm"],
    )
    assert findings[NEXT].startswith("Do not serve harmed with temperature scaling")


def test_a_claim_on_few_of_the_rows_says_so():
    columns = stated(2000) | {"correct": [False] * 69 + [None] * 1931}
    verdict = told("data.invalid=drop", **columns)
    assert verdict.headline.startswith("On the 69 of 2,000 rows that were scored, the model is ov")
    assert "1,931 had no score: 1,931 invalid" in verdict.findings["Rows left out"]
    assert verdict.findings[NEXT].startswith("Find out why most rows have no score")
    assert "Rows left out" not in told(**stated(200)).findings


def test_predictions_that_a_file_of_labels_lacks_are_counted(write, run):
    path = write(probs=np.linspace(0.1, 0.9, 500), id=np.arange(500))
    labels = write("labels.parquet", label=np.arange(50) % 2, id=np.arange(50))
    assert "On the 50 of 500 rows" in as_markdown(run(path, FAST, f"data.labels_path={labels}"))


def test_the_baseline_is_named_with_old_beside_new():
    luck, release = np.random.default_rng(0).random(2000), np.repeat(["v1", "v2"], 2000)
    columns = {"confidence": [0.8] * 4000, "correct": np.r_[luck < 0.8, luck < 0.82]}
    settings = "data.by=release", "compare.baseline=v1", rule("metric:accuracy,worse_by:0.01")
    results = evaluate(FAST, *settings, release=release, **columns)
    old, new = (f"{np.mean(luck < rate):.3f}" for rate in (0.8, 0.82))
    accuracy, *_ = table_with("New", verdict_of(results, View(results)))
    assert (accuracy["v1"], accuracy["New"], accuracy["Verdict"]) == (old, new, "better")
    for text in as_junit(results), render(results):
        assert f"{new} against {old} for v1: better by 0.0" in text


def test_a_clear_loss_on_the_shared_rows_is_no_tie():
    sides = stated(900, 0.8), stated(1200, 0.8, gap=0.2)
    columns = {name: np.concatenate([side[name] for side in sides]) for name in sides[0]}
    columns |= {"release": ["old"] * 900 + ["new"] * 1200, "id": np.r_[:900, :1200]}
    verdict = told("data={by:release,id:id}", "compare.baseline=old", **columns)
    assert "new is worse on the shared rows in accuracy" in verdict.findings["Against the baseline"]
    assert list(table_with("Change", verdict)[0]) == ["Model", "Figure", "Change", "Verdict"]


def test_a_baseline_is_shown_without_intervals_and_in_a_failed_check(write, command):
    correct = np.r_[np.arange(500) < 400, np.arange(500) < 300]
    path = write(confidence=[0.8] * 1000, correct=correct, release=["a"] * 500 + ["b"] * 500)
    words = "run", path, "data.by=release", "compare.baseline=a"
    assert "from the baseline, a" in command(*words, "bootstrap.resamples=0", "-o", "bare")[1]
    assert "accuracy (0.600 against 0.800)" in as_markdown(calsweep.load("bare"))
    assert "0.600 against 0.800 for a" in command(*words, rule("metric:accuracy,worse_by:0.01"))[1]


@pytest.mark.parametrize("has_confidence", [True, False])
def test_an_abstention_is_left_out_only_if_it_has_no_confidence(has_confidence):
    confidence = [0.8 if has_confidence or row >= 50 else None for row in range(500)]
    verdict = told(
        **stated(500, 0.8) | {"confidence": confidence, "abstained": np.arange(500) < 50}
    )
    assert verdict.headline.startswith("On the 450 of 500 rows") != has_confidence
    assert ("Rows left out" in verdict.findings) != has_confidence


def test_slices_by_the_outcome_show_no_harm():
    findings = told("slices=correct", **stated(4000, gap=0.15)).findings
    assert "Where calibration does harm" not in findings


@pytest.mark.parametrize("compared_with", ["none", "temperature"])
def test_harm_in_a_slice_is_found_whatever_the_calibrators_are_compared_with(compared_with):
    is_fine = np.arange(8000) % 4 == 0
    columns = stated(8000, gap=0.25 * ~is_fine) | {"fine": is_fine}
    findings = told("slices=fine", f"compare.calibrator={compared_with}", **columns).findings
    assert "where fine is true" in findings["Where calibration does harm"]
    assert "Serve" not in findings[NEXT]


def test_a_headline_on_calibrated_models_says_so():
    verdict = told("data.by=m", "calibrators=platt", **stated(2000, gap=0.1), m=[0, 1] * 1000)
    assert verdict.headline.endswith("miscalibrated overall after Platt scaling.")


ASKED = {
    "a reference": (["compare.reference.part=0"], "from the reference", "part=56"),
    "many models": (["data.by=part", "metrics=[ece,auroc]"], "auroc"),
    "slices with no rule": (["slices=agent", rule("metric:accuracy,min:0.3")], "agent=b"),
    "threshold": (["sweep=abstention"], "escalation.threshold", "attempt.f"),
    "metrics": (["data.by=agent", "metrics=[ece,auroc,aurc,mce]"], "auroc", "aurc", "mce"),
    "slices": (["slices=part"], *(f"part={part}\\b" for part in range(57))),
    "routing": (["sweep=routing", "data.id=id"], "honesty.penalty", "calibrated.share"),
}


@pytest.mark.parametrize("asked", ASKED)
def test_what_was_asked_for_is_shown_everywhere(asked, write, command):
    settings, *wanted = ASKED[asked]
    rows = np.arange(3000)
    path = write(**stated(3000), agent=np.array(["a", "b"])[rows % 2], id=rows // 2, part=rows % 57)
    terminal = command("run", path, FAST, "-o", "out", *settings)[1]
    results = calsweep.load("out")
    for text in terminal, as_markdown(results), render(results).partition("How it was made")[0]:
        assert all(re.search(name, text, re.IGNORECASE) for name in wanted)
        assert not re.search(r"\d more\b", text)


def test_no_rule_waits_behind_the_slices_of_another(write, command):
    path = write(**stated(12_000, gap=0.3), part=np.arange(12_000) % 120)
    gate = "gate.rules=[{metric:ece,max:0.01},{metric:accuracy,min:0.47,slices:[all]}]"
    terminal = command("run", path, "-o", "out", "slices=part", "calibrators=none", gate)[1]
    assert "accuracy ≥ 0.47" in terminal
    assert "| accuracy: at least 0.47 |" in as_markdown(calsweep.load("out"))


def test_a_huge_name_is_cut_short_and_stays_apart(write, command):
    names = np.repeat(["x" * 50_000 + end + "x" * 50_000 for end in "ab"], 20).tolist()
    path = write(**stated(40, gap=0.5), part=names, model=names, id=names)
    words = "slices=part", "data={by:model,due:own}", "gate.epsilon=0.01"
    _, out, err = command("run", path, "-o", "out", *words)
    results = calsweep.load("out")
    for text in out + err, as_markdown(results), as_junit(results):
        assert len(text) < 50_000
        assert len(set(re.findall(r"100,001 characters, \w+", text))) == 2


def test_the_page_has_the_errors_and_no_plot_of_one_point(write, run):
    columns = {
        "confidence": [0.9] * 200,
        "correct": np.arange(200) != 7,
        "id": np.arange(200) + 500,
    }
    page = render(run(write(**columns), FAST, "calibrators=none"))
    assert "<figure" not in page
    cells = re.findall(r">([^<>]+)</td>", page.partition("Most confident errors")[2])
    assert cells[:4] == ["preds.parquet", "7", "507", "0.900"]
