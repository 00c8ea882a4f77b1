"""Settings by their dotted keys: which exist, and the shape that each value must have."""

import dataclasses
import functools
import typing
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import field
from typing import Any

from calsweep.core import machine, wire
from calsweep.core.errors import InputError, listing, require, suggestion
from calsweep.core.settings import Config, Data
from calsweep.data.kinds import KINDS
from calsweep.studies import STUDIES

SWEEP = "sweep"  # the config group of presets
CLUSTER, LAUNCHER = "cluster", "cluster.launcher"  # a group too: cluster=slurm sets the launcher
SBATCH_OPTIONS = "cluster.additional_parameters"
ROW_METRICS, WAYS = "row_metrics", "ways"
_HYDRAS_LAUNCHER = "hydra.launcher"
MODE, GRID, RUN_DIR, SWEEP_DIR = HYDRA = (
    *("hydra.mode", "hydra.sweeper.params", "hydra.run.dir", "hydra.sweep.dir"),
)
_HYDRAS_SECTIONS = "hydra", "hydra.sweeper", "hydra.run", "hydra.sweep"
# The settings whose entries the user names, each with an example.
MAPPINGS = {"slice_bins": "age=4", "compare.reference": "sex=F", SBATCH_OPTIONS: "nice=5"}
MAPPINGS |= {ROW_METRICS: "cost._target_=my.module.cost", GRID: "split.seed='0,1'"}
MAPPINGS |= {WAYS: "stated.confidence=reply"}
# The keys that most jobs start with.
COMMON = (
    *("data.logits", "data.probs", "data.confidence", "data.label", "data.correct"),
    *("data.labels_path", "data.weight", "data.id", "data.by", "data.invalid"),
    *("split.fit_path", "split.column", "split.fit", "split.eval", "calibrators", "binning.bins"),
    *("metrics", "slices", "studies", "bootstrap.resamples", "bootstrap.level"),
    *("compare.baseline", "gate.epsilon", "gate.rules", "device"),
)
_FEW_KEYS = 8


def _extended(name: str, base: type, fields: Iterable[tuple[str, Any, Any]]) -> type:
    kind = dataclasses.make_dataclass(name, fields, bases=(base,), kw_only=True, frozen=True)
    kind.__module__ = __name__  # so that a config can be pickled
    return kind


# One of these keys under `data` names the predictions. A kind of input may bring its own.
ROLE_NAMES = list(dict.fromkeys(str(kind.role) for kind in KINDS))
ROLES = frozenset(f"data.{role}" for role in ROLE_NAMES)
ADDED_ROLES = [role for role in ROLE_NAMES if role not in Data.__dataclass_fields__]
# These hold the model's answer too, so data.prediction is not for them.
ANSWERING_ROLES = ROLES - {f"data.{kind.role}" for kind in KINDS if "prediction" in kind.settings}
# Studies declare their own columns and settings.
STUDY_COLUMNS = {key: column for study in STUDIES.values() for key, column in study.columns.items()}
_COLUMN_FIELDS: list[tuple[str, Any, Any]] = [
    (key, list[str], field(default_factory=list))
    if isinstance(column.default, list)
    else (key, str | None, column.default)
    for key, column in STUDY_COLUMNS.items()
]
_ROLE_FIELDS = [(role, list[str] | None, None) for role in ADDED_ROLES]
DataWithStudies = _extended("DataWithStudies", Data, [*_COLUMN_FIELDS, *_ROLE_FIELDS])
_STUDY_FIELDS = [
    (name, study.Settings, field(default_factory=study.Settings)) for name, study in STUDIES.items()
]
wire.ALSO_SENT.update(study.Settings for study in STUDIES.values())
_DATA_FIELD = "data", DataWithStudies, field()
ConfigWithStudies = _extended("ConfigWithStudies", Config, [_DATA_FIELD, *_STUDY_FIELDS])


def _leaves(section: type, prefix: str = "") -> Iterator[tuple[str, Any]]:
    hints = typing.get_type_hints(section)
    for member in dataclasses.fields(section):
        if "omegaconf_ignore" in member.metadata:
            continue
        kind = hints[member.name]
        if isinstance(kind, type) and dataclasses.is_dataclass(kind):
            yield from _leaves(kind, f"{prefix}{member.name}.")
        else:
            yield prefix + member.name, kind


TYPES: dict[str, Any] = dict(_leaves(ConfigWithStudies))
SECTIONS = {key.partition(".")[0] for key in TYPES if "." in key}


_TOP_LEVEL = {key.partition(".")[0] for key in (*TYPES, *HYDRA)}


def canonical(key: str) -> str:
    """Map Hydra's names for a launcher's keys to those under `cluster`."""
    if f"{key}.".startswith(f"{_HYDRAS_LAUNCHER}."):
        key = key.replace(_HYDRAS_LAUNCHER, CLUSTER, 1)
    return f"{CLUSTER}.workers" if key == f"{CLUSTER}.n_jobs" else key


def is_variable(key: str) -> bool:
    """Whether a key is outside all settings. It is then for interpolations, or mistyped."""
    return key.partition(".")[0] not in _TOP_LEVEL


def unknown(key: str, others: Collection[str] = ()) -> InputError:
    """Make the error for a mistyped key, with the nearest keys or `others`."""
    if key.startswith("hydra."):
        return InputError(f"calsweep has no use for {key!r}, only for {listing(HYDRA)}.")
    if key in others:
        return InputError(f"{key!r} is a group. In a file, choose it in the defaults list.")
    section, _, name = key.rpartition(".")
    namesakes = [known for known in TYPES if known.split(".")[-1] == name]
    namesakes = [known for known in namesakes if known in COMMON] or namesakes
    hint = f" Did you mean {' or '.join(map(repr, sorted(namesakes)))}?" if namesakes else ""
    siblings = [known.removeprefix(f"{section}.") for known in TYPES if known.startswith(section)]
    if not hint and section in SECTIONS:
        hint = suggestion(name, siblings).replace("'", f"'{section}.", 1)
        hint = hint or f" {_keys_of_section(section)}"
    hint = hint or suggestion(key, [*TYPES, *SECTIONS, *others])
    return InputError(f"Unknown key {key!r}.{hint or ' `calsweep run --defaults` lists them.'}")


def _keys_of_section(section: str) -> str:
    """Name a section's keys in a sentence. Of a long one, say where to find those that matter."""
    inner = [known for known in (*TYPES, *HYDRA) if known.startswith(f"{section}.")]
    if len(inner) <= _FEW_KEYS:
        return f"Set one of {listing(inner)}."
    return "Add `--defaults` to `calsweep run` with your PATH and settings, for the keys that fit."


def mapping_of(key: str) -> str | None:
    """Find the mapping in which a key names an entry."""
    return next((mapping for mapping in MAPPINGS if key.startswith(f"{mapping}.")), None)


def flatten(
    settings: Mapping[Any, Any], prefix: str = "", earlier: Mapping[str, Any] | None = None
) -> dict[str, Any]:
    """Put nested settings under their dotted keys, with single values made lists where due.

    One entry of a mapping, such as slice_bins.age, is added to those that `earlier` has.
    """
    flat: dict[str, Any] = {}
    for name, value in settings.items():
        key = canonical(f"{prefix}{name}")
        is_section = key in SECTIONS or key in _HYDRAS_SECTIONS
        if mapping := mapping_of(key):
            entries = flat.get(mapping, (earlier or {}).get(mapping, {}))
            require(isinstance(entries, dict), mapping, "be written out, to take another entry")
            entry = key.removeprefix(f"{mapping}.")
            if mapping in (ROW_METRICS, WAYS) and "." in entry:
                entry, _, argument = entry.partition(".")
                value = {**(entries.get(entry) or {}), argument: value}
            flat[mapping] = entries | {entry: value}
        elif key in MAPPINGS and not is_interpolation(value):
            if not isinstance(value, Mapping | None):
                raise InputError(f"{key} needs a name and a value, as in {key}.{MAPPINGS[key]}.")
            flat[key] = {str(name): entry for name, entry in (value or {}).items()}
        elif isinstance(value, Mapping) and (is_section or (value and is_variable(key))):
            flat.update(flatten(value, f"{key}.", {**(earlier or {}), **flat}))
        elif key == f"{CLUSTER}.workers" and value == -1:  # as joblib says "all cores"
            flat[key] = machine.cores()
        elif key in TYPES or key in HYDRA or is_variable(key):
            flat[key] = value if is_interpolation(value) else shaped(key, value)
        elif not is_section:
            raise unknown(f"{key}.{next(iter(value), '')}" if isinstance(value, dict) else key)
        elif value is not None:
            raise InputError(f"{key!r} is a section, not a value. {_keys_of_section(key)}")
    return flat


def laid_over(earlier: Mapping[str, Any], later: Mapping[str, Any]) -> dict[str, Any]:
    """Merge two layers of settings. A later choice of a prediction column sets aside an earlier."""
    chooses = any(later.get(key) for key in ROLES)
    kept = {key: value for key, value in earlier.items() if not (chooses and key in ROLES)}
    return {**kept, **later}


def is_interpolation(value: Any) -> bool:
    """Whether a value may be a list or a mapping once it is resolved."""
    return isinstance(value, str) and value.startswith("${") and value.endswith("}")


def shaped(key: str, value: Any) -> Any:
    """Make a single value a list, if the key takes one."""
    return _shaped(value, TYPES.get(key))


def _shaped(value: Any, annotation: Any) -> Any:
    optional = type(None) in typing.get_args(annotation)
    kind = typing.get_args(annotation)[0] if optional else annotation
    if typing.get_origin(kind) is not list or (value is None and optional):
        return value
    items = [] if value is None else value if isinstance(value, list) else [value]
    return [_shaped(item, typing.get_args(kind)[0]) for item in items]


def value_of(config: Config, key: str) -> Any:
    return functools.reduce(getattr, key.split("."), config)


def with_values(config: Config, values: Mapping[str, Any]) -> Config:
    """Copy the config, with other values under these dotted keys."""
    for key, value in values.items():
        section, _, name = key.rpartition(".")
        if section:
            name, value = section, dataclasses.replace(getattr(config, section), **{name: value})
        config = dataclasses.replace(config, **{name: value})
    return config


def with_defaults_for(role: str | None, config: Config) -> Config:
    """Suit the defaults to a role with one score a row, which a temperature cannot shift."""
    kinds = (
        kind
        for kind in KINDS
        if kind.role == role and (config.data.classes or not kind.needs_classes)
    )
    if (kind := next(kinds, None)) is None or kind.has_classes or config.data.has_forecasts:
        return config
    metrics, calibrators = config.metrics, config.calibrators
    if "calibrators" not in config.origins.given:
        unfit = "temperature" if kind.has_only_order else None
        calibrators = [name for name in calibrators if name not in (unfit, "platt")] + ["platt"]
    if kind.has_only_order and "metrics" not in config.origins.given:
        metrics = list(dict.fromkeys([*metrics, "auroc", "aurc", "augrc"]))
    return dataclasses.replace(config, metrics=metrics, calibrators=calibrators)


def as_dict(config: Config) -> dict[str, Any]:
    """Nest the settings as they would stand in a YAML file."""
    members = ((name, value) for name, value in vars(config).items() if name in _TOP_LEVEL)
    return {name: dict(vars(value)) if name in SECTIONS else value for name, value in members}
