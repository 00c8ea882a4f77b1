"""One source on two ranks of one core beside one, the bytes sent, and what more ranks would cost.

    python -m speed.two_ranks [--rows 4000000]

The source is ten shards of 100 logits in 10 slices, of which the first two are fitted on. Each rank
is a process on a core of its own, and stays up between runs, so start-up is not counted.
"""

import collections
import copy
import math
import multiprocessing
import os
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from unittest import mock

import polars as pl
import pyarrow.parquet as pq
from polars.testing import assert_frame_equal

import calsweep
from calsweep.config.groups import OwnConfigs
from calsweep.core import machine, wire
from calsweep.core.fold import added
from calsweep.core.ranks import ALONE, Ranks
from calsweep.sweep.cluster.group import Group, Seat
from calsweep.sweep.jobs.attempt import Watcher
from calsweep.sweep.run import Sweep
from common.files import write_logits
from common.report import Aims, hardware, markdown, medians, read_sizes

CLASSES, SHARDS, SLICES, LINK_BYTES_A_SECOND = 100, 10, 10, 1.25e9
SETTINGS = "slices=group", "device=cpu", "resume=false", "cluster=torchrun"


def write_shards(folder: Path, rows: int) -> Path:
    whole = write_logits(folder.with_suffix(".all"), rows, CLASSES, rows // 100, groups=SLICES)
    file, step = pq.ParquetFile(whole), 100 // SHARDS
    folder.mkdir()
    for shard in range(SHARDS):
        table = file.read_row_groups(range(shard * step, (shard + 1) * step))
        pq.write_table(table, folder / f"{shard}.parquet", rows // 100, compression="none")
    whole.unlink()
    return folder


def job(source: Path, ranks: Ranks) -> None:
    out, outcomes = source.with_suffix(f".out{ranks.size}"), []
    Sweep([str(source)], out, SETTINGS, OwnConfigs(), False, lambda *_: ranks).run(
        Watcher(outcomes.append)
    )
    assert [outcome.status for outcome in outcomes] == ["done"], outcomes


def rank(number: int, small: Path, large: Path) -> tuple[dict[str, float], list[int]]:
    """Seconds, and the bytes that this rank sent for each source."""
    os.sched_setaffinity(0, [sorted(os.sched_getaffinity(0))[number]])
    group = Group.through_file(small.with_name("store"), Seat(number, 2, number, 2), 600)
    sent, seconds = [0], {}
    if number:
        begin = Group.together

        def counting(*arguments: object) -> object:
            result = begin(*arguments)
            sent.append(group.bytes_sent)
            return result

        with mock.patch.object(Group, "together", counting):
            group.follow()
    else:
        for source in small, large:
            job(source, group)
            sent.append(group.bytes_sent)
        seconds = medians({"one": partial(job, large, ALONE), "two": partial(job, large, group)})
        group.close()
    return seconds, [sent[1], sent[2] - sent[1]]


def exchanges(source: Path) -> pl.DataFrame:
    """For each step of a job: its summary's size, and the time to pack, unpack and add it."""
    steps = collections.defaultdict(lambda: [0, 0.0])

    class Weighing(Ranks):
        def total(self, part, step, *, everywhere=True):
            twin, start = copy.deepcopy(part), time.perf_counter()
            packed = bytearray().join(wire.encode(part))
            added(twin, wire.decode(packed))
            name = step if step.startswith(("fit", "score")) else "all other steps"
            steps[name][0] += len(packed)
            steps[name][1] += time.perf_counter() - start
            return part

    job(source, ALONE)  # which loads the libraries
    job(source, Weighing())
    rows = [(name, size / 1e3, 1e3 * seconds) for name, (size, seconds) in steps.items()]
    return pl.DataFrame(rows, ["step", "kB", "ms to pack, unpack and add"], orient="row")


def main() -> int:
    rows, aims = read_sizes(__doc__, rows=4_000_000).rows, Aims()
    print(f"{rows:,} × {CLASSES} logits on {hardware()}")
    with tempfile.TemporaryDirectory() as folder:
        small, large = (write_shards(Path(folder, str(n)), n) for n in (rows // 4, rows))
        steps = exchanges(large)
        os.environ.update(machine.thread_settings(1))
        with ProcessPoolExecutor(2, multiprocessing.get_context("spawn")) as pool:
            (seconds, first), (_, second) = pool.map(rank, range(2), [small] * 2, [large] * 2)
        # Each number of ranks has its own sample, so T is the same only to its tolerance.
        tables = (calsweep.load(large.with_suffix(f".out{n}")).metrics for n in (1, 2))
        assert_frame_equal(*tables, rel_tol=1e-6, abs_tol=1e-6)
    sent = [(a + b) / 1e6 for a, b in zip(first, second, strict=True)]
    print(f"One rank {seconds['one']:.2f} s, and two {seconds['two']:.2f} s")
    print(f"Sent: {sent[0]:.2f} MB for a quarter of the rows, and {sent[1]:.2f} MB for all\n")
    print(markdown(steps, 1))
    # A level of the tree is counted twice, up and down, though the scores only go up.
    level = 2 * (steps[:, 1].sum() * 1e3 / LINK_BYTES_A_SECOND + steps[:, 2].sum() / 1e3)
    for ranks in 64, 1024:
        print(f"Estimate for {ranks:,} ranks at 10 Gbit/s: {math.log2(ranks) * level:.2f} s")
    aims.at_least("two ranks over one", seconds["one"] / seconds["two"], 1.7)
    aims.at_most("bytes at four times the rows", sent[1] / sent[0], 1.05)
    return aims.status


if __name__ == "__main__":
    sys.exit(main())
