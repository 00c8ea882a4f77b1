from pathlib import Path

import numpy as np
import polars as pl
import pytest

from calsweep import InputError
from calsweep.report.formats import as_markdown
from calsweep.studies.verification import independence_p
from helpers import covers, evaluate, row, rule, value, warnings_of

VERIFICATION = "studies=verification"


def log(when_sure, rows=40_000):
    """Calibrated up to 0.8, and 0.25 too sure above it, for an ECE of 0.1."""
    rng = np.random.default_rng(0)
    confidence = rng.uniform(0.5, 1, rows)
    right = rng.random(rows) < confidence - 0.25 * (confidence > 0.8)
    propensity = np.where(confidence > 0.8, when_sure, 0.9)
    correct = np.where(rng.random(rows) < propensity, right, None).tolist()
    return {"confidence": confidence, "correct": correct, "propensity": propensity}


@pytest.mark.parametrize("propensity", ["auto", "null"])
def test_checking_the_unsure_hides_overconfidence(propensity):
    overrides = f"data.propensity={propensity}", "gate.epsilon=0.05"
    results = evaluate(VERIFICATION, *overrides, **log(0.04))
    assert row(results, "gap")["ci_high"] < 0.02
    for metric, truth in {"gap": 0.1, "ece": 0.1, "accuracy": 0.65}.items():
        assert covers(results, f"weighted_{metric}", truth)
    assert value(results, "verification_p") < 1e-9
    assert row(results, "verification_bias")["ci_high"] < -0.05
    assert covers(results, "verified_share", 0.04, param=1.0)
    verdicts = dict(results.gates.filter("binding").select("metric", "verdict").rows())
    assert verdicts == {"weighted_ece": "fail"}


@pytest.mark.parametrize("propensity", ["auto", "null"])
def test_a_range_that_was_never_verified_is_named_and_cannot_pass(propensity):
    results = evaluate(VERIFICATION, f"data.propensity={propensity}", "gate.epsilon=0.05", **log(0))
    assert "from 0.8 to 1, were never verified" in warnings_of(results)
    assert covers(results, "never_verified_share", 0.4, param=None)
    assert value(results, "weighted_confidence") == pytest.approx(0.65, abs=0.005)
    assert covers(results, "weighted_gap", 0.1)
    assert (
        results.gates.filter("binding", metric="weighted_ece")["verdict"].item() == "inconclusive"
    )


def test_models_slices_and_splits():
    columns = {name: [*log(0.9, 4000)[name], *log(0.1, 4000)[name]] for name in log(1, 1)}
    results = evaluate(
        VERIFICATION,
        "data.by=model",
        "slices=part",
        **columns,
        model=np.repeat(["fair", "biased"], 4000),
        part=np.arange(8000) % 2,
        split=["val", "val", "test", "test"] * 2000,
    )
    assert value(results, "verification_p", model="fair", slice="1") > 0.01
    assert value(results, "verification_p", model="biased", slice="1") < 1e-9
    assert row(results, "verified_share", model="fair", param=None)["n"] == 2000


@pytest.mark.slow
@pytest.mark.parametrize(("runs", "share", "decimals"), [(1, 0.5, 9), (1, 0.03, 1), (8, 0.2, 2)])
def test_fair_checking_is_seldom_flagged(runs, share, decimals):
    rng, units, p_values = np.random.default_rng(0), np.arange(400).repeat(runs), []
    for _ in range(200):
        confidence = rng.beta(5, 1, 400).round(decimals).repeat(runs)
        is_checked = (rng.random(400) < share).repeat(runs)
        p_values.append(independence_p(is_checked, confidence, units, None))
    assert np.mean(np.array(p_values) < 0.05) < 0.08
    assert np.mean(np.array(p_values) < 0.5) > 0.3


@pytest.mark.parametrize("chance", [0, None, 1.5])
def test_a_verified_row_needs_a_chance(chance):
    with pytest.raises(InputError, match=r"'propensity', row 1 .* data.propensity=null"):
        evaluate(VERIFICATION, confidence=[0.6, 0.7], correct=[1, 0], propensity=[1.0, chance])


def test_an_audit_ignores_confidence_and_keeps_units_whole(write, command, run):
    columns = log(0.9, 6000) | {"task": np.arange(6000) // 3}
    paths = (
        write("a.parquet", **columns),
        write("b.parquet", **columns | {"confidence": [1] * 6000}),
    )
    for path in paths:
        assert command("audit", path, "-o", f"of_{path}", "--size", "500", "data.id=task")[0] == 0
    first, second = (pl.read_parquet(f"of_{path}") for path in paths)
    assert first["source_row"].equals(second["source_row"])
    assert first["task"].value_counts()["count"].to_list() == [3] * 500
    assert first["confidence"].to_list() == columns["confidence"][first["source_row"]].tolist()
    assert set(first["propensity"]) == {0.25}
    assert "earlier_propensity" in first.columns
    assert value(run("of_a.parquet", VERIFICATION), "verification_p") > 0.01


@pytest.mark.parametrize(
    ("words", "rows"),
    [([], 50), (["--share", "0.5", "--seed", "3"], 250), (["--size", "900"], 500)],
)
def test_the_size_of_an_audit(words, rows, preds, command):
    assert command("audit", preds, "-o", "sample.parquet", *words)[0] == 0
    assert len(pl.read_parquet("sample.parquet")) == rows


@pytest.mark.parametrize(
    "words", [["--size", "0"], ["--share", "2"], ["slices=a"], ["-o", "preds.parquet"]]
)
def test_an_audit_refuses(words, preds, command):
    assert command("audit", preds, "-o", "sample.parquet", *words)[0] == 2


def test_an_audit_as_csv_has_the_same_rows_and_is_not_written_over(preds, command, run):
    for name in "sample.parquet", "sample.csv":
        assert command("audit", preds, "-o", name)[0] == 0
    as_csv, as_parquet = pl.read_csv("sample.csv"), pl.read_parquet("sample.parquet")
    assert as_csv.drop("logits").rows() == as_parquet.drop("logits").rows()
    assert value(run("sample.csv"), "nll") == pytest.approx(value(run("sample.parquet"), "nll"))
    status, _, err = command("audit", preds, "-o", "sample.csv")
    assert (status, "may have labels" in err) == (2, True)
    assert command("audit", preds, "-o", "sample.csv", "--force")[0] == 0


def test_an_audit_refuses_what_its_format_cannot_hold(command):
    pl.DataFrame({"confidence": [0.5], "image": [b"\xff"]}).write_parquet("a.parquet")
    assert "column 'image'" in command("audit", "a.parquet", "-o", "sample.csv")[2]
    assert ".parquet or .csv" in command("audit", "a.parquet", "-o", "sample.xlsx")[2]
    assert not list(Path().glob("sample*"))


def test_a_slice_that_nobody_checked_does_not_pass():
    columns = {"confidence": [0.5] * 6000, "correct": [0, 1, None] * 2000, "topic": [*"aab"] * 2000}
    results = evaluate(VERIFICATION, "slices=topic", "gate.epsilon=0.1", **columns)
    verdicts = set(results.gates.filter("binding").select("slice", "verdict").rows())
    assert verdicts == {("all", "pass"), ("a", "pass"), ("b", "inconclusive")}
    assert value(results, "never_verified_share", slice="b") == 1


@pytest.mark.parametrize("gate", [rule("metric:ece,max:0.05"), "gate.epsilon=0.05"])
def test_a_rule_judges_the_weighted_figure(gate):
    results = evaluate(VERIFICATION, gate, **log(0.05, 4000))
    assert set(results.gates.filter("binding")["metric"]) == {"weighted_ece"}
    assert "| Weighted ECE |" in as_markdown(results)
