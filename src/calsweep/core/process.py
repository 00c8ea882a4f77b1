"""Setting up a process that is calsweep's own, before its libraries are imported."""

import atexit
import gc
import os
import sys

from calsweep.core import machine


def set_up(*, runs_jobs: bool) -> None:
    _size_thread_pools()
    _collect_garbage_seldom()
    if runs_jobs:
        _leave_pandas_unloaded()


def _size_thread_pools() -> None:
    cores = machine.cores()
    if cores < (os.cpu_count() or 1) and "OMP_NUM_THREADS" not in os.environ:
        os.environ.update(machine.thread_settings(cores) | dict(os.environ))


def _collect_garbage_seldom() -> None:
    """Spare collections, and the exit, from traversing the many objects that imports create."""
    gc.set_threshold(100_000)
    atexit.register(gc.freeze)


def _leave_pandas_unloaded() -> None:
    """Make pyarrow's one attempt to import pandas fail, as a run never has pandas objects."""
    import pyarrow as pa

    class Refusal:
        def find_spec(self, name: str, *_: object, **__: object) -> None:
            if name == "pandas":
                raise ModuleNotFoundError(name)

    refusal = Refusal()
    sys.meta_path.insert(0, refusal)
    pa.scalar(0)
    sys.meta_path.remove(refusal)
