"""Add to a config what its studies and gate need, and refuse a gate that could judge nothing."""

import typing

from calsweep.config.keys import STUDY_COLUMNS
from calsweep.core.errors import InputError, listing, require, suggestion
from calsweep.core.settings import Config, Content
from calsweep.data.keys.slices import joined
from calsweep.data.kinds.multilabel import CLASS
from calsweep.gate.rules import WORSE_BY, Rule, rules_of
from calsweep.io.results.schema import WHOLE
from calsweep.stats.metrics import METRICS
from calsweep.studies import COMPARED, STUDIES


def complete(config: Config) -> None:
    if config.data.id == ["auto"]:
        config.data.id, config.finds_id = None, True
    if not config.finds_id:
        require_units(config)
    for name in config.studies:
        study = STUDIES[name]
        for key in study.required:
            require(getattr(config.data, key), f"data.{key}", f"name a column for {name}")
            config.study_columns[f"data.{key}"] = getattr(config.data, key)
        config.needs_units |= bool(study.unit)
        config.optional_columns += study.optional
        for key in *study.columns, *study.required, *study.optional:
            named = getattr(config.data, key)
            for column in (
                [key] if named == "auto" else named if isinstance(named, list) else [named]
            ):
                config.study_uses |= {column: STUDY_COLUMNS[key].use} if column else {}
        study.prepare(config)
    if config.data.multilabel and CLASS not in config.data.by:
        config.slices.append([CLASS])
        config.metrics += ["macro_ece"] * ("metrics" not in config.typed)
    for column in *config.slice_bins, *config.compare.reference:
        config.slices += [] if any(column in crossed for crossed in config.slices) else [[column]]
    needs = (STUDIES[name].content for name in config.studies)
    is_bare = config.metrics == ["accuracy"] and config.calibrators == ["none"]
    unstudied: Content = "outcome" if is_bare else "confidence"
    config.needs = min(needs, key=typing.get_args(Content).index, default=unstudied)
    if config.is_gated():
        _check_gate(config)
        rules = rules_of(config.gate)
        for rule in rules:
            _check_rule(rule, config)
        config.metrics += ["accuracy", *(rule.metric for rule in rules if rule.metric in METRICS)]
    _check_outcomes(config)


def require_units(config: Config) -> None:
    for name in config.studies:
        if (unit := STUDIES[name].unit) and not config.data.id:
            raise InputError(
                f"The study {name} needs a column that names each row's {unit}. Set data.id."
            )


def _check_outcomes(config: Config) -> None:
    """Refuse settings that do not work with multilabel or fractional outcomes."""
    data = config.data
    if "macro_ece" in config.metrics and not data.multilabel:
        raise InputError(
            "macro_ece needs data.multilabel=true. With one label a row, use classwise_ece."
        )
    if "macro_ece" in config.metrics and CLASS in data.by:
        raise InputError("macro_ece is a mean over classes, which data.by=class keeps apart.")
    for key, takes in ("multilabel", "takes_multilabel"), ("fractional", "takes_fractions"):
        for name in config.studies if getattr(data, key) else ():
            if not getattr(STUDIES[name], takes):
                raise InputError(
                    f"The study {name} does not go with data.{key}, as it needs one plain answer "
                    "a row, which is right or wrong."
                )
    if data.fractional:
        is_alone = not (data.prediction or data.success or data.pass_mark is not None)
        others = "data.prediction, data.success or data.pass_mark"
        require(is_alone, "data.fractional", f"not go with {others}, which give 0 or 1")
        is_each = config.gate.slices == "each"
        require(is_each, "gate.slices", "be each, as pooling takes every outcome to be 0 or 1")


def _check_gate(config: Config) -> None:
    level = config.bootstrap.level
    if 0 < level < 1 and config.bootstrap.resamples < (fewest := round(2 / (1 - level))):
        raise InputError(f"A gate needs intervals. Set bootstrap.resamples to {fewest:,} or more.")
    scored = [*config.calibrators, *["fixed"] * bool(config.temperatures)]
    if config.gate.calibrator not in scored:
        raise InputError(
            f"gate.calibrator is {config.gate.calibrator!r}, which is not among the calibrators. "
            f"Add it, or choose one of {listing(scored)}."
        )


def _check_rule(rule: Rule, config: Config) -> None:
    owners = [name for name, study in STUDIES.items() if rule.metric in study.metrics]
    of_studies = (metric for study in STUDIES.values() for metric in study.metrics)
    known, fault = [*METRICS, "temperature", *of_studies], None
    slicings = [WHOLE, *map(joined, config.slices)]
    if rule.metric not in known:
        fault = f"names no metric that can be gated.{suggestion(rule.metric, known)}"
    elif rule.metric in METRICS and not METRICS[rule.metric].draws:
        fault = f"cannot be judged, as {rule.metric} has no interval."
    elif owners and not set(owners) & set(config.studies):
        fault = f"needs its study. Add studies={owners[0]}."
    elif rule.metric == "temperature" and "temperature" not in config.calibrators:
        fault = "needs the calibrator of that name."
    elif rule.side == WORSE_BY:
        fault = _fault_of_margin(rule.metric, config)
    for name in rule.slices or []:
        if not any(name == by or name.startswith(f"{by}=") for by in slicings):
            fault = f"names {name!r}, and slices are by {listing(slicings)}. Add it to `slices`."
    if fault:
        raise InputError(f"gate.rules: {rule} {fault}")


def _fault_of_margin(metric: str, config: Config) -> str | None:
    if config.compare.baseline is None:
        return "needs a model to be compared with. Set compare.baseline."
    if metric not in COMPARED:
        return f"cannot be judged, as models are not compared on {metric}. Give it a max or a min."
    least, most = METRICS[metric].bounds if metric in METRICS else (-1, 1)
    if not COMPARED[metric] and (least != -most or metric.endswith("_coverage")):
        return f"cannot be judged, as neither a higher nor a lower {metric} is worse."
    return None
