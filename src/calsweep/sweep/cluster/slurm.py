"""cluster=slurm: submit what is missing as a job array, and follow it until it has ended."""

import collections
import contextlib
import datetime
import functools
import math
import re
import shutil
import time
import uuid
from collections.abc import Sequence
from pathlib import Path

import submitit
from submitit.core.utils import FailedJobError

from calsweep.core import machine
from calsweep.core.errors import InputError, JobError, counted, describe
from calsweep.core.settings import Cluster, Config
from calsweep.engine.inputs import Reuse
from calsweep.io import storage
from calsweep.io.results.folder import Folder
from calsweep.sweep.cluster import ask
from calsweep.sweep.cluster.missing import missing_jobs, share_out
from calsweep.sweep.cluster.task import BEGAN, GAVE_UP, LOSS, PROGRESS, Task
from calsweep.sweep.jobs.attempt import Watcher, failure
from calsweep.sweep.jobs.plan import Job

_ENDED = {
    *("BOOT_FAIL", "CANCELLED", "COMPLETED", "DEADLINE", "FAILED", "NODE_FAIL"),
    *("OUT_OF_MEMORY", "PREEMPTED", "TIMEOUT", ask.FORGOTTEN),
}
_ADVICE = {"OUT_OF_MEMORY": "Raise cluster.mem_gb.", "TIMEOUT": "Raise cluster.timeout_min."}
# Reasons for a pending task that clear by themselves, out of Slurm's two hundred or so.
_PASSES = re.compile(
    r"None|Priority|Resources|BeginTime|Dependency|JobArrayTaskLimit|Reservation|Licenses|Cleaning"
    r"|Prolog|WaitingForScheduling|(?!.*Minutes).*(MaxJobs|PerUser|PerAccount|Grp(?!Wall)).*"
)
# Slurm's controller is shared, so it is asked less often as the wait grows.
_SHORTEST_PAUSE, _LONGEST_PAUSE = 0.5, 30.0


def check(paths: Sequence[str], configs: Sequence[Config]) -> None:
    """Refuse a run without Slurm's commands, or with credentials in a URI."""
    if not all(map(shutil.which, ("sbatch", "srun", "squeue"))):
        raise InputError(
            "cluster=slurm, but Slurm's commands are not on the PATH. Run this on a login node, or "
            "set cluster=local."
        )
    for location in map(storage.locate, set(paths).union(*(one.paths() for one in configs))):
        if location.has_secret:
            raise InputError(
                f"{location}: with cluster=slurm, credentials in a URI would be stored beside the "
                "logs. Set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, which Slurm passes on."
            )


def warn_of_earlier_arrays(folder: Folder, cluster: Cluster, watcher: Watcher) -> None:
    """Warn of arrays that an earlier command left running, known by their logs' folder."""
    logs = _default_logs(folder)
    if folder.location.is_remote or not logs.is_dir():
        return
    if ids := ask.arrays_under(logs.absolute(), cluster):
        advice = f"To cancel them: {_scancel(ids, cluster)}"
        watcher.note(f"Slurm still has tasks that write to {folder.location}. {advice}")


def launch(jobs: Sequence[Job], folder: Folder, watcher: Watcher, reuse: Reuse) -> None:
    if missing := missing_jobs(jobs, folder, watcher, reuse):
        arrays = _Arrays([job.config for job in jobs], folder, watcher)
        try:
            arrays.submit(share_out(missing, jobs[0].config.cluster.tasks))
            arrays.follow()
        except BaseException as error:
            if ids := arrays.unfinished():
                scancel = _scancel(ids, jobs[0].config.cluster)
                error.add_note(f"Slurm goes on with the rest. To cancel it: {scancel}")
            raise


def _scancel(ids: str, cluster: Cluster) -> str:
    return " ".join(["scancel", *ask.on_clusters(cluster), ids])


class _Arrays:
    def __init__(self, configs: Sequence[Config], folder: Folder, watcher: Watcher) -> None:
        self._cluster, self._resources = ask.resources(configs)
        self._folder, self._watcher = folder, watcher
        self._logs = _log_folder(self._cluster.logs, folder)
        self._submitted: dict[str, Task] = {}  # by Slurm's id
        self._false_starts: set[str] = set()
        self._is_submitting = False

    def unfinished(self) -> str:
        """Arguments for scancel. An interrupted sbatch may have queued an array of unknown id."""
        if self._is_submitting:
            return "--me --name=calsweep"
        return " ".join(sorted({name.partition("_")[0] for name in self._submitted}))

    def submit(self, groups: Sequence[Sequence[Job]]) -> None:
        tasks = [Task.create(self._logs / uuid.uuid4().hex, jobs, self._folder) for jobs in groups]
        self._is_submitting = True
        try:
            ids = submit(tasks, self._cluster, self._logs)
        except Exception:
            self._is_submitting = False
            for task in tasks:
                shutil.rmtree(task.path, ignore_errors=True)
            raise
        self._submitted.update(zip(ids, tasks, strict=True))
        self._is_submitting = False
        self._watcher.note(
            f"Submitted {counted(sum(map(len, groups)), 'job')} in {counted(len(ids), 'task')} as "
            f"Slurm job {ids[0].partition('_')[0]}, each with {self._resources}. "
            f"Logs are in {self._logs}"
        )

    def follow(self) -> None:
        started = time.monotonic()
        say_once = functools.cache(self._watcher.note)
        ended: dict[str, str] = {}
        while self._submitted:
            time.sleep(min(max((time.monotonic() - started) / 20, _SHORTEST_PAUSE), _LONGEST_PAUSE))
            states = ask.states(list(self._submitted), self._cluster)
            if not states:
                say_once("squeue does not answer. Waiting until it does.")
            for state, reason in states.values():
                if state == "PENDING" and not _PASSES.fullmatch(reason):
                    say_once(f"Slurm holds a task back ({reason}), perhaps for good.")
            self._collect()
            # Twice in a row, as a requeue passes through such states and files arrive late.
            before = ended.keys() & self._submitted
            ended = {task: state for task, (state, _) in states.items() if state in _ENDED}
            self._recover({task: state for task, state in ended.items() if task in before})
            count = collections.Counter(state for state, _ in states.values())
            words = f"{count['RUNNING']} tasks run, {count['PENDING']} wait"
            if len(self._submitted) == count["RUNNING"] == 1:
                words = next(iter(self._submitted.values())).read(PROGRESS) or words
            self._watcher.progress(words, 0)

    def _collect(self) -> None:
        for name, task in list(self._submitted.items()):
            for outcome in task.outcomes():
                self._watcher.outcome(outcome._replace(job=task.waiting.pop(outcome.job.id)))
            if not task.waiting:
                del self._submitted[name]

    def _recover(self, ended: dict[str, str]) -> None:
        """Fail the job that each dead task was running, and resubmit the rest."""
        again = []
        for name, state in ended.items():
            task = self._submitted.pop(name)
            missing = missing_jobs([*task.waiting.values()], self._folder, self._watcher, Reuse())
            left = [job for job, _ in missing]
            lost = self._lost(task, state, left)
            fate = "has ended" if state == ask.FORGOTTEN else f"ended as {state}"
            log = self._logs / f"{name}_0_log.out"
            cause = task.read(LOSS)
            if not cause and (self._cluster.ranks or 1) > 1:
                cause = _first_to_end(log)
            said = f"Slurm job {name} {fate}.", cause, _ADVICE.get(state, ""), f"See {log}"
            self._fail(left[:lost], " ".join(filter(None, said)))
            if left[lost:]:
                again.append(left[lost:])
        if again:
            try:
                self.submit(again)
            except (InputError, OSError) as error:
                self._fail([job for jobs in again for job in jobs], describe(error))

    def _lost(self, task: Task, state: str, left: Sequence[Job]) -> int:
        """How many of a dead task's remaining jobs count as failed."""
        if state == "CANCELLED" or not left:
            return len(left)
        if task.has(GAVE_UP) or state == "PREEMPTED":
            return 0
        if task.has(BEGAN):
            return 1
        is_second_time = left[0].id in self._false_starts
        self._false_starts.add(left[0].id)
        return len(left) if is_second_time else 0

    def _fail(self, jobs: Sequence[Job], message: str) -> None:
        for job in jobs:
            self._watcher.outcome(failure(job, self._folder, JobError(message)))


def _first_to_end(log: Path) -> str:
    """What srun has said of the rank that ended first, since submitit last started the task."""
    with contextlib.suppress(OSError):
        text = log.read_text(errors="replace").rpartition("Starting with JobEnvironment")[2]
        if line := re.search(r"^srun: error: (\S+): tasks? (\S+): (.*)", text, re.MULTILINE):
            return f"Rank {line[2]}, on {line[1]}, ended first ({line[3]})."
    return ""


def _default_logs(folder: Folder) -> Path:
    """Where logs go by default. The nodes must share it, as they do a local results folder."""
    return Path("outputs" if folder.location.is_remote else folder.location.path, ".slurm")


def _log_folder(chosen: str | None, folder: Folder) -> Path:
    stamp = datetime.datetime.now().strftime("%Y-%m-%d_%H-%M-%S")
    parent = Path(chosen or _default_logs(folder)).expanduser().absolute()
    logs = parent / f"{stamp}_{uuid.uuid4().hex[:6]}"
    if storage.is_uri(chosen or "") or re.search(r"[%\\\n'\"]", str(logs)):
        raise InputError(
            f"Slurm cannot keep its logs in {chosen or parent}. Set cluster.logs to a shared "
            "folder with no %, backslash or quote in its path."
        )
    return logs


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
