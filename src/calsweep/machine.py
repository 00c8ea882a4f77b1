"""What this process has to work with: libraries and memory."""

import contextlib
import functools
import importlib.metadata
import os
import platform
import re
from pathlib import Path

_LIBRARIES = ("calsweep", "torch", "numba", "numpy", "pyarrow", "polars", "scipy", "hydra-core")


@functools.cache
def versions() -> dict[str, str]:
    installed = {name: importlib.metadata.version(name) for name in _LIBRARIES}
    return {"python": platform.python_version(), **installed}


def available_memory() -> int:
    """Bytes that can still be had, within the limit of a container or a Slurm job."""
    bounds = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]
    with contextlib.suppress(OSError):
        if free := re.search(r"MemAvailable:\s*(\d+) kB", Path("/proc/meminfo").read_text()):
            bounds.append(int(free[1]) * 1024)
        bounds += cgroup_limits(Path("/proc/self/cgroup").read_text(), Path("/sys/fs/cgroup"))
    return min(bounds)


def cgroup_limits(membership: str, root: Path) -> list[int]:
    """The memory limits of the process's control groups and their parents, in version 1 or 2."""
    limits = []
    for line in membership.splitlines():
        _, controller, group = line.split(":", 2)
        if controller not in ("", "memory"):
            continue
        name = "memory.limit_in_bytes" if controller else "memory.max"
        relative = Path(group.lstrip("/"))
        for folder in (relative, *relative.parents):
            with contextlib.suppress(OSError, ValueError):  # absent, or "max"
                limits.append(int((root / controller / folder / name).read_text()))
    return limits
