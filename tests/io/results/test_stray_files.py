"""Files in a results folder that no job wrote."""

import shutil
from pathlib import Path

import pytest

import calsweep
from helpers import assert_same


def test_copies_and_litter_in_a_results_folder(preds, run, command):
    expected = run(preds)
    for part in list(Path("out0").glob("*/*.parquet")):
        part.with_name(f"._{part.name}").write_bytes(b"\0\5\x16\7")
    assert_same(calsweep.load("out0"), expected, 0)
    for part in list(Path("out0").glob("*/[!.]*.parquet")):
        shutil.copy(part, part.with_stem(f"{part.stem} (1)"))
    with pytest.warns(UserWarning, match="polars reads every file"):
        assert_same(calsweep.load("out0"), expected, 0)
    status, out, err = command("run", preds, "-o", "out0")
    assert (status, "1 skipped" in out, "Remove any copy" in err) == (0, True, True)
    for part in Path("out0").glob(f"*/{expected.jobs['job'][0]}.parquet"):
        part.unlink()
    assert_same(calsweep.load("out0"), expected, 0)
