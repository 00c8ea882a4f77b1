"""Passes over a source's predictions, each with its keys, on the job's device."""

from __future__ import annotations

import functools
import math
import os
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np
import pyarrow as pa

from calsweep import limits, machine
from calsweep.errors import FIX_OR_DROP, InputError, listing
from calsweep.fold import added
from calsweep.keys import Keys, Role, as_index, take
from calsweep.keys.counts import Largest
from calsweep.lazy import Tensor, driver, torch
from calsweep.monitor import Monitor
from calsweep.plan import Dataset, Plan
from calsweep.read.columns import Mask
from calsweep.read.source import BATCH_BYTES, BATCH_ROWS, Buffers, Partition
from calsweep.read.tensors import Block, to_blocks
from calsweep.transfer import send

Part = TypeVar("Part")

# On a GPU a batch costs a dozen launches whatever its size, so batches are larger.
_LARGER_ON_GPU, _LARGER_IN_PLACE = 2, 8
_KEY_BYTES = 32  # of a cached row, roughly
_FEWEST_SUSPECTS = 30  # rows, below which chance could make them look misread


def buffers_for(device: torch.device, resident: torch.device | None) -> Buffers:
    if device.type != "cuda":
        return Buffers(BATCH_BYTES)
    larger = _LARGER_IN_PLACE if resident == device else _LARGER_ON_GPU
    return Buffers(BATCH_BYTES * larger, functools.partial(driver.pinned, device))


class _Decoded(NamedTuple):
    block: Block
    keys: Keys
    columns: dict[str, pa.Array]  # that the plan keeps
    decoder: str | None


class Batch:
    """The rows of one pass among some consecutive ones."""

    def __init__(self, decoded: _Decoded, chosen: Mask, dataset: Dataset) -> None:
        (start, values, lengths), rows = decoded.block, as_index(chosen)
        self.keys, self._dataset = take(decoded.keys, rows), dataset
        self.kind, device = dataset.reader.kind, values.device
        self._columns, self._start = decoded.columns, start
        if isinstance(rows, slice):
            self._stored = values = values[rows]
        else:
            self._stored = values = values.index_select(0, send(rows, device))
        lengths = None if lengths is None else lengths[rows]
        width = self.kind.classes_in(values)
        self.classes = np.array([width], np.int32) if lengths is None else lengths  # by row

        labels = self.keys.label
        unfit = (labels < 0) | (labels >= self.classes)
        if self.kind.positive and self.kind.classes is None:
            unfit |= self.classes != 2
        if unfit.any():  # kernels take only labels in range, and NaN makes them flag the row
            labels, by_row = np.where(unfit, np.int32(0), labels), (-1, 1)[: values.ndim]
            values = values.masked_fill(send(unfit, device).view(by_row), math.nan)
        if width == 1:
            values = torch.nn.functional.pad(values, (0, 1), value=-math.inf)
            lengths = np.ones(len(values), np.int32)
        self.labels = send(labels, device)
        self.lengths = None if lengths is None else send(lengths, device)
        self.prepared = self.kind.prepare(values, self.lengths)

    def columns(self) -> dict[str, pa.Array]:
        rows = self.keys.row - self._start
        return {name: column.take(rows) for name, column in self._columns.items()}

    def valid_rows(self, invalid: Tensor, among: Mask | None = None) -> Mask:
        """Given the rows that a kernel flagged. Raises for the first, unless they are dropped."""
        flagged = invalid.cpu().numpy()
        rows = np.flatnonzero(flagged if among is None else flagged & among)
        if len(rows):
            drops = self.kind.data.invalid == "drop"
            self._refuse_other_numberings(rows if drops else rows[:1])
            if not drops:
                raise self._describe(rows[0])
        return ~flagged

    def _refuse_other_numberings(self, rows: np.ndarray) -> None:
        """For labels of 1..K, or of ±1. Dropping such rows would lose a class, so this is refused
        under `drop` too."""
        keys, zeros = take(self.keys, rows), self._dataset.census.zeros
        classes = np.broadcast_to(self.classes, len(self.keys))[rows]
        role = Role.FIT if keys.role[0] == Role.FIT else Role.EVALUATED
        lacks_zero = zeros[role][keys.model] == 0
        for at in np.flatnonzero((keys.label == -1) & (classes == 2) & lacks_zero)[:1]:
            raise self._bad_label(
                rows[at],
                "the labels have -1 and no 0, but classes are numbered 0..1. If -1 is a class, set "
                "'data.classes=[-1,1]'. Only if it marks rows to skip, set data.ignore_label.",
            )
        for at in np.flatnonzero((keys.label == classes) & (classes > 0) & lacks_zero)[:1]:
            last = int(keys.label[at])
            listed = ",".join(map(str, range(1, last + 1))) if last <= 12 else f"1,2,...,{last}"
            raise self._bad_label(
                rows[at],
                f"the labels run 1..{last}, but classes are numbered 0..{last - 1}. Subtract 1 "
                f"from them, or set 'data.classes=[{listed}]'.",
            )

    def _describe(self, row: int) -> InputError:
        label, kind = int(self.keys.label[row]), self.kind
        classes = int(np.broadcast_to(self.classes, len(self.keys))[row])
        if classes and not 0 <= label < classes:
            return self._bad_label(
                row,
                f"the label {label} is outside 0..{classes - 1}, as the row has {classes} classes. "
                f"If labels are numbered otherwise, list them in data.classes; if {label} marks "
                f"rows to skip, set data.ignore_label={label}; or use data.invalid=drop.",
            )
        values = (self._stored[row, :classes] if kind.is_vector else self._stored[row]).cpu()
        if not classes:
            complaint = f"the prediction is null or empty. {FIX_OR_DROP}"
        elif kind.positive and classes != 2:
            complaint = f"data.target=positive needs 2 classes, not {classes}. Use data.target=top."
        else:
            complaint = kind.explain(values)
        at_fault = (values.isnan() | values.isposinf()).int().argmax() if kind.columns[1:] else 0
        return self._dataset.reader.source.bad_row(
            kind.columns[at_fault], self.keys.row[row], complaint
        )

    def _bad_label(self, row: int, complaint: str) -> InputError:
        column = next(iter(self.kind.label_columns.values()))
        return self._dataset.reader.source.bad_row(column, self.keys.row[row], complaint)


class Passes:
    """Folds over one source. What the next one will need is kept, as far as there is room."""

    def __init__(self, plan: Plan, dataset: Dataset, monitor: Monitor) -> None:
        self._plan, self._dataset, self._monitor = plan, dataset, monitor
        self.source, self.kind = dataset.reader.source, dataset.reader.kind
        device, resident = plan.device, self.source.resident
        self._uploader = driver.Uploader(device) if device.type == "cuda" else None
        self._is_in_place = resident == device
        self._batch_bytes = buffers_for(device, resident).size
        self._lengths: dict[str, Largest] = {}  # by file: the longest row, and minus the shortest
        self.decoders: set[str] = set()  # that have read its predictions
        self._misreadings: set[str | None] = set()  # None, once a batch looks as it should
        self._cached: dict[int, list[_Decoded]] = {}
        self._lock, self._room, self.is_cached = threading.Lock(), 0, False
        if dataset is plan.fitted:
            self._size_the_cache()
        if self.kind.classes is None:
            self._check_mean_length()

    def _size_the_cache(self) -> None:
        """By default it is all or nothing, so a source that is too large takes no memory."""
        needed = [partition for partition, _ in self._holding([self._plan.fit_role])]
        memory_gb, size = self._plan.config.memory_gb, sum(map(self._cost, needed))
        self._room = on_host = machine.cache_bytes(memory_gb)
        if self._uploader:  # a card cannot swap, so there the setting can only lower the budget
            has_room_for_keys = sum(p.stop - p.start for p in needed) * _KEY_BYTES <= on_host
            half = driver.free_memory(self._plan.device) // 2
            self._room = half * has_room_for_keys if memory_gb == "auto" else min(half, on_host)
        self.is_cached = self.source.ranks.least(size <= self._room, "the cache")
        self._room *= size <= self._room or memory_gb != "auto"

    def _cost(self, partition: Partition) -> int:
        keys = (partition.stop - partition.start) * _KEY_BYTES
        return keys + (0 if self._is_in_place else partition.size)

    @property
    def classes(self) -> int:
        """Of the longest row so far."""
        return max((int(seen.values[0]) for seen in self._lengths.values()), default=0)

    @property
    def is_ragged(self) -> bool:
        return any(-seen.values[1] < self.classes for seen in self._lengths.values())

    def fold(
        self,
        roles: Sequence[Role],
        summarise: Callable[[Batch], Part],
        task: str,
        *,
        again: bool = False,
        everywhere: bool = True,
    ) -> Part:
        """Add up `summarise` over the rows with these roles. `again` says that a pass follows.

        Unless the sum is wanted `everywhere`, ranks but the first get None.
        """
        advance = self._monitor.task(task, int(self._dataset.census.rows[list(roles)].sum()))

        def visit(decoded: _Decoded) -> dict[str, Any] | None:
            if not (chosen := decoded.keys.has_role(*roles)).any():
                return None
            batch = Batch(decoded, chosen, self._dataset)
            part = summarise(batch)
            file = "" if self.kind.classes else self.source.locate(decoded.block.start)[0]
            advance(len(batch.keys))
            filled = batch.classes[batch.classes > 0]
            lengths = {file: Largest([filled.max(), -filled.min()])} if len(filled) else {}
            return {"part": part, "lengths": lengths, "decoders": {decoded.decoder: 1}}

        holding = self._holding(roles)
        to_decode = sum(p.size for p, _ in holding if not (self._uploader and self._is_on_card(p)))
        rows = 0 if self._uploader else sum(p.stop - p.start for p, _ in holding)
        further = max(to_decode // self._batch_bytes, rows // (2 * BATCH_ROWS))
        workers = min(torch.get_num_threads(), 1 + further)
        if self._uploader and sum(p.size for p, _ in holding) > self._batch_bytes:
            workers = max(workers, 2)  # one queues work for the card while the other awaits its own
        total: dict[str, Any] = self.source.ranks.fold(
            task,
            [self._batches(partition, last, again) for partition, last in holding],
            visit,
            workers,
            self._uploader.enter_thread if self._uploader else lambda: None,
            everywhere=everywhere,
        ) or {"part": None, "lengths": {}, "decoders": {}}
        self._lengths = added(self._lengths, total["lengths"])
        self.decoders.update(filter(None, total["decoders"]))
        self._check_shards()
        if not again:
            self.release()
        return total["part"]  # type: ignore[no-any-return]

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

    def _is_on_card(self, partition: Partition) -> bool:
        return self._is_in_place or partition.start in self._cached

    def _holding(self, roles: Sequence[Role]) -> list[tuple[Partition, int]]:
        """The partitions that hold rows with these roles, each with its last."""
        reader, census = self._dataset
        lasts = (
            int(census.last_rows[p.start].values[list(roles)].max()) for p in reader.partitions
        )
        return [pair for pair in zip(reader.partitions, lasts, strict=True) if pair[1] >= 0]

    def _batches(self, partition: Partition, last_row: int, keep: bool) -> Iterator[_Decoded]:
        if partition.start in self._cached:
            yield from self._cached[partition.start] if keep else self._cached.pop(partition.start)
        elif keep and self._reserve(reserved := self._cost(partition)):
            kept, kept_all, size = [], True, 0
            for decoded in self._decode(partition):
                size += 0 if self._is_in_place else decoded.block.values.nbytes
                if kept_all and reserved < size and self._reserve(size - reserved):  # for padding
                    reserved = size
                kept.append(decoded)
                if not (kept_all := size <= reserved):
                    kept.clear()
                yield decoded
            if kept:
                self._cached[partition.start] = kept
            else:
                self._reserve(-reserved)
        else:
            for decoded in self._decode(partition):
                yield decoded
                if last_row < decoded.block.start + len(decoded.keys) < partition.stop:
                    return

    def _reserve(self, size: int) -> bool:
        with self._lock:
            fits = size <= self._room
            self._room -= size if fits else 0
            return fits

    def _decode(self, partition: Partition) -> Iterator[_Decoded]:
        plan, reader = self._plan, self._dataset.reader
        kept = plan.keeps.columns if reader.is_evaluated else ()
        for raw, keys in reader.read(partition, True, kept):
            keys = plan.with_groups(keys, raw.keys) if reader.is_evaluated else keys
            # A log with no predictions is scored as a confidence that never varies.
            stored = self.kind.as_numbers(raw.predictions) or [
                torch.full((raw.rows,), 0.5, dtype=torch.float64)
            ]
            for block in to_blocks(raw.start, stored):
                rows = slice(block.start - raw.start, block.start - raw.start + len(block.values))
                is_on_host = block.values.device.type == "cpu"
                if is_on_host and None not in self._misreadings and reader.is_evaluated:
                    self._misreadings.add(self.kind.misreading(block.values))
                if self._uploader and is_on_host:
                    values = self._uploader.upload(block.values)
                else:
                    values = block.values.to(plan.device)
                columns = {name: raw.keys[name][rows] for name in kept}
                block = block._replace(values=values)
                yield _Decoded(block, take(keys, rows), columns, raw.decoder)

    def doubts(self) -> Iterator[str]:
        """Warnings that the predictions may have been misread. Call it after a pass."""
        kind, config = self.kind, self._plan.config
        if len(self._misreadings) == 1 and self.source.rows >= _FEWEST_SUSPECTS:
            yield from (f"Column {kind.columns[0]!r} {m}" for m in self._misreadings if m)
        if kind.has_arbitrary_order:
            yield (
                f"The labels 0, 1, ... are taken for {listing(kind.columns, 5)}, in the order of "
                f"the first rows. For another order, list those in data.{kind.role}."
            )
        if kind.name == "probs" and self.classes == 2 and "data.target" not in config.given:
            yield (
                "With two columns of probabilities, the confidence is that of the likelier class. "
                "To measure P(class 1), as for a risk, set data.target=positive; data.target=top "
                "keeps it as it is."
            )

    def _check_mean_length(self) -> None:
        """So that far too many classes are refused at once, and too few not as a bad label."""
        ours = sum(partition.size for partition in self._dataset.reader.partitions)
        size = self.source.ranks.total(ours, "the mean length")
        mean = size / self.kind.dtype.itemsize / self.source.rows
        if mean <= 1 or mean > limits.CLASSES:
            self.kind.check_classes(math.ceil(mean))

    def _check_shards(self) -> None:
        """Plain lists do not state their length, so shards are compared once they have been read.

        Hive partitions may differ, as tasks with their own numbers of choices do.
        """
        if any(sum(seen.values) for seen in self._lengths.values()):
            return
        first_in: dict[str, str] = {}
        for file in sorted(self._lengths):
            other = first_in.setdefault(os.path.dirname(file), file)
            here, there = (self._lengths[name].values[0] for name in (file, other))
            if here != there:
                raise InputError(
                    f"{file}: the shards disagree: column {self.kind.columns[0]!r} has {here:,} "
                    f"classes here, but {there:,} in {other}. Run each as a source of its own "
                    "with a glob, or put them in partitions if they belong together."
                )
