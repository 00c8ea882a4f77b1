"""Per-row arrays: their types, and operations on dataclasses, tuples and dicts of them.

They are numpy arrays on the host, or tensors on the job's device. On a GPU, only `fetch` waits.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, TypeVar, cast

import numpy as np
import numpy.typing as npt

from calsweep.core.lazy import Tensor, driver, torch

Floats = npt.NDArray[np.float64]
Codes = npt.NDArray[np.int32]
Indices = npt.NDArray[np.intp]
Mask = npt.NDArray[np.bool_]
Units = npt.NDArray[np.int64]
Arrays = TypeVar("Arrays")


def as_index(chosen: Mask) -> slice | Indices:
    """Turn a mask [n] into an index: a slice, which needs no copy, if its rows are consecutive."""
    first = int(chosen.argmax()) if len(chosen) else 0
    run = slice(first, first + np.count_nonzero(chosen))
    return run if chosen[run].all() else np.flatnonzero(chosen)


def take(arrays: Arrays, rows: slice | Indices | Mask) -> Arrays:
    """Take the same rows of every array in a dataclass, tuple or dict."""
    is_mask = isinstance(rows, np.ndarray) and rows.dtype == np.bool_
    index = as_index(cast(Mask, rows)) if is_mask else rows
    return cast(Arrays, map_arrays(lambda array: array[index], arrays))


def concatenate(parts: Sequence[Arrays]) -> Arrays:
    """Join the rows of several dataclasses, tuples or dicts of arrays, end to end."""
    if len(parts) == 1:
        return parts[0]
    joined: dict[tuple[int, ...], Any] = {}  # what is one array in every part stays one

    def join(*arrays: Any) -> Any:
        key = tuple(map(id, arrays))
        if key not in joined:
            joined[key] = np.concatenate(arrays)
        return joined[key]

    return cast(Arrays, map_arrays(join, *parts))


def map_arrays(function: Callable[..., Any], *nests: Any) -> Any:
    """Apply `function` to the corresponding arrays of dataclasses, tuples or dicts of one form."""
    first = nests[0]
    if first is None:
        return None
    if isinstance(first, dict):
        return {name: map_arrays(function, *(nest[name] for nest in nests)) for name in first}
    if isinstance(first, tuple):
        members = (map_arrays(function, *members) for members in zip(*nests, strict=True))
        return getattr(first, "_make", tuple)(members)
    if dataclasses.is_dataclass(first):
        return cast(Any, type(first))(**map_arrays(function, *map(vars, nests)))
    return function(*nests)


def send(array: npt.NDArray[Any] | Tensor, device: torch.device) -> Tensor:
    tensor = array if isinstance(array, torch.Tensor) else torch.from_numpy(array)
    is_upload = tensor.device.type == "cpu" and device.type == "cuda"
    return driver.upload(tensor, device) if is_upload else tensor.to(device)


def fetch(nest: Arrays) -> Arrays:
    """Return the same dataclass, tuple or dict, with each of its tensors on the host."""
    on_card: dict[int, Tensor] = {}

    def note(leaf: object) -> None:
        if isinstance(leaf, torch.Tensor) and leaf.device.type == "cuda":
            on_card[id(leaf)] = leaf

    map_arrays(note, nest)
    if not on_card:
        return nest
    fetched = dict(zip(on_card, driver.download(list(on_card.values())), strict=True))
    return map_arrays(lambda leaf: fetched.get(id(leaf), leaf), nest)  # type: ignore[no-any-return]
