"""slice_bins, and compare.reference."""

import re

import numpy as np
import polars as pl
import pytest

import calsweep
from calsweep import InputError
from calsweep.data.keys import settled
from helpers import assert_same, evaluate, stated, value, warnings_of

pytestmark = pytest.mark.filterwarnings("ignore::calsweep.core.errors.ResultWarning")


def sizes(setting, age, **more):
    results = evaluate(setting, "calibrators=none", **stated(len(age)), age=age, **more)
    return results.metrics.filter(metric="ece", slice_by="age")["slice", "n"].rows()


def test_edges_are_closed_on_the_left():
    ages = [5, 17, 18, 64, 65, 100, None]
    expected = [("<18", 2), ("[18, 65)", 2), (">=65", 2), (None, 1)]
    assert sizes("slice_bins={age: [18, 65]}", ages) == expected
    assert sizes("slice_bins.age=[0.7]", np.float32([0.6, 0.7, np.nan])) == [
        ("<0.7", 1),
        (">=0.7", 1),
        (None, 1),
    ]


def test_quantiles_are_of_the_evaluated_rows_and_keep_ties_together():
    ages, split = [1.234, 2.345, 3.456, 4.567, *[99.0] * 4], ["test"] * 4 + ["val"] * 4
    assert sizes("slice_bins.age=2", ages, split=split) == [("<3", 2), (">=3", 2)]
    assert sizes("slice_bins.age=4", [0] * 9 + [7]) == [("<7", 9), (">=7", 1)]
    assert sizes("slice_bins.age=4", [3] * 4) == [("any", 4)]


def test_quantiles_of_a_sample_do_not_depend_on_the_shards(write, run, monkeypatch):
    monkeypatch.setattr(settled, "QUANTILE_ROWS", 1000)
    frame = pl.DataFrame(stated(4000) | {"age": np.arange(4000.0)})
    for at, part in enumerate(frame.iter_slices(700)):
        write(f"in/{at}.parquet", **part.to_dict(as_series=False))
    results = run("in", "slice_bins.age=4")
    assert_same(results, calsweep.evaluate(data=frame, overrides=["slice_bins.age=4"]), 1e-7)
    assert results.metrics.filter(slice_by="age")["n"].is_between(850, 1150).all()
    meter = calsweep.Accumulator(["slice_bins.age=4"])
    for part in frame.iter_slices(700):
        meter.update(data=part)
    assert_same(results, meter.compute(), 1e-7)


def test_other_bins_run_the_job_again(write, command):
    path = write(**stated(40), age=range(40))
    for more, count in (["slice_bins.age=2"], 2), (["slice_bins.age=4"], 4), ([], 40):
        command("run", path, "-o", "out", "slices=age", *more)
        assert calsweep.load("out").metrics["slice"].n_unique() == 1 + count


@pytest.mark.parametrize(
    ("setting", "words"),
    [
        ("slice_bins=4", "a name and a value"),
        ("slice_bins=${bootstrap.seed}", "must be a mapping"),
        ("compare.reference=${device}", "must be a mapping"),
        ("slice_bins.age=1", "a count from 2"),
        ("slice_bins.age=[65,18]", "rising edges"),
        ("slice_bins.sex=2", "needs a number"),
        ("slice_bins.agee=2", "Did you mean 'age'"),
        ("compare.reference.sex=f", "Did you mean 'F'"),
        ("compare.reference.sex=[F,M]", "a single value"),
    ],
)
def test_bad_settings(setting, words):
    with pytest.raises(calsweep.InputError, match=words):
        evaluate(setting, **stated(10), age=range(10), sex=["F", "M"] * 5)


def test_a_difference_between_subgroups(write, command):
    sides = stated(3000), stated(3001, gap=0.15)
    columns = {name: np.concatenate([side[name] for side in sides]) for name in sides[0]}
    path = write(**columns, sex=["F"] * 3000 + ["M"] * 3001)
    assert (
        "Difference from the reference"
        in command("run", path, "-o", "out", "compare.reference.sex=F")[1]
    )
    results = calsweep.load("out")
    compared = results.comparisons.filter(compared="slice", calibrator="none")
    (gap,), (ece,) = (compared.filter(metric=name).to_dicts() for name in ("gap", "ece"))
    gaps = [value(results, "gap", slice=sex) for sex in "MF"]
    assert gap["value"] == pytest.approx(gaps[0] - gaps[1])
    assert 0.1 < gap["ci_low"] < 0.15 < gap["ci_high"] < 0.2
    assert ece["verdict"] == "worse"
    axis = calsweep.plot(results, "differences", against="slice")
    assert [label.get_text() for label in axis.get_yticklabels()] == ["sex=M minus F"]
    assert command("report", "out")[0] == 0


def test_crossed_slices_and_models_keep_their_other_values():
    columns = {
        "sex": list("FMMM") * 25,
        "site": list("xxyy") * 25,
        "model": ["a"] * 48 + ["b"] * 52,
    }
    settings = "slices=[[site,sex]]", "compare.reference={sex: F}", "data.by=model"
    results = evaluate(*settings, **stated(100), **columns)
    pairs = results.comparisons.filter(compared="slice")["model", "slice", "baseline"].rows()
    assert set(pairs) == {("a", "x,M", "x,F"), ("b", "x,M", "x,F")}
    assert "no rows of sex=F to be compared with: 'y,M'" in warnings_of(results)


@pytest.mark.parametrize("version", ["1.1", "1.10"])
def test_a_reference_keeps_its_trailing_zero(version):
    columns = stated(300) | {"v": ["1.1", "1.9", "1.10"] * 100}
    for typed in f"compare.reference={{v:{version}}}", f'compare.reference.v="{version}"':
        assert set(evaluate("calibrators=none", typed, **columns).comparisons["baseline"]) == {
            version
        }


def test_the_terminal_tells_two_columns_with_the_same_values_apart(write, command):
    path = write(**stated(300), a=[True, False] * 150, b=[True, False, False] * 100)
    out = command("run", path, "compare.reference={a:false,b:false}")[1]
    assert re.search("\na=true +false .*\nb=true +false ", out)


def test_a_slice_cannot_take_the_name_of_the_overall_results():
    with pytest.raises(InputError, match="Rename that column"):
        evaluate("slices=all", **stated(20), all=["all", "some"] * 10)
