"""What a job reports besides its numbers: progress, time and warnings."""

import contextlib
import threading
import time
from collections.abc import Callable, Iterator

# Called with what is being done, and the share of it that is done.
Progress = Callable[[str, float], None]


class Monitor:
    def __init__(self, progress: Progress | None = None) -> None:
        self.seconds: dict[str, float] = {}
        self.warnings: list[str] = []
        self.notes: list[str] = []  # of choices that the terminal names, and that need no care
        self._progress = progress

    @contextlib.contextmanager
    def stage(self, name: str) -> Iterator[None]:
        """Show a stage of the job as begun, and record its seconds."""
        self.task(name, 1)
        start = time.perf_counter()
        yield
        self.seconds[name] = time.perf_counter() - start

    def task(self, description: str, total: int) -> Callable[[int], None]:
        """Begin a task, and return the function by which any thread advances it."""
        done, lock = 0, threading.Lock()

        def advance(amount: int) -> None:
            nonlocal done
            if self._progress:
                with lock:
                    done += amount
                    self._progress(description, done / max(total, 1))

        advance(0)
        return advance

    def warn(self, *messages: str) -> None:
        self.warnings += [text for text in dict.fromkeys(messages) if text not in self.warnings]
