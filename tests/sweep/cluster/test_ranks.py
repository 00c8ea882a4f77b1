"""Ranks as threads of this process, which still meet through a store and talk through gloo."""

import collections
import datetime
import functools
import itertools
import math
import os
import re
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest import mock

import numpy as np
import polars as pl
import pytest
import torch
import torch.distributed as dist
from hypothesis import given
from hypothesis import strategies as st

from calsweep import InputError
from calsweep.core import machine
from calsweep.core.ranks import Piece, deal
from calsweep.core.tree import meet
from calsweep.engine import budget, summarise
from calsweep.io.read import paths
from calsweep.io.read.shards import ParquetShard
from calsweep.io.read.spans import SpanReader
from calsweep.sweep.cluster import group as group_module
from helpers import METRICS, assert_same, overconfident, stated
from ranks import on_ranks

ROWS = 600
LOGITS, LABELS = overconfident(ROWS, 4, dtype=np.float64)
_rng = np.random.default_rng(1)
COLUMNS = {
    "logits": LOGITS,
    "label": LABELS,
    "w": _rng.lognormal(size=ROWS),
    "unit": _rng.integers(150, size=ROWS).astype(float),
    "item": np.arange(ROWS) // 4,
    "shared": LABELS[::4].repeat(4),
    "turn": np.arange(ROWS) % 4,
    "part": ["val"] * 150 + ["test"] * (ROWS - 150),
    # One rank alone sees the model a, and the topic late.
    "model": [*_rng.choice(["b", "c"], ROWS - 30), *["a"] * 30],
    "topic": [*_rng.choice(["x", "y", None], ROWS - 5), *["late"] * 5],
}
SMALL = ["bootstrap={resamples:200,buckets:32}", "binning.bins=6", "slices=topic"]
JOBS = {
    "sums": ["data={by:model,weight:w}", "temperatures=2", "gate.epsilon=0.1"],
    "units": ["data.id=unit", "split.column=part", "gate.epsilon=0.1"],
    "metrics": [f"metrics=[{','.join(METRICS)}]", "binning.scheme=[width,mass]"],
    "calibrators": ["calibrators=[none,vector,platt,beta,isotonic,histogram]", "split.column=part"],
    "studies": ["studies=[tail,drift,robustness]", "data={id:unit,condition:turn}"],
    "agents": [
        "studies=[repeats,severity,abstention,routing,verification]",
        "data={id:item,agent:turn,severity:harm}",
        "split.column=part",
    ],
    "sets and a search": [
        "studies=[conformal,discover]",
        "discover.columns=[topic,w]",
        "data={by:model,weight:w}",
    ],
    "several labels": ["data={multilabel:true,label:flags}", "gate.epsilon=0.1"],
    "shares": ["data={fractional:true,logits:w,label:harm}", "calibrators=[temperature,platt]"],
    "judges": ["studies=judges", "data={id:item,agent:turn,label:shared}", "gate.epsilon=0.9"],
    "a model as baseline": ["data={by:turn,id:item,label:shared}", "compare.baseline=1"],
    "another source as baseline": ["compare.baseline=other.parquet"],
    "a fit source": ["split.fit_path=other.parquet"],
    "folds from a column": ["split.fold_column=turn", "data.id=null"],
    "the exact bootstrap": ["bootstrap.buckets=null", "data.by=model"],
    "merged levels": ["metrics=[ece,auroc]", "binning.scheme=mass", "memory_gb=0"],
}


@pytest.fixture(autouse=True)
def _environment(monkeypatch):
    monkeypatch.setattr(budget, "FEWEST_LEVELS", 100)
    with mock.patch.dict(os.environ):  # a rank sets some variables of its process
        yield


def assert_same_job(shared, alone, tolerance):
    assert_same(shared, alone, tolerance)
    columns = "^rows_.*$", "warnings", "classes", "fingerprint"
    assert shared.jobs.select(columns).equals(alone.jobs.select(columns))
    assert shared.calibrators.drop("parameters").equals(alone.calibrators.drop("parameters"))


@pytest.fixture
def shards(write):
    """Two files with uneven row groups, fewer than five in all."""
    columns = COLUMNS | {"harm": COLUMNS["shared"] / 4, "flags": LOGITS[::-1] > 0}
    for number, (rows, group_rows) in enumerate([(slice(400), 170), (slice(400, None), 500)]):
        part = {name: column[rows] for name, column in columns.items()}
        write(f"big/{number}.parquet", {"row_group_size": group_rows}, **part)
    write("other.parquet", **columns | {"logits": LOGITS / 2})
    return "big"


@pytest.mark.slow
@pytest.mark.parametrize("name", JOBS)
def test_any_number_of_ranks_gives_the_same_tables(name, shards, run, block_bytes):
    block_bytes(2000)
    alone = run(shards, *SMALL, *JOBS[name])
    for size in 1, 2, 3, 5:
        _, shared, _ = on_ranks(size, shards, *SMALL, *JOBS[name])
        assert_same_job(shared, alone, 1e-5 if name == "calibrators" else 1e-9)
        assert shared.jobs["device"].item() == ",".join(["cpu"] * size)


@pytest.mark.parametrize("size", [2, 3, 5])
def test_ranks_take_the_cards_in_turn(size, gpu, shards, run):
    settings = *SMALL, *JOBS["sums"], "split.folds=2"
    _, shared, _ = on_ranks(size, shards, *settings)
    assert_same_job(shared, run(shards, *settings, "device=cpu"), 2e-5)
    cards = [f"cuda:{rank % torch.cuda.device_count()}" for rank in range(size)]
    assert shared.jobs["device"].item() == ",".join(cards)


@pytest.mark.parametrize("layout", ["one.csv", "hive", "two rows", "lists"])
def test_other_layouts(layout, run, write):
    frame = pl.DataFrame(stated(2 if layout == "two rows" else 300))
    settings = ["calibrators=none", "bootstrap.resamples=200"]
    if layout == "hive":
        for model, part in enumerate(frame.iter_slices(70)):
            Path(f"hive/model={model % 2}").mkdir(parents=True, exist_ok=True)
            part.write_csv(f"hive/model={model % 2}/{model}.csv")
        settings.append("data.by=model")
    elif layout == "lists":
        write(
            layout, logits=[row[: 2 + at // 200] for at, row in enumerate(LOGITS)], label=LABELS % 2
        )
    else:
        (frame.write_csv if layout == "one.csv" else frame.write_parquet)(layout)
    assert_same_job(on_ranks(3, layout, *settings)[1], run(layout, *settings), 1e-9)


@given(st.lists(st.integers(100, 10_000), min_size=1, max_size=200), st.integers(1, 9))
def test_shares_are_even_by_bytes_and_hold_every_row_once(sizes, ranks):
    pieces = [
        Piece(at // 3, range(at % 3 * 1000, at % 3 * 1000 + 1000), s) for at, s in enumerate(sizes)
    ]
    shares = deal(pieces, ranks)
    dealt = sorted((shard, rows.start, rows.stop) for share in shares for shard, rows, _ in share)
    assert sum(stop - start for _, start, stop in dealt) == 1000 * len(sizes)
    assert all(a[0] < b[0] or a[2] == b[1] for a, b in itertools.pairwise(dealt))
    loads = [sum(piece.size for piece in share) for share in shares]
    assert sum(loads) == pytest.approx(sum(sizes))
    assert max(loads) <= 1.05 * sum(sizes) / ranks + 10
    assert sum(start % 1000 > 0 for _, start, _ in dealt) <= ranks


def test_a_fit_on_the_first_rows_has_work_for_every_rank():
    shares = deal([Piece(shard, range(10), 1) for shard in range(1000)], 4)
    assert [sum(piece.shard < 200 for piece in share) for share in shares] == [50] * 4


def test_ranks_read_their_own_shards_and_send_no_more_for_more_rows(write, monkeypatch):
    footer = ParquetShard._read_footer
    readers, footers = collections.defaultdict(set), collections.Counter()
    read = SpanReader.read

    def noting(reader, *arguments):
        readers[reader.shard.relative].add(reader.source.ranks.rank)
        return read(reader, *arguments)

    monkeypatch.setattr(SpanReader, "read", noting)
    monkeypatch.setattr(
        ParquetShard, "_read_footer", lambda shard: footers.update([shard.path]) or footer(shard)
    )
    sent = []
    for rows in 12_000, 120_000:
        for number in range(6):
            columns = {name: np.roll(column, number) for name, column in stated(rows).items()}
            write(f"{rows}/{number}.parquet", {"compression": "none"}, **columns)
        groups = on_ranks(3, str(rows), "bootstrap.buckets=32", "split.folds=2")[2]
        sent.append(sum(group.bytes_sent for group in groups))
    assert sorted(map(sorted, readers.values())) == [[0], [0], [1], [1], [2], [2]]
    assert set(footers.values()) == {1}
    assert 10_000 < sent[1] < 1.05 * sent[0]


def test_the_first_bad_row_ends_its_job_on_all_ranks_and_the_next_is_done(write):
    bad = np.where(np.isin(np.arange(ROWS), [170, 220, 590])[:, None], math.nan, LOGITS)
    write("runs/a.parquet", {"row_group_size": 50}, logits=bad, label=LABELS)
    write("runs/b.parquet", logits=LOGITS, label=LABELS)
    for size in 2, 3, 5:
        (failed, done), results, _ = on_ranks(size, "runs/*.parquet")
        assert isinstance(failed.error, InputError)
        assert str(failed.error).startswith("runs/a.parquet, column 'logits', row 170 ")
        assert (done.status, results.metrics["source"].unique().item()) == (
            "done",
            "runs/b.parquet",
        )


@pytest.fixture
def slow(write, block_bytes, monkeypatch):
    """A source of 300 batches, and a way to run some code as each is scored."""
    block_bytes(64)
    path = write(options={"row_group_size": 100}, logits=LOGITS, label=LABELS)
    summarise_batch = summarise.Summariser.of_batch

    def slow(step):
        def stepping(self, batch):
            step(self._plan.source.ranks.rank)
            return summarise_batch(self, batch)

        monkeypatch.setattr(summarise.Summariser, "of_batch", stepping)
        return path, "calibrators=none"

    return slow


def test_a_failure_does_not_wait_for_the_others_to_end_their_pass(slow, monkeypatch):
    monkeypatch.setattr(group_module, "GRACE_SECONDS", 0)
    scored = []

    def step(rank):
        if rank:
            raise OSError("the disk is gone")
        scored.append(time.sleep(0.1))

    (outcome,), _, _ = on_ranks(2, *slow(step))
    assert str(outcome.error).startswith("OSError: the disk is gone (Seen by rank 1, on ")
    assert len(scored) < 150


def test_a_rank_that_reads_nothing_ends_the_job(slow):
    release = threading.Event()
    try:
        (outcome,), _, groups = on_ranks(
            3, *slow(lambda rank: rank == 2 and release.wait()), timeout=2
        )
    finally:
        release.set()
    assert re.match(r"Rank 2, on \S+, has read nothing for \d+ seconds", str(outcome.error))
    assert all(group.is_broken for group in groups)
    assert not list(Path().glob("out*/metrics/*"))


def test_progress_is_of_the_whole_job(slow):
    shown = []
    on_ranks(3, *slow(lambda _: time.sleep(0.04)), progress=lambda *seen: shown.append(seen))
    assert 0.5 < max(share for task, share in shown if task == "score") <= 1 + 1e-9


def test_ranks_that_see_other_files_refuse_to_go_on(shards, monkeypatch):
    files_under, calls = paths.files_under, itertools.count()

    def listing(folder):
        files = list(files_under(folder))
        return files[:1] if threading.current_thread().daemon and next(calls) else files

    monkeypatch.setattr(paths, "files_under", listing)
    (outcome,), _, _ = on_ranks(2, shards)
    assert "They need the same files" in str(outcome.error)


def test_ranks_with_other_memory_make_one_plan(shards, run, monkeypatch):
    alone = run(shards, *SMALL, *JOBS["merged levels"])
    for name in "budget_bytes", "cache_bytes":
        sizes = itertools.cycle([0, 10**9, 10**9])
        monkeypatch.setattr(machine, name, lambda _, sizes=sizes: next(sizes))
    assert_same_job(on_ranks(3, shards, *SMALL, *JOBS["merged levels"][:2])[1], alone, 1e-6)


def test_ranks_count_units_and_sample_their_fit_together(write, run, monkeypatch):
    monkeypatch.setattr("calsweep.data.keys.pairs._LEAST_ROOM", 50_000)
    logits, labels = overconfident(140_000)
    ids = np.random.default_rng(0).integers(9000, size=len(labels))
    path = write(options={"row_group_size": 20_000}, logits=logits, label=labels, id=ids)
    settings = "data.id=id", "memory_gb=0", "gate.epsilon=0.5"
    assert_same(on_ranks(3, path, *settings)[1], run(path, *settings), 3e-5)


@pytest.mark.parametrize("suffix", ["csv", "jsonl", "json", "arrow", "npz"])
def test_ranks_share_the_files_of_every_format(suffix, run):
    os.mkdir("files")
    for number in range(2):
        columns = {name: np.roll(column, number) for name, column in stated(200).items()}
        frame, path = pl.DataFrame(columns), f"files/{number}.{suffix}"
        savers = {"csv": frame.write_csv, "jsonl": frame.write_ndjson, "json": frame.write_json}
        savers |= {"arrow": frame.write_ipc, "npz": functools.partial(np.savez, **columns)}
        savers[suffix](path)
    path = "files/0.json" if suffix == "json" else "files"
    (outcome,), shared, _ = on_ranks(2, path)
    assert outcome.error is None
    assert_same_job(shared, run(path), 1e-9)


def test_ranks_meet_in_a_store_that_earlier_ones_have_left_at_any_point():
    store, patience = dist.HashStore(), datetime.timedelta(seconds=20)
    with pytest.raises(RuntimeError):  # one that waited in vain
        meet(store, 0, 3, datetime.timedelta(seconds=0.05))

    def rank(number, attempt):
        time.sleep(0.1 * (number == attempt))
        part = meet(store, number, 3, patience)
        return part.add("arrived", 1)

    for attempt in range(3):
        with ThreadPoolExecutor(3) as pool:
            assert sorted(pool.map(rank, range(3), [attempt] * 3)) == [1, 2, 3]
