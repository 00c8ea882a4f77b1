"""The fused kernels. Each back end is a package with the functions of `interface.Kernels`."""

from __future__ import annotations

from calsweep.core.lazy import torch
from calsweep.kernels.interface import Kernels


def for_device(device: torch.device) -> Kernels:
    """The back end that works on tensors held by `device`."""
    from calsweep.kernels import cpu, cuda

    back_ends: dict[str, Kernels] = {"cpu": cpu, "cuda": cuda}
    return back_ends[device.type]
