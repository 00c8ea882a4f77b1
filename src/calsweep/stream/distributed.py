"""The caller's own torch.distributed, if it is running."""

from __future__ import annotations

import collections
import functools
import threading
import uuid
import weakref
from typing import Any

from calsweep.core.errors import InputError, JobError
from calsweep.core.lazy import dist
from calsweep.core.ranks import ALONE, Ranks
from calsweep.core.tree import Tree, meet

# One exchange at a time, or two threads' messages would mix.
EXCHANGING = threading.RLock()
_TREES: weakref.WeakKeyDictionary[Any, Tree] = weakref.WeakKeyDictionary()


def world() -> Any:
    """The default process group, or None if this process is on its own."""
    is_running = dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1
    return dist.group.WORLD if is_running else None


def ranks(group: Any = None) -> Ranks:
    """Join the ranks of one of the caller's groups, or all. Every one of them must call this."""
    if hasattr(group, "get_group") and group.ndim == 1:  # a dimension of a DeviceMesh
        group = group.get_group()
    if group is not None and not isinstance(group, dist.ProcessGroup):
        raise InputError(
            "group must be a process group that this rank is in, such as mesh.get_group('dp')."
        )
    group = world() if group is None else group
    if group is None or group.size() == 1:
        return ALONE
    if group not in _TREES or _TREES[group].is_broken:
        _TREES.pop(group, None)
        _TREES[group] = _tree(group)
    return _TREES[group]


def _tree(group: Any) -> Tree:
    """Make a gloo group of our own, as summaries are on the host, where NCCL cannot send them.

    torch.distributed is not told of it, so the caller's own groups are numbered as without it.
    """
    rank, size, timeout = group.rank(), group.size(), dist.constants.default_pg_timeout
    try:
        store = meet(dist.PrefixStore("calsweep", group.get_group_store()), rank, size, timeout)
        return Tree(dist.ProcessGroupGloo(store, rank, size, timeout), timeout)
    except RuntimeError as error:
        raise JobError(
            f"Rank {rank} could not meet the others ({str(error).splitlines()[0]}). Every rank "
            "must call compute, unless it is given sync=False."
        ) from None


def name_of_run(path: str) -> str:
    """A random name, the same on every rank that opens this path as often. No rank waits."""
    group = world()
    opened = _opened(group)
    opened[path] += 1
    key = f"calsweep/{_attempt(group)}/{opened[path]}/{path!a}"
    return bytes(group.get_group_store().compare_set(key, "", uuid.uuid4().hex)).decode()


@functools.lru_cache(maxsize=1)
def _opened(_world: Any) -> collections.Counter[str]:
    return collections.Counter()


@functools.lru_cache(maxsize=1)
def _attempt(group: Any) -> str:
    """Name this start of the ranks. The store may have outlived earlier ones, under torchrun.

    A rank that finds that it has taken part in the present attempt before begins the next.
    """
    store, ours = group.get_group_store(), f"calsweep/attempt of {group.rank()}"
    attempt = store.compare_set("calsweep/attempt", "", uuid.uuid4().hex)
    if store.check([ours]) and store.get(ours) == attempt:
        attempt = store.compare_set("calsweep/attempt", attempt.decode(), uuid.uuid4().hex)
    store.set(ours, attempt)
    return str(attempt.decode())
