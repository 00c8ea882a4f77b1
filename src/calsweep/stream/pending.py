"""Buffers a loop's batches until they are worth a synchronisation with their device."""

from __future__ import annotations

from typing import NamedTuple

from calsweep.io.read.chunks import Chunk, join

_LARGER_ON_GPU = 8
BYTES_A_BATCH = 2048  # of Python's and torch's own


class Pending(NamedTuple):
    layout: Chunk | None = None  # with types that hold every batch so far
    chunks: tuple[Chunk, ...] = ()
    size: int = 0
    signature: object = None  # of the last chunk
    has_own_types: bool = False  # whether that chunk had the layout's types

    def layout_with(self, chunk: Chunk) -> Chunk:
        """Give the layout that holds this chunk too, or refuse one that does not go with it."""
        if self.layout and chunk.signature() == self.signature:
            return self.layout
        return join([self.layout, chunk.layout()]) if self.layout else chunk.layout()

    def is_full_with(self, chunk: Chunk, most_bytes: int) -> bool:
        values = chunk.predictions
        is_on_gpu = values is not None and values.device.type == "cuda"
        return self.size + chunk.nbytes > most_bytes * (_LARGER_ON_GPU if is_on_gpu else 1)

    def plus(self, chunk: Chunk, layout: Chunk) -> Pending:
        """Add a chunk that shares no memory with the caller, with its `layout_with`."""
        signature, has_own_types = self.signature, self.has_own_types
        if layout is not self.layout:
            signature = chunk.signature()
            has_own_types = all(
                chunk.type_of(name) == layout.type_of(name) for name in chunk.columns
            )
        size = self.size + chunk.nbytes + BYTES_A_BATCH
        return Pending(layout, (*self.chunks, chunk), size, signature, has_own_types)
