"""A file, or a folder of shards, as a source."""

import bisect
import functools
import hashlib
import itertools
from collections.abc import Iterator, Sequence

import pyarrow as pa
import torch

from calsweep import machine, storage
from calsweep.config.schema import Config
from calsweep.errors import InputError, counted, listing
from calsweep.read import paths, types
from calsweep.read.formats import FORMATS, ParsedFile, reading, suffix_of, type_alike
from calsweep.read.shards import ParquetShard, ParsedShard, Shard, Span
from calsweep.read.source import Partition, RawBatch, Source, rows_per_batch
from calsweep.read.uses import ColumnUses
from calsweep.storage.location import Info, Location

PARQUET = ".parquet", ".parq", ".pq"

_NOTES = ".txt", ".json"  # in a folder, these are more often about the data than the data
_PICKLE = "a pickle, which could run code and is never read. Save its arrays with numpy.savez."
_REFUSED = {
    **dict.fromkeys((".pt", ".pth", ".pkl", ".pickle", ".joblib"), _PICKLE),
    **dict.fromkeys((".xlsx", ".xls", ".ods"), "a workbook. Save the sheet as CSV."),
    ".npy": "a single array. Save it with its labels: numpy.savez(FILE, logits=..., label=...).",
    ".eval": "a log of Inspect. Convert it with `calsweep import inspect`.",
}

# The last file that was parsed, which a sweep keeps from its planning and one job for the next.
Parsed = dict[str, ParsedFile]


class FileSource(Source):
    def __init__(
        self, typed: str, config: Config, parsed: Parsed | None = None, *, all_columns: bool = False
    ) -> None:
        """A text file is parsed for the columns that the config names, unless `all_columns`."""
        root = storage.locate(typed)
        self.name, self.warnings = str(root), []
        self._uses = ColumnUses.by(config, and_the_rest=all_columns)
        self._room = machine.cache_bytes(config.memory_gb) // 2
        with reading(root, "a source"):
            shards = self._open(root, {} if parsed is None else parsed)
        # Writers often leave the types of an empty shard unset, so those have no say.
        self._shards = [shard for shard in shards if shard.rows]
        if not self._shards:
            raise InputError(f"{root}: there are no rows. Check the step that wrote it.")
        stamps = [(shard.relative, shard.info, *shard.marks) for shard in self._shards]
        self.fingerprint = hashlib.sha256(ascii(stamps).encode()).hexdigest()[:32]
        self.size = sum(shard.info.size for shard in self._shards)
        self.files = [shard.path.resolved for shard in self._shards]
        self._add_hive_columns()
        self._starts = list(itertools.accumulate((shard.rows for shard in self._shards), initial=0))
        self.rows = self._starts[-1]
        everywhere = (name for shard in self._shards for name in (*shard.names, *shard.constants))
        self.names = list(dict.fromkeys(everywhere))
        self._types: dict[str, pa.DataType] = {}

    def _open(self, root: Location, parsed: Parsed) -> Sequence[Shard]:
        if (info := root.info()) is None:
            raise InputError(f"{root}: no such file or folder. Check the path.")
        if info.is_folder:
            return self._open_folder(root)
        if (suffix := suffix_of(root.name)) not in FORMATS | _REFUSED or _is_parquet(root):
            return [ParquetShard(root, "", info)]
        if suffix in _REFUSED:
            raise InputError(f"{root}: this is {_REFUSED[suffix]}")
        if (
            file := parsed.get(key := repr((root.typed, info, self._uses, self._room > 0)))
        ) is None:
            parsed.clear()
            file = parsed[key] = ParsedFile(root, FORMATS[suffix], self._uses, self._room)
        self.warnings += file.warnings
        return [ParsedShard(root, "", info, file)]

    def _open_folder(self, folder: Location) -> Sequence[Shard]:
        """Its Parquet files, or failing those the files of its one other format."""
        files: dict[str, Info] = dict(paths.files_under(folder))
        suffixes = {name: suffix_of(name) for name in files}
        parquet = [
            name
            for name, suffix in suffixes.items()
            if name.lower().endswith(PARQUET) or (not suffix and _is_parquet(folder / name))
        ]
        others = {n: FORMATS[s] for n, s in suffixes.items() if s in FORMATS and s not in _NOTES}
        if not parquet and len(set(others.values())) != 1:
            raise InputError(
                f"{folder}: this folder holds no Parquet file, and is not of one other format. "
                "Check the path, or name its files with a glob."
            )
        if left_out := sorted(files.keys() - (parquet or others.keys())):
            title = "Parquet" if parquet else next(iter(others.values())).title
            self.warnings.append(
                f"Left out {counted(len(left_out), 'file')} of {folder}, not named as {title}: "
                f"{listing(left_out, 5)}."
            )
        if parquet:
            opened = storage.each_at_once(
                lambda name: ParquetShard(folder / name, name, files[name]),
                parquet,
                folder.is_remote,
            )
            return [shard for shard in opened if not shard.is_result]  # they may be in the folder
        shards, room = [], self._room
        for name, format_class in others.items():
            file = ParsedFile(folder / name, format_class, self._uses, room)
            shards.append(ParsedShard(folder / name, name, files[name], file))
            self.warnings += file.warnings
            room -= file.held
        type_alike([shard.file for shard in shards])
        return shards

    def _add_hive_columns(self) -> None:
        texts = [paths.hive_partitions(shard.relative) for shard in self._shards]
        for key in dict.fromkeys(itertools.chain.from_iterable(texts)):
            values = paths.typed_texts([of_shard.get(key) for of_shard in texts])
            for shard, of_shard, value in zip(self._shards, texts, values, strict=True):
                if key in of_shard:
                    shard.constants[key] = value

    def type_of(self, column: str) -> pa.DataType:
        if column not in self._types:
            agreed = pa.null()
            for shard in self._shards:
                kind = shard.type_of(column)
                if kind is None or (merged := types.common(agreed, kind)) is None:
                    fault = "is missing" if kind is None else f"is {kind}, but {agreed} before it"
                    raise InputError(
                        f"{shard.path}: the shards disagree: column {column!r} {fault} here. Write "
                        f"them alike, or run each as a source of its own with a glob."
                    )
                agreed = merged
            self._types[column] = agreed
        return self._types[column]

    def dtype_of(self, columns: Sequence[str]) -> torch.dtype:
        return types.tensor_dtype(map(self.type_of, columns))

    def partitions(self, predictions: Sequence[str], batch_bytes: int) -> list[Partition]:
        partitions, start, item_bytes = [], 0, self.dtype_of(predictions).itemsize
        for shard in self._shards:
            if missing := set(predictions) - set(shard.names):
                raise InputError(
                    f"{shard.path}: predictions cannot be a partition: {listing(missing)}."
                )
            for span in shard.spans(predictions, 2 * batch_bytes // item_bytes):
                size = span.values * item_bytes
                step = rows_per_batch(len(predictions), size / span.rows, batch_bytes)
                read = functools.partial(self._read, shard, span, start, predictions, step)
                partitions.append(Partition(start, start + span.rows, size, read))
                start += span.rows
        return partitions

    def _read(
        self,
        shard: Shard,
        span: Span,
        start: int,
        predictions: Sequence[str],
        step: int,
        keys: Sequence[str],
        with_predictions: bool,
    ) -> Iterator[RawBatch]:
        if not with_predictions:
            predictions, step = [], rows_per_batch(0, 0, 0)
        stored = [name for name in dict.fromkeys([*keys, *predictions]) if name in shard.names]
        batches = shard.batches(span, stored, step) if stored else _blank(span.rows, step)
        for batch in filter(len, batches):
            with reading(shard.path, "part of one source"):
                typed = {n: types.cast(_column(shard, batch, n), self.type_of(n)) for n in keys}
            yield RawBatch(start, len(batch), typed, [batch[name] for name in predictions])
            start += len(batch)

    def tables(
        self, kept: Sequence[str], predictions: Sequence[str], size: int
    ) -> Iterator[pa.Table]:
        """Whole rows, about `size` bytes at a time. The kept columns have one type throughout."""
        kinds = {}
        for name in kept:
            stored = {s.stored_type(name) if name in s.names else None for s in self._shards}
            agreed = self.type_of(name)
            kinds[name] = agreed if len(stored) > 1 or None in stored else stored.pop()
        for shard in self._shards:
            step = max(1, int(size / max(64, shard.row_bytes())))
            (span,) = shard.spans([], shard.rows + 1)
            for batch in filter(len, shard.batches(span, shard.names, step)):
                columns = {n: _column(shard, batch, n).cast(kind) for n, kind in kinds.items()}
                yield pa.table(columns | {name: batch[name] for name in predictions})

    def locate(self, row: int) -> tuple[str, int]:
        index = bisect.bisect_right(self._starts, row) - 1
        return str(self._shards[index].path), row - self._starts[index]


def _column(shard: Shard, batch: pa.RecordBatch, name: str) -> pa.Array:
    return batch[name] if name in shard.names else pa.repeat(shard.constants[name], len(batch))


def _blank(rows: int, step: int) -> Iterator[pa.RecordBatch]:
    """For a pass that needs no stored column."""
    return (pa.record_batch({"": pa.nulls(min(step, rows - at))}) for at in range(0, rows, step))


def _is_parquet(file: Location) -> bool:
    with file.open() as stream:
        return bool(stream.read(4) == b"PAR1")
