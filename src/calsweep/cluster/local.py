"""cluster=local: worker processes on this machine, each with its own GPU or share of the cores.

Process pools would not do: they lose every job when one worker dies, and run the caller's script
again in each worker.
"""

import contextlib
import os
import pickle
import selectors
import signal
import subprocess
import sys
from collections.abc import Sequence
from typing import IO, cast

from calsweep import machine
from calsweep.cluster.missing import missing_jobs
from calsweep.config.schema import Config
from calsweep.errors import JobError
from calsweep.inputs import Reuse
from calsweep.jobs.attempt import Outcome, Watcher, attempt, failure
from calsweep.jobs.plan import Job
from calsweep.kernels.cuda import driver
from calsweep.monitor import Monitor
from calsweep.results.folder import Folder

_CORES_A_WORKER = 4
# Whatever a library prints must not get into the pipe, so that is set aside before any is loaded.
_PROGRAM = (
    "import os, sys; pipe = os.dup(1); os.dup2(2, 1); sys.path[:] = sys.argv[1:]; "
    f"from {__name__} import serve; serve(pipe)"
)


def launch(jobs: Sequence[Job], folder: Folder, watcher: Watcher, reuse: Reuse) -> None:
    missing = sorted(missing_jobs(jobs, folder, watcher, reuse), key=lambda entry: -entry.seconds)
    if not missing:
        return
    environments = shares([job.config for job in jobs], len(missing))
    queue = [job for job, _ in reversed(missing)]
    with selectors.DefaultSelector() as busy, contextlib.ExitStack() as workers:

        def employ(worker: _Worker) -> None:
            if queue:
                busy.register(worker.begin(queue.pop()), selectors.EVENT_READ, worker)

        for environment in environments:
            employ(workers.enter_context(contextlib.closing(_Worker(environment, folder))))
        while busy.get_map():
            watcher.progress(f"{len(busy.get_map())} at work", 0)
            for key, _ in busy.select(timeout=1):
                busy.unregister(key.fileobj)
                watcher.outcome(key.data.outcome())
                employ(key.data)


def shares(configs: Sequence[Config], jobs: int) -> list[dict[str, str]]:
    """For each worker, the environment variables that give it its part of the machine."""
    cores, wanted = machine.cores(), {config.device for config in configs}
    cards = []
    if wanted <= {"auto", "cuda", "cpu"} and wanted != {"cpu"}:
        visible = os.environ.get("CUDA_VISIBLE_DEVICES")
        count = driver.gpu_count()
        cards = visible.split(",")[:count] if visible else list(map(str, range(count)))
    by_cores = min(cores, max(2, cores // _CORES_A_WORKER))
    workers = min(configs[0].cluster.workers or len(cards) or by_cores, jobs)
    return [
        machine.thread_settings(max(1, (cores + index) // workers))
        | {machine.SHARE_VARIABLE: str(workers)}
        | ({"CUDA_VISIBLE_DEVICES": cards[index % len(cards)]} if cards else {})
        for index in range(workers)
    ]


class _Worker:
    """A process that is given one job at a time, and is replaced if it dies."""

    def __init__(self, environment: dict[str, str], folder: Folder) -> None:
        self._environment, self._folder = os.environ | environment, folder
        self._process: subprocess.Popen[bytes] | None = None

    def begin(self, job: Job) -> IO[bytes]:
        """Gives the pipe on which the outcome will come."""
        if self._process is None or self._process.poll() is not None:
            self.close()
            self._process = subprocess.Popen(
                [sys.executable, "-c", _PROGRAM, *sys.path],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                env=self._environment,
                process_group=0,  # Ctrl-C is for the sweep, which then ends its workers
            )
        self._job, self._answers = job, cast(IO[bytes], self._process.stdout)
        with contextlib.suppress(BrokenPipeError):
            _send((job, self._folder), cast(IO[bytes], self._process.stdin))
        return self._answers

    def outcome(self) -> Outcome:
        assert self._process is not None
        try:
            return cast(Outcome, pickle.load(self._answers))
        except (EOFError, pickle.UnpicklingError):
            status = self._process.wait()
        how = f"on signal {-status}" if status < 0 else f"with status {status}"
        hint = " It may have run out of memory: lower cluster.workers or memory_gb."
        error = JobError(f"Its worker ended {how}.{hint * (status == -signal.SIGKILL)}")
        return failure(self._job, self._folder, error)

    def close(self) -> None:
        if self._process is not None:
            with contextlib.suppress(BrokenPipeError), self._process:
                self._process.kill()
            self._process = None


def serve(pipe: int) -> None:
    """A worker's life. It ends with its sweep, as the pipes then close."""
    folder, reuse = None, Reuse()
    with contextlib.suppress(EOFError, BrokenPipeError), open(pipe, "wb") as answers:
        while True:
            job, sent = pickle.load(sys.stdin.buffer)
            folder = folder or sent
            _send(attempt(job, folder, Monitor(), reuse).portable(), answers)


def _send(message: object, pipe: IO[bytes]) -> None:
    pickle.dump(message, pipe)
    pipe.flush()
