"""Host tensors that pass for CUDA tensors, and streams that put off their work as real ones may.

A tensor's storage is marked with the card that it is said to be on. Mixing cards, or a card and
the host, fails as it would on a GPU, and in a few cases that torch would let pass.
"""

import collections
import contextlib
import functools
import threading
import weakref

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

HOST = torch.device("cpu")
_POISONED_BYTES = 1 << 26
_UNINITIALISED = {torch.empty, torch.empty_like, Tensor.new_empty}
_WAITING = {"item", "tolist", "nonzero", "__bool__", "__int__", "__float__", "__index__"}
_UNORDERED = {"index_add", "index_add_"}
_DIVIDING = {"div", "div_", "__truediv__", "__itruediv__", "__div__", "__idiv__", "true_divide"}


def _is_by_reciprocal(values, divisor, **options):
    """That is how torch divides floats on CUDA by a number on the host."""
    is_on_host = not isinstance(divisor, Tensor) or device_of(divisor) == HOST
    return is_on_host and values.is_floating_point() and not options


def device_of(tensor):
    return getattr(tensor.untyped_storage(), "card", HOST)


def record_stream(tensor, stream):
    tensor.untyped_storage().streams.add(stream)


def poison(tensor):
    """NaN in floats, -1 in integers, and neither true nor false in booleans."""
    if tensor.nbytes < _POISONED_BYTES:
        tensor.untyped_storage().fill_(0xFF)
    return tensor


class Stream:
    """Work that is queued here is done at the last moment that would still be right."""

    def __init__(self, cuda, device):
        self.cuda, self.device, self.cuda_stream = cuda, device, len(cuda.streams) + 1
        self._queued, self._done, self._lock = [], 0, threading.RLock()
        cuda.streams[self.cuda_stream] = self

    def enqueue(self, work):
        self._queued.append(work)

    def catch_up(self, until=None):
        with self._lock:
            while self._done < (len(self._queued) if until is None else until):
                work, self._queued[self._done] = self._queued[self._done], None
                self._done += 1
                work()

    def record_event(self):
        return Event(self, len(self._queued))

    def wait_event(self, event):
        self.enqueue(functools.partial(event.stream.catch_up, event.place))


class Event:
    def __init__(self, stream, place):
        self.stream, self.place = stream, place

    def synchronize(self):
        self.stream.cuda.note("wait")
        self.stream.catch_up(self.place)


class Cuda:
    """The part of torch.cuda that keeps state: the current card and streams of each thread."""

    def __init__(self):
        self.streams, self.by_address = {}, weakref.WeakValueDictionary()
        self._defaults, self._thread = {}, threading.local()
        self.traces = collections.defaultdict(list)  # by thread: copies, launches and waits

    def note(self, what, size=0):
        self.traces[threading.get_ident()].append((what, size))

    def current_device(self):
        return getattr(self._thread, "index", 0)

    def set_device(self, device):
        self._thread.index = device.index

    def resolve(self, device):
        device = torch.device(device)
        return (
            torch.device("cuda", self.current_device())
            if device == torch.device("cuda")
            else device
        )

    def current_stream(self, device):
        if device not in self._defaults:
            self._defaults[device] = self.new_stream(device)
        return vars(self._thread).get(str(device), self._defaults[device])

    def set_stream(self, stream):
        setattr(self._thread, str(stream.device), stream)

    def new_stream(self, device):
        return Stream(self, device)

    @contextlib.contextmanager
    def device(self, device):
        before, self._thread.index = self.current_device(), device.index
        yield
        self._thread.index = before

    @contextlib.contextmanager
    def stream(self, stream):
        before = self.current_stream(stream.device)
        self.set_stream(stream)
        yield
        self.set_stream(before)

    def use(self, device, tensors):
        """Begin work on the current stream, which every one of the tensors must be safe on."""
        stream = self.current_stream(device)
        for tensor in tensors:
            if stream not in tensor.untyped_storage().streams:
                raise RuntimeError("a tensor is used on a stream that it was not recorded on")
        stream.catch_up()

    def mark(self, tensor, device):
        storage = tensor.untyped_storage()
        if device != HOST and not hasattr(storage, "card"):
            storage.card, storage.streams = device, {self.current_stream(device)}
        return tensor


class Mode(TorchFunctionMode):
    def __init__(self, cuda):
        super().__init__()
        self._cuda = cuda

    def __torch_function__(self, function, _, arguments=(), options=None):
        options, name = dict(options or {}), getattr(function, "__name__", "")
        if name == "__get__" and function.__self__ is Tensor.device:
            return device_of(arguments[0])
        if name == "cpu":
            return self._move(arguments[0], HOST)
        if name == "to" and isinstance(arguments[-1], torch.device | str):
            return self._move(arguments[0], self._cuda.resolve(arguments[-1]), **options)
        if name == "pin_memory":
            return self._pin(arguments[0])
        if name == "data_ptr":
            self._cuda.by_address[function(*arguments), threading.get_ident()] = arguments[0]

        tensors = [leaf for leaf in tree_leaves((arguments, options)) if isinstance(leaf, Tensor)]
        on_card = [tensor for tensor in tensors if device_of(tensor) != HOST]
        device = device_of(on_card[0]) if on_card else HOST
        if on_card and name in ("numpy", "__array__"):
            raise TypeError("can't convert a CUDA tensor to numpy")
        is_indexed = name in ("__getitem__", "__setitem__") and any(
            isinstance(index, np.ndarray) or getattr(index, "dtype", None) == torch.bool
            for index in tree_leaves(arguments[1])
        )
        if on_card and (name in _WAITING or is_indexed):
            self._cuda.note("wait")
        if any(
            device_of(each) != device and (each.ndim or device_of(each) != HOST) for each in tensors
        ):
            raise RuntimeError(f"{name} expected all tensors to be on the same device")
        if on_card and name not in ("__get__", "__len__", "untyped_storage"):
            self._cuda.use(device, on_card)

        if on_card and name in _UNORDERED and arguments[0].is_floating_point():
            raise RuntimeError(f"{name} sums with atomics, and so would not repeat")
        if on_card and name in _DIVIDING and _is_by_reciprocal(*arguments, **options):
            function = Tensor.mul_ if name.startswith(("__i", "div_")) else Tensor.mul
            arguments = arguments[0], 1 / arguments[1]

        pinned = options.pop("pin_memory", False)
        if options.get("device") is not None:
            device = self._cuda.resolve(options.pop("device"))
        result = function(*arguments, **options)
        if function in _UNINITIALISED and device != HOST:
            poison(result)
        if pinned:
            result.untyped_storage().pinned = True
        for leaf in tree_leaves(result):
            if isinstance(leaf, Tensor):
                self._cuda.mark(leaf, device)
        return result

    def _move(self, tensor, device, non_blocking=False):
        origin = device_of(tensor)
        if origin == device:
            return tensor
        if origin != HOST:
            self._cuda.use(origin, [tensor])
        self._cuda.note("download" if device == HOST else "upload", tensor.nbytes)
        if not non_blocking:
            self._cuda.note("wait")
            return self._cuda.mark(tensor.clone(), device)
        if origin == HOST and not getattr(tensor.untyped_storage(), "pinned", False):
            raise RuntimeError("a copy from memory that is not pinned would not overlap anything")
        moved = self._cuda.mark(poison(torch.empty(tensor.shape, dtype=tensor.dtype)), device)
        if tensor.numel():
            # Through numpy, as the work may be done while this mode is on.
            ends = (
                each.contiguous().view(-1).view(torch.uint8).numpy() for each in (moved, tensor)
            )
            stream = self._cuda.current_stream(origin if device == HOST else device)
            stream.enqueue(functools.partial(np.copyto, *ends))
        return moved

    def _pin(self, tensor):
        if not getattr(tensor.untyped_storage(), "pinned", False):
            self._cuda.note("stage", tensor.nbytes)
            tensor = tensor.clone()
            tensor.untyped_storage().pinned = True
        return tensor
