"""Restrict a config to what a source supports: drop defaults, and refuse explicit choices."""

import dataclasses

from calsweep.core.errors import InputError
from calsweep.core.monitor import Monitor
from calsweep.core.settings import Config
from calsweep.data.kinds import InputKind
from calsweep.data.kinds.reduced import KEEP_THE_LOGITS, Sketches
from calsweep.gate.rules import rules_of
from calsweep.io.read.source import Source
from calsweep.stats.metrics import METRICS

EVERY_CLASS = {"classwise_ece": "every class's probability", "vector": "every class's logit"}
# These take a variance, a likelihood or a count from the outcomes.
_OF_WHOLE_OUTCOMES = (
    *("debiased_rmsce", "ece_floor", "calibration_p", "spiegelhalter_p", "uncertainty"),
    *("classwise_ece", "majority_accuracy", "brier_skill", "vector"),
)


def to_columns(config: Config, source: Source, kind: InputKind, monitor: Monitor) -> Config:
    """Restrict a config by the source's columns, before any rows are read."""
    if "condition" in config.optional_columns and (column := source.optional(config, "condition")):
        columns = config.study_columns | {"data.condition": column}
        config = dataclasses.replace(config, study_columns=columns)
    if kind.has_confidence:
        return config
    ruled = [rule.metric for rule in rules_of(config.gate) if rule.metric in METRICS]
    asked = {
        "metrics": config.metrics * ("metrics" in config.typed),
        "calibrators": config.calibrators * ("calibrators" in config.typed),
        "temperatures": list(map(str, config.temperatures)),
        "gate": [*ruled, config.gate.calibrator],
    }
    for key, names in asked.items():
        for name in [name for name in names if name not in ("accuracy", "none")]:
            raise InputError(
                f"{source.name}: {name}, in `{key}`, needs a confidence, and there is none. Leave "
                "it out, or name the column with data.confidence, data.probs or data.logits."
            )
    monitor.notes.append("There is no confidence, so the metrics that need one are left out.")
    metrics = ["accuracy"] * kind.has_outcome
    return dataclasses.replace(
        config, metrics=metrics, calibrators=["none"], study_fits=False, keeps_fit_rows=False
    )


def to_rows(config: Config, kind: InputKind, has_truth: bool, monitor: Monitor) -> Config:
    """Drop what cannot be computed from a bare confidence, or from fractional outcomes."""
    if config.data.fractional:
        needs = dict.fromkeys(_OF_WHOLE_OUTCOMES, "outcomes of 0 or 1")
        for rule in (rule for rule in rules_of(config.gate) if rule.metric in needs):
            raise InputError(
                f"gate.rules: {rule} needs outcomes of 0 or 1, and not data.fractional."
            )
        config = _without(config, needs, "data.fractional is set.", kind, monitor)
    if not kind.has_confidence or kind.has_classes:
        return config
    needs = dict(EVERY_CLASS)
    if not has_truth:
        needs["majority_accuracy"] = f"every row's true class, in a column {config.data.label!r}"
    lack = f"column {kind.columns[0]!r} is only a confidence."
    return _without(config, needs, lack, kind, monitor)


def to_sketches(config: Config, kind: InputKind, monitor: Monitor, *, fit_only: bool) -> Config:
    """Drop what sketches cannot give. A fit-only source need only serve the calibrators."""
    if not isinstance(kind, Sketches):
        return config
    lack = f"there are only sketches; {KEEP_THE_LOGITS}"
    if fit_only:
        return _without(config, {"vector": EVERY_CLASS["vector"]}, lack, kind, monitor)
    ruled = [config.gate.calibrator, *(rule.metric for rule in rules_of(config.gate))]
    for name in sorted({*ruled, *config.studies} & {*EVERY_CLASS, "judges", "conformal"}):
        raise InputError(f"{kind.source_name}: {name} needs every class, and {lack}")
    lowest, highest = kind.temperatures
    if beyond := [fixed for fixed in config.temperatures if not lowest <= fixed <= highest]:
        raise InputError(
            f"{kind.source_name}: the temperature {beyond[0]:g} is outside the range that sketches "
            f"hold, {lowest:g} to {highest:g}. Leave it out of `temperatures`. {KEEP_THE_LOGITS}"
        )
    return _without(config, EVERY_CLASS, lack, kind, monitor)


def _without(
    config: Config, needs: dict[str, str], lack: str, kind: InputKind, monitor: Monitor
) -> Config:
    lists = {"metrics": list(config.metrics), "calibrators": list(config.calibrators)}
    for name, need in needs.items():
        reason = f"{name} needs {need}, and {lack}"
        for key in [key for key in lists if name in lists[key]]:
            if key in config.typed:
                raise InputError(f"{kind.source_name}: {reason} Leave it out of `{key}`.")
            monitor.notes.append(f"{reason} It is left out.")
            lists[key].remove(name)
    return dataclasses.replace(config, metrics=lists["metrics"], calibrators=lists["calibrators"])
