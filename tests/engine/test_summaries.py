"""What a job keeps, how sums grow, and the refusal of what would not fit."""

import copy
import subprocess
import sys
from unittest import mock

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from polars.testing import assert_frame_equal

from calsweep import InputError
from calsweep.core import machine
from calsweep.core.fold import added
from calsweep.engine import pipeline
from calsweep.kernels.cpu import sparse
from calsweep.stats.statistics import view
from calsweep.stats.summary import sums as sums_module
from calsweep.stats.summary.sums import Sums
from helpers import assert_same, evaluate, overconfident, row, stated

ROWS = 2000
LOGITS, LABELS = overconfident(ROWS)
COLUMNS = {
    "logits": LOGITS,
    "label": LABELS,
    "w": np.random.default_rng(0).lognormal(size=ROWS),
    "unit": np.arange(ROWS) // 4,
    "turn": np.arange(ROWS) % 4,
    "topic": np.random.default_rng(1).geometric(0.1, ROWS),
    "model": np.arange(ROWS) % 3,
}


@pytest.fixture
def summaries(monkeypatch):
    """Those of the jobs that a test runs."""
    summarise, made = pipeline.summarise, []

    def spy(*arguments):
        made.append(summarise(*arguments))
        return made[-1]

    monkeypatch.setattr(pipeline, "summarise", spy)
    return made


@pytest.mark.parametrize(
    ("settings", "keeps_rows"),
    [
        (["data={by:model,weight:w,id:unit}", "slices=topic", "gate.epsilon=0.05"], False),
        (["metrics=[classwise_ece,brier_skill]", "calibrators=[vector,platt]"], False),
        (["studies=robustness", "data.condition=turn"], False),
        (["metrics=auroc"], True),
        (["studies=drift", "data.id=unit"], True),
    ],
)
def test_a_job_keeps_rows_only_if_it_needs_them(settings, keeps_rows, summaries):
    evaluate(*settings, **COLUMNS)
    assert [bool(summary.rows) for summary in summaries] == [keeps_rows]


@pytest.mark.parametrize("settings", [[], ["data={weight:w,id:unit}"]], ids=str)
def test_slices_that_are_measured_at_once_match_those_measured_alone(settings, monkeypatch):
    settings = *settings, "metrics=[accuracy,gap,nll,brier,ece,rmsce,mce,debiased_rmsce]"
    settings += "slices=topic", "data.by=model", "binning.bins=[4,15]", "gate.epsilon=0.1"
    settings += ("bootstrap.resamples=200",)
    at_once = evaluate(*settings, **COLUMNS)
    monkeypatch.setattr(view, "_REPLICATES_AT_ONCE", 1)
    assert_same(at_once, evaluate(*settings, **COLUMNS), 1e-9)


def test_a_slice_has_the_figures_of_its_rows_alone():
    settings = "calibrators=none", "data={weight:w,id:unit}"
    sliced = evaluate(*settings, "slices=topic", **COLUMNS).metrics.filter(slice="7")
    chosen = COLUMNS["topic"] == 7
    alone = evaluate(*settings, **{name: column[chosen] for name, column in COLUMNS.items()})
    assert_frame_equal(sliced.drop("^slice.*$"), alone.metrics.drop("^slice.*$"))


def test_counts_go_beyond_32_bits(monkeypatch):
    summarise = pipeline.summarise

    def doubled(*arguments):
        """Adding a summary to its copy 23 times stands for 2^23 times the rows."""
        summary = summarise(*arguments)
        for _ in range(23):
            summary = added(summary, copy.deepcopy(summary))
        return summary

    once = evaluate("calibrators=none", "bootstrap.buckets=16", **stated(1000, 0.7))
    monkeypatch.setattr(pipeline, "summarise", doubled)
    many = evaluate("calibrators=none", "bootstrap.buckets=16", **stated(1000, 0.7))
    assert row(many)["n"] == many.bins["n"].sum() == 1000 << 23
    assert row(many)["value"] == pytest.approx(row(once)["value"])


@given(st.lists(st.lists(st.integers(0, 119), min_size=1), min_size=1), st.integers(1, 50))
def test_lists_and_tables_of_sums_add_up_alike(parts, fewest):
    total, expected = None, np.zeros(120)
    with mock.patch.object(sums_module, "_FEWEST_PENDING", fewest):
        for slots in map(np.array, parts):
            total = added(total, Sums(3, 4, slots, slots[None] + 1.0))
            np.add.at(expected, slots, slots + 1)
    group, cell, bucket, (terms,) = total.entries(range(3))
    assert np.bincount((cell * 3 + group) * 4 + bucket, terms, 120).tolist() == expected.tolist()


def test_sparse_replicates_match_dense_ones():
    rng = np.random.default_rng(0)
    sums = rng.random((3, 5, 11)) * (rng.random((3, 5, 11)) < 0.5)
    sums[1, 3] = sums[1, 2]
    keys, draws = rng.integers(20, size=(3, 11)), rng.random((20, 7))
    blocks = sparse.in_blocks(draws), draws.shape[1]
    np.testing.assert_allclose(sparse.weigh(sums, keys, *blocks), sums @ draws[keys].astype("f4"))
    with pytest.raises(ValueError, match="each key its draws"):
        sparse.weigh(sums, keys + 20, *blocks)
    with pytest.raises(ValueError, match="slots must lie"):
        sparse.add_at(np.zeros((2, 1)), np.array([2]), np.ones((1, 1)))


@given(*[st.lists(st.integers(-9, 9), max_size=300)] * 2)
def test_levels_fall_into_the_cells_that_numpy_finds(cuts, levels):
    cuts, levels = np.sort(np.array(cuts, int)), np.array(levels, int)
    assert sparse.count_below(cuts, levels).tolist() == cuts.searchsorted(levels).tolist()


def test_rows_that_would_not_fit_are_refused_and_sums_are_not(monkeypatch):
    monkeypatch.setattr(machine, "available_memory", lambda: 20_000_000)
    columns = stated(200_000) | {"unit": np.arange(200_000) // 4, "turn": np.arange(200_000) % 4}
    with pytest.raises(InputError, match=r"the study drift, its 200,000 rows .* would hold [\d,]+"):
        evaluate("studies=drift", "data.id=unit", **columns)
    assert row(evaluate("data.id=unit", **columns))["n"] == 200_000
    with pytest.raises(InputError, match="the sums of 1,001 slices need about"):
        evaluate("slices=topic", **columns, topic=np.arange(200_000) % 1000)


_UNDER_A_LIMIT = """
import re, resource, sys
from calsweep import cli
from calsweep.engine import pipeline
used = int(re.search(r"VmSize:\\s*(\\d+)", open("/proc/self/status").read())[1]) * 1024
resource.setrlimit(resource.RLIMIT_AS, (used + 3_000_000_000, resource.RLIM_INFINITY))
sys.exit(cli.main(sys.argv[1:]))
"""


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_a_limit_of_the_process_itself_counts(write):
    zeros = np.zeros(20_000_000, np.int8)
    path = write(confidence=zeros, correct=zeros, unit=zeros, turn=zeros)
    command = [sys.executable, "-c", _UNDER_A_LIMIT, "run", path, "studies=drift", "data.id=unit"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert (done.returncode, "20,000,000 rows must be kept" in done.stderr) == (2, True)
