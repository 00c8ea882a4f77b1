"""The fused kernels. Each back end is a package with the functions of `interface.Kernels`."""

import torch

from calsweep.kernels.interface import Kernels


def for_device(device: torch.device) -> Kernels:
    """The back end that works on tensors held by `device`."""
    if device.type != "cpu":
        raise ValueError(f"no kernels for {device}")
    from calsweep.kernels import cpu

    return cpu
