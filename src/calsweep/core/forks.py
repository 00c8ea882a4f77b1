"""Keep a forked child from waiting for ever on its parent's thread pools, which have no threads."""

import contextlib
import os
import re
import sys
from pathlib import Path

from calsweep.core.errors import InputError

_OF_POLARS = re.compile(r"polars-\d|async-executor")  # threads of its pools, which start on use
_lost: set[str] = set()  # the libraries whose pools this process has inherited
_running: set[str] = set()


def _note_pools() -> None:
    if "torch" in sys.modules:
        _running.add("torch")
    if "polars" in sys.modules:
        for name in Path("/proc/self/task").glob("*/comm"):
            with contextlib.suppress(OSError):
                if _OF_POLARS.match(name.read_text()):
                    _running.add("polars")


os.register_at_fork(before=_note_pools, after_in_child=lambda: _lost.update(_running))


def make_safe(*, needs_polars: bool = True) -> None:
    """After a fork, hold torch to one thread, and refuse polars, which cannot start again."""
    if "torch" in _lost:
        sys.modules["torch"].set_num_threads(1)
    if needs_polars and "polars" in _lost:
        raise InputError(
            "This process was forked after calsweep or polars had run, and polars would hang in "
            "it. Start it with 'spawn' or 'forkserver', as in "
            "DataLoader(..., multiprocessing_context='spawn')."
        )
