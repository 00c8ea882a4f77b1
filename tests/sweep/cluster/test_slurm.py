"""Against a real one-node Slurm. Skipped where there is none."""

import os
import re
import shutil
import signal
import subprocess
import tempfile
from pathlib import Path

import polars as pl
import pytest
import torch

import calsweep
import local_slurm
from calsweep.config.compose import compose, compose_one
from calsweep.sweep.cluster import ask
from helpers import (
    assert_same,
    assert_same_tables,
    has_ended,
    stall_at,
    stall_rank,
    started,
    statuses,
    wait_for,
)

pytestmark = pytest.mark.slow  # each process that they start imports torch

SMALL = "cluster=slurm", "cluster.cpus_per_task=1", "cluster.mem_gb=2"


@pytest.fixture(scope="module", autouse=True)
def _slurm():
    if reason := local_slurm.obstacle():
        (pytest.fail if os.environ.get("CALSWEEP_REQUIRE_SLURM") else pytest.skip)(reason)
    # Not under pytest's folder, whose paths are too long for a socket.
    with tempfile.TemporaryDirectory() as folder, pytest.MonkeyPatch.context() as patch:
        for name in [name for name in os.environ if name.startswith(("SLURM_", "SBATCH_"))]:
            patch.delenv(name)
        for name, value in local_slurm.start(Path(folder)).items():
            patch.setenv(name, value)
        yield
        local_slurm.stop(Path(folder))


def slurm(*command):
    return subprocess.check_output(command, text=True).strip()


def task_of(flag):
    """Slurm's id of the task that stalls at a flag."""
    environment = Path(f"/proc/{flag.read_text()}/environ").read_text().split("\0")
    variables = dict(each.split("=", 1) for each in environment if each)
    array = "{SLURM_ARRAY_JOB_ID}_{SLURM_ARRAY_TASK_ID}"
    name = array if "SLURM_ARRAY_JOB_ID" in variables else "{SLURM_JOB_ID}"
    return name.format(**variables), variables


def test_an_array_gives_the_tables_of_a_local_run(sources, command):
    glob = sources(7)
    Path("runs/9.parquet").write_text("not yet")
    resources = "cluster.partition=main", "cluster.gpus_per_node=1", "hydra.launcher.timeout_min=7"
    words = "run", glob, "-o", "my results", *SMALL, *resources, "cluster.tasks=2", "device=cpu"
    status, out, err = command(*words)
    assert (status, "7 jobs done, 0 skipped as done before, 1 failed" in out) == (2, True)
    job = re.search(r"8 jobs in 2 tasks as Slurm job (\d+)", err)[1]
    asked = slurm("scontrol", "show", "job", f"{job}_0").split()
    assert {"Partition=main", "TimeLimit=00:07:00", "CPUs/Task=1", "MinMemoryNode=2G"} <= set(asked)
    assert "TresPerNode=gres:gpu:1" in asked or "TresPerNode=gres/gpu:1" in asked
    assert pl.read_parquet("my results/jobs")["threads"].max() == 1
    command("run", glob, "-o", "alone")
    assert_same_tables("my results", "alone")

    os.remove("runs/9.parquet")
    status, out, err = command(*words)
    assert (status, "7 skipped" in out, "Submitted" in err) == (0, True, False)


def test_preempted_killed_and_cancelled_tasks(sources, monkeypatch, command):
    """Task i has the sources i, i + 3 and i + 6. Each is disturbed at its second."""
    glob, stalled = sources(9, rows=60), [f"runs/{step}.parquet" for step in (3, 4, 5)]
    for step in range(1, 9):  # of one size, which decides their order
        shutil.copy("runs/0.parquet", f"runs/{step}.parquet")
    reached = stall_at(monkeypatch, *stalled)
    Path("mine.yaml").write_text("binning: {bins: 7}")
    words = "run", glob, "-o", "out", "--config", "mine.yaml", "device=cpu"
    with started(*words, *SMALL, "cluster.tasks=3") as sweep:
        preempted, killed, cancelled = map(reached, stalled)
        Path("mine.yaml").write_text("binning: {bins: 3}")
        first = pl.read_parquet("out/jobs").sort("step")
        task = task_of(preempted)[0]
        os.kill(int(killed.read_text()), signal.SIGKILL)
        slurm("scancel", task_of(cancelled)[0])
        wait_for(lambda: statuses("out").get(7) == "done" and statuses("out").get(8) == "failed")
        slurm("sbatch", "--partition=urgent", "--cpus-per-task=16", "--mem=1G", "--wrap=true")
        out, err = sweep.communicate(timeout=200)
    assert (sweep.returncode, "6 jobs done, 0 skipped as done before, 3 failed" in out) == (1, True)
    assert "Restarts=1" in slurm("scontrol", "show", "job", task), err
    jobs = pl.read_parquet("out/jobs").sort("step")
    errors = dict(jobs.filter(status="failed").select("step", "error").rows())
    assert {step: re.search("ended as (\\w+)", text)[1] for step, text in errors.items()} == {
        4: "FAILED",
        5: "CANCELLED",
        8: "CANCELLED",
    }
    assert jobs.head(3).equals(first)
    assert pl.read_parquet("out/bins")["bins"].unique().to_list() == [7]

    Path("mine.yaml").write_text("binning: {bins: 7}")
    assert "3 jobs done, 6 skipped" in command(*words, *SMALL, "cluster.tasks=1")[1]
    calsweep.run(glob, "alone", config="mine.yaml")
    assert_same_tables("out", "alone")


def test_a_task_that_runs_out_of_time_is_requeued(sources, monkeypatch):
    """Slurm's warning is sent by hand, as its shortest time limit is a minute."""
    glob, stalled = sources(4), [f"runs/{step}.parquet" for step in range(3)]
    for step in range(1, 4):
        shutil.copy("runs/0.parquet", f"runs/{step}.parquet")
    reached = stall_at(monkeypatch, *stalled[:2])
    limits = "cluster.tasks=1", "cluster.timeout_min=5", "cluster.max_num_timeout=1"
    with started("run", glob, "-o", "out", *SMALL, *limits) as sweep:
        for source in stalled[:2]:  # the second time, its requeues are used up
            os.kill(int(reached(source).read_text()), signal.SIGUSR2)
        _, err = sweep.communicate(timeout=200)
    assert (sweep.returncode, statuses("out")) == (0, dict.fromkeys(range(4), "done"))
    first, _ = re.findall(r"as Slurm job (\d+)", err)
    assert "Restarts=1" in slurm("scontrol", "show", "job", first)


def test_ctrl_c_says_how_to_cancel_and_the_array_goes_on(sources, monkeypatch):
    glob, reached = sources(2), stall_at(monkeypatch, "runs/0.parquet", "runs/1.parquet")
    with started("run", glob, "-o", "out", *SMALL, "cluster.gpus_per_node=1") as sweep:
        flags = [reached(f"runs/{step}.parquet") for step in range(2)]
        sweep.send_signal(signal.SIGINT)
        _, err = sweep.communicate(timeout=60)
    assert sweep.returncode == 130
    assert {task_of(flag)[1]["CUDA_VISIBLE_DEVICES"] for flag in flags} == {"0", "1"}
    flags[0].unlink()
    wait_for(lambda: Path("out/jobs").exists())
    slurm(*re.search(r"To cancel it: (scancel \d+)$", err)[1].split())
    wait_for(lambda: not slurm("squeue", "--noheader"))
    (job,) = pl.read_parquet("out/jobs").to_dicts()
    assert job["step"] == 0
    assert any("Ran on the CPU" in each for each in job["warnings"]) == (job["device"] == "cpu")


def test_more_sources_than_an_array_has_tasks(sources, command):
    glob = sources(1)
    for step in range(1, 1010):
        os.link("runs/0.parquet", f"runs/{step}.parquet")
    words = "sweep=quick", "cluster.tasks=2"
    status, out, _ = command("run", glob, "-o", "out", *SMALL, *words)
    assert (status, "1,010 jobs done" in out) == (0, True)
    assert statuses("out") == dict.fromkeys(range(1010), "done")


def test_an_abandoned_array_is_pointed_out_and_undoes_nothing(sources, command):
    wait = f"cluster.setup=['cd /; until [ -e {os.getcwd()}/go ]; do sleep 0.1; done']"
    with started("run", sources(2), "-o", "out", *SMALL, "cluster.tasks=1", wait) as sweep:
        assert "Submitted" in sweep.stderr.readline()
    err = command("run", sources(0), "-o", "out", "binning.bins=3")[2]
    assert re.search(r"Slurm still has tasks .* scancel \d+", err)
    Path("out/jobs", min(os.listdir("out/jobs"))).unlink()
    Path("go").touch()
    wait_for(lambda: not slurm("squeue", "--noheader"))
    assert sorted(calsweep.load("out").bins["bins"].unique()) == [3, 15]


@pytest.mark.parametrize(
    ("rank", "sent", "cause"),
    [
        (1, signal.SIGKILL, r"Rank 1, on \S+, (ended first \(Killed\)|stopped answering)"),
        (0, signal.SIGSTOP, r"(Rank 0, on \S+,|store has) stopped answering"),
    ],
    ids=["killed", "frozen"],
)
def test_a_lost_rank(rank, sent, cause, folder_of_shards, monkeypatch, command, run):
    reached = stall_rank(monkeypatch, rank)
    words = "run", folder_of_shards, "-o", "out", *SMALL, "device=cpu"
    with started(*words, "cluster.ranks=3", "cluster.rank_timeout_s=15") as sweep:
        pids, _ = reached(3)
        os.kill(pids[rank], sent)
        _, err = sweep.communicate(timeout=60)
    assert "each with 3 ranks of 1 core, 2 GB and no GPU" in err
    assert (sweep.returncode, err.count("error: "), bool(re.search(cause, err))) == (1, 1, True), (
        err
    )
    wait_for(lambda: all(map(has_ended, pids)), 15)
    assert not Path("out/metrics").exists()
    assert command(*words, "cluster.ranks=2")[0] == 0
    assert_same(calsweep.load("out"), run(folder_of_shards))


def test_preempted_ranks_are_requeued_and_each_has_a_gpu(folder_of_shards, monkeypatch, run):
    reached = stall_rank(monkeypatch, 1)
    words = *SMALL, "cluster.ranks=2", "cluster.gpus_per_node=1", "device=cpu"
    with started("run", folder_of_shards, "-o", "out", *words) as sweep:
        _, flag = reached(2)
        task, cards = task_of(flag)[0], set()
        for rank in range(2):
            cards.add(task_of(Path(f"hook/{rank}"))[1]["CUDA_VISIBLE_DEVICES"])
        slurm("sbatch", "--partition=urgent", "--cpus-per-task=16", "--mem=1G", "--wrap=true")
        _, err = sweep.communicate(timeout=200)
    assert (sweep.returncode, cards) == (0, {"0", "1"}), err
    assert "Restarts=1" in slurm("scontrol", "show", "job", task)
    assert calsweep.load("out").jobs["device"].to_list() == ["cpu,cpu"]
    assert_same(calsweep.load("out"), run(folder_of_shards))


def test_a_task_that_cannot_start(sources, command):
    words = "cluster.tasks=1", "cluster.setup=['echo no such module; exit 3']"
    status, _, err = command("run", sources(2), "-o", "out", *SMALL, *words)
    assert (status, statuses("out")) == (1, {0: "failed", 1: "failed"})
    assert err.count("Submitted") == 2
    assert "no such module" in Path(re.search(r"See (.*)", err)[1]).read_text()


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["cluster.partition=nowhere"], "Slurm refused the jobs: invalid partition"),
        (["cluster.logs=50%"], "Set cluster.logs"),
        (["split.fit_path=s3://key:hush@bucket/val.parquet"], "credentials in a URI"),
    ],
)
def test_refused(words, message, preds, command):
    status, _, err = command("run", preds, "-o", "out", *SMALL, *words)
    assert (status, message in err, "hush" in err) == (2, True, False), err


@pytest.mark.parametrize(
    ("cuda", "overrides", "expected"),
    [
        ("13", [], "8 cores, 16 GB and a GPU"),
        ("13", ["device=cpu"], "8 cores, 16 GB and no GPU"),
        ("13", ["cluster.gres=gpu:1"], "8 cores, 16 GB and gpu:1"),
        (None, [], "8 cores, 16 GB and no GPU, as this torch is built without CUDA"),
        (None, ["device=cuda"], "8 cores, 16 GB and a GPU"),
    ],
)
def test_default_resources(cuda, overrides, expected, monkeypatch):
    monkeypatch.setattr(torch.version, "cuda", cuda)
    config = compose_one(["cluster=slurm", *overrides])
    assert ask._nodes(None) == ask._nodes("urgent") == [(16, 65536, True)]
    assert ask.resources([config])[1] == expected


def test_defaults_give_way_to_small_nodes(monkeypatch):
    monkeypatch.setattr(torch.version, "cuda", "13")
    monkeypatch.setattr(ask, "_ask", lambda *_: "small* 2 8192 (null)\nbig 64 512000 gpu:8\n")
    words = [
        ask.resources([compose(["cluster=slurm", *more])[0].config])[1]
        for more in ([], ["cluster.cpus_per_task=8"], ["cluster.partition=big"])
    ]
    assert words == [
        "2 cores, 4 GB and no GPU, as the partition has none",
        "8 cores, 4 GB and no GPU, as the partition has none",
        "8 cores, 16 GB and a GPU",
    ]
