"""Which jobs still need a worker, and how to share them out."""

import contextlib
import heapq
import math
from collections.abc import Sequence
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
_FEWEST_TASKS = 4  # a heavy config makes small sources slow too


class Missing(NamedTuple):
    job: Job
    seconds: float


def missing_jobs(
    jobs: Sequence[Job], folder: Folder, watcher: Watcher, reuse: Reuse
) -> list[Missing]:
    """Report the jobs that are done already, and give the others."""

    def look_at(job: Job) -> Outcome | Missing:
        size = 0
        with contextlib.suppress(Exception):  # its worker will meet the fault too, and report it
            inputs = inputs_of(job, reuse)
            config = with_found_id(job.config, inputs.evaluated)
            if skipped := already_done(job, inputs, folder, config):
                return skipped
            size = sum(source.size for source in inputs.sources)
        return Missing(job, _SECONDS_A_JOB + size / _BYTES_A_SECOND)

    far = folder.location.is_remote or storage.is_uri(jobs[0].path)
    states = storage.parallel_map(look_at, jobs, far)
    for state in states:
        if isinstance(state, Outcome):
            watcher.outcome(state)
    return [state for state in states if isinstance(state, Missing)]


def share_out(missing: Sequence[Missing], tasks: int | None) -> list[list[Job]]:
    """Split jobs into groups of about equal work: the longest left joins the lightest group."""
    worthwhile = math.ceil(sum(entry.seconds for entry in missing) / _SECONDS_A_TASK)
    count = min(tasks or max(worthwhile, _FEWEST_TASKS), len(missing), limits.TASKS)
    groups: list[list[Job]] = [[] for _ in range(count)]
    loads = [(0.0, index) for index in range(count)]
    for job, seconds in sorted(missing, key=lambda entry: -entry.seconds):
        load, index = loads[0]
        groups[index].append(job)
        heapq.heapreplace(loads, (load + seconds, index))
    return groups
