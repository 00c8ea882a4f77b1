"""What this process has to work with: libraries, cores and memory."""

import contextlib
import functools
import importlib.metadata
import math
import os
import platform
import re
import resource
import time
from collections.abc import Callable, Iterator
from pathlib import Path

SHARE_VARIABLE = "CALSWEEP_WORKERS"  # how many processes of one sweep share the machine
# Raise it with any change to a figure or a verdict. Stored jobs of another revision are run again.
REVISION_KEY, REVISION = "revision", "5"
MOST_CACHED_BYTES = 2_000_000_000

_LIBRARIES = ("calsweep", "torch", "numba", "numpy", "pyarrow", "polars", "scipy", "hydra-core")
_THREAD_VARIABLES = (
    "OMP_NUM_THREADS",
    "MKL_NUM_THREADS",
    "OPENBLAS_NUM_THREADS",
    "POLARS_MAX_THREADS",
)
_MEMBERSHIP, _GROUPS = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")


@functools.cache
def versions() -> dict[str, str]:
    installed = {name: importlib.metadata.version(name) for name in _LIBRARIES}
    return {"python": platform.python_version(), **installed, REVISION_KEY: REVISION}


def cores() -> int:
    """The cores that this process was given: by affinity, by Slurm or by a container's quota."""
    affinity = getattr(os, "sched_getaffinity", None)
    bounds = [len(affinity(0)) if affinity else os.cpu_count() or 1]
    bounds += _numbers_in("SLURM_CPUS_PER_TASK", "SLURM_CPUS_ON_NODE")
    bounds += _own_limits(cgroup_cores, int(time.monotonic()))
    return min(bounds)


def thread_settings(threads: int) -> dict[str, str]:
    """Environment variables that size the libraries' pools, if they are set before these load."""
    return dict.fromkeys(_THREAD_VARIABLES, str(threads))


def available_memory() -> int:
    """Bytes that can still be had, within the limit of a container, a Slurm job or a ulimit."""
    bounds = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]
    bounds += [megabytes << 20 for megabytes in _numbers_in("SLURM_MEM_PER_NODE")]
    for cores in _numbers_in("SLURM_CPUS_ON_NODE"):
        bounds += [cores * megabytes << 20 for megabytes in _numbers_in("SLURM_MEM_PER_CPU")]
    bounds.append(_free_on_host(bounds[0], int(time.monotonic() * 20)))
    bounds += _own_limits(cgroup_limits, int(time.monotonic()))
    return min([*bounds, *_room_under_ulimits()])


@functools.lru_cache(1)
def _free_on_host(default: int, _moment: int) -> int:
    """Read it once in 50 ms at most, as even a small job asks several times."""
    return _reported("/proc/meminfo", "MemAvailable", default)


def _room_under_ulimits() -> Iterator[int]:
    for limit, field in (resource.RLIMIT_DATA, "VmData"), (resource.RLIMIT_AS, "VmSize"):
        most, _ = resource.getrlimit(limit)
        if most != resource.RLIM_INFINITY:
            yield max(0, most - _reported("/proc/self/status", field, 0))


def budget_bytes(memory_gb: float | str) -> int:
    """The bytes that a job may use under the setting memory_gb, which may be "auto"."""
    if not isinstance(memory_gb, str):
        return int(memory_gb * 1e9)
    # A ulimit counts address space, of which allocators take several times what they use.
    room = min([available_memory() // 2, *(room // 8 for room in _room_under_ulimits())])
    return room // max(_numbers_in(SHARE_VARIABLE), default=1)


def cache_bytes(memory_gb: float | str) -> int:
    """The bytes that may be kept only to save reading again. By default they are capped."""
    budget = budget_bytes(memory_gb)
    return min(budget, MOST_CACHED_BYTES) if isinstance(memory_gb, str) else budget


def _reported(file: str, field: str, default: int) -> int:
    """A size that Linux reports, in bytes."""
    with contextlib.suppress(OSError):
        if line := re.search(rf"{field}:\s*(\d+) kB", Path(file).read_text()):
            return int(line[1]) * 1024
    return default


@functools.lru_cache(2)
def _own_limits(read: Callable[[str, Path], list[int]], _second: int) -> list[int]:
    """Read this process's limits once a second at most, as a loop asks for each of its parts."""
    try:
        return read(_MEMBERSHIP.read_text(), _GROUPS)
    except OSError:
        return []


def cgroup_limits(membership: str, root: Path) -> list[int]:
    """The memory limits of the process's control groups."""
    limits = []
    for folder, is_version_2 in _control_groups(membership, root, "memory"):
        name = "memory.max" if is_version_2 else "memory.limit_in_bytes"
        with contextlib.suppress(OSError, ValueError):  # absent, or "max"
            limits.append(int((folder / name).read_text()))
    return limits


def cgroup_cores(membership: str, root: Path) -> list[int]:
    """The quotas of CPU time of the process's control groups, in whole cores."""
    limits = []
    for folder, is_version_2 in _control_groups(membership, root, "cpu"):
        names = ["cpu.max"] if is_version_2 else ["cpu.cfs_quota_us", "cpu.cfs_period_us"]
        with contextlib.suppress(OSError, ValueError):
            quota, period = map(int, " ".join((folder / n).read_text() for n in names).split())
            if quota > 0:
                limits.append(math.ceil(quota / period))
    return limits


def _control_groups(membership: str, root: Path, wanted: str) -> Iterator[tuple[Path, bool]]:
    """The folders of a controller's groups and their parents, and whether each is of version 2."""
    for line in membership.splitlines():
        _, controllers, group = line.split(":", 2)
        if not controllers or wanted in controllers.split(","):
            relative = Path(group.lstrip("/"))
            for folder in (relative, *relative.parents):
                yield root / controllers / folder, not controllers


def _numbers_in(*variables: str) -> list[int]:
    texts = (os.environ.get(name, "") for name in variables)
    return [int(text) for text in texts if text.isdigit() and int(text)]
