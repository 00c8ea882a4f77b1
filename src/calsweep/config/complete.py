"""Add to a config what its studies and gate need, and refuse a gate that could judge nothing."""

import dataclasses
from collections.abc import Iterable
from typing import Any

from calsweep.calibrate.calibrators import CALIBRATORS
from calsweep.config.forecasts import for_forecasts, score_of
from calsweep.config.keys import ADDED_ROLES, ROLE_NAMES, STUDY_COLUMNS, value_of, with_values
from calsweep.core.errors import InputError, listing, require, suggestion
from calsweep.core.needs import ONE_LABEL, OUTCOME, WHOLE_OUTCOMES, Needs, Offer, Traits, Use
from calsweep.core.settings import OF_LABELS_PATH, Config, named_by, sought_by
from calsweep.data.keys.slices import joined
from calsweep.data.kinds.multilabel import CLASS
from calsweep.gate.rules import POOLED_ECE, WORSE_BY, Rule, rules_of
from calsweep.io.results.schema import WHOLE
from calsweep.stats.judged.metrics import OF_THE_JUDGE
from calsweep.stats.metrics import METRICS, needs_of_metric
from calsweep.stats.metrics.own import function_of, own_metrics
from calsweep.studies import STUDIES, needs_by_study, traits_with
from calsweep.studies.monitoring import BY_PERIOD
from calsweep.studies.study import Study


def completed(config: Config) -> Config:
    """Gather the declarations in `config.needs`, and add the settings that those call for."""
    if config.data.id == ["auto"]:
        origins = config.origins._replace(finds_id=True)
        config = with_values(config, {"data.id": None, "origins": origins})
    if not config.origins.finds_id:
        require_units(config)
    config = for_forecasts(_with_label_apart(config))
    for name in config.studies:
        config = _with_study(config, STUDIES[name])
    if config.data.multilabel and CLASS not in config.data.by:
        config = _with_more(config, "slices", [[CLASS]])
        if "metrics" not in config.origins.typed:
            config = _with_more(config, "metrics", ["macro_ece"])
    config = _with_uncertainties(config)
    for column in *config.slice_bins, *config.compare.reference:
        if not any(column in crossed for crossed in config.slices):
            config = _with_more(config, "slices", [[column]])
    if config.binning.add_logit is None:  # the recorded config must say, for a rerun
        is_chosen = "binning.scheme" in config.origins.given
        is_copied = "binning.add_logit" in config.origins.typed  # from the defaults, with `scheme`
        config = with_values(config, {"binning.add_logit": is_copied or not is_chosen})
    if "logit" in config.binning.scheme:
        config = with_values(config, {"binning.add_logit": False})
    if config.gate.calibrator == "platt" and "calibrators" not in config.origins.given:
        config = _with_more(config, "calibrators", ["platt"])
    if config.compare.calibrator != "none":
        config = _with_more(config, "calibrators", [config.compare.calibrator])
    config = _with_more(config, "metrics", _names_of_row_metrics(config))
    config = dataclasses.replace(config, needs=config.needs + _needs_of_the_rest(config))
    if config.needs.schedule:
        _check_beside_monitor(config)
    if config.is_gated():
        _check_gate(config)
        rules = rules_of(config.gate)
        for rule in rules:
            _check_rule(rule, config)
        gated = [rule.metric for rule in rules if rule.metric in METRICS]
        config = _with_more(config, "metrics", [score_of(vars(config.data)) or "accuracy", *gated])
    _check_outcomes(config)
    return config


def _with_label_apart(config: Config) -> Config:
    """Tell the column of labels in data.labels_path from one of predictions with the same name."""
    own = (name for key in (*ROLE_NAMES, "prediction") for name in named_by(config, key))
    if config.data.labels_path and config.data.label in own:
        return with_values(config, {"data.label": OF_LABELS_PATH + config.data.label})
    return config


def _with_uncertainties(config: Config) -> Config:
    """Add the metrics that an ensemble has by default, and those of `rank_by`."""
    is_default = "metrics" not in config.origins.typed
    added: list[str] = []
    if config.data.members and is_default:
        added += "entropy", "mutual_information"
    if config.rank_by != "confidence":
        added += [config.rank_by, "auroc", "aurc", "augrc"] if is_default else [config.rank_by]
    return _with_more(config, "metrics", dict.fromkeys(added))


def _with_more(config: Config, key: str, entries: Iterable[Any]) -> Config:
    """Add to the list under a key the entries that it lacks."""
    present = value_of(config, key)
    return with_values(config, {key: present + [one for one in entries if one not in present]})


def require_units(config: Config) -> None:
    for name, needs in needs_by_study(config).items():
        if needs.unit and not config.data.id:
            fault = f"The study {name} needs a column that names each row's {needs.unit}."
            raise InputError(f"{fault} Set data.id.")


def _names_of_row_metrics(config: Config) -> list[str]:
    for name in own_metrics(config.row_metrics):
        is_free = name not in (*traits_with(STUDIES), "temperature", "units", POOLED_ECE)
        require(is_free, f"row_metrics.{name}", "have a name that no metric of calsweep has")
        function_of(name, config.row_metrics[name])
    return list(config.row_metrics)


def _with_study(config: Config, study: type[Study]) -> Config:
    for field in dataclasses.fields(study.Settings):
        if field.metadata["distinct"]:
            key = f"{study.name}.{field.name}"
            config = with_values(config, {key: list(dict.fromkeys(value_of(config, key)))})
    needs = study.needs(config)
    for key in needs.required:
        require(getattr(config.data, key), f"data.{key}", f"name a column for {study.name}")
    study.check_settings(config)
    config = _with_more(config, "slices", [[column] for column in needs.slices])
    config = _with_more(config, "metrics", needs.metrics)
    config = _with_more(config, "calibrators", needs.calibrators)
    config = _with_more(config, "gate.rules", needs.rules)
    if needs.schedule:  # every slicing is crossed with the periods anyway
        time = needs.schedule.column
        others = ([name for name in crossed if name != time] for crossed in config.slices)
        config = with_values(config, {"slices": list(filter(None, others))})
    if needs.outside and not config.data.ood:
        config = with_values(config, {"data.ood": "ood"})
    if needs.agents:
        config = with_values(_with_more(config, "data.by", [needs.agents]), {"data.due": "own"})
    uses: dict[str, Use] = {}
    for key in *study.columns, *needs.required, *needs.optional:
        uses |= dict.fromkeys(sought_by(config, key), STUDY_COLUMNS[key].use)
    return dataclasses.replace(config, needs=needs + config.needs + Needs(uses=uses))


def _needs_of_the_rest(config: Config) -> Needs:
    """Gather what no study asks. Without one, metrics and calibrators say what rows must hold."""
    offers: list[Offer] = []
    if not config.studies:
        offers += (offer for name in config.metrics for offer in needs_of_metric(config, name))
        offers += (offer for name in config.calibrators for offer in CALIBRATORS[name])
    columns = (name for role in ADDED_ROLES for name in named_by(config, role))
    uses: dict[str, Use] = dict.fromkeys(columns, "prediction")
    needs = Needs(offers=tuple(offers), uses=uses, whole_source=_gate_weighs_missing(config))
    if config.data.judge:
        needs += _needs_of_a_judge(config)
    return sum((study.needs_in_any_job(config) for study in STUDIES.values()), needs)


def _needs_of_a_judge(config: Config) -> Needs:
    data = config.data
    is_apart = data.judge not in (data.correct, data.label)
    require(is_apart, "data.judge", "name another column than that of the true labels")
    require(
        not (data.fractional or data.multilabel),
        "data.judge",
        "not go with data.fractional or data.multilabel",
    )
    for name, needs in needs_by_study(config).items():
        if not needs.takes_a_sample:
            raise InputError(
                f"The study {name} needs every row's true outcome, so it does not go with "
                "data.judge. Leave one of them out."
            )
    uses: dict[str, Use] = dict.fromkeys(sought_by(config, "propensity"), "number")
    return Needs(offers=(OUTCOME,), judged=True, unlabelled=True, whole_source=True, uses=uses)


def _check_beside_monitor(config: Config) -> None:
    for name, needs in needs_by_study(config).items():
        if needs.unlabelled or needs.agents:
            raise InputError(
                f"The study {name} does not go with monitor, whose alarm would not allow for "
                "which rows have labels, or for several agents. Run them apart."
            )


def _gate_weighs_missing(config: Config) -> bool:
    """Whether the gate must know more of the missing rows than their number."""
    data = config.data
    may_lack_others = data.by and data.due == "all" and (data.id or config.slices)
    return config.is_gated() and bool(may_lack_others or (data.invalid == "drop" and data.weight))


def _check_outcomes(config: Config) -> None:
    """Refuse settings that do not work with multilabel or fractional outcomes."""
    data = config.data
    if "macro_ece" in config.metrics and not data.multilabel:
        raise InputError(
            "macro_ece needs data.multilabel=true. With one label a row, use classwise_ece."
        )
    if "macro_ece" in config.metrics and CLASS in data.by:
        raise InputError("macro_ece is a mean over classes, which data.by=class keeps apart.")
    for key, ruled_out in ("multilabel", ONE_LABEL), ("fractional", WHOLE_OUTCOMES):
        if not getattr(data, key):
            continue
        for name, needs in needs_by_study(config).items():
            if ruled_out in needs.offers:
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
    fewest = round(2 / (1 - level)) if 0 < level < 1 else 0
    if config.bootstrap.resamples < fewest:
        raise InputError(f"A gate needs intervals. Set bootstrap.resamples to {fewest:,} or more.")
    scored = [*config.calibrators, "fixed"] if config.temperatures else config.calibrators
    if config.gate.calibrator not in scored:
        raise InputError(
            f"gate.calibrator is {config.gate.calibrator!r}, which is not among the calibrators. "
            f"Add it, or choose one of {listing(scored)}."
        )


def _check_rule(rule: Rule, config: Config) -> None:
    owners = [name for name, study in STUDIES.items() if rule.metric in study.metrics]
    gated = [name for name, traits in traits_with(STUDIES).items() if traits.is_gated]
    known, fault = [*gated, *config.row_metrics, "temperature"], None
    slicings = [WHOLE, *map(joined, config.slices)]
    is_by_period = config.needs.schedule and config.looks_often()
    if rule.metric not in known:
        fault = f"names no metric that can be gated.{suggestion(rule.metric, known)}"
    elif rule.metric in METRICS and not METRICS[rule.metric].draws:
        fault = f"cannot be judged, as {rule.metric} has no interval."
    elif rule.metric in config.row_metrics and config.needs.propensity_bins:
        fault = "cannot be judged, as it is not weighted for the rows that were not verified."
    elif owners and not set(owners) & set(config.studies):
        fault = f"needs its study. Add studies={owners[0]}."
    elif rule.metric in OF_THE_JUDGE and not config.data.judge:
        fault = "needs data.judge."
    elif rule.metric == "temperature" and "temperature" not in config.calibrators:
        fault = "needs the calibrator of that name."
    elif is_by_period and rule.metric not in (*BY_PERIOD, *config.row_metrics):
        fault = "cannot allow for periods that differ. Gate it in a run without the study monitor."
    elif rule.side == WORSE_BY:
        fault = _fault_of_margin(rule.metric, config)
    for name in rule.slices or []:
        if not any(name == by or name.startswith(f"{by}=") for by in slicings):
            fault = f"names {name!r}, and slices are by {listing(slicings)}. Add it to `slices`."
    if fault:
        raise InputError(f"gate.rules: {rule} {fault}")


def _fault_of_margin(metric: str, config: Config) -> str | None:
    traits = (traits_with(config.studies) | own_metrics(config.row_metrics)).get(metric, Traits())
    if config.compare.baseline is None:
        return "needs a model to be compared with. Set compare.baseline."
    if not traits.is_compared:
        return f"cannot be judged, as models are not compared on {metric}. Give it a max or a min."
    if traits.better is None and metric in config.row_metrics:
        return f"needs to know what is worse. Set row_metrics.{metric}.better to lower or higher."
    if traits.better is None:
        return f"cannot be judged, as neither a higher nor a lower {metric} is worse."
    return None
