"""A sweep on several ranks, which are threads of this process."""

import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest import mock

import torch.distributed as dist

import calsweep
from calsweep.config.compose import compose
from calsweep.config.record import logins_in
from calsweep.sweep.cluster.group import Group, Seat
from calsweep.sweep.jobs.attempt import Watcher
from calsweep.sweep.run import Sweep


@mock.patch.dict(os.environ)  # a rank sets some variables of its process
def on_ranks(size, path, *overrides, timeout=120, progress=lambda *_: None):
    """Gives the outcomes, the results, and every rank's group."""
    store, out = dist.HashStore(), f"out{len(list(Path().glob('out*')))}"
    groups, outcomes = [None] * size, []

    logins = logins_in([variant.config for variant in compose(overrides)], [path])

    def join(rank):
        groups[rank] = Group(store, Seat(rank, size, rank, size), timeout, logins)
        return groups[rank]

    with ThreadPoolExecutor(size) as pool:
        followers = [pool.submit(lambda r=rank: join(r).follow()) for rank in range(1, size)]
        try:
            sweep = Sweep(
                [path], out, [*overrides, "cluster=torchrun"], [], False, lambda *_: join(0)
            )
            sweep.run(Watcher(outcomes.append, progress))
        finally:
            groups[0].close(7)
        assert groups[0].is_broken or [rank.result() for rank in followers] == [7] * (size - 1)
    is_done = any(outcome.status == "done" for outcome in outcomes)
    return outcomes, calsweep.load(out) if is_done else None, groups
