"""Modules that take seconds to import, loaded on first use. A skipped job never uses them.

Checking a config imports every metric and study, so these and all that they import take torch,
scipy and the kernels from here. `Tensor` is for annotations alone.
"""

import importlib
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

__all__ = ["Tensor", "cached", "cpu", "cuda", "dist", "driver", "interpolate", "scipy", "torch"]


class _Cached:
    """`functools.cached_property` without the lock that, before Python 3.12, all objects share."""

    def __init__(self, compute: Callable[[Any], Any]) -> None:
        self._compute, self.__doc__ = compute, compute.__doc__

    def __get__(self, owner: object, _: type | None = None) -> Any:
        if owner is None:
            return self
        value = vars(owner)[self._compute.__name__] = self._compute(owner)
        return value


class Module:
    """A module that is imported when its first member is asked for."""

    _module: Any

    def __init__(self, name: str) -> None:
        self._name, self._module = name, None

    def __getattr__(self, member: str) -> Any:
        if self._module is None:  # not by functools.cache, which torch.compile would look through
            self._module = importlib.import_module(self._name)
        found = getattr(self._module, member)
        if self._name == "torch" and (isinstance(found, type) or not callable(found)):
            setattr(self, member, found)  # a loop looks up a dozen of these for each batch
        return found


if TYPE_CHECKING:
    from functools import cached_property as cached

    import scipy
    import torch
    import torch.distributed as dist
    from torch import Tensor

    from calsweep.kernels import cpu, cuda, interpolate
    from calsweep.kernels.cuda import driver
else:
    Tensor, cached = Any, _Cached
    scipy, torch, dist = map(Module, ("scipy", "torch", "torch.distributed"))
    cpu, cuda, driver, interpolate = (
        Module(f"calsweep.kernels.{name}") for name in ("cpu", "cuda", "cuda.driver", "interpolate")
    )
