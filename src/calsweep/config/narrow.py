"""Fit a config to what a source holds. A default gives way, and a choice is refused."""

import dataclasses

from calsweep.config.schema import Config
from calsweep.errors import InputError
from calsweep.gate.rules import rules_of
from calsweep.kinds import InputKind
from calsweep.metrics import METRICS
from calsweep.monitor import Monitor
from calsweep.read.source import Source


def to_columns(config: Config, source: Source, kind: InputKind, monitor: Monitor) -> Config:
    """Before any rows are read."""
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
    monitor.warn("There is no confidence, so the figures that need one are left out.")
    metrics = ["accuracy"] * kind.has_outcome
    return dataclasses.replace(config, metrics=metrics, calibrators=["none"], study_fits=False)


def to_rows(config: Config, kind: InputKind, has_truth: bool, monitor: Monitor) -> Config:
    """Some metrics and calibrators need more than a confidence."""
    needs = {"classwise_ece": "every class's probability", "vector": "every class's logit"}
    if not has_truth:
        needs["majority_accuracy"] = f"every row's true class, in a column {config.data.label!r}"
    lists = {"metrics": list(config.metrics), "calibrators": list(config.calibrators)}
    for name, need in needs.items() if kind.has_confidence and not kind.has_classes else ():
        reason = f"{name} needs {need}, and column {kind.columns[0]!r} is only a confidence."
        for key in [key for key in lists if name in lists[key]]:
            if key in config.typed:
                raise InputError(f"{kind.source_name}: {reason} Leave it out of `{key}`.")
            monitor.warn(f"{reason} It is left out.")
            lists[key].remove(name)
    return dataclasses.replace(config, metrics=lists["metrics"], calibrators=lists["calibrators"])
