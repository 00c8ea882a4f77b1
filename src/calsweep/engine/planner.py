"""Make a job's plan from its source's schema and keys, and from what its config asks for."""

from __future__ import annotations

import dataclasses
import socket
from collections.abc import Callable

from calsweep.config.complete import require_units
from calsweep.core import limits, machine
from calsweep.core.arrays import Units
from calsweep.core.errors import InputError, counted
from calsweep.core.lazy import torch
from calsweep.core.monitor import Monitor
from calsweep.core.settings import Config
from calsweep.data import devices
from calsweep.data.inputs import Inputs
from calsweep.data.keys import Role, misuse
from calsweep.data.keys.census import Census, find_straddlers, take_census
from calsweep.data.keys.reader import KeyReader
from calsweep.data.keys.roles import only_abstains
from calsweep.data.keys.slices import Slicing
from calsweep.data.keys.splits import Sides, choose_sides, require_sides, sides_of_fit_source
from calsweep.data.kinds import InputKind, Runs, choose_kind
from calsweep.data.kinds.class_columns import class_names
from calsweep.data.passes import buffers_for
from calsweep.engine import budget
from calsweep.engine import match as narrow
from calsweep.io.read.columns import texts
from calsweep.io.read.source import Source
from calsweep.stats.bootstrap import Bootstrap
from calsweep.stats.metrics import METRICS
from calsweep.stats.metrics.compute import metrics_of
from calsweep.stats.metrics.separation import ByOutcome
from calsweep.stats.plan import Dataset, Keeps, Plan, RankSite
from calsweep.stats.summary import Need
from calsweep.stats.tally.bins import Bins
from calsweep.stats.tally.classes import ClassBins
from calsweep.stats.tally.labels import Labels
from calsweep.stats.tally.means import Means
from calsweep.stats.tally.ranks import Ranking
from calsweep.studies import STUDIES

_LEAST_FIT_SHARE = 0.1  # of the fit rows, once the units that are evaluated too have left them


def make_plan(
    inputs: Inputs,
    config: Config,
    monitor: Monitor,
    known: Callable[[KeyReader], Census] | None = None,
) -> Plan:
    """`known` gives the census of rows that were counted earlier, and cannot be read again."""
    source, is_whole = inputs.source, inputs.source.earlier_rows is None
    where = source.resident, source.ranks.local_rank
    device = devices.choose_device(config.device, *where)
    if inputs.fit_source and _is_the_same(source, inputs.fit_source):
        inputs, split = (
            inputs._replace(fit_source=None),
            dataclasses.replace(config.split, fit_path=None),
        )
        config = dataclasses.replace(config, split=split)
    if is_whole:
        require_units(config)
    kind = _kind_of(source, config)
    config = narrow.to_columns(config, source, kind, monitor)
    config = narrow.to_sketches(config, kind, monitor, fit_only=False)
    needs = _needs(config, inputs.is_baseline)
    budget.require_room_for_rows(source, config, [who for who in needs if needs[who] == Need.ROWS])

    misuse.refuse_models_by_truth(kind, config)
    evaluated = _open(source, kind, config, choose_sides(source, config), device, known=known)
    if is_whole:
        _check_sides(evaluated, config)
        evaluated = _with_units_whole(evaluated, config, device, monitor)
    if is_whole or known:
        _check_keys(evaluated, config, monitor)
    if evaluated.census.without_answer:
        needs["data.abstained and data.unanswered"] = Need.ROWS
        budget.require_room_for_rows(source, config, ["data.abstained and data.unanswered"])
    fitted = evaluated if config.fits_any() else None
    if fitted and inputs.fit_source:
        fit_kind = _kind_like(kind, inputs.fit_source, config)
        config = narrow.to_sketches(config, fit_kind, monitor, fit_only=True)
        sides = sides_of_fit_source(inputs.fit_source, config)
        fitted = _open(inputs.fit_source, fit_kind, config, sides, device, evaluated)
        _check_sides(fitted, config)
        _check_remarks(fitted, config, Monitor())
    monitor.warnings += source.warnings + (
        inputs.fit_source.warnings if fitted and inputs.fit_source else []
    )
    for reader, _ in filter(None, (evaluated, fitted)):
        _vet_device(device, reader.kind)
    if config.device == "auto" and device.type == "cpu" and (why := devices.overlooked_gpu(*where)):
        monitor.warn(f"Ran on the CPU: {why}. Or set device=cpu.")

    reader, census = evaluated
    has_truth = kind.has_classes or bool(census.truths and not census.unknown_truths)
    has_truth &= not config.data.fractional
    config = narrow.to_rows(config, kind, has_truth, monitor)
    slicings = _slicings(evaluated, config)
    misuse.warn_of_measurements(slicings, monitor)
    plan = Plan(
        config,
        device,
        source.ranks.total([_site(device, source.ranks.size > 1)], "where the ranks run"),
        source.ranks.least(machine.budget_bytes(config.memory_gb), "the memory budget"),
        Bootstrap(config.bootstrap, bool(config.data.id or config.data.multilabel), device),
        reader.sides.method,
        evaluated,
        fitted,
        slicings,
        _fold_names(evaluated, config),
        has_truth,
        compares_within=config.compare.baseline is not None
        and not (inputs.baseline or inputs.is_baseline),
    )
    limits.enforce(
        sum(map(len, slicings))
        * len(plan.calibrators)
        * len(config.binning.scheme)
        * sum(config.binning.bins),
        limits.RESULT_ROWS,
        f"{reader.source.name}: rows of the table `bins`",
        "Use fewer slices, temperatures or bins.",
    )
    plan = dataclasses.replace(plan, keeps=_keeps(plan, max(needs.values(), default=Need.SUMS)))
    budget.require_room_for_sums(plan)
    for name in config.studies if is_whole else ():
        STUDIES[name].check(plan)
    return plan


def open_keys(source: Source, config: Config) -> tuple[Dataset, list[Slicing]]:
    """A source's evaluated rows and slices as its job would have them, with no device needed."""
    kind = _kind_of(source, config)
    config = narrow.to_columns(config, source, kind, Monitor())
    evaluated = _open(source, kind, config, choose_sides(source, config), torch.device("cpu"))
    return evaluated, _slicings(evaluated, config)


def _kind_of(source: Source, config: Config) -> InputKind:
    kind = choose_kind(source, config)
    if source.earlier_rows is None and only_abstains(source, kind, config):
        return Runs(source, [], config.data)
    if config.credits_handoffs and kind.has_classes:
        raise InputError(
            f"{source.name}: abstention.credit_handoffs needs an outcome that says whether handing "
            "off was right, as `correct` can. A label says only what the answer was."
        )
    return kind


def _slicings(evaluated: Dataset, config: Config) -> list[Slicing]:
    reader, census = evaluated
    models, source = reader.models.size, reader.source
    return [Slicing(0, [], models, source)] + [
        Slicing(number, columns, models, source, census.slices[number].groups, reader.cuts)
        for number, columns in enumerate(config.slices, 1)
    ]


def _site(device: torch.device, among_others: bool) -> RankSite:
    name = devices.on_its_machine(device) if among_others else str(device)
    return RankSite(socket.gethostname(), name, torch.get_num_threads())


def need_of(config: Config) -> Need:
    return max(_needs(config, False).values(), default=Need.SUMS)


def _needs(config: Config, is_baseline: bool) -> dict[str, Need]:
    """What each part of the job needs, by words that name it."""
    needs = {name: METRICS[name].tally.need for name in config.metrics if name in METRICS}
    needs |= {f"the study {name}": STUDIES[name].need for name in config.studies}
    if "mass" in config.binning.scheme:
        needs["binning.scheme=mass"] = Need.LEVELS
    if config.compare.baseline is not None and not is_baseline:
        needs["compare.baseline"] = Need.ROWS  # to pair units
    if config.bootstrap.buckets is None and config.bootstrap.resamples:
        needs["bootstrap.buckets=null"] = Need.ROWS  # the gate may ask for more draws of each unit
    if config.data.fractional and Need.LEVELS in needs.values():
        needs["data.fractional"] = Need.ROWS  # levels are merged by their outcome
    return needs


def _keeps(plan: Plan, need: Need) -> Keeps:
    config, studies = plan.config, [STUDIES[name] for name in plan.config.studies]
    of_slices, of_wholes = (
        {m.tally for m in metrics_of(plan, whole).values()} for whole in (False, True)
    )
    keeps = Keeps(class_sums=ClassBins in of_slices)
    for calibrator in plan.scored_calibrators:
        keeps.sums["means", calibrator] = Means.SUMMED
        if plan.widths(calibrator):
            keeps.sums["bins", calibrator] = Bins.summed(plan, calibrator)
        if ByOutcome in of_wholes:
            only_wholes = ByOutcome not in of_slices
            keeps.sums[ByOutcome.NAME, calibrator] = ByOutcome.SUMMED._replace(
                only_wholes=only_wholes
            )
        for study in studies:
            keeps.sums.update({(name, calibrator): sums for name, sums in study.sums(plan).items()})
    for tally in (tally for tally in of_wholes if issubclass(tally, Labels)):
        keeps.sums[tally.name, None] = tally.summed(plan)._replace(
            only_wholes=tally not in of_slices
        )
    has_levels = (
        plan.mass_counts or any(kind.need for kind in of_slices) or any(s.need for s in studies)
    )
    by_fold = bool(plan.fold_names) and any(issubclass(tally, Ranking) for tally in of_slices)
    merged = budget.level_limits(plan, by_fold) if need == Need.LEVELS else None
    return dataclasses.replace(
        keeps,
        levels=bool(has_levels),
        merged=merged,
        ranks_by_fold=by_fold,
        rows=need > Need.SUMS and not merged,
        columns=tuple(
            dict.fromkeys(name for s in studies for name in s.columns_read(plan.source, config))
        ),
        notes=tuple(study.annotate for study in studies),
        unlabelled=tuple({role for study in studies for role in study.unlabelled}),
        fit_rows=config.keeps_fit_rows and plan.method != "folds",
    )


def _open(
    source: Source,
    kind: InputKind,
    config: Config,
    sides: Sides,
    device: torch.device,
    evaluated: Dataset | None = None,
    known: Callable[[KeyReader], Census] | None = None,
    held_out: Units | None = None,
) -> Dataset:
    """`evaluated` is the other source, if this one is only fitted on."""
    models = evaluated and evaluated.reader.models
    buffers = buffers_for(device, source.resident, config)
    reader = KeyReader(source, kind, config, sides, buffers, models, held_out)
    size = (models or reader.models).size
    return Dataset(reader, known(reader) if known else take_census(reader, config, size))


def _is_the_same(source: Source, fit_source: Source) -> bool:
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
    if lacks_fit or (sides.evaluated and not census.rows[Role.EVALUATED]):
        require_sides(reader.source, sides, config)


def _with_units_whole(
    evaluated: Dataset, config: Config, device: torch.device, monitor: Monitor
) -> Dataset:
    """Leave out of the fit the units that are evaluated too. If few rows stay, cross-fit."""
    reader, census = evaluated
    if not len(straddlers := find_straddlers(reader, census, config)):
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
    left, before = (each.by_model[Role.FIT] for each in (rest.census, census))
    if (left >= _LEAST_FIT_SHARE * before).all():
        monitor.warn(f"The column {sides.column!r} {parts}. They are left out of the fit.")
        return rest
    if config.finds_id:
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
    """What only a whole column can show."""
    (reader, census), data = evaluated, config.data
    name = reader.source.name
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
        if config.needs_units:
            raise InputError(fault)
        said = f"{fault} As it is, intervals are wider than they need be."
        if config.finds_id:  # which has a warning of its own
            monitor.notes.append(said)
        else:
            monitor.warn(said)
    _check_remarks(evaluated, config, monitor)
    if data.prediction and census.zeros[Role.EVALUATED].sum() == rows:
        monitor.warn(
            f"Column {data.prediction!r} never equals {data.label!r}, so every row counts as wrong."
        )


def _kind_like(kind: InputKind, fit_source: Source, config: Config) -> InputKind:
    theirs = choose_kind(fit_source, config)
    ours, others = (
        (one.name, one.class_names if one.data.classes else class_names(one.columns))
        for one in (kind, theirs)
    )
    if ours != others:
        column = f"column {theirs.columns[0]!r}" if theirs.columns else "its content"
        raise InputError(
            f"{fit_source.name}: {column} ({theirs.name}) differs from the predictions of "
            f"{kind.source_name} ({kind.name}) in kind or in the order of its classes. Store the "
            "fit rows and the evaluated rows alike."
        )
    return theirs


def _fold_names(evaluated: Dataset, config: Config) -> list[str]:
    if folds := evaluated.census.fold_values:
        return list(texts(folds.groups.values[0]).to_pylist())
    return list(map(str, range(config.split.folds))) if evaluated.census.random_folds else []


def _vet_device(device: torch.device, kind: InputKind) -> None:
    if device.type == "cuda":
        from calsweep.kernels.check import require_sound

        require_sound(device, kind.dtype, kind.classes)
