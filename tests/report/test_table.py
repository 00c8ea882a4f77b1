import itertools
import statistics

import numpy as np
import pytest

import calsweep
from calsweep import InputError
from helpers import evaluate, row, stated, value

KEYS = list(itertools.product([1000, 200], ["clean", "fog"], [0, 1, 2]))


@pytest.fixture(scope="module")
def results():
    step, shift, seed = (np.repeat(column, 100) for column in zip(*KEYS, strict=True))
    columns = stated(len(step), gap=0.1) | {"step": step, "shift": shift, "seed": seed}
    settings = "data.by=[step,shift,seed]", "slices=topic", "binning.bins=[5,15]"
    return evaluate(*settings, "bootstrap.resamples=50", **columns, topic=["a", "b"] * 600)


def test_a_cell_has_the_mean_and_the_spread_over_seeds(results):
    table = calsweep.table(results, rows="step", columns="shift", over="seed", bins=5)
    assert (table.columns, table["step"].to_list()) == (["step", "clean", "fog"], [200, 1000])
    each = [value(results, step=200, shift="fog", seed=seed, bins=5) for seed in range(3)]
    assert table["fog"][0] == f"{statistics.mean(each):.3f} ± {statistics.stdev(each):.3f}"


def test_without_over_a_cell_has_its_interval(results):
    model = {"step": 200, "shift": "fog", "seed": 1}
    table = calsweep.table(
        results, "slice", "calibrator", metric=["nll", "brier"], digits=2, **model
    )
    assert table.columns[:3] == ["slice", "none, nll", "none, brier"]
    found = row(results, "brier", slice="b", calibrator="temperature", **model)
    expected = "{value:.2f} [{ci_low:.2f}, {ci_high:.2f}]".format(**found)
    assert table.filter(slice="b")["temperature, brier"].item() == expected


def test_one_row_and_a_metric_that_only_a_calibrator_has(results):
    table = calsweep.table(
        results, metric=["gap", "temperature"], over=["step", "shift", "seed"], bins=5
    )
    assert (table.shape, table.columns) == ((1, 2), ["gap", "temperature"])


def test_a_missing_seed_is_said_and_an_undefined_figure_is_not_skipped():
    columns = {"confidence": [0.9, 0.6] * 3, "correct": [1, 0, 1, 1, 1, 0]}
    keys = {"model": list("aaaabb"), "seed": [0, 0, 1, 1, 0, 0]}
    results = evaluate("sweep=quick", "metrics=auroc", "data.by=[model,seed]", **columns, **keys)
    with pytest.warns(UserWarning, match="1 to 2 values of 'seed'"):
        table = calsweep.table(results, "model", metric="auroc", over="seed")
    assert table.rows() == [("a", None), ("b", "1.000")]


def test_sources_are_not_mixed(sources):
    sources(2)
    results = calsweep.run("runs/*.parquet", "out", ["sweep=quick"])
    with pytest.raises(InputError, match="differ in 'source'"):
        calsweep.table(results)
    assert "±" in calsweep.table("out", over="source").item()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"over": "seed", "columns": "shift"}, "differ in 'bins'"),
        ({"over": "seed", "bins": 5}, "differ in 'shift'"),
        ({"columns": "shift", "bins": 5}, "differ in 'seed'"),
        ({"over": "sed"}, "Did you mean 'seed'"),
        ({"over": "step"}, "name different columns"),
        ({"metric": "auroc"}, "have metric='auroc'"),
        ({"shift": ["fog", "rain"]}, "No results have shift='rain'"),
        ({"columns": "topic"}, "in the column 'slice'"),
        ({"metric": ["nll", "temperature"], "calibrator": "none"}, "No value of temperature"),
    ],
)
def test_refused(results, options, message):
    with pytest.raises(InputError, match=message):
        calsweep.table(results, rows="step", **options)


def test_forecasts_get_a_calibration_error_of_their_own():
    columns = {"q1": np.zeros(40), "q2": np.ones(40), "label": np.linspace(-1, 2, 40)}
    results = evaluate("data.quantiles=q*", "data.levels=[0.1,0.9]", **columns)
    assert calsweep.table(results).columns == ["quantile_error"]


def test_with_no_calibration_error_a_metric_must_be_named():
    with pytest.raises(InputError, match="Set metric to one of 'brier'"):
        calsweep.table(evaluate("metrics=brier", **stated(40)))
