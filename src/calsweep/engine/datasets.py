"""Open a job's sources for planning: choose their kind, take their census, and check their keys."""

from __future__ import annotations

import functools
from collections.abc import Sequence

import pyarrow as pa

from calsweep.core.arrays import Units
from calsweep.core.errors import InputError, TooEarlyError, counted, listing
from calsweep.core.fold import added
from calsweep.core.lazy import torch
from calsweep.core.monitor import Monitor
from calsweep.core.settings import Config
from calsweep.data.keys import Role
from calsweep.data.keys.census import Census, find_straddlers, take_census
from calsweep.data.keys.reader import KeyReader
from calsweep.data.keys.roles import only_abstains
from calsweep.data.keys.slices import Slicing
from calsweep.data.keys.splits import Sides, choose_sides, require_sides, sides_of_fit_source
from calsweep.data.kinds import InputKind, choose_kind
from calsweep.data.kinds.class_columns import class_names
from calsweep.data.kinds.confidence import Runs
from calsweep.data.passes import buffers_for
from calsweep.data.plan import Dataset
from calsweep.engine.inputs import Inputs
from calsweep.engine.match import match
from calsweep.engine.partial import Partial
from calsweep.io.read.columns import encode
from calsweep.io.read.listing import Listing
from calsweep.io.read.source import Source

_LEAST_FIT_SHARE = 0.1  # of the fit rows, once the units that are evaluated too have left them
_MANY_VALUES = 50  # of a slice column of floats, which is then rather a measurement


def open_evaluated(
    inputs: Inputs, kind: InputKind, config: Config, device: torch.device, monitor: Monitor
) -> Dataset:
    """Take the census of the evaluated source, and check what it shows."""
    if columns := kind.truth_columns & set(config.data.by):
        raise InputError(
            f"{kind.source_name}: data.by has {min(columns)!r}, which holds the truth, so a "
            f"calibrator for each value would be told the answer. Use slices={min(columns)}."
        )
    source = inputs.source
    evaluated = _open(source, kind, config, choose_sides(source, config), device, inputs.earlier)
    if not source.is_part:
        _check_sides(evaluated, config)
        evaluated = _with_units_whole(evaluated, config, device, monitor)
    if not inputs.more_may_follow:
        _check_keys(evaluated, config, monitor)
    return evaluated


def open_to_fit(
    source: Source, kind: InputKind, config: Config, device: torch.device, evaluated: Dataset
) -> Dataset:
    """Take the census of the source that split.fit_path names."""
    sides = sides_of_fit_source(source, config)
    fitted = _open(source, kind, config, sides, device, evaluated=evaluated)
    _check_sides(fitted, config)
    _check_remarks(fitted, config, Monitor())
    return fitted


def kind_of(source: Source, config: Config) -> InputKind:
    """Choose the kind of input. A log whose rows all abstain is read as runs with no confidence."""
    kind = choose_kind(source, config)
    if not source.is_part and only_abstains(source, kind, config):
        return Runs(source, [], config.data)
    if config.needs.judged and kind.has_classes:
        raise InputError(
            f"{source.name}: data.judge says whether an answer is right, and column "
            f"{kind.columns[0]!r} scores every class. Give the top class's as data.confidence."
        )
    if config.needs.credits_handoffs and kind.has_classes:
        raise InputError(
            f"{source.name}: abstention.credit_handoffs needs an outcome that says whether handing "
            "off was right, as `correct` can. A label says only what the answer was."
        )
    return kind


def slicings_of(evaluated: Dataset, config: Config) -> list[Slicing]:
    reader, census = evaluated
    models, source = reader.models.size, reader.source
    return [Slicing(0, [], models, source)] + [
        Slicing(number, columns, models, source, census.slices[number].groups, reader.cuts)
        for number, columns in enumerate(config.slices, 1)
    ]


def open_keys(source: Source, config: Config) -> tuple[Dataset, list[Slicing]]:
    """Find a source's evaluated rows and slices as its job would, with no device needed."""
    kind = kind_of(source, config)
    config = match(config, kind, None, Monitor())
    evaluated = _open(source, kind, config, choose_sides(source, config), torch.device("cpu"))
    return evaluated, slicings_of(evaluated, config)


def _open(
    source: Source,
    kind: InputKind,
    config: Config,
    sides: Sides,
    device: torch.device,
    earlier: Sequence[Partial] = (),
    evaluated: Dataset | None = None,
    held_out: Units | None = None,
) -> Dataset:
    """Take a source's census. `evaluated` is the other source, if this one is only fitted on."""
    models = evaluated and evaluated.reader.models
    buffers = buffers_for(device, source, config)
    counted = functools.reduce(added, (part.models() for part in earlier), None)
    reader = KeyReader(source, kind, config, sides, buffers, models, held_out, counted)
    census = functools.reduce(added, (part.census(reader.models) for part in earlier), None)
    return Dataset(reader, take_census(reader, config, (models or reader.models).size, census))


def is_the_same(source: Source, fit_source: Source) -> bool:
    """Whether split.fit_path has the very files of the source. It must not have only some."""
    ours, theirs = set(source.contents), set(fit_source.contents)
    if ours != theirs and ours & theirs:
        raise InputError(
            f"{source.name} and split.fit_path={fit_source.name} share a file, whose rows would be "
            "scored by a calibrator that has seen them. Keep them in folders of their own."
        )
    return ours == theirs


def _check_sides(dataset: Dataset, config: Config) -> None:
    (reader, census), sides = dataset, dataset.reader.sides
    lacks_fit = sides.fit and not census.rows[Role.FIT]
    if lacks_fit or (sides.evaluated and not census.rows[[Role.EVALUATED, Role.SHOWN]].any()):
        require_sides(reader.source, sides, config)


def _with_units_whole(
    evaluated: Dataset, config: Config, device: torch.device, monitor: Monitor
) -> Dataset:
    """Leave out of the fit the units that are evaluated too. If few rows stay, cross-fit."""
    reader, census = evaluated
    straddlers = find_straddlers(reader, census, config)
    if not len(straddlers):
        return evaluated
    source, kind, sides = reader.source, reader.kind, reader.sides
    ids = ",".join(config.data.id or [])
    parts = f"parts the rows of {counted(len(straddlers), 'unit')} of data.id={ids}"
    if reader.fold_column:
        raise InputError(
            f"{source.name}: the column {reader.fold_column!r} {parts}, so calibrators would be "
            "scored on units that they have seen. Leave split.fold_column out, for random folds of "
            "whole units."
        )
    rest = _open(source, kind, config, sides, device, held_out=straddlers)
    if (rest.census.by_model[Role.FIT] >= _LEAST_FIT_SHARE * census.by_model[Role.FIT]).all():
        monitor.warn(f"The column {sides.column!r} {parts}. They are left out of the fit.")
        return rest
    if config.origins.finds_id:
        raise InputError(
            f"{source.name}: the column {sides.column!r} {parts}, which leaves too little to fit "
            f"on. To cross-fit the evaluated rows, set data.id={ids}. Or if each split numbers its "
            f"own units, set 'data.id=[{sides.column},{ids}]'."
        )
    monitor.warn(f"The column {sides.column!r} {parts}, so the evaluated rows are cross-fitted.")
    return _open(source, kind, config, sides._replace(method="folds", fit=()), device)


def _check_remarks(dataset: Dataset, config: Config, monitor: Monitor) -> None:
    if remarks := dataset.census.remarks:
        monitor.warn(*dataset.reader.kind.remarks(remarks, "nll" in config.metrics))


def _check_keys(evaluated: Dataset, config: Config, monitor: Monitor) -> None:
    """Refuse, or warn of, what only a whole column can show."""
    (reader, census), data = evaluated, config.data
    name = reader.source.name
    if reader.source.listing:
        _say_how_joined(reader.source.listing, census, config, monitor)
    if reader.kind.when_unanswered and census.unanswered:
        _say_how_unanswered(evaluated, monitor)
    if reader.judge and census.unlabelled and not census.rows[Role.EVALUATED]:
        raise InputError(
            f"{name}: no row has a true label in {reader.kind.truth_column!r}, so nothing can "
            "correct the judge. `calsweep audit` draws rows to label, for data.labels_path."
        )
    is_waiting = reader.calendar and not reader.calendar.judges_all and not census.rejected
    if (is_waiting or census.rows[Role.SHOWN]) and not census.rows[Role.EVALUATED]:
        raise TooEarlyError(
            f"{name}: no period can be judged yet, as any with labels are within monitor.settle of "
            "the newest, or before monitor.since."
        )
    if not (rows := census.rows[Role.EVALUATED]):
        raise InputError(
            f"{name}: no rows are left to evaluate: {census.rejected:,} were dropped as invalid, "
            "and the others have data.ignore_label, no answer or outcome, a weight of 0, or "
            "another split."
        )
    if census.fold_values and census.fold_values.groups.size == 1:
        raise InputError(
            f"{name}, column {reader.fold_column!r}: cross-fitting needs two folds or more, and "
            "all rows share one."
        )
    if census.restarts and census.restarts.are_seen():
        (column,) = data.id or []
        fault = (
            f"{name}: the values of data.id={column} start again, and then have other labels. If "
            "each subject or file numbers its own, name that column too, as in "
            f"'data.id=[subject,{column}]'."
        )
        if config.needs.unit:
            raise InputError(fault)
        said = f"{fault} As it is, intervals are wider than they need be."
        if config.origins.finds_id:  # which has a warning of its own
            monitor.notes.append(said)
        else:
            monitor.warn(said)
    _check_remarks(evaluated, config, monitor)
    if data.prediction and reader.reads_outcomes and census.evaluated_zeros == rows:
        monitor.warn(
            f"Column {data.prediction!r} never equals {data.label!r}, so every row counts as wrong."
        )


def _say_how_unanswered(evaluated: Dataset, monitor: Monitor) -> None:
    (reader, census), kind = evaluated, evaluated.reader.kind
    due = census.rows[[Role.EVALUATED, Role.UNSCORED]].sum()
    said = (
        f"{census.unanswered:,} of {counted(due, 'row')} are unanswered, as any is where "
        f"{kind.when_unanswered} in {kind.columns[0]!r}."
    )
    if "confidence_pattern" in kind.settings:
        said += " If the replies word it otherwise, set data.confidence_pattern."
    if census.unanswered == due:
        raise InputError(f"{reader.source.name}: {said}")
    monitor.warn(said)


def _say_how_joined(file: Listing, census: Census, config: Config, monitor: Monitor) -> None:
    how = f"on {listing(file.key)}" if file.key else "by position"
    truth = f"Its column {file.truth!r} is the truth" if file.truth else "It gives no labels"
    monitor.notes.append(f"{file.name} is joined {how}. {truth}.")
    if census.absent:
        monitor.warn(f"{file.name} lists {counted(census.absent, 'row')} with no prediction.")
    if census.left_unlabelled:
        monitor.warn(
            f"{file.name} has no true label for {counted(census.left_unlabelled, 'row')} of its "
            "sample. Those may differ from the rest, so a gate takes them at their worst."
        )
    unlabelled = census.unlabelled + (0 if census.unlisted is None else int(census.unlisted.sum()))
    if unlabelled and not config.needs.unlabelled:
        monitor.warn(
            f"Not scored: {counted(unlabelled, 'prediction')} with no label in {file.name}."
        )


def kind_like(kind: InputKind, fit_source: Source, config: Config) -> InputKind:
    """Choose the fit source's kind, and refuse it unless it is that of the evaluated rows."""
    theirs = choose_kind(fit_source, config)
    ours = kind.class_names if kind.data.classes else class_names(kind.columns)
    others = theirs.class_names if theirs.data.classes else class_names(theirs.columns)
    if kind.name != theirs.name or ours != others:
        column = f"column {theirs.columns[0]!r}" if theirs.columns else "its content"
        raise InputError(
            f"{fit_source.name}: {column} ({theirs.name}) differs from the predictions of "
            f"{kind.source_name} ({kind.name}) in kind or in the order of its classes. Store the "
            "fit rows and the evaluated rows alike."
        )
    return theirs


def warn_of_measurements(slicings: list[Slicing], monitor: Monitor) -> None:
    for column, values in (pair for slicing in slicings for pair in slicing.values.items()):
        has_fractions = pa.types.is_floating(values.type) or pa.types.is_decimal(values.type)
        count = len(encode(values).values) if has_fractions else 0
        if count > _MANY_VALUES:
            monitor.warn(
                f"Column {column!r} has {count:,} numbers, and each is a slice of its own. For a "
                f"few ranges, set 'slice_bins={{{column}:4}}'."
            )
