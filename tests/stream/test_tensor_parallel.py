"""Four ranks on loopback, as two data-parallel by two tensor-parallel."""

import math
import os
import pickle
import sys
import warnings
from pathlib import Path

import polars as pl
import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.utils._python_dispatch import TorchDispatchMode

import calsweep
from calsweep import Accumulator, InputError
from calsweep.kernels import cpu
from calsweep.stream import held
from helpers import assert_same, warnings_of
from loops import NO_FIT, assert_same_account, predictions
from ranks import run_as_ranks

pytestmark = pytest.mark.slow  # all share one start of the ranks

CLASSES = 101
LOGITS, LABELS = predictions(1600, CLASSES, (400, 4))
IDS = torch.arange(400)
COMMON = "data.id=id", "bootstrap.resamples=100"
JOBS = {
    "fitted": [*COMMON, "calibrators=[none,temperature,platt]"],
    "summed": [*COMMON, NO_FIT, "temperatures=[0.1,1.7]", "slices=position"],
    "levels": [*COMMON, NO_FIT, "metrics=auroc"],
    "every class": [*COMMON, NO_FIT, "metrics=classwise_ece"],
}
LAYOUTS = "replicated", "sharded", "on the whole mesh", "by position", "partial sums"


def awkward_rows():
    """Masks, ties and faults, each within either rank's classes or across both."""
    logits, labels = (
        values[:, 0].repeat(2, *[1] * (values.ndim - 2)) for values in (LOGITS, LABELS)
    )
    logits[0:20, :51], logits[20:40, 51:], logits[40:60, 1:] = -math.inf, -math.inf, -math.inf
    logits[60:80, [3, 70]], logits[80:100, [70, 80]], logits[100:120] = 30, 30, 1
    logits[120:140, 40:90], logits[140:160, :60] = -9999, torch.finfo(torch.float32).min
    logits[160, 0], logits[161, 99], logits[162], labels[163] = math.nan, math.inf, -math.inf, 101
    labels[40:45], labels[60:65], labels[65:70], labels[164] = 0, 3, 70, -100
    return logits, labels


def scores_of(logits, labels):
    meter = Accumulator(["data.invalid=drop", NO_FIT, "temperatures=[0.1,9]", "metrics=ece_floor"])
    meter.update(logits, labels)
    return meter.state_dict()["chunks"][0]["columns"]["logits"]


class LargestExchange(TorchDispatchMode):
    values = 0

    def __torch_dispatch__(self, function, types, arguments=(), options=None):
        if DTensor in types:
            return NotImplemented
        if "c10d" in str(function) and isinstance(arguments[0], torch.Tensor):
            self.values = max(self.values, arguments[0].numel())
        return function(*arguments, **options or {})


def batches_as(layout, mesh):
    """This rank's batches, of 50 sequences each."""
    ours, across = mesh.get_local_rank("dp"), mesh["tp"]
    for start in range(0, 400, 100):
        rows = slice(start + 50 * ours, start + 50 * ours + 50)
        logits, labels, ids = LOGITS[rows], LABELS[rows], IDS[rows]
        if layout == "on the whole mesh":
            rows = slice(start, start + 100)
            logits = distribute_tensor(LOGITS[rows], mesh, [Shard(0), Shard(2)])
            labels, ids = distribute_tensor(LABELS[rows], mesh, [Shard(0), Replicate()]), IDS[rows]
        elif layout == "partial sums":
            logits = DTensor.from_local(logits / 2, across, [Partial()])
        elif layout != "replicated":
            logits = distribute_tensor(logits, across, [Shard(-1 if layout == "sharded" else 1)])
        yield {"logits": logits, "labels": labels, "data": {"id": ids}}


def as_a_rank(rank):
    dist.init_process_group("gloo", "file://" + os.path.abspath("store"), rank=rank, world_size=4)
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"))
    held.PART_BYTES, found = 8000, {}
    for layout in LAYOUTS:
        for name, overrides in JOBS.items():
            meter, batches = Accumulator(overrides), list(batches_as(layout, mesh))
            with LargestExchange() as exchange, torch.inference_mode():
                for batch in batches:
                    meter.update(**batch)
            found[layout, name] = meter.compute(), meter.compute(group=mesh.get_group("dp"))
            found[layout, name, "exchanged"] = exchange.values
        with calsweep.Writer(layout, sketch=True) as writer:
            for batch in batches:
                writer.write(**batch)

    meter, one_hot = Accumulator(JOBS["fitted"]), torch.nn.functional.one_hot(LABELS, CLASSES)
    meter.update(distribute_tensor(LOGITS, mesh["tp"], [Shard(2)]), one_hot, data={"id": IDS})
    found["one-hot"] = meter.compute()

    logits, labels = awkward_rows()
    meter = Accumulator(["data.invalid=drop"])
    meter.update(distribute_tensor(logits, mesh, [Shard(1), Shard(1)]), labels)
    found["sketches"] = meter.state_dict()["chunks"][0]["columns"]["logits"]
    found["scores"] = scores_of(distribute_tensor(logits, mesh["tp"], [Shard(1)]), labels)
    try:
        Accumulator().update(distribute_tensor(LOGITS.softmax(2), mesh["tp"], [Shard(2)]), LABELS)
    except InputError as error:
        found["probabilities"] = str(error)

    for name, overrides in ("kept", []), ("summed", [NO_FIT]):
        meter, labels = Accumulator(overrides), LABELS.clone()
        labels[-1, -1] = LOGITS[-1, -1].argsort()[rank % 3]  # so rank 3 is a copy of rank 0
        for rows in torch.arange(400).split(400 if rank else 30):
            meter.update(LOGITS[rows].flatten(0, 1), labels[rows].flatten())
        found["nearly alike", name] = meter.compute()
    meter = Accumulator([NO_FIT])
    meter.update(confidence=[0.9] * 8, correct=[True] * 8)
    found["by chance"] = meter.compute(), meter.compute(group=dist.group.WORLD)
    found["a mesh"] = meter.compute(group=mesh["dp"])
    Path(f"{rank}.pickle").write_bytes(pickle.dumps(found))
    dist.destroy_process_group()


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    run_as_ranks(4, __file__, folder=folder, OMP_NUM_THREADS="1")
    return folder


@pytest.fixture(scope="module")
def found(folder):
    return [pickle.loads((folder / f"{rank}.pickle").read_bytes()) for rank in range(4)]


def in_one_process(name):
    meter = Accumulator(JOBS[name])
    meter.update(LOGITS, LABELS, data={"id": IDS})
    return meter.compute()


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("name", JOBS)
def test_four_ranks_equal_one_process(found, layout, name):
    expected = in_one_process(name)
    for results in (results for of_rank in found for results in of_rank[layout, name]):
        assert_same(results, expected, 2e-5)
        assert_same_account(results, expected)


def test_one_hot_labels(found):
    assert_same(found[0]["one-hot"], in_one_process("fitted"), 2e-5)


@pytest.mark.parametrize("layout", LAYOUTS[1:3])
def test_the_classes_are_gathered_only_if_each_is_needed(found, layout):
    exchanged = {name: found[0][layout, name, "exchanged"] / 400 for name in JOBS}
    assert exchanged == {"fitted": 30, "summed": 30, "levels": 30, "every class": 51}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_their_files_count_each_row_once(folder, layout, run):
    results = run(folder / layout, *JOBS["fitted"])
    assert_same(results, in_one_process("fitted"), 2e-5)
    assert warnings_of(results) == warnings_of(in_one_process("fitted"))
    assert len(pl.read_parquet(folder / layout)) == 3200


def test_merged_sketches_are_those_of_all_classes(found):
    logits, labels = awkward_rows()
    expected = cpu.sketch(logits, labels.int())
    torch.testing.assert_close(found[3]["sketches"], expected, rtol=1e-6, atol=2e-5, equal_nan=True)
    assert "pass them as `probs`" in found[0]["probabilities"]


def test_and_so_are_the_scores(found):
    expected = scores_of(*awkward_rows())
    is_valid = ~expected[:, 0].isnan()
    assert found[0]["scores"][:, 0].isnan().equal(~is_valid)
    torch.testing.assert_close(
        found[0]["scores"][is_valid], expected[is_valid], rtol=1e-5, atol=5e-5
    )


@pytest.mark.parametrize("name", ["kept", "summed"])
def test_one_other_label_tells_ranks_apart_and_other_batches_do_not(found, name):
    assert found[0]["nearly alike", name].jobs["rows_read"].item() == 3 * 1600


def test_rows_that_may_be_alike_by_chance(found):
    once, all_four = found[0]["by chance"]
    counts = [one.jobs["rows_read"].item() for one in (once, all_four, found[0]["a mesh"])]
    assert counts == [8, 32, 16]
    assert "compute(group=)" in warnings_of(once)


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    as_a_rank(int(sys.argv[1]))
