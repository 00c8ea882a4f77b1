"""cluster=torchrun: the ranks that torchrun started, each of which runs the same command."""

import os
import signal
import sys
from collections.abc import Callable, Sequence

from calsweep.config.record import logins_in
from calsweep.core import messages
from calsweep.core.errors import InputError, JobError
from calsweep.core.lazy import dist
from calsweep.core.ranks import ALONE, Ranks
from calsweep.core.settings import Config
from calsweep.sweep.cluster.group import Group, RankLostError, Seat, end_process

_SEAT = "RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE"


def join(
    at_end: Callable[[Callable[[int], None]], None], configs: Sequence[Config], paths: Sequence[str]
) -> Ranks:
    """Join the group. Only rank 0 returns, to plan the jobs; the others run them and exit."""
    cluster, logins = configs[0].cluster, logins_in(configs, paths)
    if missing := [name for name in (*_SEAT, "MASTER_ADDR") if not os.environ.get(name)]:
        raise InputError(
            f"cluster=torchrun, but {missing[0]} is not set. Start this command as `torchrun "
            "--nproc-per-node N -m calsweep run ...`, or use cluster=local cluster.ranks=N."
        )
    seat = Seat(*(int(os.environ[name]) for name in _SEAT))
    if cluster.ranks not in (None, seat.size):
        raise InputError(f"cluster.ranks={cluster.ranks}, but torchrun started {seat.size}.")
    if seat.size == 1:
        return ALONE
    try:
        store, _, _ = next(dist.rendezvous("env://"))
    except RuntimeError as error:
        raise JobError(f"Rank {seat.rank} cannot reach torchrun's store: {error}") from None
    group = Group(dist.PrefixStore("calsweep", store), seat, cluster.rank_timeout_s, logins)
    # When a rank dies, torchrun terminates the rest. They first find out which one died.
    stopped = f"Rank {seat.rank} was told to stop (SIGTERM), as by torchrun or a preemption."
    signal.signal(signal.SIGTERM, lambda *_: group.watch.doubt(stopped))

    def finish(status: int) -> None:
        group.close(status)
        if group.is_broken:
            end_process(status)

    if not seat.rank:
        at_end(finish)
        return group
    try:
        sys.exit(group.follow([config.row_metrics for config in configs]))
    except RankLostError as error:
        if error.reporter == seat.rank:
            messages.say("error", str(error))
        end_process(1)
