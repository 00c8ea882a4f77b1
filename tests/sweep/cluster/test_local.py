import os
import re
import signal
import subprocess
from pathlib import Path

import polars as pl
import pytest
import torch

import calsweep
from calsweep import InputError
from calsweep.config.compose import compose_one
from calsweep.core import machine
from calsweep.kernels.cuda import driver
from calsweep.sweep.cluster import local
from calsweep.sweep.cluster.missing import Missing, share_out
from helpers import (
    assert_same,
    assert_same_tables,
    from_file,
    has_ended,
    stall_at,
    stall_rank,
    started,
    statuses,
)

pytestmark = pytest.mark.slow  # each process that they start imports torch

TWO = "cluster=local", "cluster.workers=2", "device=cpu"


def test_a_killed_worker_and_a_bad_source_cost_their_own_jobs(sources, monkeypatch, command):
    glob, reached = sources(6), stall_at(monkeypatch, "runs/1.parquet", "runs/2.parquet")
    Path("runs/9.parquet").write_text("not yet")
    with started("run", glob, "-o", "out", *TWO) as sweep:
        flags = [reached(f"runs/{step}.parquet") for step in (1, 2)]  # so both are at work at once
        os.kill(int(flags[0].read_text()), signal.SIGKILL)
        flags[1].unlink()
        out, err = sweep.communicate(timeout=120)
    assert (sweep.returncode, "Traceback" in err) == (1, False)
    assert "5 jobs done, 0 skipped as done before, 2 failed" in out
    jobs = pl.read_parquet("out/jobs")
    errors = dict(jobs.filter(status="failed").select("step", "error").rows())
    assert errors.keys() == {1, 9}
    assert "on signal 9" in errors[1]
    assert "cannot be read as Parquet" in errors[9]
    assert jobs["threads"].max() <= -(-machine.cores() // 2)

    status, out, _ = command("run", glob, "-o", "out", *TWO)
    assert (status, "1 job done, 5 skipped" in out) == (2, True)
    command("run", glob, "-o", "alone")
    assert_same_tables("out", "alone")


def test_ctrl_c_ends_the_workers(sources, monkeypatch):
    glob, reached = sources(1), stall_at(monkeypatch, "runs/0.parquet")
    with started("run", glob, "-o", "out", *TWO) as sweep:
        worker = int(reached("runs/0.parquet").read_text())
        sweep.send_signal(signal.SIGINT)
        _, err = sweep.communicate(timeout=60)
    assert (sweep.returncode, "Traceback" in err) == (130, False)
    with pytest.raises(ProcessLookupError):
        os.kill(worker, 0)


def test_workers_do_not_outlive_a_killed_sweep_for_long(sources, monkeypatch):
    glob, reached = sources(1), stall_at(monkeypatch, "runs/0.parquet")
    with started("run", glob, "-o", "out", *TWO) as sweep:
        flag = reached("runs/0.parquet")
        sweep.kill()
        sweep.wait()
        flag.unlink()
        _, err = sweep.communicate(timeout=60)  # the worker holds stderr open until it ends
    assert ("Traceback" in err, statuses("out")) == (False, {0: "done"})


def test_ranks_listen_on_loopback_and_a_killed_one_costs_only_its_job(
    folder_of_shards, preds, monkeypatch, command, run
):
    reached = stall_rank(monkeypatch, 1)
    words = "run", folder_of_shards, preds, "-o", "out", "cluster=local", "device=cpu"
    with started(*words, "cluster.ranks=2") as sweep:
        pids, _ = reached(2)
        sockets = subprocess.check_output(["ss", "-Hltnp"], text=True).splitlines()
        os.kill(pids[1], signal.SIGKILL)
        out, err = sweep.communicate(timeout=120)
    addresses = [line.split()[3] for line in sockets if any(f"pid={p}," in line for p in pids)]
    assert {address.rpartition(":")[0] for address in addresses} == {"127.0.0.1"}
    assert (sweep.returncode, "1 job done, 0 skipped as done before, 1 failed" in out) == (1, True)
    assert re.fullmatch(r"error: big: Rank 1 ended on signal 9\. [^\n]*\n", err)
    assert all(map(has_ended, pids))
    assert calsweep.load("out").metrics["source"].unique().to_list() == [preds]

    assert "1 job done, 1 skipped" in command(*words, "cluster.ranks=3")[1]
    assert "0 jobs done, 2 skipped" in command(*words, "cluster.ranks=4")[1]
    results = calsweep.load("out")
    assert results.jobs["device"].to_list() == ["cpu,cpu", "cpu,cpu,cpu"]
    assert_same(results, run([preds, folder_of_shards]))


@pytest.mark.parametrize("rank", [0, 2])
def test_a_frozen_rank_ends_the_job(rank, folder_of_shards, monkeypatch):
    reached = stall_rank(monkeypatch, rank)
    settings = "cluster=local", "cluster.ranks=3", "cluster.rank_timeout_s=10", "device=cpu"
    with started("run", folder_of_shards, "-o", "out", *settings) as sweep:
        pids, _ = reached(3)
        os.kill(pids[rank], signal.SIGSTOP)
        _, err = sweep.communicate(timeout=10 + 15)
    # It may have been stopped while it held the store's lock.
    assert re.fullmatch(rf"error: (Rank {rank}, on \S+,|.* store has) stopped answering.*\n", err)
    assert (sweep.returncode, all(map(has_ended, pids))) == (1, True)
    assert os.listdir("out") == ["jobs"]


@pytest.mark.parametrize(
    ("overrides", "gpus", "visible", "expected"),
    [
        ([], 0, None, [(4, None), (5, None), (5, None)]),
        ([], 2, None, [(7, "0"), (7, "1")]),
        (["device=cuda"], 2, "GPU-b,5", [(7, "GPU-b"), (7, "5")]),
        (["cluster.workers=3"], 2, None, [(4, "0"), (5, "1"), (5, "0")]),
        (["cluster.ranks=3"], 2, None, [(4, "0"), (5, "1"), (5, "0")]),
        (["device=cpu", "cluster.workers=1"], 2, None, [(14, None)]),
        (["device=cuda:1", "cluster.workers=2"], 2, None, [(7, None), (7, None)]),
    ],
)
def test_each_worker_has_its_gpu_and_its_cores(overrides, gpus, visible, expected, monkeypatch):
    monkeypatch.setattr(machine, "cores", lambda: 14)
    monkeypatch.setattr(driver, "gpu_count", lambda: gpus)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible or "")
    config = compose_one(["cluster=local", *overrides])
    shares = local.shares([config], jobs=100)
    assert [(int(s["OMP_NUM_THREADS"]), s.get("CUDA_VISIBLE_DEVICES")) for s in shares] == expected
    assert len(local.shares([config], jobs=1)) == (config.cluster.ranks or 1)


@pytest.mark.parametrize(
    ("seconds", "tasks", "sizes"),
    [
        ([0.05] * 3, None, [1, 1, 1]),
        ([0.05] * 2000, None, [500] * 4),
        ([0.1] * 30 + [100], None, [1, 10, 10, 10]),
        ([60] * 500, None, [1] * 500),
        ([60] * 3000, None, [3] * 1000),
        ([60] * 6, 2, [3, 3]),
    ],
)
def test_small_sources_share_a_task(seconds, tasks, sizes):
    sources = [Missing(job, round(300e6 * (own - 0.05))) for job, own in enumerate(seconds)]
    assert [source.seconds for source in sources] == pytest.approx(seconds)
    groups = share_out(sources, tasks)
    assert list(map(len, groups)) == sizes
    assert sorted(job for group in groups for job in group) == list(range(len(seconds)))


def test_threads_follow_the_cores_that_slurm_gave(preds, threads, monkeypatch):
    threads(4)
    monkeypatch.setenv("SLURM_CPUS_PER_TASK", "1")
    assert calsweep.run(preds, "out").jobs["threads"].item() == 1
    assert torch.get_num_threads() == 4


@pytest.mark.parametrize(
    ("overrides", "words"),
    [
        (["cluster=pbs"], "The clusters are 'local', 'none', 'slurm', 'torchrun'"),
        (["cluster.partition=gpu"], "Add cluster=slurm"),
        (["cluster.workers=2"], "Add cluster=local"),
        (["cluster.ranks=2"], "Add cluster=local"),
        (["cluster=none", "cluster.ranks=2"], "go with cluster=local"),
        (["cluster=torchrun"], "From Python, use cluster=local"),
        (["cluster=slurm", "cluster.partiton=gpu"], "Did you mean 'cluster.partition'"),
        (["cluster=slurm", "hydra.launcher.gpus_per_node=2"], "0 or 1"),
        (["cluster=slurm", "cluster.partition='a\nrm x'"], "one line"),
        (["cluster=slurm", "cluster.tasks=5000"], "outside the limits"),
        (["cluster=none,local"], "cannot sweep `cluster`"),
        (["cluster=slurm"], "not on the PATH"),
    ],
)
def test_refused(overrides, words, preds, monkeypatch):
    monkeypatch.setenv("PATH", "")
    with pytest.raises(InputError, match=words):
        calsweep.run(preds, "out", overrides, multirun=True)
    assert not Path("out").exists()


@pytest.mark.parametrize(
    ("override", "options"),
    [
        ("cluster.additional_parameters.mail-type=FAIL", {"nice": 5, "mail-type": "FAIL"}),
        ("+hydra.launcher.additional_parameters.nice=6", {"nice": 6}),
        ("cluster.additional_parameters={wckey:a}", {"wckey": "a"}),
    ],
)
def test_one_option_of_sbatch_joins_the_files_and_a_mapping_replaces_them(override, options):
    Path("site.yaml").write_text("cluster: {launcher: slurm, additional_parameters: {nice: 5}}")
    assert from_file(override, file="site.yaml").cluster.additional_parameters == options


def test_options_of_sbatch_from_an_interpolation():
    options = "${oc.decode:'{nice: 5}'}"
    Path("site.yaml").write_text(
        f'cluster: {{launcher: slurm, additional_parameters: "{options}"}}'
    )
    assert from_file(file="site.yaml").cluster.additional_parameters == {"nice": 5}
    with pytest.raises(InputError, match="must be written out"):
        from_file("cluster.additional_parameters.wckey=a", file="site.yaml")


def test_a_parameters_name_with_a_line_break_is_blamed_on_its_own_key():
    cluster = '{launcher: slurm, account: lab, additional_parameters: {"ni\\nce": 5}}'
    Path("site.yaml").write_text(f"cluster: {cluster}")
    with pytest.raises(InputError, match="additional_parameters must be one line"):
        from_file(file="site.yaml")


@pytest.mark.parametrize(
    "text",
    [
        "cluster: {launcher: slurm, partition: gpu, additional_parameters: {nice: 5}}",
        "{cluster: slurm, hydra: {launcher: {partition: gpu, additional_parameters: {nice: 5}}}}",
    ],
)
def test_a_cluster_in_the_users_file(text):
    Path("site.yaml").write_text(text)
    config = from_file("cluster.mem_gb=3", file="site.yaml")
    cluster = config.cluster
    assert (cluster.launcher, cluster.partition, cluster.mem_gb) == ("slurm", "gpu", 3)
    assert (cluster.cpus_per_task, cluster.additional_parameters) == (8, {"nice": 5})
    assert from_file("cluster=none", file="site.yaml").cluster.launcher == "none"
