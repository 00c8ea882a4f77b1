"""Passes over a source's predictions, each with its keys, on the job's device."""

from __future__ import annotations

import collections
import copy
import functools
import itertools
import math
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

import numpy as np

from calsweep.core import machine
from calsweep.core.arrays import Floats, Mask, as_index, fetch, send
from calsweep.core.errors import InputError, InvalidRowError
from calsweep.core.fold import added
from calsweep.core.lazy import Tensor, driver, torch
from calsweep.core.monitor import Monitor
from calsweep.core.needs import EVERY_CLASS
from calsweep.core.settings import Config
from calsweep.data.batch import Batch, Decoded
from calsweep.data.feed import Feed
from calsweep.data.keys import BatchKeys, Role
from calsweep.data.keys.counts import Largest
from calsweep.data.lengths import check_mean_length, check_shards
from calsweep.data.plan import DataPlan, Dataset
from calsweep.io.read.columns import rows_by_code
from calsweep.io.read.source import (
    BATCH_BYTES,
    BATCH_ROWS,
    Buffers,
    Partition,
    RawBatch,
    Source,
    rows_per_batch,
)

Part = TypeVar("Part")

# On a GPU a batch costs a few launches whatever its size, so batches are larger.
_LARGER_ON_GPU, _LARGER_IN_PLACE = 4, 8
_BATCHES_IN_PLACE = 32  # so that a copy of one takes little beside the source
_MORE_ROWS, _TABLE_ROWS = 4, 1 << 20  # the second bounds rows × calibrators × slicings
# Every class's probability takes many times a batch's size, and a loop has little to spare.
_BATCHES_A_PART, _SMALL_PART = 48, 32 << 20
_IN_THE_KERNEL = {"none", "temperature", "fixed"}
_FIRST_LOOK = 1 << 15  # rows
_KEY_BYTES = 32  # of a cached row, at most about


def buffers_for(device: torch.device, source: Source, config: Config) -> Buffers:
    """Size batches as large as memory allows, as their tables cost the same for any row count."""
    tables = (len(config.calibrators) + len(config.temperatures)) * max(1, len(config.slices))
    larger = 1
    if device.type == "cuda":
        larger = _LARGER_IN_PLACE if source.resident == device else _LARGER_ON_GPU
    # A loop's part would be a single batch, which leaves all cores but one idle.
    stays_small = source.is_part and device.type == "cpu"
    stays_small |= bool(set(config.studies) - {"monitor"})  # which is summed in the kernel
    # Other calibrators are applied outside the kernel, in many arrays as long as a batch.
    stays_small |= device.type == "cpu" and not set(config.calibrators) <= _IN_THE_KERNEL
    most = BATCH_ROWS * (1 if stays_small else _MORE_ROWS * larger)
    rows = int(np.clip(_TABLE_ROWS * larger // tables, BATCH_ROWS // 4, most))
    size, needs_every_class = BATCH_BYTES * larger, EVERY_CLASS in config.needs.offers
    is_copied = needs_every_class or config.studies or set(config.calibrators) - _IN_THE_KERNEL
    if device.type == "cuda" and source.resident == device and not is_copied:
        # A card would read a smaller batch in less time than the host takes to launch it.
        size = max(size, source.size // _BATCHES_IN_PLACE)
    if source.is_part and needs_every_class:
        size = min(size, max(source.size, _SMALL_PART) // _BATCHES_A_PART)
    if device.type != "cuda":
        return Buffers(size, rows=rows)
    return Buffers(size, functools.partial(driver.pinned, device), rows)


class Passes:
    """Folds over one source. What the next one will need is kept, as far as there is room."""

    def __init__(self, plan: DataPlan, dataset: Dataset, monitor: Monitor) -> None:
        self._plan, self._dataset, self._monitor = plan, dataset, monitor
        self.source, self.kind = dataset.reader.source, dataset.reader.kind
        self.census, self.is_weighted = dataset.census, dataset.reader.is_weighted
        device, resident = plan.device, self.source.resident
        has_bare_models = bool(dataset.reader.gives_no_confidence.any())
        self._feed = Feed(self.kind, device, self.source.ranks, has_bare_models)
        self._is_on_card, self._is_in_place = device.type == "cuda", resident == device
        self._buffers = dataset.reader.buffers
        self._lengths: dict[str, Largest] = {}  # by file: the longest row, and minus the shortest
        self.decoders: set[str] = set()  # that have read its predictions
        # Once they are counted: see unit_sizes.py.
        self.whole_units: dict[tuple[Role, ...], Floats | None] = {}
        self._cached: dict[int, list[Decoded]] = {}
        self._begun: dict[int, Iterator[Decoded]] = {}  # by `first_rows`, for a pass to go on with
        self._lock, self._room, self.is_cached = threading.Lock(), 0, False
        self._changed: Callable[[Decoded], Decoded] = lambda decoded: decoded
        if dataset is plan.fitted:
            self._size_the_cache()
        if self.kind.classes is None:
            check_mean_length(dataset.reader)

    def with_keys(self, plan: DataPlan, change: Callable[[BatchKeys], BatchKeys]) -> Passes:
        """Give passes with the same cache, in which rows have other folds, or some are ignored."""
        other = copy.copy(self)
        other._plan, other._room = plan, 0
        other._changed = lambda decoded: decoded._replace(keys=change(decoded.keys))
        return other

    def _size_the_cache(self) -> None:
        """Set the cache's room. By default it is all or none, so a huge source takes no memory."""
        needed = [partition for partition, _ in self._holding([self._plan.fit_role])]
        memory_gb, size = self._plan.memory_gb, sum(map(self._cost, needed))
        self._room = on_host = machine.cache_bytes(memory_gb)
        if self._is_on_card:  # a card cannot swap, so there the setting can only lower the budget
            has_room_for_keys = sum(p.stop - p.start for p in needed) * _KEY_BYTES <= on_host
            half = driver.free_memory(self._plan.device) // 2
            by_default = half if has_room_for_keys else 0
            self._room = by_default if memory_gb == "auto" else min(half, on_host)
        self.is_cached = self.source.ranks.least(size <= self._room, "the cache")
        is_as_good_as_cached = self.source.is_mapped and not self._is_on_card
        if is_as_good_as_cached or (size > self._room and memory_gb == "auto"):
            self._room = 0

    def _cost(self, partition: Partition) -> int:
        keys = (partition.stop - partition.start) * _KEY_BYTES
        return keys + (0 if self._is_in_place else partition.size)

    @property
    def classes(self) -> int:
        """The number of classes in the longest row so far."""
        earlier = int(self.census.earlier_classes.values) if self.census.earlier_classes else 0
        return max([earlier, *(int(seen.values[0]) for seen in self._lengths.values())])

    @property
    def is_ragged(self) -> bool:
        return any(-seen.values[1] < self.classes for seen in self._lengths.values())

    def fold(
        self,
        roles: Sequence[Role],
        summarise: Callable[[Batch], Part],
        task: str,
        *,
        again: bool | Role = False,
        everywhere: bool = True,
        in_place: bool = False,
        in_order: bool = False,
        rest: Callable[[], Part | None] = lambda: None,
    ) -> Part:
        """Add up `summarise` over the rows with these roles.

        `again` says that a pass follows: over the same rows, or over those with another role.
        Unless the sum is wanted `everywhere`, ranks but the first get None. `in_place` is as for
        `Batch`. `in_order` adds each batch straight to the sum of all before it. `rest` gives what
        `summarise` has left on the card.
        """
        advance = self._monitor.task(task, int(self.census.rows[list(roles)].sum()))

        def visit(decoded: Decoded) -> dict[str, Any] | None:
            decoded = self._changed(decoded)
            chosen = decoded.keys.has_role(*roles)
            if not chosen.any():
                return None
            batch = Batch(self._plan, self._dataset, decoded, chosen, in_place)
            if self.kind.data.invalid == "drop":
                batch.refuse_other_numberings()
            try:
                part = summarise(batch)
            except InvalidRowError as invalid:
                raise batch.error_for(invalid.row) from None
            advance(batch.size)
            lengths = self._lengths_in(decoded, chosen)
            return {"part": part, "lengths": lengths, "decoders": {decoded.decoder: 1}}

        def left_on_the_card() -> dict[str, Any]:
            try:
                return {"part": rest(), "lengths": {}, "decoders": {}}
            except InvalidRowError as invalid:
                raise self._error_for(invalid.row) from None

        holding = self._holding(roles)
        needed = self._holding([again]) if isinstance(again, Role) else holding if again else []
        starts, workers = {partition.start for partition, _ in needed}, self._workers(holding)
        partitions = [self._batches(p, last, p.start in starts) for p, last in holding]
        if in_order:
            partitions = [itertools.chain(*partitions)]
        total: Any = self._feed.fold(
            task, partitions, visit, workers, rest=left_on_the_card, everywhere=everywhere
        )
        if total:
            self._lengths = added(self._lengths, total["lengths"])
            self.decoders.update(filter(None, total["decoders"]))
        if not self._plan.needs.predictions_only:  # a fit has its own classes
            check_shards(self._lengths, self.kind.columns)
        if again is False:
            self.release()
        return total and total["part"]  # type: ignore[no-any-return]

    def fold_sample(
        self,
        role: Role,
        rows: int,
        summarise: Callable[[Batch], Part],
        rest: Callable[[], Part | None],
    ) -> Part | None:
        """Add up as `fold` does in place, over about `rows` rows from some partitions' starts."""
        holding, models = self._holding([role]), self._plan.models.size
        rows = math.ceil(rows / self.source.ranks.size)
        row_bytes = max((p.size / (p.stop - p.start) for p, _ in holding), default=0)
        batches = rows / rows_per_batch(1, row_bytes, self._buffers)
        # Each place costs the decoding of a whole batch. Models often come one after another.
        count = min(len(holding), max(math.ceil(2 * batches), 2 * models - 1))
        places = [holding[(2 * at + 1) * len(holding) // (2 * count)] for at in range(count)]

        def first_rows(partition: Partition) -> Iterator[Batch]:
            wanted = math.ceil(rows / count)
            for decoded in map(self._changed, self._decode(partition)):
                chosen = decoded.keys.has_role(role)
                chosen[np.flatnonzero(chosen)[wanted:]] = False
                if chosen.any():
                    batch = Batch(self._plan, self._dataset, decoded, chosen, in_place=True)
                    yield batch
                    wanted -= batch.size
                    if not wanted:
                        return

        partitions = [first_rows(partition) for partition, _ in places]
        workers = max(1, min(count, torch.get_num_threads()))
        return self._feed.fold("a sample", partitions, summarise, workers, rest=rest)

    def first_rows(self, count: int) -> dict[int, Tensor]:
        """Fetch each model's first predictions as they are stored, to every rank's host."""
        reader, roles = self._dataset.reader, (Role.EVALUATED, Role.FIT)
        wanted = np.add(*(self.census.by_model[role] for role in roles)).clip(max=count)
        parts: list[tuple[int, Tensor]] = []

        def take_from(keys: BatchKeys, values: Tensor) -> None:
            used = np.flatnonzero(keys.has_role(*roles) & (wanted > 0)[keys.models])
            for model, members in enumerate(rows_by_code(keys.models[used], len(wanted))):
                rows = used[members[: wanted[model]]]
                if len(rows):
                    parts.append((model, fetch(values[send(rows, values.device)])))
                    wanted[model] -= len(rows)

        for partition, _ in self._holding(roles):
            present = reader.models_in(partition)
            if not wanted[present].any():
                continue
            batches = self._decode(partition)
            for number, decoded in enumerate(batches):
                for start in range(0, len(decoded.keys), _FIRST_LOOK):  # a batch may be far longer
                    if wanted[present].any():
                        some = slice(start, start + _FIRST_LOOK)
                        take_from(decoded.keys[some], decoded.block.values[some])
                if not wanted[present].any():
                    if number == 0 and not self._begun:
                        self._begun[partition.start] = _after([decoded], batches)
                    break
        by_model = collections.defaultdict(list)
        for model, rows in self.source.ranks.total(parts, "the first rows"):
            by_model[model].append(rows)
        return {model: _joined(rows)[:count] for model, rows in by_model.items()}

    def fold_keys(
        self, roles: Sequence[Role], summarise: Callable[[BatchKeys], Part], step: str
    ) -> Part:
        """Add up `summarise` over the keys of the rows with these roles, for the first rank."""
        reader = self._dataset.reader

        def visit(batch: tuple[RawBatch, BatchKeys]) -> Part:
            keys = self._with_groups(*batch)
            return summarise(keys[as_index(keys.has_role(*roles))])

        partitions = [reader.read(partition, False) for partition, _ in self._holding(roles)]
        return reader.fold_keys(step, partitions, visit, everywhere=False)

    def _workers(self, holding: list[tuple[Partition, int]]) -> int:
        def is_on_card(partition: Partition) -> bool:
            return self._is_on_card and (self._is_in_place or partition.start in self._cached)

        to_decode = sum(p.size for p, _ in holding if not is_on_card(p))
        rows = 0 if self._is_on_card else sum(p.stop - p.start for p, _ in holding)
        further = max(to_decode // self._buffers.size, rows // (2 * BATCH_ROWS))
        return min(torch.get_num_threads(), 1 + further)

    def _lengths_in(self, decoded: Decoded, chosen: Mask) -> dict[str, Largest]:
        start, values, lengths = decoded.block
        lengths = np.array([self.kind.classes_in(values)]) if lengths is None else lengths[chosen]
        file = "" if self.kind.classes else self.source.locate(start)[0]
        filled = lengths[lengths > 0]
        return {file: Largest([filled.max(), -filled.min()])} if len(filled) else {}

    def _error_for(self, row: int) -> InputError:
        """Decode an invalid row again, to say what is wrong with it."""
        partition = next(p for p in self._dataset.reader.partitions if p.start <= row < p.stop)
        decoded = next(each for each in self._decode(partition) if row in each.keys.rows)
        chosen = decoded.keys.numbers == row
        return Batch(self._plan, self._dataset, decoded, chosen).error_for(row)

    def check_classes(self) -> None:
        if self.kind.columns and self.classes:
            self.kind.check_classes(self.classes)

    def require_classes_of(self, fitted: Passes) -> None:
        if fitted.classes != self.classes and not (fitted.is_ragged or self.is_ragged):
            raise InputError(
                f"{fitted.source.name}: column {fitted.kind.columns[0]!r} has {fitted.classes:,} "
                f"classes, but {self.source.name} has {self.classes:,}. Point split.fit_path at "
                "predictions of the same model."
            )

    def release(self, unless: Passes | None = None) -> None:
        """Empty the cache, unless these are the passes that will read from it next."""
        if self is not unless:
            self._cached.clear()

    def _holding(self, roles: Sequence[Role]) -> list[tuple[Partition, int]]:
        """Find the partitions that hold rows with these roles, each with the last such row."""
        partitions, last_rows = self._dataset.reader.partitions, self.census.last_rows
        lasts = ((p, int(last_rows[p.start].values[list(roles)].max())) for p in partitions)
        return [(partition, last) for partition, last in lasts if last >= 0]

    def _batches(self, partition: Partition, last_row: int, keep: bool) -> Iterator[Decoded]:
        if partition.start in self._cached:
            yield from self._cached[partition.start] if keep else self._cached.pop(partition.start)
            return
        batches = self._begun.pop(partition.start, None) or self._decode(partition)
        reserved = self._cost(partition)
        if keep and self._reserve(reserved):
            kept, kept_all, size = [], True, 0
            for decoded in batches:
                size += 0 if self._is_in_place else decoded.block.values.nbytes
                if kept_all and reserved < size and self._reserve(size - reserved):  # for padding
                    reserved = size
                kept.append(decoded)
                kept_all = size <= reserved
                if not kept_all:
                    kept.clear()
                yield decoded
            if kept:
                self._cached[partition.start] = kept
            else:
                self._reserve(-reserved)
        else:
            for decoded in batches:
                yield decoded
                if last_row < decoded.block.start + len(decoded.keys) < partition.stop:
                    return

    def _reserve(self, size: int) -> bool:
        with self._lock:
            fits = size <= self._room
            self._room -= size if fits else 0
            return fits

    def _decode(self, partition: Partition) -> Iterator[Decoded]:
        plan, reader = self._plan, self._dataset.reader
        kept = plan.kept_columns if reader.is_evaluated else ()
        for raw, keys in reader.read(partition, True, kept):
            keys = self._with_groups(raw, keys)
            for block in self._feed.blocks(raw.start, raw.rows, raw.predictions):
                rows = slice(block.start - raw.start, block.start - raw.start + len(block.values))
                columns = {name: raw.keys[name][rows] for name in kept}
                information = None if raw.information is None else raw.information[rows]
                yield Decoded(block, keys[rows], columns, raw.decoder, information)

    def _with_groups(self, raw: RawBatch, keys: BatchKeys) -> BatchKeys:
        return self._plan.with_groups(keys, raw.keys) if self._dataset.reader.is_evaluated else keys


def _after(first: list[Decoded], rest: Iterator[Decoded]) -> Iterator[Decoded]:
    """Yield the first batch and then the rest. itertools.chain would hold it until the end."""
    yield first.pop()
    yield from rest


def _joined(parts: list[Tensor]) -> Tensor:
    """Concatenate rows, padding the shorter ones with −inf."""
    if parts[0].ndim > 1:
        width = max(part.shape[1] for part in parts)
        pad = functools.partial(torch.nn.functional.pad, value=-math.inf)
        parts = [pad(part, (0, width - part.shape[1])) for part in parts]
    return torch.cat(parts)
