"""Files and folders behind one interface, whether they are local or in an object store."""

import os
import re
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar
from urllib.parse import unquote

from calsweep.storage.local import LocalLocation
from calsweep.storage.location import Location
from calsweep.storage.remote import RemoteLocation

Item = TypeVar("Item")
Result = TypeVar("Result")

_WAITING_THREADS = 16


def is_uri(typed: str) -> bool:
    return bool(re.match(r"\w+://", typed))


def locate(typed: str | os.PathLike[str]) -> Location:
    """What a path or a URI names. Nothing is opened yet."""
    text = os.fspath(typed)
    if text.startswith("file:///"):
        return LocalLocation(unquote(text.removeprefix("file://")))
    if is_uri(text):
        return RemoteLocation.parse(text)
    return LocalLocation(text if os.path.exists(text) else os.path.expanduser(text))


def each_at_once(work: Callable[[Item], Result], items: Iterable[Item], far: bool) -> list[Result]:
    """Small reads, which overlap if they are `far` enough to be mostly waiting."""
    if not far:
        return list(map(work, items))
    pool = ThreadPoolExecutor(_WAITING_THREADS)
    try:
        return list(pool.map(work, items))
    finally:
        pool.shutdown(cancel_futures=True)
