"""One job after another, in this process: alone, or as the first of torchrun's ranks."""

from collections.abc import Sequence

from calsweep.errors import counted
from calsweep.inputs import Reuse
from calsweep.jobs.attempt import Watcher, attempt
from calsweep.jobs.plan import Job
from calsweep.results.folder import Folder


def launch(jobs: Sequence[Job], folder: Folder, watcher: Watcher, reuse: Reuse) -> None:
    for done, job in enumerate(jobs):
        if reuse.ranks.is_broken:
            watcher.note(f"{counted(len(jobs) - done, 'job')} did not begin. Run it again.")
            break
        watcher.outcome(attempt(job, folder, watcher.progress, reuse))
