"""Text that only looks like a missing value."""

import polars as pl

from helpers import stated, warnings_of

PLAIN = "calibrators=none"


def test_the_region_na_is_a_name(run):
    pl.DataFrame(stated(90) | {"region": ["NA", "EU", None] * 30}).write_csv("a.csv")
    results = run("a.csv", PLAIN, "slices=region")
    slices = results.metrics.filter(slice_by="region", metric="ece").select("slice", "n").rows()
    assert (set(slices), warnings_of(results)) == ({("NA", 30), ("EU", 30), (None, 30)}, "")
