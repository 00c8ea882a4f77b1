import datetime
import re

import numpy as np
import polars as pl
import pytest

import calsweep
from calsweep import InputError
from calsweep.studies import discover
from helpers import covers, evaluate, row, rule, verdicts, warnings_of
from simulations import discovery

ROWS = 6000


def searched(frame, *settings, columns=None):
    columns = columns or frame.drop("confidence", "correct", "id", "weight", strict=False).columns
    own = "sweep=discover", "calibrators=none", f"discover.columns=[{','.join(columns)}]"
    return calsweep.evaluate(data=frame, overrides=[*own, *settings])


def confirmed(results):
    found = results.metrics.filter(metric="discovered_gap")
    return found.filter((pl.col("ci_low") > 0) | (pl.col("ci_high") < 0))["slice"].to_list()


def off(is_off, gap=0.4, **columns):
    rng = np.random.default_rng(0)
    confidence = rng.uniform(0.45, 0.6, ROWS)
    correct = rng.random(ROWS) < confidence - gap * is_off
    return pl.DataFrame({"confidence": confidence, "correct": correct, **columns})


def test_a_slice_that_the_gate_misses_fails_it():
    frame = discovery.sample(np.random.default_rng(0), 20_000, discovery.PLANTED)
    unaware = calsweep.evaluate(data=frame, overrides=["gate.epsilon=0.05", "studies=tail"])
    assert verdicts(unaware) == {"all": "pass"}
    results = searched(frame, "gate.epsilon=0.05")
    (name,) = confirmed(results)
    assert re.fullmatch(r"language=sw, length>=(6[89]|7[012])0", name)
    assert verdicts(results) == {"all": "pass", name: "fail"}
    assert covers(results, "discovered_gap", discovery.PLANTED, slice=name)
    assert 400 < row(results, "discovered_gap", slice=name)["n"] < 600  # of 1,000
    assert f"confirmed gap: {name} (+0.3" in warnings_of(results)
    assert verdicts(searched(frame, rule("metric:discovered_gap,max:0.6"))) == {name: "pass"}


def test_a_calibrated_model_passes():
    results = searched(discovery.sample(np.random.default_rng(0), 20_000, 0), "gate.epsilon=0.05")
    assert not confirmed(results)
    assert set(verdicts(results).values()) == {"pass"}


AT = np.arange(ROWS)
DAYS = [datetime.date(2026, 1, 1 + day) for day in range(10)]


@pytest.mark.parametrize(
    ("column", "is_off", "name"),
    [
        (AT % 10, AT % 10 == 3, "x=3"),
        (AT % 10, AT % 10 < 2, "x<2"),
        (AT % 10, np.isin(AT % 10, [4, 5]), "4<=x<6"),
        (np.float32(AT % 10 / 10), AT % 10 == 3, "x=0.3"),
        ((AT / ROWS).astype(str), AT >= ROWS * 0.5, "x>=0.5"),
        (np.where(AT % 7, AT, np.nan), AT % 7 == 0, "x=null"),
        ([None, "a", "b", "c"] * (ROWS // 4), AT % 4 == 0, "x=null"),
        (AT % 5 == 0, AT % 5 == 0, "x=true"),
        (DAYS * (ROWS // 10), AT % 10 == 2, "x=2026-01-03"),
        (pl.Series(list("abcdef") * (ROWS // 6), dtype=pl.Categorical), AT % 6 == 5, "x=f"),
    ],
    ids=lambda given: given if isinstance(given, str) else "",
)
def test_names(column, is_off, name):
    assert confirmed(searched(off(is_off, x=column))) == [name]


def test_two_slices_of_opposite_signs():
    results = searched(
        off((AT % 8 == 0) * 1.0 - (AT % 8 == 5), x=np.array(list("abcdefgh"))[AT % 8])
    )
    assert sorted(confirmed(results)) == ["x=a", "x=f"]
    assert covers(results, "discovered_gap", -0.4, slice="x=f")


def test_a_unit_is_on_one_side():
    """Each unit's rows are alike, and a column names it, so only leakage could confirm one."""
    frame = off(0, id=AT)[:150].with_columns(x=pl.format("u{}", "id"))[AT // 40]
    assert confirmed(searched(frame, "data.id=null"))
    results = searched(frame, "data.id=id", "gate.epsilon=0.5")
    assert not confirmed(results)
    assert "No slice could be searched" in warnings_of(results)
    assert "inconclusive" in results.gates.filter(metric="discovered_gap")["verdict"]


def test_weights_count():
    is_off = AT % 12 == 0
    frame = off(is_off, x=AT % 4, weight=np.where(is_off, 2, 1))
    assert covers(searched(frame, "data.weight=weight"), "discovered_gap", 0.2, slice="x=0")


def test_each_model_is_searched_and_each_calibrator_judged():
    frame = pl.concat(
        off(bad == AT % 10, x=AT % 10, model=name) for name, bad in [("a", 3), ("b", 6)]
    )
    results = searched(frame, "data.by=model", "calibrators=[none,platt]", columns=["x"])
    found = results.metrics.filter(pl.col("ci_low") > 0.2, metric="discovered_gap")
    assert sorted(found["model", "slice", "calibrator"].rows()) == [
        (*where, name) for where in (("a", "x=3"), ("b", "x=6")) for name in ("none", "platt")
    ]


def test_a_large_source_is_sampled_alike_however_it_is_cut(monkeypatch, run):
    monkeypatch.setattr(discover, "_SAMPLE_ROWS", 2000)
    frame = off(AT % 10 == 3, x=AT % 10).with_columns(
        split=pl.Series(["test"] * 5 + ["val"])[AT % 6]
    )
    frame.write_parquet("cut.parquet", row_group_size=700)
    whole = row(searched(frame, columns=["x"]), "discovered_gap", slice="x=3")
    cut = row(
        run("cut.parquet", "sweep=discover", "discover.columns=x"), "discovered_gap", slice="x=3"
    )
    assert (cut["n"], cut["value"]) == (whole["n"], pytest.approx(whole["value"]))
    assert 70 < cut["n"] < 170


def test_a_column_of_unique_values_is_named():
    results = searched(off(AT % 10 == 3, x=AT % 10, text=[f"q{at}" for at in AT]))
    assert confirmed(results) == ["x=3"]
    assert "Not searched, as no value is in 20 rows of a half: 'text'" in warnings_of(results)


@pytest.mark.parametrize(
    ("columns", "message"),
    [
        ("[]", "discover.columns must name 1 to 100 columns"),
        ("topc", "Did you mean 'topic'"),
        ("correct", "holds the truth"),
        ("tags", "'tags'"),
    ],
)
def test_refused(columns, message):
    data = {"confidence": [0.5], "correct": [True], "topic": ["a"], "tags": [["a", "b"]]}
    with pytest.raises(InputError, match=message):
        evaluate("sweep=discover", f"discover.columns={columns}", **data)
