"""Keys that the census has decoded, kept so that no later pass decodes them again."""

from collections.abc import Iterator, Sequence

import pyarrow as pa

from calsweep.data.keys import BatchKeys
from calsweep.io.read.source import Partition, RawBatch

Batches = Iterator[tuple[RawBatch, BatchKeys]]

_SHARE_OF_THE_CACHE = 8  # they may take one in this many of its bytes


class KeptKeys:
    def __init__(self, partitions: Sequence[Partition], columns: list[str], cache: int) -> None:
        """Keep `columns` beside the keys, as slices and folds are only numbered later.

        A partition is kept if all of them would fit at its size for a row. So a source that is far
        too large takes no memory.
        """
        rows = sum(partition.stop - partition.start for partition in partitions)
        self._room_a_row, self._columns = cache / _SHARE_OF_THE_CACHE / max(1, rows), columns
        self._by_start: dict[int, list[tuple[BatchKeys, dict[str, pa.Array]]]] = {}

    def __contains__(self, partition: Partition) -> bool:
        return partition.start in self._by_start

    def clear(self) -> None:
        self._by_start.clear()

    def keeping(self, partition: Partition, batches: Batches) -> Batches:
        """Pass a partition's batches on, and keep their keys if they fit."""
        kept, fits = [], True
        for batch, keys in batches:
            columns = {name: batch.keys[name] for name in self._columns}
            size = keys.nbytes + sum(column.nbytes for column in columns.values())
            fits &= size <= self._room_a_row * len(keys)
            kept.append((keys, columns))
            if not fits:
                kept.clear()
            yield batch, keys
        if fits:
            self._by_start[partition.start] = kept

    def read(self, partition: Partition, with_predictions: bool, more: Sequence[str]) -> Batches:
        """Read as `KeyReader.read` does, decoding only the predictions and `more` columns."""
        kept = iter(self._by_start[partition.start])
        if not (with_predictions or more):
            for keys, columns in kept:
                yield RawBatch(keys.rows[0], len(keys), columns, []), keys
            return
        keys, columns = next(kept)
        for batch in partition.read(more, with_predictions):
            if batch.start > keys.rows[-1]:
                keys, columns = next(kept)
            first = batch.start - keys.rows[0]
            rows = slice(first, first + batch.rows)
            ours = {name: column[rows] for name, column in columns.items()}
            yield batch._replace(keys=ours | batch.keys), keys[rows]
