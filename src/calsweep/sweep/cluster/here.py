"""One job after another, in this process: alone, or as the first of torchrun's ranks."""

from collections.abc import Sequence

from calsweep.core.errors import counted
from calsweep.data.inputs import Reuse
from calsweep.io.results.folder import Folder
from calsweep.sweep.jobs.attempt import Watcher, attempt
from calsweep.sweep.jobs.plan import Job


def launch(jobs: Sequence[Job], folder: Folder, watcher: Watcher, reuse: Reuse) -> None:
    for done, job in enumerate(jobs):
        if reuse.ranks.is_broken:
            watcher.note(f"{counted(len(jobs) - done, 'job')} did not begin. Run it again.")
            break
        watcher.outcome(attempt(job, folder, watcher.progress, reuse))
