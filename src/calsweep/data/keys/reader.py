"""From a source's key columns to the keys of each batch."""

import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple, TypeVar

import numpy as np
import pyarrow as pa

from calsweep.core import limits, machine
from calsweep.core.arrays import Codes, Floats, Mask, Units
from calsweep.core.lazy import cpu, torch
from calsweep.core.needs import TRUE_CLASS
from calsweep.core.settings import Config
from calsweep.data.keys import BatchKeys, Role, roles, units
from calsweep.data.keys.counts import Distinct
from calsweep.data.keys.kept import Batches, KeptKeys
from calsweep.data.keys.slices import QUANTILE_ROWS, Ranges
from calsweep.data.keys.splits import Sides
from calsweep.data.kinds import InputKind
from calsweep.data.kinds.labels import Columns, RowFilter, as_numbers, read_flags
from calsweep.data.kinds.multilabel import CLASS
from calsweep.io.read.columns import Groups, floats, missing, nulls
from calsweep.io.read.source import Buffers, Partition, RawBatch, Source
from calsweep.io.read.types import is_number, is_numeric

Item = TypeVar("Item")
Part = TypeVar("Part")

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
        sides: Sides,
        buffers: Buffers,
        evaluated: Groups | None = None,
        held_out: Units | None = None,
        earlier: Distinct | None = None,
    ) -> None:
        """For a fit-only source, `evaluated` has the models of the evaluated source.

        `held_out` has the pairs of a model and a unit, hashed, whose fit rows are ignored.
        `earlier` has the models of this rank's rows that have been summarised already.
        """
        self.sides, self._held_out = sides, held_out
        self.source, self.kind = source, kind
        self._data, self._split_settings, self._needs = config.data, config.split, config.needs
        self._finds_id = config.origins.finds_id
        self.reads_outcomes = not config.needs.predictions_only
        self.is_evaluated, data, split = evaluated is None, config.data, config.split
        self.split_column = sides.column
        self.fold_column = split.fold_column if sides.method == "folds" else None
        self.abstained = roles.abstained_column(source, config)
        self.unanswered = source.optional(config, "unanswered")
        self._id = data.id or []
        if self._finds_id and not self.is_evaluated:
            self._id = [name for name in self._id if name in source.names]
        self._required = required_columns(source, config) if self.is_evaluated else {}
        has_truth_apart = TRUE_CLASS in kind.offers and not kind.has_classes
        wants_truth = self.is_evaluated and has_truth_apart and config.wants_truth()
        self.truth_column = data.label if wants_truth and data.label in source.names else None
        self.slicings = config.slices if self.is_evaluated else []
        self._named = self._check_columns()
        self.columns = list(dict.fromkeys(column for _, column in self._named))
        self.buffers = buffers
        self.partitions = source.partitions(kind.columns, buffers, self.split_column)
        grouping = [name for name in itertools.chain(*self.slicings, [self.fold_column]) if name]
        # Several labels a row are cut into other batches with their scores than without them.
        room = machine.cache_bytes(config.memory_gb) if source.rows_an_example == 1 else 0
        self.kept = KeptKeys(self.partitions, grouping, room)

        self._ids = units.Identifier(source, self._id) if self._id else None
        self._truths = units.Identifier(source, [self.truth_column]) if self.truth_column else None
        self.true_classes: Units | None = None  # in order, as `BatchKeys.truth` has them
        if self._truths and (truths := self.distinct(data.label, in_use=True)):
            self.true_classes = np.unique(self._truths({data.label: truths.groups.values[0]}))
        if self.reads_outcomes and kind.has_unclear_labels(source):
            labels = self.distinct(data.label, in_use=True)
            kind.settle_labels(labels.groups.values[0], labels.counts)
        self._rows_before: dict[int, tuple[Codes, Units]] = {}  # see `_count_models`
        self.models, self.rows_by_model = self._count_models(earlier)
        sliced = config.slice_bins if self.is_evaluated else {}
        self.cuts = {column: self._cut(column, bins) for column, bins in sliced.items()}
        self._renumbered = self.models.positions_in(evaluated.names()) if evaluated else None

    def _check_columns(self) -> list[tuple[str, str]]:
        """Check the columns to read, and list each after the setting that names it."""
        source, data, kind = self.source, self._data, self.kind
        outcomes = [*kind.label_columns.items()]
        outcomes += (("data.confidence", name) for name in kind.answer_columns if self.abstained)
        named = [
            *((f"data.{key}", column) for key, column in self._required.items()),
            ("data.abstained", self.abstained),
            ("data.unanswered", self.unanswered),
            *(("slices", column) for columns in self.slicings for column in columns),
            ("split.column", self.split_column),
            ("split.fold_column", self.fold_column),
            ("data.label", self.truth_column),
            *(outcomes if self.reads_outcomes else ()),
            ("data.weight", data.weight),
            *(("data.id", column) for column in self._id),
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
        earlier: Part | None = None,
    ) -> Part:
        """Add up `summarise` over batches that have no predictions, and what came `earlier`."""
        rows = sum(partition.stop - partition.start for partition in self.partitions)
        workers = min(torch.get_num_threads(), max(1, -(-rows // _ROWS_FOR_A_THREAD)))
        return self.source.ranks.fold(
            step, partitions, summarise, workers, everywhere=everywhere, rest=lambda: earlier
        )

    def _fold_column(self, step: str, column: str, summarise: Callable[[RawBatch], Part]) -> Part:
        """Add up `summarise` over batches of one column, and the split's."""
        columns = list(dict.fromkeys([column, self.split_column or column]))
        return self.fold_keys(step, self.source.scan(columns), summarise)

    def distinct(self, column: str, in_use: bool = False) -> Distinct:
        """Count a column's values: in all rows, or in those of the splits that are in use."""

        def summarise(batch: RawBatch) -> Distinct:
            chosen = np.logical_or(*self._split(batch.keys, batch.rows)[:2]) if in_use else None
            return Distinct([batch.keys[column]], chosen)

        return self._fold_column(f"the values of {column}", column, summarise)

    def _cut(self, column: str, bins: int | list[float]) -> Ranges:
        stored = self.source.type_of(column)
        if not (is_number(stored) or stored == pa.null()):
            raise self.source.wrong_type(column, "slice_bins", "a number")
        if isinstance(bins, list):
            return Ranges(bins)
        one_in = -(-self.source.rows // QUANTILE_ROWS)

        def sample(batch: RawBatch) -> list[Floats]:
            is_drawn = cpu.hash_into(_numbers(batch), 0, one_in) == 0
            return [floats(batch.keys[column])[is_drawn & self._split(batch.keys, batch.rows)[1]]]

        drawn = self._fold_column(f"the quantiles of {column}", column, sample)
        return Ranges.at_quantiles(np.concatenate(drawn), bins)

    def _count_models(self, earlier: Distinct | None) -> tuple[Groups, Units]:
        """Find the models and count their rows. Note each partition's, with their earlier rows."""
        if not (by := self._data.by):
            return Groups([]), np.array([self.source.rows])

        check = functools.partial(_check_models, f"{self.source.name}: models under data.by={by}")

        def numbered(partition: Partition) -> Iterator[tuple[int, RawBatch]]:
            return ((partition.start, batch) for batch in partition.read(by, False))

        def summarise(batch: tuple[int, RawBatch]) -> dict[int, Distinct]:
            return {batch[0]: Distinct([batch[1].keys[name] for name in by], check=check)}

        partitions, before = (
            list(map(numbered, self.partitions)),
            {-1: earlier} if earlier else None,
        )
        counted = self.fold_keys("the models", partitions, summarise, earlier=before)
        values = zip(*(part.groups.values for part in counted.values()), strict=True)
        models = Distinct([pa.concat_arrays(list(parts)) for parts in values], check=check).groups
        seen = np.zeros(models.size, np.int64)
        for start, part in sorted(counted.items()):
            present = models.find(part.groups.values)
            self._rows_before[start] = present, seen[present]
            seen[present] += part.counts
        return models, seen

    def models_in(self, partition: Partition) -> Codes:
        """List the models with rows in a partition, by their numbers in the evaluated source."""
        before = self._rows_before
        present = before[partition.start][0] if before else np.zeros(1, np.int32)
        return present if self._renumbered is None else self._renumbered[present].clip(0)

    def told_by_bounds(self, partition: Partition) -> Told | None:
        """Judge a partition by the source's bounds, if labels and a split are all its keys."""
        others = [(key, column) for key, column in self._named if key != "split.column"]
        data, sides = self._data, self._constant_sides(partition)
        if len(others) != 1 or others[0] not in self.kind.label_columns.items() or not sides:
            return None
        labels = self.source.bounds(others[0][1], range(partition.start, partition.stop))
        if labels is None or data.fractional or not self.kind.are_class_numbers(labels):
            return None
        role = Role.EVALUATED if sides[1] else Role.FIT if sides[0] else Role.IGNORED
        return Told(role, not labels[0].as_py())

    def _constant_sides(self, partition: Partition) -> tuple[bool, bool] | None:
        """Say whether a partition is fitted on and evaluated, if its bounds show a single side."""
        values = None
        if name := self.split_column or "":
            values = self.source.bounds(name, range(partition.start, partition.stop))
            if values is None or values[0] != values[1]:
                return None
        to_fit, to_evaluate, is_null = self._split({name: values}, 1)
        if is_null is not None and is_null[0]:
            return None
        return bool(to_fit[0]), bool(to_evaluate[0])

    def read(
        self, partition: Partition, with_predictions: bool, more_columns: Sequence[str] = ()
    ) -> Batches:
        """Read a partition's batches, with all keys except folds and slices. A bad key raises."""
        if partition in self.kept:
            has_predictions = with_predictions and bool(self.kind.columns)
            return self.kept.read(partition, has_predictions, more_columns)
        if told := self.told_by_bounds(partition):
            return self._read_told(partition, told, with_predictions, more_columns)
        return self._decode(partition, with_predictions, more_columns)

    def read_and_keep(self, partition: Partition) -> Batches:
        """Decode the keys alone, and keep them for later passes if they fit."""
        return self.kept.keeping(partition, self._decode(partition, False, ()))

    def _read_told(
        self, partition: Partition, told: Told, with_predictions: bool, more_columns: Sequence[str]
    ) -> Batches:
        source = self.source
        (name,) = self.kind.label_columns.values()
        first = source.on_card(name, range(partition.start, partition.start + 1))
        stays = first is not None and first.device == source.resident
        columns = list(dict.fromkeys(more_columns if stays else [name, *more_columns]))
        for batch in partition.read(columns, with_predictions):
            labels = source.on_card(name, batch.numbers) if stays else None
            if labels is not None:
                yield batch, BatchKeys(batch.numbers, told.role, labels.int())
                continue
            column = batch.keys[name]
            if column.null_count:
                complaint = "the label is null, against the file's statistics. Write it again."
                raise source.bad_row(name, batch.start + int(nulls(column).argmax()), complaint)
            yield batch, BatchKeys(batch.numbers, told.role, as_numbers(column).astype(np.int32))

    def _decode(self, partition: Partition, with_predictions: bool, more: Sequence[str]) -> Batches:
        seen = np.zeros(self.models.size, np.int64)
        if self._rows_before:
            present, rows = self._rows_before[partition.start]
            seen[present] = rows
        sides = self._constant_sides(partition)
        needed = [name for key, name in self._named if not (sides and key == "split.column")]
        columns = list(dict.fromkeys([*needed, *more]))
        for batch in partition.read(columns, with_predictions):
            yield batch, self._keys(batch, sides, seen)

    def _keys(self, batch: RawBatch, sides: tuple[bool, bool] | None, seen: Units) -> BatchKeys:
        """Check and convert a batch's key columns. `sides` is as `_constant_sides` gives it."""
        columns, data = batch.keys, self._data
        if sides:
            to_fit, to_evaluate = (np.full(batch.rows, side) for side in sides)
            has_no_split = None
        else:
            to_fit, to_evaluate, has_no_split = self._split(columns, batch.rows)
        rows = RowFilter(self.source, batch.numbers, data.invalid == "drop")
        rows.kept = to_fit | to_evaluate
        lacks_label = None
        if self._needs.unlabelled and self.kind.truth_column:
            lacks_label = missing(columns[self.kind.truth_column])
            rows.kept |= lacks_label
        if has_no_split is not None and self.split_column:
            is_due = has_no_split if lacks_label is None else has_no_split & ~lacks_label
            rows.kept |= is_due
            rows.reject(is_due, self.split_column, "the split is null or empty.")
            to_evaluate = to_evaluate | (is_due & self.is_evaluated)
        abstained = unanswered = None
        if name := self.abstained:
            abstained = read_flags(columns[name], name, rows, "data.abstained")
        if name := self.unanswered:
            unanswered = read_flags(columns[name], name, rows, "data.unanswered")
        blank = self._blank(columns, abstained, unanswered) if self.reads_outcomes else None
        unscored = _either(lacks_label, blank)
        for name in self._required.values():
            if unanswered is not None:  # after an error, a log may not know even its turn
                rows.set_aside(missing(columns[name]) & unanswered)
            rows.reject(missing(columns[name]), name, "the value is null or NaN.")
        labels, observed = self._labels(columns, rows, unscored, blank)
        weights = None
        if name := data.weight:
            weights = roles.read_weights(columns[name], name, rows)
        if not self._finds_id:
            for name in self._id:
                rows.reject(missing(columns[name]), name, "the id is null or NaN.")
        if name := self.fold_column:
            is_due = missing(columns[name]) & (True if unscored is None else ~unscored)
            rows.reject(is_due, name, "the fold is null or NaN.")
        rows.raise_first()

        models, unit = self._models_and_units(batch, seen)
        if self._renumbered is not None and data.by:
            models = self._renumbered.take(np.zeros(batch.rows, int) if models is None else models)
            rows.ignore(models < 0)
            models = models.clip(0)
        if self._held_out is not None and unit is not None:
            rows.ignore(to_fit & np.isin(units.with_models(unit, models), self._held_out))
        return BatchKeys(
            rows=batch.numbers,
            role=roles.roles_of(rows, to_evaluate, unscored),
            label=labels,
            model=models,
            unit=unit,
            weight=weights,
            truth=self._truths(columns) if self._truths else None,
            abstained=abstained,
            unanswered=unanswered,
            nll_among_others=self.kind.nll_among_others(columns) if self.reads_outcomes else None,
            observed=observed,
        )

    def _models_and_units(self, batch: RawBatch, seen: Units) -> tuple[Codes | None, Units | None]:
        by, source, models, unit = self._data.by, self.source, None, None
        if self.models.size > 1:
            models = self.models.find([batch.keys[name] for name in by])
        if self._ids:
            unit = self._ids(batch.keys)
            if self._finds_id:
                is_alone = units.has_no_id(batch.keys[self._id[0]])
                unit = np.where(is_alone, ~_numbers(batch), unit) if is_alone.any() else unit
            return models, unit
        if models is not None:
            unit = units.units_by_position(models, seen)
        if source.rows_an_example > 1 and CLASS not in by:
            unit = (_numbers(batch) if unit is None else unit) // source.rows_an_example
        return models, unit

    def _split(self, columns: Columns, rows: int) -> tuple[Mask, Mask, Mask | None]:
        """Mark the rows to fit on, those to evaluate, and those that have no split."""
        if not self.split_column:
            return np.full(rows, not self.is_evaluated), np.full(rows, self.is_evaluated), None
        return self.sides.of(columns[self.split_column], self._split_settings)

    def _blank(
        self, columns: Columns, abstained: Mask | None, unanswered: Mask | None
    ) -> Mask | None:
        """Mark the rows with no answer to score. A hand-off's outcome is not its confidence's."""
        is_credited = self._needs.credits_handoffs and self.kind.has_confidence
        if abstained is not None and not is_credited:
            abstained = abstained & roles.without_answer(columns, self.kind)
        return _either(abstained, unanswered)

    def _labels(
        self, columns: Columns, rows: RowFilter, unscored: Mask | None, blank: Mask | None
    ) -> tuple[Codes, Floats | None]:
        """Read the outcomes, as `InputKind.read_outcomes` does. An unscored row may lack one."""
        if not self.reads_outcomes:
            return np.zeros(len(rows.kept), np.int32), None
        if unscored is None or not unscored.any():
            return self.kind.read_outcomes(columns, rows)
        spared = unscored & rows.kept
        rows.ignore(spared)
        labels, observed = self.kind.read_outcomes(columns, rows)
        lenient = RowFilter(self.source, range(len(spared)), drops=True)
        lenient.kept = spared.copy()
        self.kind.read_outcomes(columns, lenient)
        rows.kept |= lenient.kept | lenient.rejected  # but not those with data.ignore_label
        if name := self._data.prediction:
            lacks_answer = missing(columns[name]) & (True if blank is None else ~blank)
            rows.reject(lacks_answer, name, "the value is null or NaN.")
        return np.where(unscored & ~lenient.kept, np.int32(0), labels), observed


def _numbers(batch: RawBatch) -> Units:
    return np.arange(batch.start, batch.start + batch.rows)


def _either(first: Mask | None, second: Mask | None) -> Mask | None:
    return second if first is None else first if second is None else first | second


def required_columns(source: Source, config: Config) -> dict[str, str]:
    """Name the columns in which studies need a value in every row, by their keys under `data`."""
    columns = {key: getattr(config.data, key) for key in config.needs.required}
    for key in config.needs.optional:
        if column := source.optional(config, key):
            columns[key] = column
    return columns


def _check_models(what: str, count: int) -> None:
    limits.enforce(count, limits.MODELS, what, "Name columns with fewer values.")
