"""How the data is cut up, cached and shared among threads changes no result."""

import numpy as np
import pytest
import torch

import calsweep
from helpers import BASIC_METRICS, as_table, assert_same, overconfident

SWEEP = [
    BASIC_METRICS,
    "binning.scheme=[width,mass]",
    "temperatures=3",
    "data.by=model",
    "slices=topic",
    "data.weight=w",
]


@pytest.mark.parametrize("classes", [4, 70])
@pytest.mark.parametrize(
    "extra", [[], ["split.column=null", "data.id=unit"], ["bootstrap.buckets=null"]], ids=str
)
def test_batches_row_groups_threads_and_cache(classes, extra, write, run, block_bytes, threads):
    rng = np.random.default_rng(0)
    logits, label = overconfident(3000, classes)
    keys = {
        name: rng.choice(values, 3000)
        for name, values in {
            "model": ["a", "b"],
            "topic": ["x", "y"],
            "split": ["val", "test"],
        }.items()
    }
    columns = {
        "logits": logits,
        "label": label,
        "w": rng.random(3000),
        "unit": rng.integers(500, size=3000),
        **keys,
    }
    expected = calsweep.evaluate(data=as_table(columns), overrides=[*SWEEP, *extra])
    for size, group_rows, count, memory in (
        (3000, 3000, 3, 0),
        (50_000, 77, 4, 2e-5),
        (7000, 1000, 1, "auto"),
    ):
        block_bytes(size)
        threads(count)
        path = write(options={"row_group_size": group_rows}, **columns)
        assert_same(run(path, *SWEEP, *extra, f"memory_gb={memory}"), expected, 1e-9)
        assert torch.get_num_threads() == count
