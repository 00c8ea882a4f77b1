"""One job, from its source to its tables. `run`, `evaluate` and `Accumulator` all come here."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from calsweep.calibrate.best import fit_calibrators
from calsweep.calibrate.calibrators import Calibrators
from calsweep.config.keys import with_values
from calsweep.core.errors import InputError
from calsweep.core.monitor import Monitor
from calsweep.core.needs import Needs
from calsweep.core.settings import Config
from calsweep.data import devices
from calsweep.data.keys.units import have_unlike_ids
from calsweep.data.misreading import check_reading
from calsweep.data.passes import Passes
from calsweep.engine import crowding, job_tables
from calsweep.engine.absences import absent_from, absent_from_sums, holdings, may_lack
from calsweep.engine.compare.baseline import Baseline
from calsweep.engine.confident_errors import add_errors, find_errors
from calsweep.engine.inputs import Inputs, Reuse
from calsweep.engine.judge import judge, record_verdicts
from calsweep.engine.measure import Measurer, measure
from calsweep.engine.partial import Partial
from calsweep.engine.planner import make_plan
from calsweep.engine.summarise import check_summary, stated_fit_rows, summarise
from calsweep.engine.unit_accuracy import accuracy_by_unit, count_units_due
from calsweep.gate.rules import has_margins, rules_of
from calsweep.gate.verdicts import Verdicts
from calsweep.io.results.tables import JobTables
from calsweep.stats.account import Absences, Account, count_fates
from calsweep.stats.judged.random_draw import biased_models
from calsweep.stats.plan import Plan
from calsweep.stats.statistics.view import SummaryView
from calsweep.stats.summary.rows import Calibrator, Rows
from calsweep.studies import STUDIES
from calsweep.studies.study import Fitting


class _Fitted(NamedTuple):
    """What the fit leaves for the later stages."""

    calibrators: Calibrators | None
    passes: Passes  # over the fit rows, or over the evaluated ones if nothing is fitted
    rows: Rows | None
    learned: dict[str, Any]  # by study


@devices.torch_as_it_starts()
@devices.within_the_given_cores()
def run_job(inputs: Inputs, config: Config, monitor: Monitor, reuse: Reuse) -> JobTables | None:
    """Run the stages in order. All ranks read the source, and the first alone gets the tables."""
    started = job_tables.now()
    _check_fit_of_baseline(inputs, config)
    with monitor.stage("read"):
        plan, passes = _plan(inputs, config, monitor)
    absences = _absences(inputs, config)
    with monitor.stage("fit"):
        fitted = _fit(plan, passes, monitor)
    with monitor.stage("score"):
        score = functools.partial(_score, passes, fitted, absences, monitor, inputs.earlier)
        plan, summary = crowding.score_in_fitting_bins(plan, score, monitor)
        errors = find_errors(plan, config, summary.summary if summary else None)
    with monitor.stage("measure"):
        alike = with_values(config, {"binning": plan.binning})
        baseline = _baseline(inputs.baseline, alike, reuse)
        if_credited = _verdicts_if_credited(inputs, alike, reuse, summary, baseline)
        if summary is None:
            return None
        measurer = Measurer(summary, monitor)
        measured = measure(measurer, fitted.calibrators, baseline, monitor)
        verdicts = judge(measured, measurer.studies)
        record_verdicts(measured, verdicts, if_credited, monitor)
        add_errors(measured.tables, plan, *errors)
    row = job_tables.done_job(config, summary, fitted.calibrators, passes, monitor)
    measured.tables.jobs.add(started=started, fingerprint=inputs.fingerprint, **row)
    return measured.tables


@devices.explaining_lack_of_memory(is_of_a_loop=True)
@devices.torch_as_it_starts()
@devices.within_the_given_cores()
def summarise_so_far(inputs: Inputs, config: Config) -> Partial:
    """Run the stages up to the summary, for a loop that fits nothing and has more rows to come."""
    monitor = Monitor()
    plan, passes = _plan(inputs, config, monitor)
    summary = summarise(plan, passes, None, {}, inputs.earlier)
    if not inputs.earlier:  # later plans repeat their own
        summary.warnings += monitor.warnings
    return Partial.of(plan, summary, passes.classes)


def _plan(inputs: Inputs, config: Config, monitor: Monitor) -> tuple[Plan, Passes]:
    """Make the plan, and see that the first rows look like what they are read as."""
    plan = make_plan(inputs, config, monitor)
    passes = Passes(plan, plan.evaluated, monitor)
    has_first_rows = not inputs.source.is_part or (inputs.more_may_follow and not inputs.earlier)
    first_rows = check_reading(plan, passes, monitor) if has_first_rows else {}
    # A loop cannot go back to its rows.
    if crowding.may_add(plan) and (plan.source.is_part or crowding.looks_crowded(plan, first_rows)):
        plan = crowding.with_log_odds(plan)
    return plan, passes


def _fit(plan: Plan, passes: Passes, monitor: Monitor) -> _Fitted:
    """Fit the calibrators, and let each study learn what it needs before rows are scored."""
    to_fit = fits = rows = None
    if plan.fitted:
        to_fit = passes
        if plan.fitted is not plan.evaluated:
            to_fit = Passes(plan, plan.fitted, monitor)
            check_reading(plan, to_fit, monitor)
        fits = fit_calibrators(plan, to_fit, monitor)
        rows = stated_fit_rows(plan, to_fit) if plan.keeps.fit_rows else None
    fitting = Fitting(plan, passes, to_fit, fits, monitor)
    learned = {name: STUDIES[name].learn(fitting) for name in plan.studies}
    if to_fit:
        to_fit.release(unless=passes)
    return _Fitted(fits, to_fit or passes, rows, learned)


def _score(
    passes: Passes,
    fitted: _Fitted,
    absences: Absences | None,
    monitor: Monitor,
    earlier: Sequence[Partial],
    plan: Plan,
) -> SummaryView | None:
    """Summarise the evaluated rows, and account for the missing; None on ranks other than 0."""
    fits = fitted.calibrators
    summary = summarise(plan, passes, fits, fitted.learned, earlier)
    whole = None if plan.source.ranks.rank else summary
    if whole:
        passes.check_classes()
        check_summary(whole, plan, monitor)
    fates = count_fates(plan, passes, whole)
    by_unit, units = accuracy_by_unit(plan, passes, fits, whole), count_units_due(plan, passes)
    for reader, _ in filter(None, (plan.evaluated, plan.fitted)):
        reader.source.require_unchanged()
        reader.kept.clear()
    if whole is None:
        return None
    passes.require_classes_of(fitted.passes)
    passes.decoders |= fitted.passes.decoders
    has_fit = fits.temperature.fitted if fits else np.zeros(plan.models.size, np.bool_)
    absences = absent_from_sums(plan, whole) if absences is None else absences
    account = Account(plan, whole, fates, absences, by_unit, units)
    view = SummaryView(plan, whole, account, has_fit, fitted.rows, fitted.learned)
    if plan.has_judge:
        view.biased = biased_models(view)
    return view


def _summarise_quietly(
    inputs: Inputs, config: Config, absences: Absences
) -> tuple[SummaryView | None, Calibrators | None]:
    """Plan, fit and score for a comparison, with no progress and no warnings."""
    monitor = Monitor()
    plan, passes = _plan(inputs, config, monitor)
    fitted = _fit(plan, passes, monitor)
    return _score(passes, fitted, absences, monitor, (), plan), fitted.calibrators


def _verdicts_if_credited(
    inputs: Inputs,
    config: Config,
    reuse: Reuse,
    summary: SummaryView | None,
    baseline: Baseline | None,
) -> Verdicts | None:
    """Run the job again with hand-offs credited, if that may be meant and the user has not said."""
    if config.needs.credits_handoffs is not None or not config.is_gated():
        return None
    sides = filter(None, (summary, baseline.summary if baseline else None))
    is_plain = not any(side.plan.evaluated.census.right_abstentions for side in sides)
    if inputs.source.ranks.least(is_plain, "whether there may be hand-offs"):
        return None
    credited = dataclasses.replace(config, needs=config.needs + Needs(credits_handoffs=True))
    absences = summary.account.absences if summary else {}
    summary, fits = _summarise_quietly(inputs, credited, absences)
    baseline = _baseline(inputs.baseline, credited, reuse)
    if summary is None:
        return None
    measurer = Measurer(summary, Monitor())
    return judge(measure(measurer, fits, baseline, Monitor()), measurer.studies)


def _absences(inputs: Inputs, config: Config) -> Absences | None:
    """Find what each model lacks of the others' rows, or give None if only the summary can tell."""
    if inputs.absences is not None:
        return inputs.absences
    is_alone = len(inputs.evaluated) == 1
    if not may_lack(config) or (is_alone and not config.data.by):
        return {}
    if inputs.source.is_part:
        return None
    as_text = have_unlike_ids(inputs.evaluated, config.data.id)
    held = [holdings(source, config, is_alone, as_text) for source in inputs.evaluated]
    return absent_from(held, bool(config.data.id))[0]


def _check_fit_of_baseline(inputs: Inputs, config: Config) -> None:
    """Refuse one fit for both sides. Under another model's calibrator a baseline looks bad, and a
    worse release would pass."""
    baseline = inputs.baseline
    if config.compares_ways() or not (baseline and baseline.fit_source and inputs.fit_source):
        return
    is_shared = baseline.fit_source.contents == inputs.fit_source.contents
    is_judged = has_margins(rules_of(config.gate)) and Calibrator(config.gate.calibrator).is_fitted
    if is_shared and (is_judged or baseline.is_outside):
        one_model = " If they are one model on two test sets, add the baseline to PATH."
        raise InputError(
            f"split.fit_path would fit the calibrators of both {inputs.source.name} and its "
            f"baseline {baseline.source.name}. Give each its own fit rows: by a capture, as in "
            "'split.fit_path=val/{model}.parquet', or by a column `split` in place of "
            f"split.fit_path.{'' if is_judged else one_model}"
        )


def _baseline(inputs: Inputs | None, config: Config, reuse: Reuse) -> Baseline | None:
    """Summarise the baseline that is in another source, or reuse its summary."""
    if inputs is None:
        return None
    if way := config.baseline_way:
        needs = way.needs + Needs(credits_handoffs=config.needs.credits_handoffs)
        config = with_values(
            way, {"data.id": config.data.id, "needs": needs, "binning": config.binning}
        )
    settings = with_values(config, {"data.path": None})
    key = inputs.source.name, inputs.fingerprint, repr(settings)
    if not reuse.ranks.least(key in reuse.baselines, "whether the baseline is known"):
        reuse.baselines.clear()
        summary, _ = _summarise_quietly(inputs, config, {})
        reuse.baselines[key] = summary and Baseline(summary, Measurer(summary, Monitor()).values)
    return reuse.baselines[key]  # type: ignore[no-any-return]
