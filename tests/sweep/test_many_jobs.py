"""Runs of many small jobs: workers that nobody asked for, overlap, and a short terminal."""

import threading
from pathlib import Path

import polars as pl
import pytest
from polars.testing import assert_frame_equal

import calsweep
from calsweep.data import devices
from calsweep.io.results.folder import Folder
from calsweep.sweep.cluster import local
from calsweep.sweep.jobs import attempt, plan
from helpers import assert_same, stated

FEW = "calibrators=none", "bootstrap.resamples=50"


@pytest.fixture
def few_are_many(monkeypatch):
    monkeypatch.setattr(plan, "_MOST_SHOWN", 3)
    monkeypatch.setattr(plan, "_FIRST_SHOWN", 2)
    monkeypatch.setattr("calsweep.cli.terminal._PARTS_TO_JOIN", 2)
    monkeypatch.setattr("calsweep.sweep.cluster.missing._JOBS_AT_ONCE", 2)
    monkeypatch.setattr(local, "_JOBS_A_WORKER", 2)


@pytest.fixture
def started(few_are_many, monkeypatch):
    """How many jobs each call would have given to workers, of which none is started."""
    calls = []
    monkeypatch.setattr(devices, "allowed_threads", lambda: 2)
    monkeypatch.setattr(local, "_run_on_workers", lambda jobs, *_: calls.append(len(jobs)))
    return calls


@pytest.mark.slow
def test_workers_give_what_one_process_does(few_are_many, sources, command, monkeypatch):
    monkeypatch.setattr(devices, "allowed_threads", lambda: 2)
    path = sources(5)
    alone = calsweep.run(path, "alone", ["cluster=none"])
    monkeypatch.setattr(attempt, "run_job", None)  # so only another process can run one
    Path("runs/5.parquet").write_text("damaged")
    status, out, _ = command("run", path, "-o", "out")
    assert (status, "5 jobs done, 0 skipped as done before, 1 failed" in out) == (2, True)
    found = calsweep.load("out").metrics.sort("step", maintain_order=True)
    assert_frame_equal(found, alone.metrics, rel_tol=1e-9)


def test_when_workers_are_started(started, sources, command, monkeypatch):
    path = sources(5)
    command("run", path, "-o", "a", *FEW)
    command("run", path, "-o", "b", *FEW, "cluster=none")
    command("run", path, "-o", "b", *FEW)  # all are done
    monkeypatch.setattr(local, "_SMALL_BYTES", 100)
    command("run", path, "-o", "c", *FEW)
    monkeypatch.setattr(local, "_SMALL_BYTES", 1 << 20)
    monkeypatch.setattr(devices, "may_have_gpu", lambda: True)
    command("run", path, "-o", "d", *FEW)
    assert started == [5]
    assert [len(calsweep.load(out).jobs) for out in "bcd"] == [5, 5, 5]


def test_a_job_that_is_not_shown_still_has_its_verdict(few_are_many, write, command):
    for step in range(7):
        write(f"{step}.parquet", **stated(2000, gap=0.3 if step == 5 else 0), id=[*range(1000)] * 2)
    words = "run", "{step}.parquet", "-o", "out", *FEW, "gate.epsilon=0.15", "cluster=none"
    for said in "7 jobs done", "7 skipped":
        status, out, _ = command(*words)
        assert (status, said in out, "figures of 5 more jobs" in out) == (3, True, True), out
        assert "7 checks: 6 pass, 0 inconclusive, 1 fail" in out


@pytest.mark.parametrize("table", ["bins", "metrics", "jobs"])
def test_a_damaged_part_is_redone_though_it_is_not_shown(table, started, sources, command):
    words = "run", sources(5), "-o", "out", *FEW
    command(*words, "cluster=none")
    before = calsweep.load("out")
    part = Path("out", table, f"{before.jobs['job'][-1]}.parquet")
    content = bytearray(part.read_bytes())
    content[32:48] = bytes(16)
    part.write_bytes(content)
    assert "1 job done, 4 skipped" in command(*words)[1]
    assert_same(calsweep.load("out"), before, 0)


def test_one_job_is_written_and_another_opened_while_a_third_is_computed(sources, monkeypatch):
    path, write, run_job, inputs_of = sources(3), Folder.write, attempt.run_job, attempt.inputs_of
    together, met = threading.Barrier(3, timeout=30), []

    def meeting(function, is_its_turn):
        def met_first(*given):
            if is_its_turn(*given):
                met.append(together.wait())
            return function(*given)

        return met_first

    monkeypatch.setattr(attempt, "_SHORT", 1000)
    monkeypatch.setattr(Folder, "write", meeting(write, lambda *_: not met))
    is_second = lambda inputs, *_: "1." in inputs.source.name  # noqa: E731
    monkeypatch.setattr(attempt, "run_job", meeting(run_job, is_second))
    monkeypatch.setattr(attempt, "inputs_of", meeting(inputs_of, lambda job, _: "2." in job.path))
    results = calsweep.run(path, "out", FEW)
    assert (len(met), results.jobs["step"].to_list()) == (3, [0, 1, 2])
    assert len(pl.read_parquet(Path("out") / "metrics")) == len(results.metrics)
