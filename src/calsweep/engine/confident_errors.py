"""The table `confident_errors`: where each model was surest, and wrong."""

import operator
from collections.abc import Callable, Iterator, Sequence
from functools import partial

import pyarrow as pa

from calsweep.core.needs import CONFIDENCE, WHOLE_OUTCOMES
from calsweep.core.settings import Config
from calsweep.data.keys.find_id import candidates
from calsweep.data.keys.slices import joined
from calsweep.data.kinds.multilabel import CLASS
from calsweep.io.read.columns import decoded, texts
from calsweep.io.read.source import Partition, RawBatch
from calsweep.io.results.tables import JobTables
from calsweep.kernels import errors
from calsweep.stats.plan import Plan
from calsweep.stats.summary import Summary

ByModel = dict[int, list[errors.Error]]
Ids = dict[int, str | None]  # by the row's number in the source


def errors_to_keep(plan: Plan) -> int:
    """Count the errors to keep of each model. A loop has no rows to go back to."""
    has_errors = {CONFIDENCE, WHOLE_OUTCOMES} <= set(plan.kind.offers) and not plan.is_fractional
    is_lasting = not plan.source.is_part and plan.source.rows <= errors.LAST_ROW
    return plan.confident_errors if has_errors and is_lasting else 0


def find_errors(plan: Plan, config: Config, summary: Summary | None) -> tuple[ByModel, Ids]:
    """Decode the first rank's errors, and read their ids. All ranks must call it."""
    found: ByModel = {}
    for model, keys in enumerate(summary.errors.keys if summary and summary.errors else ()):
        if not plan.evaluated.reader.gives_no_confidence[model]:
            found[model] = list(map(errors.decode, keys[keys != errors.NO_ERROR].tolist()))
    # An id that no rows share is not taken for data.id, but names a row all the same.
    names = plan.ids or (candidates(plan.source, config)[:1] if config.origins.finds_id else [])
    names = list(dict.fromkeys([*names, CLASS])) if config.data.multilabel else names
    if not (names and errors_to_keep(plan)):
        return found, {}
    rows = [error.row for own in found.values() for error in own]
    return found, _ids_of(plan, names, sorted(plan.source.ranks.total(rows, "the errors")))


def _ids_of(plan: Plan, names: list[str], rows: Sequence[int]) -> Ids:
    reader = plan.evaluated.reader

    def of_batch(batch: RawBatch, wanted: Sequence[int]) -> Ids:
        places = pa.array([row - batch.start for row in wanted])
        columns = (texts(decoded(batch.keys[name].take(places))).to_pylist() for name in names)
        return dict(zip(wanted, map(joined, zip(*columns, strict=True)), strict=True))

    def steps(partition: Partition) -> Iterator[Callable[[], Ids]]:
        own = [row for row in rows if partition.start <= row < partition.stop]
        for batch in partition.read(names, False) if own else ():
            if wanted := [row for row in own if row in batch.numbers]:
                yield partial(of_batch, batch, wanted)
            if own[-1] < batch.numbers.stop:
                return

    partitions = list(map(steps, reader.partitions))
    return reader.fold_keys("the errors' ids", partitions, operator.call, everywhere=False) or {}


def add_errors(tables: JobTables, plan: Plan, found: ByModel, ids: Ids) -> None:
    for model, own in found.items():
        for row, confidence in own:
            file, number = plan.source.locate(row)
            tables.own("confident_errors").add(
                model=model,
                error_file=file,
                error_row=number,
                unit=ids.get(row),
                confidence=confidence,
            )
