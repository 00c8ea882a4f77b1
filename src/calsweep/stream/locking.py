"""One call at a time, whichever thread and CUDA stream it comes from."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable
from typing import Any

from calsweep.core.lazy import driver, torch
from calsweep.data import devices
from calsweep.io.read.chunks import Chunk

_AS_IT_IS = contextlib.nullcontext()


class StateLock:
    """The lock of a loop's state, and the stream on which all work on its tensors is queued."""

    def __init__(self) -> None:
        self.of_threads = threading.RLock()  # so that a signal's handler can save a checkpoint
        self._stream: Any = None

    def on_stream(self, *chunks: Chunk) -> contextlib.AbstractContextManager[None]:
        """Move a block, and the chunks that it reads, to the stream of the first one on a GPU."""
        values = chunks[0].predictions if chunks else None
        if self._stream is None and values is not None and values.device.type == "cuda":
            self._stream = torch.cuda.current_stream(values.device)
        if self._stream is None:
            return _AS_IT_IS
        return driver.on_stream(self._stream, (one for chunk in chunks for one in chunk.tensors()))


def without_modes() -> contextlib.AbstractContextManager[None]:
    """Set aside a default device and autocast, at almost no cost where there are none."""
    return devices.torch_as_it_starts() if devices.may_have_torch_modes() else _AS_IT_IS


def uninterrupted(work: Callable[[], None]) -> None:
    """Do work that an interrupt must not cut short. That is raised once the work is done.

    Python runs signal handlers on the main thread alone, so another thread does the work.
    """
    # Plain locks, as an interrupt can leave an Event or a thread's `join` in a wrong state.
    claim, running = threading.Lock(), threading.Lock()
    running.acquire()
    errors: list[BaseException] = []

    def run() -> None:
        if claim.acquire(blocking=False):
            try:
                work()
            except BaseException as error:
                errors.insert(0, error)
            running.release()

    is_done = False
    while not is_done:
        try:
            try:  # again after an interrupt, which may have come before the start
                threading.Thread(target=run, daemon=True).start()
            except RuntimeError:  # at exit, no thread can start
                run()
            with running:
                is_done = True
        except BaseException as interrupt:
            errors.append(interrupt)
    if errors:
        raise errors.pop(0)
