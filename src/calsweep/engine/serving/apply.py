"""`calsweep apply`: stream new predictions through a stored calibrator, into Parquet.

It is a job that reads no outcomes. After the plan it makes one pass, in which what a batch leaves
is its rows in the file.
"""

import dataclasses
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, Self

import pyarrow as pa

from calsweep.config import record
from calsweep.config.compose import compose_one
from calsweep.config.keys import ROLES, value_of, with_values
from calsweep.core.arrays import Indices
from calsweep.core.errors import InputError, counted, listing
from calsweep.core.monitor import Monitor
from calsweep.core.needs import Needs
from calsweep.core.settings import Config
from calsweep.data import devices
from calsweep.data.batch import Batch
from calsweep.data.keys import Role
from calsweep.data.kinds import choose_columns, choose_kind
from calsweep.data.kinds.class_columns import follow_the_file
from calsweep.data.kinds.multilabel import by_class
from calsweep.data.members import ByRow, averaged
from calsweep.data.misreading import check_reading
from calsweep.data.passes import Passes
from calsweep.data.plan import DataPlan
from calsweep.engine.inputs import Inputs
from calsweep.engine.planner import plan_reading
from calsweep.engine.serving.new_columns import Arrays, NewColumns
from calsweep.engine.serving.stored_fit import StoredFit, find_fit
from calsweep.io import storage
from calsweep.io.read import paths
from calsweep.io.read.carried import carried_settings
from calsweep.io.read.files import FileSource
from calsweep.io.read.source import BATCH_BYTES, Source
from calsweep.io.results.folder import Folder
from calsweep.io.storage.location import Location
from calsweep.io.storage.stored_settings import with_settings
from calsweep.io.storage.table_file import Output, table_writer

_FLAGS = "data.abstained", "data.unanswered"


class Applied(NamedTuple):
    fit: StoredFit
    target: Location
    rows: int
    warnings: list[str]
    columns: list[str]  # the new ones


class _Calibrated:
    """The latest batch's new columns. Adding the next batch writes them."""

    def __init__(self, write: Callable[[Arrays], None], columns: Arrays, invalid: int) -> None:
        self._write, self.columns, self.invalid = write, columns, invalid

    def __iadd__(self, later: Self) -> Self:
        self._write(self.columns)
        self.columns = later.columns
        self.invalid += later.invalid
        return self


@devices.explaining_lack_of_memory()
@devices.torch_as_it_starts()
@devices.within_the_given_cores()
def apply(
    results: str,
    path: str,
    out: Output,
    calibrator: str | None,
    source: str | None,
    overrides: Sequence[str],
) -> Applied:
    """Rewrite the predictions at `path` under a fit from the folder `results`."""
    fit = find_fit(Folder(storage.locate(results)), calibrator, source)
    config, monitor = _config(fit, overrides), Monitor()
    found = paths.find_one("PATH", path, paths.Match(path, {}))
    stored = FileSource(found, config, all_columns=True)
    target = out.parquet_file([*stored.files, storage.locate(fit.source).resolved])
    config = _in_the_fits_order(stored, fit, config)
    examples = averaged(stored, config)
    plan = _plan(examples, fit, config, monitor)
    passes, kind = Passes(plan, plan.evaluated, monitor), plan.kind
    check_reading(plan, passes, monitor)

    new = NewColumns(plan, fit)
    replaced = plan.source.scores or kind.columns
    if kind.when_unanswered:  # the replies stay beside their confidence
        replaced = [
            name for name in (*kind.columns, plan.evaluated.reader.unanswered) if name in new.names
        ]
    kept = [name for name in stored.stored_names if name not in (*replaced, config.data.members)]
    added = [_unlike(kept, name) for name in new.names]
    carried = carried_settings([path], {*ROLES, "data.members"})
    if carried and kind.answer_name:
        carried["data.prediction"] = added[-1]
    tables = stored.tables(kept, [], BATCH_BYTES)
    others = _Rows(
        _only(examples.first_members(), tables) if isinstance(examples, ByRow) else tables
    )
    answers = _Rows(stored.tables([], kind.columns, BATCH_BYTES))
    with table_writer(target, out.command, use_dictionary=kept) as write_table:

        def write(columns: Arrays) -> None:
            rows = others.take(len(columns[0])) if kept else {}
            if kind.answer_name:
                said = answers.take(len(columns[0]))
                columns.append(kind.answers([said[n].combine_chunks() for n in kind.columns]))
            columns = [*(rows[name] for name in kept), *columns]
            write_table(with_settings(pa.table(columns, names=kept + added), carried))

        def calibrate(batch: Batch) -> _Calibrated:
            return _Calibrated(write, *new.of(batch))

        total = passes.fold(list(Role), calibrate, "apply", in_order=True)
        write(total.columns)
        stored.require_unchanged()
    if total.invalid:
        monitor.warn(f"Left null: {counted(total.invalid, 'invalid prediction')}.")
    if kind.is_vector and 0 < passes.classes < (fit.classes or 0):
        monitor.warn(
            f"Rows have {passes.classes:,} classes at most, and the calibrator was fitted on "
            f"{fit.classes:,}."
        )
    return Applied(fit, target, examples.rows, monitor.warnings, added)


def _config(fit: StoredFit, overrides: Sequence[str]) -> Config:
    """Compose the fit's `data` settings, with the overrides applied."""
    config = compose_one(overrides)
    given = config.origins.given
    if others := sorted(key for key in given - {"device"} if not key.startswith("data.")):
        raise InputError(
            f"apply takes only settings under `data`, and `device`, not {listing(others)}."
        )
    chosen = given | ROLES if given & ROLES else given
    of_fit = record.settings_in(fit.config)["data"]
    stored = {key: value for key, value in of_fit.items() if f"data.{key}" not in chosen}
    data = dataclasses.replace(config.data, **stored)
    # Only the user can have given a role another column, or have had a doubt overruled.
    named = {f"data.{key}" for key in stored if stored[key] != getattr(config.data, key)}
    typed = ROLES if fit.looked_misread else ROLES & named
    origins = config.origins._replace(typed=config.origins.typed | typed)
    return dataclasses.replace(config, data=data, origins=origins)


def _in_the_fits_order(source: FileSource, fit: StoredFit, config: Config) -> Config:
    """Name the columns one by one, where a pattern would take them in this file's order."""
    role, columns = choose_columns(source, config) or ("", [])
    if config.data.classes or not follow_the_file(getattr(config.data, role, None) or [], columns):
        return config
    if fit.columns is None:
        raise InputError(
            f"{source.name}: the fit does not say in what order its classes were. List the columns "
            f"in that order, as in 'data.{role}=[{','.join(columns[:12])}]'."
        )
    if set(fit.columns) != set(columns):
        return config
    listed: dict[str, Any] = {role: fit.columns}
    return dataclasses.replace(config, data=dataclasses.replace(config.data, **listed))


def _plan(stored: Source, fit: StoredFit, config: Config, monitor: Monitor) -> DataPlan:
    """Plan to read the predictions, their flags and their models, and no other column."""
    source, by = by_class(stored, config), config.data.by
    missing = [name for name in by if name not in source.names]
    if len(fit.models) > 1 and len(by) != len(next(iter(fit.models))):
        raise InputError(
            f"data.by={by} cannot tell the {len(fit.models)} fitted models apart. Name one column "
            "for each that the fit had."
        )
    if len(fit.models) > 1 and missing:
        raise InputError(
            f"{source.name}: there is no column {listing(missing)} to tell which of the "
            f"{len(fit.models)} models' calibrators a row needs. Add it, or name it with data.by."
        )
    # The fit's flags hold for these rows too, if they have those columns or the fit had none.
    flags = {key for key in _FLAGS if value_of(config, key) in (None, *source.names)}
    settings: dict[str, Any] = dict.fromkeys(["data.id", "data.weight", "data.ood", "split.column"])
    settings["data.by"], settings["calibrators"] = [] if missing else by, ["none"]
    settings["needs"] = config.needs + Needs(predictions_only=True)
    settings["origins"] = config.origins._replace(changed=config.origins.changed | flags)
    config = with_values(config, settings)

    kind = choose_kind(source, config)
    if stored.reduction and kind.columns == [stored.reduction.column]:
        raise InputError(
            f"{source.name}: it has sketches, and apply needs every class. Write it with "
            "sketch=False, or use calsweep.calibrator where the logits are made."
        )
    fit.check(kind, source.name)
    return plan_reading(Inputs(source, None), kind, None, config, monitor)


def _unlike(taken: Sequence[str], name: str) -> str:
    return _unlike(taken, f"calibrated_{name}") if name in taken else name


def _only(rows: Indices, tables: Iterator[pa.Table]) -> Iterator[pa.Table]:
    """Keep these rows, which ascend, of a stream of tables."""
    start = 0
    for table in tables:
        first, stop = rows.searchsorted([start, start + len(table)])
        yield table.take(rows[first:stop] - start)
        start += len(table)


class _Rows:
    """Cuts a stream of tables into others of any lengths."""

    def __init__(self, tables: Iterator[pa.Table]) -> None:
        self._tables = tables
        self._left: list[pa.Table] = []

    def take(self, rows: int) -> pa.Table:
        while sum(map(len, self._left)) < rows:
            self._left.append(next(self._tables))
        table = pa.concat_tables(self._left)
        self._left = [table[rows:]]
        return table[:rows]
