"""Make a job's plan from its source's schema and keys, and from what its config asks for."""

from __future__ import annotations

import dataclasses
import socket
from collections.abc import Callable

from calsweep import budget, devices, limits, machine
from calsweep.bootstrap import Bootstrap
from calsweep.config import narrow
from calsweep.config.schema import Config
from calsweep.errors import InputError, counted
from calsweep.inputs import Inputs
from calsweep.keys import Role, misuse
from calsweep.keys.census import Census, count_straddlers, take_census
from calsweep.keys.reader import KeyReader
from calsweep.keys.roles import only_abstains
from calsweep.keys.slices import Slicing
from calsweep.keys.splits import Method, choose_method, require_sides, sides_as_floats
from calsweep.kinds import InputKind, Runs, choose_kind
from calsweep.lazy import torch
from calsweep.metrics import METRICS
from calsweep.metrics.compute import metrics_of
from calsweep.metrics.separation import ByOutcome
from calsweep.monitor import Monitor
from calsweep.passes import buffers_for
from calsweep.plan import Dataset, Keeps, Plan, RankSite
from calsweep.read.columns import texts
from calsweep.read.source import Source
from calsweep.read.spellings import lost_zeros
from calsweep.studies import STUDIES
from calsweep.summary import Need
from calsweep.tally.bins import Bins
from calsweep.tally.classes import ClassBins
from calsweep.tally.labels import Labels
from calsweep.tally.means import Means
from calsweep.tally.ranks import Ranking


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
    kind = choose_kind(source, config)
    if is_whole and only_abstains(source, kind, config):
        kind = Runs(source, [], config.data)
    config = narrow.to_columns(config, source, kind, monitor)
    config = narrow.to_sketches(config, kind, monitor, fit_only=False)
    needs = _needs(config, inputs.is_baseline)
    budget.require_room_for_rows(source, config, [who for who in needs if needs[who] == Need.ROWS])

    method = choose_method(source, config, monitor)
    evaluated = _open(source, kind, config, method, device, known=known)
    if is_whole:
        _check_sides(evaluated, config, monitor)
    if is_whole or known:
        _check_keys(evaluated, config, monitor)
    fitted = evaluated if config.fits_any() else None
    if fitted and inputs.fit_source:
        fit_kind = _kind_like(kind, inputs.fit_source, config)
        config = narrow.to_sketches(config, fit_kind, monitor, fit_only=True)
        fitted = _open(inputs.fit_source, fit_kind, config, method, device, evaluated)
    monitor.warnings += source.warnings + (
        inputs.fit_source.warnings if fitted and inputs.fit_source else []
    )
    for reader, _ in filter(None, (evaluated, fitted)):
        _vet_device(device, reader.kind)
    if config.device == "auto" and device.type == "cpu" and (why := devices.overlooked_gpu(*where)):
        monitor.warn(f"Ran on the CPU: {why}. Or set device=cpu.")

    (reader, census), models = evaluated, evaluated.reader.models.size
    has_truth = kind.has_classes or bool(census.truths and not census.unknown_truths)
    has_truth &= not config.data.fractional
    config = narrow.to_rows(config, kind, has_truth, monitor)
    slicings = [Slicing(0, [], models, source)] + [
        Slicing(number, columns, models, source, census.slices[number].groups, reader.cuts)
        for number, columns in enumerate(config.slices, 1)
    ]
    misuse.warn_of_measurements(slicings, monitor)
    misuse.warn_of_grouping_by_truth(kind, config, monitor)
    misuse.warn_of_unread_abstentions(reader, config, monitor)
    plan = Plan(
        config,
        device,
        source.ranks.total([_site(device, source.ranks.size > 1)], "where the ranks run"),
        source.ranks.least(machine.budget_bytes(config.memory_gb), "the memory budget"),
        Bootstrap(config.bootstrap, bool(config.data.id or config.data.multilabel), device),
        method,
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
    method: Method,
    device: torch.device,
    evaluated: Dataset | None = None,
    known: Callable[[KeyReader], Census] | None = None,
) -> Dataset:
    """`evaluated` is the other source, if this one is only fitted on."""
    models = evaluated and evaluated.reader.models
    buffers = buffers_for(device, source.resident, config)
    reader = KeyReader(source, kind, config, method, buffers, models)
    size = (models or reader.models).size
    return Dataset(reader, known(reader) if known else take_census(reader, config, method, size))


def _check_sides(evaluated: Dataset, config: Config, monitor: Monitor) -> None:
    (reader, census), numbers = evaluated, sides_as_floats(config.split)
    if reader.split_column and (numbers or not census.rows[: 1 + config.fits_any()].all()):
        values = reader.distinct(reader.split_column).groups.values[0]
        require_sides(values, config, reader.source.name)
        for key, number in numbers.items():
            monitor.warn(*lost_zeros(key, number, texts(values).to_pylist()))


def _check_keys(evaluated: Dataset, config: Config, monitor: Monitor) -> None:
    """What only a whole column can show."""
    (reader, census), data = evaluated, config.data
    name = reader.source.name
    if not (rows := census.rows[Role.EVALUATED]):
        raise InputError(
            f"{name}: no rows are left to evaluate: {census.rejected:,} were dropped as invalid, "
            "and the others have data.ignore_label, no outcome, a weight of 0 or another split."
        )
    if census.fold_values and census.fold_values.groups.size == 1:
        raise InputError(
            f"{name}, column {reader.fold_column!r}: cross-fitting needs two folds or more, and "
            "all rows share one."
        )
    if count := count_straddlers(reader, census, config):
        monitor.warn(
            f"The column {reader.fold_column or reader.split_column!r} parts the rows of "
            f"{counted(count, 'unit')} of data.id, so calibrators have seen units that they are "
            "scored on, which flatters them."
        )
    if census.restarts and census.restarts.are_seen():
        (column,) = data.id or []
        monitor.warn(
            f"The values of data.id={column} start again, and then have other labels. If each "
            f"subject or file numbers its own, name that column too, as in "
            f"'data.id=[subject,{column}]'. As it is, rows that share a number are one unit."
        )
    if census.remarks:
        for remark in reader.kind.remarks(census.remarks, "nll" in config.metrics):
            monitor.warn(remark)
    if data.prediction and census.zeros[Role.EVALUATED].sum() == rows:
        monitor.warn(
            f"Column {data.prediction!r} never equals {data.label!r}, so every row counts as wrong."
        )


def _kind_like(kind: InputKind, fit_source: Source, config: Config) -> InputKind:
    theirs = choose_kind(fit_source, config)
    if (theirs.name, theirs.class_names) != (kind.name, kind.class_names):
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
