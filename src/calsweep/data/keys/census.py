"""A look at the key columns alone, which finds the slices and folds, and counts the rows.

So a bad key, or a job that would not fit, is refused before any prediction is decoded, and later
passes skip the partitions that have nothing for them. Where a file's footer can tell, nothing is
decoded for it. What is decoded is kept for those passes, if it fits.
"""

import functools
import itertools
import operator
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

import numpy as np
import numpy.typing as npt

from calsweep.core import limits, machine
from calsweep.core.arrays import Mask, Units, as_index, take
from calsweep.core.fold import added
from calsweep.core.seeds import Purpose, seed_for
from calsweep.core.settings import Config
from calsweep.data.keys import BatchKeys, Role, judged
from calsweep.data.keys.counts import Distinct, Largest
from calsweep.data.keys.judged import GRADED
from calsweep.data.keys.pairs import Paired, Pairs, run_starts, sum_over_units
from calsweep.data.keys.reader import KeyReader, Told
from calsweep.data.keys.slices import crossed
from calsweep.data.keys.times import count_periods
from calsweep.data.keys.units import RandomFolds, Restarts, identify, with_models
from calsweep.io.read.columns import equals, missing
from calsweep.io.read.source import Partition, RawBatch, Source

Counts = npt.NDArray[np.int64]

_FOLD_ROWS = 1 << 13  # so many rows leave one of 100 folds empty with a chance of 1e-34


@dataclass
class Census:
    """What a source's key columns show. Those of batches add up."""

    rows: Counts  # [roles]
    last_rows: dict[int, Largest]  # by this rank's partitions' starts: [roles], or −1 for none
    by_model: dict[Role, Counts]  # of the evaluated rows, and of the fit rows
    zeros: dict[Role, Counts]  # the same, with the label 0: at least 1 if there are any
    # By slicing. They count evaluated and rejected rows, and have the unscored ones' slices too.
    slices: dict[int, Distinct] = field(default_factory=dict)
    fold_values: Distinct | None = None
    periods: dict[int, int] = field(default_factory=dict)  # the rows of each, judged or shown
    random_folds: RandomFolds | None = None
    weights: Largest | None = None  # minus the least, and the greatest
    # Under data.id, each batch's first and last unit, or None unless they rise from row to row.
    rising: list[tuple[int, int] | None] = field(default_factory=list)
    unknown_truths: int = 0
    without_answer: int = 0  # rows that abstained or went unanswered, of those that are due
    unanswered: int = 0  # those of them that did not abstain
    unlabelled: int = 0  # rows that were due and have an answer, but no label
    left_unlabelled: int = 0  # those of them that are in the sample behind a judge
    right_abstentions: int = 0  # with the outcome 1, which may be a hand-off's
    remarks: dict[str, int] = field(default_factory=dict)  # see InputKind
    restarts: Restarts | None = None
    absent: int = 0  # of the rejected rows, those that a file of labels lists, with no prediction
    unlisted: Counts | None = None  # by model: the predictions that it does not list
    repeats: Largest | None = None  # [2, models]: see `_repeats`
    earlier_zeros: int = 0  # evaluated rows with the label 0 that have been summarised already
    earlier_classes: Largest | None = None  # of the longest of those rows

    @property
    def evaluated_zeros(self) -> int:
        return int(self.zeros[Role.EVALUATED].sum()) + self.earlier_zeros

    @property
    def rejected(self) -> int:
        return int(self.rows[Role.REJECTED] + self.rows[Role.REJECTED_ELSEWHERE]) - self.absent

    @property
    def weight_range(self) -> tuple[float, float]:
        least, greatest = self.weights.values.tolist() if self.weights else (-1, 1)
        return -least, greatest

    @property
    def most_repeats(self) -> Counts | None:
        """The most predictions that each model has for a row of the file of labels, if several."""
        return self.repeats.values[0] if self.repeats else None

    @property
    def has_uneven_repeats(self) -> bool:
        return bool(self.repeats and (self.repeats.values.sum(axis=0) > 0).any())

    @property
    def has_distinct_units(self) -> bool:
        """Whether the order of data.id shows that no two rows share a unit."""
        spans = sorted(span for span in self.rising if span)
        are_apart = all(last < first for (_, last), (first, _) in itertools.pairwise(spans))
        return are_apart and len(spans) == len(self.rising)


def take_census(reader: KeyReader, config: Config, models: int, earlier: Census | None) -> Census:
    """Count the reader's keys, and add those of this rank's rows that were summarised `earlier`."""
    method = reader.sides.method
    is_evaluated, ids = reader.is_evaluated, config.data.id or []
    may_restart = len(ids) == 1 and config.data.label in reader.columns
    may_restart &= not config.needs.ids_may_restart
    owes_all = is_evaluated and config.data.due == "all"
    last_rows: dict[int, Largest] = {}  # no other rank needs these
    lock = threading.Lock()

    check_slices = functools.partial(_check_slices, reader.source.name, config.slices, models)
    check_folds = functools.partial(_check_folds, reader.source.name, reader.fold_column)

    def random_folds(keys: BatchKeys, evaluated: Mask) -> RandomFolds:
        """Deal units into folds: only a single model's first rows, if those fill every fold."""
        shape, seed = (models, config.split.folds), seed_for(Purpose.FOLDS, config.split.seed)
        for rows in (slice(_FOLD_ROWS if models == 1 else None), slice(None)):
            some = keys[rows]
            folds = RandomFolds(*take((some.models, some.units), evaluated[rows]), shape, seed)
            if folds.is_hash and evaluated[rows].any():
                break
        return folds

    def of_told(partition: Partition, told: Told) -> Census:
        rows, last = np.zeros(len(Role), np.int64), np.full(len(Role), -1)
        rows[told.role], last[told.role] = partition.stop - partition.start, partition.stop - 1
        last_rows[partition.start] = Largest(last)
        by_model = {role: rows[role : role + 1].copy() for role in (Role.EVALUATED, Role.FIT)}
        zeros = {role: count.clip(0, int(told.has_zero)) for role, count in by_model.items()}
        census = Census(rows, {}, by_model, zeros)
        if method == "folds":
            numbers = range(partition.start, partition.stop)[:_FOLD_ROWS]
            keys = BatchKeys(numbers, told.role, np.zeros(len(numbers), np.int32))
            census.random_folds = random_folds(keys, keys.has_role(Role.EVALUATED))
        return census

    def of_batch(start: int, batch: RawBatch, keys: BatchKeys) -> Census:
        (census, last), columns = _count(keys, models), batch.keys
        census.absent = int(census.rows[Role.REJECTED]) * reader.source.is_absent(start)
        census.unlisted = reader.count_unlisted(batch, keys)
        if (is_left := judged.left_unlabelled(reader.source, keys)) is not None:
            census.left_unlabelled = int(is_left.sum())
        census.repeats = _repeats(reader.source, keys, models) if owes_all else None
        evaluated = keys.has_role(Role.EVALUATED)
        with lock:
            added(last_rows, {start: last})
        for number, names in enumerate(reader.slicings, 1):
            counts = keys.has_role(Role.EVALUATED, Role.REJECTED)
            chosen = counts | keys.has_role(Role.UNSCORED, Role.SHOWN, Role.OUTSIDE)
            by = crossed(keys, columns, names, models, reader.cuts)
            census.slices[number] = Distinct(by, chosen, counts, check_slices)
        if keys.period is not None:
            has_figures = keys.has_role(Role.EVALUATED, Role.SHOWN)
            census.periods = count_periods(keys.period[as_index(has_figures)])
        if name := reader.fold_column:
            census.fold_values = Distinct([columns[name]], evaluated, check=check_folds)
        elif method == "folds":
            census.random_folds = random_folds(keys, evaluated)
        if keys.weight is not None:
            weights = take(keys.weight, keys.has_role(Role.EVALUATED, Role.FIT, Role.SHOWN))
            if reader.judge and (own := keys.own_weight) is not None:
                weights = np.append(weights, own[keys.has_role(*GRADED)])
            if len(weights):
                census.weights = Largest(np.array([-weights.min(), weights.max()]))
        if ids:
            units = keys.units
            rises = (units[1:] > units[:-1]).all()
            census.rising = [(int(units[0]), int(units[-1])) if rises else None]
        used = evaluated if is_evaluated else keys.has_role(Role.FIT)
        census.remarks = reader.kind.count_remarks(columns, used) if reader.reads_outcomes else {}
        is_due = evaluated | keys.has_role(Role.UNSCORED)
        if keys.abstained is not None or keys.unanswered is not None:
            census.without_answer = int(np.count_nonzero(is_due & ~keys.has_answer))
            abstained = 0 if keys.abstained is None else np.count_nonzero(is_due & keys.abstained)
            census.unanswered = census.without_answer - int(abstained)
        if (is_unscored := keys.has_role(Role.UNSCORED)).any():
            census.unlabelled = int(np.count_nonzero(is_unscored & keys.has_answer))
        if keys.abstained is not None and not reader.kind.has_classes:
            census.right_abstentions = int(keys.labels[keys.abstained & is_due].sum())
        if may_restart:
            census.restarts = Restarts.of(
                keys, columns[ids[0]], columns[config.data.label], evaluated
            )
        if keys.truth is not None:
            truth = columns[config.data.label]
            unknown = missing(truth) | equals(truth, config.data.ignore_label)
            census.unknown_truths = int(np.count_nonzero(unknown & evaluated))
        return census

    def steps(partition: Partition) -> Iterator[Callable[[], Census]]:
        if told := reader.told_by_bounds(partition):
            yield functools.partial(of_told, partition, told)
            return
        for batch, keys in reader.read_and_keep(partition):
            yield functools.partial(of_batch, partition.start, batch, keys)

    partitions = list(map(steps, reader.partitions))
    decoded = itertools.filterfalse(reader.told_by_bounds, reader.partitions)
    census = reader.fold_keys(
        "the census", partitions, operator.call, earlier=earlier, decoded=decoded
    )
    census.last_rows = last_rows
    check_folds(census.fold_values.groups.size if census.fold_values else 0)
    check_slices(sum(part.groups.size for part in census.slices.values()))
    return census


def find_straddlers(reader: KeyReader, census: Census, config: Config) -> Units:
    """Find the units of data.id in several splits or folds of a model, hashed by `with_models`."""
    has_sides = reader.fold_column or reader.sides.fit
    if not (config.data.id and has_sides) or census.has_distinct_units:
        return np.empty(0, np.int64)
    room = machine.budget_bytes(config.memory_gb) // 4

    def collect(parts: range) -> dict[int, Pairs] | None:
        def of_batch(batch: tuple[RawBatch, BatchKeys]) -> dict[int, Pairs]:
            raw, keys = batch
            name = reader.fold_column
            side = identify(raw.keys[name]) if name else keys.has_role(Role.FIT)
            is_used = keys.has_role(Role.EVALUATED, Role.FIT)
            rows = take(Paired(keys.units, keys.model, side), is_used)
            return {0: Pairs(take(rows, run_starts(*rows)), parts, room)}

        partitions = [reader.read(partition, False) for partition in reader.partitions]
        return reader.fold_keys("the units' sides", partitions, of_batch, everywhere=False)

    def of_part(_: int, rows: Paired) -> list[Units]:
        differs = rows.value != rows.value[rows.firsts()]
        return [np.unique(with_models(rows.unit, rows.code)[differs])]

    ranks = reader.source.ranks
    found = ranks.total(sum_over_units(collect, of_part, ranks).get(0) or [], "the straddlers")
    return np.concatenate([np.empty(0, np.int64), *found])


def _check_slices(source: str, slices: list[list[str]], models: int, count: int) -> None:
    way_out = "Slice by columns with fewer values, or cut numbers into ranges with slice_bins."
    limits.enforce(models + count, limits.SLICES, f"{source}: slices by {slices}", way_out)


def _check_folds(source: str, column: str | None, count: int) -> None:
    what = f"{source}, column {column!r}: folds"
    limits.enforce(count, limits.FOLDS, what, "Use data.id to keep units whole.")


def _count(keys: BatchKeys, models: int) -> tuple[Census, Largest]:
    """Count a batch's rows by role and model, and find the last row of each role."""
    rows, last = np.zeros(len(Role), np.int64), np.full(len(Role), -1)
    census = Census(rows, {}, {}, {})

    def by_model(among: Mask) -> Counts:
        if models == 1:
            return np.array([np.count_nonzero(among)])
        return np.bincount(keys.models[among], minlength=models)

    for role in list(Role)[: 1 + max(Role.FIT, int(np.max(keys.role)))]:
        chosen = keys.has_role(role)
        if count := np.count_nonzero(chosen):
            rows[role], last[role] = count, keys.rows[-1 - int(chosen[::-1].argmax())]
        if role <= Role.FIT:
            census.by_model[role] = by_model(chosen)
            census.zeros[role] = by_model(chosen & (keys.labels == 0))
    return census, Largest(last)


def _repeats(source: Source, keys: BatchKeys, models: int) -> Largest | None:
    """Find each model's most repeats of a row that was due, and minus its fewest."""
    if not (source.listing and source.listing.has_repeats) or source.is_absent(keys.rows[0]):
        return None
    is_due = keys.has_role(Role.EVALUATED, Role.UNSCORED, Role.REJECTED)
    repeats = source.listing.repeats_of(keys.numbers)[is_due].clip(1)
    ends = np.array([[1], [-source.rows]]).repeat(models, axis=1)
    for end, values in zip(ends, (repeats, -repeats), strict=True):
        np.maximum.at(end, keys.models[is_due], values)
    return Largest(ends)
