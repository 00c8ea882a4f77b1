"""Arrays to the job's device and back. On a GPU, only `fetch` waits."""

from __future__ import annotations

from typing import Any

import numpy.typing as npt

from calsweep.core.arrays import Arrays, map_arrays
from calsweep.core.lazy import Tensor, driver, torch


def send(array: npt.NDArray[Any] | Tensor, device: torch.device) -> Tensor:
    tensor = array if isinstance(array, torch.Tensor) else torch.from_numpy(array)
    is_upload = tensor.device.type == "cpu" and device.type == "cuda"
    return driver.upload(tensor, device) if is_upload else tensor.to(device)


def fetch(nest: Arrays) -> Arrays:
    """The same dataclass, tuple or dict, with each of its tensors on the host."""
    on_card: dict[int, Tensor] = {}

    def note(leaf: object) -> None:
        if isinstance(leaf, torch.Tensor) and leaf.device.type == "cuda":
            on_card[id(leaf)] = leaf

    map_arrays(note, nest)
    if not on_card:
        return nest
    fetched = dict(zip(on_card, driver.download(list(on_card.values())), strict=True))
    return map_arrays(lambda leaf: fetched.get(id(leaf), leaf), nest)  # type: ignore[no-any-return]
