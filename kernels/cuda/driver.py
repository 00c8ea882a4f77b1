"""All the code that only a GPU can run: the calls into NVIDIA's driver and torch.cuda."""

import collections
import contextlib
import ctypes
import functools
import threading
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from calsweep.core.errors import DeviceError
from calsweep.kernels.cuda.program import THREADS, Program, cubin

_BATCHES_UNDER_WAY = 4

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


def torchs_obstacle(device: torch.device) -> str | None:
    """A build of torch has code for some cards only."""
    try:
        torch.ones(1, device=device).add_(1)
    except RuntimeError as error:
        if "no kernel image" not in str(error):
            raise
        return (
            f"torch {torch.__version__} has no code for the {card_name(device)} "
            f"({architecture(device)}). Install a build of torch that has"
        )
    return None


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


def pinned(device: torch.device, size: int) -> Tensor:
    """Bytes that the card can copy by itself. torch reuses them once their copies are done."""
    with torch.cuda.device(device):
        return torch.empty(size, dtype=torch.uint8, device="cpu", pin_memory=True)


def upload(values: Tensor, device: torch.device) -> Tensor:
    """Queue a copy on the current stream. One from memory that is not pinned would wait for it."""
    with torch.cuda.device(device):
        return values.contiguous().pin_memory().to(device, non_blocking=True)


def download(tensors: Sequence[Tensor]) -> list[Tensor]:
    """Of one card, with one wait for all."""
    staged = [tensor.to("cpu", non_blocking=True) for tensor in tensors]
    torch.cuda.current_stream(tensors[0].device).record_event().synchronize()
    return [tensor.clone() for tensor in staged]  # some are kept, and pinned memory is scarce


@contextlib.contextmanager
def on_stream(stream: Any, tensors: Iterable[Tensor]) -> Iterator[None]:
    """Queue a block's work on this stream, in order with the caller's own. The host never waits."""
    callers = torch.cuda.current_stream(stream.device)
    if callers == stream:
        yield
        return
    stream.wait_event(callers.record_event())
    for tensor in tensors:
        if tensor.device == stream.device:
            tensor.record_stream(stream)
    try:
        with torch.cuda.stream(stream):
            yield
    finally:
        callers.wait_event(stream.record_event())


class Uploader:
    """Copies on a side stream, while kernels run on the caller's."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._kernels, self._copies = torch.cuda.current_stream(device), _copy_stream(device)
        self._under_way: collections.deque[Any] = collections.deque()
        self._lock = threading.Lock()

    def enter_thread(self) -> None:
        """The current card and stream belong to a thread, so a new one must be told them."""
        torch.cuda.set_device(self._device)
        torch.cuda.set_stream(self._kernels)

    def upload(self, values: Tensor) -> Tensor:
        with torch.cuda.stream(self._copies):
            uploaded = upload(values, self._device)
        self._kernels.wait_event(self._copies.record_event())
        # Allocated on one stream and used on another: torch must not reuse it before that is done.
        uploaded.record_stream(self._kernels)
        return uploaded

    def keep_pace(self) -> None:
        """After a batch's kernels are queued, wait for those of a few batches before.

        Nothing else waits within a pass, so a fast reader would fill the memory with its batches.
        """
        with self._lock:
            self._under_way.append(self._kernels.record_event())
            earliest = len(self._under_way) > _BATCHES_UNDER_WAY and self._under_way.popleft()
        if earliest:
            earliest.synchronize()


@functools.cache
def _copy_stream(device: torch.device) -> Any:
    """One for all jobs, as torch reuses freed memory only on the stream that allocated it."""
    return torch.cuda.Stream(device)  # type: ignore[no-untyped-call]
