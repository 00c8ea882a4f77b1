"""cluster=none: one job after another, in this process."""

from collections.abc import Sequence

from calsweep.inputs import Reuse
from calsweep.jobs.attempt import Watcher, attempt
from calsweep.jobs.plan import Job
from calsweep.monitor import Monitor
from calsweep.results.folder import Folder


def launch(jobs: Sequence[Job], folder: Folder, watcher: Watcher, reuse: Reuse) -> None:
    for job in jobs:
        watcher.outcome(attempt(job, folder, Monitor(watcher.progress), reuse))
