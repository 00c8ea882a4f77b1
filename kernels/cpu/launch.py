"""Compiling kernels, and spreading them over threads."""

import functools
import inspect
import itertools
import os
import pickle
import sys
import zlib
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, wait
from pathlib import Path
from typing import Any, TypeVar, cast

import numba
import numpy as np
import numpy.typing as npt
import torch
from numba.core import serialize
from numba.core.runtime import rtsys
from torch import Tensor

from calsweep.kernels import cache

Array = npt.NDArray[Any]
Function = TypeVar("Function", bound=Callable[..., Any])
Result = TypeVar("Result")

# Below about this many elementary steps, a thread costs more than it saves.
_WORK_PER_THREAD = 1 << 19


class _FileEach:
    """In the place of numba's index, which is not safe between processes.

    It numbers its files, so two that compile different variants at once both write number 1, and
    one variant is then run as the other. Here a file is named after its variant.
    """

    def __init__(self, function: Callable[..., Any]) -> None:
        # The cache's folder follows the source of kernels/ alone, and a kernel may live elsewhere.
        source = zlib.crc32(Path(inspect.getfile(function)).read_bytes())
        name = function.__module__, function.__name__
        self._owner = name, source, numba.__version__, sys.version

    def load(self, variant: object) -> Any:
        stored = cache.load((self._owner, variant))
        return stored and pickle.loads(stored)

    def save(self, variant: object, compiled: object) -> None:
        cache.save((self._owner, variant), serialize.dumps(compiled))


def _load(kept: Any, signature: object, context: object) -> Any:
    """numba would first import its whole compiler, which finished code does not need."""
    rtsys.initialize(context)
    return kept._load_overload(signature, context)


def kernel(function: Function, nogil: bool = True) -> Function:
    """Compile an entry point on first use. No fastmath: NaN and infinity carry meaning here."""
    dispatcher = numba.njit(nogil=nogil, error_model="numpy", no_cfunc_wrapper=True)(function)
    if folder := cache.folder():
        previous, numba.config.CACHE_DIR = numba.config.CACHE_DIR, str(folder)
        try:
            dispatcher.enable_caching()
            dispatcher._cache._cache_file = _FileEach(function)
            dispatcher._cache.load_overload = functools.partial(_load, dispatcher._cache)
        finally:
            numba.config.CACHE_DIR = previous
    return cast(Function, dispatcher)


def brief_kernel(function: Function) -> Function:
    """Compile an entry point that ends sooner than another thread could take Python's lock."""
    return kernel(function, nogil=False)


def inlined(function: Function) -> Function:
    """Compile a helper into its callers, where LLVM drops the results that they do not use."""
    options = {"error_model": "numpy", "forceinline": True, "_nrt": False, "no_cfunc_wrapper": True}
    return cast(Function, numba.extending.register_jitable(**options)(function))


def shared(function: Function) -> Function:
    """Compile a large helper once, for all of its callers."""
    options = {"error_model": "numpy", "_nrt": False, "no_cfunc_wrapper": True}
    return cast(Function, numba.extending.register_jitable(**options)(function))


def as_array(tensor: Tensor, dtype: torch.dtype | None = None) -> Array:
    """A contiguous view, or a copy where the layout or the type asks for one."""
    if dtype not in (None, tensor.dtype):  # numpy asks for huge pages, which are cheaper to touch
        room = np.empty(tensor.shape, str(dtype).removeprefix("torch."))
        tensor = torch.from_numpy(room).copy_(tensor)
    return tensor.contiguous().numpy()


def in_parallel(
    work: Callable[[int, int], Result], items: int, cost: float, most_parts: int | None = None
) -> list[Result]:
    """Call work(start, stop) over ranges that cover the items, each of which takes `cost` steps.

    It takes as many threads as torch may use in the calling thread: one in a decoding worker.
    """
    parts = min(torch.get_num_threads(), int(items * cost) // _WORK_PER_THREAD, items)
    if most_parts is not None:
        parts = min(parts, most_parts)
    if parts <= 1:
        return [work(0, items)]
    first, *others = itertools.pairwise(items * part // parts for part in range(parts + 1))
    futures = [_pool(os.getpid()).submit(work, *bounds) for bounds in others]
    try:
        return [work(*first), *(future.result() for future in futures)]
    finally:
        wait(futures)


@functools.cache
def _pool(_process: int) -> ThreadPoolExecutor:
    """Kept, as starting a thread takes as long as a small batch. A forked child needs its own."""
    return ThreadPoolExecutor(os.cpu_count())
