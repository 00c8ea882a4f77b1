"""How the data is cut up, cached and shared among threads changes no result."""

import functools
import itertools
import math
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import calsweep
from calsweep import InputError
from calsweep.core import ranks
from calsweep.core.fold import added
from calsweep.engine import budget
from calsweep.io.read.memory import MemorySource
from calsweep.io.read.source import Partition
from helpers import BASIC_METRICS, METRICS, as_table, assert_same, overconfident, warnings_of

SWEEP = [
    BASIC_METRICS,
    "binning.scheme=[width,mass]",
    "temperatures=3",
    "data.by=model",
    "slices=topic",
    "data.weight=w",
]


@pytest.mark.slow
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


ROWS = 300
LOGITS, LABELS = overconfident(ROWS, 4, dtype=np.float64)
_rng = np.random.default_rng(1)
TABLE = as_table(
    {
        "logits": np.where(np.arange(ROWS)[:, None] % 70 == 9, math.nan, LOGITS),
        "label": LABELS,
        "w": _rng.lognormal(size=ROWS),
        "unit": _rng.integers(90, size=ROWS),
        "item": np.arange(ROWS) // 4,
        "shared": LABELS[::4].repeat(4),
        "turn": np.arange(ROWS) % 4,
        "part": _rng.choice(["val", "test", "test"], ROWS),
        # The last model and topic are in a few rows at the end, which most partitions never see.
        "model": [*_rng.choice(["b", "c"], ROWS - 40), *["a"] * 40],
        "topic": [*_rng.choice(["x", "y", None], ROWS - 5), *["late"] * 5],
    }
)
SHARED = ["bootstrap={resamples:200,buckets:64}", "data.invalid=drop", "slices=topic"]
JOBS = {
    "sums": ["data={by:model,weight:w}", "temperatures=2", "gate.epsilon=0.1"],
    "sums of units": ["data={by:model,id:unit}", "split.column=part", "gate.epsilon=0.1"],
    "rows": [f"metrics=[{','.join(METRICS)}]", "binning.scheme=[width,mass]", "data.weight=w"],
    "calibrators": [
        "calibrators=[none,vector,platt,isotonic,histogram]",
        "split.column=part",
        "data.id=null",
    ],
    "studies": ["studies=[tail,drift,robustness]", "data={id:unit,condition:turn}"],
    "sets and a search": ["studies=[conformal,discover]", "discover.columns=[model,w]"],
    "a baseline": [
        "data={by:turn,id:item,label:shared}",
        "compare.baseline=1",
        "bootstrap.buckets=null",
    ],
    "merged levels": [
        "metrics=[ece,auroc,aurc,ks]",
        "binning.scheme=mass",
        "studies=tail",
        "data={by:model,weight:w}",
        "memory_gb=0",
    ],
}


def evaluate(name):
    with mock.patch.object(budget, "FEWEST_LEVELS", 20 if name == "merged levels" else ROWS):
        return calsweep.evaluate(data=TABLE, overrides=[*SHARED, *JOBS[name]])


whole = functools.cache(evaluate)


@pytest.mark.slow
@pytest.mark.parametrize("name", JOBS)
@settings(max_examples=8)
@given(st.sets(st.integers(1, ROWS - 1), min_size=1, max_size=12), st.randoms())
def test_any_cut_merged_in_any_grouping_gives_the_whole(name, cuts, random):
    def partitions(source, predictions, *_):
        spans = (range(a, b, ROWS) for a, b in itertools.pairwise([0, *sorted(cuts), ROWS]))
        return [
            Partition(
                rows.start,
                rows.stop,
                32 * (rows.stop - rows.start),
                functools.partial(source._read, rows, predictions),
            )
            for rows in spans
        ]

    def in_any_grouping(partitions, summarise, *_):
        parts = [summarise(batch) for partition in partitions for batch in partition]
        while len(parts) > 1:
            at = random.randrange(len(parts) - 1)
            parts[at : at + 2] = [added(*parts[at : at + 2])]
        return parts[0] if parts else None

    expected = whole(name)
    with (
        mock.patch.object(MemorySource, "partitions", partitions),
        mock.patch.object(ranks, "fold", in_any_grouping),
    ):
        in_parts = evaluate(name)
    assert_same(in_parts, expected, 1e-6 if name == "calibrators" else 1e-9)
    assert in_parts.jobs.select("^rows_.*$").equals(expected.jobs.select("^rows_.*$"))
    assert warnings_of(in_parts) == warnings_of(expected)
    assert ("were merged" in warnings_of(expected)) == (name == "merged levels")


@pytest.mark.parametrize("column", ["logits", "w"])
def test_the_first_bad_row_is_named_on_every_run(column, write, run, block_bytes, threads):
    logits, labels = overconfident(4000)
    columns = {"logits": logits, "label": labels, "w": np.ones(4000)}
    columns[column][[1999, 2000, 2001, 3500]] = math.nan
    for size, group_rows, count in (400, 100, 4), (2000, 4000, 3), (100_000, 2000, 1):
        block_bytes(size)
        threads(count)
        path = write(options={"row_group_size": group_rows}, **columns)
        with pytest.raises(InputError, match=f"{path}, column '{column}', row 1999 "):
            run(path, "data.weight=w")
    assert not list(Path().glob("out*/metrics/*"))
