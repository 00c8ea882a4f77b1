"""From a kernel's name and Python arguments to a launch."""

import ctypes
import math

import torch
from torch import Tensor

from calsweep.kernels.cuda import driver
from calsweep.kernels.cuda.program import THREADS, Program

Argument = Tensor | int | float | None


def blocks(items: int, threads_each: int = 1) -> int:
    return -(-items * threads_each // THREADS)


def launch(program: Program, kernel: str, grid: tuple[int, ...], *arguments: Argument) -> None:
    """Tensors go as pointers, None as a null one, and numbers as int64: a float by its bits."""
    tensors = [argument for argument in arguments if isinstance(argument, Tensor)]
    device = same_gpu(*tensors)
    if not all(tensor.is_contiguous() for tensor in tensors):
        raise ValueError(f"{kernel} needs contiguous tensors")
    if math.prod(grid):
        values = list(map(_as_value, arguments))
        driver.launch(device, program, kernel, (*grid, 1, 1)[:3], values)


def _as_value(argument: Argument) -> ctypes.c_int64 | ctypes.c_void_p:
    if isinstance(argument, float):
        return ctypes.c_int64.from_buffer_copy(ctypes.c_double(argument))
    if isinstance(argument, int):
        return ctypes.c_int64(argument)
    address = None if argument is None else argument.data_ptr()
    if argument is not None and argument.numel() and not address:
        raise ValueError(f"a {type(argument).__name__} has no memory that a kernel could read")
    return ctypes.c_void_p(address)


def same_gpu(*tensors: Tensor | None) -> torch.device:
    """A kernel would take a host address without complaint, and fault much later."""
    devices = {tensor.device for tensor in tensors if tensor is not None}
    if len(devices) != 1 or next(iter(devices)).type != "cuda":
        raise ValueError(f"tensors must be on one GPU, but are on {sorted(map(str, devices))}")
    return devices.pop()
