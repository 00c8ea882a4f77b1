"""The files of one `Writer`: as a rule one, and in an object store one for each few gigabytes."""

import contextlib
import os
import re
import tempfile
import uuid

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from calsweep.core.errors import InputError, counted, reason_of
from calsweep.io.read.chunks import SEQUENCE
from calsweep.io.read.written import UNFINISHED, Written
from calsweep.io.storage.location import Location
from calsweep.io.storage.spool import Spool
from calsweep.io.storage.table_file import file_behind, temporary_folder

PART_BYTES = 4 << 30  # S3 copies no object of over 5 GiB, and pyarrow uploads none of over 98 GB
_OF_A_RANK = re.compile(r"rank-(\d+)(-[0-9a-f]{8}-\d+)?\.parquet|_rank-(\d+)-[0-9a-f]+\.empty")


def parquet_writer(sink: object, schema: pa.Schema) -> pq.ParquetWriter:
    """Open a file of plain, uncompressed floats, which are read at the speed of the bytes."""
    keys = [field.name for field in schema if not field.type.num_fields]
    options = {"compression": "none", "use_dictionary": keys, "write_statistics": keys}
    return pq.ParquetWriter(sink, schema, write_page_checksum=True, **options)


class Parts:
    """Row groups go to a spool, which is saved under its name only once it is a whole file."""

    def __init__(self, path: Location, written: Written) -> None:
        """Prepare to write at `path`, and refuse now one that could not be written."""
        self._path = (
            path if path.is_remote else path.with_path(os.path.join(os.getcwd(), path.path))
        )
        self._written = written._replace(run=written.run or uuid.uuid4().hex)
        self._check_path()
        self._saved: list[Location] = []
        self.schema: pa.Schema | None = None  # once there is a row group
        self._rows = 0
        self._begin_part()

    def _check_path(self) -> None:
        path, info = self._path, self._path.info()
        is_folder = bool(info and info.is_folder)
        if not info and self._written.ranks == 1 and path.path.endswith(os.sep):
            raise InputError(f"{path} names a folder. Name a file in it.")
        is_parted = path.is_remote and is_folder and all(map(_OF_A_RANK.fullmatch, path.entries()))
        if info and is_folder != (self._written.ranks > 1) and not is_parted:
            there, wanted = ("folder", "file") if is_folder else ("file", "folder of ranks")
            raise InputError(f"{path} is a {there}. Remove it, or name another {wanted}.")
        if path.is_remote:
            with temporary_folder(path.with_path(os.path.dirname(self._target().path))) as aside:
                (aside / "probe").write(b"")

    def _target(self) -> Location:
        """Name the present part."""
        run, rank, ranks, part, is_last = self._written[2:]
        if part or not is_last:  # with the run's name, so that it replaces nothing too early
            return self._path / f"rank-{rank:05}-{run[:8]}-{part:05}.parquet"
        return self._path / f"rank-{rank:05}.parquet" if ranks > 1 else self._path

    def _begin_part(self) -> None:
        beside = os.path.dirname(file_behind(self._target()).path)
        self._spool = Spool(tempfile.gettempdir() if self._path.is_remote else beside)
        self._file = self.schema and parquet_writer(self._spool, self.schema)

    def add(self, table: pa.Table, sequences: int) -> None:
        """Add a row group. If its `sequences` are counted, their ids begin at 0."""
        if self._file is None:
            self.schema, self._file = table.schema, parquet_writer(self._spool, table.schema)
        if sequences:
            ids = pc.add(table[SEQUENCE], self._written.sequences)
            table = table.set_column(table.schema.get_field_index(SEQUENCE), SEQUENCE, ids)
        self._file.write_table(table, len(table))
        self._written = self._written._replace(sequences=self._written.sequences + sequences)
        self._rows += len(table)

    def store(self) -> None:
        """See that the rows so far are out of memory, and save a part that is large enough."""
        self._spool.require_on_disk()
        if self._path.is_remote and self._spool.size >= PART_BYTES:
            self._save_part(is_last=False)

    def finish(self) -> None:
        """Save the last part."""
        if self._file is None:
            # A rank with no rows must leave a sign. A file with no columns would stop polars.
            self._saved.append(self._path / self._written.name_if_empty)
            self._saved[-1].write(b"")
            self._saved[-1].sync()
        while self._file is not None and not self._save_part(is_last=True):
            pass
        self._spool.close()

    def _save_part(self, is_last: bool) -> bool:
        """Save the present part. Say whether it was the last, which an earlier try has settled."""
        self._end_file(is_last)
        self._spool.save(self._target())
        self._saved.append(self._target())
        if self._written.is_last:
            return True
        self._spool.close()
        self._written = self._written._replace(sequences=0, part=self._written.part + 1)
        self._begin_part()
        return False

    def _end_file(self, is_last: bool) -> None:
        if self._file and self._file.is_open:
            self._written = self._written._replace(is_last=is_last)
            self._file.add_key_value_metadata(self._written.shard_metadata())
            self._file.close()

    def remove_earlier_files(self) -> None:
        """Remove what earlier runs have left in the place of the finished parts."""
        _, _, _, rank, ranks, part, _ = self._written
        is_in_folder, ours = part or ranks > 1, {file.name for file in self._saved}
        try:
            if part and ranks == 1 and (info := self._path.info()) and not info.is_folder:
                self._path.remove()
            names = self._path.entries() if is_in_folder or self._path.is_remote else {}
            for match in filter(None, map(_OF_A_RANK.fullmatch, names.keys() - ours)):
                whose = int(match[1] or match[3])
                if whose == rank or (not rank and whose >= ranks):
                    (self._path / match[0]).remove()
        except OSError as error:
            if is_in_folder:  # a single file is read in place of any parts under its name
                raise OSError(
                    f"{self._path}: all rows are written, but what an earlier run left there "
                    f"cannot be removed, and may be read instead: {error}"
                ) from error

    def rescue(self, error: Exception) -> OSError:
        """Save the rows so far wherever that can be done, and make the error that says where."""
        target = self._target()
        said = f"{target} cannot be finished: {reason_of(error, target.path)}."
        if self._file is None or self._spool.closed:
            return OSError(said)
        try:
            self._end_file(is_last=True)
        except (pa.ArrowException, OSError):
            return OSError(f"{said} Its last rows cannot be saved.")
        name = f"{target.name.removesuffix('.parquet')}-{self._written.run[:8]}{UNFINISHED}"
        beside = [] if target.is_remote else [os.path.dirname(self._path.path)]
        for folder in *beside, tempfile.gettempdir():
            with contextlib.suppress(OSError):
                self._spool.save(kept := Location(os.path.join(folder, name)))
                self._spool.close()
                where = f"{kept}, after the parts in {self._path}" if self._saved else kept
                return OSError(f"{said} The {counted(self._rows, 'row')} so far are in {where}.")
        return OSError(
            f"{said} Nor can they be saved elsewhere, so this Writer holds the "
            f"{counted(self._rows, 'row')} so far. Make room, and call close() again."
        )

    @property
    def holds_rows(self) -> bool:
        """Whether `finish` can still be tried. After a rescue it would save the rows twice."""
        return not self._spool.closed

    @property
    def is_of_this_process(self) -> bool:
        return self._spool.is_of_this_process

    def discard(self) -> None:
        with contextlib.suppress(pa.ArrowException, OSError):
            self._end_file(is_last=True)
        self._spool.close()
        for file in self._saved:
            with contextlib.suppress(OSError):
                file.remove()
