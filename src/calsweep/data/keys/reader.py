"""From a source's key columns to the keys of each batch."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from calsweep.core.arrays import Codes, Floats, Indices, Mask, Units
from calsweep.core.calendar import Ordinals
from calsweep.core.errors import OR_DROP
from calsweep.core.lazy import cached
from calsweep.data.keys import BatchKeys, Role, judged, roles, units
from calsweep.data.keys.kept import Batches
from calsweep.data.keys.settled import SettledKeys, row_numbers
from calsweep.data.kinds.confidence import Confidence
from calsweep.data.kinds.labels import Columns, RowFilter, as_numbers, read_flags
from calsweep.data.kinds.multilabel import CLASS
from calsweep.io.read.columns import missing, nulls
from calsweep.io.read.source import Partition, RawBatch

# Whether all of a partition's rows are fitted on, and evaluated; None if they may differ.
Constant = tuple[bool, bool] | None


class Told(NamedTuple):
    """A partition whose rows have one role, and labels that need no check."""

    role: Role
    has_zero: bool


_NO_TIME = (
    "the time is null or NaN, so the row is in no period. Give it the time of its prediction."
)


class KeyReader(SettledKeys):
    """Reads the keys of each batch by itself."""

    def told_by_bounds(self, partition: Partition) -> Told | None:
        """Judge a partition by the source's bounds, if labels and a split are all its keys."""
        if partition.start not in self._told:
            self._told[partition.start] = self._tell(partition)
        return self._told[partition.start]

    @cached
    def _told(self) -> dict[int, Told | None]:
        return {}

    def _tell(self, partition: Partition) -> Told | None:
        others = [(key, column) for key, column in self._named if key != "split.column"]
        data, sides = self._data, self._constant_sides(partition)
        if len(others) != 1 or others[0] not in self.kind.label_columns.items() or not sides:
            return None
        labels = self.source.bounds(others[0][1], range(partition.start, partition.stop))
        if labels is None or data.fractional or not self.kind.are_class_numbers(labels):
            return None
        role = Role.EVALUATED if sides[1] else Role.FIT if sides[0] else Role.IGNORED
        return Told(role, not labels[0].as_py())

    def _constant_sides(self, partition: Partition) -> Constant:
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
        numbers = range(partition.start, partition.stop)
        period = self.calendar.sole_period(numbers) if self.calendar else None
        is_known = {"split.column": bool(sides), "data.time": period is not None}
        needed = [name for key, name in self._named if not is_known.get(key)]
        columns = list(dict.fromkeys([*needed, *more]))
        is_absent = self.source.is_absent(partition.start)
        for batch in partition.read(columns, with_predictions):
            if is_absent:
                yield batch, self._absent_keys(batch, seen)
            else:
                yield batch, self._keys(batch, sides, period, seen)

    def _keys(self, batch: RawBatch, sides: Constant, sole: int | None, seen: Units) -> BatchKeys:
        """Check and convert a batch's key columns. `sole` is its period, if that is known."""
        columns, data = batch.keys, self._data
        rows, to_fit, to_evaluate, lacks_label, is_outside = self._rows_in_use(batch, sides)
        abstained, unanswered = self._flags(columns, rows)
        blank = self._blank(columns, abstained, unanswered) if self.reads_outcomes else None
        unscored = _either(lacks_label, blank)
        period, is_shown = self._periods(columns, rows, sole, to_evaluate, unscored)
        for key, name in self._required.items():
            if name not in columns:
                continue
            if unanswered is not None:  # after an error, a log may not know even its turn
                rows.set_aside(missing(columns[name]) & unanswered)
            if key == "time":
                rows.reject(missing(columns[name]), name, _NO_TIME, way_out=OR_DROP)
            else:
                rows.reject(missing(columns[name]), name, "the value is null or NaN.")
        labels, observed = self._labels(columns, rows, unscored, blank)
        if is_outside is not None:  # they need no outcome, but a weight and an id
            rows.kept |= is_outside
            labels = np.where(is_outside, np.int32(0), labels)
            to_evaluate = to_evaluate | is_outside
            unscored = _either(unscored, is_outside)
        of_outcomes = self._weights_and_verdicts(columns, rows, to_evaluate, lacks_label, blank)
        if not self._finds_id:
            for name in self._id:
                rows.reject(missing(columns[name]), name, "the id is null or NaN.")
        if fold := self.fold_column:
            is_due = missing(columns[fold]) & (True if unscored is None else ~unscored)
            rows.reject(is_due, fold, "the fold is null or NaN.")
        rows.raise_first()
        if lacks_label is not None and self._awaits_labels:  # else only the blank ones would count
            abstained, unanswered = (_without(one, lacks_label) for one in (abstained, unanswered))

        models, unit = self._models_and_units(batch, seen)
        if self._renumbered is not None and data.by:
            models = self._renumbered.take(np.zeros(batch.rows, int) if models is None else models)
            rows.ignore(models < 0)
            models = models.clip(0)
        if self._held_out is not None and unit is not None:
            rows.ignore(to_fit & np.isin(units.with_models(unit, models), self._held_out))
        return BatchKeys(
            rows=batch.numbers,
            role=roles.roles_of(rows, to_evaluate, unscored, is_shown, is_outside),
            period=period,
            label=labels,
            model=models,
            unit=unit,
            truth=self._truths(columns) if self._truths else None,
            abstained=abstained,
            unanswered=unanswered,
            nll_among_others=self.kind.nll_among_others(columns) if self.reads_outcomes else None,
            observed=observed,
            **of_outcomes,
        )

    def _periods(
        self,
        columns: Columns,
        rows: RowFilter,
        sole: int | None,
        to_evaluate: Mask,
        unscored: Mask | None,
    ) -> tuple[Ordinals | None, Mask | None]:
        """Check the times, and give each row's period, with a mask of those that are only shown.

        In such a period nothing is due, and a label may still be to come.
        """
        for name, times in self.sliced_times.items():
            times.checked(columns[name], rows)
        if not (calendar := self.calendar):
            return None, None
        period, has_none = np.full(len(to_evaluate), sole or 0, np.int32), np.zeros(1, np.bool_)
        if sole is None:
            stamps = calendar.times.checked(columns[calendar.times.name], rows)
            period, has_none = calendar.period.ordinals(stamps), np.isnat(stamps)
        if calendar.judges_all:
            return period, None
        is_outside = ~(calendar.is_judged(period) | has_none)
        if truth := self.kind.truth_column:
            unscored = _either(unscored, missing(columns[truth]))
        if unscored is not None:
            rows.ignore(is_outside & unscored)
        rows.ignore(is_outside & ~to_evaluate & (period >= calendar.stop))
        return period, is_outside & to_evaluate

    def _flags(self, columns: Columns, rows: RowFilter) -> tuple[Mask | None, Mask | None]:
        """Mark the rows that abstained, and those that went unanswered."""
        abstained = unanswered = None
        if name := self.abstained:
            abstained = read_flags(columns[name], name, rows, "data.abstained")
        if name := self.unanswered:
            unanswered = read_flags(columns[name], name, rows, "data.unanswered")
        has_bare = self.gives_no_confidence.any() and self.kind.columns
        if not (self.kind.when_unanswered or has_bare):
            return abstained, unanswered
        lacking = self.kind.lacks_confidence(columns)
        if has_bare:
            models = self.models.find([columns[name] for name in self._data.by])
            lacking = lacking & ~self.gives_no_confidence[models]
        if self.kind.when_unanswered:
            return abstained, _either(unanswered, lacking)
        flagged = _either(abstained, unanswered)
        # Such rows would be filled in, as those of the models with no confidence are.
        fault = "the confidence is null or NaN, and this judge gives one in other rows."
        rows.reject(lacking if flagged is None else lacking & ~flagged, self.kind.columns[0], fault)
        return abstained, unanswered

    def _weights_and_verdicts(
        self,
        columns: Columns,
        rows: RowFilter,
        to_evaluate: Mask,
        lacks_label: Mask | None,
        blank: Mask | None,
    ) -> dict[str, Any]:
        """Read the weights, and what data.judge adds, by their names among the keys."""
        keys: dict[str, Any] = {}
        if name := self._data.weight:
            keys["weight"] = roles.read_weights(columns[name], name, rows)
        if lacks_label is None or not self._needs.judged:
            return keys
        keys["is_labelled"] = is_labelled = ~lacks_label
        if name := self.judge:
            assert isinstance(self.kind, Confidence)
            keys["verdict"] = judged.read_verdicts(
                columns[name], self.kind, rows, to_evaluate, blank
            )
        if name := self.propensity:
            chance = judged.read_propensities(columns[name], name, rows, is_labelled, blank)
            keys |= {"propensity": chance, "weight": keys.get("weight", 1) / chance}
        return keys

    def _rows_in_use(
        self, batch: RawBatch, sides: Constant
    ) -> tuple[RowFilter, Mask, Mask, Mask | None, Mask | None]:
        """Keep the rows that count, and mark those to fit on, to evaluate and with no label.

        Those from outside are not kept. It marks the ones of them that the study ood takes.
        """
        if sides:
            to_fit, to_evaluate = (np.full(batch.rows, side) for side in sides)
            has_no_split = None
        else:
            to_fit, to_evaluate, has_no_split = self._split(batch.keys, batch.rows)
        rows = RowFilter(self.source, batch.numbers, self._data.invalid == "drop")
        rows.kept = to_fit | to_evaluate
        is_inside: Mask | bool = True
        is_outside = None
        if name := self.outside:
            is_inside = ~read_flags(batch.keys[name], name, rows, "data.ood")
            if self._needs.outside and self.is_evaluated:
                is_due = to_evaluate if has_no_split is None else to_evaluate | has_no_split
                is_outside = ~is_inside & is_due
            if is_outside is not None and self._pads_outside:
                is_outside &= ~self.kind.is_ignored(batch.keys[str(self.kind.truth_column)])
        truth, lacks_label, is_spared = self.kind.truth_column, None, self._unlisted(batch)
        if truth and self._may_lack_labels:
            lacks_label = missing(batch.keys[truth])
        if lacks_label is not None and self._needs.unlabelled:
            rows.kept |= lacks_label
            is_spared = lacks_label
        elif is_spared is not None:
            rows.ignore(is_spared)
        if has_no_split is not None and self.split_column:
            is_due = has_no_split & is_inside
            is_due = is_due if is_spared is None else is_due & ~is_spared
            rows.kept |= is_due
            rows.reject(is_due, self.split_column, "the split is null or empty.")
            to_evaluate = to_evaluate | (is_due & self.is_evaluated)
        if self.outside:
            rows.kept &= is_inside
        return rows, to_fit, to_evaluate, lacks_label, is_outside

    def _may_be_evaluated(self, batch: RawBatch) -> Mask:
        _, to_evaluate, has_no_split = self._split(batch.keys, batch.rows)
        return to_evaluate if has_no_split is None else to_evaluate | has_no_split

    def _absent_keys(self, batch: RawBatch, seen: Units) -> BatchKeys:
        """Give the rows with no prediction the role of invalid ones, unless they were not due."""
        rows, weights = RowFilter(self.source, batch.numbers, drops=True), None
        rows.kept = self._may_be_evaluated(batch)
        if self.outside and not self._needs.outside:
            rows.ignore(as_numbers(batch.keys[self.outside]) == 1)
        if name := self.kind.truth_column:
            rows.ignore(self.kind.is_ignored(batch.keys[name]))
        if name := self._data.weight:
            weights = roles.read_weights(batch.keys[name], name, rows)
        if self._needs.judged:
            weights = judged.weights_of_the_absent(self.source, batch, self.propensity, weights)
        rows.set_aside(rows.kept)
        role = roles.roles_of(rows, np.ones(batch.rows, np.bool_), None)
        models, unit = self._models_and_units(batch, seen)
        labels = np.zeros(batch.rows, np.int32)
        return BatchKeys(batch.numbers, role, labels, models, unit, weight=weights)

    def count_unlisted(self, batch: RawBatch, keys: BatchKeys) -> Units | None:
        """Count each model's rows that are ignored only as the file of labels lacks them."""
        if (unlisted := self._unlisted(batch)) is None:
            return None
        unlisted &= keys.has_role(Role.IGNORED) & self._may_be_evaluated(batch)
        return np.bincount(keys.models[unlisted], minlength=self.models.size)

    def _models_and_units(self, batch: RawBatch, seen: Units) -> tuple[Codes | None, Units | None]:
        by, source, models, unit = self._data.by, self.source, None, None
        if self.models.size > 1:
            models = self.models.find([batch.keys[name] for name in by])
        if self._ids:
            unit = self._ids(batch.keys)
            if self._finds_id or source.is_absent(batch.start):
                is_alone = units.has_no_id(batch.keys[self._id[0]])
                unit = np.where(is_alone, ~row_numbers(batch), unit) if is_alone.any() else unit
            return models, unit
        if models is not None:
            known = self._with_a_model(batch)
            unit, rows = np.zeros(batch.rows, np.int64), slice(None) if known is None else known
            unit[rows] = units.units_by_position(models[rows], seen)
        if source.rows_an_example > 1 and CLASS not in by:
            unit = (row_numbers(batch) if unit is None else unit) // source.rows_an_example
        return models, unit

    def _blank(
        self, columns: Columns, abstained: Mask | None, unanswered: Mask | None
    ) -> Mask | None:
        """Mark the rows with no answer to score. A hand-off's outcome is not its confidence's."""
        is_credited = self._needs.credits_handoffs and self.kind.has_confidence
        # Under a judge, a withheld answer with no label could not be told from no answer.
        if abstained is not None and not (is_credited or self._needs.judged):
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
        if self._needs.judged and blank is None and not self._data.prediction:
            return self._few_labels(columns, rows, np.flatnonzero(~unscored)), None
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

    def _few_labels(self, columns: Columns, rows: RowFilter, labelled: Indices) -> Codes:
        """Read the outcomes of these rows alone, which saves time where most have none."""
        labels = np.zeros(len(rows.kept), np.int32)
        if len(labelled):
            some = {name: columns[name].take(labelled) for name in self.kind.label_columns.values()}
            with rows.among(labelled) as few:
                labels[labelled] = self.kind.read_labels(some, few)
        return labels


def _either(first: Mask | None, second: Mask | None) -> Mask | None:
    return second if first is None else first if second is None else first | second


def _without(flags: Mask | None, rows: Mask) -> Mask | None:
    return None if flags is None else flags & ~rows
