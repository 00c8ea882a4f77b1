import json
from pathlib import Path

import pyarrow.parquet as pq
import pytest

import check_published
import make_digits


@pytest.mark.parametrize(
    ("change", "status"),
    [
        ({}, 0),
        ({"value": 0.46}, 1),
        ({"where": {"metric": "nothing"}}, 1),
        ({"where": {"calibrator": "none"}}, 1),
    ],
)
def test_published_figures_are_checked(change, status, write, capsys):
    write("data/p.parquet", probs=[0.9, 1], label=[1, 0])
    figure = {
        "where": {"calibrator": "none", "metric": "ece"},
        "value": 0.45,
        "tolerance": 1e-9,
        "origin": "published",
    }
    run = {
        "part": "core",
        "file": "p.parquet",
        "overrides": ["binning.bins=5"],
        "expect": [figure | change],
    }
    Path("data/expected.json").write_text(
        json.dumps([run, run | {"part": "other", "file": "absent"}])
    )
    assert check_published.main(["data/expected.json", "core"]) == status
    assert ("MISSED" in capsys.readouterr().out) == bool(status)
    assert check_published.main(["data/expected.json"]) == 1
    assert check_published.main(["data/expected.json", "no such part"]) == 1


@pytest.mark.slow
def test_the_bundled_example_comes_from_its_script():
    made, bundled = make_digits.predictions(), pq.read_table(make_digits.BUNDLED)
    # Training is not the same to the bit on every CPU, so only the rows are compared.
    assert made.drop_columns("logits").equals(bundled.drop_columns("logits"))
