import numpy as np
import polars as pl
import pytest
from scipy import stats

import calsweep
from calsweep import InputError
from helpers import assert_same, evaluate, stated, width
from simulations import guard_width

ROW = "bootstrap.guard=row"
SAMPLE = guard_width.documents(np.random.default_rng(0), guard_width.USUAL["30 to 80 rows"])


def on_documents(*settings, sample=SAMPLE):
    own = ["data={by:model,id:id}", "compare.baseline=model", "calibrators=none"]
    return calsweep.evaluate(data=sample, overrides=[*own, *settings])


def jackknife_width(values, units):
    sizes, totals = np.bincount(units), np.bincount(units, values)
    without = (totals.sum() - totals) / (sizes.sum() - sizes)
    freedom = sizes.sum() ** 2 / (sizes @ sizes) - 1
    return 2 * stats.t.ppf(0.975, freedom) * np.sqrt((len(sizes) - 1) * without.var())


def test_figures_and_differences_are_as_wide_as_the_jackknifes():
    results = on_documents(ROW, "bootstrap.resamples=5000")
    model, rival = (own["correct"].to_numpy() * 1.0 for own in SAMPLE.partition_by("model"))
    units = SAMPLE.filter(model="model")["id"].to_numpy()
    usual = jackknife_width(model, units)
    assert width(results, "accuracy", model="model") == pytest.approx(usual, rel=0.1)
    (paired,) = results.comparisons.filter(metric="accuracy").to_dicts()
    usual = jackknife_width(rival - model, units)
    assert paired["ci_high"] - paired["ci_low"] == pytest.approx(usual, rel=0.15)


def test_it_narrows_intervals_and_moves_no_estimate():
    unit, by_row = (
        on_documents("sweep=metrics", "calibrators=none", *more).metrics for more in ([], [ROW])
    )
    assert unit["value"].equals(by_row["value"])
    unit, by_row = (each["ci_high"] - each["ci_low"] for each in (unit, by_row))
    assert (by_row <= 1.15 * unit + 1e-9).all()
    assert (by_row / unit).median() < 0.8


def test_while_few_units_have_the_rarer_outcome_the_phantom_stays_whole():
    columns = {"confidence": [0.99] * 1600, "correct": np.arange(1600) >= 200}
    found = (
        evaluate("data.id=id", *more, **columns, id=np.arange(1600) // 50) for more in ([], [ROW])
    )
    assert width(next(found), "accuracy") == width(next(found), "accuracy")


def test_where_rows_are_the_units_it_changes_nothing():
    assert_same(evaluate(**stated(300)), evaluate(ROW, **stated(300)))


def test_a_run_says_once_that_the_phantom_makes_the_width(command):
    for name in "a", "b":
        SAMPLE.write_parquet(f"{name}.parquet")
    words = "run", "{file}.parquet", "data={by:model,id:id}", "compare.baseline=model"
    assert command(*words)[2].count("bootstrap.guard=row") == 1
    assert "phantom" not in command(*words, ROW)[2]
    pl.DataFrame(stated(6000) | {"id": np.arange(6000) // 3}).write_parquet("many.parquet")
    assert "phantom" not in command("run", "many.parquet", "data.id=id")[2]


def test_an_unknown_guard_is_refused():
    with pytest.raises(InputError, match="unit"):
        evaluate("bootstrap.guard=none", **stated(10))


@pytest.mark.slow
@pytest.mark.parametrize("figure", ["accuracy", "difference"])
def test_by_simulation(figure):
    found = guard_width.intervals("30 to 80 rows", figure, trials=200)
    assert found["row width"] <= 1.3 < found["unit width"]
    assert found["row covers"] >= 0.91
