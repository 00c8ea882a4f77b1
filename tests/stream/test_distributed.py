"""An Accumulator and a Writer in each of several ranks, which meet on loopback."""

import math
import os
import pickle
import sys
from pathlib import Path

import polars as pl
import pytest
import torch.distributed as dist

import calsweep
from calsweep import InputError
from calsweep.stream import held
from helpers import assert_same
from loops import NO_FIT, assert_near, assert_same_account, batches, keys, predictions
from ranks import run_as_ranks

pytestmark = pytest.mark.slow  # all share one start of the ranks

RANKS = 3  # the first has no rows
LOGITS, LABELS = predictions(2400, 40, (600, 4))
EVERYTHING = {"logits": LOGITS, "labels": LABELS, "data": keys()}
KEYED = "slices=[topic,position]", "data.by=model", "bootstrap.resamples=100"
JOBS = {
    "fitted": [*KEYED, "calibrators=[temperature,isotonic]", "metrics=[ece,auroc]"],
    "folded": [*KEYED, NO_FIT],
    "folded, with ids": [*KEYED, NO_FIT, "data.id=unit"],
}


def as_a_rank(rank):
    dist.init_process_group(
        "gloo", "file://" + os.path.abspath("store"), rank=rank, world_size=RANKS
    )
    held.PART_BYTES, found = 8000, {}
    ours = list(batches(**EVERYTHING))[[slice(0), slice(4), slice(4, None)][rank]]

    def attempt(name, overrides, own=ours, **options):
        meter = calsweep.Accumulator(overrides, sketch=False)
        for batch in own:
            meter.update(**batch)
        try:
            found[name] = meter.compute(**options)
        except InputError as error:
            found[name] = str(error)

    bad = {"logits": LOGITS[:3] - (math.inf if rank == 2 else 0), "labels": LABELS[:3]}
    attempt("a bad row", [], [{"logits": LOGITS[:2], "labels": LABELS[:2]}, bad])
    attempt("other settings", [f"binning.bins={5 + rank}"])
    attempt("no rows", [], [])
    attempt("alone", [], sync=False)
    for name, overrides in JOBS.items():
        attempt(name, overrides)
    for path, sketch in ("logits", False), ("sketches", True), ("again", True), ("again", True):
        with calsweep.Writer(path, sketch) as writer:
            for batch in ours:
                writer.write(**batch)
    if rank == 1:
        with calsweep.Writer("one.parquet", per_rank=False) as writer:
            writer.write(**EVERYTHING)
    Path(f"{rank}.pickle").write_bytes(pickle.dumps(found))
    dist.destroy_process_group()


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    (folder / "logits").mkdir()
    (folder / "logits/rank-00003.parquet").write_text("from a run with more ranks")
    run_as_ranks(RANKS, "-W", "ignore", __file__, folder=folder)
    return folder


@pytest.fixture(scope="module")
def found(folder):
    return [pickle.loads((folder / f"{rank}.pickle").read_bytes()) for rank in range(RANKS)]


@pytest.mark.parametrize("name", JOBS)
def test_every_rank_gets_the_results_of_all_rows(found, name):
    expected = calsweep.evaluate(overrides=JOBS[name], **EVERYTHING)
    for of_rank in found:
        assert_same_account(of_rank[name], expected)
        assert_same(of_rank[name], found[0][name], 0)
    assert found[0][name].to_dict() == pytest.approx(expected.to_dict(), 1e-6, nan_ok=True)
    if name != "folded":
        assert_same(found[0][name], expected, 1e-6)


def test_every_rank_gets_the_error(found):
    """The first two ranks hold the same 20 rows, which count once before the bad one."""
    for of_rank in found:
        assert "row 28 (counting from 0): at [0, 0] of batch 1, " in of_rank["a bad row"]
        assert "Seen by rank 2" in of_rank["a bad row"]
        assert "different settings" in of_rank["other settings"]
        assert "no rows" in of_rank["no rows"]


def test_a_rank_on_its_own(found):
    assert [of_rank["alone"].jobs["rows_read"].item() for of_rank in found[1:]] == [520, 1880]


def test_a_file_for_each_rank(folder, run):
    expected = calsweep.evaluate(**EVERYTHING)
    empty, *files = sorted(os.listdir(folder / "logits"))
    assert (empty[:12], files) == ("_rank-00000-", ["rank-00001.parquet", "rank-00002.parquet"])
    assert len(pl.read_parquet(folder / "logits")) == 2400
    assert_same(run(folder / "logits"), expected, 1e-6)
    assert_same(run(folder / "one.parquet"), expected, 1e-6)
    assert_near(run(folder / "sketches"), expected)


def test_files_of_a_run_that_did_not_end_well(folder, run):
    (folder / "again/rank-00001.parquet").unlink()
    with pytest.raises(InputError, match="the file of rank 1 is missing"):
        run(folder / "again")
    (folder / "again/rank-00001.parquet").symlink_to(folder / "sketches/rank-00001.parquet")
    with pytest.raises(InputError, match="written by different runs"):
        run(folder / "again")


ENDING_AT_ONCE = """
import sys, torch.distributed as dist
from calsweep.stream import distributed
dist.init_process_group("gloo", "file://" + sys.argv[1], rank=int(sys.argv[2]), world_size=4)
ranks = distributed.ranks()
sys.setswitchinterval(1)
assert ranks.total(1, "the last step") == 4
"""


def test_a_process_may_end_right_after_an_exchange():
    """Gloo's threads must then have nothing of Python's left to free."""
    run_as_ranks(4, "-c", ENDING_AT_ONCE, os.path.abspath("store"), seconds=120)


if __name__ == "__main__":
    as_a_rank(int(sys.argv[1]))
