"""Two emulated cards, put in the place of cuda.bindings.driver and torch.cuda.

All of calsweep runs as it would on a GPU, kernels/cuda/driver.py included. The stand-in driver
checks what the real one would: contexts, streams and the grid's limits.
"""

import collections
import contextlib
import ctypes
import functools
import re
import threading

import pytest
import torch

from calsweep.data import devices
from calsweep.kernels import check
from calsweep.kernels.cuda import driver, program
from emulator import card, tensors

try:
    from cuda.bindings import driver as bindings
except ImportError:
    bindings = None

REASON = (
    None
    if bindings and card.AVAILABLE
    else "the CUDA emulator needs g++ and NVRTC, on x86-64 Linux"
)
ARCHITECTURE = (9, 0)

Launch = collections.namedtuple("Launch", "program kernel stream")


@functools.cache
def _card(source, folder):
    return card.Card(source, folder)


class Gpu:
    def __init__(self):
        self.cuda = tensors.Cuda()
        self.sources = program.SOURCES  # a test may point this at an altered copy
        self.order, self.last_blocks, self.free_bytes = card.ASCENDING, None, 8 << 30
        self.launches = []
        self._programs, self._thread, self._initialised = {}, threading.local(), False

    @property
    def _contexts(self):
        return vars(self._thread).setdefault("contexts", [])

    def cubin(self, source, architecture):
        image = repr((source, architecture)).encode()
        self._programs[image] = source
        return image

    def _pointee(self, address):
        return self.cuda.by_address[address, threading.get_ident()] if address else None

    def cuInit(self, flags):
        self._initialised = flags == 0

    def cuDeviceGet(self, ordinal):
        assert self._initialised
        return torch.device("cuda", ordinal)

    def cuDevicePrimaryCtxRetain(self, device):
        return device

    def cuCtxPushCurrent(self, context):
        self._contexts.append(context)

    def cuCtxPopCurrent(self):
        return self._contexts.pop()

    def cuModuleLoadData(self, image):
        return self._contexts[-1], self._programs[image]

    def cuModuleGetFunction(self, module, name):
        return *module, name.decode()

    def cuLaunchKernel(
        self, function, x, y, z, threads, block_y, block_z, shared, stream, parameters, extra
    ):
        device, source, kernel = function
        stream = self.cuda.streams[stream]
        assert self._contexts == [device]
        assert stream is self.cuda.current_stream(device)
        assert (block_y, block_z, shared, extra) == (1, 1, 0, 0)
        assert 0 < x < 2**31
        assert 0 < min(y, z) <= max(y, z) < 2**16

        emulated = _card(source, self.sources)
        declared = emulated.parameters[kernel]
        addresses = (ctypes.c_void_p * len(declared)).from_address(parameters)
        numbers = [ctypes.c_int64.from_address(address).value for address in addresses]
        arguments = [
            self._pointee(number) if kind.endswith("*") else number
            for kind, number in zip(declared, numbers, strict=True)
        ]
        given = [argument for argument in arguments if isinstance(argument, torch.Tensor)]
        assert {tensors.device_of(tensor) for tensor in given} == {device}
        self.cuda.use(device, given)
        self.cuda.note("launch")
        self.launches.append(Launch(source, kernel, stream))
        emulated.run(kernel, (x, y, z), threads, arguments, self.order, self.last_blocks)


def _answering(function):
    def answer(*arguments):
        return bindings.CUresult.CUDA_SUCCESS, function(*arguments)

    return answer


def _forget_devices():
    for cached in (
        driver._context,
        driver._module,
        driver._function,
        driver._copy_stream,
        check.require_sound,
        devices.obstacle,
    ):
        cached.cache_clear()


@contextlib.contextmanager
def emulated():
    if REASON:
        pytest.skip(REASON)
    gpu, run = Gpu(), threading.Thread.run
    cuda = gpu.cuda

    def run_in_mode(thread):
        with tensors.Mode(cuda):
            run(thread)

    stand_ins = {
        "is_available": lambda: True,
        "device_count": lambda: 2,
        "get_device_name": lambda _: "Emulated",
        "get_device_capability": lambda _: ARCHITECTURE,
        "mem_get_info": lambda _: (gpu.free_bytes, gpu.free_bytes),
        "memory_reserved": lambda _: 0,
        "memory_allocated": lambda _: 0,
        "Stream": cuda.new_stream,
    }
    for name in "current_device", "set_device", "current_stream", "set_stream", "device", "stream":
        stand_ins[name] = getattr(cuda, name)
    with pytest.MonkeyPatch.context() as patch, tensors.Mode(cuda):
        for name, stand_in in stand_ins.items():
            patch.setattr(torch.cuda, name, stand_in)
        for name in filter(lambda name: re.match("cu[A-Z]", name), dir(Gpu)):
            patch.setattr(bindings, name, _answering(getattr(gpu, name)))
        patch.setattr(torch.Tensor, "record_stream", tensors.record_stream)
        patch.setattr(torch.version, "cuda", "emulated")
        patch.setattr(driver, "cubin", gpu.cubin)
        patch.setattr(threading.Thread, "run", run_in_mode)
        _forget_devices()
        try:
            yield gpu
        finally:
            _forget_devices()
