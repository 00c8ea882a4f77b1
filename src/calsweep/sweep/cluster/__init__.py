"""Where a sweep's jobs run. A launcher attempts them all, and reports each outcome once."""

from collections.abc import Callable, Sequence

from calsweep.data.inputs import Reuse
from calsweep.io.results.folder import Folder
from calsweep.sweep.cluster import here, local, slurm
from calsweep.sweep.jobs.attempt import Watcher
from calsweep.sweep.jobs.plan import Job

LAUNCHERS: dict[str, Callable[[Sequence[Job], Folder, Watcher, Reuse], None]] = {
    "none": here.launch,
    "local": local.launch,
    "slurm": slurm.launch,
    "torchrun": here.launch,
}
