"""The same command again does only what is missing, whatever happened the first time."""

import json
import os
import re
import shutil
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import polars as pl
import pyarrow.parquet as pq
import pytest

import calsweep
from calsweep import InputError
from calsweep.config import record
from calsweep.config.compose import compose_one
from calsweep.config.groups import OwnConfigs
from calsweep.io.results import schema
from calsweep.io.storage.location import Location
from calsweep.sweep.jobs.attempt import Watcher
from calsweep.sweep.run import Sweep
from helpers import assert_same_tables, overconfident, started, statuses

LOGITS, LABELS = overconfident(60)


@pytest.fixture
def totals(command):
    """Run into `out`, and give how many jobs were done, skipped and failed."""

    def totals(*words):
        _, out, _ = command("run", *words, "-o", "out")
        line = re.search(r"(\d+) jobs? done(?:, (\d+) skipped as done before, (\d+) failed)?", out)
        return tuple(int(count or 0) for count in line.groups())

    return totals


def test_only_what_is_missing_is_done(sources, totals, command):
    assert totals(sources(2)) == (2, 0, 0)
    before = calsweep.load("out").jobs
    assert totals(sources(0)) == (0, 2, 0)
    shutil.copy("runs/0.parquet", "runs/2.parquet")
    assert totals(sources(0)) == (1, 2, 0)
    assert calsweep.load("out").jobs.head(2).equals(before)
    shown = command("run", sources(0), "-o", "out")[1]
    assert all(
        f"{v:.4f}" in shown for v in calsweep.load("out").metrics.filter(metric="ece")["value"]
    )


@pytest.mark.parametrize(
    ("override", "redone"),
    [
        *(
            (each, False)
            for each in ["device=cpu", "memory_gb=0", "cluster=local", "split.folds=5"]
        ),
        *((each, True) for each in ["bootstrap.seed=1", "sweep=quick", "resume=false"]),
        ("data.ignore_label=0", True),
    ],
)
def test_settings(override, redone, preds, totals):
    totals(preds)
    assert totals(preds, override) == (int(redone), int(not redone), 0)
    calsweep.run(preds, "fresh", [override] * redone)
    assert_same_tables("out", "fresh")


def test_another_spelling_of_the_path_is_the_same_job(preds, totals):
    totals(preds)
    assert totals(os.path.abspath(preds)) == totals(Path(preds).absolute().as_uri()) == (0, 1, 0)


def test_a_project_that_moves_or_is_reached_by_a_link(sources, totals, monkeypatch, tmp_path):
    totals(sources(2))
    os.mkdir("moved")
    for name in "runs", "out":
        os.rename(name, f"moved/{name}")
    monkeypatch.chdir("moved")
    os.symlink("runs", "link")
    assert totals(sources(0)) == totals("link/{step}.parquet") == (0, 2, 0)
    assert totals(f"{tmp_path}/moved/runs/{{step}}.parquet", "resume=false") == (2, 0, 0)
    assert totals(sources(0)) == (0, 2, 0)
    os.symlink("1.parquet", "runs/9.parquet")
    assert totals(sources(0)) == (1, 2, 0)
    assert len(calsweep.load("out").jobs) == 3


def test_a_glob_passes_over_results(sources, totals):
    sources(1)
    assert (totals("**/*.parquet"), totals("**/*.parquet")) == ((1, 0, 0), (0, 1, 0))


def test_another_prediction_column_or_capture_is_another_result(write, totals):
    write("a_b.parquet", logits=LOGITS, probs=np.full((60, 5), 0.2), label=LABELS)
    totals("{x}_b.parquet", "data.logits=logits")
    assert totals("{x}_b.parquet", "data.logits=logits") == (0, 1, 0)
    assert totals("{x}_b.parquet", "data.probs=probs") == (1, 0, 0)
    assert totals("a_{x}.parquet", "data.probs=probs") == (1, 0, 0)
    assert calsweep.load("out").jobs.select("x", "input_kind").rows() == [("b", "probs")]


@pytest.mark.parametrize("changed", ["shards/0.parquet", "val.parquet"])
def test_new_content_of_the_same_size_and_time(changed, write, totals):
    plain = {"compression": "none", "use_dictionary": False}
    for name in "shards/0.parquet", "val.parquet":
        write(name, plain, logits=LOGITS, label=LABELS)
    words = "shards", "split.fit_path=val.parquet"
    totals(*words)
    before = os.stat(changed)
    write(changed, plain, logits=LOGITS * 2, label=LABELS)
    os.utime(changed, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert os.stat(changed).st_size == before.st_size
    assert totals(*words) == (1, 0, 0)
    write("shards/1.parquet", logits=LOGITS, label=LABELS)
    assert (totals(*words), totals(*words)) == ((1, 0, 0), (0, 1, 0))


def test_a_key_that_the_record_does_not_know():
    default, other = compose_one(), compose_one(["bootstrap.seed=1"])
    older = json.loads(record.recorded_config(default, "logits"))
    del older["bootstrap"]["seed"]
    assert record.gives_the_same(json.dumps(older), default, "logits")
    assert not record.gives_the_same(json.dumps(older), other, "logits")


@pytest.mark.parametrize("table", schema.TABLES)
@pytest.mark.parametrize("harm", ["remove", "cut off", "swap"])
def test_a_job_is_done_only_when_all_its_tables_are(table, harm, sources, totals):
    totals(sources(2))
    shutil.copytree("out", "before")
    part = min(Path("out", table).iterdir())
    if harm == "remove":
        part.unlink()
    elif harm == "cut off":
        part.write_bytes(part.read_bytes()[:-20])
    else:
        calsweep.run(sources(0), "other", ["split.seed=1"])
        shutil.copy(Path("other", table, part.name), part)
    assert totals(sources(0)) == (1, 1, 0)
    assert_same_tables("out", "before")


def test_load_names_a_part_that_is_gone(preds, monkeypatch):
    monkeypatch.setattr("time.sleep", lambda _: None)
    calsweep.run(preds, "out")
    shutil.rmtree("out/bins")
    with pytest.raises(InputError, match=r"out/bins/\w+.parquet: this part .* is missing"):
        calsweep.load("out")


def test_a_failure_is_forgotten_once_the_job_is_current_again(preds, totals, command):
    totals(preds)
    assert command("run", preds, "-o", "out", "data.label=y")[0] == 2
    assert calsweep.load("out").jobs["status"].to_list() == ["done", "failed"]
    assert totals(preds) == (0, 1, 0)
    assert calsweep.load("out").jobs["status"].to_list() == ["done"]


def test_a_full_disk_costs_the_jobs_that_meet_it(sources, command, monkeypatch, totals):
    write, writes = Location.write, iter(range(100))

    def full_for_a_while(location, content):
        if next(writes) in (7, 8):  # in the second job, and then in the record of its failure
            raise OSError(28, "No space left on device")
        write(location, content)

    monkeypatch.setattr(Location, "write", full_for_a_while)
    status, out, err = command("run", sources(3), "-o", "out")
    assert (status, statuses("out")) == (1, {0: "done", 2: "done"})
    assert "1 failure could not be written" in err
    assert out.splitlines()[-1].startswith("Failed: runs/1.parquet.")
    assert totals(sources(0)) == (1, 2, 0)


# A sweep for each step that changes the results folder, killed just before that step. They are
# forked from one process, as importing torch each time would take minutes.
KILLED_AT_EVERY_STEP = """
import itertools, os, shutil, signal, sys
import calsweep.api, calsweep.kernels.cpu.runs, scipy.special, torch.utils.dlpack
from calsweep.kernels import check
import torch
list(check.check(torch.device("cpu"), [torch.float32], [5]))
import pandas  # pyarrow would import it in every fork, and compose would read conf/
from calsweep.config.compose import compose, compose_one
from calsweep.kernels.cpu.hashing import hash_into
compose([])
hash_into(torch.arange(2, dtype=torch.int32).numpy(), 0, 2)

# pyarrow changes files without the audit events that `os` and `open` raise.
from calsweep.io.storage.location import Location
def audited(method):
    return lambda location: sys.audit("storage", location.path) or method(location)
for name in "create", "remove", "remove_tree":
    setattr(Location, name, audited(getattr(Location, name)))

for step in itertools.count():
    out = f"killed/{step}"
    if os.path.exists("earlier"):
        shutil.copytree("earlier", out)
    if not os.fork():
        steps = itertools.count()
        def kill(event, arguments):
            changes = event in ("os.mkdir", "os.rename", "os.remove", "os.rmdir", "storage")
            if (changes or (event == "open" and arguments[1] == "w")) and out in str(arguments[0]):
                if next(steps) == step:
                    os.kill(os.getpid(), signal.SIGKILL)
        sys.addaudithook(kill)
        calsweep.api.run(sys.argv[1], out)
        os._exit(0)
    if (status := os.waitstatus_to_exitcode(os.wait()[1])) != -signal.SIGKILL:
        sys.exit(status)
"""


@pytest.mark.slow
@pytest.mark.parametrize("replacing", [False, True])
def test_sigkill_at_every_step(replacing, sources):
    glob = sources(2)
    expected = calsweep.run(glob, "undisturbed")
    earlier = calsweep.run(glob, "earlier" if replacing else "unused", ["binning.bins=3"])
    subprocess.run(
        [sys.executable, "-c", KILLED_AT_EVERY_STEP, glob],
        check=True,
        env=os.environ | {"OMP_NUM_THREADS": "1"},
        timeout=300,
    )
    folders = list(Path("killed").iterdir())
    assert len(folders) > 25
    for out in folders:
        tables = {t: pl.read_parquet(out / t) for t in schema.TABLES if (out / t).exists()}
        assert not any(frame.is_duplicated().any() for frame in tables.values())
        for job in tables["jobs"].filter(status="done").to_dicts() if "jobs" in tables else []:
            origin = earlier if json.loads(job["config"])["binning"]["bins"] == [3] else expected
            for name in "metrics", "bins":
                own = (
                    frame.filter(job=job["job"]) for frame in (tables[name], getattr(origin, name))
                )
                assert next(own)["bins"].equals(next(own)["bins"])
        calsweep.run(glob, out)
        assert_same_tables(out, "undisturbed")


def test_what_a_killed_writer_left_aside_is_cleared_in_time(preds):
    for name, changed in (".writing-old", (0, 1)), (".writing-new", None):
        Path("out", name).mkdir(parents=True)
        os.utime(Path("out", name), changed)
    calsweep.run(preds, "out")
    assert [path.name for path in Path("out").glob(".*")] == [".writing-new"]


@pytest.fixture
def in_step(monkeypatch):
    """Run two sweeps into `out`, which take turns at being the last to put a part in place."""
    publish, together, turn = Location.publish, threading.Barrier(2), threading.local()

    def publish_in_turns(location, target):
        turn.count += 1
        for slot in range(2):
            if turn.count <= len(schema.TABLES):
                together.wait(60)
            if slot == (turn.count + turn.number) % 2:
                publish(location, target)

    def sweep(number, arguments):
        turn.count, turn.number = 0, number
        try:
            return calsweep.run(arguments[0], "out", arguments[1:])
        except InputError as error:
            return error

    def in_step(*both):
        with monkeypatch.context() as patch, ThreadPoolExecutor(2) as pool:
            patch.setattr(Location, "publish", publish_in_turns)
            return list(pool.map(sweep, range(2), both))

    return in_step


def test_two_sweeps_with_their_own_sources(sources, in_step):
    calsweep.run(sources(2), "alone")
    in_step(["runs/[0].parquet"], ["runs/[1].parquet"])
    assert len(calsweep.load("out").metrics) == len(calsweep.load("alone").metrics)


def test_two_sweeps_with_one_job_leave_one_whole_edition(preds, in_step):
    for bins in 3, 4:
        calsweep.run(preds, str(bins), [f"binning.bins={bins}"])
    in_step([preds, "binning.bins=3"], [preds, "binning.bins=4"])
    (bins,) = json.loads(pl.read_parquet("out/jobs")["config"].item())["binning"]["bins"]
    assert_same_tables("out", str(bins))


def test_two_sweeps_with_other_key_columns_never_mix(sources, in_step):
    calsweep.run(sources(2), "alone")
    ends = in_step(["runs/0.parquet"], ["r{key}/1.parquet"])
    assert any("A folder holds one set" in str(end) for end in ends)
    schemas = {str(pq.read_schema(part).names[:3]) for part in Path("out").glob("metrics/*")}
    assert len(schemas) <= 1


def test_a_sweep_that_another_overtakes(sources):
    late, outcomes = Sweep([sources(1)], "out", [], OwnConfigs(), False), []
    before = calsweep.run("runs/0.parquet", "out")
    late.run(Watcher(outcomes.append))
    assert "another run has written the key columns none" in str(outcomes[0].error)
    assert calsweep.load("out").metrics.equals(before.metrics)


def test_failures_alone_do_not_bind_a_folder(sources, monkeypatch, command):
    with monkeypatch.context() as patch:
        patch.setattr("calsweep.engine.pipeline.measure", lambda *_: 1 / 0)
        assert command("run", sources(1), "-o", "out")[0] == 1
    assert statuses("out") == {0: "failed"}
    assert calsweep.run("runs/0.parquet", "out").jobs["status"].to_list() == ["done"]


def test_a_skipped_job_loads_no_kernels_and_no_torch(preds, command):
    words = "run", preds, "-o", "out", "gate.epsilon=0.9", "studies=tail"
    status, _, _ = command(*words)
    with started(*words, env=os.environ | {"PYTHONPROFILEIMPORTTIME": "1"}) as process:
        out, imports = process.communicate()
    assert (process.returncode, "1 skipped" in out) == (status, True)
    loaded = set(re.findall(r"\| +(\w+)", imports))
    assert "pyarrow" in loaded
    assert not loaded & {"torch", "numba", "scipy", "matplotlib"}
