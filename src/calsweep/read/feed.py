"""How decoded blocks reach the device that a job runs on."""

from collections.abc import Iterator

import torch

from calsweep.kernels.cuda import driver
from calsweep.read.source import Block, Piece

BLOCK_BYTES = 4 << 20
# On a GPU a batch costs a dozen launches whatever its size, so batches are larger.
_LARGER_ON_GPU, _LARGER_IN_PLACE = 4, 32


class Feed:
    def __init__(self, device: torch.device, resident: torch.device | None) -> None:
        """`resident` is where the predictions are, if they are tensors already."""
        self._device = device
        self._uploader = driver.Uploader(device) if device.type == "cuda" else None
        self._in_place = self._uploader is not None and resident == device
        on_gpu = _LARGER_IN_PLACE if self._in_place else _LARGER_ON_GPU
        self.block_bytes = BLOCK_BYTES * (on_gpu if self._uploader else 1)

    def workers(self, size: int, cached: int) -> int:
        """The threads that are worth starting for this many bytes, some of which are cached."""
        if self._uploader:  # what is on the card takes only launches, and threads would queue
            size = 0 if self._in_place else size - cached
        return min(torch.get_num_threads(), 1 + size // self.block_bytes)

    def enter_worker(self) -> None:
        # The workers fill the cores, so torch and the kernels must not branch out in them.
        torch.set_num_threads(1)
        if self._uploader:
            self._uploader.enter_thread()

    def decode(self, piece: Piece) -> Iterator[Block]:
        for block in piece.decode():
            if self._uploader and block.values.device.type == "cpu":
                yield block._replace(values=self._uploader.upload(block.values))
            else:
                yield block._replace(values=block.values.to(self._device))
