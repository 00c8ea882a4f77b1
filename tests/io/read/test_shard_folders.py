"""A folder of shards counts each row once."""

import shutil
from pathlib import Path

import polars as pl
import pytest

from calsweep import InputError
from helpers import row, stated


def test_a_shard_in_another_format(write, run):
    write("shards/0.parquet", **stated(100))
    pl.DataFrame(stated(101)).write_csv("shards/1.csv")
    with pytest.raises(InputError, match="Save it like the others"):
        run("shards")
    pl.read_csv("shards/1.csv").write_parquet("shards/1.parquet")
    Path("shards/1.csv").unlink()
    assert row(run("shards"))["n"] == 201


@pytest.mark.parametrize("name", ["3 (1).parquet", "part-00012.parquet"])
def test_a_copy_of_a_shard(name, folder_of_shards, run):
    shutil.copy("big/3.parquet", f"big/{name}")
    with pytest.raises(InputError, match="is a copy of"):
        run("big")
