"""Hand tasks to Slurm as one array, through submitit."""

import math
import re
from collections.abc import Sequence
from pathlib import Path

import submitit
from submitit.core.utils import FailedJobError

from calsweep.core import machine
from calsweep.core.errors import InputError
from calsweep.core.settings import Cluster
from calsweep.sweep.cluster.task import Task


class _RunTask(submitit.helpers.Checkpointable):
    """Run a task. submitit requeues a call that runs out of time only if it has `checkpoint`."""

    def __call__(self, path: Path) -> None:
        Task(path).run()


def submit(tasks: Sequence[Task], cluster: Cluster, logs: Path) -> list[str]:
    """Queue the tasks without waiting for them, and return Slurm's id for each."""
    # Since Slurm 22.05, srun does not take over the cores that sbatch was given.
    cores = cluster.cpus_per_task or 1
    exports = machine.thread_settings(cores) | {"SRUN_CPUS_PER_TASK": str(cores)}
    setup = [*(f"export {name}={value}" for name, value in exports.items()), *cluster.setup]
    requeues = 3 if cluster.max_num_timeout is None else cluster.max_num_timeout
    has_ranks = (cluster.ranks or 1) > 1
    of_ranks = _for_ranks(cluster) if has_ranks else {}
    memory = cluster.mem_gb and f"{math.ceil(cluster.mem_gb * 1024)}M"
    executor = submitit.SlurmExecutor(logs, max_num_timeout=requeues)
    executor.update_parameters(  # None leaves an option as submitit has it
        job_name="calsweep",
        time=cluster.timeout_min,
        cpus_per_task=cluster.cpus_per_task,
        gpus_per_node=None if has_ranks else cluster.gpus_per_node,
        mem=None if has_ranks else memory,
        stderr_to_stdout=True,
        partition=cluster.partition,
        account=cluster.account,
        qos=cluster.qos,
        constraint=cluster.constraint,
        gres=cluster.gres,
        signal_delay_s=cluster.signal_delay_s,
        array_parallelism=cluster.array_parallelism,
        setup=setup,
        srun_args=["--kill-on-bad-exit=1"] if has_ranks else [],
        additional_parameters={"requeue": True, **of_ranks, **cluster.additional_parameters},
    )
    executor.parameters["wckey"] = None  # a site that enforces these does not know submitit's
    run_task = _RunTask()  # type: ignore[no-untyped-call]
    try:
        jobs = executor.map_array(run_task, [task.path for task in tasks])
    except FailedJobError as error:
        reason = " ".join(re.sub(r"sbatch: (error: )?", "", str(error)).split())
        raise InputError(
            f"Slurm refused the jobs: {reason}. Check the settings under `cluster`."
        ) from None
    return [job.job_id for job in jobs]


def _for_ranks(cluster: Cluster) -> dict[str, object]:
    """sbatch options that give each rank the resources of a single task."""
    options: dict[str, object] = {"ntasks": cluster.ranks, "nodes": f"1-{cluster.ranks}"}
    if cluster.gpus_per_node:
        options["gpus_per_task"] = 1
    if cluster.mem_gb:
        megabytes = math.ceil(cluster.mem_gb * 1024 / (cluster.cpus_per_task or 1))
        options["mem_per_cpu"] = f"{megabytes}M"
    return options
