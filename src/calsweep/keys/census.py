"""A pass over the key columns alone, which finds the slices and folds, and counts the rows.

So a bad key, or a job that would not fit, is refused before any prediction is decoded, and later
passes skip the partitions that have nothing for them.
"""

import functools
import threading
from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np
import numpy.typing as npt
import polars as pl

from calsweep import limits
from calsweep.config.schema import Config
from calsweep.fold import added
from calsweep.keys import Keys, Role, take
from calsweep.keys.counts import Distinct, Grouped, Largest
from calsweep.keys.reader import KeyReader
from calsweep.keys.restarts import Restarts
from calsweep.keys.slices import crossed
from calsweep.keys.splits import Method
from calsweep.keys.units import RandomFolds, identify
from calsweep.read.columns import Mask, equals, missing
from calsweep.read.source import Partition, RawBatch
from calsweep.seeds import Purpose, seed_for

Counts = npt.NDArray[np.int64]


@dataclass
class Census:
    rows: Counts  # [roles]
    last_rows: dict[int, Largest]  # by this rank's partitions' starts: [roles], or −1 for none
    by_model: dict[Role, Counts]  # of the evaluated rows, and of the fit rows
    zeros: dict[Role, Counts]  # the same, with the label 0
    # By slicing. They count evaluated and rejected rows, and have the unscored ones' slices too.
    slices: dict[int, Distinct] = field(default_factory=dict)
    fold_values: Distinct | None = None
    random_folds: RandomFolds | None = None
    sides: Grouped | None = None  # the lowest and highest split or fold of each unit
    truths: Grouped | None = None
    unknown_truths: int = 0
    remarks: dict[str, int] = field(default_factory=dict)  # see InputKind
    restarts: Restarts | None = None

    @property
    def rejected(self) -> int:
        return int(self.rows[Role.REJECTED] + self.rows[Role.REJECTED_ELSEWHERE])

    def straddlers(self) -> int:
        """Count the units that are in more than one split or fold of a model."""
        return (
            len(self.sides.frame().filter(pl.col("least") != pl.col("most"))) if self.sides else 0
        )


def take_census(reader: KeyReader, config: Config, method: Method, models: int) -> Census:
    is_evaluated, ids = reader.is_evaluated, config.data.id or []
    # Conversations that are stored turn by turn also start again.
    may_restart = len(ids) == 1 and config.data.label in reader.columns
    may_restart &= "drift" not in config.studies

    what = f"{reader.source.name}: slices by {[list(columns) for columns in config.slices]}"
    check_slices = functools.partial(_check_slices, what, models)
    check_folds = functools.partial(
        limits.enforce,
        limit=limits.FOLDS,
        what=f"{reader.source.name}, column {reader.fold_column!r}: folds",
        way_out="Use data.id to keep units whole.",
    )
    last_rows: dict[int, Largest] = {}  # no other rank needs these
    lock = threading.Lock()

    def summarise(item: tuple[int, RawBatch, Keys]) -> Census:
        start, columns, keys = item[0], item[1].keys, item[2]
        (census, last), evaluated = _count(keys, models), keys.has_role(Role.EVALUATED)
        with lock:
            added(last_rows, {start: last})
        for number, names in enumerate(config.slices if is_evaluated else [], 1):
            counts = keys.has_role(Role.EVALUATED, Role.REJECTED)
            chosen = counts | keys.has_role(Role.UNSCORED)
            by = crossed(keys, columns, names, models, reader.cuts)
            census.slices[number] = Distinct(by, chosen, counts, check_slices)
        if name := reader.fold_column:
            census.fold_values = Distinct([columns[name]], evaluated, check=check_folds)
        elif method == "folds":
            shape, seed = (models, config.split.folds), seed_for(Purpose.FOLDS, config.split.seed)
            census.random_folds = RandomFolds(
                *take((keys.model, keys.unit), evaluated), shape, seed
            )
        if config.data.id and (name or (reader.split_column and config.fits_any())):
            side = identify(columns[name]) if name else keys.role
            rows = pl.DataFrame(
                {"model": keys.model, "unit": keys.unit, "least": side, "most": side}
            )
            rows = rows.filter(keys.has_role(Role.EVALUATED, Role.FIT))
            census.sides = Grouped(rows, ["model", "unit"], pl.min("least"), pl.max("most"))
        census.remarks = reader.kind.count_remarks(columns, evaluated)
        if may_restart:
            census.restarts = Restarts(keys, columns[ids[0]], columns[config.data.label], evaluated)
        if keys.truth is not None:
            truth = columns[config.data.label]
            unknown = missing(truth) | equals(truth, config.data.ignore_label)
            census.unknown_truths = int(np.count_nonzero(unknown & evaluated))
            census.truths = Grouped(pl.DataFrame({"truth": keys.truth[evaluated]}), ["truth"])
        return census

    def batches(partition: Partition) -> Iterator[tuple[int, RawBatch, Keys]]:
        return ((partition.start, *batch) for batch in reader.read(partition, False))

    census = reader.fold_keys("the census", list(map(batches, reader.partitions)), summarise)
    census.last_rows = last_rows
    check_slices(sum(part.groups.size for part in census.slices.values()))
    return census


def _check_slices(what: str, models: int, count: int) -> None:
    way_out = "Slice by columns with fewer values, or cut numbers into ranges with slice_bins."
    limits.enforce(models + count, limits.SLICES, what, way_out)


def _count(keys: Keys, models: int) -> tuple[Census, Largest]:
    """A batch's counts, and the last row of each role."""
    rows, last = np.zeros(len(Role), np.int64), np.full(len(Role), -1)
    census = Census(rows, {}, {}, {})

    def by_model(among: Mask) -> Counts:
        if models == 1:
            return np.array([np.count_nonzero(among)])
        return np.bincount(keys.model[among], minlength=models)

    for role in list(Role)[: 1 + max(Role.FIT, keys.role.max())]:
        chosen = keys.has_role(role)
        if count := np.count_nonzero(chosen):
            rows[role], last[role] = count, keys.row[-1 - chosen[::-1].argmax()]
        if role <= Role.FIT:
            census.by_model[role] = by_model(chosen)
            census.zeros[role] = by_model(chosen & (keys.label == 0))
    return census, Largest(last)
