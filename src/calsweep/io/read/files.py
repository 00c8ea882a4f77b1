"""A file, or a folder of shards, as a source."""

from __future__ import annotations

import bisect
import collections
import dataclasses
import functools
import hashlib
import itertools
import os
from collections.abc import Callable, Iterator, Sequence
from typing import TypeVar

import pyarrow as pa

from calsweep.core import machine
from calsweep.core.errors import InputError, counted, listing
from calsweep.core.lazy import torch
from calsweep.core.ranks import ALONE, Piece, Ranks, deal
from calsweep.core.settings import Config, column_of_members
from calsweep.io import storage
from calsweep.io.read import paths, types
from calsweep.io.read.array_shard import ArrayShard
from calsweep.io.read.formats import (
    ARRAY_FORMATS,
    FORMATS,
    READ,
    REFUSED,
    SELDOM_SHARDS,
    reading,
    suffix_of,
)
from calsweep.io.read.formats.parsed_file import ParsedFile, type_alike
from calsweep.io.read.names import frequency_of
from calsweep.io.read.nested import extractions
from calsweep.io.read.paths import NOTES, is_parquet, refuse_copies, refuse_other_shards
from calsweep.io.read.runs import of_whole_runs
from calsweep.io.read.shards import ParquetShard, ParsedShard, Shard
from calsweep.io.read.source import Buffers, Partition, Reduction, Source, rows_per_batch
from calsweep.io.read.spans import SpanReader
from calsweep.io.read.uses import ColumnUses
from calsweep.io.storage.location import Info, Location

AShard = TypeVar("AShard", bound=Shard)

PARQUET = ".parquet", ".parq", ".pq"

FILE = "file"  # the column of each row's shard

# A cache of the last parsed file, shared by a sweep's planning and its jobs.
Parsed = dict[str, ParsedFile]


class FileSource(Source):
    fingerprint: str

    def __init__(
        self,
        typed: str,
        config: Config,
        parsed: Parsed | None = None,
        ranks: Ranks = ALONE,
        *,
        all_columns: bool = False,
        uses: ColumnUses | None = None,
    ) -> None:
        """Open a source. Text is parsed for the columns in use, or for all if `all_columns`.

        `uses` replaces those that the config gives.
        """
        root = storage.locate(typed)
        self.name, self.warnings, self.ranks = str(root), [], ranks
        self._typed, self._config = typed, config
        self._uses = uses or ColumnUses.by(config, and_the_rest=all_columns)
        self._room = machine.cache_bytes(config.memory_gb) // 2
        with reading(root, "a source"):
            shards = self._open_joined(root, {} if parsed is None else parsed)
        # Empty shards are ignored, as writers often leave their types unset.
        self._shards = [shard for shard in shards if shard.rows]
        self.warnings += [warning for shard in shards for warning in shard.warnings]
        if not self._shards:
            raise InputError(f"{root}: there are no rows. Check the step that wrote it.")
        stamps = [(shard.relative, shard.info, *shard.marks) for shard in self._shards]
        self.fingerprint = hashlib.sha256(ascii(stamps).encode()).hexdigest()[:32]
        self.contents = [(shard.info.size, shard.marks.content) for shard in self._shards]
        self.size = sum(shard.info.size for shard in self._shards)
        self.is_mapped = all(shard.is_mapped for shard in self._shards)
        self.is_untyped = all(shard.is_untyped for shard in self._shards)
        self._add_path_columns()
        refuse_copies(self._shards)
        has_file = self._add_file_column()
        self._number_sequences([*config.data.by, *filter(None, [column_of_members(config)])])
        self.reduction = self._reduction()
        self._starts = list(itertools.accumulate((shard.rows for shard in self._shards), initial=0))
        self.rows = self._starts[-1]
        everywhere = (name for shard in self._shards for name in (*shard.names, *shard.constants))
        self.stored_names = list(dict.fromkeys(everywhere))
        self.names = list(dict.fromkeys([*self.stored_names, *self._extract()]))
        self.own_names = set(self.names) - ({FILE} if has_file else set())
        self._types: dict[str, pa.DataType] = {}

    @property
    def files(self) -> list[str]:
        return [shard.path.resolved for shard in self._shards]

    @property
    def names_in_files(self) -> list[str]:
        """The columns that the first file holds, without those that its path gives."""
        return self._shards[0].names

    def whole(self, columns: Sequence[str]) -> Source:
        uses = self._uses.with_others(columns)
        if self.ranks.size == 1 and uses == self._uses:
            return self
        return FileSource(self._typed, self._config, uses=uses)

    def _open_joined(self, root: Location, parsed: Parsed) -> Sequence[Shard]:
        """Open all that a path with captures matches. The captures become columns."""
        matches = paths.matching(root.typed) if "{" in root.path else []
        if not matches or not matches[0].captures:
            return self._open(root, parsed)
        places = [storage.locate(match.path) for match in matches]
        start = len(os.path.dirname(os.path.commonprefix([root.path, places[0].path])))
        shards = []
        for place, match in zip(places, matches, strict=True):
            for shard in self._open(place, {}):
                shard.relative = os.path.join(place.path[start:], shard.relative).strip("/")
                shard.captures = match.captures
                shards.append(shard)
                if isinstance(shard, ParsedShard) and shard.path == place:
                    self._room -= shard.file.held
        type_alike([shard.file for shard in shards if isinstance(shard, ParsedShard)])
        return shards

    def _open(self, root: Location, parsed: Parsed) -> Sequence[Shard]:
        info = root.info()
        if info is None:
            raise InputError(f"{root}: no such file or folder. Check the path.")
        if info.is_folder:
            return self._open_folder(root)
        suffix = suffix_of(root.name)
        if suffix not in READ | REFUSED.keys() or is_parquet(root):
            return self._open_all({"": info}, lambda _: ParquetShard(root, "", info))
        if suffix in REFUSED:
            raise InputError(f"{root}: this is {REFUSED[suffix]}")

        def parse(_: str) -> Shard:
            if suffix in ARRAY_FORMATS:
                return ArrayShard(root, "", info, self._uses)
            key = repr((root.typed, info, self._uses, self._room > 0))
            if key not in parsed:
                parsed.clear()
                parsed[key] = ParsedFile(root, FORMATS[suffix], self._uses, self._room)
            return ParsedShard(root, "", info, parsed[key])

        return self._open_all({"": info}, parse)

    def _open_all(
        self, files: dict[str, Info], open_one: Callable[[str], AShard], is_remote: bool = False
    ) -> list[AShard]:
        """Open this rank's part of the files, and learn from the others what theirs hold."""
        ranks, listed = self.ranks, hashlib.sha256(ascii(files).encode()).hexdigest()[:8]
        opened = storage.parallel_map(open_one, list(files)[ranks.rank :: ranks.size], is_remote)
        ours = {shard.relative: shard for shard in opened}
        for earlier, shard in itertools.pairwise(opened):
            shard.share_schema(earlier)
        step = f"opening {self.name}, whose {counted(len(files), 'file')} hash to {listed}"
        everyones = ranks.total(opened, step)
        by_name = {shard.relative: shard for shard in everyones} | ours
        return [by_name[name] for name in files]

    def _open_folder(self, folder: Location) -> Sequence[Shard]:
        """Open a folder's Parquet files, or failing those the files of its one other format."""
        files: dict[str, Info] = dict(paths.files_under(folder))
        suffixes = {name: suffix_of(name) for name in files}
        parquet = [
            name
            for name, suffix in suffixes.items()
            if name.lower().endswith(PARQUET) or (not suffix and is_parquet(folder / name))
        ]
        readers = FORMATS | ARRAY_FORMATS
        others = {n: readers[s] for n, s in suffixes.items() if s in READ and s not in NOTES}
        others = {n: others[n] for n in others if suffixes[n] not in SELDOM_SHARDS} or others
        if not parquet and len(set(others.values())) != 1:
            complaint = "this folder holds no Parquet file, and is not of one other format."
            way_out = "Check the path, or name its files with a glob."
            raise InputError(f"{folder}: {complaint} {way_out}")
        left_out = [folder / name for name in sorted(files.keys() - (parquet or others.keys()))]
        passed_over = SELDOM_SHARDS | REFUSED.keys()
        if unread := [file.name for file in left_out if suffix_of(file.name) in passed_over]:
            names = listing(unread, 5)
            self.warnings.append(f"Left out of {folder}, as they are of another format: {names}.")
        if parquet:
            opened = self._open_all(
                {name: files[name] for name in parquet},
                lambda name: ParquetShard(folder / name, name, files[name]),
                folder.is_remote,
            )
            opened = of_whole_runs(opened, folder, self.warnings)
            opened = [shard for shard in opened if not shard.is_result]  # they may be in the folder
            refuse_other_shards(left_out if opened else [], opened, self._uses)
            return opened

        def parse(name: str) -> Shard:
            if suffixes[name] in ARRAY_FORMATS:
                return ArrayShard(folder / name, name, files[name], self._uses)
            file = ParsedFile(folder / name, FORMATS[suffixes[name]], self._uses, self._room)
            self._room -= file.held
            return ParsedShard(folder / name, name, files[name], file)

        shards = self._open_all({name: files[name] for name in others}, parse)
        type_alike([shard.file for shard in shards if isinstance(shard, ParsedShard)])
        refuse_other_shards(left_out, shards, self._uses)
        return shards

    def _add_path_columns(self) -> None:
        texts = [paths.hive_partitions(shard.relative) | shard.captures for shard in self._shards]
        for key in dict.fromkeys(itertools.chain.from_iterable(texts)):
            values = paths.typed_texts([of_shard.get(key) for of_shard in texts])
            for shard, of_shard, value in zip(self._shards, texts, values, strict=True):
                if key in of_shard:
                    shard.constants[key] = value

    def _add_file_column(self) -> bool:
        """Add the column `file` if a setting names it and the source has none."""
        if FILE not in self._uses.uses or any(s.type_of(FILE) is not None for s in self._shards):
            return False
        for shard in self._shards:
            name = shard.relative or shard.path.name
            shard.constants[FILE] = pa.scalar(name.encode(errors="backslashreplace").decode())
        return True

    def _extract(self) -> list[str]:
        """Set up the extraction of nested fields, and return their names."""
        singles = set.intersection(*(shard.singles for shard in self._shards))
        uses = dataclasses.replace(self._uses, keeps_the_rest=False)
        for earlier, shard in zip([None, *self._shards], self._shards, strict=False):
            if earlier and earlier.schema is shard.schema:
                shard.extracted = earlier.extracted
            else:
                stored = {field.name: field.type for field in shard.schema}
                stored = {name: stored[name] for name in shard.names if name in stored}
                shard.extracted = extractions(stored, uses, singles, shard.sample)
        return [name for shard in self._shards for name in shard.extracted]

    def frequency_of(self, column: str) -> str | None:
        schema = self._shards[0].schema
        return frequency_of(schema.field(column)) if column in schema.names else None

    def _number_sequences(self, by: Sequence[str]) -> None:
        """Continue sequence ids across shards. They restart for each model, so models pair up."""
        counts: collections.Counter[object] = collections.Counter()
        for shard in filter(lambda shard: shard.written.sequences, self._shards):
            model = tuple(map(shard.constants.get, by))
            shard.earlier_sequences = counts[model]
            counts[model] += shard.written.sequences

    def _reduction(self) -> Reduction | None:
        def held(shard: Shard) -> str:
            classes = shard.written.classes
            return f"sketches of {classes:,} classes" if classes else "no sketches"

        first = self._shards[0]
        for shard in self._shards:
            if shard.written.classes != first.written.classes:
                complaint = f"it has {held(shard)}, and {first.path} has {held(first)}."
                way_out = "Run each as a source of its own with a glob."
                raise InputError(f"{shard.path}: the shards disagree: {complaint} {way_out}")
        return first.written.reduction

    def type_of(self, column: str) -> pa.DataType:
        if column not in self._types:
            agreed = pa.null()
            for shard in self._shards:
                kind = shard.type_of(column)
                merged = None if kind is None else types.common(agreed, kind)
                if merged is None:
                    fault = "is missing" if kind is None else f"is {kind}, but {agreed} before it"
                    complaint = f"the shards disagree: column {column!r} {fault} here."
                    way_out = "Write them alike, or run each as a source of its own with a glob."
                    raise InputError(f"{shard.path}: {complaint} {way_out}")
                agreed = merged
            self._types[column] = agreed
        return self._types[column]

    def dtype_of(self, columns: Sequence[str]) -> torch.dtype:
        return types.tensor_dtype(map(self.type_of, columns))

    def partitions(
        self, predictions: Sequence[str], buffers: Buffers, apart: str | None = None
    ) -> list[Partition]:
        for shard in self._shards:
            if missing := set(predictions) - {*shard.names, *shard.extracted}:
                complaint = f"predictions cannot be a partition: {listing(missing)}."
                raise InputError(f"{shard.path}: {complaint}")
        partitions, item_bytes = [], self.dtype_of(predictions).itemsize
        fewest = 2 * buffers.size // item_bytes
        spans = [
            (self._shards[number], span, self._starts[number])
            for number, rows, _ in self._share
            for span in self._shards[number].spans(rows, predictions, fewest, apart)
        ]
        per_value = torch.get_num_threads() / max(1, sum(span.values for _, span, _ in spans))
        for shard, span, first in spans:
            size, rows = span.values * item_bytes, span.rows
            step = rows_per_batch(len(predictions), size / len(rows), buffers)
            # Each worker takes one span, so a large span gets extra threads.
            threads = min(round(per_value * span.values), size // buffers.size)
            reader = SpanReader(self, shard, span, first, predictions, step, buffers, threads or 1)
            partitions.append(Partition(first + rows.start, first + rows.stop, size, reader.read))
        return partitions

    def mapped_rows(self, column: str, rows: range) -> pa.Array:
        """Read any rows of a stored column of a source that `is_mapped`."""
        parts = []
        for shard, first in zip(self._shards, self._starts, strict=False):
            assert isinstance(shard, ArrayShard)
            own = slice(max(0, rows.start - first), min(shard.rows, rows.stop - first))
            if own.start < own.stop:
                values = shard.column(shard.batch([column], own), column, own.start)
                parts.append(types.cast(values, self.type_of(column)))
        return parts[0] if len(parts) == 1 else pa.concat_arrays(parts)

    @functools.cached_property
    def _share(self) -> list[Piece]:
        shards = enumerate(self._shards)
        if self.ranks.size == 1:
            return [Piece(number, range(shard.rows), shard.info.size) for number, shard in shards]
        pieces = [piece for number, shard in shards for piece in shard.pieces(number)]
        return deal(pieces, self.ranks.size)[self.ranks.rank]

    def tables(
        self, kept: Sequence[str], predictions: Sequence[str], size: int
    ) -> Iterator[pa.Table]:
        """Yield whole rows, about `size` bytes at a time, with one type for each kept column."""
        kinds = {}
        for name in kept:
            stored = {s.stored_type(name) if name in s.names else None for s in self._shards}
            agreed = self.type_of(name)
            kinds[name] = agreed if len(stored) > 1 or None in stored else stored.pop()
        wanted = {*kept, *predictions}
        for shard in self._shards:
            step = max(1, int(size / max(64, shard.row_bytes())))
            (span,) = shard.spans(range(shard.rows), [], shard.rows + 1)
            start, names = 0, [name for name in shard.names if name in wanted]
            for batch in filter(len, shard.batches(span, names, step)):
                columns = {n: shard.stored_column(batch, n).cast(kind) for n, kind in kinds.items()}
                yield pa.table(columns | {n: shard.column(batch, n, start) for n in predictions})
                start += len(batch)

    def require_unchanged(self) -> None:
        shards = [self._shards[number] for number in {piece.shard for piece in self._share}]
        is_remote = storage.is_uri(self.name)
        storage.parallel_map(lambda shard: shard.require_unchanged(), shards, is_remote)

    def bounds(self, column: str, rows: range) -> pa.Array | None:
        index = bisect.bisect_right(self._starts, rows.start) - 1
        first = self._starts[index]
        bounds = self._shards[index].bounds(column, range(rows.start - first, rows.stop - first))
        return None if bounds is None else types.cast(bounds, self.type_of(column))

    def locate(self, row: int) -> tuple[str, int]:
        index = bisect.bisect_right(self._starts, row) - 1
        return str(self._shards[index].path), row - self._starts[index]
