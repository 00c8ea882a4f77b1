"""Hydra and YAML read an unquoted 1.10 as 1.1."""

from pathlib import Path

import pytest

import calsweep
from helpers import evaluate, row, stated

VERSIONS = stated(600) | {"v": ["1.1"] * 100 + ["1.10"] * 200 + ["2.5"] * 300}


def baseline_of_robustness(results):
    return [v for v in ("1.1", "1.10") if row(results, "robustness", slice=v)["ci_low"] is None]


@pytest.mark.parametrize(
    ("override", "settings", "shows_the_second"),
    [
        ("split.eval={}", ["split.column=v"], lambda results: row(results)["n"] == 200),
        (
            "compare.baseline=[{}]",
            ["data.by=v", "data.id=id"],
            lambda results: set(results.comparisons["baseline"]) == {"1.10"},
        ),
        (
            "robustness.baseline={}",
            ["studies=robustness", "data.condition=v", "robustness.order=null"],
            lambda results: baseline_of_robustness(results) == ["1.10"],
        ),
    ],
)
def test_a_name_that_looks_like_a_number_is_kept_as_typed(override, settings, shows_the_second):
    columns, settings = VERSIONS | {"id": [*range(100)] * 6}, ["calibrators=none", *settings]
    for typed in "1.10", '"1.10"', "1.1":
        results = evaluate(*settings, override.format(typed), **columns)
        assert shows_the_second(results) == (typed != "1.1")


def test_a_capture_that_a_config_file_names(write, command):
    for version in "1.1", "1.10", "2":
        write(f"v{version}.parquet", **stated(40))
    for typed, taken in ("1.10", "v1.10.parquet"), ("1.1", "v1.1.parquet"):
        Path("mine.yaml").write_text(f"calibrators: none\ncompare: {{baseline: {typed}}}")
        command("run", "v{version}.parquet", "--config", "mine.yaml", "-o", "out")
        (baseline,) = set(calsweep.load("out").comparisons["baseline"])
        assert Path(baseline).name == taken
