"""Hand tasks to Slurm as one array, through submitit."""

import re
from collections.abc import Sequence
from pathlib import Path

import submitit
from submitit.core.utils import FailedJobError

from calsweep import machine
from calsweep.cluster.task import Task
from calsweep.config.schema import Cluster
from calsweep.errors import InputError

NAME = "calsweep"


class _RunTask(submitit.helpers.Checkpointable):
    """submitit requeues a call that runs out of time only if it has a `checkpoint` method."""

    def __call__(self, path: Path) -> None:
        Task(path).run()


def submit(tasks: Sequence[Task], cluster: Cluster, logs: Path) -> list[str]:
    """Queue the tasks without waiting for them, and return Slurm's id for each."""
    # Since Slurm 22.05, srun does not take over the cores that sbatch was given.
    cores = cluster.cpus_per_task or 1
    exports = machine.thread_settings(cores) | {"SRUN_CPUS_PER_TASK": str(cores)}
    setup = [*(f"export {name}={value}" for name, value in exports.items()), *cluster.setup]
    requeues = 3 if cluster.max_num_timeout is None else cluster.max_num_timeout
    executor = submitit.AutoExecutor(logs, cluster="slurm", slurm_max_num_timeout=requeues)
    executor.update_parameters(  # None leaves an option unset
        name=NAME,
        timeout_min=cluster.timeout_min,
        cpus_per_task=cluster.cpus_per_task,
        gpus_per_node=cluster.gpus_per_node,
        mem_gb=cluster.mem_gb,
        stderr_to_stdout=True,
        slurm_partition=cluster.partition,
        slurm_account=cluster.account,
        slurm_qos=cluster.qos,
        slurm_constraint=cluster.constraint,
        slurm_gres=cluster.gres,
        slurm_signal_delay_s=cluster.signal_delay_s,
        slurm_array_parallelism=cluster.array_parallelism,
        slurm_setup=setup,
        slurm_additional_parameters={"requeue": True, **cluster.additional_parameters},
    )
    run_task = _RunTask()  # type: ignore[no-untyped-call]
    try:
        jobs = executor.map_array(run_task, [task.path for task in tasks])
    except FailedJobError as error:
        reason = " ".join(re.sub(r"sbatch: (error: )?", "", str(error)).split())
        raise InputError(
            f"Slurm refused the jobs: {reason}. Check the settings under `cluster`."
        ) from None
    return [job.job_id for job in jobs]
