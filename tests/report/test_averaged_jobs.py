"""Tables that average over jobs."""

from pathlib import Path

import pytest

import calsweep
from calsweep import InputError
from helpers import stated

PLAIN = "calibrators=none"


def test_jobs_with_different_settings_are_not_averaged(write):
    for seed in range(3):
        write(f"{seed}.parquet", **stated(200, seed=seed))
    assert len(calsweep.table(calsweep.run("{seed}.parquet", "out", [PLAIN]), over="seed")) == 1
    Path("0.parquet").unlink()
    results = calsweep.run("{seed}.parquet", "out", [PLAIN, "binning.closed=left"])
    with pytest.raises(InputError, match=r"binning\.closed"):
        calsweep.table(calsweep.load(results.path), over="seed")
