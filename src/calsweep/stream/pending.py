"""Buffers a loop's batches until they are worth a synchronisation with their device."""

from calsweep.io.read.chunks import Chunk, join

_LARGER_ON_GPU = 8
_BYTES_A_BATCH = 2048  # of Python's and torch's own


class Pending:
    def __init__(self, most_bytes: int, layout: Chunk | None = None) -> None:
        self.layout = layout  # with types that hold every batch so far
        self.chunks: list[Chunk] = []
        self._signature: object = None
        self._size, self._most_bytes = 0, most_bytes

    def layout_with(self, chunk: Chunk) -> Chunk:
        """Give the layout that holds this chunk too, or refuse one that does not go with it."""
        if self.layout and chunk.signature() == self._signature:
            return self.layout
        return join([self.layout, chunk.layout()]) if self.layout else chunk.layout()

    def is_full_with(self, chunk: Chunk) -> bool:
        values = chunk.predictions
        is_on_gpu = values is not None and values.device.type == "cuda"
        return self._size + chunk.nbytes > self._most_bytes * (_LARGER_ON_GPU if is_on_gpu else 1)

    def add(self, chunk: Chunk, layout: Chunk) -> None:
        self.chunks.append(chunk.copied())
        if layout is not self.layout:
            self.layout, self._signature = layout, chunk.signature()
        self._size += chunk.nbytes + _BYTES_A_BATCH

    def clear(self, layout: Chunk) -> None:
        self.layout, self.chunks, self._size = layout, [], 0
