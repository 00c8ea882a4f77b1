"""From a source's key columns to the keys of each batch."""

import functools
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple, TypeVar

import numpy as np
import pyarrow as pa

from calsweep import limits, machine
from calsweep.config.schema import Config
from calsweep.keys import Floats, Role, Units, roles, units
from calsweep.keys.batch import BatchKeys
from calsweep.keys.counts import Distinct
from calsweep.keys.cuts import SAMPLE_ROWS, Cuts
from calsweep.keys.kept import KeptKeys
from calsweep.keys.splits import Method, split_by_column
from calsweep.kinds import InputKind
from calsweep.kinds.labels import RowFilter, as_numbers, read_flags
from calsweep.kinds.multilabel import CLASS
from calsweep.lazy import cpu, torch
from calsweep.read import types
from calsweep.read.columns import Codes, Groups, Mask, floats, missing, nulls
from calsweep.read.source import Buffers, Partition, RawBatch, Source
from calsweep.read.types import is_numeric

Item = TypeVar("Item")
Part = TypeVar("Part")
Columns = Mapping[str, pa.Array]

_ROWS_FOR_A_THREAD = 1 << 18


class Told(NamedTuple):
    """A partition whose rows have one role, and labels that need no check."""

    role: Role
    has_zero: bool


class KeyReader:
    """Reads the keys of batches independently, after settling what depends on whole columns."""

    def __init__(
        self,
        source: Source,
        kind: InputKind,
        config: Config,
        method: Method,
        buffers: Buffers,
        evaluated: Groups | None = None,
    ) -> None:
        """For a fit-only source, `evaluated` has the models of the evaluated source."""
        self.source, self.kind, self._config = source, kind, config
        self.is_evaluated, data, split = evaluated is None, config.data, config.split
        self.split_column = split.column if method == "column" else None
        self.fold_column = split.fold_column if method == "folds" else None
        self._abstained = roles.abstained_column(source, config)
        self._required = config.study_columns if self.is_evaluated else {}
        wants_truth = self.is_evaluated and not kind.has_classes and config.wants_truth()
        self.truth_column = data.label if wants_truth and data.label in source.names else None
        self._named = self._check_columns()
        self.columns = list(dict.fromkeys(column for _, column in self._named))
        self.buffers = buffers
        self.partitions = source.partitions(kind.columns, buffers, self.split_column)
        sliced_by = itertools.chain(*config.slices) if self.is_evaluated else ()
        grouping = [name for name in (*sliced_by, self.fold_column) if name]
        # Several labels a row are cut into other batches with their scores than without them.
        room = machine.cache_bytes(config.memory_gb) if source.rows_an_example == 1 else 0
        self.kept = KeptKeys(self.partitions, grouping, room)

        self._ids, self._truths = (
            units.Identifier(source, self.partitions, names) if names else None
            for names in (data.id, [self.truth_column] if self.truth_column else None)
        )
        if kind.has_unclear_labels(source):
            labels = self.distinct(data.label, in_use=True)
            kind.settle_labels(labels.groups.values[0], labels.counts)
        self.models, self.rows_by_model, self._rows_before = self._count_models()
        sliced = config.slice_bins if self.is_evaluated else {}
        self.cuts = {column: self._cut(column, bins) for column, bins in sliced.items()}
        self._renumbered = (
            None if evaluated is None else self.models.positions_in(evaluated.names())
        )

    def _check_columns(self) -> list[tuple[str, str]]:
        """The columns to read, each after the setting that names it."""
        source, data = self.source, self._config.data
        slicings = self._config.slices if self.is_evaluated else []
        named = [
            *self._required.items(),
            ("data.abstained", self._abstained),
            *(("slices", column) for columns in slicings for column in columns),
            ("split.column", self.split_column),
            ("split.fold_column", self.fold_column),
            ("data.label", self.truth_column),
            *self.kind.label_columns.items(),
            *(("data.confidence", name) for name in self.kind.answer_columns if self._abstained),
            ("data.weight", data.weight),
            *(("data.id", column) for column in data.id or []),
            *(("data.by", column) for column in data.by),
        ]
        for key, column in named:
            if column and key == "data.weight" and not is_numeric(source.require(column, key)):
                raise source.wrong_type(column, key, "a single number")
            if column and column != data.top_logprobs:
                source.require_plain(column, key)
        return [(key, column) for key, column in named if column]

    def fold_keys(
        self,
        step: str,
        partitions: Sequence[Iterator[Item]],
        summarise: Callable[[Item], Part],
        *,
        everywhere: bool = True,
    ) -> Part:
        """A fold that reads no predictions."""
        workers = min(torch.get_num_threads(), 1 + self.source.rows // _ROWS_FOR_A_THREAD)
        return self.source.ranks.fold(step, partitions, summarise, workers, everywhere=everywhere)

    def _fold_column(self, step: str, column: str, summarise: Callable[[RawBatch], Part]) -> Part:
        """A fold that reads one column, and the split's."""
        columns = list(dict.fromkeys([column, self.split_column or column]))
        return self.fold_keys(step, [p.read(columns, False) for p in self.partitions], summarise)

    def distinct(self, column: str, in_use: bool = False) -> Distinct:
        """A column's values: in all rows, or in those of the splits that are in use."""

        def summarise(batch: RawBatch) -> Distinct:
            chosen = np.logical_or(*self._split(batch.keys, batch.rows)) if in_use else None
            return Distinct([batch.keys[column]], chosen)

        return self._fold_column(f"the values of {column}", column, summarise)

    def _cut(self, column: str, bins: int | list[float]) -> Cuts:
        if not (types.is_number(kind := self.source.type_of(column)) or kind == pa.null()):
            raise self.source.wrong_type(column, "slice_bins", "a number")
        if isinstance(bins, list):
            return Cuts(bins)
        one_in = -(-self.source.rows // SAMPLE_ROWS)

        def sample(batch: RawBatch) -> list[Floats]:
            is_drawn = (
                cpu.hash_into(np.arange(batch.start, batch.start + batch.rows), 0, one_in) == 0
            )
            return [floats(batch.keys[column])[is_drawn & self._split(batch.keys, batch.rows)[1]]]

        drawn = self._fold_column(f"the quantiles of {column}", column, sample)
        return Cuts.at_quantiles(np.concatenate(drawn), bins)

    def _count_models(self) -> tuple[Groups, Units, dict[int, tuple[Codes, Units]]]:
        """The models, their row counts, and each partition's models with their earlier rows."""
        if not (by := self._config.data.by):
            return Groups([]), np.array([self.source.rows]), {}

        check = functools.partial(
            limits.enforce,
            limit=limits.MODELS,
            what=f"{self.source.name}: models under data.by={by}",
            way_out="Name columns with fewer values.",
        )

        def numbered(partition: Partition) -> Iterator[tuple[int, RawBatch]]:
            return ((partition.start, batch) for batch in partition.read(by, False))

        def summarise(batch: tuple[int, RawBatch]) -> dict[int, Distinct]:
            return {batch[0]: Distinct([batch[1].keys[name] for name in by], check=check)}

        counted = self.fold_keys("the models", list(map(numbered, self.partitions)), summarise)
        values = zip(*(part.groups.values for part in counted.values()), strict=True)
        models = Distinct([pa.concat_arrays(list(parts)) for parts in values], check=check).groups
        seen, before, earlier = np.zeros(models.size, np.int64), {}, np.zeros(models.size, np.int64)
        if rows := self.source.earlier_rows:
            earlier += [rows.get(name, 0) for name in models.names()]
        for start, part in sorted(counted.items()):
            present = models.find(part.groups.values)
            before[start] = present, seen[present] + earlier[present]
            seen[present] += part.counts
        return models, seen, before

    def told_by_bounds(self, partition: Partition) -> Told | None:
        """What the source's bounds say of a partition, if labels and a split are all its keys."""
        others = [(key, column) for key, column in self._named if key != "split.column"]
        data, sides = self._config.data, self._constant_sides(partition)
        if len(others) != 1 or others[0] not in self.kind.label_columns.items() or not sides:
            return None
        labels = self.source.bounds(others[0][1], range(partition.start, partition.stop))
        if labels is None or data.fractional or not self.kind.are_class_numbers(labels):
            return None
        role = Role.EVALUATED if sides[1] else Role.FIT if sides[0] else Role.IGNORED
        return Told(role, not labels[0].as_py())

    def _constant_sides(self, partition: Partition) -> tuple[bool, bool] | None:
        """As `_split`, if the bounds show that a partition's rows are all on one side."""
        values = None
        if name := self.split_column or "":
            values = self.source.bounds(name, range(partition.start, partition.stop))
            if values is None or values[0] != values[1]:
                return None
        to_fit, to_evaluate = self._split({name: values}, 1)
        return bool(to_fit[0]), bool(to_evaluate[0])

    def read(
        self, partition: Partition, with_predictions: bool, more_columns: Sequence[str] = ()
    ) -> Iterator[tuple[RawBatch, BatchKeys]]:
        """A partition's batches, with all keys except folds and slices. A bad key raises."""
        if partition in self.kept:
            has_predictions = with_predictions and bool(self.kind.columns)
            return self.kept.read(partition, has_predictions, more_columns)
        if told := self.told_by_bounds(partition):
            return self._read_told(partition, told, with_predictions, more_columns)
        return self._decode(partition, with_predictions, more_columns)

    def read_and_keep(self, partition: Partition) -> Iterator[tuple[RawBatch, BatchKeys]]:
        """Decode the keys alone, and keep them for later passes if they fit."""
        return self.kept.keeping(partition, self._decode(partition, False, ()))

    def _read_told(
        self, partition: Partition, told: Told, with_predictions: bool, more_columns: Sequence[str]
    ) -> Iterator[tuple[RawBatch, BatchKeys]]:
        (name,), source = self.kind.label_columns.values(), self.source
        first = source.on_card(name, range(partition.start, partition.start + 1))
        stays = first is not None and first.device == source.resident
        columns = list(dict.fromkeys(more_columns if stays else [name, *more_columns]))
        for batch in partition.read(columns, with_predictions):
            if (labels := source.on_card(name, batch.numbers) if stays else None) is not None:
                yield batch, BatchKeys(batch.numbers, told.role, labels.int())
                continue
            if (column := batch.keys[name]).null_count:
                complaint = "the label is null, against the file's statistics. Write it again."
                raise source.bad_row(name, batch.start + int(nulls(column).argmax()), complaint)
            yield batch, BatchKeys(batch.numbers, told.role, as_numbers(column).astype(np.int32))

    def _decode(
        self, partition: Partition, with_predictions: bool, more_columns: Sequence[str]
    ) -> Iterator[tuple[RawBatch, BatchKeys]]:
        seen = np.zeros(self.models.size, np.int64)
        if self._rows_before:
            present, rows = self._rows_before[partition.start]
            seen[present] = rows
        sides = self._constant_sides(partition)
        needed = [name for key, name in self._named if not (sides and key == "split.column")]
        columns = list(dict.fromkeys([*needed, *more_columns]))
        for batch in partition.read(columns, with_predictions):
            if sides:
                split = np.full(batch.rows, sides[0]), np.full(batch.rows, sides[1])
            else:
                split = self._split(batch.keys, batch.rows)
            yield batch, self._keys(batch, *split, seen)

    def _keys(self, batch: RawBatch, to_fit: Mask, to_evaluate: Mask, seen: Units) -> BatchKeys:
        columns, data = batch.keys, self._config.data
        rows = RowFilter(self.source, batch.numbers, data.invalid == "drop")
        lacks_label = roles.without_label(columns, self.kind, self._config)
        rows.kept = (
            to_fit | to_evaluate if lacks_label is None else to_fit | to_evaluate | lacks_label
        )
        abstained, unlabelled = None, lacks_label
        if self._abstained:
            abstained = read_flags(columns[self._abstained], self._abstained, rows)
            blank = abstained & roles.without_answer(columns, self.kind)
            unlabelled = blank if unlabelled is None else unlabelled | blank
        for name in self._required.values():
            rows.reject(missing(columns[name]), name, lambda _: "the value is null or NaN.")
        if (share := self.kind.read_shares(columns, rows) if data.fractional else None) is None:
            labels = self._labels(columns, rows, unlabelled, abstained)
        else:
            labels = (share > 0.5).astype(np.int32)
        weights = (
            roles.read_weights(columns[data.weight], data.weight, rows) if data.weight else None
        )
        for name in data.id or []:
            rows.reject(missing(columns[name]), name, lambda _: "the id is null or NaN.")
        if name := self.fold_column or "":
            is_due = missing(columns[name]) & (True if unlabelled is None else ~unlabelled)
            rows.reject(is_due, name, lambda _: "the fold is null or NaN.")
        rows.raise_first()

        models, unit = self._models_and_units(batch, seen)
        if self._renumbered is not None and data.by:
            models = self._renumbered.take(np.zeros(batch.rows, int) if models is None else models)
            rows.ignore(models < 0)
            models = models.clip(0)
        truth = self._truths(columns) if self._truths else None
        role = roles.roles_of(rows, to_evaluate, unlabelled)
        keys = batch.numbers, role, labels, models, unit, weights, truth, abstained
        return BatchKeys(*keys, nll_among_others=self.kind.nll_among_others(columns), share=share)

    def _models_and_units(self, batch: RawBatch, seen: Units) -> tuple[Codes | None, Units | None]:
        by, source, models, unit = self._config.data.by, self.source, None, None
        if self.models.size > 1:
            models = self.models.find([batch.keys[name] for name in by])
        if self._ids:
            return models, self._ids(batch.keys)
        if models is not None or (by and source.earlier_rows):
            of_row = np.zeros(batch.rows, np.int32) if models is None else models
            unit = units.units_by_position(of_row, seen)
        if source.rows_an_example > 1 and CLASS not in by:
            numbers = np.arange(batch.start, batch.start + batch.rows)
            unit = (numbers if unit is None else unit) // source.rows_an_example
        return models, unit

    def _split(self, columns: Columns, rows: int) -> tuple[Mask, Mask]:
        """The rows that are only fitted on, and those that are evaluated."""
        if not self.split_column:
            return np.full(rows, not self.is_evaluated), np.full(rows, self.is_evaluated)
        to_fit, to_evaluate = split_by_column(columns[self.split_column], self._config.split)
        return to_fit if self._config.fits_any() else np.zeros_like(to_fit), to_evaluate

    def _labels(
        self, columns: Columns, rows: RowFilter, unlabelled: Mask | None, abstained: Mask | None
    ) -> Codes:
        if unlabelled is None:
            return self.kind.read_labels(columns, rows)
        spared = unlabelled & rows.kept
        rows.ignore(spared)
        labels = np.where(unlabelled, np.int32(0), self.kind.read_labels(columns, rows))
        rows.kept |= spared
        if name := self._config.data.prediction:
            is_blank = missing(columns[name]) & (True if abstained is None else ~abstained)
            rows.reject(is_blank, name, lambda _: "the value is null or NaN.")
        return labels
