"""Modules that take seconds to import, loaded on first use. A skipped job never uses them.

Checking a config imports every metric and study, so these and all that they import take torch,
scipy and the kernels from here. `Tensor` is for annotations alone.
"""

import importlib
from typing import TYPE_CHECKING, Any

__all__ = ["Module", "Tensor", "cpu", "dist", "driver", "interpolate", "scipy", "torch"]


class Module:
    _module: Any

    def __init__(self, name: str) -> None:
        self._name, self._module = name, None

    def __getattr__(self, member: str) -> Any:
        if self._module is None:  # not by functools.cache, which torch.compile would look through
            self._module = importlib.import_module(self._name)
        return getattr(self._module, member)


if TYPE_CHECKING:
    import scipy
    import torch
    import torch.distributed as dist
    from torch import Tensor

    from calsweep.kernels import cpu, interpolate
    from calsweep.kernels.cuda import driver
else:
    Tensor = Any
    scipy, torch, dist = map(Module, ("scipy", "torch", "torch.distributed"))
    cpu, driver, interpolate = (
        Module(f"calsweep.kernels.{name}") for name in ("cpu", "cuda.driver", "interpolate")
    )
