"""One job, from its source to its tables."""

import dataclasses
import functools
from typing import Any

import numpy as np

from calsweep.calibrate.calibrators import Calibrators, fit_calibrators
from calsweep.core.errors import InputError
from calsweep.core.monitor import Monitor
from calsweep.core.settings import Config
from calsweep.data import devices
from calsweep.data.inputs import Inputs, Reuse
from calsweep.data.keys.units import have_unlike_ids
from calsweep.data.misreading import check_reading
from calsweep.data.passes import Passes
from calsweep.engine import job_row
from calsweep.engine.absences import absent_from, holdings, may_lack
from calsweep.engine.measure import Measurer, measure
from calsweep.engine.planner import make_plan
from calsweep.engine.summarise import stated_fit_rows, summarise
from calsweep.engine.unit_accuracy import accuracy_by_unit
from calsweep.gate.compare.baseline import Baseline
from calsweep.gate.rules import has_margins, rules_of
from calsweep.gate.verdicts import Gate
from calsweep.io.results.tables import JobTables
from calsweep.stats.account import Absences, Account, count_fates
from calsweep.stats.summary.rows import Calibrator
from calsweep.stats.tally.view import SummaryView
from calsweep.studies import STUDIES
from calsweep.studies.study import Fitting


@devices.explaining_lack_of_memory()
@devices.torch_as_it_starts()
@devices.within_the_given_cores()
def run_job(inputs: Inputs, config: Config, monitor: Monitor, reuse: Reuse) -> JobTables | None:
    """Of several ranks, all read the source, and the first alone measures and gets the tables."""
    started = job_row.now()
    _check_fit_of_baseline(inputs, config)
    summary, fits, passes = _summarise(inputs, config, monitor, _absences(inputs, config))
    with monitor.stage("measure"):
        baseline = _baseline(inputs.baseline, config, reuse)
        if_credited = _gate_if_credited(inputs, config, reuse, summary, baseline)
        if summary is None:
            return None
        tables, _ = measure(summary, fits, baseline, monitor, if_credited)
    row = job_row.done_job(config, summary, fits, passes.classes, passes.decoders, monitor)
    tables.jobs.add(started=started, fingerprint=inputs.fingerprint, **row)
    return tables


def _absences(inputs: Inputs, config: Config) -> Absences:
    """What the source's models lack of each other's rows, and of a baseline's."""
    if inputs.absences is not None:
        return inputs.absences
    if not (may_lack(config) and (config.data.by or inputs.baseline)):
        return {}
    as_text = have_unlike_ids(inputs.evaluated, config.data.id)
    held = [holdings(source, config, not inputs.baseline, as_text) for source in inputs.evaluated]
    return absent_from(held, bool(config.data.id))[0]


def _gate_if_credited(
    inputs: Inputs,
    config: Config,
    reuse: Reuse,
    summary: SummaryView | None,
    baseline: Baseline | None,
) -> Gate | None:
    """The gate with hand-offs credited, if that may be meant and the user has not said."""
    settings = config.of_study("abstention")
    if settings.credit_handoffs is not None or not config.is_gated():
        return None
    sides = filter(None, (summary, baseline.summary if baseline else None))
    is_plain = not any(side.plan.evaluated.census.right_abstentions for side in sides)
    if inputs.source.ranks.least(is_plain, "whether there may be hand-offs"):
        return None
    of_study: dict[str, Any] = {"abstention": dataclasses.replace(settings, credit_handoffs=True)}
    credited = dataclasses.replace(config, **of_study)
    absences = summary.account.absences if summary else {}
    summary, fits, _ = _summarise(inputs, credited, Monitor(), absences)
    baseline = _baseline(inputs.baseline, credited, reuse)
    return measure(summary, fits, baseline, Monitor())[1] if summary else None


def _summarise(
    inputs: Inputs, config: Config, monitor: Monitor, absences: Absences
) -> tuple[SummaryView | None, Calibrators | None, Passes]:
    """The stages that read the source, which a baseline goes through too."""
    with monitor.stage("read"):
        plan = make_plan(inputs, config, monitor)
        passes = Passes(plan, plan.evaluated, monitor)
        check_reading(plan, passes, monitor)
    with monitor.stage("fit"):
        fits = fit_rows = to_fit = None
        if plan.fitted:
            to_fit = passes if plan.fitted is plan.evaluated else Passes(plan, plan.fitted, monitor)
            if to_fit is not passes:
                check_reading(plan, to_fit, monitor)
            fits = fit_calibrators(plan, to_fit, monitor)
            fit_rows = stated_fit_rows(plan, to_fit) if plan.keeps.fit_rows else None
        studies = [STUDIES[name] for name in plan.config.studies]
        learned = {s: s.learn(Fitting(plan, passes, to_fit, fits, monitor)) for s in studies}
        if to_fit:
            to_fit.release(unless=passes)
    with monitor.stage("score"):
        per_row = [functools.partial(study.per_row, plan, learned[study]) for study in studies]
        summary = summarise(plan, passes, fits, per_row, monitor)
        fates = count_fates(plan, passes, summary)
        by_unit = accuracy_by_unit(plan, passes, fits, summary)
        for source in filter(None, (inputs.source, inputs.fit_source)):
            source.require_unchanged()
        for dataset in filter(None, (plan.evaluated, plan.fitted)):
            dataset.reader.kept.clear()
        if summary is None:
            return None, fits, passes
        passes.require_classes_of(to_fit or passes)
        passes.decoders |= (to_fit or passes).decoders
    fitted = fits.temperature.fitted if fits else np.zeros(plan.models.size, np.bool_)
    account = Account(plan, summary, fates, absences, by_unit)
    return SummaryView(plan, summary, account, fitted, fit_rows, learned), fits, passes


def _check_fit_of_baseline(inputs: Inputs, config: Config) -> None:
    """Under another model's calibrator a baseline looks bad, and a worse release would pass."""
    baseline = inputs.baseline
    if not (baseline and baseline.fit_source and inputs.fit_source):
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
    """The baseline that is in another source, if there is one."""
    if inputs is None:
        return None
    settings = dataclasses.replace(config, data=dataclasses.replace(config.data, path=None))
    key = inputs.source.name, inputs.fingerprint, repr(settings)
    if not reuse.ranks.least(key in reuse.baselines, "whether the baseline is known"):
        reuse.baselines.clear()
        summary, _, _ = _summarise(inputs, config, Monitor(), {})
        reuse.baselines[key] = summary and Baseline(summary, Measurer(summary, Monitor()).values)
    return reuse.baselines[key]  # type: ignore[no-any-return]
