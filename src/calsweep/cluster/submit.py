"""Hand tasks to Slurm as one array, through Hydra's submitit launcher."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any
from unittest import mock

import submitit
from hydra_plugins.hydra_submitit_launcher.submitit_launcher import SlurmLauncher
from omegaconf import OmegaConf

from calsweep import machine
from calsweep.cluster.task import Task
from calsweep.config.schema import Cluster
from calsweep.errors import InputError

NAME = "calsweep"
_OPTIONS = (
    *(
        "partition",
        "account",
        "qos",
        "constraint",
        "gres",
        "gpus_per_node",
        "cpus_per_task",
        "mem_gb",
    ),
    *("timeout_min", "max_num_timeout", "signal_delay_s", "array_parallelism"),
)


class _Launcher(SlurmLauncher):  # type: ignore[misc]
    """Hydra's would compose the config again on the node. This one runs the task as it was made."""

    def __call__(self, overrides: list[str], *_: object) -> None:
        Task(Path(overrides[0])).run()


def submit(tasks: Sequence[Task], cluster: Cluster, logs: Path) -> list[str]:
    """Slurm's id for each task."""
    options: dict[str, Any] = {name: getattr(cluster, name) for name in _OPTIONS}
    # Since Slurm 22.05, srun does not take over the cores that sbatch was given.
    cores = cluster.cpus_per_task or 1
    exports = machine.thread_settings(cores) | {"SRUN_CPUS_PER_TASK": str(cores)}
    launcher = _Launcher(
        **{name: value for name, value in options.items() if value is not None},
        name=NAME,
        submitit_folder=str(logs),
        stderr_to_stdout=True,
        setup=[*(f"export {name}={value}" for name, value in exports.items()), *cluster.setup],
        additional_parameters={"requeue": True, **cluster.additional_parameters},
    )
    launcher.config = OmegaConf.create({"hydra": {"sweep": {"dir": "."}}})
    # `launch` would wait for the results: it stops at the first task that dies, and without
    # Slurm's accounting it waits for ever. So it is handed each task's id in their place.
    with mock.patch.object(submitit.SlurmJob, "results", lambda job: [job.job_id]):
        try:
            return list(launcher.launch([[str(task.path)] for task in tasks], 0))
        except submitit.core.utils.FailedJobError as error:
            reason = " ".join(re.sub(r"sbatch: (error: )?", "", str(error)).split())
            raise InputError(
                f"Slurm refused the jobs: {reason}. Check the settings under `cluster`."
            ) from None
