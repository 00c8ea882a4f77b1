"""Tensors as a caller has them, on any device and in any layout, made fit for the kernels."""

from __future__ import annotations

import math
import sys
from typing import Any

from calsweep.core.errors import InputError
from calsweep.core.lazy import Tensor, torch

KERNEL_DEVICES = "cpu", "cuda"


def addressable(name: str, values: Tensor) -> Tensor:
    """Give the values as a plain tensor, in memory that a kernel can read, and with no graph."""
    if values.layout != torch.strided or values.is_nested:
        raise InputError(f"{name} is a sparse or nested tensor. Make it dense.")
    is_float8 = values.is_floating_point() and values.itemsize == 1
    if values.is_complex() or values.is_quantized or is_float8:
        raise InputError(f"{name} is {values.dtype}. Convert it to float16, 32 or 64.")
    if is_distributed(values):
        with torch.inference_mode(False):  # within it, one from outside cannot be detached
            values = values.detach().full_tensor()  # type: ignore[attr-defined]
    values = values.detach() if values.requires_grad else values
    if is_addressable(values):
        return values
    try:
        return _unwrapped(values if values.device.type in KERNEL_DEVICES else values.cpu())
    except (RuntimeError, TypeError, AssertionError) as error:
        if isinstance(error, torch.OutOfMemoryError):
            raise
        raise InputError(
            f"{name} is a {type(values).__name__} on {values.device}, whose values cannot be read. "
            "Pass an ordinary tensor, from outside any tracing or transform."
        ) from error


def is_addressable(values: Tensor) -> bool:
    """Whether it is an ordinary tensor, whose values are at its address on the CPU or a GPU."""
    if type(values) is not torch.Tensor or values.is_neg():
        return False
    try:
        has_memory = bool(values.data_ptr()) or not values.numel()
    except RuntimeError:  # as within torch.vmap
        return False
    return has_memory and (values.is_cpu or values.is_cuda)


def _unwrapped(values: Tensor) -> Tensor:
    """View a subclass as a tensor. One that only wraps others is asked to copy itself."""
    if type(values).__torch_dispatch__ is torch.Tensor.__torch_dispatch__:
        plain = values.as_subclass(torch.Tensor).resolve_neg()
    else:
        plain = torch.empty(values.shape, dtype=values.dtype, device=values.device)
        plain.copy_(values)
    if not is_addressable(plain):
        raise TypeError("it has no memory of its own")
    return plain


def is_distributed(values: Any) -> bool:
    """Whether it is a DTensor. Their module is slow to import, and none exists without it."""
    module = sys.modules.get("torch.distributed.tensor")
    return isinstance(values, getattr(module, "DTensor", ()))


class Unflattened:
    """Predictions [..., K] as rows [n, K], where flattening would copy them all at once.

    Such are `logits[:, :-1]`, and classes that are not the last dimension.
    """

    ndim = 2

    def __init__(self, values: Tensor) -> None:
        self.values, self.nbytes = values, values.nbytes
        self.shape = math.prod(values.shape[:-1]), values.shape[-1]
        self.dtype, self.device = values.dtype, values.device

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, rows: slice | Tensor) -> Tensor:
        """Copy some rows."""
        if isinstance(rows, slice):
            rows = torch.arange(*rows.indices(len(self)), device=self.device)
        places = []
        for size in reversed(self.values.shape[:-1]):
            places.append(rows % size)
            rows = rows // size
        return self.values[tuple(reversed(places))]

    def flattened(self) -> Tensor:
        return self.values.flatten(end_dim=-2)


def as_rows(values: Tensor) -> Any:
    """View predictions [..., K] as rows [n, K]: a tensor, or `Unflattened` if that would copy."""
    try:
        return values.view(math.prod(values.shape[:-1]), values.shape[-1])
    except RuntimeError:
        return Unflattened(values)
