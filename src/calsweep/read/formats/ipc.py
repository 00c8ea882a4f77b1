"""Arrow IPC, as a file (Feather) or as a stream."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import pyarrow as pa

from calsweep.read.formats.format import Format, unpacked
from calsweep.read.uses import ColumnUses
from calsweep.storage.location import Location

_FILE_MARK = b"ARROW1"


class Ipc(Format):
    title = "Arrow IPC"

    def __init__(self, place: Location, wanted: ColumnUses) -> None:
        super().__init__(place, wanted)
        with unpacked(place) as stream:
            self._is_file = stream.read(len(_FILE_MARK)) == _FILE_MARK
        with self._open([]) as reader:
            self.names = reader.schema.names

    @contextlib.contextmanager
    def _open(self, fields: list[int]) -> Iterator[Any]:
        options = pa.ipc.IpcReadOptions(included_fields=fields, use_threads=False)
        with unpacked(self.place) as stream:
            if not self._is_file:
                yield pa.ipc.open_stream(stream, options=options)
            else:  # its index is at its end, so one inside a compressed file is held whole
                is_seekable = isinstance(stream, pa.NativeFile) and stream.seekable()
                yield pa.ipc.open_file(stream if is_seekable else stream.read(), options=options)

    def batches(self, columns: Sequence[str]) -> Iterator[pa.Table]:
        with self._open(sorted(map(self.names.index, columns))) as reader:
            stored = reader
            if self._is_file:
                stored = map(reader.get_batch, range(reader.num_record_batches))
            try:
                for batch in stored:
                    batch.validate(full=True)
                    yield pa.Table.from_batches([batch])
            except pa.ArrowMemoryError:  # a damaged size looks like this too
                raise OSError("a batch is larger than memory") from None
