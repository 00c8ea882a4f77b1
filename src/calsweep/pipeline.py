"""One job, from its source to its tables."""

import dataclasses
import functools

import numpy as np

from calsweep import account, devices
from calsweep.compare.baseline import Baseline
from calsweep.config.schema import Config
from calsweep.errors import InputError
from calsweep.fit.calibrators import Calibrators, fit_calibrators
from calsweep.gate.rules import has_margins, rules_of
from calsweep.inputs import Inputs, Reuse
from calsweep.measure import Measurer, measure
from calsweep.monitor import Monitor
from calsweep.passes import Passes
from calsweep.planner import make_plan
from calsweep.results.tables import JobTables
from calsweep.studies import STUDIES
from calsweep.studies.study import Fitting
from calsweep.summarise import stated_fit_rows, summarise
from calsweep.tally.view import SummaryView


@devices.explaining_lack_of_memory()
@devices.torch_as_it_starts()
@devices.within_the_given_cores()
def run_job(inputs: Inputs, config: Config, monitor: Monitor, reuse: Reuse) -> JobTables | None:
    """Of several ranks, all read the source, and the first alone measures and gets the tables."""
    started = account.now()
    _check_fit_of_baseline(inputs.baseline, config, monitor)
    summary, fits, passes = _summarise(inputs, config, monitor)
    with monitor.stage("measure"):
        baseline = _baseline(inputs.baseline, config, reuse)
        if summary is None:
            return None
        tables = measure(summary, fits, baseline, monitor)
    row = account.done_job(config, summary, fits, passes.classes, passes.decoders, monitor)
    tables.jobs.add(started=started, fingerprint=inputs.fingerprint, **row)
    return tables


def _summarise(
    inputs: Inputs, config: Config, monitor: Monitor
) -> tuple[SummaryView | None, Calibrators | None, Passes]:
    """The stages that read the source, which a baseline goes through too."""
    with monitor.stage("read"):
        plan = make_plan(inputs, config, monitor)
        passes = Passes(plan, plan.evaluated, monitor)
    with monitor.stage("fit"):
        fits = fit_rows = to_fit = None
        if plan.fitted:
            to_fit = passes if plan.fitted is plan.evaluated else Passes(plan, plan.fitted, monitor)
            fits = fit_calibrators(plan, to_fit, monitor)
            fit_rows = stated_fit_rows(plan, to_fit) if plan.keeps.fit_rows else None
        studies = [STUDIES[name] for name in plan.config.studies]
        learned = {s: s.learn(Fitting(plan, passes, to_fit, fits, monitor)) for s in studies}
        if to_fit:
            to_fit.release(unless=passes)
    with monitor.stage("score"):
        per_row = [functools.partial(study.per_row, plan, learned[study]) for study in studies]
        summary = summarise(plan, passes, fits, per_row, monitor)
        for source in filter(None, (inputs.source, inputs.fit_source)):
            source.require_unchanged()
        for dataset in filter(None, (plan.evaluated, plan.fitted)):
            dataset.reader.kept.clear()
        if summary is None:
            return None, fits, passes
        passes.require_classes_of(to_fit or passes)
        passes.decoders |= (to_fit or passes).decoders
    fitted = fits.temperature.fitted if fits else np.zeros(plan.models.size, np.bool_)
    return SummaryView(plan, summary, fitted, fit_rows, learned), fits, passes


def _check_fit_of_baseline(baseline: Inputs | None, config: Config, monitor: Monitor) -> None:
    """Under another model's calibrator a baseline looks bad, and a worse release would pass."""
    if not (baseline and baseline.is_outside and baseline.fit_source):
        return
    doubt = (
        f"split.fit_path also fits the calibrators of the baseline {baseline.source.name}, which "
        "is right only if that is the same model. If it is, add it to PATH. If not, drop "
        "split.fit_path, and mark the fit rows in each model's own file with a column `split`."
    )
    if has_margins(rules_of(config.gate)) and config.gate.calibrator not in ("none", "fixed"):
        raise InputError(doubt)
    monitor.warn(doubt)


def _baseline(inputs: Inputs | None, config: Config, reuse: Reuse) -> Baseline | None:
    """The baseline that is in another source, if there is one."""
    if inputs is None:
        return None
    settings = dataclasses.replace(config, data=dataclasses.replace(config.data, path=None))
    key = inputs.source.name, inputs.fingerprint, repr(settings)
    if not reuse.ranks.least(key in reuse.baselines, "whether the baseline is known"):
        reuse.baselines.clear()
        summary, _, _ = _summarise(inputs, config, Monitor())
        reuse.baselines[key] = summary and Baseline(summary, Measurer(summary, Monitor()).values)
    return reuse.baselines[key]  # type: ignore[no-any-return]
