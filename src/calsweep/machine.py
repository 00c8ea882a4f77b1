"""What this process may use: memory and a device."""

import contextlib
import os
import re
from pathlib import Path

import torch

from calsweep.errors import InputError


def choose_device(name: str) -> torch.device:
    if name in ("auto", "cpu"):
        return torch.device("cpu")
    raise InputError(f"device={name}: this release has CPU kernels only. Use device=cpu.")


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
