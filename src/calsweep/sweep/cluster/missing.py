"""Which jobs still need a worker, and how to share them out."""

import contextlib
import heapq
import math
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

from calsweep.core import limits
from calsweep.data.keys.find_id import with_found_id
from calsweep.engine.inputs import Reuse
from calsweep.io import storage
from calsweep.io.results.folder import Folder
from calsweep.sweep.jobs.attempt import Outcome, Watcher, already_done, inputs_of
from calsweep.sweep.jobs.plan import Job

# Rough, as they only decide how jobs are grouped.
_SECONDS_A_JOB, _BYTES_A_SECOND = 0.05, 300e6
_SECONDS_A_TASK = 30  # several times what it takes to start one
_JOBS_AT_ONCE = 128
_FEWEST_TASKS = 4  # a heavy config makes small sources slow too


class Missing(NamedTuple):
    job: Job
    size: int  # of what it reads, roughly

    @property
    def seconds(self) -> float:
        return _SECONDS_A_JOB + self.size / _BYTES_A_SECOND


def missing_jobs(
    jobs: Sequence[Job], folder: Folder, watcher: Watcher, reuse: Reuse
) -> list[Missing]:
    """Report the jobs that are done already, and give the others."""

    def look_at(job: Job) -> Outcome | Missing:
        size = 0
        with contextlib.suppress(Exception):  # its worker will meet the fault too, and report it
            info = None if job.id in stored else storage.locate(job.path).info()
            if info and not info.is_folder:
                return Missing(job, info.size)
            inputs = inputs_of(job, reuse)
            config = with_found_id(job.whole_config, inputs.evaluated)
            if skipped := already_done(job, inputs, folder, config):
                return skipped
            size = sum(source.size for source in inputs.sources)
        return Missing(job, size)

    far = folder.location.is_remote or storage.is_uri(jobs[0].path)
    stored, missing = folder.job_ids(), []
    # On a disk, a second thread goes on while the first hashes or decodes. Text would be parsed.
    are_many = len(stored) > _JOBS_AT_ONCE and all(job.reads_only_parquet for job in jobs)
    threads = storage.WAITING_THREADS if far else 2 if are_many else 1
    with ThreadPoolExecutor(threads) as pool:
        for start in range(0, len(jobs), _JOBS_AT_ONCE):
            for state in pool.map(look_at, jobs[start : start + _JOBS_AT_ONCE]):
                if isinstance(state, Outcome):
                    watcher.outcome(state)
                else:
                    missing.append(state)
            watcher.progress("look for results", 0)
    return missing


def share_out(missing: Sequence[Missing], tasks: int | None) -> list[list[Job]]:
    """Split jobs into groups of about equal work: the longest left joins the lightest group."""
    worthwhile = math.ceil(sum(entry.seconds for entry in missing) / _SECONDS_A_TASK)
    count = min(tasks or max(worthwhile, _FEWEST_TASKS), len(missing), limits.TASKS)
    groups: list[list[Job]] = [[] for _ in range(count)]
    loads = [(0.0, index) for index in range(count)]
    for entry in sorted(missing, key=lambda entry: -entry.seconds):
        load, index = loads[0]
        groups[index].append(entry.job)
        heapq.heapreplace(loads, (load + entry.seconds, index))
    return groups
