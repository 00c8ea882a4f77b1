"""All the code that only a GPU can run: the calls into NVIDIA's driver and torch.cuda."""

import ctypes
import functools
import queue
import threading
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from calsweep.kernels.cuda.program import THREADS, Program, cubin
from calsweep.kernels.interface import DeviceError

_loading = threading.Lock()


def gpu_count() -> int:
    """NVIDIA cards that torch can use. A ROCm build also answers to "cuda", for other cards."""
    return torch.cuda.device_count() if torch.version.cuda and torch.cuda.is_available() else 0


def current_gpu() -> int:
    return torch.cuda.current_device()


def card_name(device: torch.device) -> str:
    return torch.cuda.get_device_name(device)


def architecture(device: torch.device) -> str:
    return "sm_{}{}".format(*torch.cuda.get_device_capability(device))


def free_memory(device: torch.device) -> int:
    """What the card has free, and what torch holds there unused."""
    unused = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    return torch.cuda.mem_get_info(device)[0] + unused


def _call(name: str, *arguments: object) -> Any:
    from cuda.bindings import driver

    status, *results = getattr(driver, name)(*arguments)
    if status:
        raise DeviceError(f"The CUDA driver answered {name} with {status.name}.")
    return results[0] if results else None


@functools.cache
def _context(index: int) -> Any:
    """The card's primary context, which is the one that torch uses. It is held for good."""
    _call("cuInit", 0)
    return _call("cuDevicePrimaryCtxRetain", _call("cuDeviceGet", index))


@functools.cache
def _module(device: torch.device, program: Program) -> tuple[Any, bytes]:
    """The image is kept too, as a driver that loads lazily may come back to it."""
    image = cubin(program, architecture(device))
    return _call("cuModuleLoadData", image), image


@functools.cache
def _function(device: torch.device, program: Program, kernel: str) -> Any:
    with _loading:
        return _call("cuModuleGetFunction", _module(device, program)[0], kernel.encode())


def launch(
    device: torch.device,
    program: Program,
    kernel: str,
    grid: tuple[int, ...],
    values: Sequence[ctypes.c_int64 | ctypes.c_void_p],
) -> None:
    """Queue a kernel on torch's current stream. The driver copies the values before it returns."""
    stream = torch.cuda.current_stream(device).cuda_stream
    addresses = (ctypes.c_void_p * len(values))(*map(ctypes.addressof, values))
    # A context is current for one thread, and this one may have another card's, or none.
    _call("cuCtxPushCurrent", _context(device.index))
    try:
        block, shared_bytes = (THREADS, 1, 1), 0
        _call(
            "cuLaunchKernel",
            _function(device, program, kernel),
            *grid,
            *block,
            shared_bytes,
            stream,
            ctypes.addressof(addresses),
            0,
        )
    finally:
        _call("cuCtxPopCurrent")


class Uploader:
    """Copies through pinned buffers on a side stream, while kernels run on the caller's."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._kernels, self._copies = torch.cuda.current_stream(device), _copy_stream(device)
        self._buffers: queue.SimpleQueue[tuple[Tensor, Any]] = queue.SimpleQueue()

    def enter_thread(self) -> None:
        """The current card and stream belong to a thread, so a new one must be told them."""
        torch.cuda.set_device(self._device)
        torch.cuda.set_stream(self._kernels)

    def upload(self, values: Tensor) -> Tensor:
        with torch.cuda.device(self._device):
            buffer = self._take_buffer(values.nbytes)
            staged = buffer[: values.nbytes].view(values.dtype).view(values.shape).copy_(values)
            with torch.cuda.stream(self._copies):
                uploaded = staged.to(self._device, non_blocking=True)
            copied = self._copies.record_event()
        self._kernels.wait_event(copied)
        # Allocated on one stream and used on another: torch must not reuse it before that is done.
        uploaded.record_stream(self._kernels)
        self._buffers.put((buffer, copied))
        return uploaded

    def _take_buffer(self, size: int) -> Tensor:
        try:
            buffer, copied = self._buffers.get_nowait()
        except queue.Empty:
            pass
        else:
            copied.synchronize()
            if len(buffer) >= size:
                return buffer
        return torch.empty(size, dtype=torch.uint8, device="cpu", pin_memory=True)


@functools.cache
def _copy_stream(device: torch.device) -> Any:
    """One for all jobs, as torch reuses freed memory only on the stream that allocated it."""
    return torch.cuda.Stream(device)  # type: ignore[no-untyped-call]
