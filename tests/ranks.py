"""Several ranks on loopback: as threads of this process, or as processes of their own."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest import mock

import torch.distributed as dist

import calsweep
from calsweep.config.compose import compose
from calsweep.config.groups import OwnConfigs
from calsweep.config.record import logins_in
from calsweep.sweep.cluster.group import Group, Seat
from calsweep.sweep.jobs.attempt import Watcher
from calsweep.sweep.run import Sweep


@mock.patch.dict(os.environ)  # a rank sets some variables of its process
def on_ranks(size, path, *overrides, timeout=120, progress=lambda *_: None):
    """Gives the outcomes, the results, and every rank's group."""
    store, out = dist.HashStore(), f"out{len(list(Path().glob('out*')))}"
    groups, outcomes = [None] * size, []

    configs = [variant.config for variant in compose(overrides)]
    logins, code = logins_in(configs, [path]), [config.row_metrics for config in configs]

    def join(rank):
        groups[rank] = Group(store, Seat(rank, size, rank, size), timeout, logins)
        return groups[rank]

    with ThreadPoolExecutor(size) as pool:
        followers = [pool.submit(lambda r=rank: join(r).follow(code)) for rank in range(1, size)]
        try:
            sweep = Sweep(
                [path],
                out,
                [*overrides, "cluster=torchrun"],
                OwnConfigs(),
                False,
                lambda *_: join(0),
            )
            sweep.run(Watcher(outcomes.append, progress))
        finally:
            groups[0].close(7)
        assert groups[0].is_broken or [rank.result() for rank in followers] == [7] * (size - 1)
    is_done = any(outcome.status == "done" for outcome in outcomes)
    return outcomes, calsweep.load(out) if is_done else None, groups


def run_as_ranks(size, *words, folder=None, seconds=240, **variables):
    """Run Python with these words and then its rank, in a process for each. All must end well."""
    tests = str(Path(__file__).parent)
    usual = {"GLOO_SOCKET_IFNAME": "lo", "CUDA_VISIBLE_DEVICES": "", "PYTHONPATH": tests}
    environment = os.environ | usual | variables
    commands = ([sys.executable, *words, str(rank)] for rank in range(size))
    ranks = [subprocess.Popen(command, cwd=folder, env=environment) for command in commands]
    try:
        assert [rank.wait(seconds) for rank in ranks] == [0] * size
    finally:
        for rank in ranks:
            rank.kill()
