"""Where a sweep's jobs run. A launcher attempts them all, and reports each outcome once."""

from collections.abc import Callable, Sequence

from calsweep.cluster import here, local, slurm
from calsweep.inputs import Reuse
from calsweep.jobs.attempt import Watcher
from calsweep.jobs.plan import Job
from calsweep.results.folder import Folder

LAUNCHERS: dict[str, Callable[[Sequence[Job], Folder, Watcher, Reuse], None]] = {
    "none": here.launch,
    "local": local.launch,
    "slurm": slurm.launch,
    "torchrun": here.launch,
}
