"""Two ranks of DistributedDataParallel: results over both, and a Parquet file from each."""

import os
import tempfile

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader

import calsweep
import toy

RANKS = 2


def validate(rank: int, store: str) -> None:
    dist.init_process_group("gloo", f"file://{store}", rank=rank, world_size=RANKS)
    training, validation = toy.datasets()
    model = DistributedDataParallel(toy.trained(training))
    # DistributedSampler would repeat rows to give every rank as many.
    loader = DataLoader(validation, 256, sampler=range(rank, len(validation), RANKS))

    meter = calsweep.Accumulator()
    with calsweep.Writer("preds.parquet") as writer, torch.no_grad():
        for inputs, labels in loader:
            logits = model.module(inputs)
            meter.update(logits, labels)
            writer.write(logits, labels)
    results = meter.compute()  # every rank calls it
    if rank == 0:
        print(results)
    dist.destroy_process_group()


if __name__ == "__main__":
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"  # both are on this machine
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.spawn(validate, (f"{folder}/store",), RANKS)
