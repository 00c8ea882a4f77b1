"""The caller's own torch.distributed, if it is running."""

from __future__ import annotations

import collections
import datetime
import functools
import uuid
from typing import Any

from calsweep.core.lazy import dist
from calsweep.core.ranks import ALONE, Ranks
from calsweep.core.tree import Tree


def world() -> Any:
    """The default process group, or None if this process is on its own."""
    is_running = dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1
    return dist.group.WORLD if is_running else None


def ranks() -> Ranks:
    """Join the caller's ranks. The first call is collective: every rank must make it."""
    return ALONE if world() is None else _tree(world())


@functools.lru_cache(maxsize=1)
def _tree(_world: Any) -> Tree:
    return Tree(dist.new_group(backend="gloo"), datetime.timedelta(minutes=30))


def name_of_run(path: str) -> str:
    """A random name, the same on every rank that opens this path as often. No rank waits."""
    group = world()
    opened = _opened(group)
    opened[path] += 1
    key = f"calsweep/{opened[path]}/{path!a}"
    return bytes(group.get_group_store().compare_set(key, "", uuid.uuid4().hex)).decode()


@functools.lru_cache(maxsize=1)
def _opened(_world: Any) -> collections.Counter[str]:
    return collections.Counter()
