"""From a source's key columns to the keys of each batch."""

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TypeVar

import numpy as np
import pyarrow as pa

from calsweep import limits
from calsweep.config.schema import Config
from calsweep.keys import Floats, Keys, Role, Units, units
from calsweep.keys.counts import Distinct
from calsweep.keys.cuts import SAMPLE_ROWS, Cuts
from calsweep.keys.splits import Method, split_by_column
from calsweep.kinds import InputKind
from calsweep.kinds.labels import RowFilter, read_flags
from calsweep.kinds.multilabel import CLASS
from calsweep.lazy import cpu, torch
from calsweep.read import types
from calsweep.read.columns import Codes, Groups, Mask, floats, missing
from calsweep.read.source import Buffers, Partition, RawBatch, Source
from calsweep.read.types import is_numeric

Item = TypeVar("Item")
Part = TypeVar("Part")
Columns = Mapping[str, pa.Array]

# Beyond these, the squared weights that intervals need would overflow or underflow.
_LEAST_WEIGHT, _GREATEST_WEIGHT = 1e-100, 1e100
_ROWS_FOR_A_THREAD = 1 << 18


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
        self.partitions = source.partitions(kind.columns, buffers)
        self.is_evaluated, data, split = evaluated is None, config.data, config.split
        self.split_column = split.column if method == "column" else None
        self.fold_column = split.fold_column if method == "folds" else None
        self._abstained = _abstained_column(source, config)
        self._required = config.study_columns if self.is_evaluated else {}
        wants_truth = self.is_evaluated and not kind.has_classes and config.wants_truth()
        self.truth_column = data.label if wants_truth and data.label in source.names else None
        self.columns = self._check_columns()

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

    def _check_columns(self) -> list[str]:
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
        return list(dict.fromkeys(column for _, column in named if column))

    def fold_keys(
        self, step: str, partitions: Sequence[Iterator[Item]], summarise: Callable[[Item], Part]
    ) -> Part:
        """A fold that reads no predictions."""
        workers = min(torch.get_num_threads(), 1 + self.source.rows // _ROWS_FOR_A_THREAD)
        return self.source.ranks.fold(step, partitions, summarise, workers)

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

    def read(
        self, partition: Partition, with_predictions: bool, more_columns: Sequence[str] = ()
    ) -> Iterator[tuple[RawBatch, Keys]]:
        """A partition's batches, with all keys except folds and slices. A bad key raises."""
        seen = np.zeros(self.models.size, np.int64)
        if self._rows_before:
            present, rows = self._rows_before[partition.start]
            seen[present] = rows
        columns = list(dict.fromkeys([*self.columns, *more_columns]))
        for batch in partition.read(columns, with_predictions):
            yield batch, self._keys(batch, seen)

    def _keys(self, batch: RawBatch, seen: Units) -> Keys:
        columns, data = batch.keys, self._config.data
        rows = RowFilter(self.source, batch.numbers, data.invalid == "drop")
        to_fit, to_evaluate = self._split(columns, batch.rows)
        lacks_label = _lacks_label(columns, self.kind, self._config)
        rows.kept = (
            to_fit | to_evaluate if lacks_label is None else to_fit | to_evaluate | lacks_label
        )
        abstained, unlabelled = None, lacks_label
        if self._abstained:
            abstained = read_flags(columns[self._abstained], self._abstained, rows)
            blank = abstained & _lacks_answer(columns, self.kind)
            unlabelled = blank if unlabelled is None else unlabelled | blank
        for name in self._required.values():
            rows.reject(missing(columns[name]), name, lambda _: "the value is null or NaN.")
        if (share := self.kind.read_shares(columns, rows) if data.fractional else None) is None:
            labels = self._labels(columns, rows, unlabelled, abstained)
        else:
            labels = (share > 0.5).astype(np.int32)
        weights = _weights(columns[data.weight], data.weight, rows) if data.weight else None
        for name in data.id or []:
            rows.reject(missing(columns[name]), name, lambda _: "the id is null or NaN.")
        if name := self.fold_column or "":
            is_due = missing(columns[name]) & (True if unlabelled is None else ~unlabelled)
            rows.reject(is_due, name, lambda _: "the fold is null or NaN.")
        rows.raise_first()

        numbers = np.arange(batch.start, batch.start + batch.rows)
        models = np.zeros(batch.rows, np.int32)
        if self.models.size > 1:
            models = self.models.find([columns[name] for name in data.by])
        if self._ids:
            unit = self._ids(columns)
        elif self.models.size > 1 or (data.by and self.source.earlier_rows):
            unit = units.units_by_position(models, seen)
        else:
            unit = numbers
        if not self._ids and self.source.rows_an_example > 1 and CLASS not in data.by:
            unit = unit // self.source.rows_an_example
        if self._renumbered is not None:
            models = self._renumbered.take(models)
            rows.ignore(models < 0)
        truth = self._truths(columns) if self._truths else None
        role = _roles(rows, to_evaluate, unlabelled)
        keys = numbers, role, labels, models, unit, weights, truth, abstained
        return Keys(*keys, nll_among_others=self.kind.nll_among_others(columns), share=share)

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


def only_abstains(source: Source, kind: InputKind, config: Config) -> bool:
    """Whether every row is a blank abstention, which gives no confidence and no outcome."""
    if not (name := _abstained_column(source, config)):
        return False
    for key, column in {**kind.label_columns, "data.abstained": name}.items():
        if column not in kind.columns:
            source.require_plain(column, key)

    def is_blank(batch: RawBatch) -> bool:
        rows = RowFilter(source, batch.numbers, drops=True)
        abstained = read_flags(batch.keys[name], name, rows)
        return bool(np.all(abstained & _lacks_answer(batch.keys, kind)))

    partitions, columns = source.key_partitions(), [name, *kind.answer_columns]
    ours = all(is_blank(batch) for part in partitions for batch in part.read(columns, False))
    return source.ranks.least(ours, "whether all rows abstain")


def _abstained_column(source: Source, config: Config) -> str | None:
    return source.optional(config, "abstained") if "abstained" in config.optional_columns else None


def _lacks_label(columns: Columns, kind: InputKind, config: Config) -> Mask | None:
    """The rows with no label, or None unless a study accepts such rows."""
    name = next(iter(kind.label_columns.values()), None)
    return missing(columns[name]) if name and config.keeps_unlabelled else None


def _lacks_answer(columns: Columns, kind: InputKind) -> Mask:
    return np.asarray(np.any([missing(columns[name]) for name in kind.answer_columns], axis=0))


def _weights(column: pa.Array, name: str, rows: RowFilter) -> Floats:
    weights = floats(column)
    rows.ignore((weights >= 0) & (weights < _LEAST_WEIGHT))

    def complaint(row: int) -> str:
        fault = "negative" if weights[row] < 0 else "not a number from 0 to 1e100"
        return f"the weight {'null' if column[row].as_py() is None else weights[row]} is {fault}."

    rows.reject(~((weights > 0) & (weights <= _GREATEST_WEIGHT)), name, complaint)
    return weights


def _roles(rows: RowFilter, to_evaluate: Mask, unlabelled: Mask | None) -> np.ndarray:
    """Each row's `Role`. Roles are paired, and rows outside the evaluated split add 1."""
    roles = (~to_evaluate).view(np.int8)
    if unlabelled is not None:
        roles = roles + np.int8(Role.UNSCORED) * unlabelled
    if not rows.kept.all():
        set_aside = np.where(
            rows.rejected, np.int8(Role.REJECTED) + roles % 2, np.int8(Role.IGNORED)
        )
        roles = np.where(rows.kept, roles, set_aside)
    return roles
