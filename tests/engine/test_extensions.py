"""A kind of input, a metric and a study, each from one file of `extensions/`."""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import polars as pl
import pytest
from scipy.special import ndtr

import calsweep
from helpers import assert_same, row

ROWS = 6000
_RNG = np.random.default_rng(0)
FORECASTS = pl.DataFrame(
    {
        "mean": (mean := _RNG.normal(size=ROWS)),
        "std": (std := _RNG.uniform(0.5, 2, ROWS)),
        "site": (site := _RNG.choice(["honest", "narrow"], ROWS)),
        "label": mean + std * _RNG.normal(size=ROWS) * np.where(site == "narrow", 2, 1),
        "w": _RNG.uniform(0.5, 2, ROWS),
        "time": _RNG.uniform(0, 24, ROWS),
    }
)
SETTINGS = [
    "data={normal:[mean,std],weight:w,hour:time}",
    "metrics=coverage_gap",
    "studies=lateness",
    "lateness.after=6",
    "slices=site",
    "gate.rules=[{metric:coverage_gap,max:0.05},{metric:late_pit,min:0.4}]",
]


def extended(*words):
    paths = [str(Path(__file__).with_name("extensions")), os.environ.get("PYTHONPATH")]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, paths))}
    command = [sys.executable, "-m", "calsweep", "run", *words, "device=cpu"]
    return subprocess.run(command, env=environment, capture_output=True, text=True)


@pytest.fixture
def forecasts():
    FORECASTS.write_parquet("forecasts.parquet", row_group_size=500)
    return "forecasts.parquet"


def test_they_work_with_slices_weights_and_the_gate(forecasts):
    done = extended(forecasts, "-o", "out", *SETTINGS)
    assert done.returncode == 3, done.stderr
    results = calsweep.load("out")
    assert set(results.metrics["metric"]) == {"coverage_gap", "late_pit"}
    for name, rows in {"all": FORECASTS, **FORECASTS.partition_by("site", as_dict=True)}.items():
        pit = ndtr(((rows["label"] - rows["mean"]) / rows["std"]).to_numpy())
        weights, is_late = rows["w"].to_numpy(), rows["time"].to_numpy() > 6
        expected = {
            "coverage_gap": np.average(np.abs(pit - 0.5) > 0.4, weights=weights) - 0.2,
            "late_pit": np.average(pit[is_late], weights=weights[is_late]),
        }
        for metric, truth in expected.items():
            found = row(results, metric, slice=name if name == "all" else name[0])
            assert found["value"] == pytest.approx(truth, abs=1e-12)
            assert found["ci_low"] < truth < found["ci_high"]
    gates = results.gates.select("metric", "slice", "absolute", "verdict").rows()
    assert sorted(gates) == [
        ("coverage_gap", "all", True, "fail"),
        ("coverage_gap", "honest", True, "pass"),
        ("coverage_gap", "narrow", True, "fail"),
        *(("late_pit", name, False, "pass") for name in ("all", "honest", "narrow")),
    ]


@pytest.mark.slow
@pytest.mark.parametrize("keeps_rows", [True, False])
def test_two_ranks_give_what_one_does(keeps_rows, forecasts):
    only_sums = ["studies=[]", "gate.rules=[{metric:coverage_gap,max:0.05}]"]
    settings = SETTINGS if keeps_rows else [*SETTINGS, *only_sums]
    assert extended(forecasts, "-o", "one", *settings).returncode == 3
    done = extended(forecasts, "-o", "two", *settings, "cluster=local", "cluster.ranks=2")
    assert done.returncode == 3, done.stderr
    assert pl.read_parquet("two/jobs")["device"].item() == "cpu,cpu"
    assert_same(calsweep.load("two"), calsweep.load("one"))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (["data.logits=mean", "metrics=coverage_gap"], "coverage_gap needs a forecast's distrib"),
        (["data.normal=[mean,std]", "studies=tail"], "the study tail needs a confidence"),
        (["data.normal=[std,mean]", "metrics=coverage_gap"], "deviation must be above 0"),
    ],
)
def test_what_does_not_match_is_refused(settings, message, forecasts):
    done = extended(forecasts, "-o", "out", *settings)
    assert (done.returncode, message in " ".join(done.stderr.split())) == (2, True), done.stderr
