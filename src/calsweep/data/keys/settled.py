"""What must be settled from whole key columns, before any batch's keys can be read."""

import functools
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, TypeVar

import numpy as np
import pyarrow as pa

from calsweep.core import limits, machine
from calsweep.core.arrays import Codes, Floats, Mask, Units
from calsweep.core.errors import InputError, listing
from calsweep.core.lazy import cpu, torch
from calsweep.core.needs import TRUE_CLASS
from calsweep.core.settings import Config
from calsweep.data.keys import roles, units
from calsweep.data.keys.counts import Distinct
from calsweep.data.keys.kept import KeptKeys
from calsweep.data.keys.predicted import PREDICTED, is_sliced_by, with_predicted
from calsweep.data.keys.slices import QUANTILE_ROWS, Ranges, around_quantiles, shortest
from calsweep.data.keys.splits import Sides
from calsweep.data.keys.times import Calendar, TimeColumn, roundest
from calsweep.data.kinds import InputKind
from calsweep.data.kinds.labels import Columns, as_numbers
from calsweep.data.kinds.multilabel import CLASS
from calsweep.io.read.columns import Groups, floats, missing
from calsweep.io.read.source import Buffers, Partition, RawBatch, Source
from calsweep.io.read.times import is_time
from calsweep.io.read.types import is_number, is_numeric

Item = TypeVar("Item")
Part = TypeVar("Part")

_ROWS_FOR_A_THREAD = 1 << 18


class SettledKeys:
    """A source's key columns, with its models, ids, ranges and kind of labels."""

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
        is_joined = bool(source.listing and source.listing.truth)
        self._may_lack_labels = config.needs.unlabelled or is_joined
        # Whether a null label is still to come. A null outcome may rather be an abstention's.
        self._awaits_labels = not config.needs.unlabelled and kind.truth_column == config.data.label
        self.is_evaluated, data, split = evaluated is None, config.data, config.split
        self.split_column = sides.column
        self.fold_column = split.fold_column if sides.method == "folds" else None
        self.abstained = roles.abstained_column(source, config)
        self.unanswered = source.optional(config, "unanswered")
        self.outside = data.ood if self.is_evaluated or data.ood in source.names else None
        self.judge = data.judge if config.needs.judged and self.is_evaluated else None
        self.propensity = source.optional(config, "propensity") if config.needs.judged else None
        self.is_weighted = bool(data.weight or self.propensity)
        self._id = data.id or []
        if self._finds_id and not self.is_evaluated:
            self._id = [name for name in self._id if name in source.names]
        self._required = required_columns(source, config) if self.is_evaluated else {}
        has_truth_apart = TRUE_CLASS in kind.offers and not kind.has_classes
        wants_truth = self.is_evaluated and has_truth_apart and config.wants_truth()
        self.truth_column = data.label if wants_truth and data.label in source.names else None
        self.slicings = config.slices if self.is_evaluated else []
        is_made_up = self.is_evaluated and is_sliced_by(config) and PREDICTED not in source.names
        self.made_up = [PREDICTED] * is_made_up  # the key columns that the source lacks
        self._named = self._check_columns()
        self.columns = list(dict.fromkeys(column for _, column in self._named))
        self.buffers = buffers
        self.partitions = source.partitions(kind.columns, buffers, self.split_column)
        self.partitions += source.absent_partitions()
        if self.made_up:
            self.partitions = with_predicted(self.partitions, source, kind)
        grouping = [name for name in itertools.chain(*self.slicings, [self.fold_column]) if name]
        # Several labels a row are cut into other batches with their scores than without them.
        room = machine.cache_bytes(config.memory_gb) if source.rows_an_example == 1 else 0
        self.kept = KeptKeys(self.partitions, grouping, room)

        self._ids = units.Identifier(source, self._id) if self._id else None
        self._truths = units.Identifier(source, [self.truth_column]) if self.truth_column else None
        self._pads_outside = self._finds_padding()
        self.true_classes: Units | None = None  # in order, as `BatchKeys.truth` has them
        are_unclear = self.reads_outcomes and kind.has_unclear_labels(source)
        labels = self.distinct(data.label, in_use=True) if self._truths or are_unclear else None
        if self._truths and labels:
            self.true_classes = np.unique(self._truths({data.label: labels.groups.values[0]}))
        if are_unclear and labels:
            kind.settle_labels(labels.groups.values[0], labels.counts)
        self._rows_before: dict[int, tuple[Codes, Units]] = {}  # see `_count_models`
        self.models, self.rows_by_model = self._count_models(earlier)
        self.gives_no_confidence = self._find_bare_models()
        sliced = config.slice_bins if self.is_evaluated else {}
        self.sliced_times = {
            column: TimeColumn(source, column, "slice_bins", data)
            for column, bins in sliced.items()
            if _cuts_times(source.type_of(column), bins)
        }
        self.cuts = {column: self._cut(column, bins) for column, bins in sliced.items()}
        self.calendar = None
        if (schedule := config.needs.schedule) and self.is_evaluated:
            self.calendar = Calendar(
                TimeColumn(source, schedule.column, "data.time", data), schedule
            )
        self._renumbered = self.models.positions_in(evaluated.names()) if evaluated else None

    def _check_columns(self) -> list[tuple[str, str]]:
        """Check the columns to read, and list each after the setting that names it."""
        source, data, kind = self.source, self._data, self.kind
        if self.judge in source.names and not source.listing and self.reads_outcomes:
            _require_true_labels(source, kind.label_columns)
        outcomes = [*kind.label_columns.items()]
        outcomes += (("data.confidence", name) for name in kind.answer_columns if self.abstained)
        reads_own = kind.when_unanswered or self._needs.takes_bare_answers
        named = [
            *((f"data.{key}", column) for key, column in self._required.items()),
            ("data.abstained", self.abstained),
            ("data.unanswered", self.unanswered),
            ("data.ood", self.outside),
            *(("slices", column) for columns in self.slicings for column in columns),
            ("split.column", self.split_column),
            ("split.fold_column", self.fold_column),
            ("data.label", self.truth_column),
            *(outcomes if self.reads_outcomes else ()),
            *((f"data.{kind.role}", column) for column in kind.columns if reads_own),
            ("data.weight", data.weight),
            ("data.judge", self.judge),
            ("data.propensity", self.propensity),
            *(("data.id", column) for column in self._id),
            *(("data.by", column) for column in data.by),
        ]
        own = kind.columns if kind.when_unanswered or data.top_logprobs else []  # may be nested
        for key, column in named:
            is_number_due = key in ("data.weight", "data.propensity")
            if column and is_number_due and not is_numeric(source.require(column, key)):
                raise source.wrong_type(column, key, "a single number")
            if column and column not in (*own, *self.made_up):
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
        decoded: Iterable[Partition] | None = None,
    ) -> Part:
        """Add up `summarise` over batches that have no predictions, and what came `earlier`.

        If only some partitions are `decoded`, the others get no threads.
        """
        rows = sum(
            one.stop - one.start for one in (self.partitions if decoded is None else decoded)
        )
        workers = min(torch.get_num_threads(), max(1, -(-rows // _ROWS_FOR_A_THREAD)))
        return self.source.ranks.fold(
            step, partitions, summarise, workers, everywhere=everywhere, rest=lambda: earlier
        )

    def _fold_column(self, step: str, column: str, summarise: Callable[[RawBatch], Part]) -> Part:
        """Add up `summarise` over batches of one column, and those that `_sides_inside` takes."""
        columns = list(dict.fromkeys([column, self.split_column or column, self.outside or column]))
        return self.fold_keys(step, self.source.scan(columns), summarise)

    def _finds_padding(self) -> bool:
        """Whether data.ignore_label marks padding in the rows from outside, or just no label.

        It is padding in sequences, and where rows inside have it and rows outside have labels.
        """
        label, source = self.kind.truth_column, self.source
        if not (self._needs.outside and self.is_evaluated and self.outside and label):
            return False
        if source.has_sequences or source.is_part:
            return source.has_sequences

        def count(batch: RawBatch) -> Floats:
            is_outside = as_numbers(batch.keys[str(self.outside)]) == 1
            is_ignored = self.kind.is_ignored(batch.keys[label])
            has_label = ~is_ignored & ~missing(batch.keys[label])
            return np.array([(is_ignored & ~is_outside).sum(), (has_label & is_outside).sum()])

        return bool(self._fold_column("the padding", label, count).all())

    def distinct(self, column: str, in_use: bool = False) -> Distinct:
        """Count a column's values: in all rows, or in those of the splits that are in use."""

        def summarise(batch: RawBatch) -> Distinct:
            chosen = np.logical_or(*self._sides_inside(batch)) if in_use else None
            return Distinct([batch.keys[column]], chosen)

        return self._fold_column(f"the values of {column}", column, summarise)

    def _cut(self, column: str, bins: Any) -> Ranges:
        stored, times = self.source.type_of(column), self.sliced_times.get(column)
        if is_time(stored) and not times:
            raise InputError(f"slice_bins.{column} cuts times. Write its edges as in 2026-03-01.")
        if not (times or is_number(stored) or stored == pa.null()):
            raise self.source.wrong_type(column, "slice_bins", "a number")
        if not isinstance(bins, int):
            return times.ranges(bins) if times else Ranges(bins)
        one_in, read = -(-self.source.rows // QUANTILE_ROWS), times.as_numbers if times else floats

        def sample(batch: RawBatch) -> list[Floats]:
            is_drawn = cpu.hash_into(row_numbers(batch), 0, one_in) == 0
            return [read(batch.keys[column])[is_drawn & self._sides_inside(batch)[1]]]

        drawn = np.concatenate(self._fold_column(f"the quantiles of {column}", column, sample))
        sides = around_quantiles(drawn, bins)
        if not times:
            return Ranges([shortest(*pair) for pair in sides])
        if np.isnan(drawn).all():
            raise self.source.wrong_type(column, "slice_bins", "a number or a time")
        return times.ranges_at(np.array([roundest(*pair) for pair in sides], "M8[us]"))

    def _count_models(self, earlier: Distinct | None) -> tuple[Groups, Units]:
        """Find the models and count their rows. Note each partition's, with their earlier rows."""
        if not (by := self._data.by):
            return Groups([]), np.array([self.source.rows])

        check = functools.partial(_check_models, f"{self.source.name}: models under data.by={by}")

        def numbered(partition: Partition) -> Iterator[tuple[int, RawBatch]]:
            return ((partition.start, batch) for batch in partition.read(by, False))

        def summarise(batch: tuple[int, RawBatch]) -> dict[int, Distinct]:
            start, raw = batch
            columns = [raw.keys[name] for name in by]
            return {start: Distinct(columns, self._with_a_model(raw), check=check)}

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
            seen[present] += 0 if self.source.is_absent(start) else part.counts
        return models, seen

    def _find_bare_models(self) -> Mask:
        """Mark the models that have no confidence in any row, where a study allows that."""
        by, kind, size = self._data.by, self.kind, self.models.size
        if not (self._needs.takes_bare_answers and kind.columns):
            return np.full(size, self._needs.takes_bare_answers)

        def count(batch: RawBatch) -> Units:
            models = np.broadcast_to(
                self.models.find([batch.keys[name] for name in by]), batch.rows
            )
            return np.bincount(models[~missing(batch.keys[kind.columns[0]])], minlength=size)

        batches = self.source.scan([*by, *kind.columns])
        return np.asarray(self.fold_keys("who gives a confidence", batches, count) == 0)

    def _unlisted(self, batch: RawBatch) -> Mask | None:
        """Mark the rows that a file of labels lacks, or give None if it has all."""
        file = self.source.listing
        return None if not file or file.repeats is None else file.unlisted(row_numbers(batch))

    def _with_a_model(self, batch: RawBatch) -> Mask | None:
        """Mark the rows that have a model, if the file of labels names it and lacks some."""
        file = self.source.listing
        if not file or self._needs.unlabelled:
            return None
        is_theirs = set(self._data.by) & set(file.columns) - {*file.key, CLASS}
        unlisted = self._unlisted(batch) if is_theirs else None
        return None if unlisted is None else ~unlisted

    def models_in(self, partition: Partition) -> Codes:
        """List the models with rows in a partition, by their numbers in the evaluated source."""
        before = self._rows_before
        present = before[partition.start][0] if before else np.zeros(1, np.int32)
        return present if self._renumbered is None else self._renumbered[present].clip(0)

    def _sides_inside(self, batch: RawBatch) -> tuple[Mask, Mask]:
        """Mark the rows to fit on and those to evaluate, without any of data.ood."""
        to_fit, to_evaluate, _ = self._split(batch.keys, batch.rows)
        is_inside = as_numbers(batch.keys[self.outside]) != 1 if self.outside else True
        return to_fit & is_inside, to_evaluate & is_inside

    def _split(self, columns: Columns, rows: int) -> tuple[Mask, Mask, Mask | None]:
        """Mark the rows to fit on, those to evaluate, and those that have no split."""
        if not self.split_column:
            return np.full(rows, not self.is_evaluated), np.full(rows, self.is_evaluated), None
        return self.sides.of(columns[self.split_column], self._split_settings)


def _cuts_times(kind: pa.DataType, bins: Any) -> bool:
    """Whether an entry of slice_bins is for times: by its edges, or for a count by the column."""
    if isinstance(bins, int):
        return is_time(kind) or kind == pa.string()
    return isinstance(bins, str) or isinstance(bins[0], str)


def row_numbers(batch: RawBatch) -> Units:
    return np.arange(batch.start, batch.start + batch.rows)


def required_columns(source: Source, config: Config) -> dict[str, str]:
    """Name the columns in which studies need a value in every row, by their keys under `data`."""
    columns = {key: getattr(config.data, key) for key in config.needs.required}
    for key in config.needs.optional:
        if column := source.optional(config, key):
            columns[key] = column
    return columns


def _require_true_labels(source: Source, label_columns: dict[str, str]) -> None:
    """Refuse a judged source with no column of true labels, and say how to get some."""
    for key, column in label_columns.items():
        if key in ("data.correct", "data.label") and column not in source.names:
            raise InputError(
                f"{source.name}: there is no column {column!r} of true labels, so nothing can "
                "correct the judge. `calsweep audit` draws rows to label, for data.labels_path. "
                f"Or if one of {listing(source.names)} has them, name it with {key}."
            )


def _check_models(what: str, count: int) -> None:
    limits.enforce(count, limits.MODELS, what, "Name columns with fewer values.")
