"""torchrun on two hosts. It listens on every interface, so they are network namespaces."""

import contextlib
import os
import re
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import calsweep
from helpers import assert_same, has_ended, overconfident, stall_rank, wait_for

pytestmark = pytest.mark.slow  # each process that they start imports torch

NEW_HOST = "unshare", "--net", "--uts", "sleep", "infinity"


@pytest.fixture(scope="module")
def hosts():
    """For each, the words that run a command on it. A cable joins them, and nothing else."""
    if subprocess.call("unshare --net --uts ip link", shell=True, stdout=subprocess.DEVNULL):
        pytest.skip("needs iproute2, and the right to make network namespaces")
    with contextlib.ExitStack() as stack:
        pids = []
        for _ in range(2):
            holder = stack.enter_context(subprocess.Popen(NEW_HOST))
            stack.callback(holder.kill)
            wait_for(lambda pid=holder.pid: Path(f"/proc/{pid}/comm").read_text() == "sleep\n")
            pids.append(holder.pid)
        entering = [("nsenter", f"--target={pid}", "--net", "--uts") for pid in pids]
        cable = f"ip link add cable type veth peer name cable netns {pids[1]}"
        subprocess.check_call([*entering[0], *cable.split()])
        for number, enter in enumerate(entering):
            script = (
                f"hostname host{number}; ip address add 192.0.2.{number + 1}/24 dev cable; "
                "ip link set cable up; ip link set lo up"
            )
            subprocess.check_call([*enter, "sh", "-ec", script])
        yield entering


@contextlib.contextmanager
def torchrun(hosts, *words, restarts=(0, 0)):
    """Two ranks on the first host, and one on the second."""
    options = "--nnodes=2", "--master-addr=192.0.2.1", "--master-port=29500"
    with contextlib.ExitStack() as stack:
        agents = []
        for number, enter in enumerate(hosts):
            place = f"--node-rank={number}", f"--nproc-per-node={2 - number}"
            place += (f"--max-restarts={restarts[number]}",)
            command = *enter, sys.executable, "-m", "torch.distributed.run", *options, *place
            agent = subprocess.Popen(
                [*command, "-m", "calsweep", "run", *words, "cluster=torchrun", "device=cpu"],
                env=os.environ | {"GLOO_SOCKET_IFNAME": "cable"},
                stdout=stack.enter_context(open(f"host{number}.log", "w")),
                stderr=subprocess.STDOUT,
            )
            agents.append(stack.enter_context(agent))
            stack.callback(agent.terminate)
        yield lambda seconds=200: [agent.wait(seconds) for agent in agents]


def said():
    return "".join(Path(f"host{number}.log").read_text() for number in range(2))


def errors():
    return re.findall(r"^error: .*", said(), re.MULTILINE)


@pytest.mark.parametrize("rank", [2, 0])
def test_a_killed_rank_ends_both_hosts_and_the_same_command_finishes(
    rank, hosts, folder_of_shards, monkeypatch, run
):
    reached = stall_rank(monkeypatch, rank)
    words = folder_of_shards, "-o", "out", "cluster.rank_timeout_s=20"
    with torchrun(hosts, *words) as statuses:
        pids, _ = reached(3)
        os.kill(pids[rank], signal.SIGKILL)
        assert statuses(20 + 15) == [1, 1]
    (error,) = errors()
    assert error.startswith(f"error: Rank {rank}, on host{rank // 2}, stopped answering")
    assert all(map(has_ended, pids))
    assert not Path("out/metrics").exists()
    if rank:
        with torchrun(hosts, *words) as statuses:
            assert statuses() == [0, 0]
        assert said().count("1 job done") == 1
        results = calsweep.load("out")
        assert results.jobs["device"].to_list() == ["host0/cpu,host0/cpu,host1/cpu"]
        assert_same(results, run(folder_of_shards))


# The second host's ranks fail once before they meet any, so its agent counts one restart more.
_FAIL_ONCE = """
if os.environ.get("GROUP_RANK") == "1" and os.environ["TORCHELASTIC_RESTART_COUNT"] == "0":
    os._exit(1)
"""


def test_ranks_that_torchrun_restarts_finish_the_job(hosts, folder_of_shards, monkeypatch, run):
    reached, hook = stall_rank(monkeypatch, 2), Path("hook/sitecustomize.py")
    hook.write_text("import os\n" + _FAIL_ONCE + hook.read_text())
    words = folder_of_shards, "-o", "out", "cluster.rank_timeout_s=20"
    with torchrun(hosts, *words, restarts=(1, 2)) as statuses:
        pids, _ = reached(3)
        os.kill(pids[2], signal.SIGKILL)
        assert statuses() == [0, 0], said()
    assert (len(errors()), said().count("1 job done")) == (1, 1)
    assert_same(calsweep.load("out"), run(folder_of_shards))


def test_a_bad_row_is_named_once_and_a_rank_ends_with_the_usual_status(
    hosts, folder_of_shards, write
):
    logits, labels = overconfident(100)
    logits[7] = np.nan
    write("big/5.parquet", logits=logits, label=labels)
    with torchrun(hosts, folder_of_shards, "-o", "out") as statuses:
        assert statuses() == [1, 1]  # torchrun's own, whatever its ranks' are
    (error,) = errors()
    assert error.startswith("error: big/5.parquet, column 'logits', row 7 ")
    assert len(re.findall(r"failed \(exitcode: 2\)", said())) == 2


def test_without_torchrun(preds, command):
    status, _, err = command("run", preds, "cluster=torchrun")
    assert (status, "Start this command as `torchrun" in err) == (2, True)
