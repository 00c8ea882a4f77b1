"""Make a job's plan from its sources' schemas and keys, and from what its config asks for."""

from __future__ import annotations

import dataclasses
import itertools
import socket
from collections.abc import Sequence
from typing import Any

from calsweep.config.complete import require_units
from calsweep.config.keys import with_values
from calsweep.config.relevant import idle_keys
from calsweep.core import machine
from calsweep.core.lazy import torch
from calsweep.core.monitor import Monitor
from calsweep.core.needs import QUANTILES, Keep
from calsweep.core.settings import Config, named_by
from calsweep.data import devices
from calsweep.data.keys.census import Census
from calsweep.data.kinds import InputKind
from calsweep.data.plan import DataPlan, Dataset
from calsweep.engine import budget, datasets
from calsweep.engine.inputs import Inputs
from calsweep.engine.match import match, without_true_class
from calsweep.gate.rules import Gate
from calsweep.io.read.columns import texts
from calsweep.io.read.source import Source
from calsweep.stats.bootstrap import Bootstrap
from calsweep.stats.judged.metrics import CORRECTED, OF_THE_JUDGE
from calsweep.stats.metrics import METRICS, metrics_with
from calsweep.stats.metrics.attempts import ACCURACY_OF_ATTEMPTS
from calsweep.stats.metrics.compute import statistics_of
from calsweep.stats.metrics.estimate import Metric
from calsweep.stats.metrics.means import Means
from calsweep.stats.metrics.own import own_metrics
from calsweep.stats.metrics.ranking import Ranking
from calsweep.stats.periods import Periods
from calsweep.stats.plan import Keeps, Plan, RankSite
from calsweep.stats.statistics.bins import Bins
from calsweep.stats.statistics.levels import Levels
from calsweep.stats.statistics.statistic import Statistic
from calsweep.stats.summary.rows import Calibrator, SumsKey
from calsweep.stats.summary.sums import Cells
from calsweep.studies import STUDIES, needs_by_study, traits_with


def make_plan(inputs: Inputs, config: Config, monitor: Monitor) -> Plan:
    """Settle all that comes before the predictions. This is the last stage that sees the config."""
    source, ranks = inputs.source, inputs.source.ranks
    if inputs.fit_source and datasets.is_the_same(source, inputs.fit_source):
        inputs = inputs._replace(fit_source=None)
        config = with_values(config, {"split.fit_path": None})
    if not inputs.more_may_follow:
        require_units(config)

    for key, studies in idle_keys(config).items():
        monitor.warn(f"{key} has no effect without studies={' or '.join(studies)}.")
    kind = datasets.kind_of(source, config)
    fit_kind = None
    if inputs.fit_source and kind.can_be_calibrated:
        fit_kind = datasets.kind_like(kind, inputs.fit_source, config)
    config = match(config, kind, fit_kind, monitor)
    keeps = _keeps_by_asker(config, inputs.is_baseline)
    budget.require_room_for_rows(source, config, keeps)

    reading = plan_reading(inputs, kind, fit_kind, config, monitor)
    if source.members > 1:
        form = "probabilities" if kind.is_vector else "binary scores"
        monitor.notes.append(f"Each prediction is the mean of {source.members:,} members' {form}.")
    reader, census = reading.evaluated
    is_open = inputs.more_may_follow and not inputs.earlier  # any later row may set a flag
    has_flags = reader.abstained or reader.unanswered or kind.when_unanswered
    if census.without_answer or (is_open and has_flags):
        keeps["data.abstained and data.unanswered"] = Keep.ROWS
        budget.require_room_for_rows(source, config, keeps)
    has_true_classes = reader.true_classes is not None and not census.unknown_truths
    knows_truth = kind.has_classes or has_true_classes
    metrics = config.metrics if knows_truth else without_true_class(config, kind, monitor)
    is_clustered = bool(config.data.id or config.data.multilabel)
    bootstrap = Bootstrap(config.bootstrap, is_clustered, reading.device)
    has_truth = knows_truth and not config.data.fractional
    is_compared = config.compare.baseline is not None
    if config.origins.lacks_units:
        bootstrap = bootstrap.without_draws()
    plan = Plan(
        **vars(reading),
        sites=ranks.total([_site(reading.device, ranks.size > 1)], "where the ranks run"),
        bootstrap=bootstrap,
        binning=config.binning,
        calibrators=_calibrators(config),
        histogram=config.histogram,
        insists_on_fit=_insists_on_fit(config),
        metrics=_metrics(metrics, config, census),
        whole_metrics=_metrics(metrics + _of_wholes(config, kind, has_truth), config, census),
        rank_by=config.rank_by,
        confident_errors=config.confident_errors,
        traits=traits_with(config.studies) | own_metrics(config.row_metrics),
        studies={n: STUDIES[n].settings_in(config) for n in STUDIES if n in config.studies},
        compare=config.compare,
        compares_within=is_compared and not (inputs.baseline or inputs.is_baseline),
        gate=Gate.of(config.gate, config.looks_often()),
        has_truth=has_truth,
        periods=Periods(reading, reader.calendar, bootstrap) if reader.calendar else None,
    )
    budget.require_room_for_periods(plan)
    budget.require_room_for_bins(plan)
    keep = max(keeps.values(), default=Keep.SUMS)
    plan = dataclasses.replace(plan, keeps=_keeps(plan, config, keep), gate=_gate(plan))
    budget.require_room_for_sums(plan)
    if not inputs.more_may_follow:
        for name in plan.studies:
            STUDIES[name].check(plan)
    return plan


def plan_reading(
    inputs: Inputs, kind: InputKind, fit_kind: InputKind | None, config: Config, monitor: Monitor
) -> DataPlan:
    """Choose the device, and take the census of the sources. `apply` needs no more of a plan."""
    source, fit_source, ranks = inputs.source, inputs.fit_source, inputs.source.ranks
    device = devices.choose_device(config.device, source.resident, ranks.local_rank)
    evaluated = datasets.open_evaluated(inputs, kind, config, device, monitor)
    monitor.warnings += source.warnings
    fitted = evaluated if config.fits_any() else None
    if fitted and fit_source and fit_kind:
        fitted = datasets.open_to_fit(fit_source, fit_kind, config, device, evaluated)
        monitor.warnings += fit_source.warnings
    _vet_device(device, config, [evaluated, fitted], monitor)
    slicings = datasets.slicings_of(evaluated, config)
    if not inputs.more_may_follow:
        datasets.warn_of_measurements(slicings, monitor)
    return DataPlan(
        evaluated=evaluated,
        fitted=fitted,
        slicings=slicings,
        split=config.split,
        fold_names=_fold_names(evaluated, config),
        needs=config.needs,
        columns=_columns_of_studies(source, config),
        trusts_role=config.origins.has_typed_role(kind.role),
        device=device,
        memory_gb=config.memory_gb,
        budget_bytes=ranks.least(machine.budget_bytes(config.memory_gb), "the memory budget"),
    )


def keep_of(config: Config) -> Keep:
    """The most that a job with these settings may have to keep of its rows."""
    return max(_keeps_by_asker(config, False).values(), default=Keep.SUMS)


def _keeps_by_asker(config: Config, is_baseline: bool) -> dict[str, Keep]:
    """What each part of the job must keep, by words that name it."""
    keeps = {name: METRICS[name].statistic.keep for name in config.metrics if name in METRICS}
    keeps |= {f"the study {name}": needs.keep for name, needs in needs_by_study(config).items()}
    if "mass" in config.binning.scheme:
        keeps["binning.scheme=mass"] = Keep.LEVELS
    if config.rank_by != "confidence":
        keeps["rank_by"] = Keep.ROWS
    if config.compare.baseline is not None and not is_baseline:
        keeps["compare.baseline"] = Keep.ROWS  # to pair units
    if config.bootstrap.buckets is None and config.bootstrap.resamples:
        keeps["bootstrap.buckets=null"] = Keep.ROWS  # the gate may ask for more draws of each unit
    if config.data.fractional and Keep.LEVELS in keeps.values():
        keeps["data.fractional"] = Keep.ROWS  # levels are merged by their outcome
    return keeps


def _keeps(plan: Plan, config: Config, keep: Keep) -> Keeps:
    """Gather the sums and statistics that the metrics and studies ask for."""
    of_slices: list[type[Statistic]] = [Means, Bins, *statistics_of(plan.metrics)]
    of_wholes = [one for one in statistics_of(plan.whole_metrics) if one not in of_slices]
    of_studies = [one for name in plan.studies for one in STUDIES[name].statistics]
    statistics = list(dict.fromkeys([*of_slices, *of_wholes, *of_studies]))
    by_fold = bool(plan.fold_names) and any(issubclass(one, Ranking) for one in of_slices)
    merged = budget.level_limits(plan, config, by_fold) if keep == Keep.LEVELS else None
    looks_ahead = bool(plan.fitted) or plan.needs.whole_source or plan.source.is_scanned
    return Keeps(
        of_wholes=tuple(of_wholes),
        cells=_cells(plan, statistics),
        statistics=(*statistics, Levels) if merged else tuple(statistics),
        levels=bool(plan.mass_counts or plan.needs.keep or any(one.keep for one in of_slices)),
        merged=merged,
        ranks_by_fold=by_fold,
        rows=keep > Keep.SUMS and not merged,
        whole_source=keep == Keep.ROWS or looks_ahead,
        fit_rows=plan.needs.kept_fit_rows and plan.method != "folds",
    )


def _cells(plan: Plan, statistics: Sequence[type[Statistic]]) -> dict[SumsKey, Cells]:
    cells: dict[SumsKey, Cells] = {}
    for calibrator, one in itertools.product(plan.scored_calibrators, statistics):
        if one.name and (own := one.cells_in(plan, calibrator)):
            cells.setdefault((one.name, None if one.is_shared else calibrator), own)
    return cells


def with_schemes(plan: Plan, schemes: list[str]) -> Plan:
    """Copy a plan, with the sums of other binnings of fixed edges."""
    plan = dataclasses.replace(plan, binning=dataclasses.replace(plan.binning, scheme=schemes))
    keeps = dataclasses.replace(plan.keeps, cells=_cells(plan, plan.keeps.statistics))
    plan = dataclasses.replace(plan, keeps=keeps)
    budget.require_room_for_bins(plan)
    budget.require_room_for_sums(plan)
    return plan


def _gate(plan: Plan) -> Gate:
    """Let the studies adapt the user's rules, and add their alarms."""
    rules, alarms = list(plan.gate.rules), []
    for name in plan.studies:
        rules = list(dict.fromkeys(STUDIES[name].judged_by(plan, rules)))
        alarms += STUDIES[name].alarms(plan)
    return plan.gate._replace(rules=tuple(rules), alarms=tuple(alarms))


def _calibrators(config: Config) -> list[Calibrator]:
    named = [Calibrator(name) for name in config.calibrators if name != "fixed"]
    return named + [Calibrator("fixed", fixed) for fixed in config.temperatures]


def _insists_on_fit(config: Config) -> bool:
    is_named = "temperature" in (config.gate.calibrator, *config.metrics)
    return is_named or "calibrators" in config.origins.given


def _metrics(names: list[str], config: Config, census: Census) -> dict[str, Metric[Any]]:
    known = metrics_with(config)
    if census.without_answer:
        known["accuracy"] = ACCURACY_OF_ATTEMPTS
    if config.needs.judged:
        known |= CORRECTED | OF_THE_JUDGE
        names = [*names, *OF_THE_JUDGE]
    return {name: known[name] for name in names if name in known}


def _of_wholes(config: Config, kind: InputKind, has_truth: bool) -> list[str]:
    """The metrics that the whole of a model gets besides: for the leaderboard, and the report."""
    gets = {
        "majority_accuracy": has_truth and config.is_gated(),
        "separation": kind.has_confidence and config.is_gated(),
        "quantile_coverage": "quantile_error" in config.metrics,
        "spread_coverage": "coverage_error" in config.metrics,
        "crossed_rows": QUANTILES in kind.offers,
    }
    return [name for name in gets if gets[name]]


def _columns_of_studies(source: Source, config: Config) -> dict[str, list[str]]:
    needs, columns = config.needs, {}
    for key in *needs.required, *needs.reads:
        names = named_by(config, key)
        if names == ["auto"] or key in needs.optional:
            column = source.optional(config, key)
            names = [column] if column else []
        for name in names:
            source.require(name, f"data.{key}")
        columns[key] = names
    return columns


def _fold_names(evaluated: Dataset, config: Config) -> list[str]:
    if folds := evaluated.census.fold_values:
        return list(texts(folds.groups.values[0]).to_pylist())
    return list(map(str, range(config.split.folds))) if evaluated.census.random_folds else []


def _vet_device(
    device: torch.device, config: Config, opened: list[Dataset | None], monitor: Monitor
) -> None:
    """Check the kernels on a card before they are trusted, or say why a card went unused."""
    readers = [dataset.reader for dataset in opened if dataset]
    if device.type == "cuda":
        from calsweep.kernels.check import require_sound

        for reader in readers:
            require_sound(device, reader.kind.dtype, reader.kind.classes)
    elif config.device == "auto":
        source = readers[0].source
        if why := devices.overlooked_gpu(source.resident, source.ranks.local_rank):
            monitor.warn(f"Ran on the CPU: {why}. Or set device=cpu.")


def _site(device: torch.device, among_others: bool) -> RankSite:
    name = devices.on_its_machine(device) if among_others else str(device)
    return RankSite(socket.gethostname(), name, torch.get_num_threads())
