"""Where compiled kernels are kept between runs."""

import functools
import hashlib
import os
import tempfile
from pathlib import Path


@functools.cache
def folder() -> Path | None:
    """A writable folder named after the kernels' source, or None if there is none to be had.

    numba notices edits to a function's own file only, and keeps its cache inside the install,
    which may be read-only. A folder for each version of the source has neither fault.
    """
    digest = hashlib.sha256()
    for source in sorted(Path(__file__).parent.glob("*/*.py")):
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
