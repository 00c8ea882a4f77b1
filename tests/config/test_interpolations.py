"""Interpolations, and names that only look like them."""

from pathlib import Path

import polars as pl
import pyarrow.parquet as pq
import pytest

import calsweep
from helpers import assert_same, overconfident

LOGITS, LABELS = overconfident(200)


@pytest.mark.parametrize("name", ["${data.label}", "???", "a${b}c", "🙂"])
def test_names_that_look_like_interpolations(name, write, run, command):
    path = write(name, logits=LOGITS, label=LABELS, **{name: ["x", "y"] * 100})
    results = run(path, f"data.by='{name}'", f"slices='{name}'")
    assert set(results.metrics["slice_by"]) == {"all", name}
    Path("again.yaml").write_text(results.jobs["config"].item(), "utf-8")
    assert_same(calsweep.run(out="again", config="again.yaml"), results, 0)
    assert_same(
        calsweep.evaluate(
            data=pl.from_arrow(pq.read_table(f"./{path}")),
            overrides=[f"data.by='{name}'", f"slices='{name}'"],
        ),
        results,
    )
    assert command("apply", "out0", path, "-o", "new.parquet")[0] == 0


def test_an_interpolation_is_still_one(preds, run):
    assert set(run(preds, "slices=${data.label}").metrics["slice_by"]) == {"all", "label"}
