"""cluster=local: processes on this machine, each with its own GPU or share of the cores.

Process pools would not do: they lose every job when one worker dies, and run the caller's script
again in each worker.
"""

import contextlib
import os
import signal
import subprocess
import sys
import tempfile
import threading
from collections.abc import Sequence
from multiprocessing.connection import Connection, Pipe, wait
from pathlib import Path
from typing import Any

from calsweep.config.keys import LAUNCHER
from calsweep.config.record import logins_in
from calsweep.core import machine
from calsweep.core.errors import JobError, portable
from calsweep.core.lazy import driver
from calsweep.core.ranks import ALONE
from calsweep.core.settings import Config
from calsweep.data import devices
from calsweep.engine.inputs import Reuse
from calsweep.io.results.folder import Folder
from calsweep.sweep.cluster.group import Group, Seat, end_process
from calsweep.sweep.cluster.missing import missing_jobs
from calsweep.sweep.jobs.attempt import Outcome, Watcher, attempt, failure
from calsweep.sweep.jobs.plan import Job

_CORES_A_WORKER = 4
# Where no cluster is named. Starting a worker takes as long as about a hundred small jobs.
_JOBS_A_WORKER, _SMALL_BYTES, _BYTES_A_WORKER = 100, 8 << 20, 1 << 30
_PROGRAM = (
    "import sys; sys.path[:] = sys.argv[2:]; from calsweep.core import process; "
    f"process.set_up(runs_jobs=True); from {__name__} import serve; serve(int(sys.argv[1]))"
)


def launch(jobs: Sequence[Job], folder: Folder, watcher: Watcher, reuse: Reuse) -> None:
    """Give the jobs that are not done to the workers, the longest first."""
    missing = sorted(missing_jobs(jobs, folder, watcher, reuse), key=lambda entry: -entry.seconds)
    if missing:
        environments = shares([job.config for job in jobs], len(missing))
        _run_on_workers([job for job, _ in missing], environments, folder, watcher)


def may_start_workers(jobs: Sequence[Job]) -> bool:
    """Whether a run that names no cluster may have workers, if its jobs prove to be small."""
    config = jobs[0].config
    if len(jobs) < 2 * _JOBS_A_WORKER or LAUNCHER in config.origins.typed:
        return False
    on_cpu = {"cpu"} if devices.may_have_gpu() else {"cpu", "auto"}
    # A user's function may exist only in this process.
    return all(job.config.device in on_cpu and not job.config.row_metrics for job in jobs)


def launch_small(jobs: Sequence[Job], folder: Folder, watcher: Watcher, reuse: Reuse) -> list[Job]:
    """Run the small jobs that are not done on a worker for each core, and give the others.

    A small job is mostly Python, in which threads would take turns.
    """
    missing = missing_jobs(jobs, folder, watcher, reuse)
    small = [job for job, size in missing if size < _SMALL_BYTES]
    by_memory = machine.available_memory() // _BYTES_A_WORKER
    workers = min(devices.allowed_threads(), by_memory, len(small) // _JOBS_A_WORKER)
    if workers < 2:
        return [job for job, _ in missing]
    environment = machine.thread_settings(1) | {machine.SHARE_VARIABLE: str(workers)}
    _run_on_workers(small, [environment] * workers, folder, watcher)
    return [job for job, size in missing if size >= _SMALL_BYTES]


def _run_on_workers(
    jobs: Sequence[Job], environments: list[dict[str, str]], folder: Folder, watcher: Watcher
) -> None:
    queue = list(reversed(jobs))
    configs = list({id(job.config): job.config for job in jobs}.values())
    ranks = jobs[0].config.cluster.ranks or 1
    with contextlib.ExitStack() as stack:
        starts = range(0, len(environments), ranks)
        logins = logins_in(configs, (job.path for job in jobs))
        code = [config.row_metrics for config in configs]
        busy = [_Worker(environments[at : at + ranks], folder, logins, code) for at in starts]
        for worker in busy:
            stack.enter_context(contextlib.closing(worker)).begin(queue.pop())
        while busy:
            of_the_only = busy[0].progress if len(busy) == 1 else None
            watcher.progress(*(of_the_only or (f"{len(busy)} at work", 0)))
            wait([pipe for worker in busy for pipe in worker.pipes], timeout=1)
            for worker in list(busy):
                if outcome := worker.outcome():
                    if queue:
                        worker.begin(queue.pop())
                    else:
                        busy.remove(worker)
                    watcher.outcome(outcome)


def shares(configs: Sequence[Config], jobs: int) -> list[dict[str, str]]:
    """For each rank of each worker, the environment that gives it its part of the machine."""
    cores, wanted = machine.cores(), {config.device for config in configs}
    cards = []
    if wanted <= {"auto", "cuda", "cpu"} and wanted != {"cpu"}:
        visible = os.environ.get("CUDA_VISIBLE_DEVICES")
        count = driver.gpu_count()
        cards = visible.split(",")[:count] if visible else list(map(str, range(count)))
    cluster = configs[0].cluster
    ranks = cluster.ranks or 1
    by_cores = min(cores, max(2, cores // _CORES_A_WORKER))
    by_default = 1 if ranks > 1 else len(cards) or by_cores
    processes = ranks * min(cluster.workers or by_default, jobs)
    return [
        machine.thread_settings(max(1, (cores + index) // processes))
        | {machine.SHARE_VARIABLE: str(processes)}
        | ({"CUDA_VISIBLE_DEVICES": cards[index % len(cards)]} if cards else {})
        for index in range(processes)
    ]


class _Worker:
    """A process for each rank. They are given one job at a time, and replaced if one dies."""

    def __init__(
        self, environments: list[dict[str, str]], folder: Folder, logins: list[str], code: list[Any]
    ) -> None:
        self._code = code  # the jobs' row_metrics
        self._environments, self._folder, self._logins = environments, folder, logins
        self._processes: list[subprocess.Popen[bytes]] = []
        self._resources = contextlib.ExitStack()
        self.pipes: list[Connection] = []
        self.progress: tuple[str, float] | None = None

    def begin(self, job: Job) -> None:
        self._job, self.progress = job, None
        if not self._processes or any(process.poll() is not None for process in self._processes):
            self.close()
            self._start()
        with contextlib.suppress(ConnectionError):
            self.pipes[0].send((job, self._folder))

    def _start(self) -> None:
        size, timeout = len(self._environments), self._job.config.cluster.rank_timeout_s
        store = None
        if size > 1:
            store = Path(self._resources.enter_context(tempfile.TemporaryDirectory()), "store")
        for rank, environment in enumerate(self._environments):
            ours, theirs = Pipe()
            with theirs:
                process = subprocess.Popen(
                    [sys.executable, "-c", _PROGRAM, str(theirs.fileno()), *sys.path],
                    stdin=subprocess.DEVNULL,
                    stdout=2,  # whatever a library prints is no result
                    pass_fds=[theirs.fileno()],
                    env=os.environ | environment,
                    process_group=0,  # Ctrl-C is for the sweep, which then ends its workers
                )
                self._processes.append(self._resources.enter_context(process))
                self.pipes.append(self._resources.enter_context(ours))
                ours.send(store and (store, Seat(rank, size, rank, size), timeout, self._logins))
                ours.send(self._code)

    def outcome(self) -> Outcome | None:
        """The current job's outcome, or None while it runs."""
        for rank, pipe in enumerate(self.pipes):
            while pipe.poll():
                try:
                    message = pipe.recv()
                except (EOFError, OSError):
                    message = self._death(rank)
                if isinstance(message, Exception):
                    self.close()
                    return failure(self._job, self._folder, message)
                if isinstance(message, Outcome):
                    return message
                self.progress = message
        return None

    def _death(self, rank: int) -> JobError:
        status, is_alone = self._processes[rank].wait(), len(self._processes) == 1
        who, key = ("Its worker", "workers") if is_alone else (f"Rank {rank}", "ranks")
        how = f"on signal {-status}" if status < 0 else f"with status {status}"
        hint = f" It may have run out of memory: lower cluster.{key} or memory_gb."
        return JobError(f"{who} ended {how}.{hint if status == -signal.SIGKILL else ''}")

    def close(self) -> None:
        for process in self._processes:
            process.kill()
        self._resources.close()
        self._processes, self.pipes = [], []


def serve(descriptor: int) -> None:
    """A worker process's main loop. It ends when the sweep closes the pipe."""
    pipe, sending = Connection(descriptor), threading.Lock()
    ranks, folder = ALONE, None

    def send(message: object) -> None:
        with sending, contextlib.suppress(ConnectionError):  # a job outlives its sweep
            pipe.send(message)

    try:
        meeting, code = pipe.recv(), pipe.recv()
        if meeting:
            ranks = Group.through_file(*meeting)
            if ranks.rank:
                sys.exit(ranks.follow(code))
        reuse = Reuse(ranks)
        while True:
            job, sent = pipe.recv()
            folder = folder or sent
            shown = (lambda *progress: send(progress)) if meeting else None
            outcome = attempt(job, folder, shown, reuse)
            if ranks.is_broken and outcome.error:
                raise outcome.error
            send(outcome.portable())
    except (EOFError, ConnectionError):
        ranks.close()
    except JobError as error:
        send(portable(error))
        end_process(1)
