"""format_1/ is a results folder of format version 1. Every release must open it as it is."""

import shutil
from pathlib import Path

import polars as pl
import pytest
from polars.testing import assert_frame_equal

import calsweep
from helpers import stated

STORED = Path(__file__).parent / "format_1"
TABLES = "metrics", "bins", "calibrators", "comparisons", "gates", "conversations", "panel", "jobs"


@pytest.fixture
def folder():
    return shutil.copytree(STORED, "old")


@pytest.mark.parametrize("table", TABLES)
def test_every_table_opens_whole(table, folder):
    stored = pl.read_parquet(STORED / table)
    assert len(stored)
    opened = getattr(calsweep.load(folder), table).select(stored.columns)
    assert_frame_equal(opened, stored, check_row_order=False)


def test_the_commands_read_it(folder, command, write):
    assert calsweep.leaderboard(folder).drop_nulls("agent")["agent"].sort().to_list() == ["a", "b"]
    assert command("report", folder)[0] == 0
    new = write(probs=[0.2, 0.9], agent=["a", "b"])
    assert command("apply", folder, new, "-o", "applied.parquet")[0] == 0


def test_a_new_job_can_join_it(folder, write):
    write("step_3.parquet", **stated(50), agent=["a"] * 50)
    results = calsweep.run("step_{step}.parquet", folder, ["data.by=agent"])
    assert results.jobs["step"].sort().to_list() == [1, 2, 3]
    assert len(pl.read_parquet(f"{folder}/metrics")) == len(results.metrics)
