"""What Slurm says of its partitions and its queue."""

import contextlib
import dataclasses
import os
import re
import subprocess
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from calsweep.core.errors import counted
from calsweep.core.lazy import torch
from calsweep.core.settings import Cluster, Config

FORGOTTEN = "FORGOTTEN"  # squeue drops a job some minutes after its end


def on_clusters(cluster: Cluster) -> list[str]:
    """The --clusters option that points Slurm's other commands at sbatch's cluster."""
    named = (cluster.additional_parameters.get(key) for key in ("clusters", "cluster"))
    names = os.environ.get("SBATCH_CLUSTERS") or next(filter(None, named), None)
    return [f"--clusters={names}"] if names else []


def states(tasks: Sequence[str], cluster: Cluster) -> dict[str, tuple[str, str]]:
    """Each task's state and its reason, or {} if squeue is silent. Some clusters lack sacct."""
    options = "--array", "--states=all", f"--user={os.getuid()}", "--format=%i %T %r"
    listed = _ask("squeue", *options, *on_clusters(cluster))
    if listed is None:
        return {}
    lines = re.findall(r"^(\S+) (\S+) (.*)$", listed, re.M)
    queued = {task: (state, reason) for task, state, reason in lines}
    return {task: queued.get(task, (FORGOTTEN, "")) for task in tasks}


def arrays_under(logs: Path, cluster: Cluster) -> str:
    """The ids of the arrays that have not ended, and whose scripts are in this folder."""
    options = "--states=PD,R,S", f"--user={os.getuid()}", "--format=%F %o"
    listed = _ask("squeue", *options, *on_clusters(cluster)) or ""
    return " ".join(sorted(set(re.findall(rf"^(\d+) {re.escape(str(logs))}/", listed, re.M))))


def resources(configs: Sequence[Config]) -> tuple[Cluster, str]:
    """The resources to request, and their description. Defaults shrink to fit the nodes."""
    cluster, given = configs[0].cluster, configs[0].origins.given
    nodes = _nodes(cluster.partition, *on_clusters(cluster))
    cores, memory, gpus = cluster.cpus_per_task or 1, cluster.mem_gb, cluster.gpus_per_node
    if nodes and "cluster.cpus_per_task" not in given:
        cores = min(cores, max(node.cores for node in nodes))
    if nodes and memory and "cluster.mem_gb" not in given:
        most = max(node.megabytes for node in nodes) / 1024
        memory = min(memory, most // 2) or None  # some Slurms do not count memory, and say 1 MB

    devices, why_not = {config.device for config in configs}, ""
    if gpus is None and not cluster.gres and devices != {"cpu"}:
        if devices <= {"auto", "cpu"} and not torch.version.cuda:
            why_not = ", as this torch is built without CUDA"
        elif devices <= {"auto", "cpu"} and nodes and not any(node.has_gpu for node in nodes):
            why_not = ", as the partition has none"
        gpus = 0 if why_not else 1
    card = cluster.gres or ("a GPU" if gpus else f"no GPU{why_not}")
    words = f"{counted(cores, 'core')}{f', {memory:g} GB' if memory else ''} and {card}"
    if (cluster.ranks or 1) > 1:
        words = f"{cluster.ranks:,} ranks of {words}"
    gpus = gpus or None
    fitted = dataclasses.replace(cluster, cpus_per_task=cores, mem_gb=memory, gpus_per_node=gpus)
    return fitted, words


class _Node(NamedTuple):
    cores: int
    megabytes: int
    has_gpu: bool


def _nodes(partition: str | None, *options: str) -> list[_Node]:
    wanted = (os.environ.get("SBATCH_PARTITION") or partition or "").split(",")
    listed = _ask("sinfo", "--exact", "--format=%P %c %m %G", *options) or ""
    lines = re.findall(r"^([^\s*]+)(\*?) (\d+) (\d+) (.*)$", listed, re.M)
    return [
        _Node(int(cores), int(megabytes), "gpu" in gres)
        for name, star, cores, megabytes, gres in lines
        if name in wanted or (star and wanted == [""])
    ]


def _ask(command: str, *options: str) -> str | None:
    # Variables such as SQUEUE_PARTITION would hide part of the answer.
    prefix = f"{command.upper()}_"
    plain = {name: text for name, text in os.environ.items() if not name.startswith(prefix)}
    words = [command, "--noheader", "--all", *options]
    with contextlib.suppress(OSError, subprocess.SubprocessError):
        return subprocess.check_output(
            words, stderr=subprocess.DEVNULL, text=True, env=plain, timeout=120
        )
    return None
