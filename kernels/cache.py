"""Where compiled kernels are kept between runs. Any number of processes may share it."""

import contextlib
import functools
import hashlib
import os
import tempfile
import uuid
from pathlib import Path


@functools.cache
def folder() -> Path | None:
    """A writable folder named after the kernels' source, or None if there is none to be had.

    numba notices edits to a function's own file only, and keeps its cache inside the install,
    which may be read-only. A folder for each version of the source has neither fault.
    """
    digest = hashlib.sha256()
    for source in sorted(Path(__file__).parent.rglob("*.py")):
        digest.update(source.read_bytes())
    home = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    root = os.environ.get("NUMBA_CACHE_DIR") or home
    path = Path(root, "calsweep", digest.hexdigest()[:16])
    try:
        path.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=path).close()
    except OSError:
        return None
    return path


def load(recipe: object) -> bytes | None:
    """What was saved under a recipe, unless it is damaged: machine code is run unchecked."""
    if path := _path(recipe):
        with contextlib.suppress(OSError):
            stored = path.read_bytes()
            if stored[:32] == hashlib.sha256(stored[32:]).digest():
                return stored[32:]
    return None


def save(recipe: object, compiled: bytes) -> None:
    """A full disk costs the next run a compilation, and no more."""
    if path := _path(recipe):
        aside = path.with_name(uuid.uuid4().hex)
        with contextlib.suppress(OSError):
            try:
                aside.write_bytes(hashlib.sha256(compiled).digest() + compiled)
                aside.replace(path)
            finally:
                aside.unlink(missing_ok=True)


def _path(recipe: object) -> Path | None:
    root = folder()
    return root and root / f"{hashlib.sha256(repr(recipe).encode()).hexdigest()[:32]}.compiled"
